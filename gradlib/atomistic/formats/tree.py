"""The tree of dicts, lists and arrays that every model format holds."""

from collections.abc import Callable
from typing import Any

from gradlib.atomistic.formats import limits

Tree = dict[str, Any]


def map_variables(convert: Callable[[Any], Any], tree: Tree) -> Tree:
    """A copy of `tree` with `convert` applied to what stands for an array: each non-null leaf below "@variables"."""
    nodes = 0

    def visit(node: Any, depth: int, is_variable: bool) -> Any:
        nonlocal nodes
        nodes += 1
        if depth > limits.MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {limits.MAX_NESTING} levels")
        if nodes > limits.MAX_NODES:
            raise ValueError(f"it has more than the limit of {limits.MAX_NODES} entries")
        if isinstance(node, dict) and not (is_variable and node.get("@class") == "np.ndarray"):
            return {key: visit(value, depth + 1, is_variable or key == "@variables") for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [visit(value, depth + 1, is_variable) for value in node]
        return convert(node) if is_variable and node is not None else node

    return visit(tree, 0, False)
