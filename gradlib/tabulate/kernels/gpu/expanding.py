"""`expand` on a GPU. Each lane keeps its channels of `y` in registers, and the warp sums a batch of slots at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

from gradlib._core.versions import shift_right
from gradlib.tabulate.kernels.gating import Gate
from gradlib.tabulate.kernels.gpu import per_thread as pt
from gradlib.tabulate.kernels.gpu import warps
from gradlib.tabulate.kernels.gpu.warps import LANES, STREAMING, Channels, Grid, ceil_div, log2
from gradlib.tabulate.kernels.horner import times_factorial
from gradlib.tabulate.kernels.runs import last_run_start

MOST_COMPONENTS = 4  # in one pass over the slots


class _Plan(NamedTuple):
    channels: Channels
    group: int  # components in a pass: 1, 2 or 4
    batch: int  # slots whose sums are finished together
    registers: int


def _plan(table: Array, slots: int, components: int, orders: Sequence[int], is_gated: bool) -> _Plan:
    (_, terms, width), itemsize = table.shape, table.dtype.itemsize
    words, channels = itemsize // 4, Channels.deal(width, itemsize, 4)
    group = min(MOST_COMPONENTS, 1 << log2(components))
    batch = min(8 if len(orders) <= 2 else 4, 1 << log2(slots))
    held = channels.per_lane * (group + terms + 2 * is_gated)
    addresses = 32 + 4 * max(channels.vectors - words, 0) + 8 * (channels.slices > 1)
    return _Plan(channels, group, batch, words * (held + 4 * len(orders)) + addresses)


def expand(
    row: Array,
    offset: Array,
    gate: Gate | None,
    table: Array,
    y: Array,
    orders: tuple[int, ...],
    along: Array | None = None,
) -> list[Array]:
    """If `along = [N, K, C]` is given, the last order's result is summed against it. C must then fit one pass."""
    (atoms, components, _), slots, rows, dtype = y.shape, row.shape[1], len(table), table.dtype
    channels, group, batch, registers = _plan(table, slots, components, orders, gate is not None)
    grid = Grid.deal(atoms, registers)

    def table_expand(
        row_ref: Any,
        offset_ref: Any,
        gate_ref: Any,
        run_start_ref: Any,
        table_ref: Any,
        y_ref: Any,
        along_ref: Any,
        out_refs: Any,
    ) -> None:
        lane, zero = pt.thread_index() & (LANES - 1), pt.constant(0, dtype)
        # Which of a batch's sums ends up in this lane.
        my_component = pt.block_index()[1] * group + (lane & (group - 1))
        my_slot = shift_right(lane, log2(group)) & (batch - 1)

        def one_slice(atom: Any, run_start: Any, slice_: Any) -> None:
            starts = channels.starts(slice_, lane)
            # Register i holds component my_component ^ i, so lanes can trade partial sums without any select.
            lines = [pt.minimum(my_component ^ i, components - 1) for i in range(group)]
            ys = [channels.read(y_ref, atom, line, starts, padded=True) for line in lines]

            def read_row(row: Any) -> list[Any]:
                return warps.read_row(table_ref, row, channels, starts, orders)

            def read_batch(i: Any) -> tuple[Any, Any]:
                return warps.read_slot(row_ref, offset_ref, atom, i * batch + my_slot, rows, "global.nc")

            def read_along(slot: Any) -> Any:
                if along_ref is None:
                    return None
                index = pt.minimum(slot, slots - 1) * components + pt.minimum(my_component, components - 1)
                return pt.load(along_ref, atom, index, space=STREAMING)[0]

            def add_to(ref: Any, index: Any, total: Any, where: Any) -> None:
                index = pt.select(where, index, 0)
                if channels.slices > 1:  # this very thread wrote the earlier slices' sum
                    total = total + pt.select(slice_ > 0, pt.load(ref, atom, index, space="global")[0], zero)
                pt.store(ref, atom, index, [total], where=where)

            def write(slot: Any, sums: Sequence[Any], weight: Any, where: Any) -> None:
                where, exists = where & (slot < slots), my_component < components
                for ref, total in zip(out_refs if weight is None else out_refs[:-1], sums):
                    add_to(ref, slot * components + my_component, total, where & exists)
                if weight is not None:
                    total = warps.sum_over_lanes(pt.select(exists, sums[-1] * weight, zero), 1, group)
                    add_to(out_refs[-1], slot, total, where & (my_component == 0))

            def one_batch(i: Any, carry: Any) -> Any:
                (my_row, my_offset), held, _ = carry

                def sum_slots(first: int, count: int, held: Any) -> tuple[list[Any], Any]:
                    if count > 1:
                        low, held = sum_slots(first, count // 2, held)
                        high, held = sum_slots(first + count // 2, count // 2, held)
                        return [warps.keep_one(a, b, lane, group * count // 2) for a, b in zip(low, high)], held
                    gates = channels.gates(gate_ref, atom, pt.minimum(i * batch + first, slots - 1), starts)
                    held = warps.hold_row(read_row, pt.shuffle(my_row, group * first), held)
                    offset = pt.shuffle(my_offset, group * first)
                    values = warps.evaluate(held[1], offset, warps.without_infinity(offset), gates, orders)
                    return [_project(ys, part) for part in values], held

                ahead, weight = read_batch(i + 1), read_along(i * batch + my_slot)  # early, to hide their latency
                sums, held = sum_slots(0, batch, held)
                sums = [warps.sum_over_lanes(total, group * batch, LANES) for total in sums]
                sums = [times_factorial(total, order) for total, order in zip(sums, orders)]
                write(i * batch + my_slot, sums, weight, lane < group * batch)
                return ahead, held, sums

            batches = shift_right(run_start, log2(batch)) + 1
            no_row = warps.no_row(table.shape[1], channels, orders, zero)
            *_, sums = pt.loop(batches, one_batch, (read_batch(0), no_row, [zero] * len(orders)))

            if gate_ref is None:
                # The last slot summed lies in the last run, so all later slots have its result.
                repeated = [pt.shuffle(total, group * (batch - 1) + (lane & (group - 1))) for total in sums]
                first, stride = batches * batch + shift_right(lane, log2(group)), LANES // group
                count = ceil_div(pt.maximum(slots - batches * batch, 0), stride)
                pt.loop(count, lambda i, _: write(first + i * stride, repeated, read_along(first + i * stride), True))

        def one_atom(atom: Any) -> None:
            run_start = warps.read_run_start(run_start_ref, atom)
            pt.loop(channels.slices, lambda slice_, _: one_slice(atom, run_start, slice_))

        grid.for_each_atom(one_atom)

    shapes: list[tuple[int, ...]] = [(atoms, slots, components)] * len(orders)
    if along is not None:
        shapes[-1] = atoms, slots
    return pt.launch(
        table_expand,
        (row, offset, gate, last_run_start(row, offset, gate), table, y, along),
        [ShapeDtypeStruct(shape, dtype) for shape in shapes],
        grid=(1, ceil_div(components, group), grid.blocks),
        warpgroups=grid.warpgroups,
    )


def _project(ys: Sequence[Sequence[Any]], values: Sequence[Any]) -> Any:
    """This lane's component of `y` times `values`, summed over the channels of its group of `len(ys)` lanes."""
    sums = [warps.dot(y, values) for y in ys]
    while half := len(sums) // 2:
        sums = [kept + pt.shuffle_xor(given, half) for kept, given in zip(sums[:half], sums[half:])]
    return sums[0]
