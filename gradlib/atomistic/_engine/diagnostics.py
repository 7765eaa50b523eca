"""What can make an energy wrong: as flags for JAX code, and as warnings for the host functions."""

import functools
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine.energy import Inputs, Sites, map_blocks
from gradlib.atomistic._model.environment import count_by_type, squared_lengths
from gradlib.atomistic._neighbors.host_search import COINCIDENT, Pairs
from gradlib.atomistic._neighbors.neighbor_list import Blocks, Layout, Neighbors, count_pairs, needed_slots
from gradlib.atomistic._neighbors.sharding import over_blocks
from gradlib.atomistic._neighbors.structure import Structure

if TYPE_CHECKING:
    from gradlib.atomistic._potential import Potential


class Check(NamedTuple):
    """The result of `Potential.check`.

    Attributes:
        ok: none of the flags is set, and positions and cell are finite.
        overflow: neighbours were left out, because there are more than `sel` or than the list's `capacity`.
        needed: the most neighbours within the cutoff that an atom has in the list, laid out like `sel`.
        too_close: two atoms are closer than the tables cover, or coincide.
        stale: the list was built for another cell, or for positions more than half its skin away.
    """

    ok: Array
    overflow: Array
    needed: Array
    too_close: Array
    stale: Array


class Survey(NamedTuple):
    """The surroundings of some atoms."""

    counts: Any
    """[atoms, parts, types], the neighbours within each part's cutoff."""
    nearest: Any
    """[atoms], the distance to the nearest neighbour."""
    nearest_used: Any
    """[atoms], the same among the neighbours whose type the model does not exclude."""


class Findings(NamedTuple):
    """The worst that a survey of many atoms found."""

    needed: Any
    overflow: Any
    nearest: Any
    nearest_atom: Any
    nearest_used: Any
    nearest_used_atom: Any


def survey(model: "Potential", layout: Layout, sites: Sites) -> Survey:
    """Of one block."""
    squares = jnp.where(sites.filled, squared_lengths(sites.vectors), jnp.inf)
    counts = [count_by_type(squares <= cutoff**2, layout.segments) for cutoff in layout.cutoffs]
    slot_types = np.repeat(np.arange(len(layout.segments)), layout.segments)
    used = jnp.where(jnp.asarray(ignored_pairs(model)[:, slot_types])[sites.types], jnp.inf, squares)
    return Survey(jnp.stack(counts, axis=1), *(jnp.sqrt(x.min(-1, initial=jnp.inf)) for x in (squares, used)))


def ignored_pairs(model: "Potential") -> np.ndarray:
    """[types, types]: whether no table ever sees the distance between two such atoms."""
    every = [part.settings for part in model.parts]
    return np.all([settings.pair_matrix(settings.excluded + settings.dropped) for settings in every], axis=0)


def crowding(model: "Potential", counts: Any, types: Any, xp: Any) -> tuple[Any, Any]:
    """The `sel` that would hold all of `counts` [atoms, parts, types], and whether the model's own is too small."""
    needed, overflow = [], xp.zeros((), bool)
    for i, part in enumerate(model.parts):
        settings, by_type = part.settings, counts[:, i]
        total = by_type.sum(-1, keepdims=True, dtype=by_type.dtype)
        needed.append((total if settings.mixed else by_type).max(0, initial=0))
        taking_slots = xp.where(xp.asarray(settings.pair_matrix(settings.dropped))[types], 0, by_type)
        overflow |= (total > sum(settings.sel)).any() | (taking_slots > np.array(settings.slots_by_type)).any()
    return xp.concatenate(needed), overflow


def check(model: "Potential", inputs: Inputs, neighbors: Neighbors, stale: Array) -> Check:
    share = functools.partial(_check_blocks, neighbors.layout)
    needed, overflow, too_close = over_blocks(share, neighbors, model, inputs, combine=jax.lax.pmax)[1]
    overflow, too_close = (overflow > 0) | neighbors.overflow, too_close > 0
    return Check(~(overflow | too_close | stale), overflow, needed, too_close, stale)  # NaN makes a list stale


def _check_blocks(layout: Layout, blocks: Blocks, model: "Potential", inputs: Inputs) -> tuple[None, Any]:
    """`needed`, `overflow` and `too_close`, as integers, of which the largest over all devices counts."""
    if len(inputs.positions):
        found = map_blocks(model, lambda sites: survey(model, layout, sites), inputs, blocks)
        found, types = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), (found, blocks.types))
    else:
        counts = jnp.zeros((0, len(model.parts), len(model.type_map)), jnp.int32)
        found, types = Survey(counts, jnp.zeros(0), jnp.zeros(0)), blocks.types.ravel()[:0]
    needed, overflow = crowding(model, found.counts, types, jnp)
    too_close = (found.nearest < COINCIDENT).any()
    if model.min_distance is not None:
        too_close |= (found.nearest_used < model.min_distance * _ROUNDING).any()
    return None, (needed, overflow.astype(jnp.int32), too_close.astype(jnp.int32))


def summary(model: "Potential", found: Survey, atoms: Any, types: Any, xp: Any) -> Findings:
    """Of a survey around `atoms`, whose types are `types`, by the array module `xp`. There must be some."""
    closest = (value for x in (found.nearest, found.nearest_used) for value in (x.min(), atoms[x.argmin()]))
    return Findings(*crowding(model, found.counts, types, xp), *closest)


def summary_of_blocks(model: "Potential", found: Survey, blocks: Blocks) -> Findings:
    """`summary` in traced code, of a survey of each block."""
    found = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), found)
    return summary(model, found, blocks.atoms.ravel(), blocks.types.ravel(), jnp)


def report(model: "Potential", found: Findings) -> None:
    """Raises or warns about findings in NumPy values."""
    if found.nearest < COINCIDENT:
        raise ValueError(f"atom {found.nearest_atom} coincides with another, to within {COINCIDENT:g} Å")
    if found.overflow:
        frozen_graph = "; the frozen TensorFlow graph behind this file drops other ones" * model.source.converted_graph
        warn(
            f"more neighbours than the model has slots for: sel is {list(model.sel)}, but {found.needed.tolist()} is "
            f"needed. The farthest are dropped, which makes the energy discontinuous{frozen_graph}"
        )
    covered = 0 if model.min_distance is None else np.asarray(model.min_distance).max()  # an ensemble has several
    if found.nearest_used < covered * _ROUNDING:
        warn(
            f"atoms are closer than the tables cover: atom {found.nearest_used_atom} has a neighbour at "
            f"{found.nearest_used:.4g} Å, and min_distance is {covered:.4g} Å. The tables "
            "are extrapolated there; tabulate with a smaller min_distance"
        )


def report_list(model: "Potential", structure: Structure, pairs: Pairs, neighbors: Neighbors) -> None:
    """Warns about a list that was just built from `pairs`."""
    types = structure.types
    if neighbors.overflow:
        needed = needed_slots(model, structure, pairs, neighbors.skin).ravel().tolist()
        warn(
            f"neighbours were left out of the list: its capacity is {list(neighbors.capacity)}, but {needed} is needed"
        )
    counts = count_pairs(structure, pairs, list(neighbors.layout.cutoffs), len(model.type_map))
    nearest = np.full(len(types), np.inf)
    if model.is_tabulated and not isinstance(model.min_distance, jax.core.Tracer):
        used = ~ignored_pairs(model)[types[pairs.first], types[pairs.second]]
        np.minimum.at(nearest, pairs.first[used], pairs.distances[used])
    else:
        model = model.dense()
    if len(types):
        report(model, summary(model, Survey(counts.swapaxes(0, 1), nearest, nearest), np.arange(len(types)), types, np))


def warn(message: str) -> None:
    """Warns in the name of the first caller outside of this library."""
    package, frame, level = str(Path(__file__).parents[1]), sys._getframe(), 1
    while frame.f_back is not None and Path(frame.f_code.co_filename).is_relative_to(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


_ROUNDING = 1 - 1e-5  # the closest pair of the training data is exactly at min_distance, and is not too close
