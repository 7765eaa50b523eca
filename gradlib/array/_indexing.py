"""Reads and writes at integer coordinates, where a bad read gives 0 and a bad write is dropped.

`indices` has shape `[*batch, *outer, depth]`. Its last axis holds coordinates along `depth` axes of the array,
starting at `axis`. The values there have shape `array.shape[:axis] + outer + array.shape[axis + depth:]`.

Indices that come from a caller go through `checked` first: JAX narrows 64-bit ones, which wraps them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradlib._core.arguments import is_traced, one_of
from gradlib._core.meshes import is_sharded, with_result_split
from gradlib.array._operands import Shape, missing_value

_SKIP = lax.GatherScatterMode.FILL_OR_DROP


@functools.partial(jax.jit, static_argnames=("axis", "batch_dims", "mark"), inline=True)
def read(array: jax.Array, indices: jax.Array, axis: int = 0, batch_dims: int = 0, *, mark: bool = False) -> jax.Array:
    """The values of `array` at `indices`. With `mark`, a bad read gives the `missing_value` in place of 0."""
    indexed, batch, windows = _axes(array, indices, axis, batch_dims)
    fill = missing_value(array.dtype) if mark else 0
    array = _never_empty(array, indexed, fill)
    numbers = lax.GatherDimensionNumbers(windows, indexed, indexed, batch, batch)
    sizes = [min(n, 1) if i in indexed + batch else n for i, n in enumerate(array.shape)]

    def gather(array: jax.Array, indices: jax.Array) -> jax.Array:
        return lax.gather(array, indices, numbers, sizes, mode=_SKIP, fill_value=array.dtype.type(fill).item())

    if not is_sharded(array) and not is_sharded(indices):
        return gather(array, indices)
    # Each axis of the values is split as the axis that it comes from. JAX works that out only for some gathers.
    own, given = (tuple(jax.typeof(x).sharding.spec) for x in (array, indices))
    shared = [own[i] or given[i] for i in batch]
    splits = *shared, *own[batch_dims:axis], *given[batch_dims:-1], *own[axis + len(indexed) :]
    return with_result_split(gather, splits, array, indices)


@functools.partial(jax.jit, static_argnames=("scatter", "axis", "batch_dims"), inline=True)
def write(
    scatter: Callable[..., jax.Array],
    array: jax.Array,
    indices: jax.Array,
    values: jax.Array,
    axis: int = 0,
    batch_dims: int = 0,
) -> jax.Array:
    """`array` combined with `values` by one of `lax`'s scatters. For `lax.scatter` no place may be named twice."""
    indexed, batch, windows = _axes(array, indices, axis, batch_dims)
    numbers = lax.ScatterDimensionNumbers(windows, indexed, indexed, batch, batch)
    # A running sum in bfloat16 would stop growing at 256.
    adds_floats = scatter in (lax.scatter_add, lax.scatter_sub) and jnp.issubdtype(array.dtype, jnp.floating)
    dtype = jnp.promote_types(array.dtype, jnp.float32) if adds_floats else array.dtype
    start, unique = _never_empty(array, indexed).astype(dtype), scatter is lax.scatter
    out = scatter(start, indices, values.astype(dtype), numbers, unique_indices=unique, mode=_SKIP).astype(array.dtype)
    return out if out.shape == array.shape else lax.slice(out, (0,) * out.ndim, array.shape)


def accumulate(shape: Shape, indices: jax.Array, values: jax.Array, axis: int = 0, batch_dims: int = 0) -> jax.Array:
    """The transpose of `read`: zeros of `shape`, with `values` added at `indices`."""
    return write(lax.scatter_add, jnp.zeros(shape, values.dtype), indices, values, axis, batch_dims)


def checked(indices: jax.Array | np.ndarray, limits: int | Shape, policy: str = "") -> Any:
    """`indices` in a type that can hold any coordinate, after refusing known ones outside [0, `limits`).

    Known ones stay a NumPy array, which is quicker to pass on.
    """
    one_of("bad_indices_policy", policy, ("", "DEFAULT", "ERROR", "IGNORE"))
    is_short = all(jax.export.is_symbolic_dim(limit) or limit < 2**31 for limit in jax.tree.leaves(limits))
    dtype = np.int32 if is_short else jax.dtypes.canonicalize_dtype(np.int64)
    # Narrowing could wrap a bad index into range, so those that it might are set to -1 first.
    if isinstance(indices, np.ndarray):
        bad = (indices < 0) | (indices >= np.asarray(limits))
        if bad.any() and policy != "IGNORE":
            at = np.argwhere(bad)[0].tolist()
            limit = limits if isinstance(limits, int) else limits[at[-1]]
            raise IndexError(f"indices{at or ''} must lie in [0, {limit}), but was {indices[tuple(at)]}")
        return np.where(bad, -1, indices.astype(dtype))
    if indices.dtype.itemsize > np.dtype(dtype).itemsize:
        return jnp.where((indices < 0) | (indices > np.iinfo(dtype).max), -1, indices.astype(dtype))
    return indices.astype(dtype)


def any_out_of_range(indices: jax.Array, limits: Shape) -> jax.Array:
    """Whether any coordinate of `checked` indices lies outside [0, `limits`)."""
    bounds = jnp.expand_dims(jnp.array(limits, indices.dtype), range(indices.ndim - 1))
    return ((indices < 0) | (indices >= bounds)).any()


def can_be_bad(given: Any, policy: str) -> bool:
    """Whether indices may be out of range that could not be refused, and are not to be ignored."""
    return is_traced(given) and policy != "IGNORE"


def _axes(array: jax.Array, indices: jax.Array, axis: int, batch_dims: int) -> tuple[Shape, Shape, Shape]:
    """The indexed and the batch axes of the array, and the axes of the values that run along its other ones."""
    depth, outer = indices.shape[-1], indices.ndim - 1 - batch_dims
    windows = (*range(batch_dims, axis), *range(axis + outer, array.ndim - depth + outer))
    return tuple(range(axis, axis + depth)), tuple(range(batch_dims)), windows


def _never_empty(array: jax.Array, axes: Shape, fill: float = 0) -> jax.Array:
    """XLA cannot index an empty axis, so give it one element."""
    widths = [(0, int(i in axes and n == 0)) for i, n in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=array.dtype.type(fill)) if (0, 1) in widths else array
