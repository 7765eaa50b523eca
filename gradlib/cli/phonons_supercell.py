"""The supercell in the files for phonopy and phono3py: its size, its force constants, and the error that it causes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from phonopy import Phonopy
from phonopy.harmonic.dynmat_to_fc import DynmatToForceConstants

from gradlib._core.memory import require_room
from gradlib.cli import console
from gradlib.cli.phonons_crystal import Crystal, heights
from gradlib.cli.phonons_spectra import ExactPhonons, Spectra

MOST_ERROR = 0.01  # THz
# phonopy maps each atom under each symmetry of the supercell. This many mappings take it minutes and several GB.
_MOST_MAPPINGS = 3e8
_MOST_ATOMS = 20_000
_MOST_COMPARED = 1000  # wave vectors of the mesh, beside those of the bands


class Supercell(NamedTuple):
    copies: Sequence[int]
    phonon: Phonopy
    """With its force constants."""
    frequencies: np.ndarray
    error: float
    """The largest difference of its frequencies from the exact ones, in THz."""


def require_manageable(exact: ExactPhonons, copies: Sequence[int], order: int) -> None:
    """Refuses a supercell before any work is done on it."""
    n = len(exact.phonon.unitcell) * math.prod(copies)
    if order == 3:
        shape = len(exact.primitive), n, n, 3, 3, 3
        require_room("the third-order force constants", shape, 1.25, "take a smaller --supercell")
    if n > (most := _most_atoms(exact)):
        raise ValueError(
            f"the supercell has {n:,} atoms, but phonopy can find the symmetry of this crystal within minutes only for "
            f"up to {most:,}; take a smaller --supercell, or leave it out. The bands do not depend on it"
        )


def chosen(exact: ExactPhonons, crystal: Crystal, found: Spectra, copies: Sequence[int] | None) -> Supercell:
    """The supercell of `copies`. By default it is the smallest that is accurate, or else the largest possible."""
    on_path = sum(map(len, found.bands.qpoints))
    mesh_step = math.ceil((len(found.qpoints) - on_path) / _MOST_COMPARED)
    compared = np.r_[:on_path, on_path : len(found.qpoints) : mesh_step]

    def error(phonon: Phonopy, points: np.ndarray) -> float:
        phonon.run_qpoints(found.qpoints[points])
        assert phonon.qpoints is not None
        return np.abs(phonon.qpoints.frequencies - found.frequencies[points]).max()

    candidates = [copies] if copies else list(_growing(exact, crystal))
    with console.progress("supercell") as report:
        for number, each in enumerate(candidates):
            report(number, len(candidates))
            phonon = _with_constants(exact, crystal, each)
            if (
                number + 1 < len(candidates) and error(phonon, compared[::10]) > MOST_ERROR
            ):  # a few points rule most out
                continue
            if (worst := error(phonon, compared)) <= MOST_ERROR:
                break
    assert phonon.qpoints is not None
    return Supercell(each, phonon, phonon.qpoints.frequencies, worst)


def _most_atoms(exact: ExactPhonons) -> int:
    rotations = len(exact.phonon.primitive_symmetry.pointgroup_operations)
    most = min(_MOST_ATOMS, math.isqrt(int(_MOST_MAPPINGS * len(exact.primitive) / rotations)))
    return max(most, len(exact.phonon.unitcell))


def _growing(exact: ExactPhonons, crystal: Crystal) -> Iterator[list[int]]:
    """Supercells of about equal widths along the periodic axes. One that is wider than four cutoffs is exact."""
    own, copies = heights(crystal.atoms.cell.array), np.ones(3, int)
    while copies.prod() * len(crystal.atoms) <= _most_atoms(exact):
        yield copies.tolist()
        widths = np.where(crystal.is_periodic, copies * own, np.inf)
        if widths.min() > 4 * exact.model.rcut:
            return
        copies = copies + np.isclose(widths, widths.min())


def _with_constants(exact: ExactPhonons, crystal: Crystal, copies: Sequence[int]) -> Phonopy:
    """A supercell's force constants are the Fourier transform of the dynamical matrices at the points that it holds."""
    phonon = crystal.phonopy(copies)
    transform = DynmatToForceConstants(phonon.primitive, phonon.supercell, is_full_fc=False)
    transform.dynamical_matrices = np.array(list(exact.matrices(transform.commensurate_points)))
    transform.run()
    phonon.force_constants = transform.force_constants
    return phonon
