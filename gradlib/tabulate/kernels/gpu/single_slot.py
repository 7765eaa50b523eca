"""`contract` and `expand` on a GPU when each atom is a single point, as in a lookup and its transpose.

There is no list to walk, so a warp takes several points at once, and a few lanes sweep each point's channels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, ShapeDtypeStruct

from gradlib._core.versions import shift_right
from gradlib.tabulate.kernels.gating import Gate
from gradlib.tabulate.kernels.gpu import per_thread as pt
from gradlib.tabulate.kernels.gpu import warps
from gradlib.tabulate.kernels.gpu.warps import Channels, ceil_div, log2
from gradlib.tabulate.kernels.horner import times_factorial

_MOST_LANES = 8  # of 16 bytes each, they cover a cache line
_WARPGROUPS = 2


def contract(
    row: Array, offset: Array, gate: Gate | None, table: Array, weights: Sequence[Array], orders: tuple[int, ...]
) -> Array:
    (points, _, components), channels = weights[0].shape, _channels(table)

    def table_lookup(point: Any, exists: Any, lane: Any, evaluate: Any, weight_refs: Any, out_refs: Any) -> None:
        def one_slice(slice_: Any, _: None) -> None:
            starts = channels.starts(slice_, lane)
            values = evaluate(starts)

            def one_component(c: Any, _: None) -> None:
                factors = [times_factorial(pt.load(ref, point, c)[0], d) for d, ref in zip(orders, weight_refs)]
                channels.write(out_refs[0], point, c, starts, [warps.dot(factors, g) for g in zip(*values)], exists)

            pt.loop(components, one_component)

        pt.loop(channels.slices, one_slice)

    out = ShapeDtypeStruct((points, components, channels.width), table.dtype)
    return _for_each_point(table_lookup, (row, offset, gate, table, weights), [out], orders)[0]


def expand(
    row: Array, offset: Array, gate: Gate | None, table: Array, y: Array, orders: tuple[int, ...]
) -> list[Array]:
    (points, components, _), channels = y.shape, _channels(table)

    def table_lookup_transpose(point: Any, exists: Any, lane: Any, evaluate: Any, y_ref: Any, out_refs: Any) -> None:
        def one_component(c: Any, _: None) -> None:
            def add_slice(slice_: Any, sums: list[Any]) -> list[Any]:
                starts = channels.starts(slice_, lane)
                ys = channels.read(y_ref, point, c, starts, padded=True)
                return [total + warps.dot(ys, part) for total, part in zip(sums, evaluate(starts))]

            sums = pt.loop(channels.slices, add_slice, [pt.constant(0, table.dtype)] * len(orders))
            for order, ref, total in zip(orders, out_refs, sums):
                total = times_factorial(warps.sum_over_lanes(total, 1, channels.lanes), order)
                pt.store(ref, point, c, [total], where=exists & (lane == 0))

        pt.loop(components, one_component)

    outs = [ShapeDtypeStruct((points, 1, components), table.dtype)] * len(orders)
    return _for_each_point(table_lookup_transpose, (row, offset, gate, table, y), outs, orders)


def _channels(table: Array) -> Channels:
    width = table.shape[2]
    vector = math.gcd(width, warps.VECTOR_BYTES // table.dtype.itemsize)
    lanes = min(_MOST_LANES, 1 << log2(width // vector))
    return Channels(width, vector, 1, ceil_div(width, lanes * vector), lanes)


def _for_each_point(body: Callable[..., None], inputs: Any, outputs: Any, orders: tuple[int, ...]) -> list[Array]:
    """Calls `body(point, exists, lane, evaluate, last input, outputs)`, where `evaluate(starts)` reads the table."""
    points, rows, channels = len(inputs[0]), len(inputs[3]), _channels(inputs[3])
    per_block = warps.WARPGROUP * _WARPGROUPS // channels.lanes

    def kernel(row_ref: Any, offset_ref: Any, gate_ref: Any, table_ref: Any, *others: Any) -> None:
        thread = pt.thread_index()
        wanted = pt.block_index()[2] * per_block + shift_right(thread, log2(channels.lanes))
        point = pt.minimum(wanted, points - 1)  # spare lanes must still take part in shuffles
        row, offset = warps.read_slot(row_ref, offset_ref, point, 0, rows, "global.nc")
        finite = warps.without_infinity(offset)

        def evaluate(starts: Sequence[Any]) -> list[Any]:
            gates = channels.gates(gate_ref, point, 0, starts)
            coefficients = warps.read_row(table_ref, row, channels, starts, orders)
            return warps.evaluate(coefficients, offset, finite, gates, orders)

        body(point, wanted < points, thread & (channels.lanes - 1), evaluate, *others)

    kernel.__name__ = body.__name__
    return pt.launch(kernel, inputs, outputs, grid=(1, 1, ceil_div(points, per_block)), warpgroups=_WARPGROUPS)
