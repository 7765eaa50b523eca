"""The record of what made a checkpoint, and the rules for restarting from it.

The record is a dict with these keys. Checkpoints of format version 1 have only the first two.

    model        the `model` section of the input
    finetune     a checksum of the weights that fine-tuning started from, or None
    seed         `training.seed`, which the run draws if the input has no seed at all
    batch_seed   the seed of the batches
    data         a checksum of the training frames
    settings     the options that decide how a step changes the weights. A restart may change them for the steps left.
"""

import json
import zlib
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from gradlib._core.advice import spelled
from gradlib.atomistic._api.frame import Frame, structure_of
from gradlib.atomistic._training.trainer.model_section import all_trainable
from gradlib.atomistic._training.trainer.systems import Systems

Provenance = dict[str, Any]
OTHER_DATA = "the training data has changed since it was written"


def checksum(arrays: Iterable[Any]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(b"none" if array is None else np.asarray(array).tobytes(), total)
    return total


def data_checksum(systems: Systems, type_map: tuple[str, ...]) -> int:
    """It depends on the numbers in the data, and not on the names of the files. Hessians count among the settings."""

    def of_frame(frame: Frame) -> int:
        types = structure_of(frame, type_map).types.astype(np.int64)
        labels = frame.energy, frame.forces, frame.virial, frame.fparam, frame.aparam
        tensors = () if frame.kind == "energy" else (frame.total, frame.atomic, frame.atom_weight)
        return checksum([frame.positions, types, frame.cell, frame.pbc, *labels, *tensors])

    return checksum([*map(len, systems.spans), *map(of_frame, systems.frames)])


def require_same_start(given: Provenance, stored: Provenance) -> None:
    """The checks of a restart that need no data."""
    sections = [all_trainable(each["model"]) for each in (given, stored)]
    for section in sections:  # the pair table may have moved; its numbers are compared with the model's
        section |= {"type_map": str(section.get("type_map")).lower(), "use_srtab": bool(section.get("use_srtab"))}
    if changed := _changed(*sections):
        refuse_restart(f"model.{changed[0]} has changed since it was written")
    if given["finetune"] not in (None, stored["finetune"]):
        refuse_restart("that run did not start from the model to fine-tune")
    if given["seed"] != stored.get("seed", given["seed"]):
        refuse_restart(f"that run had training.seed = {stored['seed']}")


def changed_settings(given: Provenance, stored: Provenance, steps_left: int) -> list[str]:
    """The settings that a restart changes. This refuses other data, and changes that no step would follow."""
    if given["data"] != stored.get("data", given["data"]):
        refuse_restart(OTHER_DATA)
    if steps_left < 0:
        refuse_restart("it is past the input's last step")
    changed = _changed(given["settings"], stored["settings"]) if "settings" in stored else []
    if changed and not steps_left:
        refuse_restart(f"that run has finished, so no step would use the new {changed[0]}")
    return changed


def refuse_restart(cause: str) -> NoReturn:
    raise ValueError(
        f"{cause}. To start a new run, leave out {spelled('restart', True)}. To start it from this checkpoint, also "
        f"copy the file to start.dp and give {spelled('finetune', 'start.dp')}"
    )


def _changed(given: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    given = json.loads(json.dumps(given))  # as it would be stored
    return [key for key in given | stored if given.get(key) != stored.get(key)]
