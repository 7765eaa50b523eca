"""XLA kernels for the CPU: fused loops for a few components, and matrix products for many, as in a Hessian."""

from collections.abc import Callable, Sequence

from jax import Array

from gradlib.tabulate.kernels import xla_flat
from gradlib.tabulate.kernels.cpu import fused, products
from gradlib.tabulate.kernels.cpu.fusing import apart
from gradlib.tabulate.kernels.cpu.products import deposit
from gradlib.tabulate.kernels.gating import Gate

__all__ = ["contract", "deposit", "expand", "spread"]

# In table values. Below these, a fused loop gains less than it costs to compile.
_LEAST_FUSED_CONTRACT = 2**21
_LEAST_FUSED_EXPAND = 2**18
_LEAST_FUSED_LOOKUP = 2**14
# Beyond these, a loop's sums no longer fit the vector registers.
_MOST_FUSED_COMPONENTS = 5
_MOST_FUSED_SUMS = 12


def contract(
    row: Array, offset: Array, gate: Gate | None, table: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    (_, slots, components), is_large = weights[0].shape, row.size * table.shape[2] >= _LEAST_FUSED_CONTRACT
    if slots == 1 and (components == 1 or len(orders) == 1):
        return _apart_if_large(lambda: fused.single_slot(row, offset, gate, table, weights, orders), row, table)
    # The fused loop takes a few slots of every atom, which is a slow way to read a gate from memory.
    if is_large and gate is None and slots >= fused.LEAST_SLOTS and components <= _MOST_FUSED_COMPONENTS:
        return fused.contract(row, offset, table, weights, orders)
    return products.contract(row, offset, gate, table, weights, orders=orders)


def expand(
    row: Array, offset: Array, gate: Gate | None, table: Array, y: Array, *, orders: tuple[int, ...]
) -> list[Array]:
    if _is_large(row, table) and y.shape[1] * len(orders) <= _MOST_FUSED_SUMS:
        return fused.expand(row, offset, gate, table, y, orders)
    return products.expand(row, offset, gate, table, y, orders=orders)


def spread(
    row: Array, offset: Array, table: Array, y: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    return _apart_if_large(lambda: xla_flat.spread(row, offset, table, y, weights, orders=orders), row, table)


def _apart_if_large(function: Callable[[], Array], row: Array, table: Array) -> Array:
    return apart(function, row) if _is_large(row, table) else function()


def _is_large(row: Array, table: Array) -> bool:
    is_narrow_lookup = row.shape[1] == 1 and table.shape[2] <= 4  # matrix products serve it badly
    return row.size * table.shape[2] >= (_LEAST_FUSED_LOOKUP if is_narrow_lookup else _LEAST_FUSED_EXPAND)
