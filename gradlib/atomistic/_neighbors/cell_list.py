"""The search for neighbours on the device: a cell list whose shapes depend on neither the cell nor the density.

Atoms are sorted by bin, and a bin is found by bisection, so empty space costs nothing. The loops over the nearby bins
and over their atoms run as long as the data need. Thus only the list's own slots can run out, and one compiled search
serves every cell, from one far smaller than the cutoff to none at all.

On an accelerator each pass of such a loop waits for the host. So a pass takes all 27 bins of an ordinary cell, and
one or two passes find every neighbour.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.rules import vary_alike
from gradlib.atomistic._neighbors.lattice import reciprocal, times
from gradlib.atomistic._neighbors.layout import Layout
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS, REACH
from gradlib.atomistic._neighbors.slots import squared_lengths
from gradlib.atomistic._neighbors.structure import Periodicity
from gradlib.atomistic._runtime.tracing import repeat_while
from gradlib.atomistic._runtime.tuning import tuning

T = TypeVar("T")
_Progress = tuple[Array, T, Array]  # how far a loop has come, what it has recorded, and the neighbours found

_MOST_BINS = 1024  # along an axis, so that a bin's number fits int32. Along an open axis the numbers repeat
_MOST_VISITS = 2**18  # bins around one atom: only a cell that has collapsed needs more
_MOST_CELLS_AWAY = 1e9  # so that a shift fits int32
_LARGEST = 2**31 - 1
_BINS = 27  # that are visited at once
_CANDIDATES = 32  # atoms of each bin that are tried at once: the bits of a word


class Grid(NamedTuple):
    """The atoms, wrapped into the cell and sorted by bin. An atom's *place* is its number in that order."""

    cell: Array
    bins: Array
    """[3], the number of bins along each axis."""
    radii: Array
    """[3], how many bins away a neighbour can be."""
    visits: Array
    """The number of bins around an atom; 0 if this cell and these positions cannot be searched."""
    places: Array
    """[n], the place of each atom. The arrays below are indexed by place."""
    atoms: Array
    types: Array
    positions: Array
    wraps: Array
    """[n, 3], the lattice vectors that were taken off each position."""
    homes: Array
    """[n, 3], the bin along each axis."""
    keys: Array
    """[n], the bin's number."""
    ends: Array
    """[n], the first place after that bin."""


class _Candidates(NamedTuple):
    """Some atoms of some bins around each centre: [centres, bins, candidates]."""

    places: Array
    squares: Array
    """The squared distances; infinite where there is no candidate, or it is the centre itself."""
    images: Array
    """[centres, bins], the number of the cell's image that the bin lies in."""


def fill(grid: Grid, layout: Layout, depths: tuple[float, ...], pbc: Periodicity, atoms: Array) -> tuple[Array, ...]:
    """`Blocks.index` and `Blocks.shifts` for `Blocks.atoms`, and the list's `margins`.

    It searches the first of the falling `depths` beyond the cutoffs for which the slots suffice, since a sweep that
    runs out of slots keeps whichever neighbours it met first.
    """
    slots, ladder = max(1, sum(layout.segments)), jnp.array(depths, grid.cell.dtype)

    def neighbors_of(places: Array, real: Array) -> tuple[Array, Array, Array]:
        def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            reach = (max(layout.cutoffs) + ladder[state[0]]) * REACH
            return state[0] + 1, *_gather(grid, pbc, reach, places, real, slots)

        def does_not_fit(state: tuple[Array, Array, Array]) -> Array:
            return (state[0] < len(depths)) & (state[2].max() > slots)

        untried = jnp.int32(0), jnp.zeros((len(places), slots), jnp.int32), jnp.full(len(places), slots + 1, jnp.int32)
        once = len(depths) == 1
        tried, codes, found = attempt(untried) if once else repeat_while(does_not_fit, attempt, untried, places, grid)
        index, shifts, margins = _arrange(grid, layout, (max(layout.cutoffs) + depths[0]) * REACH, places, codes, found)
        return index, shifts, jnp.where(found.max() > slots, -1, jnp.minimum(margins, ladder[tried - 1]))

    index, shifts, margins = _in_groups(neighbors_of, grid, atoms)
    shape = *atoms.shape, sum(layout.segments)
    return index.reshape(shape), shifts.reshape(*shape, 3), jnp.where(grid.visits > 0, margins.min(0), -1)


def count_neighbors(grid: Grid, pbc: Periodicity, reaches: Array, type_count: int, atoms: Array) -> tuple[Array, ...]:
    """For `atoms` [groups, size]: their neighbours [atoms, reaches, types], the most in all, and the shortest distance.

    It needs no slots. It gives up beyond `MAX_NEIGHBORS`, and then all that can be trusted is that there are more.
    """
    limits, kinds = list(reaches**2), np.arange(type_count, dtype=np.int32)[:, None]

    def tally(state: tuple[Array, Array], _: Array, tried: _Candidates) -> tuple[tuple[Array, Array], Array]:
        squares, types = (
            jax.lax.collapse(array, 1)[:, None]
            for array in (tried.squares, grid.types.at[tried.places].get(mode="clip"))
        )
        counts = state[0] + jnp.stack([((squares <= x) & (types == kinds)).sum(2, jnp.int32) for x in limits], axis=1)
        return (counts, jnp.minimum(state[1], squares.min((1, 2)))), counts.sum(2, jnp.int32).max(1)

    def around(places: Array, real: Array) -> tuple[Array, Array, Array]:
        counts = jnp.zeros((len(places), len(limits), type_count), jnp.int32)
        empty = counts, jnp.full(len(places), jnp.inf, grid.positions.dtype)
        (counts, squares), found = _sweep(grid, pbc, places, real, MAX_NEIGHBORS, tally, empty)
        return counts, found.max(), squares.min()

    counts, found, squares = _in_groups(around, grid, atoms)
    return jax.lax.collapse(counts, 0, 2), found.max(), jnp.sqrt(squares.min())


def binned(types: Array, type_count: int, positions: Array, cell: Array, pbc: Periodicity, reach: Any) -> Grid:
    """The grid for neighbours within `reach`. An atom whose type is past the last is padding, and is in no bin."""
    periodic, n = np.array(pbc), len(types)
    inverse = reciprocal(cell, pbc)
    widths = 1.001 * reach * jnp.sqrt((inverse**2).sum(0))  # the reach in fractions, with room for rounding
    bins = jnp.where(periodic, jnp.floor(1 / widths).clip(1, _MOST_BINS), _MOST_BINS)
    radii = jnp.where(periodic, jnp.ceil(widths * bins), 1)
    fractions = times(positions, inverse)
    wraps = jnp.where(periodic, jnp.floor(fractions), 0)
    homes = jnp.floor(jnp.where(periodic, (fractions - wraps) * bins, fractions / widths % _MOST_BINS))

    visits = (2 * radii + 1).prod()
    can_search = (visits <= min(_MOST_VISITS, _LARGEST // n)) & (jnp.abs(wraps) <= _MOST_CELLS_AWAY).all()
    wrapped = positions - times(wraps, cell)
    bins, radii, visits, wraps, homes = (
        jnp.where(can_search, array, otherwise).astype(jnp.int32)
        for array, otherwise in ((bins, 1), (radii, 0), (visits, 0), (wraps, 0), (homes, 0))
    )
    homes = homes.clip(0, bins - 1)  # a fraction just below 0 wraps to exactly 1
    numbers = jnp.arange(n, dtype=jnp.int32)
    keys = jnp.where(types < type_count, _key(homes), _MOST_BINS**3)
    keys, atoms = jax.lax.sort(vary_alike((keys, numbers)), num_keys=1)
    places = jnp.zeros_like(atoms).at[atoms].set(numbers, unique_indices=True)
    ends = jnp.searchsorted(keys, keys + 1, method=tuning().bisection)
    return Grid(
        cell, bins, radii, visits, places, atoms, types[atoms], wrapped[atoms], wraps[atoms], homes[atoms], keys, ends
    )


def _in_groups(function: Callable[[Array, Array], T], grid: Grid, atoms: Array) -> T:
    """`function(places, which are real)` for equal groups of `Blocks.atoms`, stacked. Padding would copy the result."""
    fewest = min(len(atoms), -(-atoms.size // tuning().searched_together))
    groups = next(count for count in itertools.count(fewest) if atoms.size % count == 0)

    def of_group(atoms: Array) -> T:
        return function(grid.places.at[atoms].get(mode="clip"), atoms < len(grid.atoms))

    return jax.lax.map(of_group, atoms.reshape(groups, -1))


def _sweep(
    grid: Grid,
    pbc: Periodicity,
    places: Array,
    real: Array,
    most: int,
    record: Callable[[T, Array, _Candidates], tuple[T, Array]],
    empty: T,
) -> tuple[T, Array]:
    """Passes all candidates of the atoms at `places` through `record(state, found, candidates) -> (state, found)`.

    `found` is the number of neighbours of each. The sweep may end early once an atom has more than `most`.
    """
    centres, homes = grid.positions[places][:, None], grid.homes[places][:, None]

    def is_worth_it(found: Array) -> Array:
        return found.max() <= 2 * most  # beyond that, the list overflows whatever the depth

    def visit_bins(progress: _Progress[T]) -> _Progress[T]:
        visits = progress[0] + np.arange(_BINS, dtype=np.int32)
        images, target = jnp.divmod(homes + _offset(grid, visits), grid.bins)
        images, key = jnp.where(np.array(pbc), images, 0), _key(target)
        start = jnp.searchsorted(grid.keys, key, method=tuning().bisection)
        exists = real[:, None] & (visits < grid.visits) & (grid.keys.at[start].get(mode="clip") == key)
        end = jnp.where(exists, grid.ends.at[start].get(mode="clip"), start)
        origins = centres - times(images.astype(centres.dtype), grid.cell)
        oneself, numbers = jnp.where(images.any(2), -1, places[:, None]), _offset_number(grid, images)

        def try_candidates(progress: _Progress[T]) -> _Progress[T]:
            start, state, found = progress
            others = start[..., None] + np.arange(_CANDIDATES, dtype=np.int32)
            squares = squared_lengths(grid.positions.at[others].get(mode="clip") - origins[:, :, None])
            squares = jnp.where((others < end[..., None]) & (others != oneself[..., None]), squares, jnp.inf)
            return start + _CANDIDATES, *record(state, found, _Candidates(others, squares, numbers))

        def any_left(progress: _Progress[T]) -> Array:
            return ((progress[0] < end) & (progress[2][:, None] <= most)).any() & is_worth_it(progress[2])

        return progress[0] + _BINS, *repeat_while(any_left, try_candidates, (start, *progress[1:]), end)[1:]

    def goes_on(progress: _Progress[T]) -> Array:
        return (progress[0] < grid.visits) & is_worth_it(progress[2])

    start = jnp.zeros((), jnp.int32), empty, jnp.zeros(len(places), jnp.int32)
    return repeat_while(goes_on, visit_bins, start, places)[1:]


def _gather(grid: Grid, pbc: Periodicity, reach: Any, places: Array, real: Array, slots: int) -> tuple[Array, Array]:
    """The neighbours of the atoms at `places`, unsorted, each coded as `image * n + place`; and how many there are."""
    columns = jnp.arange(slots, dtype=jnp.int32)

    def append(codes: Array, found: Array, tried: _Candidates) -> tuple[Array, Array]:
        # Each slot looks up its candidate, in one word of flags for each bin. So nothing is scattered.
        flags = np.uint32(1) << np.arange(_CANDIDATES, dtype=np.uint32)
        words = jnp.where(tried.squares <= reach**2, flags, 0).sum(2, jnp.uint32)
        sizes = jax.lax.population_count(words).astype(jnp.int32)
        ends = found[:, None] + sizes.cumsum(1, jnp.int32)
        bins = sum((ends[:, i, None] <= columns).astype(jnp.int32) for i in range(_BINS - 1))
        word, first, code = (
            jnp.take_along_axis(array, bins, axis=1, mode="clip")
            for array in (words, ends - sizes, tried.images * len(grid.atoms) + tried.places[..., 0])
        )
        is_new = (columns >= found[:, None]) & (columns < ends[:, -1:])
        return jnp.where(is_new, code + _set_bit(word, columns - first), codes), ends[:, -1]

    return _sweep(grid, pbc, places, real, slots, append, jnp.zeros((len(places), slots), jnp.int32))


def _set_bit(word: Array, rank: Array) -> Array:
    """Where the set bit lies that has `rank` set bits below it."""
    position = jnp.zeros_like(word)
    for step in 16, 8, 4, 2, 1:
        below = jax.lax.population_count(word << (32 - step - position)).astype(jnp.int32)
        position = jnp.where(below <= rank, position + step, position)
    return position.astype(jnp.int32)


def _arrange(grid: Grid, layout: Layout, reach: float, places: Array, codes: Array, found: Array) -> tuple[Array, ...]:
    """`index` and `shifts` in a segment for each type, nearest first; and each part's margin to the first left out."""
    n, slots, type_count = len(grid.atoms), codes.shape[1], len(layout.segments)
    image, others = jnp.divmod(codes, n)
    images = _offset(grid, image)
    vectors = (
        grid.positions[others] - grid.positions[places][:, None] + times(images.astype(grid.cell.dtype), grid.cell)
    )
    squares = squared_lengths(vectors)

    # One integer sorts much faster than several keys. The squared distance is rounded down to fit.
    levels = min(2**20, _LARGEST // (type_count * slots))
    level = (squares * (levels / reach**2)).astype(jnp.int32).clip(0, levels - 1)
    columns, segment = np.arange(slots, dtype=np.int32), 0 if layout.is_pooled else grid.types[others]
    keys = jnp.where(columns < found[:, None], (segment * levels + level) * slots + columns, _LARGEST)
    keys = jnp.sort(keys, axis=1, stable=False)

    firsts = np.arange(type_count + 1, dtype=np.int32) * (levels * slots)
    bounds = jax.vmap(lambda row: jnp.searchsorted(row, firsts, method=tuning().bisection_in_slots))(keys)
    starts, counts = bounds[:, :-1], jnp.diff(bounds)  # [atoms, types]

    def margin(cutoff: float, widths: np.ndarray) -> Array:
        left_out = jnp.take_along_axis(keys, starts + widths, axis=1, mode="clip") // slots % levels
        return (
            jnp.where(counts > widths, reach * jnp.sqrt(left_out.astype(squares.dtype) / levels), jnp.inf).min()
            - cutoff
        )

    slot_types = np.repeat(np.arange(type_count), layout.segments)
    ranks = np.fromiter(itertools.chain(*map(range, layout.segments)), np.int32)
    filled = ranks < counts[:, slot_types]
    chosen = jnp.take_along_axis(keys, starts[:, slot_types] + ranks, axis=1, mode="clip") % slots
    others = jnp.take_along_axis(others, chosen, axis=1, mode="clip")
    images = jnp.take_along_axis(images, chosen[..., None], axis=1, mode="clip")
    shifts = jnp.where(filled[..., None], images - grid.wraps[others] + grid.wraps[places][:, None], 0)
    margins = jnp.stack(list(map(margin, layout.cutoffs, np.array(layout.widths, np.int32))))
    return jnp.where(filled, grid.atoms[others], n), shifts, margins


def _key(homes: Array) -> Array:
    return (homes[..., 0] * _MOST_BINS + homes[..., 1]) * _MOST_BINS + homes[..., 2]


def _offset(grid: Grid, number: Array) -> Array:
    """The offsets [..., 3] within `grid.radii`, by their number."""
    sides = 2 * grid.radii + 1
    rows, planes = jax.lax.div(number, sides[2]), jax.lax.div(number, sides[1] * sides[2])
    return jnp.stack([planes, rows - planes * sides[1], number - rows * sides[2]], axis=-1) - grid.radii


def _offset_number(grid: Grid, offset: Array) -> Array:
    sides, digits = 2 * grid.radii + 1, offset + grid.radii
    return (digits[..., 0] * sides[1] + digits[..., 1]) * sides[2] + digits[..., 2]
