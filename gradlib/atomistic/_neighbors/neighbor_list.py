"""The neighbour list: its fixed-shape layout, and how the host fills it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from gradlib._core.arguments import static_int, static_ints
from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._model.environment import spans
from gradlib.atomistic._model.network import STATIC
from gradlib.atomistic._neighbors import sharding, updating
from gradlib.atomistic._neighbors.host_search import MAX_NEIGHBORS, REACH, Pairs, find_pairs
from gradlib.atomistic._neighbors.structure import Periodicity, Structure
from gradlib.atomistic._threads import in_parallel

if TYPE_CHECKING:
    from gradlib.atomistic._potential import Potential

_CHUNK = 256  # atoms whose slots are filled together, in cache
_COLUMN_BITS = 13  # enough for MAX_NEIGHBORS


@dataclasses.dataclass(frozen=True)
class Layout:
    """What is fixed about a neighbour list. Lists of one layout and one number of atoms stack."""

    type_map: tuple[str, ...]
    cutoffs: tuple[float, ...]
    """`rcut` of each part of the descriptor."""
    widths: tuple[tuple[int, ...], ...]
    """For each part and type: how many slots it reads, from the start of that type's segment."""
    one_type_per_block: bool

    @property
    def segments(self) -> tuple[int, ...]:
        """The number of slots for each type."""
        return tuple(map(max, zip(*self.widths)))

    def block_shape(self, atoms: int) -> tuple[int, int]:
        """The number and size of blocks for that many atoms, of any types."""
        return block_shape(atoms, len(self.type_map) if self.one_type_per_block else 1)

    def slots_of(self, part: int, array: Any) -> Any:
        """The slots that one part reads, out of `array` [atoms, slots, ...]."""
        if self.widths[part] == self.segments:
            return array
        starts = (span.start for span in spans(self.segments))
        return jnp.concatenate([array[:, i : i + width] for i, width in zip(starts, self.widths[part])], axis=1)


class Blocks(NamedTuple):
    """The atoms in blocks of equal size, with their neighbours. The number of atoms, n, stands for no atom."""

    atoms: Any
    """[blocks, size]. The empty places of a block are at its end."""
    types: Any
    """[blocks, size], with a valid type in the empty places too."""
    index: Any
    """[blocks, size, slots]: a segment of slots for each type, nearest neighbour first, empty slots last."""
    shifts: Any
    """[blocks, size, slots, 3]: the neighbour is at `positions[index] + shifts @ cell`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Neighbors:
    """A neighbour list of fixed shape, made by `Potential.neighbors`. It is a pytree, and carries the atoms' types.

    Attributes:
        types: [n], indices into the model's `type_map`.
        positions: [n, 3], where the atoms were at the last search, carried along by any strain and wrapping since.
        cell: [3, 3], the cell that the list is for, with zeros for open axes.
        stretch: a factor below which the strain since the last search has shortened no distance.
        overflow: whether a neighbour within the cutoff plus the skin was left out for lack of `capacity`.
        skin: how far beyond the cutoff the list reaches, in Å.
        pbc: which axes are periodic.
        sharding: how the atoms are shared among devices, or None.
    """

    blocks: Blocks
    types: Array
    positions: Array
    cell: Array
    stretch: Array
    overflow: Array
    layout: Layout = dataclasses.field(metadata=STATIC)
    skin: float = dataclasses.field(metadata=STATIC)
    pbc: Periodicity = dataclasses.field(metadata=STATIC)
    sharding: NamedSharding | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def capacity(self) -> tuple[int, ...]:
        """The slots for each type, a hybrid's parts joined. Pass it on to get lists that stack with this one."""
        return sum(self.layout.widths, ())

    def is_stale(self, positions: Any, cell: Any) -> Array:
        """Whether the cell has changed, or an atom has moved by over half of the skin that is left. True for NaN."""
        return ~updating.holds(self, *self._checked(positions, cell))

    def update(self, positions: ArrayLike, cell: ArrayLike | None = None) -> "Neighbors":
        """The list for these positions and this cell, of the same shape. It works inside `jit`, `scan` and `vmap`.

        A list that is not stale comes back as it is. Wrapped atoms and a small strain are followed without a search.
        If neighbours do not fit, `overflow` is set, and it stays set: make a new list with `Potential.neighbors`.
        With NaN in the arguments the list stays stale. No gradient flows through a list.
        """
        return updating.updated(self, *self._checked(positions, cell))

    def sharded(self, mesh: Mesh, axis_name: str | Sequence[str] | None = None) -> "Neighbors":
        """The same list, with its atoms shared among the devices of `mesh`.

        `energy` and its derivatives, `descriptor`, `check` and `update` then run on all of those devices at once.

        Args:
            mesh: its axes may be Auto or Explicit, and it may span processes, each of which passes the same list.
            axis_name: the axis or axes to share the atoms along. The default is all of them.
        """
        self._require_single()
        return sharding.sharded(self, mesh, axis_name)

    def _require_single(self) -> None:
        if self.types.ndim != 1:
            raise ValueError("neighbors must be one list, but was a stack of them; map over it with jax.vmap")

    def _checked(self, positions: Any, cell: Any) -> tuple[Array, Array]:
        """`positions` and `cell` as float arrays that fit this list, with zeros for the vectors of open axes."""
        self._require_single()
        positions = sharding.replicated(as_floats(positions))
        if positions.shape != self.positions.shape:
            raise ValueError(
                f"positions must have shape {self.positions.shape}, as in the neighbour list, but had {positions.shape}"
            )
        if not any(self.pbc):
            return positions, jnp.zeros((3, 3), positions.dtype)
        if cell is None:
            raise ValueError("cell must be given, since the neighbour list is periodic, but was None")
        cell = as_floats(cell)
        if cell.shape != (3, 3):
            raise ValueError(f"cell must have shape (3, 3), but had {cell.shape}")
        return positions, cell if all(self.pbc) else jnp.where(np.array(self.pbc)[:, None], cell, 0)


def count_pairs(structure: Structure, pairs: Pairs, cutoffs: list[float], type_count: int) -> np.ndarray:
    """The neighbours of each atom within each cutoff: [cutoffs, n, types]."""
    groups = pairs.first * type_count + structure.types.take(pairs.second)
    shape, farthest = (len(structure.types), type_count), pairs.distances.max(initial=0)
    inside = (groups if farthest <= r * REACH else groups[pairs.distances <= r * REACH] for r in cutoffs)
    return np.stack([np.bincount(some, minlength=math.prod(shape)).reshape(shape) for some in inside])


def needed_slots(model: "Potential", structure: Structure, pairs: Pairs, skin: float) -> np.ndarray:
    """The slots [parts, types] that would just hold `pairs`."""
    reaches = [part.settings.rcut + skin for part in model.parts]
    return count_pairs(structure, pairs, reaches, len(model.type_map)).max(1, initial=0)


def stackable(model: "Potential", structure: Structure, pairs: Pairs, skin: float, capacity: Any) -> Neighbors:
    """A list whose shape depends only on the number of atoms and on `capacity`."""
    needed = needed_slots(model, structure, pairs, skin)

    def needed_with(wider: float) -> np.ndarray:
        return needed_slots(model, structure, find_pairs(structure, model.rcut + wider), wider)

    layout = chosen_layout(model, structure, skin, capacity, needed, needed_with)
    count, size = layout.block_shape(len(structure.types))
    return build(structure, pairs, layout, skin, needed, size, count)


def chosen_layout(
    model: "Potential",
    structure: Structure,
    skin: float,
    capacity: Any,
    needed: np.ndarray,
    needed_with: Callable[[float], np.ndarray],
) -> Layout:
    """The layout of a user's list. `needed` [parts, types] would just do, and `needed_with` is that for any skin."""
    if skin and capacity is None:
        # The atoms will move, and the list will be rebuilt in the same shape. So there is room for a liquid to
        # fluctuate, for a crystal's next shell to come in, and for far molecules to meet.
        nearly = needed_with(skin + 0.05 * (model.rcut + skin))
        is_present = np.isin(np.arange(len(model.type_map)), structure.types)
        needed = np.where(is_present, np.maximum(np.ceil(1.15 * needed).astype(int), nearly).clip(4) + 4, 0)
    return layout_for(model, _chosen_widths(model, capacity, needed))


def shared_layout(model: "Potential", needed: np.ndarray, atoms: int) -> Layout:
    """One of few layouts that holds `needed` [parts, types], so that structures share their compilations."""
    rungs = (32, 128, 512) if atoms <= 32 else (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)

    def width(count: int, limit: int) -> int:
        if not count and len(model.type_map) > 3:
            return 0
        return min(rung for rung in (*rungs, limit, -(-max(count, 513) // 256) * 256) if rung >= count)

    limits = (part.settings.slots_by_type for part in model.parts)
    return layout_for(model, [list(map(width, *pair)) for pair in zip(needed.tolist(), limits)])


def require_fit(model: "Potential", neighbors: Neighbors) -> None:
    """Raises unless `neighbors` is a list that `model` can use."""
    if not isinstance(neighbors, Neighbors):
        raise TypeError(f"neighbors must be the result of model.neighbors, but was a {type(neighbors).__name__}")
    theirs, ours = neighbors.layout, layout_for(model, neighbors.layout.widths)
    if (theirs.type_map, theirs.cutoffs) != (ours.type_map, ours.cutoffs):
        raise ValueError(
            f"neighbors must be built for type_map {ours.type_map} and cutoffs {ours.cutoffs}, but were built by "
            f"another model, for {theirs.type_map} and {theirs.cutoffs}"
        )
    if ours.one_type_per_block and not theirs.one_type_per_block:
        raise ValueError("neighbors must have their atoms sorted by type, but were built by another kind of model")


def layout_for(model: "Potential", widths: Any) -> Layout:
    """The layout with `widths` [parts, types] slots."""
    cutoffs = tuple(part.settings.rcut for part in model.parts)
    return Layout(model.type_map, cutoffs, tuple(map(tuple, np.asarray(widths).tolist())), model._needs_one_type)


def _chosen_widths(model: "Potential", capacity: Any, needed: np.ndarray) -> np.ndarray:
    """The slots [parts, types] that the user's `capacity` asks for, where `needed` would just do."""
    parts, types = needed.shape
    if capacity is None:
        return -(-needed // 4) * 4
    if np.ndim(capacity) == 0:
        numbers = (static_int("capacity", capacity, minimum=0),) * types
    else:
        numbers = static_ints("capacity", capacity, minimum=0)
    if max(numbers, default=0) > MAX_NEIGHBORS:
        raise ValueError(f"capacity must be at most the limit of {MAX_NEIGHBORS} neighbours, but was {capacity}")
    if len(numbers) in (types, parts * types):
        return np.broadcast_to(np.reshape(numbers, (-1, types)), needed.shape)
    if len(numbers) == len(model.sel):
        like_sel = spans([len(part.settings.sel) for part in model.parts])
        return np.stack([np.broadcast_to(numbers[span], types) for span in like_sel])
    raise ValueError(
        f"capacity must be one number, one for each of the {types} types, or another list's capacity, "
        f"but was {capacity}"
    )


def block_shape(atoms: int, groups: int) -> tuple[int, int]:
    """The number and size of blocks that hold `atoms` atoms cheaply, however they fall into `groups` types."""
    # A block's own cost, in atoms. On an accelerator it is the copy of its fitting net.
    largest, overhead = (4096, 64) if hardware.is_accelerator() else (128, 12)
    groups = max(1, min(groups, atoms))
    sizes = [*range(1, 8), *range(8, min(largest, 1024) + 1, 8), *range(1280, largest + 1, 256)]
    shapes = [(max(1, (atoms + groups * (size - 1)) // size), size) for size in sizes]
    return min(shapes, key=lambda shape: shape[0] * (shape[1] + overhead))


def arrange(types: np.ndarray, chosen: np.ndarray, by_type: bool, size: int, count: int = 0) -> tuple[Any, Any]:
    """`Blocks.atoms` and `Blocks.types` for the `chosen` atoms, in as many blocks as needed and at least `count`."""
    groups = [chosen[types[chosen] == t] for t in np.unique(types[chosen])] if by_type else [chosen]
    rows = [np.pad(group, (0, -len(group) % size), constant_values=len(types)).reshape(-1, size) for group in groups]
    spare = max(0, count - sum(map(len, rows)))
    atoms = np.concatenate([*rows, np.full((spare, size), len(types))]).astype(np.int32)
    return atoms, np.append(types, np.int32(0))[np.where(atoms < len(types), atoms, atoms[:, :1])]


def build(
    structure: Structure, pairs: Pairs, layout: Layout, skin: float, needed: np.ndarray, size: int, count: int = 0
) -> Neighbors:
    """The list, in NumPy arrays. Where slots are too few for `needed` [parts, types], the nearest neighbours stay."""
    n, slots = len(structure.types), sum(layout.segments)
    atoms, types = arrange(structure.types, np.arange(n), layout.one_type_per_block, size, count)
    index, shifts = np.full((atoms.size, slots), n, np.int32), np.zeros((atoms.size, slots, 3), np.int32)

    def fill(start: int) -> None:
        rows = slice(start, start + _CHUNK)
        chosen, filled = _slots(structure, pairs, layout.segments, atoms.ravel()[rows])
        np.copyto(index[rows], pairs.second.take(chosen, mode="clip"), where=filled, casting="unsafe")
        pairs.shifts.take(chosen, axis=0, mode="clip", out=shifts[rows])
        shifts[rows] *= filled[..., None]

    if len(pairs.first):
        list(in_parallel(fill, range(0, atoms.size, _CHUNK)))
    blocks = Blocks(atoms, types, index.reshape(*atoms.shape, slots), shifts.reshape(*atoms.shape, slots, 3))
    overflow = np.asarray((needed > np.array(layout.widths)).any())
    fields: Any = structure.types, structure.positions, structure.cell, np.ones(()), overflow
    return Neighbors(blocks, *fields, layout=layout, skin=skin, pbc=structure.pbc)  # type: ignore[misc]


def _slots(structure: Structure, pairs: Pairs, segments: tuple[int, ...], atoms: np.ndarray) -> tuple[Any, Any]:
    """For each slot of `atoms`: which pair it holds, and whether it holds any."""
    starts, ends = pairs.bounds[atoms, None], pairs.bounds.take(atoms + 1, mode="clip")[:, None]
    columns = np.arange(max(1, (ends - starts).max()))
    own = starts + columns
    types = np.where(own < ends, structure.types.take(pairs.second.take(own, mode="clip")), len(segments))
    # Type, distance and column share one integer, since NumPy sorts several times faster than it argsorts.
    distances = pairs.distances.take(own, mode="clip").view(np.int64) >> 24 << _COLUMN_BITS  # they order like floats
    keys = np.sort(types.astype(np.uint64) << 52 | (distances | columns).view(np.uint64), axis=1)

    bins = len(segments) + 1
    sizes = np.bincount((types + bins * np.arange(len(atoms))[:, None]).ravel(), minlength=bins * len(atoms))
    sizes = sizes.reshape(-1, bins)
    slot_types = np.repeat(np.arange(len(segments)), segments)
    ranks = np.concatenate([np.arange(width) for width in segments])
    places = (np.cumsum(sizes, 1) - sizes + len(columns) * np.arange(len(atoms))[:, None])[:, slot_types] + ranks
    return starts + (keys.view(np.int64).take(places, mode="clip") & 2**_COLUMN_BITS - 1), ranks < sizes[:, slot_types]


def as_floats(values: Any) -> Array:
    array = jnp.asarray(values if isinstance(values, Array | list | tuple) else np.asarray(values))
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)
