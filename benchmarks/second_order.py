"""Sparse Hessians of up to 100,000 atoms, products with the operator, and exact bands beside phonopy's displacements.

The largest Hessian needs 5 GB. `python -m benchmarks.second_order 10000` stops at that number of atoms.
"""

import functools
import itertools
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import ase
import jax
import numpy as np
from ase.build import bulk
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms

from benchmarks.harness import print_table, race, relative_error, require_agreement
from benchmarks.properties import BCC, MOLYBDENUM
from gradlib import atomistic
from gradlib.atomistic import Potential

COPIES = (10, 10, 10), (20, 20, 25), (40, 50, 50)
STEP = 1e-5  # Å
MOST_ERROR = 0.01  # THz
MOST_FOR_PHONOPY = 700  # atoms: beyond these it takes minutes


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def sparse_hessians(most_atoms: int) -> None:
    model = atomistic.demo_model().tabulated()
    structures = [bulk("Cu", a=3.59).repeat(copies) for copies in COPIES if np.prod(copies) <= most_atoms]
    header = ["atoms", "Hessian", "per atom", "its size", "peak memory", "in evaluations", "differences take"]
    header += ["product", "in evaluations", "in steps of the calculator", "product against differences"]
    rows = [_sparse_row(model, atoms) for atoms in structures]
    print_table("The sparse Hessian and the operator of shaken copper, tabulated, float64", header, rows)


def _sparse_row(model: Potential, atoms: ase.Atoms) -> list[Any]:
    """`evaluate` searches for neighbours, like `sparse_hessian`. The calculator keeps its list, like the operator."""
    atoms.rattle(0.05, seed=0)
    n, vector = len(atoms), np.random.default_rng(0).normal(size=atoms.positions.shape)
    if n <= 10_000:  # for more atoms, compiling is a small part of the time
        model.sparse_hessian(atoms)
    matrix, seconds = timed(lambda: model.sparse_hessian(atoms))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size, product = matrix.data.nbytes + matrix.indices.nbytes, matrix @ vector.ravel()
    del matrix

    operator, calculator, moved = model.hessian_operator(atoms), atomistic.Calculator(model), atoms.copy()
    signs = itertools.cycle([-1, 1])

    def step() -> np.ndarray:
        moved.positions = atoms.positions + next(signs) * STEP * vector
        return calculator.get_forces(moved)

    differences = (step() - step()).ravel() / (2 * STEP)
    require_agreement("the products", [operator @ vector.ravel(), differences], [product, product], 1e-4)
    times = race(
        {"evaluate": lambda: model.evaluate(atoms), "step": step, "product": lambda: operator @ vector.ravel()},
        repeats=3,
    )
    ratios = (f"{times['product'].seconds / times[name].seconds:.2f}" for name in ("evaluate", "step"))
    hessian = f"{seconds:.3g} s", f"{1e3 * seconds / n:.2f} ms", f"{size / 1e9:.2f} GB", f"{peak / 1e9:.2f} GB"
    cost = f"{seconds / times['evaluate'].seconds:.0f}", f"{6 * n:,}"
    return [f"{n:,}", *hessian, *cost, times["product"], *ratios, f"{relative_error(differences, product):.0e}"]


def bands(most_atoms: int) -> None:
    """The supercell grows until it is large enough. phonopy's time rises with the square of its atoms."""
    name, model, unit = "Cu", atomistic.demo_model(), bulk("Cu", a=3.59, cubic=True)
    if MOLYBDENUM.exists():
        name, model, unit = "Mo", atomistic.load(MOLYBDENUM), BCC
    model, cell = model.tabulated(), PhonopyAtoms(symbols=list(unit.symbols), cell=unit.cell, positions=unit.positions)
    one = Phonopy(cell, primitive_matrix="I" if name == "Mo" else "F")
    atoms = ase.Atoms(name, cell=one.primitive.cell, pbc=True, masses=one.primitive.masses)
    qpoints = atoms.cell.bandpath(npoints=300).kpts

    def exact() -> np.ndarray:
        values = np.linalg.eigvalsh(model.dynamical_matrix(atoms, qpoints))
        return np.sign(values) * np.sqrt(np.abs(values)) * one.unit_conversion_factor

    def displaced(copies: int) -> np.ndarray:
        phonon: Any = Phonopy(cell, [copies] * 3, primitive_matrix=one.primitive_matrix)
        phonon.generate_displacements(distance=0.001)
        supercells = phonon.supercells_with_displacements
        phonon.forces = np.array(
            [model.evaluate(each.positions, each.symbols, each.cell).forces for each in supercells]
        )
        phonon.produce_force_constants(calculate_full_force_constants=False)
        phonon.run_qpoints(qpoints)
        return phonon.qpoints.frequencies

    want, timing, rows = exact(), race({"exact": exact})["exact"], []
    for copies in range(2, 2 + int(4 * model.rcut / unit.cell[0, 0])):
        if len(unit) * copies**3 > most_atoms:
            break
        model.evaluate(unit.repeat(copies))  # compiles
        found, seconds = timed(functools.partial(displaced, copies))
        error = np.abs(found - want).max()
        rows.append(
            [len(unit) * copies**3, f"{error:.2g} THz", f"{seconds:.3g} s", timing, f"{timing.seconds / seconds:.4f}"]
        )
        if error <= MOST_ERROR:
            break
    header = ["atoms in the supercell", "its largest error", "phonopy's displacements", "exact", "ratio"]
    print_table(f"The bands of {name} at {len(qpoints)} wave vectors, tabulated, float64", header, rows)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    most = int(sys.argv[1]) if sys.argv[1:] else 100_000
    sparse_hessians(most)
    bands(min(most, MOST_FOR_PHONOPY))
