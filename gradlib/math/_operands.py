"""Brings the arguments of a math op to one dtype."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradlib._core.arguments import as_array


def promoted(*, inexact: bool = False, **named: Any) -> list[jax.Array]:
    """The arguments as arrays of their common dtype. A Python scalar takes the dtype of the arrays beside it."""
    arrays = [as_array(name, value) for name, value in named.items()]
    dtype = jnp.result_type(*arrays)
    if inexact and not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(dtype, float)
    return [array if array.dtype == dtype else array.astype(dtype) for array in arrays]


def broadcastable(*, inexact: bool = False, **named: Any) -> list[jax.Array]:
    """The arguments, promoted. They must broadcast together."""
    arrays = promoted(inexact=inexact, **named)
    return list(with_one_rank(**dict(zip(named, arrays))))


def with_one_rank(**named: jax.Array) -> Iterator[jax.Array]:
    """The arguments, which must broadcast together, with the axes that `jax_numpy_rank_promotion` may not add."""
    shapes = [array.shape for array in named.values()]
    try:
        jnp.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"{' and '.join(named)} must broadcast together, but had shapes {listed}") from None
    rank = max(map(len, shapes))
    return (jnp.expand_dims(x, range(rank - x.ndim)) if 0 < x.ndim < rank else x for x in named.values())


def widened(x: jax.Array) -> jax.Array:
    """`x` in at least float32, for a rule whose steps would overflow or round in half precision."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
