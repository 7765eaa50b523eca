"""The one rule for whether a list still holds: motion and compression together must not have used up its margins."""

import dataclasses
import math
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from gradlib.atomistic._neighbors import lattice
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.structure import Structure, padded

L = TypeVar("L", bound=ListRecord)


def is_complete(neighbors: ListRecord, positions: Any, cell: Any, xp: Any = jnp) -> Any:
    """Whether the list has every pair within the cutoffs, by the array module `xp`. False for NaN."""
    return (neighbors.margins >= 0).all() & _is_within(strained(neighbors, cell, xp), positions, math.inf, xp)


def can_reuse(neighbors: ListRecord, structure: Structure) -> bool:
    """`is_complete`, on the host, for a structure that may have other atoms than the list, which may be padded."""
    if neighbors.pbc != structure.pbc or not has_atoms_of(neighbors, structure):
        return False
    own_atoms = dataclasses.replace(neighbors, positions=neighbors.positions[: len(structure.types)])
    return bool(is_complete(own_atoms, structure.positions, structure.cell, np))


def has_atoms_of(neighbors: ListRecord, structure: Structure) -> bool:
    length, no_type = len(neighbors.types), len(neighbors.layout.type_map)
    return len(structure.types) <= length and np.array_equal(neighbors.types, padded(structure.types, length, no_type))


def is_fresh(neighbors: ListRecord, positions: Any, cell: Any, share: float = 1.0) -> Any:
    """Whether `update` has nothing to do: the cell is the list's own, and at most `share` of the skin is used up."""
    is_same_cell = (_difference(cell, neighbors.cell) == 0).all()
    return is_same_cell & _is_within(neighbors, positions, share * neighbors.skin, jnp)


def strained(neighbors: L, cell: Any, xp: Any = jnp) -> L:
    """The list's record, carried into `cell`. The pairs stay, and `stretch` keeps track of how far they then reach."""
    change = _difference(cell, neighbors.cell).astype(neighbors.cell.dtype)
    strain = lattice.times(lattice.reciprocal(neighbors.cell, neighbors.pbc, xp), change)
    strain = xp.where((change == 0).all(), 0, strain)  # in a batch, an open frame has a periodic list and no inverse
    return dataclasses.replace(
        neighbors,
        positions=neighbors.positions + lattice.times(neighbors.positions, strain),
        cell=cell.astype(change.dtype),
        stretch=neighbors.stretch * lattice.least_stretch(strain, xp),
    )


def _is_within(neighbors: ListRecord, positions: Any, skin: float, xp: Any) -> Any:
    """Whether all atoms have moved by at most half the margin that strain has left. A margin counts up to `skin`."""
    stretch, cutoffs = neighbors.stretch, np.array(neighbors.layout.cutoffs, neighbors.stretch.dtype)
    leeway = (xp.clip(neighbors.margins, 0, skin) * stretch + cutoffs * (stretch - 1)).min() / 2
    return ((_difference(positions, neighbors.positions) ** 2).sum(-1) <= leeway**2).all() & (leeway >= 0)


def _difference(a: Any, b: Any) -> Any:
    """`a - b` in the coarser of the two dtypes, so that a cast does not count as a movement."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    return a.astype(dtype) - b.astype(dtype)
