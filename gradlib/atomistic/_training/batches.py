"""Frames of any sizes, as batches of a few fixed shapes."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib._core.arguments import static_int
from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._engine.diagnostics import crowding, ignored_pairs, warn
from gradlib.atomistic._neighbors import neighbor_list
from gradlib.atomistic._neighbors.host_search import find_pairs
from gradlib.atomistic._neighbors.neighbor_list import Layout, Neighbors
from gradlib.atomistic._neighbors.structure import Periodicity, Structure
from gradlib.atomistic._potential import Potential
from gradlib.atomistic._training.batch import Batch, Labels, offset_terms, squared_errors
from gradlib.atomistic._training.creating import parameters_of
from gradlib.atomistic._training.frames import Frame, blaming, checked_frames, structure_of

CACHE_BYTES = 2**30
"""Of the frames that are kept with their neighbour lists. The lists of the others are built each time."""

_WORTH_A_SHAPE = 0.15  # the share of all work that one more compilation must save
_WORTH_FIXED_TYPES = 1.3  # the factor in blocks that we pay for knowing each block's type when compiling


class _Shape(NamedTuple):
    """Some frames, and the arrays that hold any one of them."""

    members: np.ndarray
    atoms: int
    layout: Layout
    block_count: int
    block_size: int
    blocks_by_type: tuple[int, ...] | None
    pbc: Periodicity


class Batches:
    """Frames in batches of fixed shape, with their neighbour lists, for a compiled training step.

    Frames of similar size share a shape, and each shape costs one compilation. Iterating gives every frame once, in
    an order that is always the same. The batches serve any model with the cutoffs and `type_map` of `model`, whatever
    its weights, dense or tabulated. Warns once if frames have more neighbours than `sel`, or atoms closer than the
    tables cover.

    Args:
        model: it also sets the dtype, and the offsets that are taken from the energies.
        frames: from `read_frames`.
        size: the number of frames in a batch.
        max_shapes: the most shapes to use. With fewer there is more padding.
    """

    def __init__(self, model: Potential, frames: Iterable[Frame], size: int = 1, *, max_shapes: int = 4) -> None:
        self._model, self._frames = model, checked_frames(frames)
        self._size, max_shapes = static_int("size", size, minimum=1), static_int("max_shapes", max_shapes, minimum=1)
        if model.min_nbor_dist.ndim:
            raise ValueError("model must be a single model, but was an ensemble; pass any one of its members")
        self._baseline = offset_terms(model.fitting, np)
        compositions, needed = _survey(model, self._frames)
        groups = _similar_sizes(compositions.sum(1), max_shapes)
        self._shapes = [self._shape(members, compositions[members], needed[members]) for members in groups]
        self._cache: dict[int, Batch] = {}
        self._cached_bytes = 0

    def __len__(self) -> int:
        """The number of batches in one pass over the frames."""
        return sum(-(-len(shape.members) // self._size) for shape in self._shapes)

    def __iter__(self) -> Iterator[Batch]:
        return itertools.starmap(self._batch, self._plan(None))

    def shuffled(self, steps: int, *, seed: int = 0) -> Iterator[Batch]:
        """`steps` batches, from as many passes over the frames as it takes, each in a new random order."""
        steps, rng = static_int("steps", steps, minimum=0), np.random.default_rng(static_int("seed", seed, minimum=0))
        passes = itertools.chain.from_iterable(self._plan(rng) for _ in itertools.count())
        return itertools.starmap(self._batch, itertools.islice(passes, steps))

    def rmse(self, model: Potential) -> Labels:
        """Root mean square errors over all frames: of the energy per atom, the forces, and the virial per atom.

        That of the virial is NaN if no frame has one.
        """
        totals, counts = np.sum([np.array(squared_errors(batch, model), np.float64) for batch in self], axis=0)
        return Labels(*np.sqrt(totals / np.where(counts > 0, counts, np.nan)).tolist())

    def _shape(self, members: np.ndarray, compositions: np.ndarray, needed: np.ndarray) -> _Shape:
        layout, atoms = neighbor_list.layout_for(self._model, needed.max(0)), int(compositions.sum(1).max())
        groups = compositions if layout.one_type_per_block else compositions.sum(1, keepdims=True)
        # A frame with an open axis fits a periodic list: it has no shifts along that axis.
        a, b, c = np.any([self._frames[i].pbc for i in members], axis=0).tolist()
        count, size = _block_shape(groups)
        by_type = (-(-compositions // size)).max(0).tolist()
        if self._model.fitting.networks.count > 1 and sum(by_type) <= _WORTH_FIXED_TYPES * count:
            return _Shape(members, atoms, layout, sum(by_type), size, tuple(by_type), (a, b, c))
        return _Shape(members, atoms, layout, count, size, None, (a, b, c))

    def _plan(self, rng: np.random.Generator | None) -> list[tuple[_Shape, np.ndarray]]:
        plan = []
        for shape in self._shapes:
            order = shape.members if rng is None else rng.permutation(shape.members)
            plan += [(shape, order[start : start + self._size]) for start in range(0, len(order), self._size)]
        return plan if rng is None else [plan[i] for i in rng.permutation(len(plan))]

    def _batch(self, shape: _Shape, members: np.ndarray) -> Batch:
        frames = [self._cached(shape, index) for index in members.tolist()]
        if len(frames) < self._size:
            frames += [_emptied(frames[0], len(self._model.type_map))] * (self._size - len(frames))
        return jax.tree.map(lambda *arrays: np.stack(arrays), *frames)

    def _cached(self, shape: _Shape, index: int) -> Batch:
        if index in self._cache:
            return self._cache[index]
        frame = self._padded(shape, self._frames[index])
        if self._cached_bytes < CACHE_BYTES:
            self._cache[index] = frame
            self._cached_bytes += sum(array.nbytes for array in jax.tree.leaves(frame))
        return frame

    def _padded(self, shape: _Shape, frame: Frame) -> Batch:
        """One frame, as a batch without its first axis."""
        model = self._model
        structure = structure_of(frame, model.type_map)
        n, (fparam, aparam) = len(structure.types), parameters_of(frame, model)

        def cast(array: Any) -> Any:
            return None if array is None else np.asarray(array, model.dtype)

        def by_atom(array: Any) -> Any:
            return None if array is None else cast(np.pad(array, ((0, shape.atoms - n), (0, 0))))

        positions, cell = by_atom(structure.positions), cast(structure.cell)
        neighbors = dataclasses.replace(_padded_list(model, structure, shape), positions=positions, cell=cell)
        energy = frame.energy - self._baseline.sum(0, dtype=np.float64)[structure.types].sum()
        virial = np.zeros((3, 3)) if frame.virial is None else frame.virial
        labels = Labels(cast(energy), by_atom(frame.forces), cast(virial))
        masks: tuple[Any, Any] = np.asarray(frame.virial is not None), np.arange(shape.atoms) < n
        return Batch(
            positions,
            cell,
            neighbors,
            cast(fparam),
            by_atom(aparam),
            labels,
            *masks,
            self._baseline,
            shape.blocks_by_type,
        )


def _survey(model: Potential, frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray]:
    """Checks each frame, and gives its composition [frames, types] and the slots it needs [frames, parts, types]."""
    cutoffs, type_count = [part.settings.rcut for part in model.parts], len(model.type_map)
    covered = 0.0 if model.min_distance is None else float(model.min_distance) * (1 - 1e-5)
    compositions, needed, crowded, close = [], [], {}, {}
    for frame in frames:
        with blaming(frame.origin):
            structure = structure_of(frame, model.type_map)
            parameters_of(frame, model)
            pairs = find_pairs(structure, model.rcut)
        types = structure.types
        counts = neighbor_list.count_pairs(structure, pairs, cutoffs, type_count)
        compositions.append(np.bincount(types, minlength=type_count))
        needed.append(counts.max(1))
        sel, overflow = crowding(model, counts.swapaxes(0, 1), types, np)
        if overflow:
            crowded[frame] = sel
        used = pairs.distances[~ignored_pairs(model)[types[pairs.first], types[pairs.second]]]
        if used.min(initial=np.inf) < covered:
            close[frame] = used.min()
    if crowded:
        warn(
            f"more neighbours than the model has slots for in {len(crowded)} of the frames, first in "
            f"{next(iter(crowded)).origin}: sel is {list(model.sel)}, but "
            f"{np.max(list(crowded.values()), axis=0).tolist()} is needed. The farthest are dropped"
        )
    if close:
        warn(
            f"atoms are closer than the tables cover in {len(close)} of the frames, first in "
            f"{next(iter(close)).origin}: tabulate with a min_distance below {min(close.values()):.4g} Å"
        )
    return np.array(compositions), np.array(needed)


def _similar_sizes(sizes: np.ndarray, most: int) -> list[np.ndarray]:
    """Up to `most` groups of frames, split wherever that saves the most padding, for as long as it saves much."""
    distinct, counts = np.unique(sizes, return_counts=True)

    def padded_atoms(tops: list[int]) -> int:
        ordered = np.sort(tops)
        return int(counts @ ordered[np.searchsorted(ordered, distinct)])

    tops = [int(distinct[-1])]
    while len(tops) < most:
        best = min(([*tops, size] for size in distinct.tolist()), key=padded_atoms)
        if padded_atoms(best) > (1 - _WORTH_A_SHAPE) * padded_atoms(tops):
            break
        tops = best
    group = np.searchsorted(sorted(tops), sizes)
    return [np.flatnonzero(group == index) for index in range(len(tops))]


def _block_shape(groups: np.ndarray) -> tuple[int, int]:
    """The cheapest number and size of blocks for frames whose atoms fall into `groups` [frames, groups]."""
    largest, overhead = (1024, 64) if hardware.is_accelerator() else (128, 12)  # a block's own cost, in atoms
    groups = np.unique(groups, axis=0)
    shapes = [(int((-(-groups // size)).sum(1).max()), size) for size in range(1, largest + 1)]
    return min(shapes, key=lambda shape: shape[0] * (shape[1] + overhead))


def _padded_list(model: Potential, structure: Structure, shape: _Shape) -> Neighbors:
    """A list for `shape.atoms` atoms. The extra ones are in no block, and their type, past the last, has no offset."""
    n, pairs, widths = len(structure.types), find_pairs(structure, model.rcut), np.array(shape.layout.widths)
    found = neighbor_list.build(structure, pairs, shape.layout, 0.0, widths, shape.block_size, shape.block_count)
    atoms, index = (np.where(a < n, a, np.int32(shape.atoms)) for a in (found.blocks.atoms, found.blocks.index))
    blocks = found.blocks._replace(atoms=atoms, index=index)
    if shape.blocks_by_type is not None:
        # The blocks come sorted by type, with the empty ones last. Those fill up each type's share.
        used = -(-np.bincount(structure.types, minlength=len(model.type_map)) // shape.block_size)
        owners = np.repeat(np.tile(np.arange(len(used)), 2), np.concatenate([used, shape.blocks_by_type - used]))
        blocks = jax.tree.map(lambda array: array[np.argsort(owners, kind="stable")], blocks)
    types: Any = np.pad(structure.types, (0, shape.atoms - n), constant_values=len(model.type_map))
    return dataclasses.replace(found, blocks=blocks, types=types, pbc=shape.pbc)


def _emptied(frame: Batch, type_count: int) -> Batch:
    """A frame of the same shape without atoms."""
    empty, n = jax.tree.map(np.zeros_like, frame), len(frame.positions)
    blocks = empty.neighbors.blocks
    blocks = blocks._replace(atoms=blocks.atoms + n, index=blocks.index + n)
    neighbors = dataclasses.replace(frame.neighbors, blocks=blocks, types=empty.neighbors.types + type_count)
    return dataclasses.replace(empty, positions=frame.positions, cell=frame.cell, neighbors=neighbors)
