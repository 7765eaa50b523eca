"""A step of dynamics through ASE's calculator, beside DeePMD-kit's fastest route on a CPU: its model in LAMMPS."""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import ase
import jax
import numpy as np
from ase import units
from ase.md.verlet import VelocityVerlet

from benchmarks import systems
from benchmarks.harness import print_table, relative_error, require_agreement, summary
from benchmarks.peer_lammps import Lammps
from gradlib import atomistic

SKIN, KELVIN = 1.0, 330
# The structure, the time step in fs, and the shortest distance that DeePMD-kit is told to expect.
CASES = {
    "water": (lambda: systems.water_box(2), 0.5, 0.89),
    "mo": (lambda: systems.bcc_crystal(3.163, 8), 2.0, 1.5),
    "w_hybrid": (lambda: systems.bcc_crystal(3.172, 8), 2.0, 1.5),
}


def seconds_per_step(start: ase.Atoms, model: atomistic.Potential, femtoseconds: float, steps: int) -> float:
    """Of the same stretch of the same trajectory that LAMMPS times, with any searches for neighbours."""
    atoms = start.copy()
    atoms.calc = atomistic.Calculator(model, skin=SKIN)
    dynamics = VelocityVerlet(atoms, femtoseconds * units.fs)
    dynamics.run(2)
    began = time.perf_counter()
    dynamics.run(steps)
    return (time.perf_counter() - began) / steps


def row(name: str, options: argparse.Namespace, folder: Path) -> list[object]:
    structure, femtoseconds, min_distance = CASES[name]
    path = systems.MODELS / f"trained_{name}.dp"
    dense = systems.water_model(options.dtype) if name == "water" else atomistic.load(path, options.dtype)
    positions, types, cell = structure()
    atoms = ase.Atoms(np.take(dense.type_map, types), positions, cell=cell, pbc=True)
    thermal = np.sqrt(units.kB * KELVIN * atoms.get_masses())[:, None]
    atoms.set_momenta(thermal * np.random.default_rng(0).normal(size=positions.shape))

    fast, exact = dense.tabulated(), dense.evaluate(atoms).forces
    forces = atomistic.Calculator(fast, skin=SKIN).get_forces(atoms)
    require_agreement(f"{name}, tables", forces, exact, 1e-5 if options.dtype == "float64" else 2e-3)
    peer = options.peer and Lammps(options.peer, dense, min_distance, folder / f"{name}_{options.dtype}")
    seconds_per_step(atoms, fast, femtoseconds, options.steps)  # compiles
    ours, theirs = [], []
    for _ in range(options.repeats):
        ours.append(seconds_per_step(atoms, fast, femtoseconds, options.steps))
        if peer:
            their_forces, seconds = peer.run(atoms, SKIN, femtoseconds, options.steps)
            require_agreement(f"{name}, LAMMPS", their_forces, exact, 1e-2)  # its even knots cost some models digits
            theirs.append(seconds)
    cells = [name, len(atoms), summary(ours).per(len(atoms)), f"{relative_error(forces, exact):.0e}"]
    if not peer:
        return [*cells, *"---"]
    ratio = summary(theirs).seconds / summary(ours).seconds
    return [*cells, summary(theirs).per(len(atoms)), f"{relative_error(their_forces, exact):.0e}", f"{ratio:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(CASES)}; by default all that are at hand")
    parser.add_argument("--peer", type=Path, help="an environment that has benchmarks/lammps-requirements.txt")
    parser.add_argument("--keep", type=Path, help="a folder that keeps DeePMD-kit's compressed models between runs")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", "a TensorFlow graph")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        rows = [
            row(name, options, folder) for name in options.models or (CASES if systems.MODELS.is_dir() else ["water"])
        ]
    header = ["model", "atoms", "gradlib in ASE", "force error", "DeePMD-kit in LAMMPS", "force error", "speed-up"]
    print_table(f"A step of dynamics, per atom, with a skin of {SKIN:g} Å, {options.dtype}", header, rows)


if __name__ == "__main__":
    main()
