"""The knots and coefficients behind `Table`'s constructors, with the checks of their arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.arguments import is_traced, static
from gradlib._core.meshes import is_sharded, under_any_sharding, with_result_split
from gradlib.tabulate import fitting, hermite, measuring, sampling, stencils
from gradlib.tabulate.ends import PERIODIC, TANGENTS, Ends, closed, is_open, joined, with_end_rows
from gradlib.tabulate.record import table_dtype
from gradlib.tabulate.sampling import Function


def checked_knots(knots: Any) -> Any:
    """An array of floats. Plain numbers stay in NumPy, where what depends only on them is not traced or compiled."""
    if not is_traced(knots):
        _require_increasing(np.asarray(knots, "float64"))
    points = jnp.asarray(knots) if is_traced(knots) or isinstance(knots, Array) else np.asarray(knots)
    if points.ndim != 1 or points.shape[0] in (0, 1):
        raise ValueError(f"knots must be a vector of 2 or more points, but had shape {points.shape}")
    if is_sharded(points):  # every device needs all the knots
        points = with_result_split(jnp.asarray, [None], jnp.asarray(points))
    is_float = jnp.issubdtype(points.dtype, jnp.floating)
    return points.astype(jax.dtypes.canonicalize_dtype(points.dtype if is_float else float))


def from_function(
    fn: Function, knots: Array, order: int, ends: Ends = TANGENTS, *, is_padded: bool = False, may_jump: bool = False
) -> tuple[Array, Array]:
    """`may_jump` says that `fn` might change its formula at an end knot, which a network never does."""
    samples = (sampling.from_inside if may_jump else sampling.derivatives_of)(fn, knots, order)
    rounded = knots.astype(table_dtype(samples.dtype))
    if rounded.dtype.itemsize < knots.dtype.itemsize:
        return from_function(fn, rounded, order, ends, is_padded=is_padded, may_jump=may_jump)
    return _through("fn", rounded, samples, ends, is_padded=is_padded, is_exact=False)


@under_any_sharding
def from_values(knots: Array, values: Any, slopes: Any, curvatures: Any, ends: Ends) -> tuple[Array, Array]:
    values, count, is_periodic = jnp.asarray(values), knots.shape[0], ends == PERIODIC
    dtype = table_dtype(values.dtype if jnp.issubdtype(values.dtype, jnp.inexact) else float)
    if values.ndim not in (1, 2) or values.shape[0] != count or values.size == 0:
        raise ValueError(f"values must have shape ({count}, M), a row for each knot, but had {values.shape}")
    columns: list[Any] = []
    for name, given in {"values": values, "slopes": slopes, "curvatures": curvatures}.items():
        if given is not None and (given := jnp.asarray(given, dtype)).shape != values.shape:
            raise ValueError(f"{name} must have the shape of values, {values.shape}, but had {given.shape}")
        columns.append(None if given is None else given.reshape(count, -1))
    if not is_traced((knots, columns)):  # before the differences carry a NaN to the knots around it
        given = [np.zeros(columns[0].shape) if column is None else np.asarray(column) for column in columns]
        sampling.require_finite(np.asarray(knots), np.stack(given, axis=1), "the data")
    knots = knots.astype(dtype)
    values, slopes, curvatures = jax.tree.map(joined, columns) if is_periodic else columns
    if slopes is None:
        slopes, estimate = stencils.differences(knots, values, is_periodic)
    else:
        estimate = stencils.differences(knots, slopes, is_periodic)[0]
    samples = jnp.stack([values, slopes, estimate if curvatures is None else curvatures], axis=1)
    return _through("the data", knots, samples, ends, is_padded=False, is_exact=True)


def with_ends(knots: Array, coefficients: Array, ends: Ends) -> tuple[Array, Array]:
    """A table that follows its tangents, with other ends."""
    if ends != PERIODIC:
        return knots, with_end_rows(coefficients, ends)
    rows, count = coefficients[1:-1], hermite.order_of(coefficients) + 1
    samples = hermite.derivatives(rows, jnp.stack([0 * knots[1:], jnp.diff(knots)], axis=1), count)
    samples = jnp.concatenate([samples[:, 0], samples[-1:, 1]])
    return _through("the table", knots, samples, ends, is_padded=False, is_exact=False)


def fitted(
    fn: Function,
    limits: tuple[Any, Any],
    tolerances: tuple[Any, ...],
    order: int,
    max_rows: int,
    dtype: np.dtype,
    is_periodic: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A float64 table and its errors, with room for a cast to `dtype`. `tolerances` are `tol`, `rtol` and `atol`."""
    lower, upper = _number("lower", limits[0]), _number("upper", limits[1])
    if not -np.inf < lower < upper < np.inf:
        raise ValueError(f"lower and upper must be finite with lower < upper, but were {lower} and {upper}")
    tol, rtol, atol = (_number(n, 0 if x is None else x) for n, x in zip(("tol", "rtol", "atol"), tolerances))
    rounding = 0 if dtype == np.float64 else 4 * float(np.finfo(dtype).eps)
    if tolerances[1] is None and tolerances[2] is None:
        if not 0 < tol < np.inf:
            raise ValueError(f"tol must be a positive number, but was {tol}")
        fitter = fitting.Fitter(fn, lower, upper, order, max(tol / 2, tol - rounding), is_periodic)
        return fitter.fit(max_rows, f"tol={tol:.3g}")

    asked, share = f"rtol={rtol:.3g} and atol={atol:.3g}", 0.5 if rounding else 1
    if not (0 <= rtol < np.inf and 0 <= atol < np.inf and rtol + atol > 0):
        raise ValueError(f"rtol and atol must be 0 or more, and not both 0, but were {asked}")
    fitter = fitting.Fitter(fn, lower, upper, order, measuring.Bounds(share * rtol, share * atol), is_periodic)
    found = fitter.fit(max_rows, asked)
    if rounding and (excess := share * fitter.excess_of(*measuring.cast(*found[:2], dtype)[:2])) > 1:
        raise ValueError(f"cannot meet {asked} in {dtype}, whose rounding leaves {excess:.2g} times that")
    return found


@under_any_sharding
def _through(
    name: str, knots: Array, samples: Array, ends: Ends, *, is_padded: bool, is_exact: bool
) -> tuple[Array, Array]:
    """The table that matches `samples`. Those that count as exact must be equal at the ends of a periodic table."""
    must_close = ends == PERIODIC and not is_exact
    coefficients = _rows(knots, samples, ends, is_exact, must_close)
    if is_traced(coefficients):  # what cannot be refused is NaN
        points, fixed = jax.lax.stop_gradient((knots, coefficients))
        is_right = hermite.is_representable(points, fixed) & (is_padded | (jnp.diff(points) > 0).all())
        is_right = is_right & ~is_open(points, samples).any() if must_close else is_right
        return jnp.asarray(knots), coefficients * jnp.where(is_right, 1.0, np.nan).astype(knots.dtype)
    if not is_padded:
        _require_increasing(np.asarray(knots))
    sampling.require_finite(np.asarray(knots), np.asarray(samples), name)
    if must_close:
        sampling.require_periodic(np.asarray(knots), np.asarray(samples), name)
    measuring.require_representable(np.asarray(knots), np.asarray(coefficients), abs(np.asarray(samples)[:, 0]).max())
    return jnp.asarray(knots), coefficients


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _rows(knots: Array, samples: Array, ends: Ends, is_exact: bool, must_close: bool) -> Array:
    return with_end_rows(hermite.interpolate(knots, closed(knots, samples) if must_close else samples, is_exact), ends)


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
