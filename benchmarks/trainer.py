"""`gradlib train` beside DeePMD-kit's TensorFlow trainer: the standard water model, from one input, all included."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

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


def write_systems(folder: Path, source: Path, frames: dict[str, slice]) -> None:
    for name, chosen in frames.items():
        (folder / name / "set.000").mkdir(parents=True)
        for path in source.glob("*.raw"):
            shutil.copyfile(path, folder / name / path.name)
        for path in source.glob("set.000/*.npy"):
            np.save(folder / name / "set.000" / path.name, np.load(path)[chosen])


class Trained(NamedTuple):
    seconds: float
    """From the first command's start to the last one's end."""
    processor_seconds: float
    model: Any


def trained_by_both(folder: Path, entries: dict, peer: Path | None) -> dict[str, Trained]:
    """Runs one input through each trainer, in a folder of its own within `folder`."""

    def trained(place: Path, commands: list[list[str]], variables: dict[str, str], model: str) -> Trained:
        place.mkdir()
        (place / "input.json").write_text(json.dumps(entries))
        before = os.times()
        for command in commands:
            harness.call(command, place, os.environ | variables)
        *_, user, system, elapsed = np.subtract(os.times(), before)
        return Trained(elapsed, user + system, atomistic.load(place / model))

    ours = [[sys.executable, "-m", "gradlib", "train", "input.json", "-o", "model.dp"]]
    checkout = {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    results = {"gradlib": trained(folder / "ours", ours, checkout, "model.dp")}
    if peer:
        dp = str(peer.resolve() / "bin" / "dp")
        theirs = [[dp, "train", "input.json"], [dp, "freeze", "-o", "model.pb"]]
        results["DeePMD-kit, TensorFlow"] = trained(folder / "theirs", theirs, peer_threads(), "model.pb")
    return results


def peer_threads() -> dict[str, str]:
    """The variables that let DeePMD-kit use every core."""
    names = "OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS"
    return dict.fromkeys(names, str(core_count()))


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
        write_systems(folder := Path(scratch), WATER, FRAMES)
        results, rows = trained_by_both(folder, training_input(options.steps), options.peer), []
        for name, (seconds, _, model) in results.items():
            errors = atomistic.Batches(model, atomistic.read_frames(folder / "validation", model.type_map)).rmse(model)
            share = results["gradlib"].seconds / seconds
            rows.append(
                [name, f"{seconds:.0f} s", f"{share:.0%}", f"{errors.forces:.4f}", f"{1e3 * errors.energy:.2f}"]
            )
    header = ["trainer", "time", "gradlib's share of it", "force error, eV/Å", "energy error, meV/atom"]
    harness.print_table(f"{options.steps} steps on frames 0 to 79 of water, tested on 80 to 99", header, rows)


if __name__ == "__main__":
    main()
