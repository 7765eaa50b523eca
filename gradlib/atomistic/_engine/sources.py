"""Where the runner gets its blocks of atoms: from a neighbour list, or from pairs that another program has found."""

from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from gradlib.atomistic._engine.sites import Inputs
from gradlib.atomistic._neighbors import shapes
from gradlib.atomistic._neighbors.host_search import pairs_in_slots
from gradlib.atomistic._neighbors.layout import Blocks, Layout, ListSpec
from gradlib.atomistic._neighbors.pairs import REACH, Pairs, are_apart
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._neighbors.structure import Structure, padded
from gradlib.atomistic._runtime.tuning import tuning


class BlockSource(Protocol):
    layout: Layout
    inputs: Inputs
    types: np.ndarray

    def block(self, atoms: np.ndarray, size: int) -> tuple[Blocks, np.ndarray]:
        """One block with `atoms`, padded to `size`, and the number of the atom or pair in each of its slots."""

    def block_sizes(self, atoms: int) -> tuple[int, int]:
        """The usual size of a block for so many atoms, and a size for the atoms that are left over."""


class ListSource:
    """A structure and its neighbour list, which may be padded."""

    def __init__(self, structure: Structure, neighbors: ListRecord) -> None:
        self.layout, self.types, self.blocks = neighbors.layout, structure.types, neighbors.blocks
        length = len(neighbors.types)
        with jax.enable_x64(True):
            self.inputs = jax.device_put(_inputs(structure, length, self.layout.is_pooled))
        self._no_atom, self._rows = length, np.zeros(length + 1, np.intp)
        self._rows[self.blocks.atoms.ravel()] = np.arange(self.blocks.atoms.size)

    def block(self, atoms: np.ndarray, size: int) -> tuple[Blocks, np.ndarray]:
        own, number = padded(atoms, size, self._no_atom), self._rows[atoms[0]] // self.blocks.atoms.shape[1]
        if isinstance(self.blocks.index, np.ndarray) and np.array_equal(self.blocks.atoms[number], own):
            return Blocks(*(array[number, None] for array in self.blocks)), self.blocks.index[number]  # with no copy
        centres, is_atom = padded(atoms, size, atoms[0]), np.arange(size) < len(atoms)
        index, shifts = (self._rows_of(array, centres) for array in (self.blocks.index, self.blocks.shifts))
        index = np.where(is_atom[:, None], index, np.int32(self._no_atom))
        return Blocks(own[None].astype(np.int32), self.types[centres][None], index[None], shifts[None]), index

    def block_sizes(self, atoms: int) -> tuple[int, int]:
        return shapes.host_block(atoms), shapes.host_block(atoms)

    def site_atoms(self) -> np.ndarray:
        """[n, 1 + slots]: each atom, and then the atoms in its slots, with -1 for an empty slot."""
        centres = np.arange(len(self.types), dtype=np.int32)
        index = self._rows_of(self.blocks.index, centres)
        return np.column_stack([centres, np.where(index < len(centres), index, -1)])

    def site_shifts(self) -> np.ndarray:
        """[n, 1 + slots, 3]: the periodic image of each of the `site_atoms`."""
        return np.pad(self._rows_of(self.blocks.shifts, np.arange(len(self.types))), [(0, 0), (1, 0), (0, 0)])

    def coupled_atoms(self, among: np.ndarray) -> np.ndarray:
        """[n, slots + 1]: for each atom, the atoms `among` that its energy depends on, each once, and then -1."""
        coupled = self.site_atoms()
        coupled = np.sort(np.where(np.isin(coupled, among), coupled, -1), axis=1)
        coupled[:, 1:][coupled[:, 1:] == coupled[:, :-1]] = -1  # periodic images move with their atom
        return np.sort(coupled, axis=1)[:, ::-1]

    def _rows_of(self, array: Any, atoms: np.ndarray) -> np.ndarray:
        return np.asarray(array[np.divmod(self._rows[atoms], array.shape[1])])


class MoleculeSource:
    """A few atoms with no cell. Each has all the others in its slots, which is quicker than any search."""

    def __init__(self, structure: Structure, spec: ListSpec, *, pooled: bool) -> None:
        self.types, length = structure.types, shapes.MOST_IN_MOLECULE
        segment_of = structure.types * (not pooled)
        widths = shapes.molecule_slots(np.bincount(segment_of, minlength=1 if pooled else len(spec.type_map)))
        self.layout, self.inputs = spec.layout([widths] * len(spec.cutoffs)), _inputs(structure, length, pooled)
        self._slots = np.full(sum(widths), length, np.int32)
        for segment, span in enumerate(spans(widths)):
            members = np.flatnonzero(segment_of == segment)
            self._slots[span][: len(members)] = members

    @staticmethod
    def takes(structure: Structure) -> bool:
        is_small = 0 < len(structure.types) <= shapes.MOST_IN_MOLECULE and not any(structure.pbc)
        return is_small and are_apart(structure.positions)

    def block(self, atoms: np.ndarray, size: int) -> tuple[Blocks, np.ndarray]:
        no_atom = shapes.MOST_IN_MOLECULE
        own = padded(atoms.astype(np.int32), size, no_atom)[:, None]
        index = np.where((own == self._slots) | (own == no_atom), no_atom, self._slots)
        types = self.types[padded(atoms, size, atoms[0])]
        return Blocks(own.T, types[None], index[None], np.zeros((1, *index.shape, 3), np.int32)), index

    def block_sizes(self, atoms: int) -> tuple[int, int]:
        return tuning().molecule_block, tuning().molecule_block


def _inputs(structure: Structure, length: int, pooled: bool) -> Inputs:
    """In NumPy arrays, padded to `length` atoms."""
    positions, fparam, aparam = (
        padded(x, length) if x is not None and x.ndim > 1 else x
        for x in (structure.positions, structure.fparam, structure.aparam)
    )
    return Inputs(positions, structure.cell, fparam, aparam, padded(structure.types, length) if pooled else None)


class GivenPairs(NamedTuple):
    """Every neighbour within the cutoff, atom after atom."""

    types: np.ndarray
    """[n]"""
    counts: np.ndarray
    """[n], the number of pairs of each atom."""
    other_types: np.ndarray
    """[pairs]"""
    vectors: np.ndarray
    """[pairs, 3], from the atom to its neighbour."""


class PairSource:
    """Given pairs, whose numbers change from step to step.

    So that no shape depends on those numbers, its blocks refer to a made-up structure, which has one atom of each type
    at the origin and the unit matrix as its cell. The shift of a neighbour is then its vector.
    """

    def __init__(self, given: GivenPairs, spec: ListSpec, inputs: Inputs, present_slots: Any, *, pooled: bool) -> None:
        self._given, self.types = given, given.types
        self.inputs = inputs if pooled else inputs._replace(pooled_types=None)
        self._bounds, atoms = np.append(0, np.cumsum(given.counts)), len(given.counts)
        self._segment_of = np.arange(len(spec.type_map), dtype=np.int16) * (not pooled)
        count, segments = self._bounds[-1], int(self._segment_of[-1]) + 1
        self._distances = self._by_segment = None
        counts = [given.counts[None]] * len(spec.cutoffs)  # for each part: [segments, atoms]
        if segments > 1 or len(set(spec.cutoffs)) > 1:
            own_segments = self._segment_of.take(given.other_types[:count])
            groups = np.repeat(np.arange(atoms), given.counts) + atoms * own_segments.astype(np.intp)
            if count and len(set(spec.cutoffs)) > 1:  # a part with a shorter cutoff reads only the nearest slots
                self._distances = np.sqrt(np.einsum("ij,ij->i", given.vectors[:count], given.vectors[:count]))
                inside = [groups[self._distances <= cutoff * REACH] for cutoff in spec.cutoffs]
            else:
                self._by_segment, inside = np.argsort(own_segments, kind="stable"), [groups] * len(spec.cutoffs)
            counts = [np.bincount(each, minlength=segments * atoms).reshape(segments, atoms) for each in inside]
        self._counts, self._starts = counts[0].T, (np.cumsum(counts[0]).reshape(-1, atoms) - counts[0]).T
        self.layout = spec.layout(shapes.growing_slots(np.max(counts, axis=2), present_slots))

    @staticmethod
    def made_up_inputs(type_count: int, fparam: Any, aparam: Any) -> Inputs:
        """`aparam` is the same for every atom."""
        aparam = None if aparam is None else np.repeat(aparam, type_count, axis=0)
        with jax.enable_x64(True):
            types = np.arange(type_count, dtype=np.int32)
            return jax.device_put(Inputs(np.zeros((type_count, 3)), np.eye(3), fparam, aparam, types))

    def block(self, atoms: np.ndarray, size: int) -> tuple[Blocks, np.ndarray]:
        given, centres, segments = self._given, padded(atoms, size, atoms[0]), self.layout.segments
        if self._distances is None:
            ranks = np.concatenate([np.arange(width) for width in segments])
            starts, counts = (np.repeat(each[centres], segments, axis=1) for each in (self._starts, self._counts))
            pairs, filled = starts + ranks, ranks < counts
            if self._by_segment is not None and len(self._by_segment):
                pairs = self._by_segment.take(pairs, mode="clip")
        else:
            found: Any = None, given.other_types, None, self._distances, self._bounds
            pairs, filled = pairs_in_slots(self._segment_of, Pairs(*found), segments, centres)
        filled[len(atoms) :] = False
        pairs = np.where(filled, pairs, -1)
        if len(given.vectors):
            vectors, others = given.vectors.take(pairs, axis=0), given.other_types.take(pairs)
        else:
            vectors, others = np.zeros((*pairs.shape, 3)), pairs
        types = given.types[centres][None].astype(np.int32)
        index = np.where(filled, others, len(self.layout.type_map)).astype(np.int32, copy=False)
        return Blocks(types, types, index[None], vectors[None]), pairs

    def block_sizes(self, atoms: int) -> tuple[int, int]:
        """A rank may have only a few large blocks, so it matters how full the last one is."""
        return tuning().shared_blocks[-1], max(1, tuning().shared_blocks[-1] // 4)
