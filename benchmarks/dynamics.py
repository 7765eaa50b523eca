"""Molecular dynamics of water: a step against a force evaluation, and each device's share against their number."""

import argparse
import collections
import math
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from ase import units

from benchmarks import harness
from benchmarks.systems import Structure, water_box, water_model
from gradlib.atomistic import Neighbors, Potential

MASSES = np.array([15.999, 1.008])
TIMESTEP, KELVIN = 0.5 * units.fs, 330
STEPS_PER_CALL = 5


class State(NamedTuple):
    positions: Any
    velocities: Any
    forces: Any
    neighbors: Neighbors


@jax.jit
def forces(model: Potential, positions: Any, cell: Any, neighbors: Neighbors) -> jax.Array:
    return -jax.grad(model.energy)(positions, cell, neighbors)


@jax.jit
def advance(model: Potential, cell: Any, masses: Any, state: State) -> tuple[State, jax.Array]:
    """Some velocity Verlet steps that wrap the atoms into the cell, and how many of them searched for neighbours."""

    def step(old: State, _: None) -> tuple[State, jax.Array]:
        velocities = old.velocities + TIMESTEP / 2 * old.forces / masses
        positions = old.positions + TIMESTEP * velocities
        positions -= (positions @ jax.numpy.linalg.inv(cell)) // 1 @ cell
        neighbors = old.neighbors.update(positions, cell)
        new_forces = forces(model, positions, cell, neighbors)
        new = State(positions, velocities + TIMESTEP / 2 * new_forces / masses, new_forces, neighbors)
        return new, (neighbors.positions == positions).all()

    state, searched = jax.lax.scan(step, state, length=STEPS_PER_CALL)
    return state, searched.sum()


def step_against_forces(model: Potential, structure: Structure, skin: float, steps: int) -> None:
    positions, types, cell = structure
    tight, roomy = (model.neighbors(positions, types, cell, skin=s) for s in (0, skin))
    masses = MASSES[types, None]
    velocities = np.sqrt(units.kB * KELVIN / masses) * np.random.default_rng(0).normal(size=positions.shape)
    state = State(positions, velocities, forces(model, positions, cell, tight), roomy)
    harness.require_agreement(
        "forces with and without a skin", forces(model, positions, cell, roomy), state.forces, 1e-9
    )
    run = advance.lower(model, cell, masses, state).compile()
    jax.block_until_ready(roomy.update(positions, cell))  # compiles

    seconds: dict[str, list[float]] = collections.defaultdict(list)

    def timed(name: str, count: int, function: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        seconds[name].append((time.perf_counter() - start) / count)
        return result

    # In turns, so that a change in the machine's load falls on all alike. Means, since only some steps search.
    calls, searches = math.ceil(steps / STEPS_PER_CALL), 0
    for call in range(calls):
        timed(f"forces, list without a skin {tight.capacity}", 1, forces, model, positions, cell, tight)
        timed(f"forces, list with the skin {roomy.capacity}", 1, forces, model, positions, cell, roomy)
        state, searched = timed("step, with wrapping and updates", STEPS_PER_CALL, run, model, cell, masses, state)
        searches += int(searched)
        if call < 2:
            timed("one search on the device", 1, roomy.update, positions + skin, cell)
            timed(
                "one search on the host (vesin)",
                1,
                lambda: model.neighbors(*structure, skin=skin, capacity=roomy.capacity),
            )

    if state.neighbors.overflow:
        raise SystemExit("the neighbour list overflowed")
    fresh = model.evaluate(state.positions, types, cell).forces
    harness.require_agreement("the last step's forces", state.forces, fresh, 1e-7)  # evaluate's tables are narrow
    means = {name: np.mean(samples) for name, samples in seconds.items()}
    without, with_skin, *_ = means.values()
    harness.print_table(
        f"{len(types):,} atoms, skin {skin} Å: {calls * STEPS_PER_CALL} steps of 0.5 fs, with {searches} searches",
        ["", "ms", "µs per atom", "× forces without a skin", "× forces with the skin"],
        [
            [name, f"{1e3 * t:.0f}", f"{1e6 * t / len(types):.1f}", f"{t / without:.2f}", f"{t / with_skin:.2f}"]
            for name, t in means.items()
        ],
    )


def share_of_each_device(model: Potential, structure: Structure, skin: float) -> None:
    positions, types, cell = structure
    neighbors = model.neighbors(positions, types, cell, skin=skin)
    results, figures = {}, {}
    for count in (count for count in (1, 2, 4, 8) if count <= jax.device_count()):
        sharded = neighbors.sharded(jax.make_mesh((count,), ("atoms",)))
        compiled = forces.lower(model, positions, cell, sharded).compile()
        results[count] = compiled(model, positions, cell, sharded)
        if count > 1:
            harness.require_agreement(f"forces on {count} devices", results[count], results[1], 1e-9)
        plan, cost = compiled.memory_analysis(), compiled.cost_analysis()
        # XLA counts the body of a loop once. On a CPU the outer loop takes one block at a time.
        trips = len(sharded.blocks.atoms) // count if jax.default_backend() == "cpu" else 1
        memory = plan.argument_size_in_bytes + plan.temp_size_in_bytes + plan.output_size_in_bytes
        own = sum(leaf.addressable_shards[0].data.nbytes for leaf in sharded.blocks)
        figures[count] = np.array([trips * cost["flops"], memory, own, _bytes_communicated(compiled.as_text())])
    rows = []
    for count, (work, *sizes) in figures.items():
        memory, own, sent = (f"{size / 1e6:.2f}" for size in sizes)
        work_ratio, memory_ratio = (f"{ratio:.3f}" for ratio in figures[count][:2] / figures[1][:2])
        rows.append([count, f"{work / 1e9:.2f}", work_ratio, memory, memory_ratio, own, sent])
    harness.print_table(
        f"Forces on {len(types):,} atoms: each device's share",
        ["devices", "GFLOP", "× one device", "memory, MB", "× one device", "of it the list, MB", "communicated, MB"],
        rows,
    )


def _bytes_communicated(program: str) -> int:
    results = re.findall(
        r"= (.*) (?:all-(?:reduce|gather|to-all)|collective-permute|reduce-scatter)(?:-start)?\(", program
    )
    arrays = re.findall(r"[fsu](\d+)\[([\d,]*)\]", " ".join(results))
    return sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=4, help="of 192 atoms along each axis (default: 4)")
    parser.add_argument("--skin", type=float, default=1.0, help="in Å (default: 1)")
    parser.add_argument("--steps", type=int, default=60, help="(default: 60)")
    parser.add_argument("--only", choices=["step", "devices"])
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 8)
    model, structure = water_model("float64").tabulated(), water_box(args.copies)
    if args.only != "devices":
        step_against_forces(model, structure, args.skin, args.steps)
    if args.only != "step":
        share_of_each_device(model, structure, args.skin)


if __name__ == "__main__":
    main()
