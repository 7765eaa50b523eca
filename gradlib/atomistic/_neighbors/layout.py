"""The shape of a neighbour list: its slots for each type of neighbour, and its blocks of atoms."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradlib.atomistic._neighbors.slots import Slots, TypePairs, spans
from gradlib.atomistic._runtime.tracing import exportable


@dataclasses.dataclass(frozen=True)
class Layout:
    """What is fixed about a neighbour list. Lists of one layout and one number of atoms stack."""

    type_map: tuple[str, ...]
    cutoffs: tuple[float, ...]
    """`rcut` of each part of the descriptor."""
    widths: tuple[tuple[int, ...], ...]
    """For each part and segment: how many slots it reads, from the start of the segment."""
    one_type_per_block: bool
    blocks_by_type: tuple[int, ...] | None = None
    """How many blocks each type has, one type after the other, if that is known when compiling."""

    @property
    def is_pooled(self) -> bool:
        """Whether several types share one segment. Only the host functions' lists do, where the model allows it."""
        return len(self.segments) < len(self.type_map)

    @property
    def segments(self) -> tuple[int, ...]:
        """The number of slots in each segment."""
        return tuple(map(max, zip(*self.widths)))

    def slots_of(self, part: int, slots: Slots) -> Slots:
        """The slots of a block that one part of the descriptor reads."""
        if (widths := self.widths[part]) == self.segments:
            return slots
        own = [slice(span.start, span.start + width) for span, width in zip(spans(self.segments), widths)]
        arrays = jax.tree.map(lambda array: jnp.concatenate([array[:, span] for span in own], axis=1), slots[:3])
        return Slots._make((*arrays, widths))


class ListSpec(NamedTuple):
    """What a model asks of its neighbour lists, and of the structures that they are made for."""

    type_map: tuple[str, ...]
    cutoffs: tuple[float, ...]
    sel: tuple[tuple[int, ...], ...]
    """For each part of the descriptor: the most neighbours that count, for each type or in total."""
    one_type_per_block: bool
    scratch_factor: float = 1
    """Memory per atom, relative to se_e2_a. The sizes of blocks are divided by this factor."""
    pair_exclude_types: TypePairs = ()
    """Pairs of types that are not neighbours for the model."""
    unseen_pairs: TypePairs = ()
    """Pairs of types whose distance reaches no table, so that `min_distance` does not apply to them."""
    least_distance: float = 0.0
    """Below this distance the model has no value."""

    @property
    def has_sel_by_type(self) -> bool:
        return any(len(sel) > 1 for sel in self.sel)

    def scaled(self, size: int) -> int:
        """The size of a block that takes about as much memory as `size` atoms of se_e2_a."""
        return max(1, int(size / self.scratch_factor))

    def layout(self, widths: Any) -> Layout:
        """The layout with `widths` [parts, segments] slots."""
        as_tuples = tuple(map(tuple, np.asarray(widths).tolist()))
        return Layout(self.type_map, self.cutoffs, as_tuples, self.one_type_per_block)


@exportable
class Blocks(NamedTuple):
    """The atoms in blocks of equal size, with their neighbours. The number of atoms, n, stands for no atom."""

    atoms: Any
    """[blocks, size]. The empty places of a block are at its end."""
    types: Any
    """[blocks, size], with a valid type in the empty places too."""
    index: Any
    """[blocks, size, slots]: segment by segment, each with its nearest neighbour first and its empty slots last."""
    shifts: Any
    """[blocks, size, slots, 3]: the neighbour is at `positions[index] + shifts @ cell`."""

    def halved_until(self, most: int) -> "Blocks":
        """The same atoms in blocks of half the size, as often as needed for at most `most` atoms in a block."""
        count, size = self.atoms.shape
        while size > most and size % 2 == 0:
            count, size = 2 * count, size // 2
        return Blocks(*(array.reshape(count, size, *array.shape[2:]) for array in self))


def arrange(layout: Layout, types: np.ndarray, chosen: np.ndarray, size: int, count: int = 0) -> tuple[Any, Any]:
    """`Blocks.atoms` and `Blocks.types` for the `chosen` atoms, in as many blocks as needed and at least `count`."""
    n, groups = len(types), [chosen]
    if layout.one_type_per_block:
        groups = [chosen[types[chosen] == t] for t in range(len(layout.type_map))]
    counts = layout.blocks_by_type or [-(-len(group) // size) for group in groups]
    atoms = np.full((max(count, sum(counts)), size), n, np.int32)
    for group, span in zip(groups, spans(counts)):
        atoms[span].flat[: len(group)] = group
    return atoms, np.append(types, np.int32(0))[np.where(atoms < n, atoms, atoms[:, :1])]
