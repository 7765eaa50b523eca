"""New arrays."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from gradlib._core import apply, op
from gradlib._core.arguments import static, static_axis, static_int, static_ints
from gradlib.array import _indexing
from gradlib.array._operands import (
    Integers,
    Operand,
    as_array,
    as_dtype,
    as_integers,
    common_dtype,
    require_scalar,
    static_dtype,
)


@op("tensorflow:OneHot")
def one_hot(
    indices: Integers,
    depth: int,
    on_value: Operand | None = None,
    off_value: Operand | None = None,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """For each index, a row of `depth` values: `on_value` at the index, and `off_value` elsewhere.

    Each of the two values gets the sum of `g` over its places, where TensorFlow gives nothing.

    Args:
        indices: integers. One that is negative or too large gives a row that is all off, never an error.
        depth: the length of a row.
        on_value: a scalar. None means 1.
        off_value: a scalar. None means 0.
        axis: the axis of the result along which the rows lie. None means the last.
        dtype: of the result. None means that of the values, or float32 if neither is given.

    >>> from gradlib import array
    >>> array.one_hot([1, -1], 2).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    given, depth = as_integers("indices", indices), static_int("depth", depth, minimum=0)
    axis = static_axis("axis", -1 if axis is None else axis, given.ndim + 1)
    values = {name: x for name, x in (("on_value", on_value), ("off_value", off_value)) if x is not None}
    if dtype is None:
        dtype = common_dtype(values) if values else jnp.float32
    values = {"on_value": 1, "off_value": 0} | values
    on, off = (as_dtype(name, value, static_dtype("dtype", dtype)) for name, value in values.items())
    require_scalar("on_value", on)
    require_scalar("off_value", off)
    shape = (*given.shape[:axis], depth, *given.shape[axis:])

    def hot(places: jax.Array) -> jax.Array:
        return jnp.expand_dims(places, axis) == lax.broadcasted_iota(places.dtype, shape, axis)

    @jax.custom_vjp
    def body(places: jax.Array, on: jax.Array, off: jax.Array) -> jax.Array:
        return jnp.where(hot(places), on, off)

    def forward(out: jax.Array, places: jax.Array, on: jax.Array, off: jax.Array) -> jax.Array:
        return places

    def backward(places: jax.Array, g: jax.Array) -> tuple:
        is_on = hot(places)
        return None, jnp.where(is_on, g, 0), jnp.where(is_on, 0, g)

    return apply(body, _indexing.checked(given, depth, "IGNORE"), on, off, forward=forward, backward=backward)


@op("tensorflow:Const", "tensorflow:_EagerConst", checks_values=True)
def constant(value: Operand, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None) -> jax.Array:
    """An array of the static `value`. With `shape`, a scalar is repeated and anything else is reshaped.

    There is no gradient. Without `dtype`, JAX's defaults apply, not TensorFlow's float32 and int32.

    >>> from gradlib import array
    >>> array.constant([1, 2], "float32", [2, 1]).tolist()
    [[1.0], [2.0]]
    """
    static("value", value)
    x = as_array("value", value) if dtype is None else as_dtype("value", value, static_dtype("dtype", dtype))
    if shape is None:
        return x
    target = static_ints("shape", shape, minimum=0)
    if x.ndim and x.size != math.prod(target):
        raise ValueError(f"shape must hold the {x.size} elements of value, but was {list(target)}")
    return x.reshape(target) if x.ndim else jnp.broadcast_to(x, target)


@op("tensorflow:ZerosLike")
def zeros_like(input: Operand, dtype: DTypeLike | None = None) -> jax.Array:
    """Zeros of the shape of `input` and, unless `dtype` is given, of its dtype.

    The gradient is zeros.

    >>> from gradlib import array
    >>> array.zeros_like([1, 2], "float32").tolist()
    [0.0, 0.0]
    """
    return jnp.zeros_like(as_array("input", input), None if dtype is None else static_dtype("dtype", dtype))


@op("tensorflow:OnesLike")
def ones_like(input: Operand, dtype: DTypeLike | None = None) -> jax.Array:
    """Ones of the shape of `input` and, unless `dtype` is given, of its dtype.

    The gradient is zeros.

    >>> from gradlib import array
    >>> array.ones_like([3, 4]).tolist()
    [1, 1]
    """
    return jnp.ones_like(as_array("input", input), None if dtype is None else static_dtype("dtype", dtype))
