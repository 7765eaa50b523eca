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
    span = points[:, -1:] - points[:, :1]
    places = offsets / span
    weights = _lagrange(places, np.ones((1, places.shape[1]), bool))
    if may_be_graded:
        share = _grading(knots)[:, None]
        weights = [(1 - share) * five + share * three for five, three in zip(weights, _lagrange(places, is_near))]
    for_slope, for_curvature = weights[0] / span, 2 * weights[1] / span / span

    slopes = curvatures = jnp.zeros_like(values)
    for j in range(places.shape[1]):
        rise = values[stencil[:, j]] - values
        slopes += for_slope[:, j : j + 1] * rise
        curvatures += for_curvature[:, j : j + 1] * rise
    return slopes, curvatures


def _lagrange(places: Array, is_used: Any) -> list[Array]:
    """The linear and the square term of the Lagrange polynomial of each of `places`, among the used ones in its row."""
    size = places.shape[1]
    basis: Any = is_used.astype(places.dtype), 0, 0
    for k in range(size):
        other, is_factor = places[:, k : k + 1], is_used[:, k : k + 1] & (np.arange(size)[None] != k)
        gap = jnp.where(is_factor, places - other, 1)
        basis = [jnp.where(is_factor, (lower - other * term) / gap, term) for lower, term in zip([0, *basis], basis)]
    return basis[1:]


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
