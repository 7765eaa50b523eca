"""Keeps a neighbour list up to date inside traced code, searching only when it must."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._neighbors import cell_list, lattice, staleness
from gradlib.atomistic._neighbors.layout import Blocks
from gradlib.atomistic._neighbors.record import LEAST_SKIN
from gradlib.atomistic._neighbors.sharding import over_blocks, with_auto_axes
from gradlib.atomistic._neighbors.staleness import L
from gradlib.atomistic._runtime.tracing import broadcasting, when

_MOST_WRAPS = 1000  # after a longer jump, rounding would use up part of the skin


def updated(neighbors: L, positions: Array, cell: Array, *, share: float = 1.0) -> L:
    """A list that is not stale. It is searched anew once more than `share` of its skin is used up."""
    return _updated(*jax.lax.stop_gradient((neighbors, positions, cell)), share=share)


@functools.partial(jax.jit, static_argnames="share")
@broadcasting
@with_auto_axes
def _updated(neighbors: L, positions: Array, cell: Array, *, share: float) -> L:
    is_fresh = functools.partial(staleness.is_fresh, positions=positions, cell=cell, share=share)
    positions, cell = positions.astype(neighbors.positions.dtype), cell.astype(neighbors.cell.dtype)
    if not len(positions):
        return dataclasses.replace(neighbors, cell=cell)

    followed, wraps = _followed(neighbors, positions, cell)
    # With NaN the old list stays, so that it is reported as stale and the NaN reaches the energy.
    keep = is_fresh(neighbors) | ~(jnp.isfinite(positions).all() & jnp.isfinite(cell).all())
    follow = ~keep & is_fresh(followed) & (jnp.abs(wraps) <= _MOST_WRAPS).all()
    search = ~keep & ~follow
    wraps = jnp.where(follow, wraps, 0).astype(jnp.int32)
    layout, pbc, skin = neighbors.layout, neighbors.pbc, neighbors.skin
    depths = tuple(sorted({max(skin, LEAST_SKIN), skin, skin / 2, skin / 4, 0.0}, reverse=True))

    def renew(blocks: Blocks, wraps: Array, search: Array, types: Array, *geometry: Array) -> tuple[Blocks, Array]:
        def find(_: Any) -> Any:
            grid = cell_list.binned(
                types, len(layout.type_map), geometry[0], geometry[1], pbc, max(layout.cutoffs) + depths[0]
            )
            return cell_list.fill(grid, layout, depths, pbc, blocks.atoms)

        shifts, unused = blocks.shifts, jnp.zeros(len(layout.cutoffs), positions.dtype)
        if any(pbc):
            shifts = when(wraps.any(), lambda shifts: _rewrapped(blocks, shifts, wraps), shifts)
        index, shifts, margins = when(search, find, (blocks.index, shifts, unused), types, geometry)
        return blocks._replace(index=index, shifts=shifts), margins

    def chosen(searched: Any, name: str) -> Array:
        return jnp.where(search, searched, jnp.where(follow, getattr(followed, name), getattr(neighbors, name)))

    shared = wraps, search, neighbors.types, positions, cell
    blocks, margins = over_blocks(renew, neighbors, *shared, combine=jax.lax.pmin)
    return dataclasses.replace(
        neighbors,
        blocks=blocks,
        positions=chosen(positions, "positions"),
        cell=chosen(cell, "cell"),
        stretch=chosen(1, "stretch"),
        margins=chosen(margins, "margins"),
        overflow=neighbors.overflow | (search & (margins < skin).any()),
    )


def _followed(neighbors: L, positions: Array, cell: Array) -> tuple[L, Array]:
    """The list strained into `cell` and wrapped like `positions`, and each atom's wrapping in lattice vectors."""
    strained = staleness.strained(neighbors, cell)
    wraps = lattice.times(positions - strained.positions, lattice.reciprocal(cell, neighbors.pbc))
    wraps = jnp.where(np.array(neighbors.pbc), wraps.round(), 0)
    return dataclasses.replace(strained, positions=strained.positions + lattice.times(wraps, cell)), wraps


def _rewrapped(blocks: Blocks, shifts: Array, wraps: Array) -> Array:
    change = wraps.at[blocks.atoms].get(mode="clip")[:, :, None] - wraps.at[blocks.index].get(mode="clip")
    return shifts + jnp.where(blocks.index[..., None] < len(wraps), change, 0)
