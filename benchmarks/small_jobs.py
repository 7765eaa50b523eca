"""Molecules, loops over many structures, and parts of a Hessian: `python -m benchmarks.small_jobs`.

Each is timed beside the way that a user would otherwise take.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import ase
import ase.build
import jax
import numpy as np

from benchmarks import systems
from benchmarks.evaluate import forces
from benchmarks.harness import Timing, call, peak_bytes, print_table, race, require_agreement, summary
from benchmarks.large_systems import AGREEMENT
from gradlib import atomistic
from gradlib.atomistic import Potential

Row = list[object]

ONE_MOLECULE = """
import sys, timeit
import ase.build, jax
jax.config.update("jax_enable_x64", True)
from gradlib import atomistic
model, molecule = atomistic.load(sys.argv[1]).tabulated(), ase.build.molecule("H2O")
model.evaluate(molecule)
print(*(seconds / 40 for seconds in timeit.repeat(lambda: model.evaluate(molecule), number=40, repeat=7)))
"""


def row(name: str, ours: Timing, other: str, theirs: Timing) -> Row:
    return [name, ours, other, theirs, f"{ours.seconds / theirs.seconds:.2f}"]


def lists_in_lanes(model: Potential) -> Row:
    molecules = [ase.build.molecule("H2O") for _ in range(64)]
    for seed, molecule in enumerate(molecules):
        molecule.rattle(0.02, seed=seed)
    positions = jax.device_put(np.array([molecule.positions for molecule in molecules]))
    own, shared = model.neighbors(molecules), model.neighbors(molecules[0], skin=0.5)
    each, one = (jax.jit(jax.vmap(forces, (None, 0, None, axis))) for axis in (0, None))
    runs = {"own": lambda: each(model, positions, None, own), "shared": lambda: one(model, positions, None, shared)}
    require_agreement("a list for each lane", runs["own"](), runs["shared"](), AGREEMENT[model.dtype.name])
    ours, theirs = race(runs).values()
    return row("vmap over 64 molecules, each with its list", ours, "one shared list", theirs)


def one_atom(model: Potential) -> Row:
    positions, types, cell = systems.water_box()
    steps = 1e-3 * np.eye(positions.size)[:3].reshape(3, -1, 3)

    def differences() -> np.ndarray:
        found = np.array(
            [[model.evaluate(positions + sign * step, types, cell).forces for sign in (-1, 1)] for step in steps]
        )
        return (found[:, 0] - found[:, 1]).swapaxes(0, 1) / 2e-3

    runs = {"exact": lambda: model.force_constants(positions, types, cell, atoms=[0]), "differences": differences}
    require_agreement("one atom's rows", runs["exact"](), differences(), 2e-3)
    ours, theirs = race(runs).values()
    return row("force_constants(atoms=[0]) of 192 atoms", ours, "central differences", theirs)


def jax_hessian(model: Potential) -> Row:
    positions, types, cell = systems.water_box()
    vectors = ase.Atoms(positions=positions, cell=cell, pbc=True).get_distances(0, range(192), mic=True, vector=True)
    nearest = np.argsort((vectors**2).sum(1))[:63]
    cluster = vectors[nearest], types[nearest]
    arguments = model, jax.device_put(cluster[0]), None, model.neighbors(*cluster)
    hessian = jax.jit(jax.hessian(Potential.energy, 1))
    runs = {"jax": lambda: hessian(*arguments), "host": lambda: model.hessian(*cluster)}
    require_agreement("jax.hessian", runs["jax"](), runs["host"](), AGREEMENT[model.dtype.name])
    ours, theirs = race(runs, repeats=3).values()
    name = f"jax.hessian(energy) of 63 atoms, in {peak_bytes(hessian, *arguments) / 2**20:.0f} MiB"
    return row(name, ours, "model.hessian", theirs)


def one_molecule(model: Potential, before: Path) -> Row:
    """In new processes, by turns."""
    checkouts, times = (Path(__file__).resolve().parents[1], before.resolve()), ([], [])
    with tempfile.TemporaryDirectory() as folder:
        model.dense().save(path := Path(folder) / "water.dp")
        for checkout, found in zip(checkouts * 2, times * 2):
            variables = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
            found += map(float, call([sys.executable, "-c", ONE_MOLECULE, str(path)], Path(folder), variables).split())
    return row("evaluate on one molecule", summary(times[0]), "the earlier checkout", summary(times[1]))


def many_sizes(dtype: str) -> None:
    """50 cells and slabs of molybdenum, with 2 to 128 atoms and at many densities. It needs ../shared."""
    if not (path := systems.MODELS / "trained_mo.dp").exists():
        return
    model, rng, cells, events = atomistic.load(path, dtype).tabulated(), np.random.default_rng(0), [], []
    for number in range(50):
        cells.append(ase.build.bulk("Mo", a=3.16 * rng.uniform(0.95, 1.15), cubic=True).repeat(rng.integers(1, 5, 3)))
        cells[-1].rattle(0.05, seed=number)
        if number % 5 == 0:
            cells[-1].center(vacuum=6, axis=2)
    model.prepared()
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    rows = []
    for loop in "first", "second":
        events.clear()
        began = time.perf_counter()
        for cell in cells:
            model.evaluate(cell)
        rows.append([loop, sum("backend_compile" in event for event in events), f"{time.perf_counter() - began:.2f} s"])
    print_table(f"A loop of evaluate over 50 structures of many sizes, {dtype}", ["loop", "compilations", "time"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=AGREEMENT, default="float64")
    parser.add_argument("--before", type=Path, help="an earlier checkout, to time one molecule beside it")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    model = systems.water_model(options.dtype).tabulated()
    rows = [lists_in_lanes(model), one_atom(model), jax_hessian(model)]
    rows += [one_molecule(model, options.before)] if options.before else []
    print_table(f"Small jobs on tabulated water, {options.dtype}", ["job", "time", "beside", "time", "ratio"], rows)
    many_sizes(options.dtype)


if __name__ == "__main__":
    main()
