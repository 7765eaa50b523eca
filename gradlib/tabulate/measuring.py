"""Measures a table against its function, on the host and in float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradlib.tabulate import hermite
from gradlib.tabulate.locating import locate_on_host
from gradlib.tabulate.sampling import Function, Sampler

SCAN_POINTS = 4096  # an even scan finds narrow features that the probes of a wide row would miss
_ROWS_TOGETHER = 512
_NEARBY = 16  # a function counts as this many times its own size, up to its largest
_ROUNDING = 16 * np.finfo("float64").eps


class Sizes:
    """What errors are relative to: each derivative's largest magnitude, or less away from a steep wall.

    Args:
        scanned: `[points, derivatives, M]`, evenly over the range.
        span: the range's length.
        least_share: no place counts as less than this much of the largest. The default is well within float32.
    """

    def __init__(self, scanned: np.ndarray, span: float, least_share: float = 1e-24) -> None:
        self._least_share = least_share
        sizes = abs(scanned).max(-1)
        self._per_length = float(span) ** -np.arange(sizes.shape[1], dtype=float)
        self._largest = sizes.max(0)
        # A tail or a zero crossing counts as no smaller than the lowest peak, such as a well, or than the median.
        is_peak = (sizes[1:-1] > sizes[:-2]) & (sizes[1:-1] >= sizes[2:])
        peaks = np.where(is_peak, sizes[1:-1], np.inf).min(0)
        self._least = np.maximum(np.median(sizes, 0), np.where(is_peak.any(0), peaks, 0))

    def relative(self, errors: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """The largest over the outputs of `errors` [..., derivatives, M]. Those at rounding level count as 0."""
        local = np.maximum(abs(exact).max(-1), self._least)
        shares = np.minimum(1, _NEARBY * local / np.maximum(self._largest, 1e-280))
        # Only the value tells of a wall. Elsewhere a small derivative may be all cancellation.
        shares = np.maximum(shares, shares[..., :1] ** 2).clip(self._least_share)
        # A straight line has no curvature to compare with.
        largest = np.where(self._largest > 0, self._largest, self._largest[0] * self._per_length)
        errors = errors.max(-1)
        rounding = _ROUNDING * self._largest[0] * shares[..., :1] * 16.0 ** np.arange(len(largest)) * self._per_length
        return np.where(errors <= rounding, 0, errors / np.maximum(largest * shares, 1e-280))


class Bounds(NamedTuple):
    """Holds each output and derivative to `atol + rtol * |its value there|`."""

    rtol: float
    atol: float

    def excess(self, errors: np.ndarray, exact: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """[rows, derivatives]: `errors` [rows, probes, derivatives, M] over what is allowed anywhere in their row."""
        exact = np.concatenate([exact, ends], axis=1)
        least = np.maximum(exact.min(1), -exact.max(1)).clip(0)
        allowed = self.atol + self.rtol * least + _ROUNDING * abs(exact).max(1)
        return (errors.max(1) / np.maximum(allowed, 1e-280)).max(-1)


def probes(order: int) -> np.ndarray:
    """Where in a row the errors of the derivatives peak, and some points between."""
    peaks = (np.polynomial.legendre.leggauss(order + 1)[0] + 1) / 2
    return np.union1d(peaks.round(3), [0.113, 0.276, 0.39, 0.5, 0.61, 0.724, 0.887])


def probe_points(knots: np.ndarray, order: int) -> np.ndarray:
    """`[intervals, probes]` points of the knots' dtype."""
    return (knots[:-1, None] + np.diff(knots)[:, None] * probes(order)).astype(knots.dtype)


def at_probes(knots: np.ndarray, coefficients: np.ndarray, x: np.ndarray, count: int = 3) -> np.ndarray:
    """The table's first `count` derivatives at `x = [intervals, probes]`, computed in its own dtype."""
    return hermite.derivatives(coefficients[1:-1], (x - knots[:-1, None]).astype(coefficients.dtype), count)


def at_points(knots: np.ndarray, coefficients: np.ndarray, x: np.ndarray, count: int = 3) -> np.ndarray:
    """The same at any vector of points inside the table."""
    row, offset = locate_on_host(knots, x)
    return hermite.derivatives(coefficients[row], offset[:, None].astype(coefficients.dtype), count)[:, 0]


def by_row(
    knots: np.ndarray, coefficients: np.ndarray, sample: Sampler, judge: Callable[..., np.ndarray]
) -> np.ndarray:
    """`judge(errors, exact, rows)` at the probes of a few rows at a time, joined."""
    found = []
    for first in range(0, len(knots) - 1, _ROWS_TOGETHER):
        rows = slice(first, first + _ROWS_TOGETHER + 1)
        exact = sample(x := probe_points(knots[rows], hermite.order_of(coefficients)))
        ours = at_probes(knots[rows], coefficients[first : rows.stop + 1], x, exact.shape[-2])
        found.append(judge(abs(ours - exact), exact, rows))
    return np.concatenate(found)


def measure(knots: np.ndarray, coefficients: np.ndarray, fn: Function) -> np.ndarray:
    """The relative errors of one table's value, slope and curvature."""
    sample = Sampler(fn, hermite.order_of(coefficients), knots[0], knots[-1])
    scanned = sample(np.linspace(float(knots[0]), float(knots[-1]), SCAN_POINTS))
    if scanned.shape[-1] != coefficients.shape[-1]:
        raise ValueError(f"fn must have the table's {coefficients.shape[-1]} outputs, but had {scanned.shape[-1]}")
    sizes = Sizes(scanned, knots[-1] - knots[0])
    found = by_row(knots, coefficients, sample, lambda errors, exact, _: sizes.relative(errors, exact).max(1))
    return found[np.diff(knots) > 0, :3].max(0)


def cast(knots: np.ndarray, coefficients: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One table in a narrower dtype, and the three relative errors that this adds."""
    terms = coefficients.shape[1]
    with np.errstate(over="ignore", invalid="ignore"):
        new_knots = knots.astype(dtype)
        if ((np.diff(new_knots) > 0) != (np.diff(knots) > 0)).any():
            place = knots[np.argmax((np.diff(new_knots) > 0) != (np.diff(knots) > 0))]
            raise ValueError(f"knots must stay apart in {dtype}, but two fall together near x = {place:.9g}")
        # Rounding moves each row's origin, so expand its polynomial about the new one.
        moved = np.concatenate([[0], np.arange(len(knots))])
        taylor = hermite.derivatives(coefficients, (new_knots - knots)[moved, None], terms)[:, 0]
        new = (taylor / np.cumprod([1, *range(1, terms)])[:, None]).astype(dtype)
    if np.isfinite(coefficients).all():
        require_representable(new_knots, new, abs(coefficients[:, 0]).max())
    x, is_real = probe_points(new_knots, hermite.order_of(new)), np.diff(knots) > 0
    before, after = at_probes(knots, coefficients, x)[is_real], at_probes(new_knots, new, x)[is_real]
    scanned = at_points(knots, coefficients, np.linspace(knots[0], knots[-1], SCAN_POINTS))
    change = Sizes(scanned, knots[-1] - knots[0]).relative(abs(after - before), before).max((0, 1))
    # The last term allows for the rounding of points and sums other than the probed ones.
    return new_knots, new, np.where(before.any((0, 1, 3)), change + np.finfo(dtype).eps, 0)


def require_representable(knots: np.ndarray, coefficients: np.ndarray, size: float) -> None:
    """`size` is the largest value that the table should have."""
    with np.errstate(over="ignore", under="ignore"):
        if hermite.is_representable(knots, coefficients) and (size == 0 or coefficients.any()):
            return
    widths = np.diff(knots)[np.diff(knots) > 0]
    raise ValueError(
        f"a table's coefficients must fit in {coefficients.dtype}, but do not for rows {widths.min():.2g} to "
        f"{widths.max():.2g} wide and values up to {size:.2g}; rescale x or the function, or use float64"
    )
