"""Write how far a committee of models disagrees on each frame, as DP-GEN's model_devi.out.

STRUCTURES are files that ASE reads, such as a LAMMPS dump, or DeePMD systems.
"""

import argparse

from gradlib._core.files import check_outputs
from gradlib.cli.arguments import add_frames, add_parameters, add_reading, positive_integer, positive_number
from gradlib.cli.models import add_dtype, add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("structures", metavar="STRUCTURES", nargs="+", help="such as a LAMMPS dump or extxyz")
    add_model(parser, "--models", "two or more models", nargs="+", required=True)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write: model_devi.out")
    parser.add_argument(
        "--frequency",
        metavar="N",
        type=positive_integer,
        help="the steps from one frame to the next (default: a LAMMPS dump's own steps, or else 1)",
    )
    parser.add_argument("--atomic", action="store_true", help="add a column for each atom's force deviation")
    for name, what in ("--relative", "force"), ("--relative-v", "virial"):
        about = f"divide {what} deviations by the size of the mean {what}, plus LEVEL"
        parser.add_argument(name, metavar="LEVEL", type=positive_number, help=about)
    add_frames(parser)
    add_reading(parser)
    add_parameters(parser)
    add_dtype(parser)


def run(args: argparse.Namespace) -> None:
    check_outputs([args.output], [*args.models, *args.structures])
    if len(args.models) < 2:
        raise ValueError("--models must name two or more models, but named one")

    from gradlib.cli.evaluating import committee

    committee.run(args)
