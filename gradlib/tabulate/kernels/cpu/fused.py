"""Kernels that read the table, evaluate it and add up in one loop, which stores nothing of width M per slot.

Such a loop is heavy on arithmetic and long, so XLA shares it among all cores.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from gradlib._core.machine import core_count
from gradlib.tabulate.kernels.cpu.fusing import apart, last_axis_sums, together
from gradlib.tabulate.kernels.cpu.tiles import Tile, Walk, even_part
from gradlib.tabulate.kernels.gating import Gate, read_gate
from gradlib.tabulate.kernels.runs import last_run_start
from gradlib.tabulate.kernels.xla_flat import IN_BOUNDS, gated_values, total_of

_UNROLLED = 6  # slots that one loop adds to its sums. With fewer, XLA deems it bound by memory and spares it cores
LEAST_SLOTS = 2 * _UNROLLED
_SUM_BYTES_PER_CORE = 2_500_000
_LOOP_VALUES_PER_CORE = 2**18  # enough work to be worth waking a core for
_LENGTHS = 4  # of list, for each of which `expand` compiles a loop
_LEAST_SKIPPED = 12


def contract(row: Array, offset: Array, table: Array, weights: Sequence[Array], orders: tuple[int, ...]) -> Array:
    (atoms, slots, components), width = weights[0].shape, table.shape[2]
    most = max(1, _SUM_BYTES_PER_CORE * core_count() // (components * width * table.dtype.itemsize))
    # A few atoms with long lists keep several partial sums each.
    wanted = math.ceil(_LOOP_VALUES_PER_CORE * core_count() / (atoms * width * _UNROLLED))
    parts = max(1, min(wanted, most // atoms, slots // (8 * LEAST_SLOTS)))
    walk = Walk(row, offset, None, even_part(atoms, most), LEAST_SLOTS * parts)

    def columns_of(arrays: Iterable[Array]) -> list[Array]:
        return [array[..., c] for array in arrays for c in range(components)]

    def add(totals: list[Array], row: Array, offset: Array, columns: Sequence[Array]) -> list[Array]:
        for i, values in enumerate(gated_values(row, offset, None, table, orders)):
            totals = [total + weight[..., None] * values for total, weight in zip(totals, columns[i * components :])]
        return totals

    def add_tile(tile: Tile, totals: list[Array]) -> list[Array]:
        is_new = tile.slot + walk.slot_numbers[:, : tile.slots] >= tile.first_new_slot
        columns = [jnp.where(is_new, column, 0) for column in columns_of(map(tile.of, weights))]
        # Stored, these stay out of the inner loop. Fused into it, they can keep it from being vectorised.
        stored = together([tile.of(row), tile.of(offset), *columns])
        for step in range(LEAST_SLOTS):
            rows, offsets, *columns = (array[:, step * parts : (step + 1) * parts] for array in stored)
            totals = add(totals, rows, offsets, columns)
            if (step + 1) % _UNROLLED == 0:  # with two loops the sums go back and forth, and are never copied
                totals = together(totals)
        return totals

    def one_block(first: Tile, out: Array) -> Array:
        # The slots that no tile will reach are padding, and go first, as one.
        is_skipped = walk.slot_numbers >= walk.tiles_in(first) * first.slots
        skipped = last_axis_sums([jnp.where(is_skipped, part, 0) for part in columns_of(map(first.atoms_of, weights))])
        is_first = jnp.arange(parts, dtype="int32")[None] == 0
        rows, offsets = (jnp.broadcast_to(first.atoms_of(a)[:, -1:], (first.atoms, parts)) for a in (row, offset))
        zeros = [jnp.zeros((first.atoms, parts, width), table.dtype)] * components
        totals = together(add(zeros, rows, offsets, [jnp.where(is_first, weight[:, None], 0) for weight in skipped]))
        total = jnp.stack([total.sum(1) for total in walk.over_slots(first, add_tile, totals)], 1)
        return lax.dynamic_update_slice_in_dim(out, total, first.atom, 0, allow_negative_indices=False)

    return walk.over_atoms(one_block, jnp.zeros((atoms, components, width), table.dtype))


def single_slot(
    row: Array, offset: Array, gate: Gate | None, table: Array, weights: Sequence[Array], orders: tuple[int, ...]
) -> Array:
    """`contract` with nothing to add up, as in a lookup."""
    by_order = gated_values(row, offset, read_gate(gate), table, orders)
    return total_of(part.swapaxes(1, 2) * values for part, values in zip(weights, by_order))


def expand_in_one_step(
    row: Array, offset: Array, gate: Gate | None, table: Array, y: Array, orders: tuple[int, ...]
) -> list[Array]:
    """`expand` for a few slots. XLA compiles a `scan` around it into one function only if that has few steps."""
    values = gated_values(row, offset, read_gate(gate), table, orders)
    return [jnp.stack(last_axis_sums([part * y[:, None, c] for c in range(y.shape[1])]), -1) for part in values]


def expand(
    row: Array, offset: Array, gate: Gate | None, table: Array, y: Array, orders: tuple[int, ...]
) -> list[Array]:
    components, slots = y.shape[1], row.shape[1]

    def up_to(end: int) -> list[Array]:
        """The results, if all slots from `end - 1` on are alike."""
        values = gated_values(row[:, :end], offset[:, :end], read_gate(gate), table, orders)
        sums = last_axis_sums([part * y[:, None, c] for part in values for c in range(components)])
        source = jnp.minimum(jnp.arange(slots, dtype="int32"), end - 1)
        sums = [part.at[:, source].get(**IN_BOUNDS) for part in sums] if end < slots else sums
        return [jnp.stack(sums[i : i + components], -1) for i in range(0, len(sums), components)]

    # A loop over tiles would have to put their results in place on one core.
    step = max(_LEAST_SKIPPED, math.ceil(slots / _LENGTHS))
    if gate is not None or slots <= step:
        return apart(lambda: up_to(slots), row)
    branches = [functools.partial(up_to, end) for end in (*range(step, slots, step), slots)]
    return lax.switch(last_run_start(row, offset, gate).max() // step, branches)
