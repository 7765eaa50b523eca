"""Potentials in JAX with exact derivatives of every order: DeePMD's, on networks or on tables, and your own.

DeePMD's models of dipoles and polarisabilities run on the same engine.
"""

from typing import TYPE_CHECKING, Any

from gradlib.atomistic._adaptors.jax_md import to_jax_md
from gradlib.atomistic._adaptors.lammps import to_lammps
from gradlib.atomistic._api.ensemble import stack
from gradlib.atomistic._api.frame import Frame
from gradlib.atomistic._api.functions import from_function, neighbor_list
from gradlib.atomistic._api.loading import demo_model, load
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._api.tensor_model import TensorEvaluation, TensorModel
from gradlib.atomistic._engine.forces import Evaluation
from gradlib.atomistic._engine.traced import Check
from gradlib.atomistic._function_model.site import Site
from gradlib.atomistic._neighbors.edges import Edges
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._training.batch import Batch, Labels
from gradlib.atomistic._training.batches import Batches
from gradlib.atomistic._training.creating import create
from gradlib.atomistic._training.frames import read_frames
from gradlib.atomistic._training.train import train

if TYPE_CHECKING:
    from gradlib.atomistic._adaptors.calculator import Calculator

__all__ = [
    "Batch",
    "Batches",
    "Calculator",
    "Check",
    "Edges",
    "Evaluation",
    "Frame",
    "Labels",
    "Neighbors",
    "Potential",
    "Site",
    "TensorEvaluation",
    "TensorModel",
    "create",
    "demo_model",
    "from_function",
    "load",
    "neighbor_list",
    "read_frames",
    "stack",
    "to_jax_md",
    "to_lammps",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "Calculator":  # on first use, because it imports ASE
        from gradlib.atomistic._adaptors.calculator import Calculator

        return Calculator
    raise AttributeError(f"module 'gradlib.atomistic' has no attribute {name!r}")
