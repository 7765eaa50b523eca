"""The knots and coefficients behind `Table`'s constructors, with the checks of their arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.arguments import is_traced, static
from gradlib.tabulate import fitting, hermite, measuring, sampling
from gradlib.tabulate.record import table_dtype
from gradlib.tabulate.sampling import Function

_interpolate = jax.jit(hermite.interpolate, static_argnums=2)


def checked_knots(knots: Any) -> Array:
    if not is_traced(knots):
        _require_increasing(np.asarray(knots, "float64"))
    points = jnp.asarray(knots)
    if points.ndim != 1 or len(points) < 2:
        raise ValueError(f"knots must be a vector of 2 or more points, but had shape {points.shape}")
    return jax.lax.stop_gradient(points if jnp.issubdtype(points.dtype, jnp.floating) else points.astype(float))


def from_function(fn: Function, knots: Array, order: int, *, is_padded: bool = False) -> tuple[Array, Array]:
    samples = sampling.derivatives_of(fn, knots, order)
    rounded = knots.astype(table_dtype(samples.dtype))
    if rounded.dtype.itemsize < knots.dtype.itemsize:
        return from_function(fn, rounded, order)
    return _through("fn", rounded, samples, is_padded=is_padded, is_exact=False)


def from_values(knots: Array, values: Any, slopes: Any, curvatures: Any) -> tuple[Array, Array]:
    values = jnp.asarray(values)
    dtype = table_dtype(values.dtype if jnp.issubdtype(values.dtype, jnp.inexact) else float)
    if values.ndim not in (1, 2) or len(values) != len(knots) or not values.size:
        raise ValueError(f"values must have shape ({len(knots)}, M), a row for each knot, but had {values.shape}")
    columns = []
    for name, given in {"values": values, "slopes": slopes, "curvatures": curvatures}.items():
        if given is not None and (given := jnp.asarray(given, dtype)).shape != values.shape:
            raise ValueError(f"{name} must have the shape of values, {values.shape}, but had {given.shape}")
        columns.append(None if given is None else given.reshape(len(knots), -1))
    knots, (values, slopes, curvatures) = knots.astype(dtype), columns
    if slopes is None:
        slopes, estimate = sampling.differences(knots, values)
    else:
        estimate = sampling.differences(knots, slopes)[0]
    samples = jnp.stack([values, slopes, estimate if curvatures is None else curvatures], axis=1)
    return _through("the data", knots, samples, is_padded=False, is_exact=True)


def fitted(
    fn: Function, lower: Any, upper: Any, tolerances: tuple[Any, ...], order: int, max_rows: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A float64 table and its errors, with room for a cast to `dtype`. `tolerances` are `tol`, `rtol` and `atol`."""
    lower, upper = _number("lower", lower), _number("upper", upper)
    if not -np.inf < lower < upper < np.inf:
        raise ValueError(f"lower and upper must be finite with lower < upper, but were {lower} and {upper}")
    tol, rtol, atol = (_number(n, 0 if x is None else x) for n, x in zip(("tol", "rtol", "atol"), tolerances))
    rounding = 0 if dtype == np.float64 else 4 * float(np.finfo(dtype).eps)
    if tolerances[1] is None and tolerances[2] is None:
        if not 0 < tol < np.inf:
            raise ValueError(f"tol must be a positive number, but was {tol}")
        return fitting.Fitter(fn, lower, upper, order, max(tol / 2, tol - rounding)).fit(max_rows, f"tol={tol:.3g}")

    asked, share = f"rtol={rtol:.3g} and atol={atol:.3g}", 0.5 if rounding else 1
    if not (0 <= rtol < np.inf and 0 <= atol < np.inf and rtol + atol > 0):
        raise ValueError(f"rtol and atol must be 0 or more, and not both 0, but were {asked}")
    fitter = fitting.Fitter(fn, lower, upper, order, measuring.Bounds(share * rtol, share * atol))
    found = fitter.fit(max_rows, asked)
    if rounding and (excess := share * fitter.excess_of(*measuring.cast(*found[:2], dtype)[:2])) > 1:
        raise ValueError(f"cannot meet {asked} in {dtype}, whose rounding leaves {excess:.2g} times that")
    return found


def _through(name: str, knots: Array, samples: Array, *, is_padded: bool, is_exact: bool) -> tuple[Array, Array]:
    coefficients = _interpolate(knots, samples, is_exact)
    if is_traced(coefficients):  # what cannot be refused is NaN
        fixed = jax.lax.stop_gradient(coefficients)
        is_right = hermite.is_representable(knots, fixed) & (is_padded | (jnp.diff(knots) > 0).all())
        return knots, coefficients * jnp.where(is_right, 1.0, np.nan).astype(knots.dtype)
    if not is_padded:
        _require_increasing(np.asarray(knots))
    sampling.require_finite(np.asarray(knots), np.asarray(samples), name)
    measuring.require_representable(np.asarray(knots), np.asarray(coefficients), abs(np.asarray(samples)[:, 0]).max())
    return knots, coefficients


def _number(name: str, value: Any) -> float:
    number = np.asarray(static(name, value))
    if number.shape or number.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a real number, but was {value!r}")
    return float(number)


def _require_increasing(knots: np.ndarray) -> None:
    if knots.ndim != 1:
        return
    is_bad = ~np.isfinite(knots) | np.concatenate([[False], ~(knots[1:] > knots[:-1])])[: len(knots)]
    if is_bad.any():
        i = int(np.argmax(is_bad))
        after = f", after {knots[i - 1]}" if i else ""
        raise ValueError(f"knots must be finite and strictly increasing, but knot {i} was {knots[i]}{after}")
