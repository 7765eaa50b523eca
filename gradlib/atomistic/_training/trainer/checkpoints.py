"""Checkpoints: model files that also hold everything that a run needs to continue."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import AnyModel, from_tree, to_tree
from gradlib.atomistic._neighbors.structure import blaming
from gradlib.atomistic.formats.dp.typed_nodes import Node

FORMAT_VERSION = 2
"""The version of the entries under "training", in the file's top-level key "gradlib".

Version 2 adds the seeds, the checksum of the data and the settings to the provenance, which is stored as "origin".
"""


class Checkpoint(NamedTuple):
    step: int
    model: AnyModel
    moments: tuple[Any, Any]
    """Adam's first and second moments. Each has the structure of the model's `parameters`."""
    baseline: np.ndarray
    """The terms of the offsets that the run subtracts from the energies. A restart needs them to round the same way."""
    provenance: dict[str, Any]
    """The input and the data that made the checkpoint. See provenance.py."""


def step_of(path: Path, prefix: Path) -> int | None:
    """The step, if `path` is the name of a checkpoint with that `prefix`."""
    match = re.fullmatch(re.escape(prefix.name) + r"-(\d+)\.dp", path.name)
    return int(match[1]) if match and path.parent.resolve() == prefix.parent.resolve() else None


def existing(prefix: Path) -> list[Path]:
    """The paths of the checkpoints, the oldest first."""
    steps = {path: step_of(path, prefix) for path in prefix.parent.glob("*-*.dp")}
    return [path for _, path in sorted((step, path) for path, step in steps.items() if step is not None)]


def write(prefix: Path, checkpoint: Checkpoint, keep: int) -> Path:
    """Older checkpoints are deleted only after the new one is completely written."""
    arrays = {f"moment_{i}": np.asarray(leaf) for i, leaf in enumerate(jax.tree.leaves(checkpoint.moments))}
    ours = {"format_version": FORMAT_VERSION, "step": checkpoint.step, "origin": json.dumps(checkpoint.provenance)}
    ours["@variables"] = arrays | {"baseline": checkpoint.baseline}
    path = prefix.with_name(f"{prefix.name}-{checkpoint.step}.dp")
    tree = to_tree(checkpoint.model)
    tree["gradlib"]["training"] = ours
    formats.write_model(path, tree)
    for old in existing(prefix)[:-keep]:
        old.unlink()
    return path


def read(path: Path) -> Checkpoint:
    tree = formats.read_model(path)
    with blaming(f"cannot restart from {path}"):
        ours = Node(tree).child("gradlib").child("training")
        if ours.integer("format_version") > FORMAT_VERSION:
            ours.refuse("format_version", f"the newest that this gradlib reads is {FORMAT_VERSION}, so upgrade it")
        model, arrays = from_tree(tree, str(path)), ours.child("@variables")
        leaves, structure = jax.tree.flatten((model.parameters, model.parameters))
        moments = [arrays.array(f"moment_{i}", leaf.shape).astype(leaf.dtype) for i, leaf in enumerate(leaves)]
        baseline = arrays.array("baseline", (-1, len(model.type_map)))
        provenance = json.loads(ours.text("origin"))
        return Checkpoint(ours.integer("step"), model, jax.tree.unflatten(structure, moments), baseline, provenance)
