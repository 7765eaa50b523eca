"""Frames of any sizes, with their neighbour lists, in arrays of a few fixed shapes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib.atomistic._api.atomic_model import AtomicModel
from gradlib.atomistic._api.frame import Frame, structure_for
from gradlib.atomistic._engine import diagnostics
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.scanning import steps
from gradlib.atomistic._neighbors import building, shapes
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import Layout
from gradlib.atomistic._neighbors.record import LEAST_SKIN
from gradlib.atomistic._neighbors.structure import Periodicity, blaming, padded
from gradlib.atomistic._runtime.warning import warn
from gradlib.atomistic._training.batch import Batch, Labels, TensorLabels

CACHE_BYTES = 2**30
"""The memory for frames that are kept with their neighbour lists. The other frames' lists are built each time."""

_LEAST_SAVING = 0.15  # one more shape must save this fraction of all work, since it costs a compilation
_MOST_EXTRA_BLOCKS = 1.3  # blocks of fixed types are faster, so they may be this many times as numerous


class Shape(NamedTuple):
    """A group of frames, and the sizes of the padded arrays that can hold each of them."""

    members: np.ndarray
    atoms: int
    layout: Layout
    block_count: int
    block_size: int
    pbc: Periodicity


class Padding:
    """Checks the frames and groups them by shape. The offsets in `baseline` are subtracted from their energies."""

    def __init__(self, model: AtomicModel, frames: Sequence[Frame], baseline: Any, max_shapes: int = 4) -> None:
        self._model, self.frames, self._baseline = model.core, frames, baseline
        compositions, needed, self.closest = _count_neighbors(model.core, frames)
        groups = _similar_sizes(compositions.sum(1), max_shapes)
        self.shapes = [self._shape(members, compositions[members], needed[members]) for members in groups]
        self._cache: dict[int, Batch] = {}
        self._cached_bytes = 0

    def batch(self, shape: Shape, members: np.ndarray, size: int) -> Batch:
        """The frames with these numbers, filled up to `size` with empty ones."""
        frames = [self._cached(shape, index) for index in members.tolist()]
        if len(frames) < size:
            frames += [_without_atoms(frames[0], len(self._model.type_map))] * (size - len(frames))
        return jax.tree.map(lambda *arrays: np.stack(arrays), *frames)

    def _shape(self, members: np.ndarray, compositions: np.ndarray, needed: np.ndarray) -> Shape:
        model, atoms = self._model, int(compositions.sum(1).max())
        layout = model.list_spec.layout(shapes.exact_slots(needed.max(0)))
        groups = np.unique(compositions if layout.one_type_per_block else compositions.sum(1, keepdims=True), axis=0)
        count, size = shapes.cheapest_blocks(lambda size: int((-(-groups // size)).sum(1).max()), model.list_spec)
        by_type = tuple((-(-compositions // size)).max(0).tolist())
        is_worth_it = sum(by_type) <= _MOST_EXTRA_BLOCKS * count and steps(model, sum(by_type), size) == 1
        if layout.one_type_per_block and is_worth_it:
            layout, count = dataclasses.replace(layout, blocks_by_type=by_type), sum(by_type)
        # A frame with an open axis fits a periodic list: it has no shifts along that axis.
        a, b, c = np.any([self.frames[i].pbc for i in members], axis=0).tolist()
        return Shape(members, atoms, layout, count, size, (a, b, c))

    def _cached(self, shape: Shape, index: int) -> Batch:
        if index in self._cache:
            return self._cache[index]
        frame = self._padded(shape, self.frames[index])
        if self._cached_bytes < CACHE_BYTES:
            self._cache[index] = frame
            self._cached_bytes += sum(array.nbytes for array in jax.tree.leaves(frame))
        return frame

    def _padded(self, shape: Shape, frame: Frame) -> Batch:
        """One frame, as a batch without its first axis."""
        model = self._model
        structure = structure_for(frame, model)
        n, fparam, aparam = len(structure.types), structure.fparam, structure.aparam

        def cast(array: Any) -> Any:
            return None if array is None else np.asarray(array, model.dtype)

        def by_atom(array: Any) -> Any:
            return None if array is None else cast(padded(array, shape.atoms))

        positions, cell = by_atom(structure.positions), cast(structure.cell)
        search, blocks = HostSearch(structure, model.list_spec, LEAST_SKIN), (shape.block_count, shape.block_size)
        neighbors = building.build(search, shape.layout, 0.0, LEAST_SKIN, *blocks, shape.atoms)
        neighbors = dataclasses.replace(neighbors, positions=positions, cell=cell, pbc=shape.pbc)
        labels: Any
        if model.kind == "energy":
            energy = frame.energy - self._baseline.sum(0, dtype=np.float64)[structure.types].sum()
            virial = np.zeros((3, 3)) if frame.virial is None else frame.virial
            labels = Labels(cast(energy), by_atom(frame.forces), cast(virial))
        else:
            labels = TensorLabels(
                cast(np.zeros(model.value_shape) if frame.total is None else frame.total),
                by_atom(np.zeros((n, *model.value_shape)) if frame.atomic is None else frame.atomic),
                by_atom(np.ones(n) if frame.atom_weight is None else frame.atom_weight),
                padded(~np.array(model.valueless_types)[structure.types], shape.atoms),
                *(np.asarray(label is not None) for label in (frame.total, frame.atomic)),
            )
        masks: tuple[Any, Any] = np.asarray(frame.virial is not None), np.arange(shape.atoms) < n
        return Batch(positions, cell, neighbors, cast(fparam), by_atom(aparam), labels, *masks, self._baseline)


def _count_neighbors(model: LocalModel, frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray, float]:
    """The compositions [frames, types], the slots needed [frames, parts, types], and the shortest distance."""
    compositions, needed, over_sel, close = [], [], {}, {}
    shortest = np.inf
    for frame in frames:
        with blaming(frame.origin):
            structure = structure_for(frame, model)
            search = HostSearch(structure, model.list_spec, 0.0)
        types = structure.types
        compositions.append(np.bincount(types, minlength=len(model.type_map)))
        needed.append(search.most(0.0))
        found = diagnostics.of_search(model, search)
        closest = found.closest.min(initial=np.inf)
        if found.exceeds_sel.any():
            over_sel[frame] = found.needed.max(0)
        if found.too_close.any():
            close[frame] = closest
        shortest = min(shortest, closest)
    if over_sel:
        warn(
            f"more neighbours than the model has slots for in {len(over_sel)} of the frames, first in "
            f"{next(iter(over_sel)).origin}: sel is {list(sum(model.list_spec.sel, ()))}, but "
            f"{np.max(list(over_sel.values()), axis=0).tolist()} is needed. The farthest are dropped"
        )
    if close:
        warn(
            f"atoms are closer than the tables cover in {len(close)} of the frames, first in "
            f"{next(iter(close)).origin}: tabulate with a min_distance below {min(close.values()):.4g} Å"
        )
    return np.array(compositions), np.array(needed), shortest


def _similar_sizes(sizes: np.ndarray, most: int) -> list[np.ndarray]:
    """Up to `most` groups of frames. Each split is the one that saves the most padding, and must save enough."""
    distinct, counts = np.unique(sizes, return_counts=True)

    def padded_atoms(limits: list[int]) -> int:
        ordered = np.sort(limits)
        return int(counts @ ordered[np.searchsorted(ordered, distinct)])

    limits = [int(distinct[-1])]
    while len(limits) < most:
        best = min(([*limits, size] for size in distinct.tolist()), key=padded_atoms)
        if padded_atoms(best) > (1 - _LEAST_SAVING) * padded_atoms(limits):
            break
        limits = best
    group = np.searchsorted(sorted(limits), sizes)
    return [np.flatnonzero(group == index) for index in range(len(limits))]


def _without_atoms(frame: Batch, type_count: int) -> Batch:
    """A frame of the same shape that is all padding."""
    empty, n = jax.tree.map(np.zeros_like, frame), len(frame.positions)
    blocks = empty.neighbors.blocks
    blocks = blocks._replace(atoms=blocks.atoms + n, index=blocks.index + n)
    neighbors = dataclasses.replace(frame.neighbors, blocks=blocks, types=empty.neighbors.types + type_count)
    return dataclasses.replace(empty, positions=frame.positions, cell=frame.cell, neighbors=neighbors)
