"""The second derivatives of some atoms' energies in their neighbour vectors, by the structure of a site.

A radial descriptor is a small function of a sum A over slots, and the first fitting layer is linear in it. So the
table is met once for each slot, that wide layer once for each atom, and a direction costs products with A's Jacobians.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._engine.protocol import HessianFactors, Sites
from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.descriptors.se_e2_a import SeE2A
from gradlib.atomistic._model.descriptors.se_r import SeR
from gradlib.atomistic._model.environment import taken_slots
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.site_energy import with_short_range
from gradlib.atomistic._neighbors.layout import Layout
from gradlib.atomistic._neighbors.slots import Slots, spans

Expansion = Callable[[Array], tuple[Array, Array | float]]
"""From a part's displacements [atoms, slots, 3] to a change in the first layer's product, and a term of the energy."""

_product = functools.partial(jnp.matmul, precision="highest")


def site_hessian(model: Model, layout: Layout, sites: Sites) -> Callable[[Array], Array]:
    """As in `LocalModel`. Third derivatives differentiate this function, so it must hold no `stop_gradient`."""
    vectors, filled, types, centres = jax.tree.map(lambda array: array[0], sites[:4])
    fparam, aparam = sites.fparam, None if sites.aparam is None else sites.aparam[0]
    every = [layout.slots_of(i, Slots(vectors, filled, types, layout.segments)) for i in range(len(model.parts))]
    features = jnp.concatenate([part(slots, centres) for part, slots in zip(model.parts, every)], axis=-1)

    def energy(features: Array, first_change: Any = None, vectors: Array = vectors) -> Array:
        fitted = model.fitting(features, centres, fparam, aparam, first_change)
        return with_short_range(model, layout, fitted, (vectors, filled, types), centres).sum()

    by_feature = jax.grad(energy)(features)
    w = model.fitting.networks[centres[0]].layers[0].w
    expansions = [
        _by_moments(part, slots, centres, w[own], by_feature[:, own])
        if part.is_sum_over_slots
        else _plain(part, slots, centres, w[own])
        for part, slots, own in zip(model.parts, every, spans([part.size for part in model.parts]))
    ]

    def alike_in_second_order(displacements: Array) -> Array:
        moved = Slots(displacements, filled, types, layout.segments)
        changes, terms = zip(*(expand(layout.slots_of(i, moved).vectors) for i, expand in enumerate(expansions)))
        return energy(features, sum(changes), vectors + displacements) + sum(terms)

    return jax.linearize(jax.grad(alike_in_second_order), jnp.zeros_like(vectors))[1]


def has_factors(model: Model) -> bool:
    """Whether `hessian_factors` applies. It must know the form of the invariants."""
    is_plain = len(model.parts) == 1 and model.short_range is None and not model.fitting.networks.layers[0].skip
    return is_plain and isinstance(model.parts[0], SeE2A | SeR)


def hessian_factors(model: Model, layout: Layout, sites: Sites) -> HessianFactors:
    """The fitting net gives `U S Uᵀ`. U is the Jacobian of its first product, and S its Hessian in that product."""
    vectors, filled, types, centres = jax.tree.map(lambda array: array[0], sites[:4])
    fparam, aparam = sites.fparam, None if sites.aparam is None else sites.aparam[0]
    part, slots = model.parts[0], Slots(vectors, filled, types, layout.segments)
    moments = part.moments(part.environment(slots, centres), centres)
    features, backward = jax.vjp(part.invariants, moments)
    w = model.fitting.networks[centres[0]].layers[0].w[: part.size]
    by_product, curvature = jax.linearize(
        jax.grad(lambda change: model.fitting(features, centres, fparam, aparam, change).sum()),
        jnp.zeros((len(centres), w.shape[1]), w.dtype),
    )
    by_feature = _product(w, by_product.T).T
    jacobian, own = _slot_derivatives(part, slots, centres, backward(by_feature)[0])
    units = jnp.broadcast_to(jnp.eye(w.shape[1], dtype=w.dtype), (len(centres), w.shape[1], w.shape[1]))
    s = jax.vmap(curvature, 1, 1)(units)
    if not isinstance(part, SeE2A):
        u, left, right = _product(jacobian, w), [], []
    else:  # the features are the products of all moments with the first few
        axes, w = part.axis_neuron, w.reshape(part.width, part.axis_neuron, -1)
        by_all = jnp.einsum("acn,mnj->acmj", moments[..., :axes], w, precision="highest")
        by_first = jnp.einsum("acm,mnj->acnj", moments, w, precision="highest")
        u = _product(jacobian, jax.lax.collapse(by_all.at[:, :, :axes].add(by_first), 1, 3))
        rows = jacobian.reshape(len(centres), -1, part.width)
        left = [_product(rows, by_feature.reshape(len(centres), -1, axes)), rows[..., :axes]]
        right = left[::-1]
    factors = ([each.reshape(*vectors.shape, -1) for each in side] for side in ([_product(u, s), *left], [u, *right]))
    return HessianFactors(*(jnp.concatenate(side, -1) for side in factors), own=own)  # type: ignore[misc]


def _plain(part: Callable[[Slots, Array], Array], slots: Slots, centres: Array, w: Array) -> Expansion:
    at_rest = part(slots, centres)

    def expand(displacements: Array) -> tuple[Array, float]:
        features = part(slots._replace(vectors=slots.vectors + displacements), centres)
        return jnp.matmul(features - at_rest, w, precision="highest"), 0.0

    return expand


def _by_moments(part: Descriptor, slots: Slots, centres: Array, w: Array, by_feature: Array) -> Expansion:
    moments = part.moments(part.environment(slots, centres), centres)
    features, backward = jax.vjp(part.invariants, moments)
    w, by_feature = w[: features.shape[1]], by_feature[:, : features.shape[1]]  # any others are constant
    jacobian, own = _slot_derivatives(part, slots, centres, backward(by_feature)[0])

    def into_layer(moments: Array) -> Array:
        return jax.vmap(jax.vjp(lambda a: part.invariants(a[None])[0], moments)[1], 1)(w)[0].reshape(w.shape[1], -1)

    by_moment = jax.vmap(into_layer)(moments)

    def expand(displacements: Array) -> tuple[Array, Array]:
        change = jnp.einsum("ax,axm->am", displacements.reshape(len(centres), -1), jacobian, precision="highest")
        between_slots = (by_feature * part.invariants(moments + change.reshape(moments.shape))).sum()
        axes = jnp.unstack(displacements, axis=-1)
        within_slots = sum(own[..., i, j] * axes[i] * axes[j] / (1 + (i == j)) for i in range(3) for j in range(i + 1))
        return jnp.einsum("am,ajm->aj", change, by_moment, precision="highest"), between_slots + jnp.sum(within_slots)

    return expand


def _slot_derivatives(part: Descriptor, slots: Slots, centres: Array, by_moment: Array) -> tuple[Array, Array]:
    """The moments' Jacobian [atoms, 3 slots, C M], and each slot's Hessian [atoms, slots, 3, 3] against `by_moment`."""
    taken, atoms = taken_slots(part.settings, slots, centres), len(centres)

    def terms(vectors: Array) -> Array:
        """[atoms, slots, C, M], but for a constant: each slot as the only one of an atom of its own."""
        found = []
        for segment, span in enumerate(spans(slots.widths)):
            own = jax.tree.map(
                lambda a, span=span: a[:, span].reshape(-1, 1, *a.shape[2:]), (vectors, taken, slots.pooled_types)
            )
            if len(own[0]):
                alone = Slots(*own, tuple(int(i == segment) for i in range(len(slots.widths))))  # type: ignore[call-arg]
                repeated = jnp.repeat(centres, slots.widths[segment])
                found.append(
                    part.moments(part.environment(alone, repeated), repeated).reshape(atoms, -1, *by_moment.shape[1:])
                )
        return jnp.concatenate(found, axis=1)

    def along(axis: Array) -> tuple[Array, Array]:
        def with_gradients(vectors: Array) -> tuple[Array, Array]:
            values, backward = jax.vjp(terms, vectors)
            return values, backward(jnp.broadcast_to(by_moment[:, None], values.shape))[0]

        return jax.jvp(with_gradients, (slots.vectors,), (jnp.broadcast_to(axis, slots.vectors.shape),))[1]

    jacobian, own = jax.vmap(along, out_axes=2)(jnp.eye(3, dtype=slots.vectors.dtype))
    return jacobian.reshape(atoms, -1, by_moment[0].size), own
