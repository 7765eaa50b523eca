"""Sums and means over axes."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import as_array, static, static_axis, static_ints
from gradlib.math._operands import promoted, widened

Axes = int | Sequence[int] | None


@op("tensor_stream:reduce_sum")
def reduce_sum(input_tensor: ArrayLike, axis: Axes = None, keepdims: bool = False) -> jax.Array:
    """The sum of `input_tensor` over `axis`, in its own dtype.

    The gradient is `g`, spread over the reduced axes. tensor_stream ignores `axis` and never spreads, which is right
    only for the last op of a chain.

    Args:
        input_tensor: the array to sum.
        axis: an axis or a list of them without repeats. None means all, and `[]` none.
        keepdims: whether the reduced axes stay, with length 1.

    >>> import gradlib, jax, jax.numpy as jnp
    >>> sums, pull = jax.vjp(lambda x: gradlib.math.reduce_sum(x, axis=1), jnp.ones((2, 3)))
    >>> sums.tolist(), pull(jnp.array([1.0, 2.0]))[0].tolist()
    ([3.0, 3.0], [[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]])
    """
    x = as_array("input_tensor", input_tensor)
    like, axes, keepdims = jax.typeof(x), _reduced_axes(axis, x.ndim), bool(static("keepdims", keepdims))

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.sum(x, axes, keepdims=keepdims, promote_integers=False)

    def backward(_: None, g: jax.Array) -> tuple[jax.Array]:
        return (_spread(g, like, axes, keepdims),)

    return apply(body, x, backward=backward)


@op("tensor_stream:reduce_mean")
def reduce_mean(input_tensor: ArrayLike, axis: Axes = None, keepdims: bool = False) -> jax.Array:
    """The mean of `input_tensor` over `axis`. The mean of nothing is NaN.

    The gradient is `g` divided by the number of elements in each mean, and spread over the reduced axes. tensor_stream
    ignores `axis` and never spreads. Integers give their true mean as a float, where TensorFlow truncates it.

    Args:
        input_tensor: the array to average.
        axis: an axis or a list of them without repeats. None means all, and `[]` none.
        keepdims: whether the reduced axes stay, with length 1.

    >>> import gradlib, jax, jax.numpy as jnp
    >>> jax.grad(gradlib.math.reduce_mean)(jnp.arange(4.0)).tolist()
    [0.25, 0.25, 0.25, 0.25]
    """
    (x,) = promoted(input_tensor=input_tensor, inexact=True)
    like, axes, keepdims = jax.typeof(x), _reduced_axes(axis, x.ndim), bool(static("keepdims", keepdims))
    count = math.prod(x.shape[i] for i in axes)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.mean(x, axes, keepdims=keepdims)

    def backward(_: None, g: jax.Array) -> tuple[jax.Array]:
        share = widened(g) / jnp.maximum(jnp.asarray(count, widened(g).real.dtype), 1)
        return (_spread(share.astype(g.dtype), like, axes, keepdims),)

    return apply(body, x, backward=backward)


def _reduced_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    if static("axis", axis) is None:
        return tuple(range(rank))
    listed = static_ints("axis", axis) if isinstance(axis, Sequence) or np.ndim(axis) else (axis,)  # type: ignore[arg-type]
    axes = tuple(static_axis("axis", one, rank) for one in listed)
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis must name each axis once, but was {axis}")
    return axes


def _spread(g: jax.Array, like: jax.core.ShapedArray, axes: tuple[int, ...], keepdims: bool) -> jax.Array:
    kept = [i for i in range(like.ndim) if keepdims or i not in axes]
    return jax.lax.broadcast_in_dim(g, like.shape, kept)
