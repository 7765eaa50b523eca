"""The one survey of a structure against a model: too many neighbours for `sel`, or atoms too close for the tables.

Its judgements take counts and distances from a search on the host, or from the slots of a list in traced code.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.pairs import COINCIDENT
from gradlib.atomistic._neighbors.slots import Slots, squared_lengths
from gradlib.atomistic._runtime.warning import warn

_ROUNDING = 1 - 1e-5  # a pair exactly at min_distance is not too close


class Findings(NamedTuple):
    """Of some atoms. They travel as one array of integers: that of more atoms is the largest, and of none zero."""

    needed: Any
    """The `sel` that would hold all neighbours."""
    crowded: Any
    """Whether the model's own is too small."""
    beyond_tables: Any
    coincident: Any
    """One more than the number of an atom that coincides with another, or is closer than a pair table reaches."""

    @classmethod
    def of(cls, array: Any) -> "Findings":
        return cls(array[:-3], array[-3] > 0, array[-2] > 0, array[-1])


def no_findings(model: Model) -> np.ndarray:
    return np.zeros(len(model.sel) + 3, np.int32)


def crowding(model: Model, counts: np.ndarray, types: np.ndarray) -> tuple[np.ndarray, bool]:
    """`Findings.needed` and `Findings.crowded`, from the neighbours within the cutoffs [atoms, parts, types]."""
    needed, crowded = _crowding_of_each(model, counts, types, np)
    return needed.max(0, initial=0), bool(crowded.any())


def _crowding_of_each(model: Model, counts: Any, types: Any, xp: Any) -> tuple[Any, Any]:
    needed, crowded = [], xp.zeros(types.shape, bool)
    for i, part in enumerate(model.parts):
        settings, by_type = part.settings, counts[..., i, :]
        total = by_type.sum(-1, keepdims=True, dtype=by_type.dtype)
        needed.append(taking_slots := total if settings.mixed else by_type)
        if settings.dropped and not settings.mixed:  # such neighbours count in the total alone
            taking_slots = xp.where(xp.asarray(settings.pair_matrix(settings.dropped))[types], 0, by_type)
            crowded |= total[..., 0] > sum(settings.sel)
        crowded |= (taking_slots > np.array(settings.sel)).any(-1)
    return xp.concatenate(needed, axis=-1), crowded


def ignored_pairs(model: Model) -> np.ndarray:
    """[types, types]: whether no network ever sees the distance between two such atoms."""
    every = [part.settings for part in model.parts]
    return np.all([settings.pair_matrix(settings.excluded + settings.dropped) for settings in every], axis=0)


def dropped_pairs(model: Model) -> np.ndarray:
    """[types, types]: whether not even a pair table sees it."""
    return model.parts[0].settings.pair_matrix(model.parts[0].settings.dropped)


def beyond_tables(model: Model, distances: Any, xp: Any) -> Any:
    return distances < (0 if model.min_distance is None else xp.asarray(model.min_distance) * _ROUNDING)


def closest_seen(model: Model, slots: Slots, types: Array) -> Array:
    """For each atom, the shortest distance that reaches a network."""
    ignored = ignored_pairs(model)
    return _closest(slots, slots.filled & ~slots.of_pairs(ignored, types) if ignored.any() else slots.filled)


def of_slots(model: Model, slots: Slots, atoms: Array, types: Array) -> Array:
    """The findings for `atoms`, whose shape the other arrays start with."""
    squares = squared_lengths(slots.vectors)
    inside = (slots.filled & (squares <= part.settings.rcut**2) for part in model.parts)
    if all(part.settings.mixed for part in model.parts):  # only the total matters, and the types may be many
        counts = jnp.stack([flags.sum(-1, jnp.int32, keepdims=True) for flags in inside], axis=-2)
    else:
        counts = jnp.stack([slots.count_by_type(flags, len(model.type_map)) for flags in inside], axis=-2)
    needed, crowded = _crowding_of_each(model, counts, types, jnp)
    is_beyond = beyond_tables(model, closest_seen(model, slots, types), jnp)
    is_too_close = _closest(slots, slots.filled) < COINCIDENT
    if model.short_range is not None:
        counted = slots.filled & ~slots.of_pairs(dropped_pairs(model), types)
        is_too_close |= _closest(slots, counted) < model.short_range.start
    coincident = jnp.where(is_too_close, atoms + 1, 0)
    columns = jnp.stack([*jnp.unstack(needed, axis=-1), crowded, is_beyond, coincident], dtype=jnp.int32)
    return columns.reshape(len(columns), -1).max(1)


def _closest(slots: Slots, counted: Array) -> Array:
    return jnp.sqrt(jnp.where(counted, squared_lengths(slots.vectors), jnp.inf).min(-1, initial=jnp.inf))


def too_close(model: Model, atom: str) -> ValueError:
    """For an atom in `Findings.coincident`."""
    if model.short_range is not None and (start := model.short_range.start) > COINCIDENT:
        return ValueError(f"{atom} and another are closer than {start:g} Å, where the model's pair table starts")
    return ValueError(f"{atom} coincides with another, to within {COINCIDENT:g} Å")


def warn_if_on_tangents(model: Model, form: Model) -> None:
    """A compressed graph has nothing else to go on, and DeePMD-kit does the same."""
    if form is not model and not model.has_networks:
        warn(
            f"some atoms are closer than {model.min_distance:.3g} Å, where the tables of this compressed graph end. "
            "It follows their tangents there, which is not what it was trained to give"
        )


def warn_if_crowded(model: Model, needed: np.ndarray, crowded: Any) -> None:
    """Dropping the farthest is how DeePMD-kit defines the model, and how it was trained, so the result stands."""
    if crowded:
        warn(
            f"more neighbours than the model has slots for: sel is {list(model.sel)}, but {needed.tolist()} is "
            "needed. The farthest are dropped, which makes the energy discontinuous"
        )
