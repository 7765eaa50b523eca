"""DeePMD potentials in JAX, on their networks or on tables, with exact derivatives of every order."""

from gradlib.atomistic.diagnostics import Check
from gradlib.atomistic.ensemble import stack
from gradlib.atomistic.evaluation import Evaluation
from gradlib.atomistic.neighbor_list import Neighbors
from gradlib.atomistic.potential import Potential
from gradlib.atomistic.reading import load

__all__ = ["Check", "Evaluation", "Neighbors", "Potential", "load", "stack"]
