"""XLA kernels for the CPU. A tile's table values are gathered into cache, and a matrix product does the rest."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from gradlib.tabulate import quintic
from gradlib.tabulate.kernels.xla_cpu_tiles import IN_BOUNDS, Tile, Walk

_VECTOR_BYTES = 32  # a matrix product is several times slower on a part of a vector register than on a whole one


def contract(
    row: Array, offset: Array, gate: Array | None, table: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    (atoms, slots, components), width = weights[0].shape, table.shape[2]
    if slots == 1 and len(orders) == 1:
        return weights[0].swapaxes(1, 2) * _values(row, offset, gate, table, orders)
    walk = Walk(row, offset, gate, values_per_slot=len(orders) * width, values_per_atom=components * width)

    def one_block(first: Tile, out: Array) -> Array:
        weights_of = walk.merging_padding(first, weights)

        def add_tile(tile: Tile, total: Array) -> Array:
            factors = weights_of(tile).reshape(tile.atoms, -1, components)
            factors = lax.optimization_barrier(factors.swapaxes(1, 2))  # XLA's fast product takes no transposes
            values = _values(tile.of(row), tile.of(offset), tile.of(gate), table, orders)
            return total + jnp.matmul(factors, values, precision="highest")

        total = walk.over_slots(first, add_tile, jnp.zeros((first.atoms, components, width), table.dtype))
        return lax.dynamic_update_slice_in_dim(out, total, first.atom, 0, allow_negative_indices=False)

    return walk.over_atoms(one_block, jnp.zeros((atoms, components, width), table.dtype))


def expand(
    row: Array, offset: Array, gate: Array | None, table: Array, y: Array, *, orders: tuple[int, ...]
) -> list[Array]:
    _, components, width = y.shape
    walk = Walk(row, offset, gate, values_per_slot=len(orders) * width, values_per_atom=components * width)
    spare_columns = -components % (_VECTOR_BYTES // y.dtype.itemsize) if components > 1 else 0

    def one_block(first: Tile, outs: list[Array]) -> list[Array]:
        columns = jnp.pad(first.atoms_of(y).swapaxes(1, 2), ((0, 0), (0, 0), (0, spare_columns)))
        columns = lax.optimization_barrier(columns)

        def one_tile(tile: Tile, outs: list[Array]) -> list[Array]:
            values = _values(tile.of(row), tile.of(offset), tile.of(gate), table, orders)
            if tile.slots == components == 1:
                # A lookup's gradient. XLA would turn a sum into tiny products, and write out each gather for them.
                terms = (values * tile.atoms_of(y)).reshape(-1, width)
                sums = jnp.matmul(terms, jnp.ones((width, 1), y.dtype), precision="highest")
            else:
                sums = jnp.matmul(values, columns, precision="highest")[..., :components]
            sums = sums.reshape(tile.atoms, tile.slots, -1, components)
            return [tile.write(out, sums[:, :, i]) for i, out in enumerate(outs)]

        return walk.over_slots(first, one_tile, outs)

    outs = walk.over_atoms(one_block, [jnp.zeros((*row.shape, components), y.dtype)] * len(orders))
    return [walk.copying_to_padding(out) for out in outs]


def deposit(
    row: Array,
    offset: Array,
    gate: Array | None,
    y: Array,
    weights: Sequence[Array],
    *,
    orders: tuple[int, ...],
    rows: int,
) -> Array:
    _, components, width = y.shape
    walk = Walk(row, offset, gate, values_per_slot=quintic.TERMS * width, values_per_atom=components * width)

    def one_block(first: Tile, out: Array) -> Array:
        weights_of, block = walk.merging_padding(first, weights), first.atoms_of(y)
        is_new = first.atom + jnp.arange(first.atoms, dtype="int32") >= first.first_new_atom

        def one_tile(tile: Tile, out: Array) -> Array:
            values = jnp.matmul(weights_of(tile).reshape(tile.atoms, -1, components), block, precision="highest")
            values = values.reshape(-1, len(orders), 1, width)
            if gate is not None:
                values *= tile.of(gate).reshape(-1, 1, 1, width)
            bases = [jnp.stack(quintic.powers(tile.of(offset).reshape(-1), order), -1) for order in orders]
            updates = _total([basis[..., None] * values[:, i] for i, basis in enumerate(bases)])
            targets = jnp.where(is_new[:, None], tile.of(row), rows).reshape(-1)
            return out.at[targets].add(updates, mode="drop", wrap_negative_indices=False)

        return walk.over_slots(first, one_tile, out)

    return walk.over_atoms(one_block, jnp.zeros((rows, quintic.TERMS, width), y.dtype))


def _values(row: Array, offset: Array, gate: Array | None, table: Array, orders: tuple[int, ...]) -> Array:
    """The gated derivatives of the table, as `[atoms, slots * orders, M]`.

    The order is an axis of the gather: if two expressions shared a gathered array, XLA would write it to memory.
    """
    width = table.shape[2]
    shape = (row.size,) if len(orders) == 1 else (row.size, len(orders))  # an axis of length 1 can hinder fusion

    def for_each_order(array: Array) -> Array:
        return lax.broadcast_in_dim(array.reshape(-1), shape, (0,))

    first = for_each_order(quintic.TERMS * row)
    bases = [quintic.powers(for_each_order(offset), order) for order in orders]

    def term(p: int) -> Array:
        factor = bases[0][p]
        for i, basis in enumerate(bases[1:], 1):
            factor = jnp.where(lax.broadcasted_iota("int32", shape, 1) == i, basis[p], factor)
        return factor[..., None] * table.reshape(-1, width).at[first + p].get(**IN_BOUNDS)

    values = _total([term(p) for p in range(min(orders), quintic.TERMS)])
    if gate is not None:
        values *= lax.broadcast_in_dim(gate.reshape(-1, width), values.shape, (0, len(shape)))
    return values.reshape(len(row), -1, width)


def _total(parts: Sequence[Array]) -> Array:
    return sum(parts[1:], parts[0])
