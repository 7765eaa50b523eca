"""Reads the values in the tree of a model file or a training input, and checks the type of each."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

REQUIRED: Any = object()


@dataclasses.dataclass(frozen=True)
class Node:
    """A dict of the tree, and its path. For a wrong value, each method raises a ValueError that names the key."""

    entries: dict[str, Any]
    path: str = ""

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def fail(self, key: str, requirement: str) -> NoReturn:
        value = self.entries.get(key)
        found = f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else _short(value)
        raise ValueError(f"{self.name(key)} must be {requirement}, but was {found}")

    def refuse(self, key: str, advice: str) -> NoReturn:
        raise ValueError(f"{self.name(key)} = {_short(self.entries.get(key))} is not supported: {advice}")

    def refuse_if_set(self, *keys: str) -> None:
        for key in keys:
            value = self.entries.get(key)
            if value is not None and not (isinstance(value, bool | int | np.bool_ | np.integer) and value == 0):
                self.refuse(key, "gradlib does not implement it")

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        value = self.entries.get(key)
        if value is None and default is REQUIRED:
            raise ValueError(f"{self.name(key)} is missing")
        return default if value is None else value

    def child(self, key: str, default: Any = REQUIRED) -> "Node":
        if not isinstance(entries := self.get(key, default), dict):
            self.fail(key, "a dict")
        return Node(entries, self.name(key))

    def items(self, key: str, default: Any = REQUIRED) -> list[Any]:
        if not isinstance(values := self.get(key, default), list | tuple):
            self.fail(key, "a list")
        return list(values)

    def children(self, key: str, chosen: Sequence[int] | None = None) -> list["Node"]:
        """The dicts in the list under `key`, or only those at the `chosen` indices. The list may not be empty."""
        values = Node({f"{key}[{i}]": value for i, value in enumerate(self.items(key))}, self.path)
        if not values.entries:
            self.fail(key, "a list that is not empty")
        return [values.child(f"{key}[{i}]") for i in (range(len(values.entries)) if chosen is None else chosen)]

    def text(self, key: str, default: Any = REQUIRED) -> str:
        if not isinstance(value := self.get(key, default), str):
            self.fail(key, "a string")
        return value

    def flag(self, key: str, default: Any = REQUIRED) -> bool:
        if not isinstance(value := self.get(key, default), bool | np.bool_):
            self.fail(key, "true or false")
        return bool(value)

    def integer(self, key: str, default: Any = REQUIRED, *, minimum: int = 0) -> int:
        if not is_integer(value := self.get(key, default)) or value < minimum:
            self.fail(key, f"an integer, {minimum} or more")
        return int(value)

    def number(self, key: str, default: Any = REQUIRED) -> float:
        value = self.get(key, default)
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not (is_integer(value) or isinstance(value, float | np.floating)) or not -1e30 < value < 1e30:
            self.fail(key, "a finite number")
        return float(value)

    def array(self, key: str, *shapes: tuple[int, ...]) -> np.ndarray:
        """A finite array of floats. It may have any of `shapes`, and gets the first. -1 means any length but 0."""
        value = self.get(key)
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
            self.fail(key, "an array of floats")
        if not any(_fits(value.shape, shape) for shape in shapes):
            self.fail(key, f"an array of shape {shapes[0]}".replace("-1", "any"))
        if not np.isfinite(value).all():
            raise ValueError(f"{self.name(key)} must be finite, but held {value[~np.isfinite(value)].flat[0]}")
        return value if _fits(value.shape, shapes[0]) else value.reshape(shapes[0])

    def optional_array(self, key: str, *shapes: tuple[int, ...]) -> np.ndarray | None:
        return None if self.entries.get(key) is None else self.array(key, *shapes)

    def type_pairs(self, key: str, types: int) -> tuple[tuple[int, int], ...]:
        """Unordered pairs of types, each once."""
        pairs = self.items(key, [])
        for pair in pairs:
            is_pair = isinstance(pair, list | tuple) and len(pair) == 2
            if not is_pair or not all(is_integer(t) and 0 <= t < types for t in pair):
                self.fail(key, f"pairs of types from 0 to {types - 1}")
        return tuple(sorted({(int(min(pair)), int(max(pair))) for pair in pairs}))

    def optional_numbers(self, key: str) -> list[float | None]:
        """A list of numbers and nulls, such as `atom_ener`. An entry may also be a list of one number."""
        values = (value[0] if isinstance(value, list) and len(value) == 1 else value for value in self.items(key, []))
        return [None if value is None else Node({key: value}, self.path).number(key) for value in values]

    def require_version(self, newest: int) -> None:
        if self.integer("@version", 1) > newest:
            self.refuse("@version", f"the newest that gradlib reads is {newest}")


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _fits(shape: tuple[int, ...], pattern: tuple[int, ...]) -> bool:
    return len(shape) == len(pattern) and all(n > 0 and wanted in (n, -1) for n, wanted in zip(shape, pattern))


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
