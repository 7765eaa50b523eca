"""Energy, forces and virial of water at the sizes that fill a GPU: `python -m benchmarks.evaluate accelerator`.

On a CPU the same code runs on small boxes.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peer_models, systems
from benchmarks.harness import peak_bytes, print_table, race, require_agreement
from benchmarks.peer_models import Results
from benchmarks.systems import Structure
from gradlib.atomistic import Neighbors, Potential

AGREEMENT = {"float64": 1e-5, "float32": 2e-3}


def on_device(model: Potential, structure: Structure) -> tuple[Potential, jax.Array, jax.Array, Neighbors]:
    positions, cell = (jnp.asarray(array, model.dtype) for array in structure[::2])
    return model, positions, cell, model.neighbors(*structure)


def energy_forces_virial(model: Potential, positions: jax.Array, cell: jax.Array, neighbors: Neighbors) -> Results:
    energy, (by_position, by_cell) = jax.value_and_grad(model.energy, (0, 1))(positions, cell, neighbors)
    virial = sum(-(x[:, :, None] * slope[:, None]).sum(0) for x, slope in ((positions, by_position), (cell, by_cell)))
    return energy, -by_position, virial


given = jax.jit(energy_forces_virial)


@jax.jit
def rebuilt(model: Potential, positions: jax.Array, cell: jax.Array, stale: Neighbors) -> Results:
    return energy_forces_virial(model, positions, cell, stale.update(positions, cell))


def accelerator(dtype: str, folder: Path) -> None:
    """With the list given and with the search, at 12,288, 41,472 and 2,044,416 atoms."""
    model = systems.water_model(dtype).tabulated()
    peer = peer_models.compressed(model, folder / f"water_{dtype}")
    *shared, largest = (1, 2) if jax.default_backend() == "cpu" else (4, 6, 22)
    rows = [row for copies in shared for row in _rows(model, copies, peer)] + _rows(model, largest, None)
    header = ["atoms", "neighbours", "gradlib", "DeePMD-kit, compressed", "speed-up", "XLA's scratch memory"]
    print_table(f"Energy, forces and virial, per atom, tabulated water, {dtype}", header, rows)
    if statistics := jax.devices()[0].memory_stats():
        print(f"\nJAX has used at most {statistics['peak_bytes_in_use'] / 2**30:.1f} GiB of the device's memory.")


def _rows(model: Potential, copies: int, peer: str | None) -> list[list[Any]]:
    structure, unit = systems.water_box(copies), model.dense().evaluate(*systems.water_box(1))
    want = copies**3 * unit.energy, np.tile(unit.forces, (copies**3, 1)), copies**3 * unit.virial
    # Positions are float64 for a float32 model too, on both sides.
    positions, cell, neighbors = jnp.asarray(structure[0]), jnp.asarray(structure[2]), model.neighbors(*structure)
    moved = positions + 1.0  # the same structure, for which the list is stale

    def evaluate() -> Results:
        found = model.evaluate(*structure)
        return found.energy, found.forces, found.virial

    ours = {
        "list given": functools.partial(given, model, positions, cell, neighbors),
        "searched by evaluate": evaluate,
        "list rebuilt under jit": functools.partial(rebuilt, model, moved, cell, neighbors),
    }
    theirs: dict[str, Any] = {}
    if peer:
        search = functools.partial(peer_models.with_search(peer), structure)
        theirs = {
            "list given": lambda: peer_models.with_list_given(peer, model, structure),
            "searched by evaluate": lambda: (search, search()),
        }

    rows, n, tolerance = [], len(positions), AGREEMENT[model.dtype.name]
    for name, run in ours.items():
        require_agreement(f"{n} atoms, {name}", run(), want, tolerance)
        runs, beside = {"gradlib": run}, ["-", "-"]
        if name in theirs:
            if (tried := peer_models.unless_out_of_memory(theirs[name])) is None:
                beside[0] = "out of memory"
            else:
                runs["peer"], results = tried
                require_agreement(f"{n} atoms, {name}, DeePMD-kit", results, want, tolerance)
        times = race(runs, repeats=5)
        if "peer" in times:
            beside = [times["peer"].per(n), f"{times['peer'].seconds / times['gradlib'].seconds:.2f}"]
        scratch = f"{peak_bytes(run.func, *run.args) / 2**20:.0f} MiB" if isinstance(run, functools.partial) else "-"
        rows.append([n, name, times["gradlib"].per(n), *beside, scratch])
    return rows
