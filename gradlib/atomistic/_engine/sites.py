"""The engine's core: from the neighbour vectors of some blocks of atoms to atomic energies and their slopes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine import survey
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.lattice import times
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._tuning import tuning


class Inputs(NamedTuple):
    """The real-valued inputs of the energy, checked."""

    positions: Any
    cell: Any
    fparam: Any = None
    aparam: Any = None


class Sites(NamedTuple):
    """All that the energies of a group of blocks depend on, apart from the model."""

    vectors: Array
    """[blocks, size, slots, 3], from each atom to its neighbours, in the model's dtype."""
    filled: Array
    """[blocks, size, slots]"""
    types: Array
    fparam: Array | None
    aparam: Array | None


def gather(inputs: Inputs, group: Blocks, dtype: Any) -> Sites:
    """The vectors are formed in the precision of the positions, so a large box costs a float32 model no accuracy."""
    positions, cell, fparam, aparam = inputs
    # The transpose of "clip" adds every empty slot's zero to the last atom.
    others = positions.at[group.index].get(mode="clip" if tuning().serial_scatters else "fill", fill_value=0)
    vectors = others - positions.at[group.atoms].get(mode="clip")[:, :, None]
    vectors += times(group.shifts.astype(cell.dtype), cell)
    aparam = None if aparam is None else aparam.at[group.atoms].get(mode="clip")
    return Sites(vectors.astype(dtype), group.index < len(positions), group.types, fparam, aparam)


def site_features(model: Model, layout: Layout, sites: Sites) -> Array:
    """The descriptor [blocks, size, features]. NaN for an atom that is beyond the tables."""
    return _features(model, layout, sites) + _nan_beyond_tables(model, layout, sites)[..., None]


def site_energies(model: Model, layout: Layout, sites: Sites) -> Array:
    """The atomic energies [blocks, size], less their offsets. NaN for an atom that is beyond the tables."""
    features, fparam, aparam = _features(model, layout, sites), sites.fparam, sites.aparam
    if layout.blocks_by_type is None or sum(layout.blocks_by_type) != len(features):
        energies = _each_block(lambda x, t, a: model.fitting(x, t, fparam, a), features, sites.types, aparam)
    else:  # one call of each fitting net, where the line above would copy its weights for every block

        def of_type(t: int, span: slice) -> Array:
            x, a = (None if each is None else jax.lax.collapse(each[span], 0, 2) for each in (features, aparam))
            centres: Any = np.full(features[span, :, 0].size, t)
            return model.fitting(x, centres, fparam, a)  # type: ignore[arg-type]

        found = [of_type(t, span) for t, span in enumerate(spans(layout.blocks_by_type)) if span.stop > span.start]
        energies = jnp.concatenate(found).reshape(sites.types.shape)
    return energies + _nan_beyond_tables(model, layout, sites)


def site_gradients(model: Model, layout: Layout, sites: Sites) -> tuple[Array, Array]:
    """`site_energies`, and the derivative of each in the vectors of its own atom."""
    energies, pull = jax.vjp(lambda d: site_energies(model, layout, sites._replace(vectors=d)), sites.vectors)
    return energies, pull(jnp.ones_like(energies))[0]


def site_findings(model: Model, layout: Layout, group: Blocks, sites: Sites) -> survey.Findings:
    return survey.of_slots(model, layout, group.atoms, sites.types, sites.vectors, sites.filled)


def _features(model: Model, layout: Layout, sites: Sites) -> Array:
    def of_block(vectors: Array, filled: Array, types: Array) -> Array:
        features = [
            part(layout.slots_of(i, vectors), layout.slots_of(i, filled), types, layout.widths[i])
            for i, part in enumerate(model.parts)
        ]
        return jnp.concatenate(features, axis=-1)

    return _each_block(of_block, sites.vectors, sites.filled, sites.types)


def _nan_beyond_tables(model: Model, layout: Layout, sites: Sites) -> Array:
    nearest = survey.nearest_in_slots(layout, jax.lax.stop_gradient(sites.vectors), sites.filled)
    return jnp.where(survey.beyond_tables(model, nearest, sites.types, jnp), jnp.nan, 0).astype(model.dtype)


def _each_block(function: Callable[..., Array], *arrays: Any) -> Array:
    if len(arrays[0]) > 1:
        return jax.vmap(function)(*arrays)
    return function(*jax.tree.map(lambda array: array[0], arrays))[None]
