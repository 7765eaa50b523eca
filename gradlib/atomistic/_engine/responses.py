"""What the derivatives beyond the first share: which atoms a centre feels, and how its slopes respond to them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine import survey
from gradlib.atomistic._engine.curvature import curvature
from gradlib.atomistic._engine.forms import can_pool
from gradlib.atomistic._engine.sites import Sites
from gradlib.atomistic._model.model import Model, needs_of
from gradlib.atomistic._neighbors import building
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import Blocks, Layout, arrange
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.structure import Structure

Progress = Callable[[int, int], None]


class Surveyed(NamedTuple):
    form: Model
    neighbors: ListRecord
    crowded: bool


def surveyed(forms: Sequence[Model], structure: Structure) -> Surveyed:
    """The first of a model's `forms` that covers `structure`, and a list for it. It warns like `evaluate`."""
    model = forms[-1]
    search = HostSearch(structure, needs_of(model), 0.0)
    needed, crowded = survey.crowding(model, search.counts(0.0), structure.types)
    survey.warn_if_crowded(model, needed, crowded)
    closest = search.closest(survey.ignored_pairs(model))
    form = next((form for form in forms[:-1] if not survey.beyond_tables(form, closest, np)), model)
    survey.warn_if_on_tangents(forms[0], form)
    if model.short_range is not None and search.closest(survey.dropped_pairs(model)) < model.short_range.start:
        raise survey.too_close(model, "an atom")
    return Surveyed(form, building.for_host(search, 0.0, pooled=can_pool(form, crowded)), crowded)


def checked_atoms(atoms: Any, n: int, name: str = "atoms") -> np.ndarray:
    """Indices from 0 to n - 1. None stands for all."""
    indices = np.arange(n) if atoms is None else np.asarray(atoms)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of indices, but was {atoms!r}")
    if (outside := indices[(indices < -n) | (indices >= n)]).size:
        raise ValueError(f"{name} must be indices of the {n} atoms, but held {outside[0]}")
    return indices.astype(np.intp) % max(n, 1)


class Centres:
    """The rows of a host list by atom, from which blocks of any centres are made."""

    def __init__(self, neighbors: ListRecord) -> None:
        blocks, self._layout, self._types = neighbors.blocks, neighbors.layout, np.asarray(neighbors.types)
        atoms, _, self._index, self._shifts = (array.reshape(blocks.atoms.size, *array.shape[2:]) for array in blocks)
        self._rows = np.zeros(len(self._types) + 1, np.intp)
        self._rows[atoms] = np.arange(len(atoms))

    def felt(self, centres: np.ndarray, among: np.ndarray) -> np.ndarray:
        """[centres, slots + 1]: those `among` that move a centre's vectors, each once, and then -1."""
        felt = np.column_stack([self._index[self._rows[centres]], centres.astype(np.int32)])
        felt = np.sort(np.where(np.isin(felt, among), felt, -1), axis=1)
        felt[:, 1:][felt[:, 1:] == felt[:, :-1]] = -1  # images move with their atom
        return np.sort(felt, axis=1)[:, ::-1]

    def tasks(self, size: int, centres: np.ndarray, *lists: np.ndarray) -> list[tuple[Any, ...]]:
        """Single blocks of `centres`, which may repeat, each with its share of `lists` of atoms [centres, count].

        A share is [count, size], with -1 in a block's empty places.
        """
        n, count = len(self._types), len(centres)
        chosen, types = arrange(self._layout, self._types[centres], np.arange(count), size)
        is_atom, chosen = (chosen < count)[..., None], chosen.clip(max=count - 1)
        atoms, rows = np.where(is_atom[..., 0], centres[chosen], n).astype(np.int32), self._rows[centres[chosen]]
        blocks = Blocks(atoms, types, np.where(is_atom, self._index[rows], np.int32(n)), self._shifts[rows])
        shares = [np.where(is_atom, each[chosen], -1).astype(np.int32).swapaxes(1, 2) for each in lists]
        return [(Blocks(*(a[i : i + 1] for a in blocks)), *(share[i] for share in shares)) for i in range(len(atoms))]


def signs(block: Blocks, moved: Array, dtype: Any) -> Array:
    """[count, size, slots]: how a block's vectors follow the atoms `moved` [count, size], one for each centre."""
    return (block.index[0] == moved[..., None]).astype(dtype) - (block.atoms[0, :, None] == moved[..., None])


def directions(block: Blocks, moved: Array, dtype: Any) -> Array:
    """[count, 3, size, slots, 3]: the same, for a move along each axis."""
    return signs(block, moved, dtype)[:, None, ..., None] * jnp.eye(3, dtype=dtype)[:, None, None, :]


def to_moves(respond: Callable[[Array], Array], block: Blocks, moved: Array, dtype: Any) -> Array:
    """`respond` to each of the `directions`."""
    each = directions(block, moved, dtype)
    return jax.vmap(respond)(jax.lax.collapse(each, 0, 2)).reshape(each.shape)


def responses(layout: Layout, model: Model, sites: Sites, block: Blocks, moved: Array, together: int) -> Array:
    """How each dE/d(vector) changes along the `directions`, `together` at a time, up to where `moved` is all -1."""
    respond = curvature(model, layout, sites)

    def add(step: Array, found: Array) -> Array:
        some = jax.lax.dynamic_slice_in_dim(moved, step * together, together)
        return jax.lax.dynamic_update_slice_in_dim(
            found, to_moves(respond, block, some, model.dtype), step * together, 0
        )

    steps = (moved[::together] >= 0).any(1).sum()
    return jax.lax.fori_loop(0, steps, add, jnp.zeros((len(moved), 3, *block.index.shape[1:], 3), model.dtype))
