"""Keeps a neighbour list up to date inside traced code, searching only when it must."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._control_flow import when
from gradlib.atomistic._neighbors import cell_list, lattice
from gradlib.atomistic._neighbors.sharding import over_blocks, with_auto_axes

if TYPE_CHECKING:
    from gradlib.atomistic._neighbors.neighbor_list import Blocks, Neighbors

_MOST_WRAPS = 1000  # after a longer jump, rounding would eat into the skin


def holds(neighbors: "Neighbors", positions: Array, cell: Array, share: float = 1.0) -> Array:
    """Whether the cell is the list's own, and no atom has gone more than `share` of its leeway. False for NaN."""
    stretch, cutoffs = neighbors.stretch, np.array(neighbors.layout.cutoffs, neighbors.stretch.dtype)
    leeway = share * (neighbors.skin * stretch + cutoffs * (stretch - 1)).min() / 2
    moved = _difference(positions, neighbors.positions)
    return ((moved**2).sum(-1) <= leeway**2).all() & (leeway >= 0) & (_difference(cell, neighbors.cell) == 0).all()


def updated(neighbors: "Neighbors", positions: Array, cell: Array, *, share: float = 1.0) -> "Neighbors":
    """A list that is not stale. It is searched anew once an atom has gone more than `share` of its leeway."""
    return _updated(*jax.lax.stop_gradient((neighbors, positions, cell)), share=share)


@functools.partial(jax.jit, static_argnames="share")
@with_auto_axes
def _updated(neighbors: "Neighbors", positions: Array, cell: Array, *, share: float) -> "Neighbors":
    is_fresh = functools.partial(holds, positions=positions, cell=cell, share=share)
    positions, cell = positions.astype(neighbors.positions.dtype), cell.astype(neighbors.cell.dtype)
    if not len(positions):
        return dataclasses.replace(neighbors, cell=cell)

    followed, wraps = _followed(neighbors, positions, cell)
    # With NaN the old list stays, so that it is reported as stale and the NaN reaches the energy.
    keep = is_fresh(neighbors) | ~(jnp.isfinite(positions).all() & jnp.isfinite(cell).all())
    follow = ~keep & is_fresh(followed) & (jnp.abs(wraps) <= _MOST_WRAPS).all()
    search = ~keep & ~follow
    wraps = jnp.where(follow, wraps, 0).astype(jnp.int32)
    find = functools.partial(cell_list.search, neighbors.layout, neighbors.skin, neighbors.pbc)

    def renew(blocks: "Blocks", wraps: Array, search: Array, *structure: Array) -> tuple["Blocks", Array]:
        if any(neighbors.pbc):
            blocks = blocks._replace(shifts=when(wraps.any(), lambda s: _rewrapped(blocks, s, wraps), blocks.shifts))
        blocks, overflow = when(
            search, lambda state: find(state[0], *structure), (blocks, jnp.asarray(False)), structure
        )
        return blocks, overflow.astype(jnp.int32)

    def chosen(searched: Any, name: str) -> Array:
        return jnp.where(search, searched, jnp.where(follow, getattr(followed, name), getattr(neighbors, name)))

    blocks, overflows = over_blocks(renew, neighbors, wraps, search, neighbors.types, positions, cell)
    return dataclasses.replace(
        neighbors,
        blocks=blocks,
        positions=chosen(positions, "positions"),
        cell=chosen(cell, "cell"),
        stretch=chosen(1, "stretch"),
        overflow=neighbors.overflow | (overflows > 0),
    )


def _followed(neighbors: "Neighbors", positions: Array, cell: Array) -> tuple["Neighbors", Array]:
    """The list's record, strained into `cell` and wrapped like `positions`; and by which lattice vectors [n, 3].

    The pairs stay the same. A strain only changes how far they are sure to reach, which `stretch` keeps track of.
    """
    strain = lattice.times(lattice.reciprocal(neighbors.cell, neighbors.pbc), cell - neighbors.cell)
    strained = neighbors.positions + lattice.times(neighbors.positions, strain)
    wraps = lattice.times(positions - strained, lattice.reciprocal(cell, neighbors.pbc))
    wraps = jnp.where(np.array(neighbors.pbc), wraps.round(), 0)
    stretch = neighbors.stretch * lattice.least_stretch(strain)
    wrapped = strained + lattice.times(wraps, cell)
    return dataclasses.replace(neighbors, positions=wrapped, cell=cell, stretch=stretch), wraps


def _rewrapped(blocks: "Blocks", shifts: Array, wraps: Array) -> Array:
    change = wraps.at[blocks.atoms].get(mode="clip")[:, :, None] - wraps.at[blocks.index].get(mode="clip")
    return shifts + jnp.where(blocks.index[..., None] < len(wraps), change, 0)


def _difference(a: Array, b: Array) -> Array:
    """In the coarser of the two dtypes, so that a cast is no movement."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    return a.astype(dtype) - b.astype(dtype)
