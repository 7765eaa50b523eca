"""DeePMD potentials in JAX, on their networks or on tables, with exact derivatives of every order."""

from typing import TYPE_CHECKING, Any

from gradlib.atomistic.diagnostics import Check
from gradlib.atomistic.ensemble import stack
from gradlib.atomistic.evaluation import Evaluation
from gradlib.atomistic.example import demo_model
from gradlib.atomistic.jax_md_adaptor import to_jax_md
from gradlib.atomistic.neighbor_list import Neighbors
from gradlib.atomistic.potential import Potential
from gradlib.atomistic.reading import load
from gradlib.atomistic.training.batch import Batch, Labels
from gradlib.atomistic.training.batches import Batches
from gradlib.atomistic.training.creating import create
from gradlib.atomistic.training.frames import Frame, read_frames

if TYPE_CHECKING:
    from gradlib.atomistic.calculator import Calculator

__all__ = [
    "Batch",
    "Batches",
    "Calculator",
    "Check",
    "Evaluation",
    "Frame",
    "Labels",
    "Neighbors",
    "Potential",
    "create",
    "demo_model",
    "load",
    "read_frames",
    "stack",
    "to_jax_md",
]


def __getattr__(name: str) -> Any:
    if name == "Calculator":  # on first use, because it imports ASE
        from gradlib.atomistic.calculator import Calculator

        return Calculator
    raise AttributeError(f"module 'gradlib.atomistic' has no attribute {name!r}")
