"""A structure searched on the host: its neighbours counted, and put into slots."""

import math
from typing import Any

import numpy as np

from gradlib.atomistic._neighbors.layout import Layout, ListSpec
from gradlib.atomistic._neighbors.pairs import REACH, Pairs, find_pairs
from gradlib.atomistic._neighbors.slots import TypePairs, pair_matrix
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._runtime.threads import in_parallel

_CHUNK = 256  # atoms whose slots are filled together, in cache
_COLUMN_BITS = 13  # enough for MAX_NEIGHBORS


class HostSearch:
    """The pairs up to `depth` beyond the cutoffs. It takes any structure, or names what is wrong with it."""

    def __init__(self, structure: Structure, spec: ListSpec, depth: float, pairs: Pairs | None = None) -> None:
        self.structure, self.spec = structure, spec
        self._pairs = pairs = find_pairs(structure, max(spec.cutoffs) + depth) if pairs is None else pairs
        self._groups = pairs.first * len(spec.type_map) + structure.types.take(pairs.second)
        self._farthest = pairs.distances.max(initial=0)
        self._counts: dict[float, np.ndarray] = {}

    def counts(self, depth: float) -> np.ndarray:
        """[n, parts, types]: the neighbours up to `depth` beyond each cutoff."""
        if depth not in self._counts:
            shape = len(self.structure.types), len(self.spec.type_map)
            inside = (self._groups[self._within(cutoff + depth)] for cutoff in self.spec.cutoffs)
            counted = [np.bincount(groups, minlength=math.prod(shape)).reshape(shape) for groups in inside]
            self._counts[depth] = np.stack(counted, axis=1)
        return self._counts[depth]

    def most(self, depth: float, *, pooled: bool = False) -> np.ndarray:
        """[parts, segments]: the fewest slots that hold the neighbours of every atom."""
        return (self.counts(depth).sum(2, keepdims=True) if pooled else self.counts(depth)).max(0, initial=0)

    def closest(self, ignored: TypePairs) -> np.ndarray:
        """[n]: the distance to each atom's nearest neighbour, leaving out the `ignored` pairs of types."""
        pairs, types, distances = self._pairs, self.structure.types, self._pairs.distances
        if ignored:
            is_ignored = pair_matrix(ignored, len(self.spec.type_map))[types[pairs.first], types[pairs.second]]
            distances = np.where(is_ignored, np.inf, distances)
        nearest = np.minimum.reduceat(np.append(distances, np.inf), pairs.bounds[:-1])
        return np.where(np.diff(pairs.bounds) > 0, nearest, np.inf)

    def fill(self, layout: Layout, depth: float, atoms: np.ndarray, no_atom: int) -> tuple[Any, Any, Any]:
        """`Blocks.index` and `Blocks.shifts` for `Blocks.atoms`, and the list's `margins`.

        If there are too few slots, the nearest neighbours are kept. Pooled slots must always be enough.
        """
        pairs, slots, types = self._pairs, sum(layout.segments), self.structure.types * (not layout.is_pooled)
        if not isinstance(inside := self._within(max(layout.cutoffs) + depth), slice):
            first, *rest = (array[inside] for array in pairs[:4])
            pairs = Pairs(first, *rest, np.searchsorted(first, np.arange(len(types) + 1)))  # type: ignore[call-arg, arg-type]
        index = np.full((atoms.size, slots), no_atom, np.int32)
        shifts = np.zeros((*index.shape, 3), pairs.shifts.dtype)

        def fill_chunk(start: int) -> None:
            rows = slice(start, start + _CHUNK)
            chosen, filled = pairs_in_slots(types, pairs, layout.segments, atoms.ravel()[rows])
            np.copyto(index[rows], pairs.second.take(chosen, mode="clip"), where=filled, casting="unsafe")
            pairs.shifts.take(chosen, axis=0, mode="clip", out=shifts[rows])
            shifts[rows] *= filled[..., None]

        if len(pairs.first):
            list(in_parallel(fill_chunk, range(0, atoms.size, _CHUNK)))
        margins = np.array([self._margin(part, widths, depth) for part, widths in enumerate(layout.widths)])
        return index.reshape(*atoms.shape, slots), shifts.reshape(*atoms.shape, slots, 3), margins

    def _within(self, radius: float) -> Any:
        """An index that selects the pairs within `radius`."""
        return slice(None) if self._farthest <= radius * REACH else self._pairs.distances <= radius * REACH

    def _margin(self, part: int, widths: tuple[int, ...], depth: float) -> float:
        """The distance from a part's cutoff to the nearest neighbour that has no slot, or `depth` if that is less."""
        overfull = np.flatnonzero(self.counts(depth)[:, part] > np.array(widths))
        if not len(overfull):
            return depth
        own = np.isin(self._groups, overfull)
        groups, distances = self._groups[own], self._pairs.distances[own]
        order = np.lexsort((distances, groups))
        first_left_out = np.searchsorted(groups[order], overfull) + np.array(widths)[overfull % len(widths)]
        return distances[order][first_left_out].min() / REACH**2 - self.spec.cutoffs[part]


def pairs_in_slots(types: np.ndarray, pairs: Pairs, segments: tuple[int, ...], atoms: np.ndarray) -> tuple[Any, Any]:
    """For each slot of `atoms`: which pair it holds, and whether it holds any."""
    starts, ends = (pairs.bounds.take(atoms + side, mode="clip")[:, None] for side in (0, 1))
    columns = np.arange(max(1, (ends - starts).max()))
    own = starts + columns
    kinds = np.where(own < ends, types.take(pairs.second.take(own, mode="clip")), len(segments))
    # Type, distance and column share one integer, since NumPy sorts several times faster than it argsorts.
    distances = pairs.distances.take(own, mode="clip").view(np.int64) >> 24 << _COLUMN_BITS  # they order like floats
    keys = np.sort(kinds.astype(np.uint64) << 52 | (distances | columns).view(np.uint64), axis=1)

    bins = len(segments) + 1
    sizes = np.bincount((kinds + bins * np.arange(len(atoms))[:, None]).ravel(), minlength=bins * len(atoms))
    sizes = sizes.reshape(-1, bins)
    slot_types = np.repeat(np.arange(len(segments)), segments)
    ranks = np.concatenate([np.arange(width) for width in segments])
    places = (np.cumsum(sizes, 1) - sizes + len(columns) * np.arange(len(atoms))[:, None])[:, slot_types] + ranks
    return starts + (keys.view(np.int64).take(places, mode="clip") & 2**_COLUMN_BITS - 1), ranks < sizes[:, slot_types]
