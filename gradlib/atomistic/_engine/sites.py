"""The engine's core: from the neighbour vectors of some blocks of atoms to atomic energies and their slopes."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine import survey
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.lattice import times
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.slots import Slots, spans
from gradlib.atomistic._runtime.tuning import tuning


class Inputs(NamedTuple):
    """The inputs of the energy, checked. For several structures in one, `fparam` has a row for each atom."""

    positions: Any
    cell: Any
    fparam: Any = None
    aparam: Any = None
    pooled_types: Any = None
    """[n], the atoms' types if the list's slots are pooled."""


class Sites(NamedTuple):
    """All that the energies of a group of blocks depend on, apart from the model."""

    vectors: Array
    """[blocks, size, slots, 3], from each atom to its neighbours, in the model's dtype."""
    filled: Array
    """[blocks, size, slots]"""
    pooled_types: Array | None
    types: Array
    fparam: Array | None
    aparam: Array | None

    def slots(self, layout: Layout) -> Slots:
        return Slots(*self[:3], layout.segments)


def gather(inputs: Inputs, group: Blocks, dtype: Any) -> Sites:
    """The vectors are formed in the precision of the positions, so a large box costs a float32 model no accuracy."""
    positions, cell, fparam, aparam, types = inputs
    # The transpose of "clip" adds every empty slot's zero to the last atom.
    others = positions.at[group.index].get(mode="clip" if tuning().serial_scatters else "fill", fill_value=0)
    vectors = others - positions.at[group.atoms].get(mode="clip")[:, :, None]
    vectors += times(group.shifts.astype(cell.dtype), cell)
    fparam, aparam = (x if np.ndim(x) < 2 else x.at[group.atoms].get(mode="clip") for x in (fparam, aparam))
    types = None if types is None else types.at[group.index].get(mode="clip")
    return Sites(vectors.astype(dtype), group.index < len(positions), types, group.types, fparam, aparam)


def site_features(model: Model, layout: Layout, sites: Sites) -> Array:
    """The descriptor [blocks, size, features]. NaN for an atom that is beyond the tables."""
    return _features(model, layout, sites) + _nan_beyond_tables(model, layout, sites)[..., None]


def site_energies(model: Model, layout: Layout, sites: Sites, fused: Collection[int] = ()) -> Array:
    """The atomic energies [blocks, size], less their offsets. NaN for an atom that is beyond the tables."""
    features, fparam, aparam = _features(model, layout, sites, fused), sites.fparam, sites.aparam
    if layout.blocks_by_type is None or sum(layout.blocks_by_type) != len(features):
        by_block = (
            fparam if fparam is None or fparam.ndim > 1 else jnp.broadcast_to(fparam, (len(features), len(fparam)))
        )
        energies = _each_block(model.fitting, features, sites.types, by_block, aparam)
    else:  # one call of each fitting net, where the line above would copy its weights for every block

        def of_type(t: int, span: slice) -> Array:
            x, a = (None if each is None else jax.lax.collapse(each[span], 0, 2) for each in (features, aparam))
            centres: Any = np.full(features[span, :, 0].size, t)
            return model.fitting(x, centres, fparam, a)  # type: ignore[arg-type]

        found = [of_type(t, span) for t, span in enumerate(spans(layout.blocks_by_type)) if span.stop > span.start]
        energies = jnp.concatenate(found).reshape(sites.types.shape)
    if model.short_range is not None:
        energies = _each_block(functools.partial(blended, model, layout), energies, sites[:3], sites.types)
    return energies + _nan_beyond_tables(model, layout, sites)


def blended(model: Model, layout: Layout, energies: Array, slots: tuple[Any, Any, Any], centres: Array) -> Array:
    """The `energies` of one block from the fitting net, with the model's pair table if it has one."""
    if model.short_range is None:
        return energies
    own = layout.slots_of(0, Slots(*slots, layout.segments))
    return model.short_range.blended(energies, model.fitting, model.parts[0].settings, own, centres)


def site_gradients(model: Model, layout: Layout, sites: Sites, fused: Collection[int] = ()) -> tuple[Array, Array]:
    """`site_energies`, and the derivative of each in the vectors of its own atom.

    The parts numbered in `fused` run on their GPU kernels, and the fitting net must take their features in that order.
    """
    energies, pull = jax.vjp(lambda d: site_energies(model, layout, sites._replace(vectors=d), fused), sites.vectors)
    return energies, pull(jnp.ones_like(energies))[0]


def site_findings(model: Model, layout: Layout, group: Blocks, sites: Sites) -> Array:
    return survey.of_slots(model, sites.slots(layout), group.atoms, sites.types)


def _features(model: Model, layout: Layout, sites: Sites, fused: Collection[int] = ()) -> Array:
    def of_part(i: int) -> Array:
        def of_atoms(arrays: tuple[Any, Any, Any], types: Array) -> Array:
            slots = layout.slots_of(i, Slots(*arrays, layout.segments))
            return model.parts[i].fused(slots, types) if i in fused else model.parts[i](slots, types)

        if i not in fused:
            return _each_block(of_atoms, sites[:3], sites.types)
        every_atom = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), (sites[:3], sites.types))
        return of_atoms(*every_atom).reshape(*sites.types.shape, -1)

    return jnp.concatenate([of_part(i) for i in range(len(model.parts))], axis=-1)


def _nan_beyond_tables(model: Model, layout: Layout, sites: Sites) -> Array:
    if model.table_order is None or not model.has_networks:  # stored tables are the model, tangents included
        return jnp.zeros(sites.types.shape, model.dtype)
    closest = survey.closest_seen(model, jax.lax.stop_gradient(sites).slots(layout), sites.types)
    return jnp.where(survey.beyond_tables(model, closest, jnp), jnp.nan, 0).astype(model.dtype)


def _each_block(function: Callable[..., Array], *arrays: Any) -> Array:
    if len(jax.tree.leaves(arrays)[0]) > 1:
        return jax.vmap(function)(*arrays)
    return function(*jax.tree.map(lambda array: array[0], arrays))[None]
