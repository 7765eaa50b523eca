"""What the kernels share: how atoms and channels are dealt out to threads, and how a thread reads the table.

A warp owns an atom, and each of its lanes a few 16-byte vectors of channels. One large block stays on each
multiprocessor and loops over atoms. The block's size is what caps a thread's registers, and so sets the occupancy.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gradlib._core.versions import shift_right
from gradlib.tabulate.kernels import cards
from gradlib.tabulate.kernels.gating import Gate, read_gate
from gradlib.tabulate.kernels.gpu import per_thread as pt
from gradlib.tabulate.kernels.horner import taylor_terms

LANES = 32
VECTOR_BYTES = 16
STREAMING = "global.nc.L1::no_allocate"  # data that is read once must not push table rows out of L1
WARPGROUP = 128  # threads
_MOST_WARPGROUPS = 8
_REGISTERS_AT_A_TIME = 8  # a thread is given a multiple of this many


class Channels(NamedTuple):
    """The width is cut into `slices`. In each, a lane holds `vectors` runs of `vector` adjacent channels."""

    width: int
    vector: int
    vectors: int
    slices: int
    lanes: int = LANES

    @classmethod
    def deal(cls, width: int, itemsize: int, most: int) -> "Channels":
        """Gives a lane at most `most` channels, in vectors as long as alignment allows without idling half the warp."""
        vector = math.gcd(width, VECTOR_BYTES // itemsize, most)
        while vector > 1 and width <= vector * LANES // 2:
            vector //= 2
        slices = ceil_div(width, LANES * most)
        return cls(width, vector, ceil_div(width, LANES * vector * slices), slices)

    @property
    def per_lane(self) -> int:
        return self.vector * self.vectors

    def starts(self, slice_: Any, lane: Any) -> list[Any]:
        """The first channel of each of this lane's vectors. Some may lie beyond the width."""
        return [((slice_ * self.vectors + v) * self.lanes + lane) * self.vector for v in range(self.vectors)]

    def read(
        self, ref: Any, item: Any, line: Any, starts: Sequence[Any], *, padded: bool = False, space: str = STREAMING
    ) -> list[Any]:
        """This lane's part of `ref[item, line]`. Beyond the width it is zero if `padded`, and else a repeat."""
        values: list[Any] = []
        for start in starts:
            part = pt.load(ref, item, line * self.width + self.clamp(start), self.vector, space=space)
            values += [pt.select(start < self.width, value, 0) for value in part] if padded else part
        return values

    def gates(self, gate: Gate | None, item: Any, line: Any, starts: Sequence[Any]) -> list[Any] | None:
        return read_gate(gate, lambda ref: self.read(ref, item, line, starts))

    def write(self, ref: Any, item: Any, line: Any, starts: Sequence[Any], values: Sequence[Any], where: Any) -> None:
        for v, start in enumerate(starts):
            part = values[v * self.vector : (v + 1) * self.vector]
            pt.store(ref, item, line * self.width + start, part, where=where & (start < self.width))

    def clamp(self, start: Any) -> Any:
        return pt.minimum(start, self.width - self.vector)


class Grid(NamedTuple):
    """How atoms are dealt out to the warps of the card."""

    atoms: int
    blocks: int
    warpgroups: int

    @classmethod
    def deal(cls, atoms: int, registers: int, shared_bytes: int = 0) -> "Grid":
        """A block on each multiprocessor, as large as it can be if each thread needs that much."""
        card = cards.target_card()
        if card.capability != (9, 0):  # the estimates are for Hopper, and ptxas needs a few more for the others
            registers += registers // 8
        threads = card.registers // (ceil_div(registers, _REGISTERS_AT_A_TIME) * _REGISTERS_AT_A_TIME)
        threads = min(threads, card.shared_bytes // max(shared_bytes, 1))
        return cls(atoms, min(atoms, card.multiprocessors), max(2, min(threads // WARPGROUP, _MOST_WARPGROUPS)))

    @property
    def threads(self) -> int:
        """Of one block."""
        return WARPGROUP * self.warpgroups

    def for_each_atom(self, body: Callable[[Any], None]) -> None:
        """Calls `body(atom)` for this warp's atoms. A few atoms still spread over many multiprocessors."""
        warps = self.threads // LANES * self.blocks
        # A shuffle from lane 0 tells ptxas that the warp never diverges on a value.
        first = pt.shuffle(shift_right(pt.thread_index(), 5), 0) * self.blocks + pt.block_index()[2]
        count = pt.select(first < self.atoms % warps, pt.constant(1, "int32"), 0) + self.atoms // warps
        pt.loop(count, lambda i, _: body(i * warps + first))


def read_run_start(run_start_ref: Any, atom: Any) -> Any:
    return pt.shuffle(pt.load(run_start_ref, atom)[0], 0)


def read_slot(row_ref: Any, offset_ref: Any, atom: Any, slot: Any, rows: int, space: str) -> tuple[Any, Any]:
    """A slot's row and offset. Loads check no bounds, so the slot and the row are clamped."""
    slot = pt.minimum(slot, row_ref.shape[1] - 1)
    [row], [offset] = (pt.load(ref, atom, slot, space=space) for ref in (row_ref, offset_ref))
    return clamp_row(row, rows), offset


def clamp_row(row: Any, rows: int) -> Any:
    return pt.minimum(pt.maximum(row, 0), rows - 1)


def read_row(table_ref: Any, row: Any, channels: Channels, starts: Sequence[Any], orders: Sequence[int]) -> list[Any]:
    """For each of this lane's channels, the coefficients that `orders` need."""
    by_channel: list[Any] = []
    for start in map(channels.clamp, starts):
        powers = range(min(orders), table_ref.shape[1])
        by_channel += zip(*[pt.load(table_ref, row, start, channels.vector, skip=p * channels.width) for p in powers])
    return by_channel


def hold_row(read: Callable[[Any], list[Any]], row: Any, held: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
    """Updates `held = (row, coefficients)`. Sorted neighbours often need the row that is already in registers."""
    return row, pt.update_if(row != held[0], lambda: read(row), held[1])


def no_row(terms: int, channels: Channels, orders: Sequence[int], zero: Any) -> tuple[Any, list[Any]]:
    """What a lane holds before its first row."""
    return pt.constant(-1, "int32"), [(zero,) * (terms - min(orders))] * channels.per_lane


def without_infinity(offset: Any) -> Any:
    return pt.select(abs(offset) == math.inf, 0, offset)


def evaluate(coefficients: Sequence[Any], offset: Any, finite: Any, gates: Any, orders: Sequence[int]) -> list[Any]:
    """`[order][channel]`: the gated derivatives, each over its order's factorial."""
    by_order = zip(*[taylor_terms(channel, offset, finite, orders) for channel in coefficients])
    return [list(values if gates is None else map(operator.mul, values, gates)) for values in by_order]


def dot(left: Iterable[Any], right: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, map(operator.mul, left, right))


def sum_over_lanes(value: Any, stride: int, span: int) -> Any:
    """Adds up lanes that are multiples of `stride` apart, within groups of `span`. Each of them gets the total."""
    while stride < span:
        value, stride = value + pt.shuffle_xor(value, stride), 2 * stride
    return value


def keep_one(low: Any, high: Any, lane: Any, mask: int) -> Any:
    """Two lanes each hold a part of two sums. Each keeps one sum, and hands over its part of the other."""
    is_high = (lane & mask) != 0
    return pt.select(is_high, high, low) + pt.shuffle_xor(pt.select(is_high, low, high), mask)


def ceil_div(a: Any, b: int) -> Any:
    """If `a` is not static, `b` must be a power of two."""
    return (a + b - 1) // b if isinstance(a, int) else shift_right(a + (b - 1), log2(b))


def log2(n: int) -> int:
    """Rounded up."""
    return (n - 1).bit_length()
