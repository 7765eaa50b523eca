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

from gradlib.atomistic._api.atomic_model import deepmd
from gradlib.atomistic._api.frame import Frame
from gradlib.atomistic._api.loading import AnyModel, load
from gradlib.atomistic._model.model import require_networks
from gradlib.atomistic._neighbors.structure import blaming
from gradlib.atomistic._runtime.warning import warn
from gradlib.atomistic._training.frames import read_with
from gradlib.atomistic._training.padding import Padding
from gradlib.atomistic._training.trainer import checkpoints, knots, provenance, run_files
from gradlib.atomistic._training.trainer.checkpoints import Checkpoint
from gradlib.atomistic._training.trainer.gradients import Gradients
from gradlib.atomistic._training.trainer.input_file import read_input, standardised
from gradlib.atomistic._training.trainer.loop import TrainingLoop
from gradlib.atomistic._training.trainer.loss import TensorLoss
from gradlib.atomistic._training.trainer.model_section import ModelSection
from gradlib.atomistic._training.trainer.schedule import checked_schedule
from gradlib.atomistic._training.trainer.systems import Systems, read_systems
from gradlib.atomistic._training.trainer.training_input import TrainingInput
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
) -> AnyModel:
    """The body of `train`, which describes the arguments."""
    is_file = not isinstance(source, Mapping)
    naming_input = functools.partial(blaming, os.fspath(source)) if is_file else contextlib.nullcontext
    with naming_input():
        options = TrainingInput(standardised(read_input(source) if is_file else source))
    pretrained = _pretrained(finetune)
    inputs = [os.fspath(each) for each in (source, finetune) if isinstance(each, str | os.PathLike)]
    with run_files.owning_files(options, output and os.fspath(output), inputs):
        paths = checkpoints.existing(options.checkpoint_prefix) if restart else []
        resumed = checkpoints.read(paths[-1]) if paths else None
        record, model_seed = _provenance(options, pretrained, resumed)
        if resumed is not None:
            with blaming(f"cannot restart from {paths[-1]}"):
                provenance.require_same_start(record, resumed.provenance)
        with naming_input():
            section = ModelSection(options, pretrained if resumed is None else resumed.model)
            if isinstance(options.loss, TensorLoss) == (section.kind == "energy"):
                wanted = "'ener'," if section.kind == "energy" else "'tensor', with pref and pref_atomic,"
                raise ValueError(f"loss.type must be {wanted} since the model gives the {section.kind}")

        training, validation = _data(options, section, keys)
        schedule = checked_schedule(options.learning_rate, steps := options.steps(training))
        model = section.first_model(training.frames, model_seed) if resumed is None else resumed.model
        trainable = section.trainable(model)
        record["data"] = provenance.data_checksum(training, model.type_map)
        record["settings"] = options.settings | {"trainable": jax.tree.leaves(trainable)}
        if options.loss.has("h"):
            hessians = provenance.checksum(frame.hessian for frame in training.frames)
            record["settings"] |= {"hessian_atoms": hessian_atoms, "Hessians": hessians}

        if resumed is None:
            zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), model.parameters)
            baseline = model.core.offset_terms(np) if model.kind == "energy" else np.zeros((1, len(model.type_map)))
            first = Checkpoint(0, model, (zeros, zeros), baseline, record)
        else:
            with blaming(f"cannot restart from {paths[-1]}"):
                _check_restart(options, record, resumed, training)
            first = resumed._replace(provenance=record | {"finetune": resumed.provenance["finetune"]})
        padding = Padding(model.dense(), training.frames + (validation.frames if validation else []), first.baseline)
        if resumed is None or (model.min_distance is not None and padding.closest < model.min_distance):
            first = first._replace(model=knots.for_training(model, padding.closest))
        if resumed is None:
            if restart:
                warn(f"there is no checkpoint {options.checkpoint_prefix}-STEP.dp, so the run starts at step 0")
            run_files.set_aside_earlier_run(options)
        if not options.has_seed:
            _note(f"the input has no seed, so this run uses the seed {record['seed']}; to repeat it, set training.seed")

        gradients = Gradients(options.loss, padding, training, devices, hessian_atoms)
        loop = TrainingLoop(options, first, trainable, (training, validation), padding, gradients)
        model = knots.for_use(loop.until(steps, schedule, progress, report))
        if options.change_bias_after_training:
            model = section.with_refitted_offsets(model, training.frames)
        if output is not None:
            model.save(output)
        return model


def _pretrained(finetune: Any) -> AnyModel | None:
    if finetune is None:
        return None
    model = finetune if isinstance(finetune, AnyModel) else load(finetune)
    if model.core.ensemble_shape:
        raise ValueError("finetune must be a single model, but was an ensemble")
    require_networks(deepmd("fine-tuning", model), "fine-tuning")
    return model


def _provenance(options: TrainingInput, pretrained: AnyModel | None, resumed: Checkpoint | None) -> tuple[Any, int]:
    """The part of a checkpoint's provenance that needs no data, and the seed of a new model's weights."""
    seed = options.seed or 0
    if not options.has_seed:
        seed = secrets.randbelow(2**31) if resumed is None else resumed.provenance.get("seed", 0)
    combined = int(np.random.SeedSequence([seed, *options.model_seeds]).generate_state(1)[0])
    # Fine-tuning draws no weights, so there the model's seeds must change the batches.
    batch_seed = resumed.provenance.get("batch_seed", seed) if resumed else seed if pretrained is None else combined
    weights = None if pretrained is None else provenance.checksum(jax.tree.leaves(pretrained.parameters))
    return {"model": options.model.entries, "finetune": weights, "seed": seed, "batch_seed": batch_seed}, combined


def _data(options: TrainingInput, section: ModelSection, keys: Any) -> tuple[Systems, Systems | None]:
    reader = LabelReader(keys, options.loss.has("h"), section.kind)

    def read(path: str) -> list[Frame]:
        elements = section.input_types if any(deepmd_data.systems(Path(path))) else None
        return read_with(reader, path, section.readable_types, elements, None, section.selected_types)

    training = read_systems(options.training_data, read)
    validation = None if options.validation_data is None else read_systems(options.validation_data, read)
    reader.require_keys_found()
    if options.loss.has("h") and all(frame.hessian is None for frame in training.frames):
        raise ValueError("loss.start_pref_h and limit_pref_h must be 0, since no training frame has a hessian.npy")
    if options.loss.has("v") and all(frame.virial is None for frame in training.frames):
        warn("loss.start_pref_v and limit_pref_v have no effect, since no training frame has a virial")
    if isinstance(options.loss, TensorLoss):
        _check_tensor_labels(options.loss, training.frames)
    return training, validation


def _check_tensor_labels(loss: TensorLoss, frames: list[Frame]) -> None:
    kind = frames[0].kind
    terms = [("lc", "pref_atomic", "atomic", f"atomic_{kind}"), ("gl", "pref", "total", kind)]
    causes = [
        f"no training frame has the label {label}, which loss.{key} weighs"
        for term, key, field, label in terms
        if loss.has(term) and all(getattr(frame, field) is None for frame in frames)
    ]
    if len(causes) == sum(map(loss.has, loss.titles)):
        raise ValueError(f"the loss would be zero: {causes[0]}. Give the other prefactor a value above 0")
    for cause in causes:
        warn(f"{cause}, so that term has no effect")


def _check_restart(options: TrainingInput, record: Any, resumed: Checkpoint, training: Systems) -> None:
    if "data" not in resumed.provenance and resumed.provenance["finetune"] is None:
        # Format version 1 has no checksum of the data, but a new model's offsets come from the data's energies.
        fresh = ModelSection(options, None).first_model(training.frames, 0).core.offset_terms(np)
        if not np.allclose(fresh[:-1].sum(0), resumed.baseline[:-1].sum(0), rtol=1e-6):
            provenance.refuse_restart(provenance.OTHER_DATA)
    steps_left = options.steps(training) - resumed.step
    if changed := provenance.changed_settings(record, resumed.provenance, steps_left):
        _note(f"from step {resumed.step} on, the run uses the new {', '.join(changed)}")
    elif not steps_left:
        _note("the last checkpoint is already at the last step")


def _note(message: str) -> None:
    tqdm.write(f"gradlib: {message}", file=sys.stderr)
