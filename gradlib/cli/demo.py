"""Tabulate a small copper model, and compare its forces, Hessian, phonons and speed.

The model ships with gradlib, and was trained on ASE's EMT potential. Every figure is computed on the spot.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gradlib.cli import console

if TYPE_CHECKING:
    import ase
    import numpy as np

    from gradlib.atomistic import Potential

LATTICE_CONSTANT = 3.59
WAVE_VECTORS = {"X": (1, 0, 0), "L": (0.5, 0.5, 0.5), "W": (1, 0.5, 0)}
"""In units of 2π/a. A supercell of 2 × 2 × 2 cubic cells gives the phonons there without interpolation."""
TASK_SIZES = {"forces": (5, 5, 5), "Hessian": (2, 2, 1)}
"""Cubic cells along each edge of the crystal."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    import jax

    from gradlib import atomistic, tabulate

    with jax.enable_x64(True):
        network = atomistic.demo_model()
        print(f"Model: {console.describe(network)}")
        print(f"Backend: {tabulate.default_implementation()} on {jax.devices()[0].device_kind}", flush=True)
        tables = network.tabulated()
        _print_tables(tables)
        _print_agreement_and_speed(network, tables)
        _print_phonons(tables)


def _print_tables(model: "Potential") -> None:
    print(f"\nTables, from {model.min_distance:.2f} Å, and their errors relative to the network\n")
    rows = [
        [name, table.rows, table.width, *(f"{error:.1e}" for error in table.error or ())]
        for name, table in model.tables.items()
    ]
    console.print_table(["network", "rows", "width", "value", "slope", "curvature"], rows)


def _print_agreement_and_speed(network: "Potential", tables: "Potential") -> None:
    print(
        "\nTables against the network, on shaken crystals; differences are relative to the largest entry\n", flush=True
    )
    tasks: dict[str, Callable[..., np.ndarray]] = {
        "forces": lambda model, atoms: model.evaluate(atoms).forces,
        "Hessian": lambda model, atoms: model.hessian(atoms),
    }
    rows = []
    for name, compute in tasks.items():
        atoms = _crystal().repeat(TASK_SIZES[name])
        atoms.rattle(0.05, seed=0)
        runs = [functools.partial(compute, model, atoms) for model in (network, tables)]
        exact, tabulated = (run() for run in runs)  # this compiles too
        slow, fast = _best_times(runs)
        difference = abs(tabulated - exact).max() / abs(exact).max()
        times = f"{1e3 * slow:.0f} ms", f"{1e3 * fast:.0f} ms", f"{slow / fast:.1f}x"
        rows.append([name, len(atoms), f"{difference:.1e}", *times])
    console.print_table(["", "atoms", "difference", "network", "tables", "speed-up"], rows)


def _best_times(runs: Sequence[Callable[[], Any]], repeats: int = 2) -> list[float]:
    """The shortest time of each run. The runs take turns, so that a change in the machine's load affects all."""
    best = [float("inf")] * len(runs)
    for _ in range(repeats):
        for i, run in enumerate(runs):
            start = time.perf_counter()
            run()
            best[i] = min(best[i], time.perf_counter() - start)
    return best


def _print_phonons(model: "Potential") -> None:
    print("\nPhonons in THz: the tables' exact second derivatives, and finite differences of EMT\n", flush=True)
    crystal = _crystal().repeat(2)
    constants = model.force_constants(crystal, atoms=[0])[0], _emt_force_constants(crystal)
    rows = []
    for name, q in WAVE_VECTORS.items():
        ours, emt = (_frequencies(crystal, each, q) for each in constants)
        listed = ("  ".join(f"{f:.2f}" for f in frequencies) for frequencies in (ours, emt))
        rows.append([name, *listed, f"{abs(ours / emt - 1).max():.1%}"])
    console.print_table(["point", "tables", "EMT", "largest difference"], rows, text_columns=3)


def _crystal() -> "ase.Atoms":
    from ase.build import bulk

    return bulk("Cu", a=LATTICE_CONSTANT, cubic=True)


def _emt_force_constants(crystal: "ase.Atoms", step: float = 1e-3) -> "np.ndarray":
    """EMT's force constants [n, 3, 3] between the first atom and each atom."""
    import numpy as np
    from ase.calculators.emt import EMT

    def forces(displacement: np.ndarray) -> np.ndarray:
        moved = crystal.copy()
        moved.positions[0] += displacement
        return EMT().get_forces(moved)

    return np.stack([(forces(-d) - forces(d)) / (2 * step) for d in step * np.eye(3)], axis=1)


def _frequencies(crystal: "ase.Atoms", constants: "np.ndarray", q: tuple[float, ...]) -> "np.ndarray":
    """The frequencies in THz of a lattice with one atom in its cell. An unstable mode gets a negative one."""
    import numpy as np
    from ase import units

    phases = np.cos(2 * np.pi / LATTICE_CONSTANT * (crystal.positions - crystal.positions[0]) @ q)
    squares = np.linalg.eigvalsh(np.tensordot(phases, constants, 1)) / crystal.get_masses()[0]
    return np.sign(squares) * np.sqrt(abs(squares)) * units.second / (2e12 * np.pi)
