"""The forward kernel. Each lane keeps its channels' moments in registers while the warp walks through the slots."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from gradlib.atomistic._model.descriptors.se_e2_a_gpu import shared_memory
from gradlib.atomistic._model.descriptors.se_e2_a_gpu.shared_memory import Operands, Staged
from gradlib.atomistic._model.environment import Settings
from gradlib.tabulate.kernels.gpu import per_thread as pt
from gradlib.tabulate.kernels.gpu import warps
from gradlib.tabulate.kernels.gpu.warps import LANES, ceil_div, dot


def features(settings: Settings, axes: int, operands: Operands, padded: Array) -> list[Array]:
    """The features [atoms, axes, M] and the moments [atoms, 4, M], given the numbers of `padded` slots by type."""
    (atoms, slots), kinds, dtype = operands.types.shape, padded.shape[1], operands.rows.dtype
    channels, terms, words = operands.channels, operands.rows.shape[1], dtype.itemsize // 4
    grid = shared_memory.grid_for(operands, words * ((terms + 4) * channels.per_lane + 16) + 16)

    def forward_se_e2_a(refs: Operands, padded_ref: Any, out_refs: Sequence[Any], staged: Staged) -> None:
        thread, zero = pt.thread_index(), pt.constant(0, dtype)
        lane = thread & (LANES - 1)
        starts, first_item = channels.starts(0, lane), thread - lane

        def add_slot(j: Any, carry: Any) -> Any:
            [values], held = shared_memory.table_at(refs, staged, first_item + j, starts, carry[1], (0,))
            weights = shared_memory.read_four(staged, first_item + j)
            return [[s + w * value for s, value in zip(sums, values)] for sums, w in zip(carry[0], weights)], held

        def one_atom(atom: Any) -> None:
            def add_chunk(chunk: Any, totals: Any) -> Any:
                number = chunk * LANES + lane
                slot = shared_memory.read_slot(settings, refs, atom, centre, number)
                # After the real slots comes one for each type, which stands for all its padded slots.
                kind = pt.minimum(pt.maximum(number - slots, 0), kinds - 1)
                is_padding, [repeats], s = number == slots + kind, pt.load(padded_ref, atom, kind), slot.weights[0]
                slot = slot._replace(
                    is_live=slot.is_live | is_padding,
                    type=pt.select(is_padding, kind, slot.type),
                    weights=[pt.select(is_padding, s * repeats.astype(dtype), s), *slot.weights[1:]],
                )
                count, _ = shared_memory.stage(settings, refs, staged, thread, centre, slot, s)
                return pt.loop(count, add_slot, (totals, warps.no_row(terms, channels, (0,), zero)))[0]

            def write_axis(axis: Any, _: None) -> None:
                factors = shared_memory.read_four(staged, first_item + axis)
                channels.write(out_refs[0], atom, axis, starts, [dot(factors, each) for each in zip(*moments)], True)

            centre = shared_memory.read_centre(refs, atom)
            totals = pt.loop(ceil_div(slots + kinds, LANES), add_chunk, [[zero] * channels.per_lane] * 4)
            moments = [[s * (1 / settings.slot_count) for s in sums] for sums in totals]
            for c, moment in enumerate(moments):
                channels.write(out_refs[1], atom, c, starts, moment, True)
            shared_memory.show_axes(staged, first_item, moments, channels.vector, starts[0], axes)
            pt.loop(axes, write_axis)

        grid.for_each_atom(one_atom)

    shapes = (atoms, axes, channels.width), (atoms, 4, channels.width)
    return shared_memory.launch(forward_se_e2_a, (operands, padded), shapes, grid)
