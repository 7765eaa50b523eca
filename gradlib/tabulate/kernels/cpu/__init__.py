"""XLA kernels for the CPU, and the choice among them.

A few components take a loop over each atom's slots, or fused loops on all cores if the input is large. Many components,
as in a Hessian, take matrix products.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from gradlib._core import versions
from gradlib._core.machine import core_count
from gradlib.tabulate.kernels import composed, xla_flat
from gradlib.tabulate.kernels.cpu import fused, per_atom, products
from gradlib.tabulate.kernels.cpu.fusing import apart
from gradlib.tabulate.kernels.cpu.products import deposit
from gradlib.tabulate.kernels.gating import Gate

__all__ = ["contract", "deposit", "expand", "pull", "spread"]

# In table values. Below these, a fused loop gains less than it costs to compile.
_LEAST_FUSED_CONTRACT = 2**21
_LEAST_FUSED_EXPAND = 2**18
_LEAST_FUSED_LOOKUP = 2**14
# Beyond these, a loop's sums no longer fit the vector registers.
_MOST_FUSED_COMPONENTS = 5
_MOST_FUSED_SUMS = 12
_MOST_SLOTS_IN_ONE_STEP = 64


class _PerAtomLimits(NamedTuple):
    """The most that the loops over each atom's slots take. With more table values, using all cores is faster."""

    values: int
    components: int
    orders: int


_PER_ATOM_CONTRACT = _PerAtomLimits(values=2**22, components=9, orders=3)
_PER_ATOM_EXPAND = _PerAtomLimits(values=2**20, components=4, orders=2)  # beyond these, its body has too many steps
_LEAST_PER_ATOM_SLOTS = 4


def contract(
    row: Array, offset: Array, gate: Gate | None, table: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    (_, slots, components), is_large = weights[0].shape, row.size * table.shape[2] >= _LEAST_FUSED_CONTRACT
    if slots == 1 and (components == 1 or len(orders) == 1):
        return _apart_if_large(lambda: fused.single_slot(row, offset, gate, table, weights, orders), row, table)
    if _goes_per_atom(row, gate, table, components, orders, _PER_ATOM_CONTRACT):
        return per_atom.contract(row, offset, table, weights, orders)
    # The fused loop takes a few slots of every atom, which is a slow way to read a gate from memory.
    if is_large and gate is None and slots >= fused.LEAST_SLOTS and components <= _MOST_FUSED_COMPONENTS:
        return fused.contract(row, offset, table, weights, orders)
    return products.contract(row, offset, gate, table, weights, orders=orders)


def expand(
    row: Array, offset: Array, gate: Gate | None, table: Array, y: Array, *, orders: tuple[int, ...]
) -> list[Array]:
    if _goes_per_atom(row, gate, table, y.shape[1], orders, _PER_ATOM_EXPAND):
        return per_atom.expand(row, offset, table, y, orders)
    if y.shape[1] * len(orders) <= _MOST_FUSED_SUMS:
        if _is_large(row, table):
            return fused.expand(row, offset, gate, table, y, orders)
        if row.size <= _MOST_SLOTS_IN_ONE_STEP:
            return fused.expand_in_one_step(row, offset, gate, table, y, orders)
    return products.expand(row, offset, gate, table, y, orders=orders)


def pull(
    row: Array, offset: Array, gate: Gate | None, table: Array, weights: Array, y: Array, *, orders: tuple[int, int]
) -> list[Array]:
    if _goes_per_atom(row, gate, table, y.shape[1], orders, _PER_ATOM_EXPAND):
        return per_atom.pull(row, offset, table, weights, y, orders)
    return composed.pull(expand, row, offset, gate, table, weights, y, orders=orders)


def spread(
    row: Array, offset: Array, table: Array, y: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    return _apart_if_large(lambda: xla_flat.spread(row, offset, table, y, weights, orders=orders), row, table)


def _goes_per_atom(
    row: Array, gate: Gate | None, table: Array, components: int, orders: tuple[int, ...], most: _PerAtomLimits
) -> bool:
    has_few_sums = components <= most.components and len(orders) <= most.orders
    is_list = gate is None and row.shape[1] >= _LEAST_PER_ATOM_SLOTS
    suits_one_core = core_count() == 1 or row.size * table.shape[2] <= most.values
    return versions.COMPILES_WHOLE_LOOPS and has_few_sums and is_list and suits_one_core


def _apart_if_large(function: Callable[[], Array], row: Array, table: Array) -> Array:
    return apart(function, row) if _is_large(row, table) else function()


def _is_large(row: Array, table: Array) -> bool:
    is_narrow_lookup = row.shape[1] == 1 and table.shape[2] <= 4  # matrix products serve it badly
    return row.size * table.shape[2] >= (_LEAST_FUSED_LOOKUP if is_narrow_lookup else _LEAST_FUSED_EXPAND)
