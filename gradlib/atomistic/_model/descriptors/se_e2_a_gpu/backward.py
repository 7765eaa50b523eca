"""The backward kernel: from the gradient in the features to the gradient in the moments, and then in each vector."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from gradlib._core.versions import shift_right
from gradlib.atomistic._model.descriptors.se_e2_a_gpu import shared_memory
from gradlib.atomistic._model.descriptors.se_e2_a_gpu.shared_memory import Operands, Staged
from gradlib.atomistic._model.environment import Settings
from gradlib.tabulate.kernels.gpu import per_thread as pt
from gradlib.tabulate.kernels.gpu import warps
from gradlib.tabulate.kernels.gpu.warps import LANES, ceil_div, dot, keep_one

_TOGETHER = 4  # slots whose sums over the lanes are finished together


def pair_gradients(settings: Settings, operands: Operands, moments: Array, by_feature: Array) -> Array:
    """The gradient in the vectors [atoms, slots, 3], from the gradient in the features [atoms, axes, M]."""
    slots, axes, dtype = operands.types.shape[1], by_feature.shape[1], operands.rows.dtype
    channels, terms, words = operands.channels, operands.rows.shape[1], dtype.itemsize // 4
    grid = shared_memory.grid_for(operands, words * ((terms + 6) * channels.per_lane + 36) - 4)

    def backward_se_e2_a(refs: Operands, moments_ref: Any, g_ref: Any, out_refs: Sequence[Any], staged: Staged) -> None:
        thread, zero = pt.thread_index(), pt.constant(0, dtype)
        lane = thread & (LANES - 1)
        starts, first_item = channels.starts(0, lane), thread - lane

        def replace_fours(first: Any, count: int, parts: Any) -> None:
            """Finishes the sums of which lane `l` has a part: number `l & 3` of item `first + (l >> 2) % count`."""
            total = warps.sum_over_lanes(parts, 4 * count, LANES)
            pt.sync_warp()
            item = first + (shift_right(lane, 2) & (count - 1))
            pt.store(staged.fours, item, lane & 3, [total], space="shared", where=lane < 4 * count)
            pt.sync_warp()

        def gradient_in_moments(atom: Any) -> list[list[Any]]:
            def add_two_axes(i: Any, ys: Any) -> Any:
                parts: list[Any] = []
                for axis in 2 * i, pt.minimum(2 * i + 1, axes - 1):
                    g = channels.read(g_ref, atom, axis, starts, padded=True)
                    if parts and axes % 2:
                        g = [pt.select(axis > 2 * i, x, zero) for x in g]
                    factors = shared_memory.read_four(staged, first_item + axis)
                    ys = [[s + factor * x for s, x in zip(y, g)] for y, factor in zip(ys, factors)]
                    parts.append(_fold_four([dot(g, moment) for moment in own], lane))
                replace_fours(first_item + 2 * i, 2, keep_one(parts[0], parts[1], lane, 4))
                return ys

            own = [channels.read(moments_ref, atom, c, starts, padded=True) for c in range(4)]
            shared_memory.show_axes(staged, first_item, own, channels.vector, starts[0], axes)
            ys = pt.loop(ceil_div(axes, 2), add_two_axes, [[zero] * channels.per_lane] * 4)
            for i in range(channels.vector):  # a channel that is an axis is a factor twice
                more = shared_memory.read_four(staged, first_item + pt.minimum(starts[0] + i, axes - 1))
                ys = [[*y[:i], y[i] + pt.select(starts[0] + i < axes, x, zero), *y[i + 1 :]] for y, x in zip(ys, more)]
            return [[s * (1 / settings.slot_count) for s in y] for y in ys]

        def one_atom(atom: Any) -> None:
            def slopes_in_weights(first: Any, count: int, held: Any) -> tuple[Any, Any]:
                if count > 1:
                    low, held = slopes_in_weights(first, count // 2, held)
                    high, held = slopes_in_weights(first + count // 2, count // 2, held)
                    return keep_one(low, high, lane, 2 * count), held
                (values, slopes), held = shared_memory.table_at(refs, staged, first, starts, held, (0, 1))
                weights = shared_memory.read_four(staged, first)
                along = [dot(weights, column) for column in zip(*ys)]
                sums = [dot([*values, *slopes], [*ys[0], *along]), *(dot(values, y) for y in ys[1:])]
                return _fold_four(sums, lane), held

            def some_slots(i: Any, held: Any) -> Any:
                parts, held = slopes_in_weights(first_item + i * _TOGETHER, _TOGETHER, held)
                replace_fours(first_item + i * _TOGETHER, _TOGETHER, parts)
                return held

            def one_chunk(chunk: Any, _: None) -> None:
                number = chunk * LANES + lane
                slot = shared_memory.read_slot(settings, refs, atom, centre, number)
                count, item = shared_memory.stage(settings, refs, staged, thread, centre, slot, slot.weights[0])
                pt.loop(ceil_div(count, _TOGETHER), some_slots, warps.no_row(terms, channels, (0, 1), zero))
                slot = shared_memory.read_slot(settings, refs, atom, centre, number)  # again, which spares registers
                by_s, *by_weight = shared_memory.read_four(staged, item)
                by_direction = [scale * slope for scale, slope in zip(slot.scales, by_weight)]
                radial = by_s * slot.s_slope + dot(by_direction, slot.vector) * slot.length_slope
                for axis, (x, direct) in enumerate(zip(slot.vector, by_direction)):
                    slope = pt.select(slot.is_live, radial * x + slot.length * direct, zero)
                    pt.store(out_refs[0], atom, 3 * number, [slope], skip=axis, where=number < slots)

            centre, ys = shared_memory.read_centre(refs, atom), gradient_in_moments(atom)
            pt.loop(ceil_div(slots, LANES), one_chunk)

        grid.for_each_atom(one_atom)

    return shared_memory.launch(backward_se_e2_a, (operands, moments, by_feature), [operands.vectors.shape], grid)[0]


def _fold_four(sums: Sequence[Any], lane: Any) -> Any:
    """Lane `l` is left with a part of sum `l & 3`."""
    return keep_one(keep_one(sums[0], sums[1], lane, 1), keep_one(sums[2], sums[3], lane, 1), lane, 2)
