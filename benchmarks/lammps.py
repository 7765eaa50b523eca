"""A step of dynamics in ASE and in LAMMPS, beside DeePMD-kit's fastest route on a CPU: its model in LAMMPS."""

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
from benchmarks.descriptors import ATTENTION, DPA1, created
from benchmarks.harness import Timing, print_table, relative_error, require_agreement, summary
from benchmarks.lammps_runs import Lammps, WithGradlib
from benchmarks.peer_lammps import WithDeepmd, untrained_graph
from gradlib import atomistic

SKIN, KELVIN = 1.0, 330
IN_ASE, OURS, THEIRS = "gradlib in ASE", "gradlib in LAMMPS", "DeePMD-kit in LAMMPS"
# The structure, the time step in fs, and the shortest distance that DeePMD-kit is told to expect.
CASES = {
    "water": (lambda: systems.water_box(2), 0.5, 0.89),
    "mo": (lambda: systems.bcc_crystal(3.163, 8), 2.0, 1.5),
    "w_hybrid": (lambda: systems.bcc_crystal(3.172, 8), 2.0, 1.5),
    "se_atten_v2": (lambda: systems.water_box(2), 0.1, 0.89),  # untrained, so longer steps make atoms collide
}


def model_of(name: str, options: argparse.Namespace, stem: Path) -> atomistic.Potential:
    """The weights of se_atten_v2 are random. With a peer they are its own, as it opens no other graph of that kind."""
    if name == "water":
        return systems.water_model(options.dtype)
    if name != "se_atten_v2":
        return atomistic.load(systems.MODELS / f"trained_{name}.dp", options.dtype)
    shared = {"precision": options.dtype, "seed": 1}
    config = DPA1 | {"descriptor": ATTENTION | {"attn_layer": 0} | shared, "fitting_net": DPA1["fitting_net"] | shared}
    if not options.peer:
        return created(config, options.dtype)
    positions, types, cell = systems.water_box()
    atoms = ase.Atoms(np.take(config["type_map"], types), positions, cell=cell, pbc=True)
    return atomistic.load(untrained_graph(options.peer, config, atoms, stem), options.dtype)


def seconds_per_step(start: ase.Atoms, model: atomistic.Potential, femtoseconds: float, steps: int) -> float:
    """Of the same stretch of the same trajectory that LAMMPS times, with any searches for neighbours."""
    atoms = start.copy()
    atoms.calc = atomistic.Calculator(model, skin=SKIN)
    dynamics = VelocityVerlet(atoms, femtoseconds * units.fs)
    dynamics.run(2)
    began = time.perf_counter()
    dynamics.run(steps)
    return (time.perf_counter() - began) / steps


def rows_of(name: str, options: argparse.Namespace, folder: Path) -> list[list[object]]:
    structure, femtoseconds, min_distance = CASES[name]
    dense = model_of(name, options, stem := folder / f"{name}_{options.dtype}")
    positions, types, cell = structure()
    atoms = ase.Atoms(np.take(dense.type_map, types), positions, cell=cell, pbc=True)
    thermal = np.sqrt(units.kB * KELVIN * atoms.get_masses())[:, None]
    atoms.set_momenta(thermal * np.random.default_rng(0).normal(size=positions.shape))

    fast, exact = dense.tabulated(), dense.evaluate(atoms).forces
    forces = atomistic.Calculator(fast, skin=SKIN).get_forces(atoms)
    tolerance = 1e-5 if options.dtype == "float64" else 2e-3
    require_agreement(f"{name}, tables", forces, exact, tolerance)
    engines = dict[str, Lammps]()
    if options.engine:
        engines[OURS] = WithGradlib(options.engine, fast, stem)
    if options.peer:
        engines[THEIRS] = WithDeepmd(options.peer, dense, min_distance, stem)
    seconds_per_step(atoms, fast, femtoseconds, options.steps)  # compiles
    times: dict[str, list[float]] = {route: [] for route in (IN_ASE, *engines)}
    found = {IN_ASE: forces}
    for _ in range(options.repeats):
        times[IN_ASE].append(seconds_per_step(atoms, fast, femtoseconds, options.steps))
        for route, engine in engines.items():
            found[route], seconds = engine.run(atoms, SKIN, femtoseconds, options.steps)
            # DeePMD-kit's even knots cost some models digits.
            require_agreement(f"{name}, {route}", found[route], exact, 1e-2 if route == THEIRS else tolerance)
            times[route].append(seconds)
    timings = {route: summary(seconds) for route, seconds in times.items()}

    def speed_up(timing: Timing) -> str:
        return f"{timings[THEIRS].seconds / timing.seconds:.2f}" if options.peer else "-"

    return [
        [
            name,
            len(atoms),
            route,
            timing.per(len(atoms)),
            f"{relative_error(found[route], exact):.0e}",
            speed_up(timing),
        ]
        for route, timing in timings.items()
    ]


def print_memory(options: argparse.Namespace, folder: Path) -> None:
    """The same rank's atoms should cost the same, however many the others have."""
    engine, rows = WithGradlib(options.engine, systems.water_model(options.dtype).tabulated(), folder / "memory"), []
    for length, cuts in (1, []), (3, []), (2, [0.5]), (6, [0.5]), (4, [0.25]):
        positions, types, cell = systems.water_box((length * options.copies, options.copies, options.copies))
        atoms = ase.Atoms(np.take(["O", "H"], types), positions, cell=cell, pbc=True)
        ranks = engine.memory(atoms, SKIN, cuts)
        rows += [
            [len(atoms), f"{i} of {len(ranks)}", n, f"{peak / 1e6:.0f} MB"] for i, (n, peak) in enumerate(ranks, 1)
        ]
    print_table("Memory in LAMMPS, for water", ["atoms in all", "rank", "its atoms", "its peak memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(CASES)}; by default all that are at hand")
    parser.add_argument("--peer", type=Path, help="an environment that has benchmarks/lammps-requirements.txt")
    parser.add_argument("--engine", type=Path, help="an environment with LAMMPS and gradlib, as in docs/lammps.md")
    parser.add_argument("--memory", action="store_true", help="measure the memory of each rank in that LAMMPS instead")
    parser.add_argument("--copies", type=int, default=2, help="of the water box along each axis, for --memory")
    parser.add_argument("--keep", type=Path, help="a folder that keeps DeePMD-kit's compressed models between runs")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.memory and not options.engine:
        parser.error("--memory needs --engine")
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", "a TensorFlow graph")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        if options.memory:
            return print_memory(options, folder)
        names = options.models or (CASES if systems.MODELS.is_dir() else ["water", "se_atten_v2"])
        rows = [row for name in names for row in rows_of(name, options, folder)]
    header = ["model", "atoms", "route", "time", "force error", "speed-up"]
    print_table(f"A step of dynamics, per atom, with a skin of {SKIN:g} Å, {options.dtype}", header, rows)


if __name__ == "__main__":
    main()
