"""Searches again inside a pure function, if the atoms have moved too far for the list that it was given.

Every pure function compiles this search, and most never run it. So it simply tries all pairs, which compiles several
times as fast as a cell list. Its time is quadratic in atoms, so a large structure takes the cell list after all.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._neighbors import staleness, updating
from gradlib.atomistic._neighbors.lattice import reciprocal, times
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.sharding import over_blocks, with_auto_axes
from gradlib.atomistic._neighbors.slots import squared_lengths
from gradlib.atomistic._neighbors.staleness import L
from gradlib.atomistic._neighbors.structure import Periodicity
from gradlib.atomistic._runtime.tracing import broadcasting, repeat_while, when

_MOST_ATOMS = 2**14  # here trying all pairs takes about as long as the forces of a DeePMD model
_LARGEST_RADIUS = 20  # in cells. Only a cell that has collapsed, or is extremely skewed, needs more
_TOGETHER = 32  # centres
_ROUNDING = 1 + 1e-6  # squared distances are compared in float32


def completed(neighbors: L, positions: Array, cell: Array) -> L:
    """A `verified` list that has every pair within the cutoffs. If they do not fit, its `overflow` is set."""
    complete = _by_cell_list if len(positions) > _MOST_ATOMS else _by_all_pairs
    return complete(*jax.lax.stop_gradient((neighbors, positions, cell))) if len(positions) else neighbors


def verified(neighbors: L, positions: Array, cell: Array) -> L:
    """The list for one call of a pure function. Its `margins` are negative if it may lack a pair at these positions."""
    is_complete = staleness.is_complete(*jax.lax.stop_gradient((neighbors, positions, cell)))
    return dataclasses.replace(neighbors, margins=is_complete - jnp.ones_like(neighbors.margins))


@jax.jit
@broadcasting
@with_auto_axes
def _by_cell_list(neighbors: L, positions: Array, cell: Array) -> L:
    """All of the update is inside one condition, since on a GPU each of its small steps would be a kernel."""

    def search(_: Any) -> tuple[Array, ...]:
        return changing(verified(updating.updated(neighbors, positions, cell), positions, cell))

    def changing(found: L) -> tuple[Array, ...]:
        return found.blocks.index, found.blocks.shifts, found.margins, found.overflow

    checked = verified(neighbors, positions, cell)
    index, shifts, margins, overflow = when(checked.margins[0] < 0, search, changing(checked), positions, cell)
    blocks = neighbors.blocks._replace(index=index, shifts=shifts)
    return dataclasses.replace(neighbors, blocks=blocks, margins=margins, overflow=overflow)


@jax.jit
@broadcasting
@with_auto_axes
def _by_all_pairs(neighbors: L, positions: Array, cell: Array) -> L:
    margins = verified(neighbors, positions, cell).margins
    must_search = (margins[0] < 0) & jnp.isfinite(positions.sum() + cell.sum())

    def renew(blocks: Blocks, must_search: Array, *atoms: Array) -> tuple[Blocks, Array]:
        def search(_: Any) -> tuple[Array, Array, Array]:
            of_group = functools.partial(_all_pairs, neighbors.layout, neighbors.pbc, *atoms)
            index, shifts, fits = jax.lax.map(of_group, blocks.halved_until(_TOGETHER).atoms)
            return index.reshape(blocks.index.shape), shifts.reshape(blocks.shifts.shape), fits.min()

        index, shifts, fits = when(must_search, search, (blocks.index, blocks.shifts, jnp.int32(1)), atoms)
        return blocks._replace(index=index, shifts=shifts), fits

    blocks, fits = over_blocks(renew, neighbors, must_search, neighbors.types, positions, cell, combine=jax.lax.pmin)
    margins = jnp.where(must_search, fits - 1, margins)
    return dataclasses.replace(neighbors, blocks=blocks, margins=margins, overflow=neighbors.overflow | (fits == 0))


def _all_pairs(
    layout: Layout, pbc: Periodicity, types: Array, positions: Array, cell: Array, centres: Array
) -> tuple[Array, Array, Array]:
    """`Blocks.index` and `Blocks.shifts` for `centres`, and 1 if all their neighbours fit, or else 0."""
    n, inverse, periodic = len(types), reciprocal(cell, pbc), np.array(pbc)
    # Each atom is tried in its nearest image, and in those up to `radius` cells from there along the periodic axes.
    radius = jnp.floor(1.001 * max(layout.cutoffs) * jnp.sqrt((periodic * inverse**2).sum(0).max()) + 0.5)
    # Each type that has slots is searched apart. The other types are searched together, only to notice an overflow.
    kinds = np.flatnonzero(layout.segments)
    widths = np.pad(np.array(layout.widths)[:, kinds], [(0, 0), (0, int(len(kinds) < len(layout.segments)))])
    kind_of = np.array(
        [*(np.searchsorted(kinds, t) if width else len(kinds) for t, width in enumerate(layout.segments)), -1]
    )
    is_of_kind = jnp.asarray(kind_of)[types] == np.arange(widths.shape[1])[:, None, None]
    shape, atoms = (widths.shape[1], len(centres), widths.max() + 1), np.arange(n, dtype=np.int32)

    def keep_nearest(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        image, scores, found = state
        differences = positions - positions.at[centres].get(mode="clip")[:, None]
        shifts = periodic * (image - times(differences, inverse).round())
        is_pair = is_of_kind & (centres[:, None] < n) & ((atoms != centres[:, None]) | (squared_lengths(shifts) > 0))
        new_scores = jnp.where(is_pair, -squared_lengths(differences + times(shifts, cell)), -jnp.inf)
        scores, chosen = jax.lax.top_k(jnp.concatenate([scores, new_scores.astype(scores.dtype)], axis=2), shape[2])
        new = jnp.concatenate(
            [jnp.broadcast_to(atoms[:, None], (len(centres), n, 1)), shifts.astype(jnp.int32)], axis=2
        )
        candidates = jnp.concatenate([found, jnp.broadcast_to(new, (shape[0], *new.shape))], axis=2)
        return (
            _next_image(image, radius, pbc),
            scores,
            jnp.take_along_axis(candidates, chosen[..., None], 2, mode="clip"),
        )

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        return (state[0][0] <= radius) & (radius <= _LARGEST_RADIUS)

    first = jnp.where(periodic, -radius, radius)
    start = first, jnp.full(shape, -jnp.inf, jnp.float32), jnp.zeros((*shape, 4), jnp.int32)
    _, scores, found = repeat_while(goes_on, keep_nearest, start, centres, positions)

    limits = -_ROUNDING * np.square(layout.cutoffs, dtype=np.float32)
    left_out = scores[np.arange(shape[0]), :, widths] >= limits[:, None, None]
    kind, rank = np.nonzero(np.arange(shape[2]) < widths.max(0)[:, None])
    rows = jnp.where(scores[..., None] >= limits.min(), found, np.array([n, 0, 0, 0], np.int32))[
        kind, :, rank
    ].swapaxes(0, 1)
    return rows[..., 0], rows[..., 1:], ((radius <= _LARGEST_RADIUS) & ~left_out.any()).astype(jnp.int32)


def _next_image(image: Array, radius: Array, pbc: Periodicity) -> Array:
    """Counts like a clock, with digits from `-radius` to `radius`. Along an open axis the digit stays at `radius`."""
    is_full = image >= radius
    advances = jnp.stack([is_full[1] & is_full[2], is_full[2], True])
    restarts = advances & is_full & (np.arange(3) > 0)
    return jnp.where(restarts, jnp.where(np.array(pbc), -radius, radius), image + advances)
