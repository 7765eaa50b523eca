"""Both kernels take 32 slots at a time. Each lane computes one slot, and passes it to the warp in shared memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

from gradlib.atomistic._model.descriptors.radial import network_of
from gradlib.atomistic._model.environment import Settings
from gradlib.tabulate.kernels.gpu import per_thread as pt
from gradlib.tabulate.kernels.gpu import warps
from gradlib.tabulate.kernels.gpu.warps import LANES, VECTOR_BYTES, Channels, Grid, dot


class Operands(NamedTuple):
    """Arrays outside a kernel, and refs inside."""

    vectors: Any
    """[atoms, slots, 3]"""
    types: Any
    """[atoms, slots], the neighbour's, or -1 for a slot that adds nothing."""
    centres: Any
    statistics: Any
    """[types, 5]: the mean, and the inverse of each column's deviation."""
    knots: Any
    rows: Any
    """[rows, T, M], of all tables end to end."""
    gates: Any = None
    """[types * (types + 1), M], by centre and neighbour. The table's values are multiplied by `1 + switch * gate`."""

    @property
    def channels(self) -> Channels:
        """A warp holds the whole width, since the invariants and their gradients mix all channels."""
        width = self.rows.shape[2]
        return Channels.deal(width, self.rows.dtype.itemsize, 4 * warps.ceil_div(width, 4 * LANES))


class Slot(NamedTuple):
    """The slot of one lane. If it is not live, it has the values of a padded slot."""

    is_live: Any
    type: Any
    vector: list[Any]
    weights: list[Any]
    """Its row of the environment matrix."""
    scales: list[Any]
    """The scales of the three directions, whose weights are `scale * length * vector`."""
    length: Any
    s_slope: Any
    """The derivative of the first weight in r, over r."""
    length_slope: Any
    switch: list[Any]
    """The switch, and its derivative in the first weight. It is empty if there are no gates."""


class Staged(NamedTuple):
    """Shared memory, with an item for each thread."""

    rows: Any
    offsets: Any
    fours: Any
    pairs: Any = None
    """Which of the gates the slot has."""
    switches: Any = None


def grid_for(operands: Operands, registers: int) -> Grid:
    """A gate takes more than the `registers` that the kernel needs without one."""
    if operands.gates is not None:
        registers += operands.rows.dtype.itemsize // 4 * (2 * operands.channels.per_lane + 2) + 8
    return Grid.deal(len(operands.centres), registers, sum(s.size * s.dtype.itemsize for s in _shared(operands, 1)))


def _shared(operands: Operands, threads: int) -> list[ShapeDtypeStruct]:
    """The fields of `Staged`."""
    fields: list[Any] = [((), "int32"), ((), operands.rows.dtype), ((4,), operands.rows.dtype)]
    if operands.gates is not None:
        fields += [((), "int32"), ((2,), operands.rows.dtype)]
    return [ShapeDtypeStruct((threads, *shape), dtype) for shape, dtype in fields]


def launch(body: Callable[..., None], inputs: Sequence[Any], shapes: Sequence[Any], grid: Grid) -> list[Array]:
    """Runs `body(*inputs, outputs, staged)`. The first input is the `Operands`."""
    shared, dtype = _shared(inputs[0], grid.threads), inputs[0].rows.dtype

    def kernel(*refs: Any) -> None:
        body(*refs[: -len(shared)], Staged(*refs[-len(shared) :]))

    kernel.__name__ = body.__name__
    outputs = [ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return pt.launch(kernel, inputs, outputs, grid=(1, 1, grid.blocks), warpgroups=grid.warpgroups, shared=shared)


def read_centre(refs: Operands, atom: Any) -> Any:
    return pt.shuffle(pt.load(refs.centres, atom)[0], 0)


def read_slot(settings: Settings, refs: Operands, atom: Any, centre: Any, number: Any) -> Slot:
    count = refs.types.shape[1]
    inside = pt.minimum(number, count - 1)
    vector = [pt.load(refs.vectors, atom, 3 * inside, skip=axis)[0] for axis in range(3)]
    [kind] = pt.load(refs.types, atom, inside)
    mean, radial, *scales = (pt.load(refs.statistics, centre, skip=i)[0] for i in range(5))
    is_live = (number < count) & (kind >= 0)

    r = pt.select(is_live, pt.sqrt(dot(vector, vector)), settings.rcut)
    over_r, rate = pt.reciprocal(r), 1 / (settings.rcut - settings.rcut_smth)
    inverse = pt.reciprocal(r + settings.protection) if settings.protection else over_r
    left = pt.minimum((settings.rcut - r) * rate, 1)
    w = left * left * left * (10 + left * (6 * left - 15)) * inverse
    w_slope = (-30 * rate * left * left * (1 - left) * (1 - left) - w) * inverse
    length = w * inverse
    weights = [(w - mean) * radial, *(length * scale * x for scale, x in zip(scales, vector))]
    slopes = w_slope * radial * over_r, (w_slope - length) * inverse * over_r
    switch = []
    if refs.gates is not None:
        # The switch and its derivative in r, without the factor left**2 that makes their ratio 0 / 0 at the cutoff.
        value, slope = left * (10 + left * (6 * left - 15)), -30 * rate * (1 - left) * (1 - left)
        switch = [left * left * value, slope * pt.reciprocal((slope - value * inverse) * inverse * radial)]
    return Slot(is_live, pt.maximum(kind, 0), vector, weights, scales, length, *slopes, switch)


def stage(settings: Settings, refs: Operands, staged: Staged, thread: Any, centre: Any, slot: Slot, s: Any) -> Any:
    """Writes the live slots to shared memory, in order. Returns their count, and the item that holds this slot."""
    lane, live = thread & (LANES - 1), pt.ballot(slot.is_live)
    count, before = pt.popcount(live), pt.popcount(live & pt.lanes_before())
    item = thread - lane + pt.select(slot.is_live, before, count + lane - before)
    row, offset = _locate(refs.knots, network_of(settings, centre, slot.type), s)
    pt.sync_warp()
    pt.store(staged.rows, item, 0, [row], space="shared")
    pt.store(staged.offsets, item, 0, [offset], space="shared")
    _write_four(staged, item, slot.weights)
    if refs.gates is not None:
        pt.store(staged.pairs, item, 0, [centre * (settings.type_count + 1) + slot.type], space="shared")
        pt.store(staged.switches, item, 0, slot.switch, space="shared")
    pt.sync_warp()
    return count, item


def table_at(refs: Operands, staged: Staged, item: Any, starts: Any, held: Any, orders: Sequence[int]) -> Any:
    """`[order][channel]` for a staged slot, and the row that is then held."""
    [row], [offset] = (pt.load(ref, item, space="shared") for ref in (staged.rows, staged.offsets))
    held = warps.hold_row(lambda row: warps.read_row(refs.rows, row, refs.channels, starts, orders), row, held)
    by_order = warps.evaluate(held[1], offset, offset, None, orders)
    return by_order if refs.gates is None else _gated(refs, staged, item, starts, by_order), held


def _gated(refs: Operands, staged: Staged, item: Any, starts: Any, by_order: list[Any]) -> list[Any]:
    """The values, and perhaps the slopes, of the table times its factor. Both are functions of the first weight."""
    [pair] = pt.load(staged.pairs, item, space="shared")
    switch, switch_slope = pt.load(staged.switches, item, 0, 2, space="shared")
    gates = refs.channels.read(refs.gates, pair, 0, starts, space="global.nc")
    gated = [[x * (1 + switch * gate) for x, gate in zip(part, gates)] for part in by_order]
    if len(gated) > 1:
        gated[1] = [slope + switch_slope * gate * value for slope, gate, value in zip(gated[1], gates, by_order[0])]
    return gated


def show_axes(staged: Staged, first_item: Any, moments: Sequence[Any], vector: int, start: Any, axes: int) -> None:
    """Stages the first `axes` channels of `moments`. They lie in the lanes' first vectors, which begin at `start`."""
    pt.sync_warp()
    for i in range(vector):
        item = first_item + pt.minimum(start + i, axes - 1)
        _write_four(staged, item, [moment[i] for moment in moments], where=start + i < axes)
    pt.sync_warp()


def read_four(staged: Staged, item: Any) -> list[Any]:
    wide = VECTOR_BYTES // staged.fours.dtype.itemsize
    return [x for c in range(0, 4, wide) for x in pt.load(staged.fours, item, 0, wide, skip=c, space="shared")]


def _write_four(staged: Staged, item: Any, values: Sequence[Any], where: Any = True) -> None:
    wide = VECTOR_BYTES // staged.fours.dtype.itemsize
    for c in range(0, 4, wide):
        pt.store(staged.fours, item, 0, values[c : c + wide], skip=c, space="shared", where=where)


def _locate(knots: Any, table: Any, s: Any) -> tuple[Any, Any]:
    """`tabulate.locating.locate`, for one lane."""
    count = knots.shape[1]
    index, candidates = 0 * table, count - 1
    while half := candidates // 2:
        index = pt.select(pt.load(knots, table, index + half)[0] <= s, index + half, index)
        candidates -= half
    is_below, is_above = s < pt.load(knots, table, 0)[0], s > pt.load(knots, table, count - 1)[0]
    index = pt.select(is_above, index + 1, index)
    return table * (count + 1) + pt.select(is_below, index, index + 1), s - pt.load(knots, table, index)[0]
