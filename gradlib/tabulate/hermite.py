"""The polynomials of a table's rows. Each function takes NumPy or JAX arrays, and answers in kind.

A table of order k matches k derivatives at the knots, which takes T = 2 k + 2 terms. Coefficients have shape
`[rows, T, M]`, and entry `[row, p]` multiplies the p-th power of the offset from the row's origin. A table with R
intervals has R + 2 rows: the tangent below the first knot, the intervals, the tangent above.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ORDERS = 1, 2, 3, 4
_NOISE_ROWS = 4  # on each side of a row

AnyArray = Any


def terms_for(order: int) -> int:
    return 2 * order + 2


def order_of(coefficients: AnyArray) -> int:
    return coefficients.shape[-2] // 2 - 1


def interpolate(knots: AnyArray, samples: AnyArray, is_exact: bool = False) -> AnyArray:
    """The rows, tangents included, that match `samples = [knots, order + 1, M]` of a function and its derivatives.

    The highest derivative is a straight line at first. Each round integrates, and adds the rise that this leaves
    unexplained as a smooth step, which is flat at both ends in all the derivatives that match already.

    Unless the samples count as exact, a rise that is only their rounding error is left out: it would be divided by
    high powers of the row's width. Its gradient stays.
    """
    xp, count = namespace(knots, samples), samples.shape[1]
    width = xp.diff(knots)[:, None]
    width = xp.where(width == 0, 1, width)  # padding, which is never read
    terms: list[AnyArray] = []  # of the powers of offset / width
    expected = None
    for flat, values in enumerate(samples[:, d] for d in reversed(range(count))):
        integral = [term * (width / power) for power, term in enumerate(terms, 1)]
        surprise = (values[1:] - values[:-1]) - sum(integral)
        if expected is not None and not is_exact:
            noise = xp.where(_is_noise(surprise, expected * width, values), surprise, 0)
            surprise = surprise - (noise if xp is np else jax.lax.stop_gradient(noise))
        terms = [values[:-1], *integral, *[0] * (2 * flat + 1 - len(integral))]
        for power, factor in _smooth_step(flat).items():
            terms[power] = terms[power] + factor * surprise
        expected = abs(surprise)

    def unscaled(power: int) -> AnyArray:
        if power < count:
            return samples[:-1, power] / math.factorial(power)
        return terms[power] / width ** (power // 2) / width ** (power - power // 2)

    inside = xp.stack([unscaled(power) for power in range(len(terms))], axis=1)
    return with_tangents(inside, samples[0, :2], samples[-1, :2])


def _smooth_step(flat: int) -> dict[int, float]:
    """By power, the polynomial that goes from 0 to 1 over [0, 1] with `flat` derivatives of zero at both ends."""
    return {
        flat + 1 + j: float((-1) ** j * math.comb(flat + j, j) * math.comb(2 * flat + 1, flat - j))
        for j in range(flat + 1)
    }


def _is_noise(surprise: AnyArray, expected: AnyArray, values: AnyArray) -> AnyArray:
    """A smooth function's `surprise` is far below the `expected` from its derivative's, in this row or the next."""
    xp, sizes = namespace(surprise), abs(values)
    eps, beside = float(xp.finfo(values.dtype).eps), xp.pad(expected, ((1, 1), (0, 0)), mode="edge")
    most = xp.maximum(expected, xp.maximum(beside[:-2], beside[2:]))
    is_odd = abs(surprise) > most
    # Where terms have cancelled, the rounding is that of the largest values and not that of those at hand.
    largest = sizes.max(0, keepdims=True)
    limit = eps * xp.where(is_odd, 16 * largest, 2 * (sizes[:-1] + sizes[1:]))
    if values.dtype == np.float32:  # float64 has digits to spare
        limit = xp.maximum(limit, xp.minimum(_noise_nearby(abs(surprise), 8 * most), eps**0.5 * largest))
    return abs(surprise) <= limit


def _noise_nearby(surprise: AnyArray, most: AnyArray) -> AnyArray:
    """A bound on the rounding in each row, for a function such as a long sum, which rounds worse than its size tells.

    Rounding shows as a `surprise` above `most` in row after row, while a real step shows in one row only.
    """
    xp, rows = namespace(surprise), surprise.shape[0]
    odd = xp.pad(xp.where(surprise > most, surprise, 0), ((_NOISE_ROWS, _NOISE_ROWS), (0, 0)))
    in_pairs = xp.minimum(odd[1:], odd[:-1])
    return 32 * functools.reduce(xp.maximum, (in_pairs[i : rows + i] for i in range(2 * _NOISE_ROWS)))


def with_tangents(inside: AnyArray, lower: AnyArray, upper: AnyArray) -> AnyArray:
    """Adds a row at each end, given the value and slope `[2, M]` there."""
    xp = namespace(inside, lower, upper)
    first, last = (xp.pad(end, ((0, inside.shape[1] - 2), (0, 0)))[None] for end in (lower, upper))
    return xp.concatenate([first, inside, last])


def is_representable(knots: AnyArray, coefficients: AnyArray) -> AnyArray:
    """Whether the dtype has the range for the rows' highest powers, and for the coefficients that go with them."""
    xp, degree, info = namespace(knots, coefficients), coefficients.shape[1] - 1, np.finfo(coefficients.dtype)
    widths, size = xp.diff(knots), abs(coefficients[:, 0]).max()
    is_wide_enough = ((widths == 0) | (widths >= float(info.tiny) ** (1 / degree))).all()
    # A coefficient that underflows must not have mattered.
    least = (xp.maximum(widths.max(), 1) * float(info.tiny / info.eps) ** (1 / degree)) ** degree
    has_room = (abs(coefficients).max() <= float(info.max) / math.factorial(degree)) & ((size == 0) | (size >= least))
    return is_wide_enough & (widths.max() <= _longest_offset(info.dtype, degree)) & has_room


def powers(offset: AnyArray, order: int, terms: int) -> list[AnyArray]:
    """What multiplies each coefficient in the `order`-th derivative. NaN stays NaN at every order."""
    xp = namespace(offset)
    # Far along a tangent, a high power would overflow and turn its zero coefficient into NaN.
    limit = _longest_offset(offset.dtype, terms - 1)
    tamed = xp.clip(offset, -limit, limit)
    one = xp.where(xp.isnan(offset), offset, 1)
    monomials = [one, tamed if order else offset, *(tamed**p for p in range(2, terms))]
    return [math.perm(p, order) * monomials[max(p - order, 0)] for p in range(terms)]


def derivatives(rows: AnyArray, offset: AnyArray, count: int) -> AnyArray:
    """Derivatives 0 to `count - 1` of `rows = [..., T, M]` at `offset = [..., n]`, as `[..., n, count, M]`."""
    xp, terms = namespace(rows, offset), rows.shape[-2]
    basis = xp.stack([xp.stack(powers(offset, order, terms), -1) for order in range(count)], -2)
    basis = basis.reshape(*offset.shape[:-1], offset.shape[-1] * count, terms)
    flat = basis @ rows if xp is np else jnp.matmul(basis, rows, precision="highest")
    return flat.reshape(*offset.shape, count, rows.shape[-1])


def namespace(*arrays: AnyArray) -> Any:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _longest_offset(dtype: Any, degree: int) -> float:
    return float(np.finfo(dtype).max) ** (1 / degree) / 16
