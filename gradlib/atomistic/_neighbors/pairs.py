"""The search for pairs of atoms on the host, and the refusal of structures that are too dense to search."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradlib.atomistic._neighbors.structure import Structure

MAX_NEIGHBORS = 5000
"""The most neighbours of one atom, including the skin. Diamond has 1,300 within 12 Å."""

OVERLAP_DISTANCE = 1e-6
"""Atoms nearer than this, in Å, are taken to be a mistake."""

REACH = 1 + 1e-12
"""Stretches a cutoff, so that a neighbour exactly at it is found."""

_FARTHEST = 1e9  # cells from the origin
_MANY_BINS = 1000
_HARMLESS_PAIRS = 1e6  # up to this number, pairs may be stored first and counted afterwards


class Pairs(NamedTuple):
    """Pairs in both directions, by first atom. A vector is `positions[second] - positions[first] + shifts @ cell`."""

    first: np.ndarray
    second: np.ndarray
    shifts: np.ndarray
    distances: np.ndarray
    bounds: np.ndarray
    """[n + 1]: the pairs of atom i are those from `bounds[i]` to `bounds[i + 1]`."""


def find_pairs(structure: Structure, cutoff: float) -> Pairs:
    """All pairs within `cutoff`, periodic images included."""
    import vesin

    positions, cell, pbc = structure.positions, structure.cell, structure.pbc
    if not len(positions):
        return Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros((0, 3), np.int32), np.zeros(0), np.zeros(1, int))
    cutoff *= REACH
    box, change = _search_box(cell, np.array(pbc), cutoff)
    inverse = np.linalg.inv(box)
    fractions, reach = positions @ inverse, cutoff * np.linalg.norm(inverse, axis=0)  # in cells
    if np.abs(fractions).max() > _FARTHEST:
        raise ValueError(f"positions must lie within 1e9 cells of the origin, but reached {np.abs(positions).max():g}")
    if len(positions) ** 2 * np.where(pbc, 2 * reach + 1, 1).prod() > _HARMLESS_PAIRS:
        _refuse_if_too_dense(fractions, box, np.array(pbc), cutoff, reach)

    search = vesin.NeighborList(cutoff=cutoff, full_list=True, sorted=True)
    if (squeezed := _without_voids(fractions, box, np.array(pbc), 1.01 * reach)) is None:
        first, second, shifts, distances = search.compute(positions, box, list(pbc), "ijSd")
    else:
        first, second, shifts, distances = search.compute(*squeezed[:2], list(pbc), "ijSd")
        shifts += squeezed[2][first] - squeezed[2][second]
    first, second = first.astype(np.int64, copy=False), second.astype(np.int64, copy=False)
    bounds = np.searchsorted(first, np.arange(len(positions) + 1))
    if len(first):
        nearest = distances.argmin()
        if distances[nearest] < OVERLAP_DISTANCE:
            a, b = sorted((first[nearest], second[nearest]))
            image = ", counting periodic images" if shifts[nearest].any() else ""
            raise ValueError(f"atoms {a} and {b} coincide: they are within {OVERLAP_DISTANCE:g} Å of each other{image}")
        if (most := np.diff(bounds).max()) > MAX_NEIGHBORS:
            _refuse(most, cutoff)
    shifts = shifts if change is None else (shifts @ change).astype(np.int32)
    return Pairs(first, second, shifts, distances, bounds)


def are_apart(positions: np.ndarray) -> bool:
    """Whether `find_pairs` surely accepts these few atoms, with no cell."""
    squares = ((positions[:, None] - positions) ** 2).sum(-1)
    return (
        np.count_nonzero(squares < (2 * OVERLAP_DISTANCE) ** 2) == len(positions) and abs(positions).max() < _FARTHEST
    )


def joined(structures: Sequence[Structure], found: Sequence[Pairs]) -> tuple[Structure, Pairs]:
    """Several structures as one. Its cell is the unit matrix, so its shifts are vectors in Å and not integers."""
    starts = np.cumsum([0, *(len(structure.types) for structure in structures)])
    moved = (
        (each.first + start, each.second + start, each.shifts @ structure.cell, each.distances)
        for each, structure, start in zip(found, structures, starts)
    )
    first, second, shifts, distances = map(np.concatenate, zip(*moved))
    positions, types = (np.concatenate(arrays) for arrays in zip(*(structure[:2] for structure in structures)))
    fparams, aparams = [each.fparam for each in structures], [each.aparam for each in structures]
    fparam = None if fparams[0] is None else np.repeat(np.array(fparams), np.diff(starts), axis=0)
    aparam = None if aparams[0] is None else np.concatenate(list(map(np.asarray, aparams)))
    bounds = np.searchsorted(first, np.arange(len(types) + 1))
    whole = Structure(positions, types, np.eye(3), (True, True, True), fparam, aparam)
    return whole, Pairs(first, second, shifts, distances, bounds)


def is_plain(structure: Structure, cutoff: float) -> bool:
    """Whether the cell is compact as it stands, and no atom is so far away that `find_pairs` might refuse it."""
    box, change = _search_box(structure.cell, np.array(structure.pbc), cutoff)
    return change is None and np.abs(structure.positions).max() * np.abs(np.linalg.inv(box)).sum() < _FARTHEST


def _search_box(cell: np.ndarray, pbc: np.ndarray, cutoff: float) -> tuple[np.ndarray, np.ndarray | None]:
    """A full, compact basis for the same lattice, and the integer matrix that makes it from `cell`, if one does."""
    box = cell.copy()
    if not pbc.all():
        box[~pbc] = np.linalg.svd(cell)[2][pbc.sum() :]  # unit vectors at right angles to the periodic ones
    lengths, heights = np.linalg.norm(box, axis=1), 1 / np.linalg.norm(np.linalg.inv(box), axis=0)
    if lengths[pbc].min(initial=np.inf) < OVERLAP_DISTANCE:
        raise ValueError(
            f"each atom coincides with its own image: a cell vector is shorter than {OVERLAP_DISTANCE:g} Å"
        )
    if (heights > np.minimum(lengths / 3, cutoff)).all():
        return box, None
    from ase.geometry import minkowski_reduce

    change = minkowski_reduce(box, pbc)[1]
    return change @ box, change


def _without_voids(fractions: np.ndarray, box: np.ndarray, pbc: np.ndarray, reach: Any) -> tuple[Any, ...] | None:
    """If most of the space is empty: positions and a smaller box with the same pairs, and each atom's wrapping.

    vesin has a limited number of bins, so that a far atom or a wide vacuum would put all the others into one.
    """
    if np.prod(np.where(pbc, 1, np.ptp(fractions, axis=0) + reach) / reach) <= max(len(fractions), _MANY_BINS):
        return None
    wraps = np.where(pbc, np.floor(fractions), 0)
    fractions, squeezed = fractions - wraps, box.copy()
    for axis, column in enumerate(fractions.T):
        order, around = np.argsort(column), 1 - np.ptp(column)
        gaps = np.diff(column[order], prepend=column.min())
        # Each stretch between voids is measured from its own start, so that a far atom costs the others no digits.
        begins = gaps > reach[axis]
        within = column[order] - column[order][np.maximum.accumulate(np.where(begins, np.arange(len(order)), 0))]
        column[order] = within + np.cumsum(np.where(begins, np.roll(within, 1) + reach[axis], 0))
        if pbc[axis]:
            squeezed[axis] *= column.max() + min(around, reach[axis])
    return fractions @ box, squeezed, wraps.astype(np.int32)


def _refuse_if_too_dense(fractions: np.ndarray, box: np.ndarray, pbc: np.ndarray, cutoff: float, reach: Any) -> None:
    """Counts the neighbours of one atom in the densest region, which takes time and memory linear in atoms."""
    bins = np.floor(np.where(pbc, fractions % 1, fractions) / reach) @ [1.0, 2.0**17, 2.0**34]
    _, members, sizes = np.unique(bins, return_index=True, return_counts=True)
    offsets = fractions - fractions[members[sizes.argmax()]]
    offsets -= np.where(pbc, offsets.round(), 0)
    offsets = offsets[(np.abs(offsets) <= reach).all(1)]
    images = np.where(pbc, np.floor(reach + 0.5), 0)
    if len(offsets) * np.prod(2 * images + 1) > 200 * MAX_NEIGHBORS:  # in a compact basis over 1 in 200 are neighbours
        _refuse(None, cutoff)
    shifts = np.indices((2 * images + 1).astype(int)).reshape(3, -1).T - images
    count = (np.linalg.norm((offsets[:, None] + shifts) @ box, axis=-1) <= cutoff).sum() - 1
    if count > MAX_NEIGHBORS:
        _refuse(count, cutoff)


def _refuse(count: int | None, cutoff: float) -> NoReturn:
    raise ValueError(
        f"an atom has {'too many' if count is None else count} neighbours within {cutoff:.4g} Å, and the limit is "
        f"{MAX_NEIGHBORS}; positions and cell must be in Å, and the usual cause is that they are in nanometres"
    )
