"""Whole models, end to end: `python -m benchmarks.evaluate [SECTION ...]`.

Beside DeePMD-kit's compressed model where its PyTorch backend is installed. On a GPU the systems are larger.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import gradlib
from benchmarks import peer_models, systems
from benchmarks.harness import peak_bytes, print_table, race, relative_error, require_agreement
from benchmarks.large_systems import AGREEMENT, accelerator, on_device
from benchmarks.systems import Structure
from gradlib import atomistic
from gradlib.atomistic import Neighbors, Potential

FIRST_CALL = """
import sys, time
start = time.perf_counter()
import jax
jax.config.update("jax_enable_x64", True)
from benchmarks import systems
from gradlib import atomistic
times = [time.perf_counter()]
model = atomistic.load(sys.argv[1], sys.argv[2])
times.append(time.perf_counter())
model = model.tabulated()
times.append(time.perf_counter())
model.evaluate(*systems.water_box(2))
times.append(time.perf_counter())
print(*(b - a for a, b in zip([start, *times], times)), times[-1] - start, time.process_time())
"""


def water(dtype: str, folder: Path) -> None:
    """`evaluate` on the standard workload."""
    against_deepmd({"water": (systems.water_model(dtype), *map(systems.water_box, (1, copies())))}, dtype, folder)


def metals(dtype: str, folder: Path) -> None:
    """`evaluate` with a long cutoff, and with a three-body descriptor. It needs ../shared."""
    cases = {}
    for name, lattice_constant in ("mo", 3.163), ("w_hybrid", 3.172):
        if (path := systems.MODELS / f"trained_{name}.dp").exists():
            small, large = (systems.bcc_crystal(lattice_constant, side) for side in (3, 4 * copies()))
            cases[name] = atomistic.load(path, dtype), small, large
    if cases:
        against_deepmd(cases, dtype, folder)


def copies() -> int:
    return 2 if jax.default_backend() == "cpu" else 4


def against_deepmd(cases: dict[str, tuple[Potential, Structure, Structure]], dtype: str, folder: Path) -> None:
    """Each case is a model, a small structure, and the structure to time.

    DeePMD-kit's even knots cost some models digits. So its networks must agree with ours, on the small structure, and
    the error of its tables is reported.
    """
    rows = []
    for name, (model, small, structure) in cases.items():
        fast, stem = model.tabulated(), folder / f"{name}_{dtype}"
        runs = {
            "dense": lambda model=model, structure=structure: model.evaluate(*structure).forces,
            "tables": lambda fast=fast, structure=structure: fast.evaluate(*structure).forces,
        }
        if peer := peer_models.compressed(fast, stem):
            theirs = peer_models.with_search(peer_models.frozen(stem))(small)[1]
            require_agreement(f"{name}, DeePMD-kit's networks", theirs, model.evaluate(*small).forces, AGREEMENT[dtype])
            search = peer_models.with_search(peer)
            runs["peer"] = lambda search=search, structure=structure: search(structure)[1]
        forces = {key: run() for key, run in runs.items()}
        require_agreement(f"{name}, tables", forces["tables"], forces["dense"], AGREEMENT[dtype])
        times, atoms = race(runs, repeats=5), len(structure[0])
        cells = {key: [times[key].per(atoms), f"{relative_error(forces[key], forces['dense']):.0e}"] for key in runs}
        beside = [*cells["peer"], f"{times['peer'].seconds / times['tables'].seconds:.2f}"] if peer else "---"
        rows.append([name, atoms, cells["dense"][0], *cells["tables"], *beside])
    header = [
        "model",
        "atoms",
        "dense",
        "tabulated",
        "force error",
        "DeePMD-kit, compressed",
        "force error",
        "speed-up",
    ]
    print_table(f"evaluate with the neighbour search, per atom, {dtype}", header, rows)


def forces(model: Potential, positions: jax.Array, cell: jax.Array, neighbors: Neighbors) -> jax.Array:
    return -jax.grad(model.energy)(positions, cell, neighbors)


def product(model: Potential, positions: jax.Array, cell: jax.Array, neighbors: Neighbors, v: jax.Array) -> jax.Array:
    return gradlib.hvp(lambda x: model.energy(x, cell, neighbors), positions, v)


def second_order(dtype: str, folder: Path) -> None:
    """A Hessian-vector product beside a force evaluation, and a whole Hessian."""
    model = systems.water_model(dtype).tabulated()
    arguments = on_device(model, systems.water_box(2))
    v = jnp.asarray(np.random.default_rng(0).normal(size=arguments[1].shape), dtype)
    fast_forces, fast_product = jax.jit(forces), jax.jit(product)
    exact = fast_product(model.dense(), *arguments[1:], v)
    require_agreement("the product", fast_product(*arguments, v), exact, AGREEMENT[dtype])
    times = race({"forces": lambda: fast_forces(*arguments), "product": lambda: fast_product(*arguments, v)})
    ratio = times["product"].seconds / times["forces"].seconds
    small = systems.water_box(1)
    hessian = race({"hessian": lambda: model.hessian(*small)}, repeats=2)["hessian"]
    header = ["forces, per atom", "Hessian-vector product", "ratio", "whole Hessian of 192 atoms"]
    rows = [[times["forces"].per(len(v)), times["product"].per(len(v)), f"{ratio:.2f}", hessian]]
    print_table(f"Second derivatives, tabulated water, {len(v)} atoms with the list given, {dtype}", header, rows)


def scaling(dtype: str, folder: Path) -> None:
    """Time and memory per atom, from 1,536 to 15,552 atoms."""
    model = systems.water_model(dtype).tabulated()
    boxes = {len(box[0]): box for box in map(systems.water_box, (2, (9, 3, 3)))}
    times = race({n: lambda box=box: model.evaluate(*box) for n, box in boxes.items()}, repeats=5)
    rows = []
    for n, box in boxes.items():
        tracemalloc.start()
        model.evaluate(*box)
        host = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        arguments = on_device(model, box)
        planned = peak_bytes(forces, *arguments), peak_bytes(product, *arguments, arguments[1])
        listed = sum(array.nbytes for array in jax.tree.leaves(arguments[3]))
        rows.append([n, times[n].per(n), *(f"{size / n / 1e3:.1f} kB" for size in (host, listed, *planned))])
    header = ["atoms", "evaluate", "its NumPy arrays", "neighbour list", "XLA, grad(energy)", "XLA, product"]
    print_table(f"Time and peak memory per atom, tabulated water, {dtype}", header, rows)


def many(dtype: str, folder: Path) -> None:
    """Screening: 200 cells of molybdenum with 1 to 54 atoms, beside one large crystal. It needs ../shared."""
    if not (path := systems.MODELS / "trained_mo.dp").exists():
        return
    model, rng, large = atomistic.load(path, dtype).tabulated(), np.random.default_rng(0), systems.bcc_crystal(3.163, 8)
    primitive = np.zeros((1, 3)), np.zeros(1, int), 3.163 * (0.5 - np.eye(3))
    cells = []
    for copies in rng.integers(1, [4, 4, 7], (200, 3)):
        positions, types, cell = systems.repeated(primitive, copies)
        cells.append((positions + rng.normal(0, 0.05, positions.shape), types, cell))
    runs = {
        "evaluate_many": lambda: [found.forces for found in model.evaluate_many(cells)],
        "a loop over evaluate": lambda: [model.evaluate(*cell).forces for cell in cells],
        "one large structure": lambda: model.evaluate(*large),
    }
    require_agreement("evaluate_many", *(np.vstack(run()) for run in list(runs.values())[:2]), AGREEMENT[dtype])
    times, atoms = race(runs, repeats=5), sum(len(cell[1]) for cell in cells)
    counts = dict(zip(runs, (atoms, atoms, len(large[1]))))
    alone = times["one large structure"].seconds / len(large[1])
    rows = [[name, n, times[name].per(n), f"{times[name].seconds / n / alone:.2f}"] for name, n in counts.items()]
    print_table(f"Many small cells of molybdenum, {dtype}", ["", "atoms", "per atom", "÷ one large structure"], rows)


def first_call(dtype: str, folder: Path) -> None:
    """From a new process to the first forces."""
    path = folder / "first_call.dp"
    systems.water_model(dtype).save(path)
    output = subprocess.run([sys.executable, "-c", FIRST_CALL, path, dtype], capture_output=True, check=True).stdout
    header = ["import", "load", "tabulate", "compile and evaluate 1,536 atoms", "in all", "CPU time"]
    print_table(f"First call, water, {dtype}", header, [[f"{float(seconds):.2f} s" for seconds in output.split()]])


def main() -> None:
    sections = {run.__name__: run for run in (water, metals, second_order, scaling, many, first_call, accelerator)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    parser.add_argument("--dtype", choices=AGREEMENT, help="by default both")
    parser.add_argument("--keep", type=Path, help="a folder that keeps DeePMD-kit's compressed models between runs")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown section {unknown.pop()}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # DeePMD-kit and `first_call` share the card
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", "a TensorFlow graph")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.sections or sections:
            for dtype in [options.dtype] if options.dtype else AGREEMENT:
                sections[name](dtype, folder)


if __name__ == "__main__":
    main()
