"""Train a model as a DeePMD input says, and write it tabulated.

The learning curve (lcurve.out and lcurve.png) and the checkpoints go where the input says, by default to this folder.
"""

import argparse
import os
import sys

from gradlib.cli import console
from gradlib.cli.arguments import add_keys, positive_integer
from gradlib.cli.models import add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT", help="DeePMD-kit's input.json, or the same as .yaml")
    parser.add_argument("-o", "--output", metavar="MODEL", required=True, help="the file to write: .dp or .yaml")
    add_model(parser, "--finetune", "a model to start from, after refitting its offsets")
    parser.add_argument("--restart", action="store_true", help="continue from the last checkpoint, if there is one")
    add_keys(parser)
    parser.add_argument(
        "--hessian-atoms",
        metavar="N",
        type=positive_integer,
        default=2,
        help="the number of atoms whose rows of a Hessian label each step uses (default: 2)",
    )


def run(args: argparse.Namespace) -> None:
    from gradlib import atomistic
    from gradlib._core.memory import keep_freed_memory

    keep_freed_memory()
    options = {
        "finetune": args.finetune,
        "keys": dict(args.keys),
        "restart": args.restart,
        "hessian_atoms": args.hessian_atoms,
    }
    with console.progress("steps") as progress:
        model = atomistic.train(args.input, args.output, progress=progress, report=_show, **options)
    print(f"Wrote {args.output}: {console.describe(model)}")


def _show(row: dict[str, float]) -> None:
    from tqdm import tqdm

    errors = "  ".join(f"{name} {value:.2e}" for name, value in row.items() if name != "step")
    try:
        tqdm.write(f"step {row['step']}  {errors}")
        sys.stdout.flush()
    except BrokenPipeError:  # a reader that has left, such as `head`, must not end the run
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
