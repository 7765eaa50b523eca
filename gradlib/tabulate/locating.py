"""Finds each point's row, and its offset in that row. Kernels see nothing else of the knots."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.tabulate.ends import TANGENTS, Ends, are
from gradlib.tabulate.kernels.xla_flat import are_few

FEW_POINTS = 8
"""So few points index a stack as it is, and not flattened. Their gradient then costs nothing for the other rows."""


def locate(knots: Array, x: Array, which: Array | None, ends: Ends = TANGENTS) -> tuple[Array, Array]:
    """The int32 row of each `x` among the rows of all stacked tables, and `x` less that row's origin.

    Rows are always in range. The offset is NaN where `x` is, where `which` names no table, and beyond an end that is
    `"nan"`. It carries the derivatives in `x` and in the knots.
    """
    count, flat, nan = knots.shape[-1], knots.reshape(-1), np.asarray(np.nan, x.dtype)
    member = np.int32(0) if which is None else jnp.clip(which, 0, knots.shape[0] - 1).astype("int32")
    start = member * _int32(count)
    last = start + _int32(count - 1)

    def has_end(side: int, *names: str) -> Any:
        flags = are(ends, *names)[..., side]
        return _take(jnp.asarray(flags), member) if flags.ndim else flags

    if are(ends, "periodic").any():
        x = jnp.where(has_end(0, "periodic"), _wrapped(x, _take(flat, start), _take(flat, last)), x)
    fixed, point = jax.lax.stop_gradient((flat, x))
    if are(ends, "periodic").any():  # rounding must not move a point into an end row
        point = jnp.where(has_end(0, "periodic"), jnp.clip(point, _take(fixed, start), _take(fixed, last)), point)

    if which is None and _is_worth_a_check(count, x.size):  # on an accelerator, a branch would wait for the host
        index = jax.lax.platform_dependent(fixed, point, cpu=_search_unless_even, default=_search)
    else:
        index = _bisect(fixed, point, start, count - 1)
    is_below, is_above = point < _take(fixed, start), point > _take(fixed, last)
    index += is_above.astype("int32")
    is_in_place = which is not None and are_few(x.size, FEW_POINTS)
    offset = x - (_take(knots, member, index - start) if is_in_place else _take(flat, index))

    def is_beyond(*names: str) -> Array:
        return (is_below & has_end(0, *names)) | (is_above & has_end(1, *names))

    if are(ends, "zero", "clamp").any():  # an infinite offset would turn the zero slope into NaN
        offset = jnp.where(is_beyond("zero", "clamp"), 0, offset)
    if are(ends, "nan").any():
        offset *= jnp.where(is_beyond("nan"), nan, 1)
    if which is not None:
        offset *= jnp.where((which >= 0) & (which < knots.shape[0]), 1, nan)
    return index + member + (~is_below).astype("int32"), offset


def _is_worth_a_check(count: Any, points: Any) -> bool:
    """Whether there are enough knots and points to ask if the knots are even."""
    return not any(map(jax.export.is_symbolic_dim, (count, points))) and count > 8 and points >= max(4 * count, 4096)


def _search(knots: Array, x: Array) -> Array:
    return _bisect(knots, x, np.int32(0), len(knots) - 1)


@jax.custom_batching.custom_vmap
def _search_unless_even(knots: Array, x: Array) -> Array:
    """On knots within a quarter of a row of an even grid, a division leaves only two candidates."""
    rows = len(knots) - 1

    def in_rows(x: Array) -> Array:
        return (x - knots[0]) * (rows / (knots[-1] - knots[0]))

    def computed(knots: Array, x: Array) -> Array:
        return _bisect(knots, x, (in_rows(x) - 0.5).astype("int32").clip(0, rows - 2), 2)

    is_even = (abs(in_rows(knots) - jnp.arange(rows + 1, dtype=knots.dtype)) < 0.25).all()
    return jax.lax.cond(is_even, computed, _search, knots, x)


@_search_unless_even.def_vmap
def _(size: int, are_batched: list[bool], knots: Array, x: Array) -> tuple[Array, bool]:
    if are_batched[0]:  # a batched branch would run both ways
        return jax.vmap(_search, (0, 0 if are_batched[1] else None))(knots, x), True
    return _search_unless_even(knots, x), True


def _bisect(knots: Array, x: Array, start: Any, candidates: Any) -> Array:
    """Among `candidates` intervals from `start` on, the last that starts at or below `x`, or else the first."""
    index = start + jnp.zeros_like(x, "int32")

    def halve(index: Array, candidates: Any) -> tuple[Array, Any]:
        half = candidates // 2
        return index + half * (_take(knots, index + half) <= x).astype("int32"), candidates - half

    if jax.export.is_symbolic_dim(candidates):
        return jax.lax.while_loop(lambda state: state[1] > 1, lambda s: halve(*s), (index, _int32(candidates)))[0]
    # On a CPU, XLA fuses the steps into one pass only if they use no `where`, and end in something that it will not
    # repeat for each result, such as a gather.
    while candidates > 1:
        index, candidates = halve(index, candidates)
    return _take(jnp.arange(knots.size, dtype="int32"), index)


def _wrapped(x: Array, lower: Array, upper: Array) -> Array:
    """`x` less a whole number of periods."""
    period = upper - lower
    x = x - jnp.floor((x - lower) / period) * period
    return x + jax.lax.stop_gradient(jnp.clip(x, lower, upper) - x)  # the rounding of a huge x can exceed a period


def _take(array: Array, *index: Any) -> Array:
    sharding = jax.typeof(index[-1]).sharding  # under vmap, an explicitly sharded batch axis needs this
    placed = sharding if sharding.mesh.explicit_axes else None
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=placed)


def _int32(size: Any) -> Any:
    return jnp.asarray(size).astype("int32") if jax.export.is_symbolic_dim(size) else size


def locate_on_host(knots: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same in NumPy, for points inside one table."""
    interval = np.clip(np.searchsorted(knots, x, side="right") - 1, 0, len(knots) - 2)
    return interval + 1, x - knots[interval]
