"""The work before and after the steps: checking the input, reading the data, and finding where to start."""

import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from gradlib.atomistic._api.frame import Frame
from gradlib.atomistic._api.loading import load
from gradlib.atomistic._api.potential import Potential, deepmd
from gradlib.atomistic._model.model import require_networks
from gradlib.atomistic._neighbors.structure import blaming
from gradlib.atomistic._runtime.warning import warn
from gradlib.atomistic._training import config
from gradlib.atomistic._training.frames import read_with
from gradlib.atomistic._training.padding import Padding
from gradlib.atomistic._training.trainer import checkpoints, knots, origin, run_files
from gradlib.atomistic._training.trainer.checkpoints import Checkpoint
from gradlib.atomistic._training.trainer.gradients import Gradients
from gradlib.atomistic._training.trainer.input_file import read_input, standardised
from gradlib.atomistic._training.trainer.recipe import Recipe
from gradlib.atomistic._training.trainer.run import Run
from gradlib.atomistic._training.trainer.schedule import checked_schedule
from gradlib.atomistic._training.trainer.start import Start
from gradlib.atomistic._training.trainer.systems import Systems, read_systems
from gradlib.atomistic.formats.datasets import deepmd_data
from gradlib.atomistic.formats.datasets.ase_data import LabelReader


def run(
    source: Any,
    output: Any,
    finetune: Any,
    restart: bool,
    keys: Mapping[str, str | None] | None,
    hessian_atoms: int,
    devices: Sequence[Any],
    progress: Callable[[int, int], None],
    report: Callable[[dict[str, float]], None],
) -> Potential:
    """The body of `train`, which describes the arguments."""
    is_file = not isinstance(source, Mapping)
    naming_input = functools.partial(blaming, os.fspath(source)) if is_file else contextlib.nullcontext
    with naming_input():
        recipe = Recipe(standardised(read_input(source) if is_file else source))
    pretrained = _pretrained(finetune)
    inputs = [os.fspath(each) for each in (source, finetune) if isinstance(each, str | os.PathLike)]
    with run_files.owning_files(recipe, None if output is None else os.fspath(output), inputs):
        path = checkpoints.existing(recipe.checkpoint_prefix)[-1:] if restart else []
        resumed = checkpoints.read(*path) if path else None
        record, model_seed = _origin(recipe, pretrained, resumed)
        if resumed is not None:
            origin.require_same_start(record, resumed.origin, *path)
        with naming_input():
            start = Start(recipe, pretrained if resumed is None else resumed.model)
        training, validation = _data(recipe, start, keys)
        steps = recipe.steps(training)
        schedule = checked_schedule(recipe.learning_rate, steps)
        model = start.model(training.frames, model_seed) if resumed is None else resumed.model
        trainable = start.trainable(model)
        record["data"] = origin.data_checksum(training, model.type_map)
        record["settings"] = recipe.settings | {"trainable": jax.tree.leaves(trainable)}
        if recipe.loss.has("h"):
            hessians = origin.checksum(frame.hessian for frame in training.frames)
            record["settings"] |= {"hessian_atoms": hessian_atoms, "Hessians": hessians}

        if resumed is None:
            zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), model.parameters)
            first = Checkpoint(0, model, (zeros, zeros), model.core.offset_terms(np), record)
        else:
            _check_restart(recipe, record, resumed, path[0], training, steps)
            first = resumed._replace(origin=record | {"finetune": resumed.origin["finetune"]})
        padding = Padding(model.dense(), training.frames + (validation.frames if validation else []), first.baseline)
        if resumed is None or (model.min_distance is not None and padding.closest < model.min_distance):
            first = first._replace(model=knots.for_training(model, padding.closest))
        if resumed is None:
            if restart:
                warn(f"there is no checkpoint {recipe.checkpoint_prefix}-STEP.dp, so the run starts at step 0")
            run_files.set_aside_earlier_run(recipe)
        if recipe.seed is None and not any(True for _ in config.seeds(recipe.model)):
            _note(f"the input has no seed, so this run uses the seed {record['seed']}; to repeat it, set training.seed")

        gradients = Gradients(recipe.loss, padding, training, devices, hessian_atoms)
        loop = Run(recipe, first, trainable, (training, validation), padding, gradients)
        model = knots.for_use(loop.until(steps, schedule, progress, report))
        if recipe.change_bias_after_training:
            model = start.with_refitted_offsets(model, training.frames)
        if output is not None:
            model.save(output)
        return model


def _pretrained(finetune: Any) -> Potential | None:
    if finetune is None:
        return None
    model = finetune if isinstance(finetune, Potential) else load(finetune)
    if model.core.ensemble_shape:
        raise ValueError("finetune must be a single model, but was an ensemble")
    require_networks(deepmd("fine-tuning", model), "fine-tuning")
    return model


def _origin(recipe: Recipe, pretrained: Potential | None, resumed: Checkpoint | None) -> tuple[origin.Origin, int]:
    """The part of a checkpoint's origin that needs no data, and the seed of a new model's weights."""
    model_seeds, seed = list(config.seeds(recipe.model)), recipe.seed or 0
    if recipe.seed is None and not model_seeds:
        seed = secrets.randbelow(2**31) if resumed is None else resumed.origin.get("seed", 0)
    combined = int(np.random.SeedSequence([seed, *model_seeds]).generate_state(1)[0])
    # Fine-tuning draws no weights, so there the model's seeds must change the batches.
    batch_seed = resumed.origin.get("batch_seed", seed) if resumed else seed if pretrained is None else combined
    weights = None if pretrained is None else origin.checksum(jax.tree.leaves(pretrained.parameters))
    return {"model": recipe.model.entries, "finetune": weights, "seed": seed, "batch_seed": batch_seed}, combined


def _data(recipe: Recipe, start: Start, keys: Mapping[str, str | None] | None) -> tuple[Systems, Systems | None]:
    reader = LabelReader(keys, hessians=recipe.loss.has("h"))

    def read(path: str) -> list[Frame]:
        elements = start.input_types if any(deepmd_data.systems(Path(path))) else None
        return read_with(reader, path, start.readable_types, elements)

    training = read_systems(recipe.training_data, read)
    validation = None if recipe.validation_data is None else read_systems(recipe.validation_data, read)
    reader.require_keys_found()
    if recipe.loss.has("h") and all(frame.hessian is None for frame in training.frames):
        raise ValueError("loss.start_pref_h and limit_pref_h must be 0, since no training frame has a hessian.npy")
    if recipe.loss.has("v") and all(frame.virial is None for frame in training.frames):
        warn("loss.start_pref_v and limit_pref_v have no effect, since no training frame has a virial")
    return training, validation


def _check_restart(
    recipe: Recipe, record: origin.Origin, resumed: Checkpoint, path: Path, training: Systems, steps: int
) -> None:
    if resumed.step > steps:
        origin.refuse_restart(path, f"it is past the input's last step, which is {steps}")
    if "data" not in resumed.origin and resumed.origin["finetune"] is None:
        # Format version 1 has no checksum of the data, but a new model's offsets come from the data's energies.
        fresh = Start(recipe, None).model(training.frames, 0).core.offset_terms(np)
        if not np.allclose(fresh[:-1].sum(0), resumed.baseline[:-1].sum(0), rtol=1e-6):
            origin.refuse_restart(path, "the training data has changed since it was written")
    if changed := origin.changed_settings(record, resumed.origin, path, resumed.step == steps):
        _note(f"from step {resumed.step} on, the run uses the new {', '.join(changed)}")
    elif resumed.step == steps:
        _note(f"{path} is already at the last step")


def _note(message: str) -> None:
    tqdm.write(f"gradlib: {message}", file=sys.stderr)
