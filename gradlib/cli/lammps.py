"""Write a model as a file for LAMMPS's `pair_style mliap unified FILE 0`.

LAMMPS needs its packages ML-IAP and PYTHON, and gradlib in that Python. The script must say `units metal`.
"""

import argparse
import shlex

from gradlib.cli import console
from gradlib.cli.arguments import check_outputs
from gradlib.cli.models import add_dtype, add_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write, such as model.pkl")
    parser.add_argument("--fparam", metavar="X", type=float, nargs="+", help="frame parameters (default: the model's)")
    parser.add_argument("--aparam", metavar="X", type=float, nargs="+", help="atom parameters, the same for every atom")
    add_dtype(parser)


def run(args: argparse.Namespace) -> None:
    check_outputs([args.output], [args.model])

    from gradlib import atomistic

    model = load_model(args.model, args)
    atomistic.to_lammps(model, fparam=args.fparam, aparam=args.aparam).pickle(args.output)
    print(f"{args.model}: {console.describe(model)}")
    if not model.is_tabulated:
        print("Most models run several times as fast after `gradlib tabulate`.")
    print(f"Wrote {args.output}. In LAMMPS, name the element of each of your atom types, in their order:\n")
    print(
        f"units metal\npair_style mliap unified {shlex.quote(args.output)} 0\npair_coeff * * {' '.join(model.type_map)}"
    )
