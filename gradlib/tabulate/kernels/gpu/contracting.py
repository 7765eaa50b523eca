"""`contract` on a GPU. Each lane keeps its channels' sums in registers while the warp walks through an atom's slots."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

from gradlib.tabulate.kernels.gating import Gate
from gradlib.tabulate.kernels.gpu import per_thread as pt
from gradlib.tabulate.kernels.gpu import warps
from gradlib.tabulate.kernels.gpu.warps import LANES, STREAMING, Channels, Grid, ceil_div
from gradlib.tabulate.kernels.horner import times_factorial
from gradlib.tabulate.kernels.runs import last_run_start

_MOST_COMPONENTS = 9  # summed in one pass over the slots
_MOST_WEIGHTS = 18  # staged for one slot. Shared memory is taken from the L1 cache that holds the table


class _Plan(NamedTuple):
    channels: Channels
    group: int  # components in a pass
    read_vector: int  # weights in a load from global memory
    staged_vector: int  # and from shared memory
    registers: int

    @property
    def staged_group(self) -> int:
        return ceil_div(self.group, self.staged_vector) * self.staged_vector


def _plan(table: Array, components: int, orders: Sequence[int], is_gated: bool, is_scaled: bool) -> _Plan:
    (_, terms, width), itemsize = table.shape, table.dtype.itemsize
    words, wide = itemsize // 4, warps.VECTOR_BYTES // itemsize
    most = min(_MOST_COMPONENTS, _MOST_WEIGHTS // len(orders))
    group = components if components <= most else 1 << (most.bit_length() - 1)
    channels = Channels.deal(width, itemsize, 4 if len(orders) == 1 else wide)
    held = channels.per_lane * (group + terms + 2 * is_gated + max(len(orders) - 2, 0))
    staged = group * (len(orders) - 1) + is_scaled
    addresses = 24 + 4 * max(channels.vectors - words, 0)
    registers = words * (held + staged) + addresses
    return _Plan(channels, group, math.gcd(components, group, wide), min(wide, 1 << warps.log2(group)), registers)


def contract(
    row: Array,
    offset: Array,
    gate: Gate | None,
    table: Array,
    weights: Sequence[Array],
    orders: tuple[int, ...],
    scale: Array | None = None,
) -> Array:
    """If `scale = [N, K]` is given, it multiplies the weights of the last order."""
    (atoms, slots, components), (rows, _, width), dtype = weights[0].shape, table.shape, table.dtype
    plan = _plan(table, components, orders, gate is not None, scale is not None)
    channels, group = plan.channels, plan.group
    grid = Grid.deal(atoms, plan.registers, 4 + (2 + plan.staged_group * len(orders)) * dtype.itemsize)

    def table_contract(
        row_ref: Any,
        offset_ref: Any,
        gate_ref: Any,
        run_start_ref: Any,
        table_ref: Any,
        weight_refs: Sequence[Any],
        scale_ref: Any,
        out_refs: Sequence[Any],
        *staged: Any,
    ) -> None:
        thread, zero = pt.thread_index(), pt.constant(0, dtype)
        lane, (slice_, group_index, _) = thread & (LANES - 1), pt.block_index()
        starts, first_component = channels.starts(slice_, lane), group_index * group

        def read_row(row: Any) -> list[Any]:
            return warps.read_row(table_ref, row, channels, starts, orders)

        def read_weights(atom: Any, slot: Any) -> list[list[Any]]:
            """`[order][component]`, each times its order's factorial."""
            vector, slot = plan.read_vector, pt.minimum(slot, slots - 1)
            firsts = [pt.minimum(first_component + c, components - vector) for c in range(0, group, vector)]
            parts = [
                [w for c in firsts for w in pt.load(ref, atom, slot * components + c, vector, space=STREAMING)]
                for ref in weight_refs
            ]
            if scale_ref is not None:
                [factor] = pt.load(scale_ref, atom, slot, space=STREAMING)
                parts[-1] = [w * factor for w in parts[-1]]
            return [[times_factorial(w, order) for w in part] for order, part in zip(orders, parts)]

        def weights_of_run(atom: Any, run_start: Any) -> list[list[Any]]:
            def add_chunk(chunk: Any, totals: list[list[Any]]) -> list[list[Any]]:
                slot = run_start + chunk * LANES + lane
                pairs = zip(totals, read_weights(atom, slot))
                return [[s + pt.select(slot < slots, w, zero) for s, w in zip(*pair)] for pair in pairs]

            if gate_ref is not None:
                return read_weights(atom, run_start)
            totals = pt.loop(ceil_div(slots - run_start, LANES), add_chunk, [[zero] * group] * len(orders))
            return [[warps.sum_over_lanes(s, 1, LANES) for s in part] for part in totals]

        def one_atom(atom: Any) -> None:
            def add_chunk(chunk: Any, carry: Any) -> Any:
                def add_slot(j: Any, carry: Any) -> Any:
                    total, held = carry
                    gates = channels.gates(gate_ref, atom, chunk * LANES + j, starts)
                    row, offsets = _staged_slot(staged, thread - lane + j)
                    held = warps.hold_row(read_row, row, held)
                    values = warps.evaluate(held[1], offsets[0], offsets[1], gates, orders)
                    for ref, part in zip(staged[2:], values):
                        total = _add_outer(total, _staged_weights(ref, thread - lane + j, plan), part)
                    return total, held

                slot = chunk * LANES + lane
                row, offset = warps.read_slot(row_ref, offset_ref, atom, slot, rows, STREAMING)
                _stage(staged, thread, row, offset, read_weights(atom, slot), plan)
                return pt.loop(pt.minimum(run_start - chunk * LANES, LANES), add_slot, carry)

            # The last run goes first, as one slot that carries all its weights.
            run_start = warps.read_run_start(run_start_ref, atom)
            row, offset = warps.read_slot(row_ref, offset_ref, atom, run_start, rows, STREAMING)
            run_weights, held = weights_of_run(atom, run_start), (row, read_row(row))
            gates = channels.gates(gate_ref, atom, run_start, starts)
            values = warps.evaluate(held[1], offset, warps.without_infinity(offset), gates, orders)
            total = [[warps.dot(w, g) for g in zip(*values)] for w in zip(*run_weights)]

            total, _ = pt.loop(ceil_div(run_start, LANES), add_chunk, (total, held))
            for c, sums in enumerate(total):
                channels.write(out_refs[0], atom, first_component + c, starts, sums, first_component + c < components)

        grid.for_each_atom(one_atom)

    shared = [ShapeDtypeStruct((grid.threads,), "int32"), ShapeDtypeStruct((grid.threads, 2), dtype)]
    shared += [ShapeDtypeStruct((grid.threads, plan.staged_group), dtype)] * len(orders)
    [out] = pt.launch(
        table_contract,
        (row, offset, gate, last_run_start(row, offset, gate), table, weights, scale),
        [ShapeDtypeStruct((atoms, components, width), dtype)],
        grid=(channels.slices, ceil_div(components, group), grid.blocks),
        warpgroups=grid.warpgroups,
        shared=shared,
    )
    return out


def _add_outer(total: list[list[Any]], weights: Sequence[Any], values: Sequence[Any]) -> list[list[Any]]:
    return [[s + weight * value for s, value in zip(sums, values)] for sums, weight in zip(total, weights)]


def _stage(staged: Sequence[Any], thread: Any, row: Any, offset: Any, weights: list[list[Any]], plan: _Plan) -> None:
    """Each lane has prepared one slot, and shows it to the warp through shared memory."""
    pt.sync_warp()
    pt.store(staged[0], thread, 0, [row], space="shared")
    pt.store(staged[1], thread, 0, [offset, warps.without_infinity(offset)], space="shared")
    for ref, part in zip(staged[2:], weights):
        padded = part + part[:1] * (plan.staged_group - plan.group)
        for c in range(0, plan.group, plan.staged_vector):
            pt.store(ref, thread, 0, padded[c : c + plan.staged_vector], skip=c, space="shared")
    pt.sync_warp()


def _staged_slot(staged: Sequence[Any], thread: Any) -> tuple[Any, list[Any]]:
    return pt.load(staged[0], thread, space="shared")[0], pt.load(staged[1], thread, 0, 2, space="shared")


def _staged_weights(ref: Any, thread: Any, plan: _Plan) -> list[Any]:
    vector = plan.staged_vector
    return [w for c in range(0, plan.group, vector) for w in pt.load(ref, thread, 0, vector, skip=c, space="shared")]
