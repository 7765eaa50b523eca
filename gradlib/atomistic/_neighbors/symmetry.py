"""The symmetry operations of a periodic structure, each with its permutation of the atoms, which spglib does not give.

spglib finds the point group of the lattice. Its search over atoms is many times slower in a supercell with a defect.
"""

import warnings
from typing import NamedTuple

import numpy as np

from gradlib.atomistic._neighbors.structure import Structure

_TOLERANCE = 1e-8  # in Å. A force constant that is copied by symmetry has a relative error of about ten times this
_BINS = 2**12  # along each axis of the cell, to look up the atom at a position
_FIRST_TRIED = 6  # a few atoms rule out most operations, before all atoms are compared


class Motions(NamedTuple):
    """Symmetry operations. Each takes atom i to the place of atom `images[i]`, and a vector v to `v @ rotation`."""

    rotations: np.ndarray
    """[count, 3, 3], including reflections."""
    images: np.ndarray
    """[count, n]"""


def identity(atoms: int) -> Motions:
    return Motions(np.eye(3)[None], np.arange(atoms)[None])


class SiteSymmetry(NamedTuple):
    """The site symmetry of one atom, and the translations of the crystal."""

    atom: int
    group: Motions
    """The operations that leave the atom in place."""
    copies: np.ndarray
    """The atoms that a translation takes to this atom, in rising order and including the atom itself."""
    shifts: np.ndarray
    """[copies, n], the images under those translations."""


def lone_site(atom: int, atoms: int) -> SiteSymmetry:
    """The site of an atom in a structure with no symmetry."""
    return SiteSymmetry(atom, identity(atoms), np.array([atom]), identity(atoms).images)


class Symmetry:
    """The symmetry of a structure that is periodic along all axes. Atoms with equal rows of `labels` are alike."""

    def __init__(self, structure: Structure, labels: np.ndarray) -> None:
        self._cell, self._labels = structure.cell, labels
        self._fractions, self._matrices = structure.positions @ np.linalg.inv(self._cell), _lattice_group(self._cell)
        self._order = np.argsort(bins := _bins(self._fractions))
        self._bins = bins[self._order]

    def between(self, atom: int, target: int) -> Motions:
        """The operations that take `atom` to `target`."""
        matrices, _, images = self._matches(self._matrices, np.full(len(self._matrices), atom), target)
        return self._motions(matrices, images)

    def around(self, atom: int) -> SiteSymmetry:
        n = len(self._labels)
        matrices, _, images = self._matches(self._matrices, np.full(len(self._matrices), atom), atom)
        _, copies, shifts = self._matches(np.broadcast_to(np.eye(3), (n, 3, 3)), np.arange(n), atom)
        # The operations must form a group, but the product of two that just meet the tolerance may miss it.
        is_closed = len(np.unique((matrices[:, None] @ matrices).reshape(-1, 9), axis=0)) == len(matrices) > 0
        if not (is_closed and np.isin(np.vstack([images, shifts])[:, copies], copies).all()):
            return lone_site(atom, n)
        return SiteSymmetry(atom, self._motions(matrices, images), copies, shifts)

    def _motions(self, matrices: np.ndarray, images: np.ndarray) -> Motions:
        return Motions(np.linalg.inv(self._cell) @ matrices @ self._cell, images)

    def _matches(self, matrices: np.ndarray, atoms: np.ndarray, target: int) -> tuple[np.ndarray, ...]:
        """Tries each matrix, with the translation that takes its atom to `target`. Returns those that fit all atoms."""
        fractions = self._fractions
        for tried in slice(_FIRST_TRIED), slice(None):
            moved = (fractions[tried] - fractions[atoms, None]) @ matrices + fractions[target]
            images = self._order.take(np.searchsorted(self._bins, _bins(moved)), mode="clip")
            misses = moved - fractions[images]
            fits = (np.abs((misses - misses.round()) @ self._cell) <= _TOLERANCE).all((1, 2))
            fits &= (self._labels[images] == self._labels[tried]).all((1, 2))
            matrices, atoms, images = matrices[fits], atoms[fits], images[fits]
        return matrices, atoms, images


def _lattice_group(cell: np.ndarray) -> np.ndarray:
    """The rotations and reflections of the lattice, as integer matrices that act on fractional coordinates."""
    import spglib

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about how spglib reports errors
        found = spglib.get_symmetry((cell.tolist(), [[0, 0, 0]], [0]))
    matrices = found["rotations"].swapaxes(1, 2) if found else np.eye(3, dtype=int)[None]
    rotations = np.linalg.inv(cell) @ matrices @ cell
    strains = np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).max((1, 2))  # spglib's tolerance is looser
    return matrices[strains * abs(np.linalg.det(cell)) ** (1 / 3) <= _TOLERANCE]


def _bins(fractions: np.ndarray) -> np.ndarray:
    """The bin of each position. The edges lie at irrational fractions, where crystals have no atoms."""
    return np.floor(fractions * _BINS + 0.5**0.5).astype(np.int64) % _BINS @ _BINS ** np.arange(3)
