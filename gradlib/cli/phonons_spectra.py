"""The bands, the density of states and the thermal properties, from exact dynamical matrices.

phonopy reduces the mesh by symmetry, integrates over it, and writes the results in its own formats.
"""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from ase.cell import Cell
from ase.dft.kpoints import parse_path_string
from phonopy.phonon.band_structure import BandStructure
from phonopy.phonon.dos import TotalDos
from phonopy.phonon.grid import length2mesh
from phonopy.phonon.mesh import Mesh
from phonopy.phonon.thermal_properties import ThermalProperties

from gradlib import atomistic
from gradlib.cli import console
from gradlib.cli.phonons_crystal import Crystal

TEMPERATURES = np.arange(0.0, 1001.0, 10.0)  # K
_MESH_LENGTH = 60.0  # Å: along each axis, the mesh is that of a crystal this long
_POINTS_ON_SEGMENT = 51
_MOST_ENTRIES = 2**24  # of the dynamical matrices that are in memory together


class ExactPhonons:
    """The phonons of a crystal's primitive cell. For phonopy's band structure it stands in for a `DynamicalMatrix`."""

    def __init__(self, model: atomistic.Potential, crystal: Crystal) -> None:
        self.model, self.phonon = model, crystal.phonopy([1, 1, 1], with_symmetry=True)
        self.primitive, self.supercell = self.phonon.primitive, self.phonon.supercell
        self._atoms = crystal.part_of(self.phonon, primitive=True)
        self._eigenvalues: dict[bytes, np.ndarray] = {}

    def matrices(self, qpoints: np.ndarray) -> Iterator[np.ndarray]:
        step = max(1, _MOST_ENTRIES // (3 * len(self._atoms)) ** 2)
        for start in range(0, len(qpoints), step):
            yield from self.model.dynamical_matrix(self._atoms, qpoints[start : start + step])

    def frequencies(self, qpoints: np.ndarray, stage: str) -> np.ndarray:
        """In THz, with imaginary ones below zero."""
        with console.progress(stage) as report:
            report(0, len(qpoints))
            for done, (q, matrix) in enumerate(zip(qpoints, self.matrices(qpoints)), 1):
                self._eigenvalues[q.tobytes()] = np.linalg.eigvalsh(matrix)
                report(done, len(qpoints))
        values = np.array([self._eigenvalues[q.tobytes()] for q in qpoints])
        return np.sign(values) * np.sqrt(np.abs(values)) * self.phonon.unit_conversion_factor

    def run(self, q: np.ndarray) -> None:
        """phonopy asks for one matrix at a time. It gets one whose `frequencies` are known, in its eigenbasis."""
        self.dynamical_matrix = np.diag(self._eigenvalues[q.tobytes()])


class _ExactMesh(Mesh):
    @functools.cached_property
    def frequencies(self) -> np.ndarray:
        exact: Any = self.dynamical_matrix
        return exact.frequencies(self.qpoints, "density of states")


class Spectra(NamedTuple):
    bands: BandStructure
    states: TotalDos
    thermal: ThermalProperties
    qpoints: np.ndarray
    """Those of the bands, and then those of the mesh."""
    frequencies: np.ndarray


def spectra(exact: ExactPhonons, is_periodic: np.ndarray, mesh_numbers: list[int] | None) -> Spectra:
    bands, mesh = _bands(exact, is_periodic), _mesh(exact, is_periodic, mesh_numbers)
    states = TotalDos(mesh, use_tetrahedron_method=True)
    with warnings.catch_warnings():  # phonopy's tetrahedra call numpy.dot in a way that NumPy 2.6 deprecates
        warnings.filterwarnings("ignore", "numpy.dot received arrays")
        states.run()
    thermal = ThermalProperties(mesh, exclude_gamma_acoustic=True)  # their rounding would decide if they count
    thermal.temperatures = TEMPERATURES
    thermal.run()
    qpoints, frequencies = np.vstack([*bands.qpoints, mesh.qpoints]), np.vstack([*bands.frequencies, mesh.frequencies])
    return Spectra(bands, states, thermal, qpoints, frequencies)


def _bands(exact: Any, is_periodic: np.ndarray) -> BandStructure:
    path = Cell(exact.primitive.cell).bandpath(npoints=0, pbc=is_periodic.tolist())
    stretches = parse_path_string(path.path)
    ends = [pair for names in stretches for pair in itertools.pairwise(names)]
    joined = [i < len(names) - 2 for names in stretches for i in range(len(names) - 1)]
    points = [np.linspace(path.special_points[a], path.special_points[b], _POINTS_ON_SEGMENT) for a, b in ends]
    labels = [name.replace("G", "Γ") for names in stretches for name in names]
    exact.frequencies(np.vstack(points), "bands")
    return BandStructure(points, exact, path_connections=joined, labels=labels)


def _mesh(exact: Any, is_periodic: np.ndarray, numbers: Any) -> Mesh:
    symmetry = exact.phonon.primitive_symmetry
    if numbers is None:
        numbers = length2mesh(_MESH_LENGTH, exact.primitive.cell, symmetry.pointgroup_operations)
    symmetry = symmetry if exact.model.core.is_isotropic else None
    return _ExactMesh(
        exact, np.where(is_periodic, numbers, 1), is_gamma_center=True, primitive_symmetry=symmetry, lang="Rust"
    )
