"""Energies and forces for structures in NumPy arrays. They are summed in float64, whatever the model's precision."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from gradlib.atomistic._engine import by_block, survey
from gradlib.atomistic._engine.forms import can_pool, forms
from gradlib.atomistic._engine.sites import Inputs
from gradlib.atomistic._engine.sums import Sums, add_blocks
from gradlib.atomistic._model.model import Model, bulk, needs_of
from gradlib.atomistic._neighbors import building, staleness
from gradlib.atomistic._neighbors.building import Search
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._runtime.threads import fold_in_parallel
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.atomistic._runtime.tuning import tuning

Shares = Literal["centre", "neighbor"] | None
"""Who gets each term of the virial, if it is wanted atom by atom."""

_LEAST_CUT = 4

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


class Evaluator:
    """Evaluates one structure after another, and keeps its list for as long as that holds."""

    def __init__(self, model: Model, skin: float) -> None:
        self._model, self._skin = model, skin
        self._neighbors: ListRecord | None = None

    def __call__(self, structure: Structure, fparam: Any, aparam: Any) -> Evaluation:
        return result(*self._alone(structure, fparam, aparam, None))

    def with_atomic_virials(self, structure: Structure, fparam: Any, aparam: Any) -> tuple[Evaluation, np.ndarray]:
        energies, forces, virials = self._alone(structure, fparam, aparam, "neighbor")
        return result(energies, forces, virials.sum(0)), virials

    def _alone(
        self, structure: Structure, fparam: Any, aparam: Any, shares: Shares
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if not len(structure.types):
            return np.zeros(0), np.zeros((0, 3)), np.zeros((0, 3, 3) if shares else (3, 3))
        search = functools.partial(building.search_for_host, structure, needs_of(self._model), self._skin)
        return self.totals(structure, fparam, aparam, functools.cache(search), shares)

    def totals(
        self, structure: Structure, fparam: Any, aparam: Any, search: Callable[[], Search], shares: Shares
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The atomic energies, the forces, and the virial or its `shares`.

        It tries the fastest way, and goes again if the survey finds that that way was not right for this structure.
        """
        with jax.enable_x64(True):
            (form, *slower), crowded = forms(self._model), False
            while True:
                neighbors = self._list_for(form, crowded, structure, search)
                sums = _sums(form, by_block.inputs_on_device(structure, neighbors, fparam, aparam), neighbors, shares)
                needed, crowded, beyond_tables, coincident = survey.Findings.of(sums.findings)
                if coincident:
                    raise survey.too_close(form, f"atom {coincident - 1}")
                if beyond_tables:
                    form, *slower = slower
                elif can_pool(form, crowded) or not neighbors.layout.is_pooled:
                    break
        survey.warn_if_crowded(self._model, needed, crowded)
        survey.warn_if_on_tangents(self._model, form)
        n, offsets = len(structure.types), self._model.fitting.offsets(np.float64, np)
        energies, forces = sums.energies[:n] + offsets[structure.types], -sums.by_position[:n]
        by_block.require_finite(self._model, energies, forces)
        return energies, forces, sums.atomic_virials[:n] if shares == "neighbor" else sums.virial

    def _list_for(self, form: Model, crowded: bool, structure: Structure, search: Callable[[], Search]) -> ListRecord:
        """Pooled slots are fewer, compile faster, and have one shape whatever the elements."""
        kept, pooled = self._neighbors, can_pool(form, crowded)
        if kept is None or (kept.layout.is_pooled and not pooled) or not staleness.serves(kept, structure):
            if pooled:
                pooled = can_pool(form, survey.crowding(form, search().counts(0.0), structure.types)[1])
            kept = self._neighbors = building.for_host(search(), self._skin, pooled=pooled)
        return kept


def result(energies: np.ndarray, forces: np.ndarray, virial: np.ndarray) -> Evaluation:
    return Evaluation(energies.sum(), energies, forces, (virial + virial.T) / 2)


def heat_flux(energies: np.ndarray, virials: np.ndarray, velocities: np.ndarray, masses: np.ndarray) -> np.ndarray:
    carried = (energies + masses * (velocities**2).sum(1) / 2) @ velocities
    return carried + np.einsum("ja,jab->b", velocities, virials)


def no_sums(model: Model, atoms: int, shares: Shares = None) -> Sums:
    virial = np.zeros((atoms, 3, 3) if shares else (3, 3))
    sums = Sums(np.zeros(atoms), np.zeros((atoms, 3)), findings=survey.no_findings(model))
    return sums._replace(atomic_virials=virial) if shares == "neighbor" else sums._replace(virial=virial)


def _sums(model: Model, inputs: Inputs, neighbors: ListRecord, shares: Shares) -> Sums:
    nothing = functools.partial(no_sums, model, len(inputs.positions), shares)
    if not isinstance(neighbors.blocks.index, np.ndarray):
        return jax.device_get(_add_all(neighbors.layout, model, inputs, neighbors.blocks, nothing()))
    size = neighbors.blocks.atoms.shape[1]
    size = size if model.is_tabulated else math.gcd(size, tuning().shared_block_on_networks)
    size = math.gcd(size, max(_LEAST_CUT, tuning().shared_blocks[-1] // bulk(model)))
    while True:
        blocks = [
            each for each in by_block.each_alone(neighbors.blocks, size) if each.atoms[0, 0] < len(neighbors.types)
        ]
        add = by_block.Compiled(_add_block, neighbors.layout, model, inputs, blocks[0], nothing())
        if (excess := add.scratch_bytes / tuning().most_scratch) <= 1 or size <= _LEAST_CUT:
            break
        size = math.gcd(size, 2 ** int(math.log2(max(_LEAST_CUT, size / excess))))
    return functools.reduce(_joined, jax.device_get(fold_in_parallel(add, blocks, nothing)))


def _joined(first: Sums, second: Sums) -> Sums:
    return jax.tree.map(np.add, first, second)._replace(findings=np.maximum(first.findings, second.findings))
