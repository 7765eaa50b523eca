"""XLA kernels with no loop over atoms, so that they stay sharded and fill an accelerator.

They loop over tiles of slots instead. A tile's `[N, T, M]` values take about as much memory as the operands do.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.tabulate import hermite
from gradlib.tabulate.kernels import runs
from gradlib.tabulate.kernels.gating import Gate, read_gate
from gradlib.tabulate.kernels.horner import taylor_terms, times_factorial

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_MOST_UNROLLED = 9


def contract(
    row: Array, offset: Array, gate: Gate | None, table: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    (atoms, slots, components), width = weights[0].shape, table.shape[2]

    def add_tile(total: Array, tile: _Tile) -> Array:
        by_order = gated_values(tile.of(row), tile.of(offset), read_gate(gate, tile.of), table, orders)
        for part, values in zip(weights, by_order):
            part, values = tile.only_new(tile.of(part), 0), tile.only_new(values, 0)
            total += jnp.einsum("nkc,nkm->ncm", part, values, precision="highest")
        return total

    zeros = jnp.zeros((atoms, components, width), table.dtype)
    return _over_tiles(add_tile, zeros, slots, components, width, arrays=1)


def expand(
    row: Array, offset: Array, gate: Gate | None, table: Array, y: Array, *, orders: tuple[int, ...]
) -> list[Array]:
    (atoms, components, width), slots = y.shape, row.shape[1]

    def fill_tile(outs: list[Array], tile: _Tile) -> list[Array]:
        values = gated_values(tile.of(row), tile.of(offset), read_gate(gate, tile.of), table, orders)
        parts = [jnp.einsum("ncm,nkm->nkc", y, part, precision="highest") for part in values]
        return [jax.lax.dynamic_update_slice_in_dim(out, part, tile.start, 1) for out, part in zip(outs, parts)]

    zeros = [jnp.zeros((atoms, slots, components), table.dtype)] * len(orders)
    return _over_tiles(fill_tile, zeros, slots, components, width, arrays=1)


def spread(
    row: Array, offset: Array, table: Array, y: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    row, y = jax.lax.optimization_barrier((row, y))  # or XLA would store the gathers, to share them with other calls
    by_order = gated_values(row, offset, None, table, orders)
    return total_of(values * mixed(part, y) for values, part in zip(by_order, weights))


def deposit(
    row: Array,
    offset: Array,
    gate: Gate | None,
    y: Array,
    weights: Sequence[Array],
    *,
    orders: tuple[int, ...],
    rows: int,
    terms: int,
) -> Array:
    (_, components, width), slots = y.shape, row.shape[1]
    if gate is None and slots != 1:
        # Padding would queue up on one row. Slots that name the row after the last are dropped.
        start = runs.last_run_start(row, offset, gate)
        weights = [runs.fold_last_run(part, start) for part in weights]
        row = jnp.where(runs.slot_numbers(row) <= start[:, None], row, rows)

    def add_tile(total: Array, tile: _Tile) -> Array:
        updates = []
        for order, part in zip(orders, weights):
            values = jnp.einsum("nkc,ncm->nkm", tile.of(part), y, precision="highest")
            values = values if gate is None else values * read_gate(gate, tile.of)
            updates.append(jnp.stack(hermite.powers(tile.of(offset), order, terms), -1)[..., None] * values[:, :, None])
        return total.at[tile.only_new(tile.of(row), rows)].add(total_of(updates), mode="drop")

    zeros = jnp.zeros((rows, terms, width), y.dtype)
    return _over_tiles(add_tile, zeros, slots, components, width, arrays=terms)


class _Tile:
    """The slots from `first` on. The last tile is moved back to fit, so it may repeat some."""

    def __init__(self, first: Any, size: int, slots: int) -> None:
        self.first, self.size, self.may_repeat = first, size, size != slots and slots % size != 0
        self.start = jnp.minimum(first, slots - size) if self.may_repeat else first

    def of(self, array: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, self.start, self.size, 1)

    def only_new(self, part: Array, fill: int) -> Array:
        return jnp.where(runs.slot_numbers(part) >= self.first - self.start, part, fill) if self.may_repeat else part


def _over_tiles(
    step: Callable[[Any, _Tile], Any], carry: Any, slots: int, components: int, width: int, *, arrays: int
) -> Any:
    """Folds `step` over tiles for which `arrays` of `[T, M]` hold about twice `KC + CM` numbers."""
    tiles = 1
    if not any(map(jax.export.is_symbolic_dim, (slots, components, width))):
        tiles = -(-slots // max(1, 2 * components * (slots + width) // (arrays * width)))
    if tiles == 1:
        return step(carry, _Tile(0, slots, slots))
    size = -(-slots // tiles)
    firsts = jnp.arange(0, slots, size, dtype="int32")
    return jax.lax.scan(lambda carry, first: (step(carry, _Tile(first, size, slots)), None), carry, firsts)[0]


def gated_values(row: Array, offset: Array, gate: Array | None, table: Array, orders: tuple[int, ...]) -> list[Array]:
    """`[N, T, M]` for each order, as expressions that XLA fuses into whatever uses them."""
    # A gather for each power, which XLA does not store. Clamped once, their addresses differ by constants.
    first = table.shape[1] * jax.lax.clamp(np.int32(0), row, jnp.int32(table.shape[0] - 1))
    lines = jax.lax.collapse(table, 0, 2)
    coefficients = [lines.at[first + power].get(**IN_BOUNDS) for power in range(min(orders), table.shape[1])]
    offset = offset[..., None]
    terms = taylor_terms(coefficients, offset, jnp.where(jnp.isinf(offset), 0, offset), orders)
    values = list(map(times_factorial, terms, orders))
    return values if gate is None else [part * gate for part in values]


def mixed(weights: Array, y: Array) -> Array:
    """`[N, K, M]`, the product of `weights` and `y`. A few components are written out, so that it fuses."""
    components = y.shape[1]
    if not are_few(components, _MOST_UNROLLED):
        return jnp.einsum("nkc,ncm->nkm", weights, y, precision="highest")
    return total_of(weights[..., c, None] * y[:, None, c] for c in range(components))


def are_few(count: int, most: int) -> bool:
    """Whether `count` terms can be written out. A symbolic number of them cannot."""
    return not jax.export.is_symbolic_dim(count) and count <= most


def total_of(terms: Iterable[Array]) -> Array:
    """A sum with no leading zero, which XLA would have to add."""
    return functools.reduce(operator.add, terms)
