"""Slopes and curvatures at the knots, by finite differences of the values there."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.arguments import is_traced
from gradlib.tabulate import hermite

_STENCIL = 5
_GRADED_ROWS = 7  # random knots almost never have so many rows in turn that each outgrow the last
_GRADED_FROM, _GRADED_FULLY = 1.35, 1.65  # ratios of neighbouring rows, between which the parabola becomes the better


def differences(knots: Any, values: Array, is_periodic: bool) -> tuple[Array, Array]:
    """At each knot, the slope and the curvature of the quartic through the nearest five of `values` [knots, M].

    Where each row is much wider than the last, as on logarithmic knots, that quartic is shaped by the narrow rows and
    swings far out in the wide ones. There it gives way to the parabola through the nearest three values.
    """
    may_be_graded = is_traced(knots) or bool(_grading(np.asarray(knots)).any())
    return _differences(knots, values, is_periodic, may_be_graded)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _differences(knots: Array, values: Array, is_periodic: bool, may_be_graded: bool) -> tuple[Array, Array]:
    count = knots.shape[0]
    xp: Any = jnp if jax.export.is_symbolic_dim(count) else np
    own = xp.arange(count)[:, None]
    if is_periodic:
        steps = np.arange(_STENCIL)[None] - _STENCIL // 2
        turns, stencil = xp.divmod(own % (count - 1) + steps, count - 1)
        points = knots[stencil] + turns.astype(knots.dtype) * (knots[-1] - knots[0])
        offsets, is_near = points - points[:, _STENCIL // 2, None], abs(steps) <= 1
    else:
        size = min(_STENCIL, count)
        stencil = (own - size // 2).clip(0, count - size) + np.arange(size)[None]
        points = knots[stencil]
        offsets, is_near = points - knots[:, None], abs(stencil - own.clip(1, count - 2)) <= 1
    span = points[:, -1] - points[:, 0]
    places = offsets / span[:, None]
    weights = _lagrange(places)
    if may_be_graded:
        share = _grading(knots)
        weights = jax.tree.map(
            lambda five, three: (1 - share) * five + share * three, weights, _lagrange(places, is_near)
        )

    slopes = curvatures = jnp.zeros_like(values)
    for j, (linear, square) in enumerate(weights):
        rise = values[stencil[:, j]] - values
        slopes += (linear / span)[:, None] * rise
        curvatures += (2 * square / span / span)[:, None] * rise
    return slopes, curvatures


def _lagrange(places: Array, is_used: Any = None) -> list[list[Array]]:
    """For each column of `places`, the linear and the square term of its Lagrange polynomial among the used ones."""
    columns, weights = jnp.unstack(places, axis=1), []
    for j, own in enumerate(columns):
        basis: Any = 1 if is_used is None else is_used[:, j].astype(own.dtype), 0, 0
        for k, other in enumerate(columns):
            if k != j:
                longer = [(lower - other * term) / (own - other) for lower, term in zip([0, *basis], basis)]
                basis = longer if is_used is None else [jnp.where(is_used[:, k], *pair) for pair in zip(longer, basis)]
        weights.append(basis[1:])
    return weights


def _grading(knots: Any) -> Any:
    """For each knot, from 0 to 1: how far it lies in a run of rows that grow, or shrink, like a geometric series."""
    xp, count = hermite.namespace(knots), knots.shape[0]
    if count in (2, 3):
        return xp.zeros_like(knots)
    widths, length = xp.diff(knots), min(_GRADED_ROWS, count - 1) - 1
    with np.errstate(all="ignore"):  # knots that a cast has merged are refused later
        ratios = xp.stack([widths[1:] / widths[:-1], widths[:-1] / widths[1:]])
    runs = xp.stack([ratios[:, i : count - 1 - length + i] for i in range(length)]).min(0).max(0)
    padded = xp.pad(runs, length + 1)
    steepest = xp.stack([padded[i : count + i] for i in range(length + 2)]).max(0)
    return xp.clip((steepest - _GRADED_FROM) / (_GRADED_FULLY - _GRADED_FROM), 0, 1)
