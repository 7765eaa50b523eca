"""The processor time of short commands: the first time, and again with their compiled code on disk."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ase
import ase.build
import ase.io
import numpy as np

from benchmarks import harness, trainer

CHECKOUT = Path(__file__).resolve().parents[1]
MODELS = harness.SHARED / "deepmd" / "models"
COMMANDS = {
    "help": "--help",
    "evaluate, tabulated": "evaluate tables.dp molecule.xyz",
    "evaluate, plain": "evaluate water.dp molecule.xyz",
    "train, to the first step": "train input.json -o trained.dp",
}


def write_inputs(folder: Path) -> Path:
    """Writes the files that the commands read, and gives the folder to run them in."""
    trainer.write_systems(folder)
    (work := folder / "work").mkdir()
    (work / "input.json").write_text(json.dumps(trainer.training_input(1000)))
    (work / "water.dp").symlink_to(MODELS / "trained_water.dp")
    ase.build.molecule("H2O").write(work / "molecule.xyz")
    return work


def seconds(words: str, folder: Path, checkout: Path, cache: Path) -> float:
    """The processor time until the command ends, or until the trainer reports its first step."""
    variables = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    variables |= {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": os.pathsep.join([str(checkout), *sys.path[1:]])}
    command, before, lines = [sys.executable, "-m", "gradlib", *words.split()], os.times(), []
    with subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if line.startswith("step 0"):
                process.kill()
                break
        else:
            if process.wait():
                raise SystemExit(f"gradlib {words} failed:\n{''.join(lines)}")
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path, help="a checkout of an earlier version, to time in the same run")
    parser.add_argument("--repeats", type=int, default=3)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_inputs(Path(scratch))
        # Later versions open the files of earlier ones, but not the other way round.
        seconds("tabulate water.dp -o tables.dp", folder, options.before or CHECKOUT, Path(scratch, "cache"))
        for number, (name, words) in enumerate(COMMANDS.items()):
            checkouts, cache = [CHECKOUT, *filter(None, [options.before])], Path(scratch, f"cache{number}")
            first = seconds(words, folder, CHECKOUT, cache)
            times = [[seconds(words, folder, each, cache) for each in checkouts] for _ in range(options.repeats)]
            again, *before = np.min(times, axis=0)
            compared = [text for each in before for text in (f"{each:.2f} s", f"{again / each:.2f}")]
            rows.append([name, f"{first:.2f} s", f"{again:.2f} s", *compared])
    header = ["command", "first", "repeated", *(["earlier version", "repeated over earlier"] if options.before else [])]
    harness.print_table("The commands' start, in processor time", header, rows)


if __name__ == "__main__":
    main()
