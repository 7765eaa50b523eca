"""What the second and third derivatives share: how a block's pair gradients change when single atoms move."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._engine.protocol import LocalModel, Sites
from gradlib.atomistic._neighbors.layout import Blocks, Layout

MOVED_TOGETHER = 16
"""The atoms that are displaced at once around each centre. Their 48 directions fill the matrix products."""


def signs(block: Blocks, moved: Array, dtype: Any) -> Array:
    """[count, size, slots]: how a block's vectors follow the atoms `moved` [count, size], one for each centre."""
    return (block.index[0] == moved[..., None]).astype(dtype) - (block.atoms[0, :, None] == moved[..., None])


def directions(block: Blocks, moved: Array, dtype: Any) -> Array:
    """[count, 3, size, slots, 3]: the change of a block's vectors when the atoms `moved` go along each axis."""
    return signs(block, moved, dtype)[:, None, ..., None] * jnp.eye(3, dtype=dtype)[:, None, None, :]


def along_moves(site_hessian: Callable[[Array], Array], block: Blocks, moved: Array, dtype: Any) -> Array:
    """`site_hessian` applied to each of the `directions`."""
    each = directions(block, moved, dtype)
    return jax.vmap(site_hessian)(jax.lax.collapse(each, 0, 2)).reshape(each.shape)


def hessian_blocks(
    layout: Layout,
    model: LocalModel,
    sites: Sites,
    block: Blocks,
    moved: Array,
    arrange: Callable[[Array], Array] = lambda changes: changes,
    *,
    one_by_one: bool = False,
) -> Array:
    """The same, a few atoms at a time. It stops at the padding, where `moved` is -1 for all centres.

    `arrange` may change all axes of the result but the first. It is applied to each step, so padding costs nothing.
    `one_by_one` is for very few moved atoms, which do not repay what a model's own `site_hessian` works out first.
    """
    site_hessian = (LocalModel if one_by_one else type(model)).site_hessian(model, layout, sites)
    together = 1 if one_by_one else MOVED_TOGETHER

    def add(step: Array, found: Array) -> Array:
        some = jax.lax.dynamic_slice_in_dim(moved, step * together, together)
        changes = arrange(along_moves(site_hessian, block, some, model.dtype))
        return jax.lax.dynamic_update_slice_in_dim(found, changes, step * together, 0)

    result = jax.eval_shape(arrange, jax.ShapeDtypeStruct((len(moved), 3, *block.index.shape[1:], 3), model.dtype))
    steps = (moved[::together] >= 0).any(1).sum()
    return jax.lax.fori_loop(0, steps, add, jnp.zeros(result.shape, result.dtype))
