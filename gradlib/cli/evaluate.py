"""Compute the energy, forces and stress of structures, and optionally their Hessians.

A tensor model gives dipoles or polarisabilities instead, and optionally their Jacobians.
STRUCTURES are files that ASE reads, or DeePMD systems. Units are Å and eV, and frames are counted from 0.
"""

import argparse
from pathlib import Path

from gradlib._core.files import check_outputs
from gradlib.cli.arguments import add_frames, add_parameters, add_reading
from gradlib.cli.models import add_dtype, add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "structures", metavar="STRUCTURES", nargs="+", help="such as extxyz, POSCAR, CIF or LAMMPS data"
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="write the structures and results here, as extended XYZ")
    parser.add_argument(
        "--hessian",
        metavar="FILE",
        help="write Hessians, [3n, 3n] in eV/Å²: .npy for one frame, or .npz with an array for each",
    )
    parser.add_argument(
        "--jacobian",
        metavar="FILE",
        help="write a tensor model's derivatives, [3, n, 3] or [3, 3, n, 3]: .npy or .npz, as for --hessian",
    )
    add_frames(parser)
    add_reading(parser)
    add_parameters(parser)
    add_dtype(parser)


def run(args: argparse.Namespace) -> None:
    outputs = [path for path in (args.output, args.hessian, args.jacobian) if path is not None]
    check_outputs(outputs, [args.model, *args.structures])
    if args.output and Path(args.output.lower().removesuffix(".gz")).suffix not in ("", ".xyz", ".extxyz"):
        raise ValueError(f"--output is extended XYZ, so it must end in .xyz or .extxyz, but was {args.output}")
    for name in "hessian", "jacobian":
        if (path := getattr(args, name)) and not path.lower().endswith((".npy", ".npz")):
            raise ValueError(f"--{name} must end in .npy or .npz, but was {path}")

    import jax

    from gradlib.cli.evaluating import job

    with jax.enable_x64(True):
        job.run(args)
