"""What may be wrong around an atom: more neighbours than `sel`, or a neighbour that is too close.

The same rules apply to the result of a search on the host, and to the slots of a list in compiled code.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine.protocol import LocalModel, Sites
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import Layout, ListSpec
from gradlib.atomistic._neighbors.pairs import OVERLAP_DISTANCE
from gradlib.atomistic._neighbors.slots import Slots, pair_matrix, squared_lengths
from gradlib.atomistic._runtime.warning import warn

_ROUNDING = 1 - 1e-5  # a pair exactly at min_distance is not too close


class Diagnostics(NamedTuple):
    """One entry for each atom. Compiled code returns them as the columns of one array of floats."""

    closest: Any
    """The distance to the nearest neighbour that the model's tables would see."""
    too_close: Any
    """Whether that distance is below the `min_distance` of the variant in use."""
    overlaps: Any
    """Whether a neighbour coincides with the atom, or is closer than the model's `least_distance`."""
    exceeds_sel: Any
    needed: Any
    """[atoms, len(sel)], the `sel` that would hold all of the atom's neighbours."""

    @classmethod
    def from_columns(cls, array: Any) -> "Diagnostics":
        return cls(array[..., 0], array[..., 1] > 0, array[..., 2] > 0, array[..., 3] > 0, array[..., 4:])


def column_count(spec: ListSpec) -> int:
    return 4 + sum(map(len, spec.sel))


def of_sites(model: LocalModel, layout: Layout, sites: Sites) -> Array:
    """The columns of `Diagnostics`: [blocks, size, columns]."""
    spec, slots = model.list_spec, sites.slots(layout)
    inside = (slots.filled & (squared_lengths(slots.vectors) <= cutoff**2) for cutoff in spec.cutoffs)
    if spec.has_sel_by_type:
        counts = jnp.stack([slots.count_by_type(flags, len(spec.type_map)) for flags in inside], axis=-2)
    else:  # only the total matters, and there may be many types
        counts = jnp.stack([flags.sum(-1, jnp.int32, keepdims=True) for flags in inside], axis=-2)
    needed, exceeds_sel = compare_with_sel(spec, counts, sites.types, jnp)
    closest = _closest(slots, sites.types, spec, spec.unseen_pairs)
    overlaps = _closest(slots, sites.types, spec, ()) < OVERLAP_DISTANCE
    if spec.least_distance:
        overlaps |= _closest(slots, sites.types, spec, spec.pair_exclude_types) < spec.least_distance
    columns = closest, is_below(model, closest, jnp), overlaps, exceeds_sel, *jnp.unstack(needed, axis=-1)
    return jnp.stack(columns, axis=-1, dtype=closest.dtype)


def of_search(model: LocalModel, search: HostSearch) -> Diagnostics:
    spec = model.list_spec
    needed, exceeds_sel = compare_with_sel(spec, search.counts(0.0), search.structure.types, np)
    closest = search.closest(spec.unseen_pairs)
    overlaps = (search.closest(spec.pair_exclude_types) if spec.least_distance else closest) < spec.least_distance
    return Diagnostics(closest, is_below(model, closest, np), overlaps, exceeds_sel, needed)


def compare_with_sel(spec: ListSpec, counts: Any, types: Any, xp: Any) -> tuple[Any, Any]:
    """`Diagnostics.needed` and `exceeds_sel`, from the number of neighbours in the cutoffs [atoms, parts, types]."""
    needed, exceeds = [], xp.zeros(types.shape, bool)
    for part, sel in enumerate(spec.sel):
        by_type = counts[..., part, :]
        total = by_type.sum(-1, keepdims=True, dtype=by_type.dtype)
        needed.append(taking_slots := by_type if len(sel) > 1 else total)
        if spec.pair_exclude_types and len(sel) > 1:  # an excluded neighbour counts only toward the total
            is_excluded = xp.asarray(pair_matrix(spec.pair_exclude_types, len(sel)))[types]
            taking_slots = xp.where(is_excluded, 0, by_type)
            exceeds |= total[..., 0] > sum(sel)
        exceeds |= (taking_slots > np.array(sel)).any(-1)
    return xp.concatenate(needed, axis=-1), exceeds


def is_below(model: LocalModel, distances: Any, xp: Any) -> Any:
    """Whether `distances` are below the model's `min_distance`. All are, if that is NaN."""
    if model.min_distance is None:
        return xp.zeros(xp.shape(distances), bool)
    return ~(distances >= xp.asarray(model.min_distance) * _ROUNDING)


def too_close(model: LocalModel, layout: Layout, sites: Sites) -> Array:
    """`Diagnostics.too_close` alone: [blocks, size]."""
    spec, sites = model.list_spec, jax.lax.stop_gradient(sites)
    return is_below(model, _closest(sites.slots(layout), sites.types, spec, spec.unseen_pairs), jnp)


def _closest(slots: Slots, types: Array, spec: ListSpec, ignored: Any) -> Array:
    counted = (
        slots.filled & ~slots.of_pairs(pair_matrix(ignored, len(spec.type_map)), types) if ignored else slots.filled
    )
    return jnp.sqrt(jnp.where(counted, squared_lengths(slots.vectors), jnp.inf).min(-1, initial=jnp.inf))


def report(model: LocalModel, found: Diagnostics, atoms: np.ndarray | None = None) -> None:
    """Raises or warns, for a host function that has used `model` on `atoms`, by default on all."""
    if found.overlaps.any():
        first = found.overlaps.argmax()
        atom, least = f"atom {first if atoms is None else atoms[first]}", model.list_spec.least_distance
        if least > OVERLAP_DISTANCE:
            raise ValueError(f"{atom} and another are closer than {least:g} Å, where the model's pair table starts")
        raise ValueError(f"{atom} coincides with another, to within {OVERLAP_DISTANCE:g} Å")
    warn_about_sel(model.list_spec, found.needed, found.exceeds_sel)
    if model.extrapolation_warning and found.too_close.any():
        warn(f"some atoms are closer than {model.min_distance:.3g} Å, {model.extrapolation_warning}")


def warn_about_sel(spec: ListSpec, needed: np.ndarray, exceeds_sel: np.ndarray) -> None:
    """It is only a warning, because DeePMD-kit defines and trains the model with the farthest neighbours dropped."""
    if exceeds_sel.any():
        warn(
            f"more neighbours than the model has slots for: sel is {list(sum(spec.sel, ()))}, but "
            f"{needed.max(0).astype(int).tolist()} is needed. The farthest are dropped, which makes the energy "
            "discontinuous"
        )
