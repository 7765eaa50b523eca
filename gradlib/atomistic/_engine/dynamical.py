"""The force constants of an infinite crystal, and their Fourier transform, which is the dynamical matrix.

The centres of one cell give all of them, if each periodic image of a neighbour is moved by itself.
"""

import functools
from typing import NamedTuple

import numpy as np

from gradlib._core.memory import require_room
from gradlib.atomistic._engine import site_terms
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Progress, Runner, require_finite
from gradlib.atomistic._neighbors.structure import Structure

_SITES_TOGETHER = 64
_MOST_PHASES = 2**20  # computed at a time


class LatticeConstants(NamedTuple):
    """The force constants between each atom of a cell and the images of all atoms, sorted by the pair of atoms."""

    pairs: np.ndarray
    """[count]: `n * first + second`."""
    shifts: np.ndarray
    """[count, 3]: the cell of the second atom's image, with both atoms wrapped into the cell."""
    blocks: np.ndarray
    """[count, 3, 3]"""
    fractions: np.ndarray
    """[n, 3]: the wrapped positions in cell vectors."""

    def matrices(self, masses: np.ndarray, qpoints: np.ndarray) -> np.ndarray:
        """The dynamical matrices, [len(qpoints), 3n, 3n]."""
        from scipy.sparse import csr_array

        n, (cells, cell_of) = len(masses), _distinct_rows(self.shifts)
        first, second = (3 * atom[:, None, None] for atom in np.divmod(self.pairs, n))
        entries = (3 * n * (first + np.arange(3)[:, None]) + second + np.arange(3)).ravel()
        by_cell = csr_array((self.blocks.ravel(), (entries, cell_of.repeat(9))), shape=(9 * n * n, len(cells)))
        found, step = np.empty((len(qpoints), 3 * n, 3 * n), complex), max(1, _MOST_PHASES // max(by_cell.shape))
        for start in range(0, len(qpoints), step):
            q, some = qpoints[start : start + step], found[start : start + step]
            some[:] = (by_cell @ _phases(cells, q).view(float)).view(complex).T.reshape(some.shape)
            of_atoms = (np.exp(2j * np.pi * q @ self.fractions.T) / np.sqrt(masses)).repeat(3, axis=1)
            some *= of_atoms.conj()[:, :, None]
            some *= of_atoms[:, None]
        return found


def matrices(
    model: LocalModel,
    structure: Structure,
    cell: np.ndarray,
    masses: np.ndarray,
    qpoints: np.ndarray,
    progress: Progress | None,
) -> np.ndarray:
    shape = len(qpoints), 3 * len(masses), 3 * len(masses)
    advice = "ask for fewer qpoints at a time, or use sparse_hessian for a large cell"
    require_room("the dynamical matrices", (*shape, 2), 1 + 1.5 / max(1, len(qpoints)), advice)
    if not all(shape):
        return np.zeros(shape, complex)
    return lattice_constants(model, structure, cell, progress).matrices(masses, qpoints)


def lattice_constants(
    model: LocalModel, structure: Structure, cell: np.ndarray, progress: Progress | None
) -> LatticeConstants:
    """Unlike the structure's own, `cell` has the vectors of open axes too. The reciprocal vectors depend on them."""
    n, run = len(structure.types), Runner(model, 2).for_structure(structure)[0]
    fractions = structure.positions @ np.linalg.pinv(cell)
    atoms, wraps = run.source.site_atoms().astype(np.int64), np.floor(fractions * structure.pbc).astype(np.int64)
    shifts = (run.source.site_shifts() + wraps[atoms] - wraps[:, None]) * (atoms >= 0)[..., None]

    # A pair of images becomes one integer, which is the sum of a part from the first and a part from the second.
    reach = 2 * np.abs(shifts).max((0, 1))
    sizes = n * n, *(2 * reach + 1)
    strides = np.cumprod([1, *sizes[:0:-1]])[::-1]
    as_first, as_second = (
        n * strides[0] * atoms + (reach - shifts) @ strides[1:],
        strides[0] * atoms + shifts @ strides[1:],
    )

    def keys_of(centre: int) -> np.ndarray:
        is_filled = atoms[centre] >= 0
        return as_first[centre, is_filled, None] + as_second[centre, is_filled]

    groups = (range(start, min(n, start + _SITES_TOGETHER)) for start in range(0, n, _SITES_TOGETHER))
    keys = _distinct([_distinct([keys_of(centre).ravel() for centre in group]) for group in groups])
    blocks = np.zeros((len(keys), 3, 3))
    for centre, term in site_terms.by_images(run, np.arange(n), progress):
        site_terms.add_blocks(blocks, np.searchsorted(keys, keys_of(centre)), term.blocks, may_repeat=True)
    require_finite(model, blocks)
    pairs, *cells = np.unravel_index(keys, sizes)
    return LatticeConstants(pairs, np.column_stack(cells) - reach, blocks, fractions - wraps)


def _distinct(arrays: list[np.ndarray]) -> np.ndarray:
    """As `np.unique`, which is many times slower where it hashes."""
    values = np.sort(np.concatenate(arrays))
    return values[np.append(True, values[1:] != values[:-1])]


def _distinct_rows(shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct shifts, and the number of each shift among them."""
    codes = np.ravel_multi_index(tuple((shifts - shifts.min(0)).T), tuple(np.ptp(shifts, axis=0) + 1))
    _, firsts, numbers = np.unique(codes, return_index=True, return_inverse=True)
    return shifts[firsts], numbers


def _phases(cells: np.ndarray, qpoints: np.ndarray) -> np.ndarray:
    """exp(2πi q·cell), [cells, qpoints]. As a product over the axes it takes few exponentials."""
    along = (np.unique(axis, return_inverse=True) for axis in cells.T)
    factors = (np.exp(2j * np.pi * np.outer(steps, q))[which] for (steps, which), q in zip(along, qpoints.T))
    return functools.reduce(np.multiply, factors)
