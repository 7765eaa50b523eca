"""What a model remembers of its file beyond the numbers, so that it can be written back."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np

from gradlib.atomistic.formats.dp.tree import Tree

FORMAT_VERSION = 3
"""Of the entries under a file's top-level key "gradlib". A file states the lowest that holds it.

2 adds the tables' `order`. 3 adds stored tables, parts without knots, the rules "pt-expt", and `only`.
"""


@dataclasses.dataclass(frozen=True)
class Source:
    """A model's tree without its arrays, and with one network in place of each collection. It changes no value.

    It does not survive `jit` or `tree.map`. As a part of the pytree's structure it would either keep models apart that
    differ only in seeds or dates, or let JAX's caches hand one model's training input to another.
    """

    text: str = dataclasses.field(default="", repr=False)

    @classmethod
    def of(cls, tree: Tree) -> "Source":
        script = {"model_def_script": tree.get("model_def_script")}
        return cls(json.dumps({**_skeleton(tree), **script}, default=_plain, skipkeys=True))

    def tree(self) -> Tree | None:
        return json.loads(self.text) if self.text else None


jax.tree_util.register_pytree_node(Source, lambda source: ((), None), lambda *_: Source())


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
