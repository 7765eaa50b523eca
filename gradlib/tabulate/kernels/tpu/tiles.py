"""How a TPU kernel evaluates the table for a tile: up to 128 slots of one atom, by 128 channels.

A row's coefficients for 128 channels fill one or two 8 x 128 registers. The scalar unit reads row numbers and copies
those registers, slot after slot, into a scratch buffer. Read with a stride, the buffer gives one coefficient for
all slots, so that Horner's rule runs on full registers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gradlib.tabulate.kernels.gating import read_gate
from gradlib.tabulate.kernels.horner import taylor_terms, times_factorial

LANES, SUBLANES = 128, 8


class Refs(NamedTuple):
    """What every kernel is given, for a block of atoms, a tile of slots and a slice of channels."""

    count: Any  # [atoms, 1] in SMEM: how many of the atom's slots must be read
    row: Any  # [atoms, tile] in SMEM
    offset: Any  # [atoms, 1, 128]
    gate: Any  # [atoms, tile, 128], or None
    table: Any  # [slices * rows, lines, 128], in VMEM or left in HBM
    gathered: Any = None  # [tile * lines, 128]
    semaphore: Any = None  # for copies from HBM, or None


def pack_table(table: Array) -> Array:
    """`[slices * rows, lines, 128]`, with the terms padded to 8 or 16 lines."""
    padded = pad(table, 1, SUBLANES, LANES)
    rows, lines, _ = padded.shape
    return padded.reshape(rows, lines, -1, LANES).transpose(2, 0, 1, 3).reshape(-1, lines, LANES)


def pad(array: Array, *multiples: int) -> Array:
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def for_each_atom(
    body: Callable[[Any, list[Array]], None],
    refs: Refs,
    tile_index: Any,
    slice_index: Any,
    table_shape: tuple[int, ...],
    orders: Sequence[int],
) -> None:
    """Calls `body(atom, values)` for atoms with slots in this tile. Each order's `[tile, 128]` is 0 where unused."""
    (atoms, tile), (rows, powers, width), lines = refs.row.shape, table_shape, refs.table.shape[1]

    def one_atom(atom: Any) -> None:
        count = jnp.minimum(refs.count[atom, 0] - tile_index * tile, tile)

        @pl.when(count > 0)
        def _() -> None:
            _gather(refs, atom, count, slice_index * rows, rows)
            coefficients = [refs.gathered[pl.ds(p, tile, stride=lines), :] for p in range(min(orders), powers)]
            offset = jnp.broadcast_to(refs.offset[atom], (LANES, LANES)).T[:tile]
            terms = taylor_terms(coefficients, offset, jnp.where(abs(offset) == math.inf, 0, offset), orders)
            terms = list(map(times_factorial, terms, orders))
            if refs.gate is not None:
                gate = read_gate(refs.gate, lambda ref: ref[atom])
                terms = [term * gate for term in terms]
            # Beyond these lies whatever was in memory.
            slot, channel = (jax.lax.broadcasted_iota("int32", offset.shape, axis) for axis in (0, 1))
            is_used = (slot < count) & (channel < width - slice_index * LANES)
            body(atom, [jnp.where(is_used, term, 0) for term in terms])

    _repeat(atoms, one_atom)


def _gather(refs: Refs, atom: Any, count: Any, first_row: Any, rows: int) -> None:
    def source(slot: Any) -> Any:
        return first_row + jnp.clip(refs.row[atom, slot], 0, rows - 1)

    def place(slot: Any) -> Any:
        lines = refs.table.shape[1]
        return pl.ds(pl.multiple_of(slot * lines, lines), lines)

    def copy_eight(group: Any) -> None:
        for slot in (group * SUBLANES + j for j in range(SUBLANES)):
            refs.gathered[place(slot), :] = refs.table[source(slot)]

    def transfer(slot: Any, row: Any) -> Any:
        return pltpu.make_async_copy(refs.table.at[row], refs.gathered.at[place(slot)], refs.semaphore)

    if refs.semaphore is None:
        _repeat((count + (SUBLANES - 1)) >> 3, copy_eight)
    else:
        _repeat(count, lambda slot: transfer(slot, source(slot)).start())
        _repeat(count, lambda slot: transfer(slot, first_row).wait())  # a wait needs only the size


def _repeat(count: Any, body: Callable[[Any], None]) -> None:
    jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), lambda i, _: body(i), None)
