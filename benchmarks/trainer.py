"""`gradlib train` beside DeePMD-kit's TensorFlow trainer: the standard water model, from one input, all included."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import harness
from benchmarks.training import CONFIG
from gradlib import atomistic
from gradlib._core.machine import core_count

WATER = harness.SHARED / "deepmd" / "data" / "water"
FRAMES = {"training": slice(0, 80), "validation": slice(80, 100)}


def training_input(steps: int) -> dict:
    data = {f"{name}_data": {"systems": [f"../{name}"], "batch_size": 1} for name in FRAMES}
    return {
        "model": CONFIG | {part: CONFIG[part] | {"seed": 1} for part in ("descriptor", "fitting_net")},
        "learning_rate": {"type": "exp", "start_lr": 5e-3, "stop_lr": 5e-5, "decay_steps": 100},
        "loss": {"type": "ener"},
        "training": {**data, "numb_steps": steps, "seed": 10, "disp_freq": 100, "save_freq": 1000},
    }


def write_systems(folder: Path) -> None:
    for name, chosen in FRAMES.items():
        (folder / name / "set.000").mkdir(parents=True)
        for path in WATER.glob("*.raw"):
            shutil.copyfile(path, folder / name / path.name)
        for path in WATER.glob("set.000/*.npy"):
            np.save(folder / name / "set.000" / path.name, np.load(path)[chosen])


def trained(folder: Path, steps: int, commands: list[list[str]], variables: dict[str, str], model: str) -> list[float]:
    """The seconds from the first command's start to the last one's end, and the errors of the `model` they write."""
    folder.mkdir()
    (folder / "input.json").write_text(json.dumps(training_input(steps)))
    began = time.perf_counter()
    for command in commands:
        harness.call(command, folder, os.environ | variables)
    seconds, result = time.perf_counter() - began, atomistic.load(folder / model)
    frames = atomistic.read_frames(folder.parent / "validation", result.type_map)
    errors = atomistic.Batches(result, frames).rmse(result)
    return [seconds, errors.forces, errors.energy]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="an environment that has benchmarks/lammps-requirements.txt")
    parser.add_argument("--steps", type=int, default=7000)
    options = parser.parse_args()
    if not WATER.is_dir():
        print("../shared is absent, so there is no water to train on")
        return
    jax.config.update("jax_enable_x64", True)
    with tempfile.TemporaryDirectory() as scratch:
        write_systems(folder := Path(scratch))
        ours = [[sys.executable, "-m", "gradlib", "train", "input.json", "-o", "model.dp"]]
        checkout = {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
        results = {"gradlib": trained(folder / "ours", options.steps, ours, checkout, "model.dp")}
        if options.peer:
            dp, cores = str(options.peer.resolve() / "bin" / "dp"), str(core_count())
            threads = {"OMP_NUM_THREADS": cores, "DP_INTRA_OP_PARALLELISM_THREADS": cores}
            threads["DP_INTER_OP_PARALLELISM_THREADS"] = cores
            theirs = [[dp, "train", "input.json"], [dp, "freeze", "-o", "model.pb"]]
            results["DeePMD-kit, TensorFlow"] = trained(folder / "theirs", options.steps, theirs, threads, "model.pb")
    rows = [
        [name, f"{seconds:.0f} s", f"{results['gradlib'][0] / seconds:.0%}", f"{forces:.4f}", f"{1e3 * energy:.2f}"]
        for name, (seconds, forces, energy) in results.items()
    ]
    header = ["trainer", "time", "gradlib's share of it", "force error, eV/Å", "energy error, meV/atom"]
    harness.print_table(f"{options.steps} steps on frames 0 to 79 of water, tested on 80 to 99", header, rows)


if __name__ == "__main__":
    main()
