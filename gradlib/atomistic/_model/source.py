"""What a model remembers of its file beyond the numbers that it computes with, so that saving it loses nothing.

This cannot be in the pytree's structure. That would keep models apart that differ only in a seed or a date, and make
each compile anew. So the model has a small array as a key, which passes through `jit`, and the rest is kept here.
"""

import hashlib
import json
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib.atomistic.formats.dp.tree import Tree

FORMAT_VERSION = 3
"""The version of the entries under a file's top-level key "gradlib". A file states the lowest version that holds it.

Version 2 adds the tables' `order`. Version 3 adds stored tables, parts without knots, the rules "pt-expt", and `only`.
"""


class Source(NamedTuple):
    text: str = ""
    """The model's tree as JSON, without its arrays, and with one network in place of each collection."""
    float64_model: Any = None
    """The model in NumPy arrays, if it was read as float32 only because `jax_enable_x64` was off."""

    @classmethod
    def of(cls, tree: Tree, float64_model: Any = None) -> "Source":
        script = {"model_def_script": tree.get("model_def_script")}
        return cls(
            json.dumps({**_skeleton(tree), **script, "time": None}, default=_plain, skipkeys=True), float64_model
        )

    def tree(self) -> Tree | None:
        return json.loads(self.text) if self.text else None


_SOURCES: dict[tuple[float, ...], Source] = {}


def remembered(source: Source) -> np.ndarray:
    """The key of `source`: a hash of its contents, in four numbers that float32 holds exactly."""
    digest = hashlib.sha256(json.dumps(source.tree(), sort_keys=True).encode())
    for array in jax.tree.leaves(source.float64_model):
        digest.update(array.tobytes())
    key = np.frombuffer(digest.digest()[:8], "<u2").astype(np.float32)
    _SOURCES[tuple(key.tolist())] = source
    return key


def recalled(key: Any) -> Source:
    """The source with this key. It is empty if the key has been changed, as by averaging two models."""
    return _SOURCES.get(tuple(np.asarray(key).tolist()), Source())


def _skeleton(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_skeleton(value) for value in node]
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if key not in ("compress", "gradlib")}
    if isinstance(kept.get("@variables"), dict):
        kept["@variables"] = dict.fromkeys(kept["@variables"])
    if "stored_tables" in kept:
        kept["stored_tables"] = None
    if isinstance(kept.get("networks"), list):
        kept["networks"] = kept["networks"][:1]
    return {key: _skeleton(value) for key, value in kept.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
