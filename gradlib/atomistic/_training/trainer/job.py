"""What comes before and after the steps: checking the input, reading the data, and finding where to start."""

import contextlib
import itertools
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gradlib._core.files import check_outputs
from gradlib.atomistic._api import offsets
from gradlib.atomistic._api.loading import load
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._model.model import is_ensemble, require_networks
from gradlib.atomistic._neighbors.structure import blaming
from gradlib.atomistic._runtime.warning import warn
from gradlib.atomistic._training.padding import Padding
from gradlib.atomistic._training.trainer import checkpoints, knots
from gradlib.atomistic._training.trainer.checkpoints import Checkpoint
from gradlib.atomistic._training.trainer.curve import picture_path
from gradlib.atomistic._training.trainer.gradients import Gradients
from gradlib.atomistic._training.trainer.input_file import read_input, standardised
from gradlib.atomistic._training.trainer.recipe import Recipe, checked_recipe
from gradlib.atomistic._training.trainer.run import Run
from gradlib.atomistic._training.trainer.schedule import checked_schedule
from gradlib.atomistic._training.trainer.start import Start
from gradlib.atomistic._training.trainer.systems import Systems, read_systems


def run(
    source: Any,
    output: Any,
    finetune: Any,
    restart: bool,
    hessian_atoms: int,
    devices: Sequence[Any],
    progress: Callable[[int, int], None],
    report: Callable[[dict[str, float]], None],
) -> Potential:
    """`train`, whose arguments these are."""
    is_file = not isinstance(source, Mapping)
    with blaming(os.fspath(source)) if is_file else contextlib.nullcontext():
        recipe = checked_recipe(standardised(read_input(source) if is_file else source))
    _check_files(recipe, output)
    pretrained = finetune if finetune is None or isinstance(finetune, Potential) else load(finetune)
    if pretrained is not None and is_ensemble(pretrained):
        raise ValueError("finetune must be a single model, but was an ensemble")
    if pretrained is not None:
        require_networks(pretrained, "fine-tuning")
    found = checkpoints.existing(recipe.checkpoint_prefix)
    resumed = checkpoints.read(found[-1]) if restart and found else None
    architecture = pretrained if resumed is None or resumed.origin["finetune"] is None else resumed.model
    with blaming(os.fspath(source)) if is_file else contextlib.nullcontext():
        start = Start(recipe.model, recipe.training.integer("seed"), architecture)
    origin = {"model": start.entries, "finetune": None if pretrained is None else _checksum(pretrained)}
    if resumed is not None:
        _require_same_origin(origin, resumed.origin, found[-1])

    training, validation = _data(recipe, start)
    steps = recipe.steps(training)
    schedule = checked_schedule(recipe.learning_rate, steps)
    if resumed is not None and resumed.step > steps:
        raise ValueError(f"cannot restart from {found[-1]}: it is past the input's last step, which is {steps}")
    model = start.model(training.frames) if resumed is None else resumed.model
    baseline = model.fitting.offset_terms(np) if resumed is None else resumed.baseline
    padding = Padding(model.dense(), training.frames + (validation.frames if validation else []), baseline)
    if resumed is None or (model.min_distance is not None and padding.closest < model.min_distance):
        model = knots.for_training(model, padding.closest)
    if resumed is None:
        if restart:
            warn(f"there is no checkpoint {recipe.checkpoint_prefix}-STEP.dp, so the run starts at step 0")
        _set_aside([*found, recipe.curve_path, picture_path(recipe.curve_path)])
        zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), model.parameters)
        resumed = Checkpoint(0, model, (zeros, zeros), baseline, origin)

    gradients = Gradients(recipe.loss, padding, training, devices, hessian_atoms)
    loop = Run(recipe, resumed._replace(model=model), start.frozen, (training, validation), padding, gradients)
    model = knots.for_use(loop.until(steps, schedule, progress, report))
    if recipe.training.flag("change_bias_after_training"):
        model = offsets.refitted(model, training.frames)
    if output is not None:
        model.save(output)
    return model


def _check_files(recipe: Recipe, output: Any) -> None:
    if output is not None and not os.fspath(output).lower().removesuffix(".gz").endswith((".dp", ".yaml", ".yml")):
        raise ValueError(
            f"cannot write {output}: it must end in .dp or .yaml, from which `dp convert-backend` makes the others"
        )
    Path(recipe.training.text("save_dir")).mkdir(parents=True, exist_ok=True)
    outputs = [] if output is None else [Path(output)]
    check_outputs([recipe.curve_path, f"{recipe.checkpoint_prefix}-0.dp", *outputs])


def _data(recipe: Recipe, start: Start) -> tuple[Systems, Systems | None]:
    hessians, section = recipe.loss.has("h"), recipe.validation_data
    training = read_systems(recipe.training_data, start.type_map, hessians=hessians)
    if hessians and all(frame.hessian is None for frame in training.frames):
        raise ValueError("loss.start_pref_h and limit_pref_h must be 0, since no training frame has a hessian.npy")
    if recipe.loss.has("v") and all(frame.virial is None for frame in training.frames):
        warn("loss.start_pref_v and limit_pref_v have no effect, since no training frame has a virial")
    return training, None if section is None else read_systems(section, start.type_map, hessians=hessians)


def _checksum(model: Potential) -> int:
    return zlib.crc32(b"".join(np.asarray(array).tobytes() for array in jax.tree.leaves(model.parameters)))


def _require_same_origin(given: dict[str, Any], stored: dict[str, Any], path: Path) -> None:
    advice = "to start a new run, leave out --restart"
    if changed := [
        key for key in given["model"] | stored["model"] if given["model"].get(key) != stored["model"].get(key)
    ]:
        raise ValueError(f"cannot restart from {path}: model.{changed[0]} has changed since; {advice}")
    if given["finetune"] not in (None, stored["finetune"]):
        raise ValueError(f"cannot restart from {path}: that run did not start from the model to fine-tune; {advice}")


def _set_aside(paths: list[Path]) -> None:
    """A forgotten --restart must not cost the run that it was meant to continue."""
    if not (paths := [path for path in paths if path.exists()]):
        return
    names = (f"earlier-run-{number}" for number in itertools.count(1))
    name = next(name for name in names if not any((path.parent / name).exists() for path in paths))
    for path in paths:
        (path.parent / name).mkdir(exist_ok=True)
        path.rename(path.parent / name / path.name)
    warn(f"the curve and checkpoints of an earlier run were moved to {paths[0].parent / name}")
