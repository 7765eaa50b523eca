"""Write a model as a file for LAMMPS's `pair_style mliap unified FILE 0`.

LAMMPS needs its packages ML-IAP and PYTHON, and gradlib in that Python. The script may use any units but lj.
FILE.in is written too, and a script may include it in place of the pair_style line.
"""

import argparse
import re

from gradlib._core.files import check_outputs
from gradlib.cli import console
from gradlib.cli.models import add_dtype, add_model, load_potential


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write, such as model.pkl")
    parser.add_argument("--fparam", metavar="X", type=float, nargs="+", help="frame parameters (default: the model's)")
    parser.add_argument("--aparam", metavar="X", type=float, nargs="+", help="atom parameters, the same for every atom")
    add_dtype(parser)


def run(args: argparse.Namespace) -> None:
    check_outputs([args.output, f"{args.output}.in"], [args.model])

    from gradlib import atomistic

    model = load_potential(args.model, args)
    atomistic.to_lammps(model, fparam=args.fparam, aparam=args.aparam).pickle(args.output)
    print(f"{args.model}: {console.describe(model)}")
    if not model.is_tabulated:
        print("Most models run several times as fast after `gradlib tabulate`.")
    print(f"Wrote {args.output} and {args.output}.in.")
    print("In LAMMPS, name the element of each of your atom types, in their order:\n")
    print(f"pair_style mliap unified {_quoted(args.output)} 0\npair_coeff * * {' '.join(model.type_map)}")


def _quoted(path: str) -> str:
    """The path as one word of a LAMMPS script, whose rules for quotes are not the shell's."""
    return f'"""{path}"""' if re.search(r"[\s#$'\"]", path) else path
