"""The tree of dicts, lists and arrays that every model format holds."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from gradlib.atomistic.formats import limits

Tree = dict[str, Any]


class Unsupported(ValueError):
    """The file could be read, but gradlib does not support its model. Converting the file would not help."""


def too_deep() -> ValueError:
    return ValueError(f"its nesting is past the limit of {limits.MAX_NESTING} levels")


def map_variables(convert: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` in which `convert` is applied to every leaf below "@variables", where the arrays are kept.

    All other leaves must be values that JSON can hold. The limits on nesting and on entries are checked on the way, so
    a tree that contains itself raises too.
    """
    nodes = 0

    def visit(node: Any, depth: int, is_variable: bool) -> Any:
        nonlocal nodes
        nodes += 1
        if depth > limits.MAX_NESTING:
            raise too_deep()
        limits.check_count(nodes, "entries", limits.MAX_NODES)
        if isinstance(node, dict) and not (is_variable and node.get("@class") == "np.ndarray"):
            return {key: visit(value, depth + 1, is_variable or key == "@variables") for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [visit(value, depth + 1, is_variable) for value in node]
        if is_variable and node is not None:
            return convert(node)
        node = node.item() if isinstance(node, np.generic) else node
        if node is not None and not isinstance(node, str | int | float):
            raise ValueError(f'it has a value of type {type(node).__name__} outside "@variables"')
        return node

    return visit(tree, 0, False)


def plain(value: Any) -> Any:
    """A deep copy of `value`. Raises if it passes a limit, or if JSON could not hold it."""
    return map_variables(lambda _: None, value)


def parse_json(text: str | bytes) -> Any:
    limits.check_size(len(text), "its JSON", limits.MAX_TEXT_BYTES)
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise ValueError(f"its JSON is damaged ({error})") from error
