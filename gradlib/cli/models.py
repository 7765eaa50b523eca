"""How every command names and loads its models."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradlib.atomistic import Potential


def add_model(parser: argparse.ArgumentParser, name: str = "model", about: str = "a DeePMD model", **how: Any) -> None:
    parser.add_argument(name, metavar="MODEL", help=f"{about}: .dp, .yaml, .pth, .pt or .pb", **how)


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=["float32", "float64"], help="the precision (default: the model's)")


def load_model(path: str, args: argparse.Namespace) -> "Potential":
    """Loads a model in its own precision, unless `--dtype` gives another."""
    import jax

    from gradlib import atomistic

    with jax.enable_x64(True):
        return atomistic.load(path, getattr(args, "dtype", None))
