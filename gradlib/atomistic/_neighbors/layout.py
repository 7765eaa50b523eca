"""The shape of a neighbour list: its slots for each type of neighbour, and its blocks of atoms."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradlib.atomistic._neighbors.slots import Slots, spans
from gradlib.atomistic._runtime.tuning import tuning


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
        """Those that one part reads, of the `slots` of a block."""
        if (widths := self.widths[part]) == self.segments:
            return slots
        own = [slice(span.start, span.start + width) for span, width in zip(spans(self.segments), widths)]
        arrays = jax.tree.map(lambda array: jnp.concatenate([array[:, span] for span in own], axis=1), slots[:3])
        return Slots._make((*arrays, widths))


class Needs(NamedTuple):
    """What a model asks of its lists."""

    type_map: tuple[str, ...]
    cutoffs: tuple[float, ...]
    sel: tuple[tuple[int, ...], ...]
    """For each part: the most neighbours that count, by type or in all."""
    one_type_per_block: bool
    bulk: int = 1
    """Its blocks may be only the largest over this."""

    def layout(self, widths: Any) -> Layout:
        """The layout with `widths` [parts, segments] slots."""
        as_tuples = tuple(map(tuple, np.asarray(widths).tolist()))
        return Layout(self.type_map, self.cutoffs, as_tuples, self.one_type_per_block)

    def block_shape(self, atoms: int) -> tuple[int, int]:
        """The number and size of blocks that hold `atoms` atoms cheaply, whatever their types."""
        groups = max(1, min(len(self.type_map) if self.one_type_per_block else 1, atoms))
        return cheapest_blocks(lambda size: max(1, (atoms + groups * (size - 1)) // size), self.bulk)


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


def cheapest_blocks(count_for: Callable[[int], int], bulk: int) -> tuple[int, int]:
    """The number and size of blocks that cost least, if `count_for(size)` are needed of each size."""
    sizes = *range(1, 16), *range(16, 1025, 8), *range(1280, 4097, 256)
    shapes = [(count_for(size), size) for size in sizes if size <= max(1, tuning().largest_block // bulk)]
    return min(shapes, key=lambda shape: shape[0] * (shape[1] + tuning().block_overhead))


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
