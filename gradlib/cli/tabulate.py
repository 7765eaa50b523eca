"""Replace a model's embedding networks by tables, and report their size and accuracy.

The new file keeps the networks, so DeePMD-kit opens it too. A compressed graph keeps the tables that it has.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gradlib._core.files import check_outputs
from gradlib.cli import console
from gradlib.cli.arguments import positive_number
from gradlib.cli.models import add_model, load_model

if TYPE_CHECKING:
    from gradlib.atomistic import Potential, TensorModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the file to write: .dp or .yaml")
    parser.add_argument(
        "--tol",
        type=positive_number,
        help="the largest relative error of value, slope and curvature (default: 1e-7, or 1e-5 for a float32 model)",
    )
    parser.add_argument(
        "--min-distance",
        metavar="R",
        type=positive_number,
        help="the shortest distance between atoms to cover, in Å (default: 0.1, or that of the model's present tables)",
    )


def run(args: argparse.Namespace) -> None:
    check_outputs([args.output], [args.model])
    if (ending := Path(args.output.lower().removesuffix(".gz")).suffix) in (".pb", ".pth", ".pt"):
        raise ValueError(
            f"cannot write {args.output}: write a .dp file, from which `dp convert-backend` makes {ending}"
        )

    import jax

    with jax.enable_x64(True):
        model = load_model(args.model, args)
        with console.working_on(args.model), console.progress("tabulating") as report:
            model = model.tabulated(args.tol, args.min_distance, progress=report)
        model.save(args.output)
        print(f"{args.model}: {console.describe(model)} from {model.min_distance:.4g} Å\n")
        _print_tables(model)
    print(f"Wrote {args.output}")


def _print_tables(model: "Potential | TensorModel") -> None:
    tables = model.tables
    sizes = [table.knots.nbytes + table.coefficients.nbytes for table in tables.values()]
    rows = [
        [name, table.rows, table.width, _size(size), *([f"{e:.1e}" for e in table.error or ()] or "---")]
        for (name, table), size in zip(tables.items(), sizes)
    ]
    console.print_table(["network", "rows", "width", "size", "value error", "slope error", "curvature error"], rows)
    print(f"\nIn all, {sum(table.rows for table in tables.values())} rows and {_size(sum(sizes))}.", end=" ")
    print("Each error is relative to that quantity's size.")


def _size(size: int) -> str:
    return f"{size / 2**10:.1f} KiB" if size < 2**20 else f"{size / 2**20:.1f} MiB"
