"""Compute the energy, forces and stress of structures, and optionally their Hessians.

STRUCTURES are files that ASE reads, or DeePMD systems. Units are Å and eV, and frames are counted from 0.
"""

import argparse
from pathlib import Path

from gradlib.cli.arguments import check_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a DeePMD model: .dp, .yaml, .pth, .pt or .pb")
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
        "--frames",
        metavar="SLICE",
        type=_frame_slice,
        default=slice(None),
        help="the frames to take from each file, as in Python: 0, -1, 10:20 or ::100 (default: all)",
    )
    parser.add_argument("--format", help="ASE's or dpdata's name for the files' format, if it is not recognised")
    parser.add_argument(
        "--elements", metavar="SYMBOL", nargs="+", help="the elements of types 1, 2, ..., if a file only numbers them"
    )
    parser.add_argument(
        "--fparam", metavar="X", type=float, nargs="+", help="frame parameters (default: each frame's own fparam)"
    )
    parser.add_argument(
        "--aparam",
        metavar="X",
        type=float,
        nargs="+",
        help="atom parameters, the same for every atom (default: each frame's own aparam)",
    )
    parser.add_argument("--dtype", choices=["float32", "float64"], help="the precision (default: the model's)")


def run(args: argparse.Namespace) -> None:
    outputs = [path for path in (args.output, args.hessian) if path is not None]
    check_outputs(outputs, [args.model, *args.structures])
    if args.output and Path(args.output.lower().removesuffix(".gz")).suffix not in ("", ".xyz", ".extxyz"):
        raise ValueError(f"--output is extended XYZ, so it must end in .xyz or .extxyz, but was {args.output}")
    if args.hessian and not args.hessian.lower().endswith((".npy", ".npz")):
        raise ValueError(f"--hessian must end in .npy or .npz, but was {args.hessian}")

    import jax

    from gradlib.cli.evaluating import job

    with jax.enable_x64(True):
        job.run(args)


def _frame_slice(text: str) -> slice:
    try:
        if ":" not in text:
            return slice(int(text), int(text) + 1 or None)
        chosen = slice(*(int(part) if part else None for part in text.split(":")))
        chosen.indices(1)  # refuses a step of 0
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"must be a number or START:STOP:STEP, but was {text!r}") from None
    return chosen
