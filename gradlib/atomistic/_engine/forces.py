"""Energies and forces on the host. They are summed in float64, whatever the model's precision."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from gradlib.atomistic._engine import diagnostics
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Run, Runner, block_jit, require_finite
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._engine.sources import BlockSource, GivenPairs, ListSource, MoleculeSource, PairSource
from gradlib.atomistic._engine.sums import Sums, add_blocks
from gradlib.atomistic._neighbors import building, shapes, staleness
from gradlib.atomistic._neighbors.building import Search
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._runtime.tracing import broadcasting

Virial = Literal["total", "by centre", "by neighbor"] | None
"""Whether the virial is wanted, and if it is wanted for each atom, which atom of a pair gets the pair's term."""

_NEAR_REST = 0.01  # the largest force in eV/Å, or virial in eV for each atom
_BY_SYMMETRY = 1e-7  # a force below this is taken to be zero, as in a perfect crystal

_add_block = block_jit(add_blocks, donate_argnums=4)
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
    """Evaluates one structure after another, and keeps its neighbour list for as long as that is valid.

    With an `order` of 0, `totals` computes no gradient.
    """

    def __init__(self, model: LocalModel, skin: float = 0.0, order: int = 1) -> None:
        self._model, self._skin, self._order, self._runner = model, skin, order, Runner(model)
        self._neighbors: ListRecord | None = None
        self._has_seen_others = False

    def __call__(self, structure: Structure) -> Evaluation:
        return self._smooth_near_rest(structure, "total")[0]

    def with_atomic_virials(self, structure: Structure) -> tuple[Evaluation, np.ndarray]:
        return self._smooth_near_rest(structure, "by neighbor")

    def _smooth_near_rest(self, structure: Structure, virial: Virial) -> tuple[Evaluation, np.ndarray]:
        """Near a minimum, a line search compares energies that differ by less than the fastest variant's noise."""
        energies, gradient, virials = self.totals(structure, virial)
        found = evaluation(energies, gradient, virials.reshape(-1, 3, 3).sum(0))
        if not len(energies) or not (fastest := self._runner.fastest).has_noise:
            return found, virials
        force = np.abs(gradient).max()
        residual = force if force > _BY_SYMMETRY else np.abs(found.virial).max() / len(energies)
        if self._runner is not fastest:
            self._runner = self._runner if residual < 10 * _NEAR_REST else fastest
        elif _BY_SYMMETRY < residual < _NEAR_REST:
            self._runner = fastest.without_noise
            return self._smooth_near_rest(structure, virial)
        return found, virials

    def totals(self, structure: Structure, virial: Virial, search: Search | None = None) -> tuple[Any, Any, Any]:
        """The atomic values, the gradient of their sum in the positions, and the virial."""
        model, n = self._model, len(structure.types)
        searched = functools.cache(lambda: search or building.search_for_host(structure, model.list_spec, self._skin))
        parts: list[Sums] = []
        centres = self._centres(structure)

        def compute(run: Run[BlockSource], atoms: np.ndarray) -> np.ndarray:
            source = run.source
            start = functools.partial(no_sums, model, len(source.inputs.positions), virial, self._order)
            is_retry = len(atoms) < len(centres)
            if not isinstance(source, ListSource) or isinstance(source.blocks.index, np.ndarray) or is_retry:
                parts.append(run.fold(_add_block, atoms, start))
            else:  # the list is on a GPU, which takes all blocks in one call
                with jax.enable_x64(True):
                    parts.append(
                        jax.device_get(_add_all(source.layout, run.model, source.inputs, source.blocks, start()))
                    )
            return parts[-1].diagnostics

        self._runner.with_retries(centres, lambda pooled: self._source(structure, searched, pooled), compute)
        sums = functools.reduce(functools.partial(jax.tree.map, np.add), parts or [no_sums(model, n, virial)])
        values = sums.values[:n] + model.offsets()[structure.types]
        gradient = sums.by_position[:n] if self._order else np.zeros(0)
        require_finite(model, values, gradient)
        return values, gradient, sums.atomic_virials[:n] if virial == "by neighbor" else sums.virial

    def _centres(self, structure: Structure) -> np.ndarray:
        """The atoms that have a value."""
        is_valueless = np.array(self._model.valueless_types or [False] * len(self._model.type_map))
        return np.flatnonzero(~is_valueless[structure.types])

    def _source(self, structure: Structure, searched: Callable[[], Search], pooled: bool) -> BlockSource:
        kept, spec = self._neighbors, self._model.list_spec
        if MoleculeSource.takes(structure):
            return MoleculeSource(structure, spec, pooled=pooled)
        if kept is None or (kept.layout.is_pooled and not pooled) or not staleness.can_reuse(kept, structure):
            if pooled and spec.has_sel_by_type:  # or the first run would compile for slots that cannot be used
                pooled = not diagnostics.compare_with_sel(spec, searched().counts(0.0), structure.types, np)[1].any()
            widths = self._widths_for_many(structure, searched().most(self._skin, pooled=pooled))
            kept = self._neighbors = building.for_host(
                searched(), self._skin, pooled=pooled, widths=widths, centres=self._centres(structure)
            )
        return ListSource(structure, kept)

    def _widths_for_many(self, structure: Structure, needed: np.ndarray) -> Any:
        """Slots that other structures can share, or None in dynamics, where one structure repays its own."""
        kept, n = self._neighbors, len(structure.types)
        self._has_seen_others |= kept is not None and not staleness.has_atoms_of(kept, structure)
        if self._skin and not self._has_seen_others:
            return None
        roomy = shapes.slots_for_many(self._model.list_spec, needed, n, self._skin)
        if kept is None or len(kept.types) != shapes.host_length(n) or np.shape(kept.layout.widths) != needed.shape:
            return roomy
        is_enough = (needed <= kept.layout.widths).all() and np.sum(kept.layout.widths) <= 2 * np.sum(roomy)
        return kept.layout.widths if is_enough else roomy


class PairEvaluator:
    """Evaluates the pairs that another program has found, step after step. `aparam` is the same for every atom."""

    def __init__(self, model: LocalModel, fparam: Any, aparam: Any, threads: int) -> None:
        self._model, self._runner = model, Runner(model, threads=threads)
        self._inputs = PairSource.made_up_inputs(len(model.type_map), fparam, aparam)
        self._slots: dict[bool, np.ndarray] = {}

    def __call__(self, given: GivenPairs, *, is_minimising: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The atomic energies [n], and the gradient of their sum in each pair's vector."""
        self._runner = self._runner.fastest.without_noise if is_minimising else self._runner.fastest
        if (most := given.counts.max()) > MAX_NEIGHBORS:
            raise ValueError(f"an atom has {most} neighbours, and the limit is {MAX_NEIGHBORS}; check the units")
        n, spec = len(given.types), self._model.list_spec
        energies, columns = np.empty(n), np.empty((n, diagnostics.column_count(spec)))
        gradients = np.zeros((len(given.vectors) + 1, 3))  # the last row takes the empty slots

        def source(pooled: bool) -> PairSource:
            found = PairSource(given, spec, self._inputs, self._slots.get(pooled), pooled=pooled)
            self._slots[pooled] = np.array(found.layout.widths)
            return found

        def compute(run: Run[PairSource], atoms: np.ndarray) -> np.ndarray:
            for entries, pairs, (own_energies, own_gradients, own_columns) in run.map(_pair_gradients, atoms):
                energies[atoms[entries]], columns[atoms[entries]] = (
                    own_energies[: len(entries)],
                    own_columns[: len(entries)],
                )
                _as_records(gradients)[pairs.ravel()] = _as_records(own_gradients)
            return columns

        self._runner.with_retries(np.arange(n), source, compute)
        energies += self._model.offsets()[given.types]
        require_finite(self._model, energies, gradients.sum())
        return energies, gradients[:-1]


@block_jit
def _pair_gradients(layout: Layout, model: LocalModel, inputs: Inputs, block: Blocks) -> tuple[Any, Any, Any]:
    sites = gather(inputs, block, model.dtype)
    energies, gradients = model.pair_gradients(layout, sites)
    return energies[0], gradients.reshape(-1, 3).astype(float), diagnostics.of_sites(model, layout, sites)[0]


def _as_records(vectors: np.ndarray) -> np.ndarray:
    """Each row as one item, which NumPy moves several times as fast as three floats."""
    return vectors.view(f"V{3 * vectors.itemsize}")[:, 0]


def no_sums(model: LocalModel, atoms: int, virial: Virial, order: int = 1) -> Sums:
    sums = Sums(np.zeros((atoms, *model.value_shape)), np.zeros((atoms, 3, *model.value_shape)) if order else None)
    sums = sums._replace(diagnostics=np.zeros((atoms, diagnostics.column_count(model.list_spec))))
    zeros = None if virial is None else np.zeros((3, 3) if virial == "total" else (atoms, 3, 3))
    return sums._replace(atomic_virials=zeros) if virial == "by neighbor" else sums._replace(virial=zeros)


def evaluation(energies: np.ndarray, gradient: np.ndarray, virial: np.ndarray) -> Evaluation:
    return Evaluation(energies.sum(), energies, -gradient, (virial + virial.T) / 2)


def heat_flux(energies: np.ndarray, virials: np.ndarray, velocities: np.ndarray, masses: np.ndarray) -> np.ndarray:
    carried = (energies + masses * (velocities**2).sum(1) / 2) @ velocities
    return carried + np.einsum("ja,jab->b", velocities, virials)
