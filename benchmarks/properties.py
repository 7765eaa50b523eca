"""Third-order force constants beside phono3py's displacements, and the memory of a gradient through a Hessian's row."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import ase
import jax
import numpy as np
from ase.build import bulk
from phono3py import Phono3py
from phonopy.structure.atoms import PhonopyAtoms

from benchmarks.harness import peak_bytes, print_table, race, require_agreement
from benchmarks.systems import MODELS
from gradlib import atomistic
from gradlib.atomistic import Neighbors, Potential

MOLYBDENUM = MODELS / "trained_mo.dp"
BCC = bulk("Mo", a=3.16, cubic=True)


def third_order() -> None:
    """The displacements go through the fastest tables, those of order 2. phono3py's own time to solve is left out."""
    fcc, hcp = bulk("Cu", a=3.59, cubic=True), bulk("Cu", "hcp", a=2.54)
    crystals = [("fcc Cu", fcc, (3, 3, 3)), ("hcp Cu", hcp, (5, 5, 3))]
    rows = list(_rows(atomistic.demo_model(), crystals))
    if MOLYBDENUM.exists():
        rows += _rows(atomistic.load(MOLYBDENUM), [("bcc Mo", BCC, (4, 4, 4)), ("bcc Mo", BCC, (5, 5, 5))])
    header = ["crystal", "atoms", "displaced supercells", "their forces", "exact", "ratio", "first exact call"]
    print_table("Third-order force constants of a primitive cell's atoms, tabulated, float64", header, rows)


def _rows(model: Potential, crystals: list[tuple[str, ase.Atoms, tuple[int, int, int]]]) -> Iterator[list[Any]]:
    for_forces, for_constants = model.tabulated(), model.tabulated(order=3)
    for name, unit, copies in crystals:
        cell = PhonopyAtoms(symbols=list(unit.symbols), cell=unit.cell.array, positions=unit.positions)
        with warnings.catch_warnings(action="ignore"):  # that it finds the primitive cell
            phonons = Phono3py(cell, copies)
        phonons.generate_displacements(distance=0.003)
        yield [name, *_compare(phonons, for_forces, for_constants)]


def _compare(phonons: Phono3py, for_forces: Potential, for_constants: Potential) -> list[Any]:
    whole, *displaced = (
        (each.positions, each.symbols, each.cell)
        for each in (phonons.supercell, *phonons.supercells_with_displacements)
    )

    def exact() -> np.ndarray:
        return for_constants.force_constants(*whole, atoms=phonons.primitive.p2s_map, order=3)

    def forces() -> None:
        phonons.forces = np.array([for_forces.evaluate(*each).forces for each in displaced])

    start = time.perf_counter()
    constants, first = exact(), time.perf_counter() - start
    times = race({"forces": forces, "exact": exact}, repeats=3)
    phonons.produce_fc3(is_compact_fc=True)
    require_agreement("third-order constants", phonons.fc3, constants, 0.01)
    ratio = f"{times['exact'].seconds / times['forces'].seconds:.3f}"
    return [len(whole[0]), len(displaced), times["forces"], times["exact"], ratio, f"{first:.1f} s"]


def memory_of_a_fit() -> None:
    name, model, atoms = "Cu", atomistic.demo_model(), bulk("Cu", a=3.59).repeat(4)
    if MOLYBDENUM.exists():
        name, model, atoms = "Mo", atomistic.load(MOLYBDENUM), BCC.repeat(3)

    def loss(parameters: Any, model: Potential, neighbors: Neighbors) -> jax.Array:
        return (model.with_parameters(parameters).hessian_rows(atoms.positions, atoms.cell, neighbors, [0]) ** 2).sum()

    size = peak_bytes(jax.grad(loss), model.parameters, model, model.neighbors(atoms))
    title = "The gradient in the weights through one of `hessian_rows`, on the networks, float64"
    print_table(title, ["model", "atoms", "memory that XLA plans"], [[name, len(atoms), f"{size / 1e6:.0f} MB"]])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    third_order()
    memory_of_a_fit()
