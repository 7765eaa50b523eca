"""Builds neighbour lists from a search: for users, for the host functions, and for training."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradlib._core.arguments import static_int, static_ints
from gradlib.atomistic._neighbors import shapes
from gradlib.atomistic._neighbors.device_search import DeviceSearch
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import Blocks, Layout, ListSpec, arrange
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS
from gradlib.atomistic._neighbors.record import LEAST_SKIN
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._neighbors.structure import Structure, blaming, padded
from gradlib.atomistic._runtime.tuning import tuning
from gradlib.atomistic._runtime.warning import warn

Search = HostSearch | DeviceSearch


def build(
    search: Search, layout: Layout, skin: float, depth: float, count: int, size: int, length: int, centres: Any = None
) -> Neighbors:
    """The list of a searched structure, padded to `length` atoms, in at least `count` blocks of `size`.

    It reaches `depth` beyond the cutoffs where the slots allow, and has overflowed if it does not reach `skin`. If
    `centres` are given, only those atoms get their neighbours.
    """
    positions, own_types, cell, pbc = search.structure[:4]
    types = padded(own_types, length, len(layout.type_map))
    atoms, block_types = arrange(layout, types, np.arange(len(own_types)) if centres is None else centres, size, count)
    index, shifts, margins = search.fill(layout, depth, atoms, length)
    flags = np.asarray((margins < skin).any()), margins, np.asarray(False)
    fields: Any = types, padded(positions, length), cell, np.ones(()), *flags
    return Neighbors(Blocks(atoms, block_types, index, shifts), *fields, layout=layout, skin=skin, pbc=pbc)  # type: ignore[misc]


def for_user(
    structures: Sequence[Structure], spec: ListSpec, skin: float, capacity: Any
) -> tuple[list[Neighbors], list[Search]]:
    """Lists of one shape, which depends only on the number of atoms and on `capacity`, and the searches behind them."""
    n, depth, will_grow = len(structures[0].types), max(skin, LEAST_SKIN), bool(skin) and capacity is None
    nearly = max(depth, skin + will_grow * 0.05 * (max(spec.cutoffs) + skin))
    searches = []
    for number, structure in enumerate(structures):
        with blaming(f"structure {number}") if len(structures) > 1 else contextlib.nullcontext():
            searches.append(_search(structure, spec, nearly, n if n >= tuning().lists_on_device else None))

    def most(depth: float) -> np.ndarray:
        return np.max([search.most(depth) for search in searches], axis=0)

    if capacity is not None:
        layout = spec.layout(_given_widths(spec, capacity))
    elif will_grow:
        is_present = np.isin(np.arange(len(spec.type_map)), [structure.types for structure in structures])
        layout = spec.layout(shapes.slots_for_moving_atoms(most(depth), most(nearly), is_present))
    else:
        layout = spec.layout(shapes.exact_slots(most(depth)))
    lists = [build(search, layout, skin, depth, *shapes.list_blocks(spec, n), n) for search in searches]
    if any(neighbors.overflow for neighbors in lists):
        warn(
            f"neighbours were left out of the list: its capacity is {list(lists[0].capacity)}, "
            f"but {most(skin).ravel().tolist()} is needed"
        )
    return lists, searches


def search_for_host(structure: Structure, spec: ListSpec, skin: float) -> Search:
    """A large structure stays on a GPU."""
    n = len(structure.types)
    return _search(structure, spec, skin, shapes.device_length(n) if n >= tuning().evaluates_on_device else None)


def for_host(search: Search, skin: float, *, pooled: bool, widths: Any = None, centres: Any = None) -> Neighbors:
    """A list in one of few shapes, so that structures share their compilations. `widths` must be enough."""
    n, spec = len(search.structure.types), search.spec
    layout = spec.layout(widths or shapes.host_slots(spec, search.most(skin, pooled=pooled), n))
    if isinstance(search, DeviceSearch):
        return build(
            search, layout, skin, skin, *shapes.list_blocks(spec, shapes.device_length(n)), shapes.device_length(n)
        )
    return build(search, layout, skin, skin, 0, shapes.host_block(n), shapes.host_length(n), centres)


def _search(structure: Structure, spec: ListSpec, depth: float, length_on_device: int | None) -> Search:
    if length_on_device and (search := DeviceSearch(structure, spec, depth, length_on_device)).is_ordinary():
        return search
    return HostSearch(structure, spec, depth)


def _given_widths(spec: ListSpec, capacity: Any) -> np.ndarray:
    """The slots [parts, types] that the user's `capacity` asks for."""
    parts, types = len(spec.cutoffs), len(spec.type_map)
    if np.ndim(capacity) == 0:
        numbers = (static_int("capacity", capacity, minimum=0),) * types
    else:
        numbers = static_ints("capacity", capacity, minimum=0)
    if max(numbers, default=0) > MAX_NEIGHBORS:
        raise ValueError(f"capacity must be at most the limit of {MAX_NEIGHBORS} neighbours, but was {capacity}")
    if len(numbers) in (types, parts * types):
        return np.broadcast_to(np.reshape(numbers, (-1, types)), (parts, types))
    if len(numbers) == sum(map(len, spec.sel)):
        return np.stack([np.broadcast_to(numbers[span], types) for span in spans(list(map(len, spec.sel)))])
    raise ValueError(
        f"capacity must be one number, one for each of the {types} types, or another list's capacity, "
        f"but was {capacity}"
    )
