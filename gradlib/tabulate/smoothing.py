"""`Table.from_data`: a least-squares quintic spline, with as few knots as the noise in the samples allows.

Few knots mean wide rows, and wide rows keep the noise out of the derivatives. SciPy's own smoothing splines aim at a
total residual, so they follow the noise as soon as it is underestimated by a few percent.
"""

import math
from typing import Any

import numpy as np
from scipy import interpolate

from gradlib._core.arguments import is_traced
from gradlib.tabulate import hermite, noise, sampling

_DEGREE = 5
_WITHIN_ROUNDING = 1.9  # standard deviations; the error of rounding is at most the root of 3
_FAR = 3  # standard deviations
_SHARE_OF_WORST = 0.01  # a bad row disturbs those around it, which may need no knot once it has one
_KNOTS_OF_A_JUMP = 8  # a spline needs more than this to follow one
_OPEN_SEAM = 8  # standard deviations


def fitted(x: Any, y: Any, deviation: Any, is_periodic: bool) -> tuple[np.ndarray, np.ndarray]:
    """The knots and coefficients, in float64. Each column is fitted alone, and the table has the knots of all."""
    x, y, spacing, deviation = _checked(x, y, deviation)
    sites, first, site_of = np.unique(x, return_index=True, return_inverse=True)
    if len(sites) < (least := 4 if is_periodic else 2):
        raise ValueError(f"x must hold {least} or more different points, but held {len(sites)}")
    curves = []
    for column, values in enumerate(y.T):
        # Samples at one point count as their weighted mean.
        given = np.ones_like(values) if deviation is None else _at_least_rounding(deviation[:, column], values)
        weights = (given.max() / given) ** 2
        totals = np.bincount(site_of, weights)
        means = np.bincount(site_of, weights / totals[site_of] * values)
        points = noise.unrounded(sites, means)
        if deviation is None:
            errors = noise.estimated(points, means, spacing[first, column])
        else:
            rounding = noise.evident_rounding(points, means, spacing[first, column]) * deviation[:, column].any()
            errors = np.maximum(given.max() / np.sqrt(totals), rounding)
        errors = _at_least_rounding(errors, means)
        if is_periodic:
            _join_ends(points, means, errors, column)
        curves.append(_curve(points, means, errors, is_periodic))

    knots = np.unique(np.concatenate([curve.x for curve in curves]))
    terms = np.stack([_taylor_terms(curve, knots) for curve in curves], axis=-1)
    return knots, hermite.with_tangents(terms[:-1], terms[0, :2], terms[-1, :2])


def _curve(x: np.ndarray, y: np.ndarray, errors: np.ndarray, is_periodic: bool) -> interpolate.PPoly:
    """The spline of one column. A constant end, like the zeros beyond a cutoff, is left out if that saves many knots.

    Such an end often begins with a jump in the value or a derivative, around which one spline would ripple.
    """
    spline, first, stop = _spline(x, y, errors, is_periodic), 0, len(x)
    changes = np.flatnonzero(np.diff(y)) + 1
    for side in (0, -1) if changes.size and not is_periodic else ():
        part = slice(first, changes[-1]) if side else slice(changes[0], stop)
        if len(x[part]) > _DEGREE and len(x[part]) < stop - first - 1:
            shorter = _spline(x[part], y[part], errors[part], is_periodic)
            if len(shorter.t) + _KNOTS_OF_A_JUMP < len(spline.t):
                spline, first, stop = shorter, part.start, part.stop

    knots = np.unique(spline.t.clip(x[first], x[stop - 1]))
    terms = _taylor_terms(spline, knots)
    rows, at_ends = terms[:-1], terms[[0, -1], :3] * [1, 1, 2]
    if first:
        points = x[[0, first - 1, first]]
        knots, rows = np.append(points[:-1], knots), np.vstack([_rows(points, [[y[0], 0, 0]] * 2 + [at_ends[0]]), rows])
    if stop < len(x):
        points = x[[stop - 1, stop, -1]]
        knots, rows = np.append(knots, points[1:]), np.vstack([rows, _rows(points, [at_ends[1]] + [[y[-1], 0, 0]] * 2)])
    return interpolate.PPoly(rows.T[::-1], knots)


def _rows(knots: np.ndarray, samples: list[Any]) -> np.ndarray:
    """`[rows, terms]` that match a value, a slope and a curvature at each knot."""
    return hermite.interpolate(knots, np.array(samples)[..., None], is_exact=True)[1:-1, :, 0]


def _taylor_terms(curve: Any, x: np.ndarray) -> np.ndarray:
    # Before SciPy 1.17, a B-spline writes outside its memory when it is asked for a derivative beyond its degree.
    degree = curve.k if isinstance(curve, interpolate.BSpline) else _DEGREE
    terms = np.stack([curve(x, power) / math.factorial(power) for power in range(degree + 1)], axis=1)
    return np.pad(terms, ((0, 0), (0, _DEGREE - degree)))


def _spline(x: np.ndarray, y: np.ndarray, errors: np.ndarray, is_periodic: bool) -> interpolate.BSpline:
    """Halves rows for as long as that explains more of `y` than noise would. Knots are always among `x`."""
    degree, last = min(_DEGREE, len(x) - 1), len(x) - 1
    margin = 1 if is_periodic else 3  # with knots nearer to an end, the samples might not determine the spline
    significant = 2 * np.log(len(x)) + 4  # a fall in the sum of squares that chance is very unlikely to give

    def through(cuts: np.ndarray) -> interpolate.BSpline:
        weights, inner = np.median(errors) / errors, x[cuts[1:-1]]
        return interpolate.BSpline(*interpolate.splrep(x, y, weights, k=degree, task=-1, t=inner, per=is_periodic))

    cuts = np.array([0, last // 2, last] if is_periodic else [0, last])
    while True:
        spline, starts = through(cuts), cuts[:-1]
        middles = ((starts + cuts[1:]) // 2).clip(margin, max(margin, last - margin))
        can_split = (starts < middles) & (middles < cuts[1:]) & (middles <= last - margin)
        misses, finer = ((each(x) - y) / errors for each in (spline, through(np.union1d(cuts, middles[can_split]))))
        terms = np.ones_like(y), misses**2, finer**2, (finer - misses) ** 2, misses * np.append(misses[1:], 0)
        counts, before, after, gains, drift = np.add.reduceat(terms, starts, axis=1)
        gains /= np.maximum(1, after / counts)  # in case the noise is larger than it was taken to be
        # One more knot gains nothing on a row that needs many, as when it holds several waves. Such a row misses by far
        # more than the noise, or on the same side for many samples in a row.
        drift *= drift * np.sqrt(counts) > np.sqrt(significant) * before
        gains = np.maximum.reduce([gains, drift, before - _FAR**2 * counts])
        gains *= can_split & (np.maximum.reduceat(abs(misses), starts) > _WITHIN_ROUNDING)
        if not gains.max() > significant:
            return spline
        cuts = np.union1d(cuts, middles[gains > max(significant, _SHARE_OF_WORST * gains.max())])


def _at_least_rounding(errors: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`errors`, but no less than the rounding of the fit itself, also where `y` is zero."""
    typical = np.median(abs(y[y != 0])) if y.any() else 1.0
    return np.maximum(errors, 1e-14 * np.maximum(abs(y), max(typical, 1e-100)))


def _join_ends(x: np.ndarray, y: np.ndarray, errors: np.ndarray, column: int) -> None:
    """Gives the first and the last sample, which are one point of a periodic function, their mean."""
    if abs(y[-1] - y[0]) > _OPEN_SEAM * np.hypot(errors[0], errors[-1]) + 1e-9 * np.ptp(y):
        raise ValueError(
            f"x must span exactly one period for outside='periodic', but y is {y[0]:.9g} at x = {x[0]:.9g} and "
            f"{y[-1]:.9g} at x = {x[-1]:.9g} (output {column}); repeat the first sample one period later"
        )
    y[[0, -1]] = (y[0] + y[-1]) / 2


def _checked(x: Any, y: Any, deviation: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """`x [n]`, and as `[n, M]`: `y`, the spacing of the floats that held it, and its deviation if that is given."""
    x, y = _real("x", x), _real("y", y)
    if x.ndim != 1 or y.ndim not in (1, 2) or len(y) != len(x) or not y.size:
        raise ValueError(f"x and y must have shapes [n] and [n] or [n, M], but had {x.shape} and {y.shape}")
    if not np.isfinite(x).all():
        raise ValueError(f"x must be finite, but sample {np.argmin(np.isfinite(x))} was {x[~np.isfinite(x)][0]}")
    columns = y.reshape(len(x), -1)
    sampling.require_finite(x, columns[:, None], "y")
    if deviation is not None:
        deviation = _real("noise", deviation).astype(float)
        if deviation.shape not in ((), y.shape, y.shape[1:], (len(x), 1)):
            raise ValueError(
                f"noise must be a number, or have one entry for each column of y or the shape of y, {y.shape}, but had "
                f"shape {deviation.shape}"
            )
        if (bad := deviation[~((deviation >= 0) & (deviation < np.inf))]).size:
            raise ValueError(f"noise must be finite and 0 or more, but held {bad[0]}")
        deviation = np.broadcast_to(deviation.reshape(-1, 1) if y.ndim == 1 else deviation, columns.shape)
    return x.astype(float), columns.astype(float), np.spacing(abs(columns)).astype(float), deviation


def _real(name: str, value: Any) -> np.ndarray:
    if is_traced(value):
        raise TypeError(f"{name} must be concrete, but was traced; under jit, grad or vmap, use Table.from_values")
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers, but held {array.dtype}")
    return array if array.dtype.kind == "f" else array.astype(float)
