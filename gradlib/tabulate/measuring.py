"""Measures a table against its function, on the host and in float64."""

from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from gradlib.tabulate import quintic
from gradlib.tabulate.locating import locate_on_host

# Where in a row the errors of value, slope and curvature peak, and two points between.
PROBES = np.array([0.113, 0.276, 0.39, 0.5, 0.61, 0.724, 0.887])
_BATCH = 512


class TableError(NamedTuple):
    """A table's largest errors, each relative to that quantity's largest magnitude over the range and the outputs."""

    value: ArrayLike
    slope: ArrayLike
    curvature: ArrayLike


_sample_batch = jax.jit(quintic.value_slope_curvature)


class Sampler:
    """Evaluates value, slope and curvature with one compilation, and remembers their largest magnitudes."""

    def __init__(self, fn: quintic.Function, span: float) -> None:
        self._span = span
        self.largest = np.zeros(3)
        leaves = jax.tree.leaves(fn)
        if isinstance(fn, jax.tree_util.Partial) and all(isinstance(a, jax.Array | np.ndarray) for a in leaves):
            self._batch = lambda x: _sample_batch(fn, x)  # functions that differ only in arrays share the program
        else:
            self._batch = jax.jit(lambda x: quintic.value_slope_curvature(fn, x))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """`[*x.shape, 3, M]` in float64."""
        points = np.pad(x.astype("float64").ravel(), (0, -x.size % _BATCH), mode="edge")
        with jax.enable_x64(True):
            batches = [self._batch(batch) for batch in points.reshape(-1, _BATCH)]
        if isinstance(batches[0], jax.core.Tracer):
            raise TypeError("errors cannot be measured under jit, grad or vmap; use Table.from_function there")
        samples = np.concatenate(batches, dtype="float64")[: x.size]
        require_finite(points, samples)
        self.largest = np.maximum(self.largest, abs(samples).max(axis=2).max(axis=0))
        return samples.reshape(*x.shape, *samples.shape[1:])

    def relative(self, error: np.ndarray) -> np.ndarray:
        """Absolute errors `[..., 3]` as fractions of the largest magnitudes, with 0 for those at rounding level."""
        rounding = 16 * np.finfo("float64").eps * self.largest[0] * (16 / self._span) ** np.arange(3)
        # A straight line has no curvature to compare with.
        scale = np.where(self.largest > 0, self.largest, self.largest[0] / self._span ** np.arange(3))
        return np.where(error <= rounding, 0, error / np.maximum(scale, 1e-280))


def require_finite(x: np.ndarray, samples: np.ndarray) -> None:
    """Refuses samples `[len(x), 3, M]` with NaN or inf in them, naming the first such place."""
    if not np.isfinite(samples).all():
        point, order, output = np.argwhere(~np.isfinite(samples))[0]
        raise ValueError(
            f"fn must be finite over the whole range, but its {TableError._fields[order]} is "
            f"{samples[point, order, output]} at x = {x[point]:.9g} (output {output})"
        )


def probe_points(knots: np.ndarray) -> np.ndarray:
    """`[intervals, probes]` points of the knots' dtype."""
    return (knots[:-1, None] + np.diff(knots)[:, None] * PROBES).astype(knots.dtype)


def at_probes(knots: np.ndarray, coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The table's value, slope and curvature at `x = [intervals, probes]`, computed in its own dtype."""
    return quintic.derivatives(coefficients[1:-1], (x - knots[:-1, None]).astype(coefficients.dtype), 3)


def at_points(knots: np.ndarray, coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The same at any vector of points inside the table."""
    row, offset = locate_on_host(knots, x)
    return quintic.derivatives(coefficients[row], offset[:, None].astype(coefficients.dtype), 3)[:, 0]


def measure(knots: np.ndarray, coefficients: np.ndarray, fn: quintic.Function) -> np.ndarray:
    """The three relative errors of one table."""
    sample, x = Sampler(fn, float(knots[-1] - knots[0])), probe_points(knots)
    width = sample(knots).shape[-1]
    if width != coefficients.shape[-1]:
        raise ValueError(f"fn must have the table's {coefficients.shape[-1]} outputs, but had {width}")
    error = abs(at_probes(knots, coefficients, x) - sample(x))[np.diff(knots) > 0]
    return sample.relative(error.max(axis=(0, 1, 3)))


def cast(knots: np.ndarray, coefficients: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One table in a narrower dtype, and the three relative errors that this adds."""
    with np.errstate(over="ignore", invalid="ignore"):
        new_knots = knots.astype(dtype)
        if ((np.diff(new_knots) > 0) != (np.diff(knots) > 0)).any():
            place = knots[np.argmax((np.diff(new_knots) > 0) != (np.diff(knots) > 0))]
            raise ValueError(f"knots must stay apart in {dtype}, but two fall together near x = {place:.9g}")
        # Rounding moves each row's origin, so expand its polynomial about the new one.
        moved = np.concatenate([[0], np.arange(len(knots))])
        taylor = quintic.derivatives(coefficients, (new_knots - knots)[moved, None], quintic.TERMS)[:, 0]
        new = (taylor / np.cumprod([1, *range(1, quintic.TERMS)])[:, None]).astype(dtype)
    if not np.isfinite(new[np.isfinite(coefficients)]).all():
        raise ValueError(f"a table's coefficients must fit in {dtype}, but reached {abs(coefficients).max():.3g}")
    x, is_real = probe_points(new_knots), np.diff(knots) > 0
    before, after = at_probes(knots, coefficients, x)[is_real], at_probes(new_knots, new, x)[is_real]
    scale, change = (abs(a).max(axis=(0, 1, 3)) for a in (before, after - before))
    # The last term allows for the rounding of points and sums other than the probed ones.
    return new_knots, new, np.where(scale > 0, change / np.maximum(scale, 1e-280) + np.finfo(dtype).eps, 0)
