"""The one builder of neighbour lists, and the shapes that a user's list and the host functions' lists get."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradlib._core.arguments import static_int, static_ints
from gradlib.atomistic._neighbors.device_search import DeviceSearch
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import Blocks, Layout, Needs, arrange
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS
from gradlib.atomistic._neighbors.record import LEAST_SKIN
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._neighbors.structure import Structure, blaming, padded
from gradlib.atomistic._runtime.tuning import tuning
from gradlib.atomistic._runtime.warning import warn

Search = HostSearch | DeviceSearch

_RUNGS = 16, 32, 48, 64, 96, 112, 128, 160, 192, 256, 320, 384, 512


def build(search: Search, layout: Layout, skin: float, depth: float, count: int, size: int, length: int) -> Neighbors:
    """The list of a searched structure, padded to `length` atoms, in at least `count` blocks of `size`.

    It reaches `depth` beyond the cutoffs where the slots allow, and has overflowed if it does not reach `skin`.
    """
    positions, own_types, cell, pbc = search.structure
    types = padded(own_types, length, len(layout.type_map))
    atoms, block_types = arrange(layout, types, np.arange(len(own_types)), size, count)
    index, shifts, margins = search.fill(layout, depth, atoms, length)
    flags = np.asarray((margins < skin).any()), margins, np.asarray(False)
    fields: Any = types, padded(positions, length), cell, np.ones(()), *flags
    return Neighbors(Blocks(atoms, block_types, index, shifts), *fields, layout=layout, skin=skin, pbc=pbc)  # type: ignore[misc]


def for_user(
    structures: Sequence[Structure], needs: Needs, skin: float, capacity: Any
) -> tuple[list[Neighbors], list[Search]]:
    """Lists of one shape, which depends only on the number of atoms and on `capacity`, and the searches behind them."""
    n, depth, will_grow = len(structures[0].types), max(skin, LEAST_SKIN), bool(skin) and capacity is None
    nearly = max(depth, skin + will_grow * 0.05 * (max(needs.cutoffs) + skin))
    searches = []
    for number, structure in enumerate(structures):
        with blaming(f"structure {number}") if len(structures) > 1 else contextlib.nullcontext():
            searches.append(_search(structure, needs, nearly, n if n >= tuning().lists_on_device else None))

    def most(depth: float) -> np.ndarray:
        return np.max([search.most(depth) for search in searches], axis=0)

    needed = most(depth)
    if will_grow:
        # The atoms will move, and the list will be rebuilt in the same shape. So there is room for a liquid to
        # fluctuate, for a crystal's next shell to come in, and for far molecules to meet.
        is_present = np.isin(np.arange(len(needs.type_map)), [structure.types for structure in structures])
        needed = np.where(is_present, np.maximum(np.ceil(1.15 * needed).astype(int), most(nearly)).clip(4) + 4, 0)
    layout = needs.layout(-(-needed // 4) * 4 if capacity is None else _given_widths(needs, capacity))
    lists = [build(search, layout, skin, depth, *needs.block_shape(n), n) for search in searches]
    if any(neighbors.overflow for neighbors in lists):
        warn(
            f"neighbours were left out of the list: its capacity is {list(lists[0].capacity)}, "
            f"but {most(skin).ravel().tolist()} is needed"
        )
    return lists, searches


def search_for_host(structure: Structure, needs: Needs, skin: float) -> Search:
    """A large structure stays on a GPU."""
    n = len(structure.types)
    return _search(structure, needs, skin, _fine_rung(n) if n >= tuning().evaluates_on_device else None)


def for_host(search: Search, skin: float, *, pooled: bool) -> Neighbors:
    """A list in one of few shapes, so that structures share their compilations."""
    n, layout = len(search.structure.types), _shared_layout(search, skin, pooled)
    if isinstance(search, DeviceSearch):
        return build(search, layout, skin, skin, *search.needs.block_shape(_fine_rung(n)), _fine_rung(n))
    # In NumPy arrays, whose blocks are evaluated one by one. So their number is free, and padding is cheap.
    tier = (n > 32) + (n > 512)
    size, length = tuning().shared_blocks[tier], (32, 512, 4096)[tier]
    while length < n:
        length *= 8
    return build(search, layout, skin, skin, 0, size, length)


def _search(structure: Structure, needs: Needs, depth: float, length_on_device: int | None) -> Search:
    if length_on_device and (search := DeviceSearch(structure, needs, depth, length_on_device)).is_ordinary():
        return search
    return HostSearch(structure, needs, depth)


def _fine_rung(atoms: int) -> int:
    """`atoms` rounded up onto a ladder with two rungs to each doubling, or 16 for a size that will seldom change."""
    step = 2 ** max(0, (atoms - 1).bit_length() - (2 if atoms <= 2**14 else 5))
    return -(-atoms // step) * step


def _shared_layout(search: Search, skin: float, pooled: bool) -> Layout:
    needs, most = search.needs, search.most(skin, pooled=pooled)
    rungs = _RUNGS if len(search.structure.types) > 32 else (64 if pooled else 32, 128, 512)

    def width(count: int, limit: int) -> int:
        if not count and most.shape[1] > 3:
            return 0
        return min(rung for rung in (*rungs, limit, -(-max(count, 513) // 256) * 256) if rung >= count)

    limits = ([sum(sel)] if pooled else np.broadcast_to(sel, most.shape[1]).tolist() for sel in needs.sel)
    return needs.layout([list(map(width, *pair)) for pair in zip(most.tolist(), limits)])


def _given_widths(needs: Needs, capacity: Any) -> np.ndarray:
    """The slots [parts, types] that the user's `capacity` asks for."""
    parts, types = len(needs.cutoffs), len(needs.type_map)
    if np.ndim(capacity) == 0:
        numbers = (static_int("capacity", capacity, minimum=0),) * types
    else:
        numbers = static_ints("capacity", capacity, minimum=0)
    if max(numbers, default=0) > MAX_NEIGHBORS:
        raise ValueError(f"capacity must be at most the limit of {MAX_NEIGHBORS} neighbours, but was {capacity}")
    if len(numbers) in (types, parts * types):
        return np.broadcast_to(np.reshape(numbers, (-1, types)), (parts, types))
    if len(numbers) == sum(map(len, needs.sel)):
        return np.stack([np.broadcast_to(numbers[span], types) for span in spans(list(map(len, needs.sel)))])
    raise ValueError(
        f"capacity must be one number, one for each of the {types} types, or another list's capacity, "
        f"but was {capacity}"
    )
