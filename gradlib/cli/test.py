"""Compare a model with labelled data: its errors for each system and in all, and a parity plot.

DATA are DeePMD systems, folders or HDF5 files of them, or files that ASE reads. Each such file is one system.
"""

import argparse
from pathlib import Path

from gradlib._core.files import check_outputs
from gradlib.cli.arguments import add_keys, add_reading
from gradlib.cli.models import add_dtype, add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("data", metavar="DATA", nargs="+", help="structures with the labels that the model gives")
    parser.add_argument(
        "-o",
        "--plot",
        metavar="FILE",
        default="parity.png",
        help="the parity plot: .png, .pdf or .svg (default: parity.png)",
    )
    parser.add_argument("--hessians", action="store_true", help="compare Hessians too, where the data has them")
    add_keys(parser)
    add_reading(parser)
    add_dtype(parser)


def run(args: argparse.Namespace) -> None:
    check_outputs([args.plot], [args.model, *args.data])
    if Path(args.plot).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--plot must end in .png, .pdf or .svg, but was {args.plot}")

    from gradlib.cli.evaluating import comparing

    comparing.run(args)
