"""The tables of a compressed graph, which have no networks behind them, to and from their node."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradlib.atomistic.formats import limits
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node
from gradlib.tabulate import hermite
from gradlib.tabulate.record import with_error
from gradlib.tabulate.table import Table

_TERMS = 6


def read(node: Node, count: int) -> Table:
    """`count` tables, stacked, in NumPy arrays. Beyond its ends each follows its tangent, as in DeePMD-kit 3.2."""
    variables, members, width = node.child("@variables"), [], -1
    for i in range(count):
        knots = variables.array(f"knots_{i}", (-1,))
        if len(knots) < 2 or not (np.diff(knots) > 0).all():
            variables.fail(f"knots_{i}", "increasing")
        rows = variables.array(f"rows_{i}", (len(knots) - 1, _TERMS, width))
        upper_end, width = hermite.derivatives(rows[-1], np.diff(knots[-2:]), 2)[0], rows.shape[-1]
        coefficients: Any = hermite.with_tangents(rows, rows[0, :2], upper_end).astype(rows.dtype)
        members.append(Table(knots, coefficients))  # type: ignore[arg-type]
    limits.check_size(count * max(each.coefficients.nbytes for each in members), f"{node.path}, stacked,")
    return stacked(members, max(each.rows for each in members))


def node_of(table: Any) -> Tree:
    members = (member(table, i) for i in range(len(table.knots)))
    return nodes.stored_tables([(each.knots, each.coefficients[1:-1]) for each in members])


def stacked(members: Sequence[Table], rows: int) -> Table:
    """`Table.stack`, on the host, where it compiles nothing."""
    padded = (each.padded(rows) for each in jax.device_get(members))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *padded)


def member(table: Any, index: int) -> Any:
    """One table of a stack, as it was before it was padded, in NumPy arrays."""
    own = jax.tree.map(lambda array: np.asarray(array)[index], table)
    padding = int((own.knots[1:] == own.knots[0]).sum())
    rows: Any = np.delete(own.coefficients, slice(1, 1 + padding), axis=0)  # row 0 is the tangent
    return with_error(Table(own.knots[padding:], rows), own.error)
