"""DeePMD-kit's table layout.

Its array has shape `(rows, 6 M)`, and entry `[row, 6 m + p]` multiplies the p-th power of the offset for output `m`.
`table_info = [lower, upper, max, stride0, stride1, check_frequency]` gives the knots: steps of `stride0` from `lower`
to `upper`, then of `stride1` up to `max`. An angular table starts with steps of `stride1` from `-max` to `lower`.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.arguments import is_traced
from gradlib._core.meshes import under_any_sharding
from gradlib.tabulate import hermite

_TERMS = 6


@under_any_sharding
def read(table: Array, table_info: Any, angular: bool) -> tuple[Array, Array]:
    """Knots and coefficients. Spare rows are dropped, or, if `table_info` is traced, become padding.

    A traced `table_info` cannot be refused, so a bad one makes every coefficient NaN.
    """
    if table.ndim != 2 or not table.size or table.shape[1] % _TERMS:
        raise ValueError(f"table must have shape (rows, 6 M), but had shape {table.shape}")
    traced = is_traced(table_info)
    info = jnp.asarray(table_info) if traced else np.asarray(table_info, "float64")
    if info.shape not in ((5,), (6,)):
        raise ValueError(
            f"table_info must be [lower, upper, max, stride0, stride1, check_frequency], but had shape {info.shape}"
        )
    with np.errstate(all="ignore"):
        rows, is_valid = _row_count(info, angular)
    index: Array | np.ndarray
    if traced:
        index = jnp.maximum(jnp.arange(len(table) + 1) - (len(table) - rows.astype(int)), 0)
        inside = jnp.where(is_valid & (rows <= len(table)), table[index[:-1]], jnp.nan)
    elif not is_valid:
        order = "-max <= lower < upper <= max" if angular else "lower < upper <= max"
        raise ValueError(f"table_info must be finite, with {order} and positive strides that fit, but was {info}")
    elif rows > len(table):
        raise ValueError(f"table must have the {rows:.0f} rows that table_info describes, but had {len(table)}")
    else:
        index, inside = np.arange(int(rows) + 1), table[: int(rows)]
    knots = jnp.asarray(_knots(info, angular, index), table.dtype)
    return knots, _coefficients(inside, knots)


@jax.jit
def _coefficients(rows: Array, knots: Array) -> Array:
    inside = rows.reshape(len(rows), -1, _TERMS).swapaxes(1, 2)
    upper_end = hermite.derivatives(inside[-1], knots[-1:] - knots[-2:-1], 2)[0]
    return hermite.with_tangents(inside, inside[0, :2], upper_end)


def write(knots: np.ndarray, coefficients: Array) -> tuple[Array, Array]:
    """`(table, table_info)` for strictly increasing knots."""
    inside = coefficients[1:-1].swapaxes(1, 2)
    return inside.reshape(len(inside), -1), jnp.asarray(_describe(knots), coefficients.dtype)


def _segments(info: Any, angular: bool) -> list[tuple[Any, Any, Any]]:
    """The start, stride and number of rows of each evenly spaced part."""
    lower, upper, end, fine, coarse = (info[i] for i in range(5))
    parts = [(-end, lower, coarse)] * angular + [(lower, upper, fine), (upper, end, coarse)]
    return [(start, stride, ((stop - start) / stride).round()) for start, stop, stride in parts]


def _row_count(info: Any, angular: bool) -> tuple[Any, Any]:
    segments = _segments(info, angular)
    rows = sum(count for _, _, count in segments)
    is_valid = (abs(info[:5]) < np.inf).all() & (segments[angular][2] >= 1)
    for _, stride, count in segments:
        is_valid &= (stride > 0) & (count >= 0)
    return rows, is_valid


def _knots(info: Any, angular: bool, index: Any) -> Any:
    where = np.where if isinstance(info, np.ndarray) else jnp.where
    knots, first = info[2], 0
    for start, stride, count in _segments(info, angular):
        knots = where((index >= first) & (index < first + count), start + (index - first) * stride, knots)
        first = first + count
    return knots


def _describe(knots: np.ndarray) -> np.ndarray:
    """The `table_info` that gives these knots, with strides in as few digits as will do."""
    slack, rows = 4 * np.finfo(knots.dtype).eps * abs(knots).max(), len(knots) - 1
    knots = knots.astype("float64")
    changes = np.flatnonzero(abs(np.diff(knots, 2)) > 4 * slack) + 1

    def stride(start: int, stop: int) -> float:
        steps = max(stop - start - 1, 1)  # a part's last row may be cut short
        return (knots[start + steps] - knots[start]) / steps

    for lower, upper in itertools.combinations([0, *changes[:5], rows], 2):
        fine = stride(lower, upper)
        coarse = stride(upper, rows) if upper < rows else stride(0, lower) if lower else fine
        for digits in range(1, 18):
            strides = [float(f"{value:.{digits}g}") for value in (fine, coarse)]
            info = np.array([knots[lower], knots[upper], knots[-1], *strides, -1])
            angular = bool(lower)
            if _row_count(info, angular)[0] == rows and np.allclose(
                _knots(info, angular, np.arange(rows + 1)), knots, rtol=0, atol=slack
            ):
                return info
    raise ValueError(
        "knots must be evenly spaced in one or two parts, or in the three of an angular table, for DeePMD's layout, "
        f"but their spacing changes {len(changes)} times; build the table on such knots with Table.from_function"
    )
