"""Pallas Mosaic GPU kernels, in float32 and float64. Importing this package imports Pallas."""

from collections.abc import Sequence

from jax import Array

from gradlib.tabulate.kernels.gpu import contracting, expanding, single_slot
from gradlib.tabulate.kernels.runs import last_run_start
from gradlib.tabulate.kernels.xla_sorted import deposit

__all__ = ["contract", "deposit", "expand"]


def contract(
    row: Array, offset: Array, gate: Array | None, table: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    if row.shape[1] == 1:
        return single_slot.contract(row, offset, gate, table, weights, orders)
    return contracting.contract(row, offset, gate, last_run_start(row, offset, gate), table, weights, orders)


def expand(
    row: Array, offset: Array, gate: Array | None, table: Array, y: Array, *, orders: tuple[int, ...]
) -> list[Array]:
    if row.shape[1] == 1:
        return single_slot.expand(row, offset, gate, table, y, orders)
    return expanding.expand(row, offset, gate, last_run_start(row, offset, gate), table, y, orders)
