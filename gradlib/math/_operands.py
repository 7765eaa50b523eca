"""Brings the arguments of a math op to one dtype."""

from typing import Any

import jax
import jax.numpy as jnp


def promoted(*values: Any, inexact: bool = False) -> list[jax.Array]:
    """`values` as arrays of their common dtype. A Python scalar takes the dtype of the arrays beside it."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(*arrays)
    if inexact and not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(dtype, float)
    return [array if array.dtype == dtype else array.astype(dtype) for array in arrays]


def broadcastable(*, inexact: bool = False, **named: Any) -> list[jax.Array]:
    """The arguments, promoted. They must broadcast together."""
    arrays = promoted(*named.values(), inexact=inexact)
    check_broadcast(**dict(zip(named, arrays)))
    return arrays


def check_broadcast(**named: jax.Array) -> None:
    """Refuses arguments that do not broadcast together."""
    shapes = [array.shape for array in named.values()]
    try:
        jnp.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"{' and '.join(named)} must broadcast together, but had shapes {listed}") from None


def is_traced(x: jax.Array) -> bool:
    """Whether anyone can ask for the gradient of `x`. A costly one is skipped otherwise."""
    return isinstance(x, jax.core.Tracer)
