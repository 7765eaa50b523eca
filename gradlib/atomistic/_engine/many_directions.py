"""Pair gradients whose derivative is quick along many directions at once, as in `jax.hessian`.

Along one direction, nothing is better than JAX's own derivative. Along many, it is better to work out each atom's
Hessian once. Which case it is shows only when `vmap` reaches the derivative, so that derivative is a primitive.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradlib._core.implementations import keeping_implementation
from gradlib._core.rules import vary_alike
from gradlib._core.tangents import jvp_of_moving, moving_leaves, stand_for
from gradlib.atomistic._engine.protocol import HessianFactors, LocalModel, Sites
from gradlib.atomistic._neighbors.layout import Layout
from gradlib.atomistic._runtime.tracing import broadcasting, if_needed
from gradlib.atomistic._runtime.tuning import tuning

_LEAST_DIRECTIONS = 24
_LEAST_FOR_FACTORS = 128


def pair_gradients(layout: Layout, whole: LocalModel, variant: LocalModel, sites: Sites) -> list[Array]:
    """`variant.pair_gradients`. The variant `whole` must cover all that it does, and gives the atoms' Hessians."""
    function = jax.custom_jvp(_plain, nondiff_argnums=(0,))
    function.defjvp(keeping_implementation(_rule), symbolic_zeros=True)
    return function(layout, whole, variant, sites)


@broadcasting
def _plain(layout: Layout, _: LocalModel, variant: LocalModel, sites: Sites) -> list[Array]:
    return list(variant.pair_gradients(layout, sites))


@broadcasting
def _rule(layout: Layout, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (whole, variant, sites), moving = primals, moving_leaves(primals, tangents)
    if len(moving) > 1 or not moving_leaves(sites.vectors, tangents[2].vectors):
        leaves, structure = jax.tree.flatten(primals)
        return jvp_of_moving(lambda *leaves: _plain(layout, *structure.unflatten(leaves)), leaves, moving)
    direction = tangents[2].vectors
    (values, gradients), derivative = jax.linearize(
        lambda vectors: _plain(layout, whole, variant, sites._replace(vectors=vectors)), sites.vectors
    )
    leaves, structure = jax.tree.flatten(vary_alike((derivative, whole, sites, direction)))
    along_many = keeping_implementation(functools.partial(_along_many, layout))
    [changes] = _changes_p.bind(*leaves, structure=structure, along_many=along_many)
    return [values, gradients], [(gradients * direction).sum((2, 3)), changes]


@broadcasting
def _along_one(*leaves: Any, structure: Any, along_many: Any = None) -> list[Array]:
    derivative, _, _, direction = structure.unflatten(leaves)
    return [derivative(direction)[1]]


@broadcasting
def _along_many(layout: Layout, model: LocalModel, sites: Sites, directions: Array) -> Array:
    """The changes of the gradients along `directions` [count, blocks, size, slots, 3], a few atoms at a time."""
    size = math.gcd(sites.types.shape[1], tuning().hessian_block)
    in_steps = jax.tree.map(lambda array: array.reshape(-1, 1, size, *array.shape[2:]), sites._replace(fparam=None))

    def step(operands: tuple[Sites, Array]) -> Array:
        few, directions = operands
        few = few._replace(fparam=sites.fparam)

        def changes(_: Array) -> Array:
            if model.has_hessian_factors and len(directions) >= _LEAST_FOR_FACTORS:
                return _applied(model.hessian_factors(layout, few), directions)
            return jax.vmap(model.site_hessian(layout, few))(directions)

        return if_needed(few.filled.any(), changes, jnp.zeros_like(directions))

    by_step = directions.reshape(len(directions), -1, size, *directions.shape[3:]).swapaxes(0, 1)
    return jax.lax.map(step, (in_steps, by_step)).swapaxes(0, 1).reshape(directions.shape)


def _applied(factors: HessianFactors, directions: Array) -> Array:
    """The Hessians of some atoms, times `directions` [count, size, slots, 3]."""
    left, right = (jax.lax.collapse(each, 1, 3) for each in factors[:2])
    columns = jnp.moveaxis(directions, 0, -1)
    flat = jax.lax.collapse(columns, 1, 3)
    between = jnp.einsum("axr,ayr,ayn->axn", left, right, flat, precision="highest").reshape(columns.shape)
    return jnp.moveaxis(between + (factors.own[..., None] * columns[:, :, None]).sum(3), -1, 0)


def _batched(leaves: Sequence[Any], axes: Sequence[int | None], *, structure: Any, along_many: Any) -> Any:
    count = None if any(axis is not None for axis in axes[:-1]) else leaves[-1].shape[axes[-1]]
    if not isinstance(count, int) or count < _LEAST_DIRECTIONS or jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.vmap(functools.partial(_along_one, structure=structure), tuple(axes))(*leaves), [0]
    _, model, sites, directions = structure.unflatten(leaves)
    return [along_many(model, sites, batching.bdim_at_front(directions, axes[-1], count))], [0]


def _transpose(cotangents: Sequence[Any], *leaves: Any, **parameters: Any) -> list[Array | None]:
    """A Hessian is symmetric."""
    changes = _changes_p.bind(*leaves[:-1], ad.instantiate_zeros(cotangents[0]), **parameters)
    return [None] * (len(leaves) - 1) + changes


_changes_p = Primitive("changes_of_pair_gradients")
stand_for(_changes_p, _along_one)
_changes_p.def_abstract_eval(lambda *leaves, **_: [leaves[-1]])
ad.primitive_transposes[_changes_p] = _transpose
batching.primitive_batchers[_changes_p] = _batched
mlir.register_lowering(_changes_p, mlir.lower_fun(_along_one))
