"""Kernels that gather a tile's table values into cache, and leave the rest to a matrix product."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from gradlib._core.machine import core_count
from gradlib.tabulate import hermite
from gradlib.tabulate.kernels.cpu.fusing import VECTOR_BYTES
from gradlib.tabulate.kernels.cpu.tiles import Tile, Walk, even_part
from gradlib.tabulate.kernels.gating import Gate, read_gate
from gradlib.tabulate.kernels.xla_flat import IN_BOUNDS, total_of

# XLA splits each operation on a tile over its threads, so tiles grow with the cores, until they would leave the cache.
_TILE_BYTES_PER_CORE = 600_000
_MOST_TILE_BYTES = 4_000_000
_TILE_SLOTS = 24


def contract(
    row: Array, offset: Array, gate: Gate | None, table: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    (atoms, _, components), width = weights[0].shape, table.shape[2]
    walk = _walk(row, offset, gate, values_per_slot=len(orders) * width, values_per_atom=components * width)

    def one_block(first: Tile, out: Array) -> Array:
        weights_of = walk.merging_padding(first, weights)

        def add_tile(tile: Tile, total: Array) -> Array:
            factors = weights_of(tile).reshape(tile.atoms, -1, components)
            factors = lax.optimization_barrier(factors.swapaxes(1, 2))  # XLA's fast product takes no transposes
            values = _values(tile.of(row), tile.of(offset), read_gate(gate, tile.of), table, orders)
            return total + jnp.matmul(factors, values, precision="highest")

        total = walk.over_slots(first, add_tile, jnp.zeros((first.atoms, components, width), table.dtype))
        return lax.dynamic_update_slice_in_dim(out, total, first.atom, 0, allow_negative_indices=False)

    return walk.over_atoms(one_block, jnp.zeros((atoms, components, width), table.dtype))


def expand(
    row: Array, offset: Array, gate: Gate | None, table: Array, y: Array, *, orders: tuple[int, ...]
) -> list[Array]:
    _, components, width = y.shape
    walk = _walk(row, offset, gate, values_per_slot=len(orders) * width, values_per_atom=components * width)
    spare_columns = -components % (VECTOR_BYTES // y.dtype.itemsize) if components > 1 else 0

    def one_block(first: Tile, outs: list[Array]) -> list[Array]:
        columns = jnp.pad(first.atoms_of(y).swapaxes(1, 2), ((0, 0), (0, 0), (0, spare_columns)))
        columns = lax.optimization_barrier(columns)

        def one_tile(tile: Tile, outs: list[Array]) -> list[Array]:
            values = _values(tile.of(row), tile.of(offset), read_gate(gate, tile.of), table, orders)
            sums = jnp.matmul(values, columns, precision="highest")[..., :components]
            sums = sums.reshape(tile.atoms, tile.slots, -1, components)
            return [tile.write(out, sums[:, :, i]) for i, out in enumerate(outs)]

        return walk.over_slots(first, one_tile, outs)

    outs = walk.over_atoms(one_block, [jnp.zeros((*row.shape, components), y.dtype)] * len(orders))
    return [walk.copying_to_padding(out) for out in outs]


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
    _, components, width = y.shape
    walk = _walk(row, offset, gate, values_per_slot=terms * width, values_per_atom=components * width)

    def one_block(first: Tile, out: Array) -> Array:
        weights_of, block = walk.merging_padding(first, weights), first.atoms_of(y)
        is_new = first.atom + jnp.arange(first.atoms, dtype="int32") >= first.first_new_atom

        def one_tile(tile: Tile, out: Array) -> Array:
            values = jnp.matmul(weights_of(tile).reshape(tile.atoms, -1, components), block, precision="highest")
            values = values.reshape(-1, len(orders), 1, width)
            if gate is not None:
                values *= read_gate(gate, tile.of).reshape(-1, 1, 1, width)
            bases = [jnp.stack(hermite.powers(tile.of(offset).reshape(-1), order, terms), -1) for order in orders]
            updates = total_of([basis[..., None] * values[:, i] for i, basis in enumerate(bases)])
            targets = jnp.where(is_new[:, None], tile.of(row), rows).reshape(-1)
            return out.at[targets].add(updates, mode="drop", wrap_negative_indices=False)

        return walk.over_slots(first, one_tile, out)

    return walk.over_atoms(one_block, jnp.zeros((rows, terms, width), y.dtype))


def _walk(row: Array, offset: Array, gate: Gate | None, *, values_per_slot: int, values_per_atom: int) -> Walk:
    atoms, slots = row.shape
    budget = min(_TILE_BYTES_PER_CORE * core_count(), _MOST_TILE_BYTES) // offset.dtype.itemsize
    longest = slots // 8 if gate is None else slots  # with a gate there is no padding to stop at
    tile_slots = even_part(slots, max(_TILE_SLOTS, min(longest, budget // values_per_slot)))
    tile_atoms = even_part(atoms, budget // max(tile_slots * values_per_slot, values_per_atom))
    return Walk(row, offset, gate, tile_atoms, tile_slots)


def _values(row: Array, offset: Array, gate: Array | None, table: Array, orders: tuple[int, ...]) -> Array:
    """The gated derivatives of the table, as `[atoms, slots * orders, M]`.

    The order is an axis of the gather: if two expressions shared a gathered array, XLA would write it to memory.
    """
    _, terms, width = table.shape
    shape = (row.size,) if len(orders) == 1 else (row.size, len(orders))  # an axis of length 1 can hinder fusion

    def for_each_order(array: Array) -> Array:
        return lax.broadcast_in_dim(array.reshape(-1), shape, (0,))

    first = for_each_order(terms * row)
    bases = [hermite.powers(for_each_order(offset), order, terms) for order in orders]

    def term(p: int) -> Array:
        factor = bases[0][p]
        for i, basis in enumerate(bases[1:], 1):
            factor = jnp.where(lax.broadcasted_iota("int32", shape, 1) == i, basis[p], factor)
        return factor[..., None] * table.reshape(-1, width).at[first + p].get(**IN_BOUNDS)

    values = total_of([term(p) for p in range(min(orders), terms)])
    if gate is not None:
        values *= lax.broadcast_in_dim(gate.reshape(-1, width), values.shape, (0, len(shape)))
    return values.reshape(len(row), -1, width)
