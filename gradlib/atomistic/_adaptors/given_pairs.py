"""Atomic energies and their slopes for pairs that another program has found, in blocks whose shapes do not drift."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib.atomistic._engine import by_block, fusing, survey
from gradlib.atomistic._engine.forms import can_pool, forms
from gradlib.atomistic._engine.sites import Inputs, Sites, site_findings
from gradlib.atomistic._model.model import Model, needs_of
from gradlib.atomistic._neighbors.host_search import pairs_in_slots
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS, REACH, Pairs
from gradlib.atomistic._runtime.threads import in_parallel
from gradlib.atomistic._runtime.tuning import tuning

_ROOM = 1.15  # for a liquid to fluctuate
_SLOT_STEP = 8
_PARTS_OF_A_BLOCK = 4  # the atoms that are left over go in smaller blocks, as a rank may have only a few large ones
_LEAST_BLOCK = 4
_ADVICE = "lengths must be in Å, as with `units metal`"


class GivenPairs(NamedTuple):
    """Every neighbour within the cutoff, atom after atom."""

    types: np.ndarray
    """[n]"""
    counts: np.ndarray
    """[n], of each atom's pairs."""
    other_types: np.ndarray
    """[pairs]"""
    vectors: np.ndarray
    """[pairs, 3], from the atom to its neighbour."""


class PairEvaluator:
    """Its slots have room to spare and never shrink, and the number of blocks is free. So it seldom compiles again."""

    def __init__(self, model: Model, fparam: Any, aparam: Any, threads: int) -> None:
        self._model, self._threads, self._inputs = model, threads, Inputs(None, None, fparam, aparam)
        self._is_crowded = False
        self._widths: dict[bool, np.ndarray] = {}
        self._functions: dict[tuple[Model, Layout], dict[int, by_block.Compiled]] = {}

    def __call__(self, given: GivenPairs) -> tuple[np.ndarray, np.ndarray]:
        """The atomic energies [n], and the slope of their sum in each vector."""
        if (most := given.counts.max()) > MAX_NEIGHBORS:
            raise ValueError(f"an atom has {most} neighbours, and the limit is {MAX_NEIGHBORS}; {_ADVICE}")
        energies, slopes = np.empty(len(given.types)), np.zeros((len(given.vectors) + 1, 3))
        with jax.enable_x64(True):
            atoms = np.arange(len(given.types))
            for form in self._forms:
                if not len(atoms := self._evaluate(form, given, atoms, energies, slopes)):
                    break
        energies += self._offsets[given.types]
        by_block.require_finite(self._model, energies, slopes.sum())
        return energies, slopes[:-1]

    @functools.cached_property
    def _forms(self) -> list[Model]:
        return forms(self._model)

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return self._model.fitting.offsets(np.float64, np)

    def _evaluate(self, form: Model, given: GivenPairs, atoms: np.ndarray, energies: Any, slopes: Any) -> np.ndarray:
        """Fills in the results for `atoms`, and gives those of them whose blocks were beyond the tables of `form`."""
        is_pooled = can_pool(form, self._is_crowded)
        slots = _Slotting(given, form, is_pooled)
        layout = self._layout(slots.needed, is_pooled)
        if (form, layout) not in self._functions:
            self._functions[form, layout] = self._compile(form, layout)
        functions = self._functions[form, layout]

        def evaluate_block(task: tuple[np.ndarray, int]) -> np.ndarray:
            members, size = task
            pairs, sites = slots.block(layout, members, size)
            own, by_vector, findings = map(np.asarray, functions[size](sites))  # type: ignore[arg-type]
            energies[members] = own[0, : len(members)]
            _as_records(slopes)[pairs.ravel()] = _as_records(by_vector.reshape(-1, 3).astype(np.float64, copy=False))
            return findings

        tasks = _tasks(
            atoms, given.types if layout.one_type_per_block else 0 * given.types, max(functions), min(functions)
        )
        each = map(evaluate_block, tasks) if self._threads == 1 else in_parallel(evaluate_block, tasks, self._threads)
        found = np.array(list(each))
        needed, crowded, _, coincident = survey.Findings.of(found.max(0))
        if coincident:
            raise ValueError(f"{survey.too_close(form, 'an atom')}; {_ADVICE}")
        if is_pooled and not can_pool(form, crowded):
            self._is_crowded = True
            return self._evaluate(form, given, atoms, energies, slopes)
        survey.warn_if_crowded(self._model, needed, crowded)
        survey.warn_if_on_tangents(self._model, form)
        beyond = [members for (members, _), own in zip(tasks, found) if survey.Findings.of(own).beyond_tables]
        return np.concatenate([atoms[:0], *beyond])

    def _layout(self, needed: np.ndarray, is_pooled: bool) -> Layout:
        widths = self._widths.get(is_pooled)
        if widths is None or (needed > widths).any():
            roomy = np.ceil((_ROOM * needed + 4) / _SLOT_STEP).astype(int) * _SLOT_STEP
            roomy *= (needed > 0) | (needed.shape[1] <= 3)  # of many elements, most stay absent
            widths = self._widths[is_pooled] = roomy if widths is None else np.maximum(widths, roomy)
        return needs_of(self._model).layout(widths)

    def _compile(self, form: Model, layout: Layout) -> dict[int, by_block.Compiled]:
        """For both sizes of block at once, so that no later step has to."""

        def compiled(size: int) -> by_block.Compiled:
            nothing = np.zeros((size, sum(layout.segments)), np.int32)
            sites = _sites(layout, np.zeros((*nothing.shape, 3), form.dtype), nothing > 0, nothing, nothing[:, 0])
            return by_block.Compiled(_block_gradients, layout, form, jax.device_put(self._inputs), sites)

        size = tuning().shared_blocks[-1] if form.is_tabulated else tuning().shared_block_on_networks
        small = compiled(max(1, size // _PARTS_OF_A_BLOCK))
        if (excess := _PARTS_OF_A_BLOCK * small.scratch_bytes / tuning().most_scratch) > 1:
            return {(least := max(_LEAST_BLOCK, size // 2 ** math.ceil(math.log2(excess)))): compiled(least)}
        return {max(1, size // _PARTS_OF_A_BLOCK): small, size: compiled(size)}


class _Slotting:
    """Which pair each slot holds. With one segment and one cutoff, the pairs' own order will do."""

    def __init__(self, given: GivenPairs, model: Model, is_pooled: bool) -> None:
        self._given, self._dtype, cutoffs = given, model.dtype, needs_of(model).cutoffs
        self._bounds = np.append(0, np.cumsum(given.counts))
        self._segment_of = np.arange(len(model.type_map)) * (not is_pooled)
        self._distances, segments = None, self._segment_of[-1] + 1
        self.needed = np.full((len(cutoffs), segments), given.counts.max())
        """[parts, segments]"""
        if (segments > 1 or len(set(cutoffs)) > 1) and (count := self._bounds[-1]):
            self._distances = np.sqrt(np.einsum("ij,ij->i", given.vectors[:count], given.vectors[:count]))
            groups = np.repeat(np.arange(len(given.counts)), given.counts) * segments
            groups += self._segment_of[given.other_types[:count]]
            for i, cutoff in enumerate(cutoffs):
                counts = np.bincount(groups[self._distances <= cutoff * REACH], minlength=len(given.counts) * segments)
                self.needed[i] = counts.reshape(-1, segments).max(0)

    def block(self, layout: Layout, members: np.ndarray, size: int) -> tuple[np.ndarray, Sites]:
        """The pair in each slot, which is -1 for none, and the sites of `members`, padded to `size`."""
        given, width = self._given, sum(layout.segments)
        atoms = np.append(members, np.full(size - len(members), members[0]))
        if self._distances is None:
            pairs, filled = self._bounds[atoms, None] + np.arange(width), np.arange(width) < given.counts[atoms, None]
        else:
            found: Any = None, given.other_types, None, self._distances, self._bounds
            pairs, filled = pairs_in_slots(self._segment_of, Pairs(*found), layout.segments, atoms)
        filled[len(members) :] = False
        pairs = np.where(filled, pairs, -1)
        if len(given.vectors):
            vectors, others = given.vectors.take(pairs, axis=0), given.other_types.take(pairs)
        else:
            vectors, others = np.zeros((*pairs.shape, 3)), 0 * pairs
        return pairs, _sites(layout, vectors.astype(self._dtype, copy=False), filled, others, given.types[atoms])


def _sites(layout: Layout, vectors: Any, filled: Any, other_types: Any, types: Any) -> Sites:
    pooled_types = other_types[None].astype(np.int32, copy=False) if layout.is_pooled else None
    return Sites(vectors[None], filled[None], pooled_types, types[None].astype(np.int32), None, None)


def _tasks(atoms: np.ndarray, kinds: np.ndarray, large: int, small: int) -> list[tuple[np.ndarray, int]]:
    """The members and the size of each block. Each has one of `kinds`."""
    tasks = []
    for kind in np.unique(kinds[atoms]):
        own = atoms[kinds[atoms] == kind]
        while len(own):
            size = large if len(own) > large - small else small
            tasks.append((own[:size], size))
            own = own[size:]
    return tasks


def _as_records(vectors: np.ndarray) -> np.ndarray:
    """NumPy moves these several times as fast as rows of three."""
    return vectors.view(f"V{3 * vectors.itemsize}")[:, 0]


@by_block.block_jit
def _block_gradients(layout: Layout, model: Model, inputs: Inputs, sites: Sites) -> tuple[Any, Any, Any]:
    shape = sites.types.shape
    aparam = None if inputs.aparam is None else jax.numpy.broadcast_to(inputs.aparam, (*shape, inputs.aparam.size))
    sites = sites._replace(fparam=inputs.fparam, aparam=aparam)
    findings = site_findings(model, layout, Blocks(np.zeros(shape, np.int32), None, None, None), sites)
    energies, slopes = fusing.gradients(model, layout, sites)
    return energies, slopes, findings
