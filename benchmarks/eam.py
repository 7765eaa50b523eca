"""An EAM from `from_function` against those of jax-md, matscipy and LAMMPS, all on one file.

jax-md needs a JAX below 0.12.2, and matscipy's Hessian a NumPy above 2.0.0.
A peer that is not installed is left out, and LAMMPS runs if `--lammps` names it.
"""

import argparse
import functools
import importlib.util
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ase
import jax
import jax.numpy as jnp
import numpy as np
from ase import units
from ase.build import bulk
from ase.calculators.eam import EAM

from benchmarks import harness
from benchmarks.lammps_runs import WithGradlib
from gradlib import atomistic
from gradlib.atomistic import Potential
from tests.atomistic.functions import read_eam, write_eam

SKIN, FEMTOSECONDS, KELVIN, STEPS = 0.5, 2.0, 300, 20


def copper(cells: int | tuple[int, int, int]) -> ase.Atoms:
    atoms = bulk("Cu", a=3.6, cubic=True).repeat(cells)
    atoms.rattle(0.05, seed=0)
    atoms.wrap()
    speed = np.sqrt(units.kB * KELVIN / atoms.get_masses()[0])
    atoms.set_velocities(speed * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    return atoms


class Dynamics:
    """Velocity Verlet under `jit`, with an update of the list in every step. Each call goes on from the last."""

    def __init__(self, atoms: ase.Atoms, neighbor_fn: Any, energy_fn: Any) -> None:
        mass, time, box = atoms.get_masses()[0], FEMTOSECONDS * units.fs, atoms.cell.lengths()

        def step(state: Any, _: None) -> tuple[Any, None]:
            positions, velocities, gradient, neighbor = state
            velocities -= time / 2 * gradient / mass
            positions = (positions + time * velocities) % box
            neighbor = neighbor.update(positions)
            gradient = jax.grad(energy_fn)(positions, neighbor)
            return (positions, velocities - time / 2 * gradient / mass, gradient, neighbor), None

        neighbor = neighbor_fn.allocate(positions := jnp.asarray(atoms.positions))
        self.gradient = functools.partial(jax.jit(jax.grad(energy_fn)), positions, neighbor)
        self.state = positions, jnp.asarray(atoms.get_velocities()), self.gradient(), neighbor
        self._advance = jax.jit(lambda state: jax.lax.scan(step, state, length=STEPS)[0]).lower(self.state).compile()

    def __call__(self) -> Any:
        self.state = self._advance(self.state)
        if self.state[3].did_buffer_overflow:
            raise SystemExit("a neighbour list overflowed")
        return self.state

    def bytes(self) -> int:
        plan: Any = self._advance.memory_analysis()
        return plan.temp_size_in_bytes + plan.output_size_in_bytes


def our_dynamics(model: Potential, atoms: ase.Atoms) -> Dynamics:
    return Dynamics(atoms, *atomistic.to_jax_md(model, atoms.symbols, atoms.cell.lengths(), skin=SKIN))


def jax_md_dynamics(path: str, atoms: ase.Atoms) -> dict[str, Dynamics]:
    try:
        from jax_md import energy, interpolate, partition, space
    except ImportError:
        return {}
    # jax-md's reader of files rounds to float32, and its lists pair each atom with itself, which adds the density at 0.
    file, edge = EAM(potential=path), atoms.cell[0, 0]
    density = interpolate.spline(file.density_data[0], file.dr)
    functions = (
        lambda r: jnp.where(r > 0, density(r), 0),
        interpolate.spline(file.embedded_data[0], file.drho),
        interpolate.spline(file.rphi_data[0, 0] / file.r.clip(file.dr), file.dr),
    )
    make = functools.partial(energy.eam_neighbor_list, space.periodic(edge)[0], edge, *functions, file.cutoff, SKIN)
    forms = {"dense": partition.Dense, "sparse": partition.Sparse}
    return {
        f"jax-md, {name} list": Dynamics(atoms, *make(fractional_coordinates=False, format=form))
        for name, form in forms.items()
    }


def steps(model: Potential, path: str, lammps: Path | None) -> None:
    atoms = copper(10)
    runs = {"gradlib under jit": our_dynamics(model, atoms)} | jax_md_dynamics(path, atoms)
    forces = model.evaluate(atoms).forces
    for name, run in runs.items():
        harness.require_agreement(name, -run.gradient(), forces, 1e-3)
    timings = harness.race(runs, repeats=5)
    alone = harness.race({name: run.gradient for name, run in runs.items()}, repeats=5)
    ours, n = timings["gradlib under jit"].seconds / STEPS, len(atoms)
    rows = [
        (name, timing.per(n * STEPS), f"{timing.seconds / STEPS / ours:.2f}", alone[name].per(n))
        for name, timing in timings.items()
    ]
    if lammps is not None:
        program = WithGradlib(lammps, model, Path(path).with_name("copper"))
        styles = {
            "LAMMPS with gradlib": program.pair,
            "LAMMPS, eam/alloy": f"pair_style eam/alloy\npair_coeff * * {path} Cu",
        }
        for name, program.pair in styles.items():
            found, seconds = program.run(atoms, SKIN, FEMTOSECONDS, 5 * STEPS)
            harness.require_agreement(name, found, forces, 1e-5)
            rows.append((name, f"{1e6 * seconds / n:.3g} µs", f"{seconds / ours:.2f}", ""))
    header = "", "a step, per atom", "over gradlib's", "the forces alone"
    harness.print_table(f"Dynamics of {n:,} copper atoms with an EAM", header, rows)


def hessians(model: Potential, path: str) -> None:
    atoms = copper(10)
    runs: dict[str, Callable[[], Any]] = {"gradlib": functools.partial(model.sparse_hessian, atoms)}
    if importlib.util.find_spec("matscipy"):
        from matscipy.calculators.eam import EAM as Analytic

        runs["matscipy"] = functools.partial(Analytic(path).calculate_hessian_matrix, atoms)
        vector = np.random.default_rng(0).normal(size=3 * len(atoms))
        harness.require_agreement("the Hessian", *(run() @ vector for run in runs.values()), 1e-3)
    timings = harness.race(runs, repeats=3)
    rows = [(name, timing, f"{timing.seconds / timings['gradlib'].seconds:.2f}") for name, timing in timings.items()]
    harness.print_table(f"The sparse Hessian of {len(atoms):,} copper atoms", ("", "time", "over gradlib's"), rows)


def sizes(model: Potential) -> None:
    structures = {f"{len(atoms):,}": atoms for atoms in (copper(10), copper((20, 20, 25)))}
    runs = {name: our_dynamics(model, atoms) for name, atoms in structures.items()}
    timings, rows = harness.race(runs, repeats=3), []
    for name, atoms in structures.items():
        hessian, n = functools.partial(model.sparse_hessian, atoms), len(atoms)
        tracemalloc.start()
        hessian()  # it also compiles
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        seconds = timeit.timeit(hessian, number=1)
        step = timings[name].per(n * STEPS), f"{runs[name].bytes() / n / 1e3:.3g} kB"
        rows.append((name, *step, f"{1e3 * seconds / n:.3g} ms", f"{peak / n / 1e3:.3g} kB"))
    header = "atoms", "a step", "its memory", "the Hessian", "its memory"
    harness.print_table("The EAM at ten times the size, per atom", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lammps", type=Path, help="an environment with LAMMPS, as in docs/lammps.md")
    parser.add_argument("--only", choices=["steps", "hessians", "sizes"])
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    with tempfile.TemporaryDirectory() as folder:
        model = read_eam(path := write_eam(Path(folder, "copper.eam.alloy"), ["Cu"]))
        if options.only in (None, "steps"):
            steps(model, path, options.lammps)
        if options.only in (None, "hessians"):
            hessians(model, path)
        if options.only in (None, "sizes"):
            sizes(model)


if __name__ == "__main__":
    main()
