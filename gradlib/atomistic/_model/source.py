"""What a model remembers of its file beyond the numbers, so that it can be written back."""

import dataclasses
import json
from typing import Any

import numpy as np

FORMAT_VERSION = 1
"""Of the entries under a file's top-level key "gradlib"."""


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A model's tree without its arrays, and with one network in place of each collection.

    All sources are equal, so that models which differ only in seeds or dates stack and share compilations. JAX may then
    hand one model's source to another of the same architecture, so nothing that changes a value may come from here.
    """

    text: str = dataclasses.field(repr=False)
    converted_graph: bool
    """Whether `dp convert-backend` made the file from a frozen TensorFlow graph."""

    @classmethod
    def of(cls, tree: dict[str, Any]) -> "Source":
        converted = tree.get("backend") == "TensorFlow" and "gradlib" not in tree
        script = {"model_def_script": tree.get("model_def_script")}
        return cls(json.dumps({**_skeleton(tree), **script}, default=_plain, skipkeys=True), converted)

    def tree(self) -> dict[str, Any]:
        return json.loads(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source)

    def __hash__(self) -> int:
        return 0


def _skeleton(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_skeleton(value) for value in node]
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if key not in ("compress", "gradlib")}
    if isinstance(kept.get("@variables"), dict):
        kept["@variables"] = dict.fromkeys(kept["@variables"])
    if isinstance(kept.get("networks"), list):
        kept["networks"] = kept["networks"][:1]
    return {key: _skeleton(value) for key, value in kept.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
