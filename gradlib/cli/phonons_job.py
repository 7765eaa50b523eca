"""The work of `gradlib phonons`: the constants of phonopy's own supercell, and its bands and density of states."""

import argparse
import itertools
import math
import warnings
from pathlib import Path

import ase
import numpy as np
from ase import units
from ase.cell import Cell
from ase.dft.kpoints import parse_path_string
from phonopy import Phonopy
from phonopy.phonon.mesh import Mesh
from phonopy.structure.atoms import PhonopyAtoms
from phonopy.structure.cells import guess_primitive_matrix

from gradlib import atomistic
from gradlib._core.memory import require_room
from gradlib.atomistic.formats.datasets import ase_data
from gradlib.atomistic.formats.structures import type_names
from gradlib.cli import console, phonons_files
from gradlib.cli.evaluating.frames import checked_frames, with_parameters
from gradlib.cli.models import load_model

_MOST_FORCE = 0.01  # eV/Å
_MOST_STRESS = 0.5  # GPa
_LEAST_IMAGINARY = 0.05  # THz: rounding leaves less than this of the three zeros
_MESH_LENGTH = 60.0  # Å: along each axis, the mesh is that of a crystal this long
_POINTS_ON_SEGMENT = 51


def run(args: argparse.Namespace, paths: dict[str, Path]) -> None:
    model = load_model(args.model, args)
    chosen = {"structures": [args.structure], "frames": slice(args.frame, args.frame + 1 or None)}
    with checked_frames([model], argparse.Namespace(**vars(args), **chosen)) as (_, frames):
        frame = next(frames)
    with console.working_on(frame.place):
        if not frame.atoms.pbc.all() or not len(frame.atoms):
            raise ValueError("it must be a crystal: atoms in a cell that is periodic along all three axes")
        if not frame.atoms.numbers.all():
            raise ValueError("its atoms must be elements, for their masses; give a file that names them, and --types")
        atoms = _with_aparam_column(model, frame.structure)
        aparam = atoms.arrays["aparam"] if model.numb_aparam else None
        if args.order == 3:  # now, since phonopy takes long over a large supercell
            p, n = len(_phonopy(atoms, aparam, [1, 1, 1]).primitive), len(atoms) * math.prod(args.supercell)
            require_room("the third-order force constants", (p, n, n, 3, 3, 3), 1.25, "take a smaller --supercell")
        force, stress = _unrest(model, atoms)
        phonon = _phonopy(atoms, aparam, args.supercell)
        constants = {order: _constants(model, phonon, atoms, order) for order in range(2, args.order + 1)}
        phonon.force_constants = constants[2]
        lowest, highest = _run_spectra(phonon, args.mesh)

    Path(args.output).mkdir(exist_ok=True)
    phonons_files.write(paths, phonon, constants)
    group = phonon.symmetry.get_international_table()
    print(f"{args.model}: {console.describe(model)}")
    print(f"{frame.place}: {frame.atoms.get_chemical_formula()}" + (f", {group}" if group else ""))
    print(f"\nAtoms: {len(phonon.primitive)} in the primitive cell, {len(phonon.supercell)} in the supercell")
    print(f"Largest force: {force:.2g} eV/Å. Largest stress: {stress:.2g} GPa")
    print(f"Frequencies: {_frequency(lowest)} to {_frequency(highest)} THz")
    print(f"\nWrote {', '.join(paths)} in {args.output}")


def _with_aparam_column(model: atomistic.Potential, atoms: ase.Atoms) -> ase.Atoms:
    """The atoms with their `aparam` as a column, so that it is copied with them into the supercell."""
    if not model.numb_aparam:
        return atoms
    rows = np.asarray(ase_data.label(atoms, "aparam"), float).reshape(-1, model.numb_aparam)
    return with_parameters(atoms, {"aparam": rows})


def _unrest(model: atomistic.Potential, atoms: ase.Atoms) -> tuple[float, float]:
    """The largest force and stress, with a warning for either if it is far from zero."""
    found = model.evaluate(atoms)
    force, stress = np.linalg.norm(found.forces, axis=1).max(), abs(found.virial).max() / atoms.cell.volume / units.GPa
    if force > _MOST_FORCE:
        _warn(f"the structure is not relaxed: a force is {force:.3g} eV/Å; relax it with this model first")
    if stress > _MOST_STRESS:
        _warn(f"the cell is not relaxed: these are the phonons under a stress of up to {stress:.3g} GPa")
    return force, stress


def _phonopy(atoms: ase.Atoms, aparam: np.ndarray | None, supercell: list[int]) -> Phonopy:
    masses = atoms.arrays.get("masses")
    unit = PhonopyAtoms(symbols=list(atoms.symbols), cell=atoms.cell.array, positions=atoms.positions, masses=masses)
    # phonopy takes atoms of one element to be alike, so isotopes, types and atom parameters rule out its symmetry.
    types = np.unique(type_names.names_of(atoms), return_inverse=True)[1]
    kinds = np.column_stack([atoms.numbers, types, *(column for column in (masses, aparam) if column is not None)])
    is_plain = len(np.unique(kinds, axis=0)) == len(np.unique(atoms.numbers))
    primitive = guess_primitive_matrix(unit) if is_plain else np.eye(3)
    return Phonopy(unit, supercell, primitive_matrix=primitive, is_symmetry=is_plain)


def _constants(model: atomistic.Potential, phonon: Phonopy, unit: ase.Atoms, order: int) -> np.ndarray:
    supercell = phonon.supercell
    originals = [supercell.u2u_map[atom] for atom in supercell.s2u_map]
    atoms = ase.Atoms(cell=supercell.cell, pbc=True, info=unit.info)
    atoms.arrays = {name: column[originals] for name, column in unit.arrays.items()} | {
        "positions": supercell.positions
    }
    with console.progress(f"force constants of order {order}") as report:
        rows = phonon.primitive.p2s_map
        return model.force_constants(atoms, atoms=rows, order=order, progress=report)


def _run_spectra(phonon: Phonopy, mesh: list[int] | None) -> tuple[float, float]:
    """Leaves the bands and the density of states in `phonon`, and gives the lowest and the highest frequency."""
    path = Cell(phonon.primitive.cell).bandpath(npoints=0)
    stretches = parse_path_string(path.path)
    ends = [pair for names in stretches for pair in itertools.pairwise(names)]
    joined = [i < len(names) - 2 for names in stretches for i in range(len(names) - 1)]
    points = [np.linspace(path.special_points[a], path.special_points[b], _POINTS_ON_SEGMENT) for a, b in ends]
    labels = [name.replace("G", "Γ") for names in stretches for name in names]
    with console.progress("bands and density of states") as report:
        report(0, 3)
        phonon.run_band_structure(points, path_connections=joined, labels=labels)
        report(1, 3)
        phonon.run_mesh(mesh or _MESH_LENGTH, is_gamma_center=True)
        report(2, 3)
        phonon.run_total_dos()
    bands, on_mesh = phonon.band_structure, phonon.mesh
    assert bands is not None and isinstance(on_mesh, Mesh)
    frequencies = np.concatenate([*bands.frequencies, on_mesh.frequencies])
    if (lowest := frequencies.min()) < -_LEAST_IMAGINARY:
        where = np.concatenate([*bands.qpoints, on_mesh.qpoints])[frequencies.min(1).argmin()]
        _warn(
            f"there are imaginary modes, down to {_frequency(lowest)} THz at q = {(where.round(3) + 0.0).tolist()}: "
            "the crystal is unstable, or the supercell is too small"
        )
    return lowest, frequencies.max()


def _frequency(signed: float) -> str:
    return f"{-signed:.2f}i" if signed < -_LEAST_IMAGINARY else f"{max(signed, 0.0):.2f}"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
