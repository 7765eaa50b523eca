"""dpa4c and se_atten with attention, beside each of DeePMD-kit's routes on a CPU: `python -m benchmarks.descriptors`.

The weights are random. DeePMD-kit takes minutes to compile its routes, so `--folder` keeps them for the next run.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import ase.data
import jax
import numpy as np

from benchmarks import peer_models, systems
from benchmarks.evaluate import forces, product
from benchmarks.harness import print_table, race, require_agreement
from benchmarks.large_systems import AGREEMENT
from gradlib import atomistic

ELEMENTS = ase.data.chemical_symbols[1:119]
ATTENTION = {"type": "se_atten_v2", "sel": 120, "neuron": [25, 50, 100], "axis_neuron": 16, "attn_layer": 2}
SILU = {"neuron": [256] * 3, "activation_function": "silu", "resnet_dt": False}
NEO = {"type_map": ELEMENTS, "descriptor": {"type": "dpa4c", "channels": 64}, "fitting_net": SILU}
DPA1 = {"type_map": ["O", "H"], "descriptor": ATTENTION, "fitting_net": {"neuron": [240] * 3}}
# Each with its dtype, its copies of the water box, and the endings of the files that DeePMD-kit runs it from. There,
# dpa4c takes over 18 GB to export as .pte and needs CUDA to compress. Attention as .pt2 takes eight times as long as
# .pth, and over 24 GB for four boxes.
CASES = {
    "dpa4c Neo": (NEO, "float32", (2, 2, 1), (".pt2",)),
    "se_atten, 2 layers": (DPA1, "float64", 1, (".pth", ".compressed.pth")),
}
MANY_TYPES = {
    "dpa4c Neo": NEO,
    "se_atten_v2, 2 layers": DPA1 | {"type_map": ELEMENTS},
    "se_atten, concat": DPA1 | {"type_map": ELEMENTS, "descriptor": ATTENTION | {"type": "se_atten"}},
}


def water(type_map: list[str], copies: int | tuple[int, int, int]) -> systems.Structure:
    positions, types, cell = systems.water_box(copies)
    return positions, np.array([type_map.index("O"), type_map.index("H")])[types], cell


def created(config: dict, dtype: str | None) -> atomistic.Potential:
    positions, types, cell = systems.water_box()
    atoms = ase.Atoms(np.array(["O", "H"])[types], positions, cell=cell, pbc=True, info={"energy": 0.0})
    atoms.arrays["forces"] = np.zeros_like(positions)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the frames hold no")
        return atomistic.create(config, atomistic.read_frames([atoms], ["O", "H"]), key=jax.random.key(0), dtype=dtype)


def routes(model: atomistic.Potential, stem: Path, endings: tuple[str, ...]) -> dict[str, str]:
    """The files that DeePMD-kit can make of `model` here."""
    model.save(saved := f"{stem}.dp")
    for ending in endings:
        command = ["convert-backend", saved, f"{stem}{ending}"]
        if ending.startswith(".compressed"):
            command = ["--pt", "compress", "-i", f"{stem}.pth", "-o", f"{stem}{ending}"]
        if not Path(f"{stem}{ending}").exists():
            done = subprocess.run([sys.executable, "-m", "deepmd", *command], capture_output=True, cwd=stem.parent)
            if done.returncode:
                print(f"no {stem.name}{ending}: {done.stderr.decode().splitlines()[-1]}", file=sys.stderr)
    return {ending: f"{stem}{ending}" for ending in endings if Path(f"{stem}{ending}").exists()}


def against_deepmd(folder: Path) -> None:
    rows = []
    for name, (config, dtype, copies, endings) in CASES.items():
        model, structure = created(config, dtype), water(config["type_map"], copies)
        fast, atoms = model.tabulated(), len(structure[0])
        runs = {"gradlib": lambda fast=fast, structure=structure: fast.evaluate(*structure).forces}
        for ending, path in routes(model, folder / config["descriptor"]["type"], endings).items():
            peer = peer_models.with_search(path)
            runs[ending] = lambda peer=peer, structure=structure: peer(structure)[1]
            require_agreement(f"{name}, {ending}", runs[ending](), model.evaluate(*structure).forces, AGREEMENT[dtype])
        times = race(runs, repeats=5)
        rows += [
            [name, dtype, atoms, key, each.per(atoms), f"{each.seconds / times['gradlib'].seconds:.2f}"]
            for key, each in times.items()
        ]
    print_table(
        "Forces with the neighbour search, per atom", ["model", "dtype", "atoms", "route", "time", "ratio"], rows
    )


def products(folder: Path) -> None:
    rows = []
    for name, (config, dtype, *_) in CASES.items():
        model, (positions, types, cell) = created(config, dtype).tabulated(), water(config["type_map"], (2, 1, 1))
        arguments = model, positions.astype(dtype), cell.astype(dtype), model.neighbors(positions, types, cell)
        first, second = jax.jit(forces), jax.jit(product)
        runs = {"forces": lambda a=arguments, f=first: f(*a), "product": lambda a=arguments, f=second: f(*a, a[1])}
        times = race(runs, repeats=15)
        ratio = times["product"].seconds / times["forces"].seconds
        rows.append([name, *(each.per(len(types)) for each in times.values()), f"{ratio:.2f}"])
    print_table("A Hessian-vector product, per atom", ["model", "forces", "product", "ratio"], rows)


def many_types(folder: Path) -> None:
    rows = []
    for name, config in MANY_TYPES.items():
        created(config, None).save(path := folder / "many_types.dp")
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-m", __spec__.name, "--first-call", path], text=True)
        rows.append([name, f"{time.perf_counter() - start:.1f} s", f"{int(peak) / 2**20:.2f} GiB"])
    print_table("118 types: a new process that loads, tabulates and evaluates", ["model", "time", "memory"], rows)


def first_call(path: str) -> None:
    positions, _, cell = systems.water_box()
    atomistic.load(path).tabulated().evaluate(positions, np.arange(len(positions)) % len(ELEMENTS), cell)
    # getrusage would give the peak of the process that started this one.
    print(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    sections = {section.__name__: section for section in (against_deepmd, products, many_types)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; by default all")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if args.first_call:
        return first_call(args.first_call)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.sections or sections:
            sections[name]((args.folder or Path(scratch)).resolve())


if __name__ == "__main__":
    main()
