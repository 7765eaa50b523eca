"""`spread` on a GPU. Each lane keeps its channels of `y` in registers, and writes them for one slot after another."""

from collections.abc import Sequence
from typing import Any

from jax import Array, ShapeDtypeStruct

from gradlib.tabulate.kernels.gpu import per_thread as pt
from gradlib.tabulate.kernels.gpu import warps
from gradlib.tabulate.kernels.gpu.warps import LANES, STREAMING, Channels, Grid, ceil_div
from gradlib.tabulate.kernels.horner import times_factorial

MOST_WEIGHTS = 9  # of one slot, over all orders


def spread(
    row: Array, offset: Array, table: Array, y: Array, weights: Sequence[Array], orders: tuple[int, ...]
) -> Array:
    (atoms, components, width), slots, rows, dtype = y.shape, row.shape[1], len(table), table.dtype
    channels = Channels.deal(width, dtype.itemsize, 4)
    held = channels.per_lane * (components + table.shape[1] + len(orders)) + 2 * components * len(orders)
    grid = Grid.deal(atoms, dtype.itemsize // 4 * held + 32 + 4 * channels.vectors)

    def table_spread(
        row_ref: Any, offset_ref: Any, table_ref: Any, y_ref: Any, weight_refs: Sequence[Any], out_refs: Any
    ) -> None:
        lane, zero = pt.thread_index() & (LANES - 1), pt.constant(0, dtype)
        starts = channels.starts(pt.block_index()[0], lane)

        def read_row(row: Any) -> list[Any]:
            return warps.read_row(table_ref, row, channels, starts, orders)

        def one_atom(atom: Any) -> None:
            ys = list(zip(*[channels.read(y_ref, atom, c, starts) for c in range(components)]))

            def one_chunk(chunk: Any, held: Any) -> Any:
                # Each lane reads one slot, and shows it to the others in its turn.
                mine = pt.minimum(chunk * LANES + lane, slots - 1)
                my_row, my_offset = warps.read_slot(row_ref, offset_ref, atom, mine, rows, STREAMING)
                my_weights = [
                    [times_factorial(pt.load(ref, atom, mine * components + c)[0], order) for c in range(components)]
                    for order, ref in zip(orders, weight_refs)
                ]

                def one_slot(j: Any, held: Any) -> Any:
                    held, offset = warps.hold_row(read_row, pt.shuffle(my_row, j), held), pt.shuffle(my_offset, j)
                    values = warps.evaluate(held[1], offset, warps.without_infinity(offset), None, orders)
                    parts = [[pt.shuffle(weight, j) for weight in part] for part in my_weights]
                    mixed = [[warps.dot(part, column) for part in parts] for column in ys]
                    results = list(map(warps.dot, mixed, zip(*values)))
                    channels.write(out_refs[0], atom, chunk * LANES + j, starts, results, True)
                    return held

                return pt.loop(pt.minimum(slots - chunk * LANES, LANES), one_slot, held)

            pt.loop(ceil_div(slots, LANES), one_chunk, warps.no_row(table.shape[1], channels, orders, zero))

        grid.for_each_atom(one_atom)

    [out] = pt.launch(
        table_spread,
        (row, offset, table, y, weights),
        [ShapeDtypeStruct((atoms, slots, width), dtype)],
        grid=(channels.slices, 1, grid.blocks),
        warpgroups=grid.warpgroups,
    )
    return out
