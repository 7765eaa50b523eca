"""The search for neighbours on the device: a cell list whose shapes depend on neither the cell nor the density.

Atoms are sorted by bin, and a bin is found by bisection, so empty space costs nothing. The loops over the nearby bins
and over their atoms run as long as the data need. Thus only the list's own slots can run out, and one compiled search
serves every cell, from one far smaller than the cutoff to none at all.
"""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.rules import vary_alike
from gradlib.atomistic.environment import squared_lengths
from gradlib.atomistic.lattice import reciprocal, times
from gradlib.atomistic.search import REACH
from gradlib.atomistic.structure import Periodicity

if TYPE_CHECKING:
    from gradlib.atomistic.neighbor_list import Blocks, Layout

_MOST_BINS = 1024  # along an axis, so that a bin's number fits int32. Along an open axis the numbers repeat
_MOST_VISITS = 2**18  # bins around one atom: only a cell that has collapsed needs more
_MOST_CELLS_AWAY = 1e9  # so that a shift fits int32
_LARGEST = 2**31 - 1
_CANDIDATES = 16  # atoms of a bin that are tried at once


class Grid(NamedTuple):
    """The atoms, wrapped into the cell and sorted by bin. An atom's *place* is its number in that order."""

    cell: Array
    bins: Array
    """[3], their number along each axis."""
    radii: Array
    """[3], how many bins away a neighbour can be."""
    visits: Array
    """The number of bins around an atom; 0 if this cell and these positions cannot be searched."""
    places: Array
    """[n], of each atom. All that follows is by place."""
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


def search(
    layout: "Layout", skin: float, pbc: Periodicity, blocks: "Blocks", types: Array, positions: Array, cell: Array
) -> tuple["Blocks", Array]:
    """`blocks` with their neighbours found anew, and whether any had to be left out."""
    reaches = [(cutoff + skin) * REACH for cutoff in layout.cutoffs]
    grid = _grid(types, positions, cell, pbc, max(reaches))
    count, size = blocks.atoms.shape
    groups = count if jax.default_backend() == "cpu" else -(-count * size // 32768)
    spare = -(count * size) % groups
    atoms = jnp.pad(blocks.atoms.ravel(), (0, spare), constant_values=len(types)).reshape(groups, -1)

    def neighbors_of(atoms: Array) -> tuple[Array, Array, Array]:
        places = grid.places.at[atoms].get(mode="clip")
        slots = max(1, sum(layout.segments))
        codes, found = _gather(grid, pbc, max(reaches), places, atoms < len(types), slots)
        return _arrange(grid, layout, reaches, places, codes, found)

    index, shifts, overflow = jax.lax.map(neighbors_of, atoms)
    index, shifts = (jax.lax.collapse(array, 0, 2)[: count * size] for array in (index, shifts))
    blocks = blocks._replace(index=index.reshape(blocks.index.shape), shifts=shifts.reshape(blocks.shifts.shape))
    return blocks, overflow.any() | (grid.visits == 0)


def _grid(types: Array, positions: Array, cell: Array, pbc: Periodicity, reach: float) -> Grid:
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
    keys, atoms = jax.lax.sort(vary_alike((_key(homes), numbers)), num_keys=1)
    places = jnp.zeros_like(atoms).at[atoms].set(numbers, unique_indices=True)
    by_place = types[atoms], wrapped[atoms], wraps[atoms], homes[atoms], keys, jnp.searchsorted(keys, keys + 1)
    return Grid(cell, bins, radii, visits, places, atoms, *by_place)


def _gather(grid: Grid, pbc: Periodicity, reach: float, places: Array, real: Array, slots: int) -> tuple[Array, Array]:
    """The neighbours of the atoms at `places`, unsorted, each coded as `image * n + place`; and how many there are."""
    n, centres, homes = len(grid.atoms), grid.positions[places], grid.homes[places]
    rows, columns = jnp.arange(len(places), dtype=jnp.int32)[:, None], np.arange(_CANDIDATES, dtype=np.int32)

    def visit_bin(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        visit, codes, found = state
        images, target = jnp.divmod(homes + _offset(grid, visit), grid.bins)
        images, key = jnp.where(np.array(pbc), images, 0), _key(target)
        start = jnp.searchsorted(grid.keys, key)
        exists = real & (grid.keys.at[start].get(mode="clip") == key)
        end = jnp.where(exists, grid.ends.at[start].get(mode="clip"), start)
        origins = centres - times(images.astype(centres.dtype), grid.cell)
        oneself, image = jnp.where(images.any(1), -1, places), _offset_number(grid, images)

        def try_candidates(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            start, codes, found = state
            others = start[:, None] + columns
            squares = squared_lengths(grid.positions.at[others].get(mode="clip") - origins[:, None])
            near = (others < end[:, None]) & (others != oneself[:, None]) & (squares <= reach**2)
            bits = jnp.where(near, 1 << columns, 0).sum(1, dtype=jnp.int32)  # counting bits is cheaper than cumsum
            ranks = found[:, None] + jax.lax.population_count(bits[:, None] & ((1 << columns) - 1))
            ranks = jnp.where(bits[:, None] & (1 << columns), ranks, slots)
            codes = codes.at[rows, ranks].set(image[:, None] * n + others, mode="drop")
            return start + _CANDIDATES, codes, found + jax.lax.population_count(bits)

        def any_left(state: tuple[Array, Array, Array]) -> Array:
            return ((state[0] < end) & (state[2] <= slots)).any()

        _, codes, found = _while(any_left, try_candidates, (start, codes, found), end)
        return visit + 1, codes, found

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < grid.visits) & (state[2].max() <= 2 * slots)  # by then the list is beyond saving

    empty = jnp.zeros((), jnp.int32), jnp.zeros((len(places), slots), jnp.int32), jnp.zeros(len(places), jnp.int32)
    return _while(goes_on, visit_bin, empty, places)[1:]


def _arrange(
    grid: Grid, layout: "Layout", reaches: list[float], places: Array, codes: Array, found: Array
) -> tuple[Array, Array, Array]:
    """`index` and `shifts` in a segment for each type, nearest first, and whether the slots were too few."""
    n, slots, type_count = len(grid.atoms), codes.shape[1], len(layout.segments)
    image, others = jnp.divmod(codes, n)
    images = _offset(grid, image)
    vectors = (
        grid.positions[others] - grid.positions[places][:, None] + times(images.astype(grid.cell.dtype), grid.cell)
    )
    squares = squared_lengths(vectors)

    # One integer sorts much faster than several keys. Distance is rounded to fit, but not across any part's reach.
    radii = sorted(set(reaches))
    groups = grid.types[others] * len(radii) + sum((squares > r**2).astype(jnp.int32) for r in radii[:-1])
    levels = min(2**16, _LARGEST // (type_count * len(radii) * slots))
    level = (squares * (levels / radii[-1] ** 2)).astype(jnp.int32).clip(0, levels - 1)
    columns = np.arange(slots, dtype=np.int32)
    keys = jnp.where(columns < found[:, None], (groups * levels + level) * slots + columns, _LARGEST)
    keys = jnp.sort(keys, axis=1, stable=False)

    firsts = np.arange(type_count * len(radii) + 1, dtype=np.int32) * (levels * slots)
    bounds = jax.vmap(jnp.searchsorted, (0, None))(keys, firsts)
    starts = bounds[:, : -1 : len(radii)]
    within = [bounds[:, 1 + i :: len(radii)] - starts for i in range(len(radii))]  # [atoms, types] for each radius
    too_many = [within[radii.index(r)] > np.array(widths, np.int32) for r, widths in zip(reaches, layout.widths)]

    slot_types = np.repeat(np.arange(type_count), layout.segments)
    ranks = np.fromiter(itertools.chain(*map(range, layout.segments)), np.int32)
    filled = ranks < within[-1][:, slot_types]
    chosen = jnp.take_along_axis(keys, starts[:, slot_types] + ranks, axis=1, mode="clip") % slots
    others = jnp.take_along_axis(others, chosen, axis=1, mode="clip")
    images = jnp.take_along_axis(images, chosen[..., None], axis=1, mode="clip")
    shifts = jnp.where(filled[..., None], images - grid.wraps[others] + grid.wraps[places][:, None], 0)
    return jnp.where(filled, grid.atoms[others], n), shifts, jnp.stack(too_many).any() | (found > slots).any()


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


def _while(goes_on: Any, step: Any, state: tuple[Array, ...], like: Array) -> Any:
    """`lax.while_loop`, with a state that varies over the same devices as `like`."""
    return jax.lax.while_loop(goes_on, step, tuple(vary_alike((*state, like))[:-1]))
