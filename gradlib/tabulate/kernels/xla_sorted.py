"""`deposit` for one accelerator, in XLA.

Very many slots share a row, so adding each into the table would queue up on a few addresses. Instead the slots are
sorted by row and cut into chunks that lie within one row. A matrix product sums each chunk, and only those sums are
added into the table. Chunks go through in tiles of bounded size.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.tabulate import hermite
from gradlib.tabulate.kernels import runs, xla_flat
from gradlib.tabulate.kernels.gating import Gate, read_gate

_TILE_ELEMENTS = 2**25
_LONGEST_CHUNK = 128
_MOST_SLOTS = 2**30  # positions in the sorted list are int32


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
    (_, components, width), slots, count = y.shape, row.shape[1], row.size
    if count > _MOST_SLOTS:
        return xla_flat.deposit(row, offset, gate, y, weights, orders=orders, rows=rows, terms=terms)
    if gate is None and slots > 1:
        start = runs.last_run_start(row, offset, gate)
        weights = [runs.fold_last_run(part, start) for part in weights]
        row = jnp.where(runs.slot_numbers(row) <= start[:, None], row, rows)  # sorts to the end, and is never reached

    length = min(_LONGEST_CHUNK, 1 << (max(count // (2 * rows), 1).bit_length() - 1))
    per_chunk = width * (length * (components + len(orders)) + terms)
    tile = max(1, min(_TILE_ELEMENTS // per_chunk, count // length + min(rows, count)))

    sorted_rows, sorted_slots = jax.lax.sort((row.ravel(), jnp.arange(count, dtype="int32")), num_keys=1)
    bounds = _search(sorted_rows, jnp.arange(rows + 1, dtype="int32"), "left")
    chunks = (jnp.diff(bounds) + (length - 1)) // length
    chunks_end = jnp.cumsum(chunks, dtype="int32")

    def add_tile(i: Array, total: Array) -> Array:
        chunk = i * tile + jnp.arange(tile, dtype="int32")
        target = jnp.minimum(_search(chunks_end, chunk, "right"), rows - 1)
        first = _take(bounds, target) + (chunk - _take(chunks_end - chunks, target)) * length
        position = first[:, None] + jnp.arange(length, dtype="int32")
        is_real = (position < _take(bounds, target + 1)[:, None])[..., None]
        slot = _take(sorted_slots, position)

        ys, offsets = _take(y, slot // slots), jnp.where(is_real[..., 0], _take(offset.ravel(), slot), 0)
        sums = []
        for order, part in zip(orders, weights):
            values = (_take(part.reshape(count, components), slot)[..., None] * ys).sum(-2)
            if gate is not None:
                values *= read_gate(gate, lambda array: _take(array.reshape(count, width), slot))
            basis = jnp.stack(hermite.powers(offsets, order, terms), -1)
            sums.append(jnp.einsum("tjp,tjm->tpm", basis, jnp.where(is_real, values, 0), precision="highest"))
        target = jnp.where(chunk < chunks_end[-1], target, rows)
        return total.at[target].add(xla_flat.total_of(sums), mode="drop", indices_are_sorted=True)

    tiles = (chunks_end[-1] + (tile - 1)) // tile
    return jax.lax.fori_loop(jnp.int32(0), tiles, add_tile, jnp.zeros((rows, terms, width), y.dtype))


def _take(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _search(ordered: Array, values: Array, side: str) -> Array:
    return jnp.searchsorted(ordered, values, side=side, method="scan_unrolled").astype("int32")
