"""Energies and forces for a structure in NumPy arrays. They are summed in float64, whatever the model's precision."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib.atomistic._engine import by_block, survey
from gradlib.atomistic._engine.sites import Inputs
from gradlib.atomistic._engine.sums import Sums, add_blocks
from gradlib.atomistic._model import tables
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.pairs import COINCIDENT
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._threads import fold_in_parallel
from gradlib.atomistic._tracing import broadcasting

_add_block = by_block.block_jit(add_blocks, donate_argnums=4)
_add_all = jax.jit(broadcasting(add_blocks), static_argnums=0)


class Evaluation(NamedTuple):
    """The result of `Potential.evaluate`, in float64 NumPy values.

    Attributes:
        energy: in eV.
        atomic_energy: [n], in eV.
        forces: [n, 3], in eV/Å.
        virial: [3, 3], in eV. ASE's stress is `-virial / volume`.
    """

    energy: float
    atomic_energy: np.ndarray
    forces: np.ndarray
    virial: np.ndarray


def evaluate(model: Model, structure: Structure, neighbors: ListRecord, fparam: Any, aparam: Any) -> Evaluation:
    """With a list from `building.for_host` that holds. Where the tables would be wrong, it uses the networks."""
    if not (n := len(structure.types)):
        return Evaluation(np.float64(0), np.zeros(0), np.zeros((0, 3)), np.zeros((3, 3)))
    with jax.enable_x64(True):
        inputs = by_block.inputs_on_device(structure, len(neighbors.types), fparam, aparam)
        sums = _sums(model.dense() if tables.is_worn(model) else model, inputs, neighbors)
        if sums.findings.coincident:
            raise ValueError(f"atom {sums.findings.coincident - 1} coincides with another, to within {COINCIDENT:g} Å")
        if sums.findings.beyond_tables:
            sums = _sums(model.dense(), inputs, neighbors)
    survey.warn_if_crowded(model, sums.findings.needed, sums.findings.crowded)
    energies, forces = sums.energies[:n] + model.fitting.offsets(np.float64, np)[structure.types], -sums.by_position[:n]
    by_block.require_finite(model, energies, forces)
    return Evaluation(energies.sum(), energies, forces, (sums.virial + sums.virial.T) / 2)


def _sums(model: Model, inputs: Inputs, neighbors: ListRecord) -> Sums:
    def nothing() -> Sums:
        n = len(inputs.positions)
        return Sums(np.zeros(n), np.zeros((n, 3)), None, np.zeros((3, 3)), survey.no_findings(model))

    if not isinstance(neighbors.blocks.index, np.ndarray):
        return jax.device_get(_add_all(neighbors.layout, model, inputs, neighbors.blocks, nothing()))
    blocks = by_block.each_alone(neighbors.blocks)
    add = by_block.compile_for(_add_block, neighbors.layout, model, inputs, blocks[0], nothing())
    return functools.reduce(_joined, jax.device_get(fold_in_parallel(add, blocks, nothing)))


def _joined(first: Sums, second: Sums) -> Sums:
    findings = jax.tree.map(np.maximum, first.findings, second.findings)
    return jax.tree.map(np.add, first, second)._replace(findings=findings)
