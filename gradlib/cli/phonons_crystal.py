"""The crystal of `gradlib phonons`, in a form in which phonopy finds its true symmetry with its default settings."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import ase
import numpy as np
import spglib
from ase.geometry import minkowski_reduce
from ase.spacegroup.symmetrize import refine_symmetry
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms
from phonopy.structure.cells import guess_primitive_matrix

from gradlib.atomistic.formats.structures import type_names

_SPARE_VACUUM = 1.0  # Å, beyond the cutoff


class Crystal(NamedTuple):
    """A unit cell that is periodic along all axes. A slab or a wire has vacuum along the others."""

    atoms: ase.Atoms
    is_periodic: np.ndarray
    """[3], false for an axis with vacuum. The primitive cell has its vacuum along the same axes."""
    unit: PhonopyAtoms
    primitive_matrix: np.ndarray
    space_group: str
    moved: float
    """How far an atom or a cell vector was moved to make the symmetry exact, in Å."""

    def phonopy(self, copies: Sequence[int], *, with_symmetry: bool = False) -> Phonopy:
        """The search for symmetry is slow in a supercell, and exact force constants do not need it."""
        return Phonopy(self.unit, np.diag(copies), primitive_matrix=self.primitive_matrix, is_symmetry=with_symmetry)

    def part_of(self, phonon: Phonopy, *, primitive: bool) -> ase.Atoms:
        """phonopy's primitive cell or supercell, with the types and the parameters that the model needs."""
        supercell, cell = phonon.supercell, phonon.primitive if primitive else phonon.supercell
        chosen = supercell.s2u_map[phonon.primitive.p2s_map] if primitive else supercell.s2u_map
        originals = [supercell.u2u_map[atom] for atom in chosen]
        atoms = ase.Atoms(cell=cell.cell, pbc=True, info=self.atoms.info)
        atoms.arrays = {name: column[originals] for name, column in self.atoms.arrays.items()}
        atoms.arrays |= {"positions": cell.positions, "masses": cell.masses}
        return atoms


def prepared(atoms: ase.Atoms, aparam: np.ndarray | None, cutoff: float, tolerance: float) -> Crystal:
    if not atoms.pbc.any() or not len(atoms):
        raise ValueError("it must be a crystal, a slab or a wire: atoms in a cell that is periodic along some axis")
    if not atoms.numbers.all():
        raise ValueError("its atoms must be elements, for their masses; give a file that names them, and --types")
    atoms, masses = atoms.copy(), atoms.arrays.get("masses")
    is_periodic = _add_vacuum(atoms, cutoff)
    if np.linalg.det(atoms.cell) < 0:  # phonopy needs a right-handed cell, and these vectors span the same lattice
        atoms.cell = -atoms.cell.array
    types = np.unique(type_names.names_of(atoms), return_inverse=True)[1]
    columns = np.column_stack([atoms.numbers, types, *(column for column in (masses, aparam) if column is not None)])
    kinds = 1 + np.unique(columns, axis=0, return_inverse=True)[1].ravel()
    space_group, moved = _symmetrize(atoms, kinds, tolerance)

    # Of all that phonopy's files can say about an atom, only its element and its magnetic moment count for symmetry.
    labels = None if kinds.max() == len(np.unique(atoms.numbers)) else kinds.astype(float)
    unit = PhonopyAtoms(
        symbols=list(atoms.symbols),
        cell=atoms.cell.array,
        positions=atoms.positions,
        masses=masses,
        magnetic_moments=labels,
    )
    matrix = guess_primitive_matrix(unit)
    matrix = matrix if is_periodic.all() else _keeping_vacuum_axes(matrix, atoms.cell.array, is_periodic)
    return Crystal(atoms, is_periodic, unit, matrix, space_group, moved)


def heights(cell: np.ndarray) -> np.ndarray:
    """The distances between the opposite faces of a cell."""
    return 1 / np.linalg.norm(np.linalg.inv(cell), axis=0)


def _add_vacuum(atoms: ase.Atoms, cutoff: float) -> np.ndarray:
    """Gives each open axis a vector at right angles to the others, with vacuum. Returns which axes are not open.

    An axis is also open if the file has it periodic with a gap wider than the cutoff, as a slab in a POSCAR does.
    """
    is_periodic, cell = atoms.pbc.copy(), _at_right_angles(atoms.cell.array, atoms.pbc)
    fractions = atoms.positions @ np.linalg.inv(cell)
    ordered = np.sort(fractions % 1, axis=0)
    gaps = np.diff(ordered, axis=0, append=ordered[:1] + 1)
    has_gap = is_periodic & (gaps.max(0) * heights(cell) > cutoff)
    if (is_periodic & ~has_gap).any():
        middles = ordered[gaps.argmax(0), np.arange(3)] + gaps.max(0) / 2
        atoms.positions -= (np.floor(fractions - middles + 1) * has_gap) @ cell  # so that the slab is in one piece
        is_periodic &= ~has_gap
    cell = _at_right_angles(atoms.cell.array, is_periodic)
    for axis in np.flatnonzero(~is_periodic):
        needed = np.ptp(atoms.positions @ cell[axis]) + cutoff + _SPARE_VACUUM
        cell[axis] *= max(needed, abs(atoms.cell[axis] @ cell[axis]))
    atoms.cell, atoms.pbc = cell, True
    return is_periodic


def _at_right_angles(cell: np.ndarray, is_periodic: np.ndarray) -> np.ndarray:
    """`cell`, with unit vectors along its open axes. They are at right angles to each other and to the rest."""
    found, count = cell.copy(), is_periodic.sum()
    basis, triangle = np.linalg.qr(np.vstack([cell[is_periodic], cell[~is_periodic]]).T)
    found[~is_periodic] = (basis * np.where(np.diag(triangle) < 0, -1, 1)).T[count:]
    return found


def _symmetrize(atoms: ase.Atoms, kinds: np.ndarray, tolerance: float) -> tuple[str, float]:
    """Makes exact the symmetry that holds within `tolerance`. Returns the space group and the largest move."""
    ideal = ase.Atoms(positions=atoms.positions, cell=atoms.cell, pbc=True)
    ideal.arrays["numbers"] = kinds
    crystal = ideal.cell.tolist(), ideal.get_scaled_positions().tolist(), kinds.tolist()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # spglib will raise in place of None
        if spglib.get_symmetry_dataset(crystal, tolerance) is None:
            raise ValueError(f"no symmetry can be found within {tolerance:g} Å; give a smaller --symprec")
        found = refine_symmetry(ideal, tolerance)
    shifts = (ideal.get_scaled_positions(wrap=False) - atoms.get_scaled_positions(wrap=False) + 0.5) % 1 - 0.5
    moved = np.linalg.norm([*shifts @ atoms.cell, *ideal.cell.array - atoms.cell.array], axis=1).max()
    atoms.cell, atoms.positions = ideal.cell, ideal.positions
    return f"{found.international} ({found.number})", moved


def _keeping_vacuum_axes(matrix: np.ndarray, cell: np.ndarray, is_periodic: np.ndarray) -> np.ndarray:
    """A primitive matrix that changes only the periodic vectors of `cell`."""
    reduced = minkowski_reduce(matrix.T @ cell)[0] @ np.linalg.inv(cell)
    within = reduced[np.abs(reduced[:, ~is_periodic]).max(1) < 1e-6]
    found = np.eye(3)
    if len(within) == is_periodic.sum() and abs(np.linalg.det(within[:, is_periodic])) < 0.99:
        found[is_periodic] = within * is_periodic
        found[is_periodic.argmax()] *= np.sign(np.linalg.det(found))
    return found.T
