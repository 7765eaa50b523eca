"""The polynomials of a table's rows. Each function takes NumPy or JAX arrays, and answers in kind.

Coefficients have shape `[rows, 6, M]`, and entry `[row, p]` multiplies the p-th power of the offset from the row's
origin. A table with R intervals has R + 2 rows: the tangent below the first knot, the intervals, the tangent above.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core.transforms import fit_for_jvp

DEGREE = 5
TERMS = DEGREE + 1

AnyArray = Any
Function = Callable[[jax.Array], Any]


def value_slope_curvature(fn: Function, x: jax.Array) -> jax.Array:
    """`fn` and its first two derivatives at each of `x`, as `[len(x), 3, M]`."""

    def checked(point: jax.Array) -> jax.Array:
        value = jnp.asarray(fn(point))
        if value.ndim != 1 or value.size == 0:
            raise ValueError(f"fn must map a scalar to a vector of shape (M,), but its result had shape {value.shape}")
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"fn must return real floats, but returned {value.dtype}")
        return value

    def at(point: jax.Array) -> jax.Array:
        one = jnp.ones_like(point)
        smooth = fit_for_jvp(checked)
        (value, slope), (_, curvature) = jax.jvp(lambda p: jax.jvp(smooth, (p,), (one,)), (point,), (one,))
        return jnp.stack([value, slope, curvature])

    return jax.vmap(at)(x)


def interpolate(knots: AnyArray, samples: AnyArray) -> AnyArray:
    """The rows, tangents included, that match `samples = [knots, 3, M]` of value, slope and curvature."""
    xp = _namespace(knots, samples)
    width = xp.diff(knots)[:, None]
    width = xp.where(width == 0, 1, width)  # padding, which is never read
    (f0, d0, s0), (f1, d1, s1) = ([side[:, i] for i in range(3)] for side in (samples[:-1], samples[1:]))

    # The part of the rise that slopes and curvatures do not predict. It is divided by width**5, so where it is
    # only the values' rounding error, it must go. Its gradient stays.
    surprise = (f1 - f0) - width * (d0 + d1) / 2 + width**2 * (s1 - s0) / 12
    noise = xp.where(abs(surprise) <= 2 * xp.finfo(samples.dtype).eps * (abs(f0) + abs(f1)), surprise, 0)
    surprise = (surprise - (noise if xp is np else jax.lax.stop_gradient(noise))) / width**2 / width
    bend = (d1 - d0) / width
    cubic = 10 * surprise + (bend - (2 * s0 + s1) / 3) / width
    quartic = (-15 * surprise + ((s0 + s1) / 4 - bend / 2) / width) / width
    inside = xp.stack([f0, d0, s0 / 2, cubic, quartic, 6 * surprise / width**2], axis=1)
    return with_tangents(inside, samples[0, :2], samples[-1, :2])


def with_tangents(inside: AnyArray, lower: AnyArray, upper: AnyArray) -> AnyArray:
    """Adds a row at each end, given the value and slope `[2, M]` there."""
    xp = _namespace(inside, lower, upper)
    first, last = (xp.pad(end, ((0, TERMS - 2), (0, 0)))[None] for end in (lower, upper))
    return xp.concatenate([first, inside, last])


def powers(offset: AnyArray, order: int) -> list[AnyArray]:
    """What multiplies each of the six coefficients in the `order`-th derivative. NaN stays NaN at every order."""
    xp = _namespace(offset)
    # Far along a tangent, a high power would overflow and turn its zero coefficient into NaN.
    limit = float(xp.finfo(offset.dtype).max) ** (1 / DEGREE) / 16
    tamed = xp.clip(offset, -limit, limit)
    one = xp.where(xp.isnan(offset), offset, 1)
    monomials = [one, tamed if order else offset, *(tamed**p for p in range(2, TERMS))]
    return [math.perm(p, order) * monomials[max(p - order, 0)] for p in range(TERMS)]


def derivatives(rows: AnyArray, offset: AnyArray, count: int) -> AnyArray:
    """Derivatives 0 to `count - 1` of `rows = [..., 6, M]` at `offset = [..., n]`, as `[..., n, count, M]`."""
    xp = _namespace(rows, offset)
    basis = xp.stack([xp.stack(powers(offset, order), -1) for order in range(count)], -2)
    basis = basis.reshape(*offset.shape[:-1], offset.shape[-1] * count, TERMS)
    flat = basis @ rows if xp is np else jnp.matmul(basis, rows, precision="highest")
    return flat.reshape(*offset.shape, count, rows.shape[-1])


def _namespace(*arrays: AnyArray) -> Any:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
