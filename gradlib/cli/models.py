"""How every command names and loads its models."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradlib.atomistic import Potential, TensorModel


def add_model(parser: argparse.ArgumentParser, name: str = "model", about: str = "a DeePMD model", **how: Any) -> None:
    parser.add_argument(name, metavar="MODEL", help=f"{about}: .dp, .yaml, .pth, .pt or .pb", **how)


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=["float32", "float64"], help="the precision (default: the model's)")


def load_model(path: str, args: argparse.Namespace) -> "Potential | TensorModel":
    """Loads a model in its own precision, unless `--dtype` gives another."""
    import jax

    from gradlib import atomistic

    with jax.enable_x64(True):
        return atomistic.load(path, getattr(args, "dtype", None))


def load_potential(path: str, args: argparse.Namespace) -> "Potential":
    """`load_model`, for a command that needs an energy."""
    from gradlib.atomistic import TensorModel

    if isinstance(model := load_model(path, args), TensorModel):
        raise ValueError(
            f"{path} is a {model.kind} model, but this needs an energy model; "
            "the commands evaluate, test, tabulate and train take it"
        )
    return model
