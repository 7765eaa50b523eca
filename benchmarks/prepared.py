"""Prepared models in compiled code, beside the ASE calculator: `python -m benchmarks.prepared`."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import ase
import jax
import jax.numpy as jnp
import numpy as np
from ase import units

from benchmarks import systems
from benchmarks.dynamics import STEPS_PER_CALL, TIMESTEP, State, advance, forces
from benchmarks.harness import print_table, race, require_agreement
from benchmarks.large_systems import AGREEMENT
from benchmarks.systems import Structure
from gradlib import atomistic
from gradlib.atomistic import Potential

SKIN = 1.0


def calculator_step(model: Potential, atoms: ase.Atoms) -> Callable[[], np.ndarray]:
    atoms = atoms.copy()
    atoms.calc = atomistic.Calculator(model, skin=SKIN)

    def step() -> np.ndarray:
        atoms.positions[0, 0] += 1e-13
        return atoms.get_forces()

    return step


def jax_md_steps(model: Potential, atoms: ase.Atoms) -> Callable[[], Any]:
    from jax_md import simulate, space

    box, positions = jnp.asarray(atoms.cell.array.T), jnp.asarray(atoms.positions)
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, atoms.symbols, box, fractional_coordinates=False, skin=SKIN)
    shift, neighbor = space.periodic_general(box, fractional_coordinates=False)[1], neighbor_fn.allocate(positions)
    init = simulate.nve(energy_fn, shift, dt=TIMESTEP)[0]
    start = init(jax.random.key(0), positions, kT=330 * units.kB, mass=atoms.get_masses(), neighbor=neighbor)

    @jax.jit
    def run(energy_fn: Any, state: Any, neighbor: Any) -> Any:
        def step(_: int, carry: Any) -> Any:
            state = simulate.nve(energy_fn, shift, dt=TIMESTEP)[1](carry[0], neighbor=carry[1])
            return state, carry[1].update(state.position)

        return jax.lax.fori_loop(0, STEPS_PER_CALL, step, (state, neighbor))[0].position

    return lambda: run(energy_fn, start, neighbor)


def compare(model: Potential, structure: Structure) -> list[str]:
    """The calculator's time for each atom, and the other routes' times over that. No step has to search."""
    positions, types, cell = structure
    atoms = ase.Atoms(np.take(model.type_map, types), positions, cell=cell, pbc=True)
    colliding = atoms.copy()
    colliding.positions[1] = positions[0] + [0.3, 0, 0]
    prepared, neighbors, masses = model.prepared(), model.neighbors(atoms, skin=SKIN), atoms.get_masses()[:, None]
    positions, cell = jax.device_put((positions, cell))
    velocities = np.sqrt(units.kB * 330 / masses) * np.random.default_rng(0).normal(size=positions.shape)
    state = State(positions, velocities, forces(prepared, positions, cell, neighbors), neighbors)
    runs = {
        "calculator": calculator_step(model, atoms),
        "grad": lambda: forces(prepared, positions, cell, neighbors),
        "scan": lambda: advance(prepared, cell, masses, state),
        "collision": calculator_step(model, colliding),
    }
    with contextlib.suppress(ImportError):
        runs["jax-md"] = jax_md_steps(model, atoms)
    require_agreement("the prepared model", runs["grad"](), runs["calculator"](), AGREEMENT[model.dtype.name])
    times = race(runs, repeats=5)
    steps = {"grad": 1, "scan": STEPS_PER_CALL, "jax-md": STEPS_PER_CALL, "collision": 1}
    ratios = {name: times[name].seconds / steps[name] / times["calculator"].seconds for name in steps if name in times}
    return [times["calculator"].per(len(atoms)), *(f"{ratios[name]:.2f}" if name in ratios else "" for name in steps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=AGREEMENT, help="by default both")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    rows = []
    for dtype in [options.dtype] if options.dtype else AGREEMENT:
        cases = {"water": (systems.water_model(dtype), systems.water_box(2))}
        if (path := systems.MODELS / "trained_mo.dp").exists():
            cases["molybdenum"] = atomistic.load(path, dtype), systems.bcc_crystal(3.163, 8)
        rows += [[name, dtype, *compare(model.tabulated(), structure)] for name, (model, structure) in cases.items()]
    header = [
        "",
        "dtype",
        "calculator",
        "jit(grad(energy))",
        "a step under scan",
        "jax-md",
        "calculator, pair at 0.3 Å",
    ]
    print_table("The calculator's step for each atom, and other routes' times over that", header, rows)


if __name__ == "__main__":
    main()
