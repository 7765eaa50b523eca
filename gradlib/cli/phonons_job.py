"""The work of `gradlib phonons`: exact spectra, and the force constants of a supercell for phonopy and phono3py."""

import argparse
import warnings
from pathlib import Path

import ase
import numpy as np
from ase import units

from gradlib import atomistic
from gradlib.atomistic.formats.datasets import ase_data
from gradlib.cli import console, phonons_crystal, phonons_files, phonons_spectra, phonons_supercell
from gradlib.cli.evaluating.frames import checked_frames, with_parameters
from gradlib.cli.models import load_potential
from gradlib.cli.phonons_spectra import TEMPERATURES, ExactPhonons, Spectra
from gradlib.cli.phonons_supercell import MOST_ERROR

_MOST_FORCE = 0.01  # eV/Å
_MOST_STRESS = 0.5  # GPa
_LEAST_IMAGINARY = 0.05  # THz: rounding leaves less than this of the three zeros
_LEAST_MOVE = 1e-8  # Å: a smaller one is rounding
_ROOM_TEMPERATURE = 300.0  # K


def run(args: argparse.Namespace, paths: dict[str, Path]) -> None:
    model = load_potential(args.model, args)
    chosen = {"structures": [args.structure], "frames": slice(args.frame, args.frame + 1 or None)}
    with checked_frames([model], argparse.Namespace(**vars(args), **chosen)) as (_, frames):
        frame = next(frames)
    with console.working_on(frame.place):
        atoms = _with_aparam_column(model, frame.structure)
        aparam = atoms.arrays["aparam"] if model.numb_aparam else None
        crystal = phonons_crystal.prepared(atoms, aparam, model.rcut, args.symprec)
        exact = ExactPhonons(model, crystal)
        phonons_supercell.require_manageable(exact, args.supercell or [1, 1, 1], args.order)
        force, stress = _unrest(model, crystal.atoms)
        found = phonons_spectra.spectra(exact, crystal.is_periodic, args.mesh)
        _warn_if_unstable(found)
        copies, phonon, in_supercell, error = phonons_supercell.chosen(exact, crystal, found, args.supercell)
        if error > MOST_ERROR:
            advice = (
                "leave out --supercell, or take a larger one"
                if args.supercell
                else "a larger one is too slow for phonopy"
            )
            _warn(
                f"the supercell is too small: phonopy's frequencies from it will be up to {error:.2g} THz off; {advice}"
            )
        third = None
        if args.order == 3:
            phonons_supercell.require_manageable(exact, copies, 3)
            with console.progress("force constants of order 3") as report:
                supercell = crystal.part_of(phonon, primitive=False)
                third = model.force_constants(supercell, atoms=phonon.primitive.p2s_map, order=3, progress=report)

    Path(args.output).mkdir(exist_ok=True)
    phonons_files.write(paths, found, phonon, third)
    shape = {1: ", a wire", 2: ", a slab", 3: ""}[crystal.is_periodic.sum()]
    print(f"{args.model}: {console.describe(model)}")
    print(f"{frame.place}: {frame.atoms.get_chemical_formula()}, {crystal.space_group}{shape}")
    if crystal.moved > _LEAST_MOVE:
        print(f"To make that symmetry exact, atoms and cell vectors were moved by up to {crystal.moved:.1g} Å")
    print(f"\nAtoms: {len(phonon.primitive)} in the primitive cell, {len(phonon.supercell)} in the supercell")
    print(f"Largest force: {force:.2g} eV/Å. Largest stress: {stress:.2g} GPa")
    print(f"Frequencies: {_range(found.frequencies)}")
    print(_thermal_summary(found))
    size = " ".join(map(str, copies))
    print(f"Supercell: {size}, which gives {_range(in_supercell)}, with errors up to {error:.2g} THz")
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


def _warn_if_unstable(found: Spectra) -> None:
    if (lowest := found.frequencies.min()) < -_LEAST_IMAGINARY:
        where = found.qpoints[found.frequencies.min(1).argmin()]
        _warn(
            f"there are imaginary modes, down to {_frequency(lowest)} THz at q = {(where.round(3) + 0.0).tolist()}: "
            "the crystal is unstable, and the thermal properties leave these modes out"
        )


def _thermal_summary(found: Spectra) -> str:
    assert found.thermal.thermal_properties is not None
    row = np.searchsorted(TEMPERATURES, _ROOM_TEMPERATURE)
    kelvins, free_energy, entropy, capacity = (column[row] for column in found.thermal.thermal_properties)
    return (
        f"At {kelvins:g} K, for a mole of primitive cells: free energy {free_energy:.3f} kJ, "
        f"entropy {entropy:.2f} J/K, heat capacity {capacity:.2f} J/K"
    )


def _range(frequencies: np.ndarray) -> str:
    return f"{_frequency(frequencies.min())} to {_frequency(frequencies.max())} THz"


def _frequency(signed: float) -> str:
    return f"{-signed:.2f}i" if signed < -_LEAST_IMAGINARY else f"{max(signed, 0.0):.2f}"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
