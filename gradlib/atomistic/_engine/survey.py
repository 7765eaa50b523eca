"""The one survey of a structure against a model: too many neighbours for `sel`, or atoms too close for the tables.

Its judgements take counts and distances from a search on the host, or from the slots of a list in traced code.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.layout import Layout
from gradlib.atomistic._neighbors.pairs import COINCIDENT
from gradlib.atomistic._neighbors.slots import count_by_type, spans, squared_lengths
from gradlib.atomistic._warning import warn

_ROUNDING = 1 - 1e-5  # a pair exactly at min_distance is not too close


class Findings(NamedTuple):
    """Of some atoms, as integers. Those of more atoms are the largest of each, and those of none are zero."""

    needed: Any
    """The `sel` that would hold all neighbours."""
    crowded: Any
    """Whether the model's own is too small."""
    beyond_tables: Any
    coincident: Any
    """One more than the number of an atom that coincides with another."""


def no_findings(model: Model) -> Findings:
    return Findings(np.zeros(len(model.sel), np.int32), *np.zeros((3,), np.int32))


def crowding(model: Model, counts: Any, types: Any, xp: Any) -> tuple[Any, Any]:
    """`Findings.needed` and `Findings.crowded`, from the neighbours within the cutoffs [atoms, parts, types]."""
    needed, crowded = [], xp.zeros((), bool)
    for i, part in enumerate(model.parts):
        settings, by_type = part.settings, counts[:, i]
        total = by_type.sum(-1, keepdims=True, dtype=by_type.dtype)
        needed.append((total if settings.mixed else by_type).max(0, initial=0))
        taking_slots = xp.where(xp.asarray(settings.pair_matrix(settings.dropped))[types], 0, by_type)
        crowded |= (total > sum(settings.sel)).any() | (taking_slots > np.array([settings.slots_by_type])).any()
    return xp.concatenate(needed), crowded


def closest_seen(model: Model, nearest: Any, types: Any, xp: Any) -> Any:
    """For each atom, the shortest distance that reaches a network, from that to each type [..., types]."""
    every = [part.settings for part in model.parts]
    ignored = np.all([settings.pair_matrix(settings.excluded + settings.dropped) for settings in every], axis=0)
    return (xp.where(xp.asarray(ignored)[types], xp.inf, nearest) if ignored.any() else nearest).min(-1)


def beyond_tables(model: Model, nearest: Any, types: Any, xp: Any) -> Any:
    """For each atom, whether it has a neighbour closer than the tables cover."""
    if model.min_distance is None:
        return xp.zeros(types.shape, bool)
    return closest_seen(model, nearest, types, xp) < xp.asarray(model.min_distance) * _ROUNDING


def nearest_in_slots(layout: Layout, vectors: Array, filled: Array) -> Array:
    """[..., types], from `vectors` [..., slots, 3]."""
    squares = jnp.where(filled, squared_lengths(vectors), jnp.inf)
    return jnp.sqrt(jnp.stack([squares[..., span].min(-1, initial=jnp.inf) for span in spans(layout.segments)], -1))


def of_slots(model: Model, layout: Layout, atoms: Array, types: Array, vectors: Array, filled: Array) -> Findings:
    """The findings for `atoms`, whose shape the other arrays start with."""
    squares, nearest = squared_lengths(vectors), nearest_in_slots(layout, vectors, filled)
    counts = jnp.stack([count_by_type(filled & (squares <= r**2), layout.segments) for r in layout.cutoffs], axis=-2)
    found = (
        *crowding(model, counts.reshape(atoms.size, *counts.shape[-2:]), types.ravel(), jnp),
        beyond_tables(model, nearest, types, jnp).any(),
        jnp.where(nearest.min(-1) < COINCIDENT, atoms + 1, 0).max(),
    )
    return Findings(*(value.astype(jnp.int32) for value in found))


def warn_if_crowded(model: Model, needed: np.ndarray, crowded: Any) -> None:
    """Dropping the farthest is how DeePMD-kit defines the model, and how it was trained, so the result stands."""
    if crowded:
        warn(
            f"more neighbours than the model has slots for: sel is {list(model.sel)}, but {needed.tolist()} is "
            "needed. The farthest are dropped, which makes the energy discontinuous"
        )
