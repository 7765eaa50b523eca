"""Compute a crystal's exact phonons and thermal properties, and write files for phonopy and phono3py.

STRUCTURE is a relaxed unit cell, in a file that ASE reads. It needs phonopy: pip install "gradlib[phonons]".
"""

import argparse
import importlib.util
from pathlib import Path

from gradlib._core.files import check_outputs
from gradlib.cli.arguments import add_parameters, add_reading, positive_integer, positive_number
from gradlib.cli.models import add_dtype, add_model

FILES = {
    2: ("phonopy.yaml", "FORCE_CONSTANTS", "band.yaml", "total_dos.dat", "thermal_properties.yaml", "phonons.png"),
    3: ("phono3py.yaml", "fc2.hdf5", "fc3.hdf5"),
}
"""Those that each order adds."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("structure", metavar="STRUCTURE", help="such as POSCAR, CIF, extxyz or LAMMPS data")
    parser.add_argument(
        "--supercell",
        metavar=("A", "B", "C"),
        type=positive_integer,
        nargs=3,
        help="the copies of the cell in the files for phonopy and phono3py (default: the fewest that give 0.01 THz)",
    )
    parser.add_argument("-o", "--output", metavar="FOLDER", required=True, help="where to write; it is made if need be")
    parser.add_argument(
        "--order", type=int, choices=[2, 3], default=2, help="3 adds the third order, for phono3py (default: 2)"
    )
    parser.add_argument(
        "--mesh",
        metavar=("A", "B", "C"),
        type=positive_integer,
        nargs=3,
        help="the wave vectors for the density of states, along the primitive cell's axes (default: by its size)",
    )
    parser.add_argument(
        "--symprec",
        metavar="DISTANCE",
        type=positive_number,
        default=1e-3,
        help="a symmetry that holds to within this many Å is made exact (default: 0.001)",
    )
    parser.add_argument("--frame", type=int, default=-1, help="the frame to take, counted from 0 (default: the last)")
    add_reading(parser)
    add_parameters(parser)
    add_dtype(parser)


def run(args: argparse.Namespace) -> None:
    folder = Path(args.output)
    paths = {name: folder / name for order in range(2, args.order + 1) for name in FILES[order]}
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"cannot write into {args.output}: it is a file, and --output must name a folder")
    check_outputs(list(paths.values()) if folder.exists() else [folder], [args.model, args.structure])
    if others := [name for name in FILES[3] if name not in paths and (folder / name).exists()]:
        raise ValueError(
            f"cannot write into {args.output}: its {others[0]} would no longer belong with the rest; "
            "give --order 3, or choose another folder"
        )
    if importlib.util.find_spec("phonopy") is None:
        raise ValueError('this command needs phonopy, which the extra "phonons" has: pip install "gradlib[phonons]"')

    import jax

    from gradlib.cli import phonons_job

    with jax.enable_x64(True):
        phonons_job.run(args, paths)
