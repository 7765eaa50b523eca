"""Ways to make XLA's CPU compiler emit one vectorised loop with several results.

Each is an ordinary expression with the value that it states, so only speed depends on how XLA treats it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

VECTOR_BYTES = 32  # work on a part of a vector register is several times slower than on a whole one


def together(arrays: Sequence[Array]) -> list[Array]:
    """`arrays`, computed in one loop so that they can share values. Only a reduction may have several results."""
    if len(arrays) == 1:
        return list(arrays)
    zeros, padding = list(map(_zero, arrays)), [(0, 1, 0), *[(0, 0, 0)] * arrays[0].ndim]
    padded = [lax.pad(array[None], zero, padding) for array, zero in zip(arrays, zeros)]
    return lax.reduce(padded, zeros, lambda left, right: list(map(lax.add, left, right)), (0,))


def last_axis_sums(arrays: Sequence[Array]) -> list[Array]:
    """The sum of each of `arrays`, in one loop that also computes them."""
    if len(arrays) == 1:  # XLA would store the terms of a lone sum, to hand them to a library
        return [lax.add(*last_axis_sums([arrays[0], jnp.zeros_like(arrays[0])]))]
    zeros, axis = list(map(_zero, arrays)), arrays[0].ndim - 1
    return lax.reduce(list(arrays), zeros, lambda left, right: list(map(_add_in_any_order, left, right)), (axis,))


def apart(function: Callable[[], Any], row: Array) -> Any:
    """`function()`, sharing no work with its neighbours: XLA would merge their gathers, and then store them."""
    results = jax.eval_shape(function)
    return lax.cond(row[0, 0] >= 0, function, lambda: jax.tree.map(jnp.zeros_like, results))  # rows are never negative


def _add_in_any_order(a: Array, b: Array) -> Array:
    """`a + b`. To vectorise a sum is to reorder it, which XLA allows only in a reduction with a single addition."""
    pair = lax.select(lax.iota("int32", 2) == 0, lax.broadcast(a, (2,)), lax.broadcast(b, (2,)))
    return lax.reduce(pair, _zero(a), lambda left, right: left + right, (0,))


def _zero(like: Array) -> Any:
    return np.array(-0.0, like.dtype)  # unlike +0, adding it changes nothing, so the compiler leaves it out
