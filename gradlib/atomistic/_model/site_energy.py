"""A DeePMD model's atomic energies: the descriptor, the fitting net, and perhaps a short-range table."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine.protocol import Sites
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.layout import Layout
from gradlib.atomistic._neighbors.slots import Slots, spans


def site_features(model: Model, layout: Layout, sites: Sites, fused: Collection[int] = ()) -> Array:
    """The descriptor: [blocks, size, features]. The parts numbered in `fused` run on their GPU kernels."""

    def of_part(i: int) -> Array:
        def of_atoms(arrays: tuple[Any, Any, Any], types: Array) -> Array:
            slots = layout.slots_of(i, Slots(*arrays, layout.segments))
            return model.parts[i].fused(slots, types) if i in fused else model.parts[i](slots, types)

        if i not in fused:
            return each_block(of_atoms, sites[:3], sites.types)
        every_atom = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), (sites[:3], sites.types))
        return of_atoms(*every_atom).reshape(*sites.types.shape, -1)

    return jnp.concatenate([of_part(i) for i in range(len(model.parts))], axis=-1)


def site_energies(model: Model, layout: Layout, sites: Sites, fused: Collection[int] = ()) -> Array:
    """The atomic energies [blocks, size], without their offsets."""
    energies = fitted(model.fitting, layout, sites, site_features(model, layout, sites, fused))
    if model.short_range is None:
        return energies
    return each_block(functools.partial(with_short_range, model, layout), energies, sites[:3], sites.types)


def fitted(net: Callable[..., Array], layout: Layout, sites: Sites, features: Array) -> Array:
    """`net(features, centres, fparam, aparam)` of every block: [blocks, size, ...]."""
    fparam, aparam = sites.fparam, sites.aparam
    if layout.blocks_by_type is None or sum(layout.blocks_by_type) != len(features):
        by_block = (
            fparam if fparam is None or fparam.ndim > 1 else jnp.broadcast_to(fparam, (len(features), len(fparam)))
        )
        return each_block(net, features, sites.types, by_block, aparam)

    # One call of each fitting net, where the line above would copy its weights for every block.
    def of_type(t: int, span: slice) -> Array:
        x, a = (None if each is None else jax.lax.collapse(each[span], 0, 2) for each in (features, aparam))
        return net(x, np.full(features[span, :, 0].size, t), fparam, a)

    found = [of_type(t, span) for t, span in enumerate(spans(layout.blocks_by_type)) if span.stop > span.start]
    return jnp.concatenate(found).reshape(*sites.types.shape, *found[0].shape[1:])


def with_short_range(
    model: Model, layout: Layout, energies: Array, slots: tuple[Any, Any, Any], centres: Array
) -> Array:
    """The fitting net's `energies` for one block, blended with the model's short-range table if it has one."""
    if model.short_range is None:
        return energies
    own = layout.slots_of(0, Slots(*slots, layout.segments))
    return model.short_range.blended(energies, model.fitting, model.parts[0].settings, own, centres)


def pair_gradients(model: Model, layout: Layout, sites: Sites, fused: Collection[int] = ()) -> tuple[Array, Array]:
    """`site_energies`, and the gradient of each in the vectors of its own atom."""
    energies, backward = jax.vjp(
        lambda d: site_energies(model, layout, sites._replace(vectors=d), fused), sites.vectors
    )
    return energies, backward(jnp.ones_like(energies))[0]


def each_block(function: Callable[..., Any], *arrays: Any) -> Any:
    if len(jax.tree.leaves(arrays)[0]) > 1:
        return jax.vmap(function)(*arrays)
    return jax.tree.map(lambda array: array[None], function(*jax.tree.map(lambda array: array[0], arrays)))
