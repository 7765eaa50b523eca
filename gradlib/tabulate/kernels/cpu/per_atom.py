"""Kernels that loop over each atom's slots, up to its own padding, with all their sums in the first-level cache.

They are for versions of XLA that compile a whole loop into one function, which runs on one core. XLA does that only
while each loop's body has very few steps, so whatever can be done for all atoms at once is done outside.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradlib.tabulate.kernels.cpu.fusing import VECTOR_BYTES, last_axis_sums, together
from gradlib.tabulate.kernels.horner import taylor_terms, times_factorial
from gradlib.tabulate.kernels.runs import last_run_start, slot_numbers
from gradlib.tabulate.kernels.xla_flat import gated_values, total_of

_GROUP = 4  # slots that one loop over the width adds to the sums. With fewer, LLVM leaves a narrow table in scalars


def contract(row: Array, offset: Array, table: Array, weights: Sequence[Array], orders: tuple[int, ...]) -> Array:
    (atoms, slots, components), width = weights[0].shape, table.shape[2]
    table = _in_whole_vectors(table, row, table)
    groups = last_run_start(row, offset, None) // _GROUP + 1

    # The slots that no group will reach are padding, and go first, as one.
    is_skipped = slot_numbers(row) >= _GROUP * groups[:, None]
    skipped = last_axis_sums([jnp.where(is_skipped, part[..., c], 0) for part in weights for c in range(components)])
    of_padding = total_of(
        jnp.stack(skipped[i * components :][:components], 1)[..., None] * values
        for i, values in enumerate(gated_values(row[:, -1:], offset[:, -1:], None, table, orders))
    )

    def one_atom(atom: Array, out: Array) -> Array:
        def add_group(number: Array, total: Array) -> Array:
            group = [number * _GROUP + i for i in range(_GROUP)]
            values = [part for slot in group for part in _values(row, offset, table, orders, atom, slot)]
            values = lax.optimization_barrier(together(values))  # two loops fit the vector registers, and one does not
            factors = [weights_at(part, slot) for slot in group for part in weights]
            return total_of([total, *(factor[:, None] * part[None] for factor, part in zip(factors, values))])

        def weights_at(part: Array, slot: Array) -> Array:
            return jnp.where(slot < slots, _at(part, atom, slot), 0) if slots % _GROUP else _at(part, atom, slot)

        return _put(out, lax.fori_loop(jnp.int32(0), _at(groups, atom), add_group, _at(out, atom)), atom)

    return lax.fori_loop(jnp.int32(0), jnp.int32(atoms), one_atom, of_padding)[..., :width]


def expand(row: Array, offset: Array, table: Array, y: Array, orders: tuple[int, ...]) -> list[Array]:
    components = y.shape[1]

    def write(outs: list[Array], sums: list[Array], slot: Array) -> list[Array]:
        return [_put(out, jnp.stack(sums[i * components :][:components]), slot) for i, out in enumerate(outs)]

    return _with_each_slots_sums(write, [(components,)] * len(orders), row, offset, table, y, orders)


def pull(row: Array, offset: Array, table: Array, weights: Array, y: Array, orders: tuple[int, ...]) -> list[Array]:
    components, weights = y.shape[1], lax.collapse(weights, 0, 2)

    def write(outs: list[Array], sums: list[Array], slot: Array) -> list[Array]:
        slope = total_of(part * _at(weights, slot, c) for c, part in enumerate(sums[components:]))
        return [_put(outs[0], jnp.stack(sums[:components]), slot), _put(outs[1], slope, slot)]

    return _with_each_slots_sums(write, [(components,), ()], row, offset, table, y, orders)


def _with_each_slots_sums(
    write: Callable[[list[Array], list[Array], Array], list[Array]],
    shapes: Sequence[tuple[int, ...]],
    row: Array,
    offset: Array,
    table: Array,
    y: Array,
    orders: tuple[int, ...],
) -> list[Array]:
    """Arrays with `shapes` for each slot, filled by `write` from that slot's sum for each order and component of `y`.

    The slots of all atoms are numbered in one sequence.
    """
    (atoms, slots), components = row.shape, y.shape[1]
    table, y = (_in_whole_vectors(array, row, table) for array in (table, y))
    firsts = jnp.arange(atoms, dtype="int32") * slots
    lasts, rows, offsets = firsts + last_run_start(row, offset, None), row.ravel(), offset.ravel()

    def computed(state: Any) -> Any:
        slot, _, outs = state
        values, atom = _values(rows, offsets, table, orders, slot), lax.div(slot, np.int32(slots))
        sums = last_axis_sums([part * _at(y, atom, c) for part in values for c in range(components)])
        return slot + 1, sums, write(outs, sums, slot)

    def repeated(state: Any) -> Any:
        slot, sums, outs = state
        return slot + 1, sums, write(outs, sums, slot)

    def one_atom(atom: Array, state: Any) -> Any:
        state = lax.while_loop(lambda state: state[0] <= _at(lasts, atom), computed, state)
        return lax.while_loop(lambda state: state[0] < (atom + 1) * slots, repeated, state)

    sums = [jnp.zeros((), y.dtype)] * (len(orders) * components)
    outs = [jnp.zeros((row.size, *shape), y.dtype) for shape in shapes]
    _, _, outs = lax.fori_loop(jnp.int32(0), jnp.int32(atoms), one_atom, (jnp.int32(0), sums, outs))
    return [out.reshape(atoms, slots, *shape) for out, shape in zip(outs, shapes)]


def _values(row: Array, offset: Array, table: Array, orders: tuple[int, ...], *index: Array) -> list[Array]:
    """The table's derivatives at one slot: `[M]` for each order."""
    own_row, x = _at(row, *index), _at(offset, *index)
    coefficients = [_at(table, own_row, power) for power in range(min(orders), table.shape[1])]
    return list(map(times_factorial, taylor_terms(coefficients, x, jnp.where(jnp.isinf(x), 0, x), orders), orders))


def _in_whole_vectors(array: Array, row: Array, table: Array) -> Array:
    """`array` with zeros that fill its last vector register, if there are enough slots to repay a copy of the table."""
    spare = -table.shape[2] % (VECTOR_BYTES // table.dtype.itemsize)
    if not spare or table.shape[2] <= 2 or row.size < 8 * len(table):
        return array
    return jnp.pad(array, ((0, 0), (0, 0), (0, spare)))


def _at(array: Array, *index: Any) -> Array:
    """`array[index]`, with no gather. An index beyond the end reads the last entry."""
    rest = array.shape[len(index) :]
    sizes = (1,) * len(index) + rest
    return lax.dynamic_slice(array, _start(array, index), sizes, allow_negative_indices=False).reshape(rest)


def _put(array: Array, part: Array, index: Array) -> Array:
    return lax.dynamic_update_slice(array, part[None], _start(array, [index]), allow_negative_indices=False)


def _start(array: Array, index: Sequence[Any]) -> list[Any]:
    return [np.int32(i) if isinstance(i, int) else i for i in (*index, *[0] * (array.ndim - len(index)))]
