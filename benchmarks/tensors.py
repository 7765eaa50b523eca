"""A published model of water's Wannier centroids beside DeePMD-kit: its values, its Jacobian, and training one."""

import argparse
import functools
import json
import os
import tempfile
from pathlib import Path

import ase
import jax
import numpy as np

from benchmarks import harness, trainer
from gradlib import atomistic

GRAPH = harness.SHARED / "deepmd" / "tensors" / "published_water_dipole.pb"
LIQUID = harness.SHARED / "deepmd" / "data" / "wannier" / "liquid"
FRAMES = {"training": slice(0, 35), "validation": slice(35, 43)}
LABELS = {"kind": "dipole", "selected_types": ["O"]}

# `DeepEval.eval` always computes the derivatives too, as LAMMPS's `compute deeptensor/atom` does. Asking TensorFlow's
# session for the values alone is the fastest route to them.
_IN_DEEPMD = """
import json, sys, timeit, numpy as np
from deepmd.infer import DeepEval
model, given = DeepEval("compressed.pb"), np.load("structure.npz")
arguments, backend = (given["positions"][None], given["cell"][None], given["types"][None]), model.deep_eval
feed = backend._prepare_feed_dict(*arguments, None, None, None)[0]
routes = {
    "DeePMD-kit, values alone": lambda: backend.sess.run("load/o_dipole:0", feed),
    "DeePMD-kit, DeepEval.eval": lambda: model.eval(*arguments)[0, given["types"] == 0],
}
np.save("dipoles.npy", [route().reshape(-1, 3) for route in routes.values()])
print(json.dumps({name: timeit.repeat(route, number=1, repeat=int(sys.argv[1])) for name, route in routes.items()}))
"""


def in_deepmd(peer: Path, folder: Path, atoms: ase.Atoms) -> dict[str, harness.Timing]:
    """Its routes on the graph as `dp compress` leaves it. They must give what we get from that graph."""
    is_oxygen, repeats = atoms.numbers == 8, max(3, 4000 // len(atoms))
    np.savez(folder / "structure.npz", positions=atoms.positions, cell=atoms.cell.array, types=1 - is_oxygen)
    command = [str(peer.resolve() / "bin" / "python"), "-c", _IN_DEEPMD, str(repeats)]
    times = json.loads(harness.call(command, folder, os.environ | trainer.peer_threads()).splitlines()[-1])
    ours = atomistic.load(folder / "compressed.pb").evaluate(atoms).atomic[is_oxygen]
    harness.require_agreement("dipoles", list(np.load(folder / "dipoles.npy")), [ours] * len(times), 1e-9)
    return {name: harness.summary(seconds) for name, seconds in times.items()}


def values(folder: Path, peer: Path | None) -> None:
    model, rows = atomistic.load(GRAPH).tabulated(), []
    if peer:
        command = [str(peer.resolve() / "bin" / "dp"), "compress", "-i", str(GRAPH), "-o", "compressed.pb"]
        harness.call(command, folder, os.environ)
    frame = atomistic.read_frames(LIQUID, model.type_map, **LABELS)[-1]
    for repeats in 1, 2:
        atoms = ase.Atoms(frame.symbols, frame.positions, cell=frame.cell, pbc=True).repeat(repeats)
        atoms.wrap()
        given = model, *jax.device_put((atoms.positions, atoms.cell.array)), model.neighbors(atoms)
        contestants = {
            "evaluate": functools.partial(model.evaluate, atoms),
            "jit(atomic_values)": functools.partial(jax.jit(atomistic.TensorModel.atomic_values), *given),
            "jacobian": functools.partial(model.jacobian, atoms),
        }
        times = harness.race(contestants, repeats=5)
        times |= in_deepmd(peer, folder, atoms) if peer else {}
        for name, time in times.items():
            rows.append([len(atoms), name, time.per(len(atoms)), f"{time.seconds / times['evaluate'].seconds:.1f}"])
    harness.print_table("The published dipole model", ["atoms", "route", "time per atom", "against evaluate"], rows)


def training_input(steps: int) -> dict:
    """The architecture of the published model."""
    descriptor = {"type": "se_e2_a", "sel": [46, 92], "rcut": 6.0, "neuron": [25, 50, 100], "axis_neuron": 8, "seed": 1}
    fitting = {"type": "dipole", "sel_type": [0], "neuron": [100, 100, 100], "seed": 1}
    return trainer.training_input(steps) | {
        "model": {"type_map": ["O", "H"], "descriptor": descriptor, "fitting_net": fitting},
        "loss": {"type": "tensor", "pref": 0, "pref_atomic": 1},
    }


def training(folder: Path, peer: Path | None, steps: int) -> None:
    trainer.write_systems(folder, LIQUID, FRAMES)
    frames, rows = atomistic.read_frames(folder / "validation", ["O", "H"], **LABELS), []
    for name, (seconds, processor_seconds, model) in trainer.trained_by_both(
        folder, training_input(steps), peer
    ).items():
        found = model.evaluate_many([(frame.positions, frame.types, frame.cell) for frame in frames])
        errors = [(each.atomic - frame.atomic)[frame.types == 0] for each, frame in zip(found, frames)]
        rows.append(
            [name, f"{seconds:.0f} s", f"{processor_seconds:.0f} s", f"{np.sqrt(np.mean(np.square(errors))):.5f}"]
        )
    header = ["trainer", "time", "processor time", "error, Å"]
    harness.print_table(f"{steps} steps on frames 0 to 34 of Wannier centroids, tested on 35 to 42", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="an environment that has benchmarks/lammps-requirements.txt")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--only", choices=["values", "training"])
    options = parser.parse_args()
    if not GRAPH.exists():
        print("../shared is absent, so there is no published model to run")
        return
    jax.config.update("jax_enable_x64", True)
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "training":
            values(Path(scratch), options.peer)
        if options.only != "values":
            training(Path(scratch), options.peer, options.steps)


if __name__ == "__main__":
    main()
