"""Ops that pass their input on, once or many times."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradlib._core import apply, op
from gradlib._core.arguments import static_ints
from gradlib.array._operands import Operand, Shape, as_array, named_items, per_axis, require_broadcast, require_scalar

# Up to here, adding the copies of a tile one to another is several times as fast as a reduction on a CPU.
_FEW_COPIES = 16


@op("tensorflow:Identity", "tensorflow:RefIdentity", "tensorflow:PlaceholderWithDefault", "tensor_stream:identity")
def identity(input: Operand) -> jax.Array:
    """`input`, as an array.

    The gradient is `g`. JAX has no feeding, so this is all that is left of TensorFlow's placeholder with a default.

    >>> from gradlib import array
    >>> array.identity([1, 2]).tolist()
    [1, 2]
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return x

    return apply(body, as_array("input", input), backward=_pass_on)


@op("tensorflow:IdentityN")
def identity_n(input: Sequence[Operand]) -> list[jax.Array]:
    """A list of arrays, unchanged. Their shapes and dtypes may differ.

    Each gets its own cotangent.

    >>> from gradlib import array
    >>> [x.tolist() for x in array.identity_n([[1, 2], 0.5])]
    [[1, 2], 0.5]
    """
    return [identity(as_array(name, x)) for name, x in named_items("input", input).items()]


@op("tensorflow:StopGradient", "tensor_stream:stop_gradient")
def stop_gradient(input: Operand) -> jax.Array:
    """`input`, as a constant.

    The gradient is zeros of the input's shape, at every order and in both modes. tensor_stream gives a scalar 0.

    >>> import jax
    >>> from gradlib import array
    >>> jax.grad(lambda x: x * array.stop_gradient(x))(3.0).item()
    3.0
    """
    return jax.lax.stop_gradient(as_array("input", input))


@op("tensorflow:Tile")
def tile(input: Operand, multiples: Sequence[int]) -> jax.Array:
    """Repeats `input` `multiples[i]` times along axis `i`.

    The gradient sums `g` over the copies. Unlike `jnp.tile`, this needs exactly one multiple for each axis.

    >>> from gradlib import array
    >>> array.tile([1, 2], [2]).tolist()
    [1, 2, 1, 2]
    """
    x = as_array("input", input)
    shape, counts = x.shape, per_axis("multiples", multiples, x.ndim, minimum=0)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.tile(x, counts)

    def backward(_: None, g: jax.Array) -> tuple:
        if 0 < math.prod(counts) <= _FEW_COPIES:
            total = g.astype(jnp.promote_types(g.dtype, jnp.float32))
            for axis, count in enumerate(counts):
                total = functools.reduce(jnp.add, jnp.split(total, count, axis))
            return (total,)
        copies = g.reshape([n for pair in zip(counts, shape) for n in pair])
        return (jnp.sum(copies, tuple(range(0, copies.ndim, 2))),)

    return apply(body, x, backward=backward)


@op("tensorflow:BroadcastTo")
def broadcast_to(input: Operand, shape: Sequence[int]) -> jax.Array:
    """Broadcasts `input` to `shape`. An axis of length 1 may also shrink to 0.

    The gradient sums `g` over the new and the stretched axes.

    >>> from gradlib import array
    >>> array.broadcast_to([1, 2], [2, 2]).tolist()
    [[1, 2], [1, 2]]
    """
    x, target = as_array("input", input), static_ints("shape", shape, minimum=0)
    require_broadcast("input", x.shape, target)
    return _broadcast(x, target)


@op("tensorflow:Fill")
def fill(dims: Sequence[int], value: Operand) -> jax.Array:
    """An array of shape `dims` that holds the scalar `value` everywhere.

    The gradient is the sum of `g`.

    >>> from gradlib import array
    >>> array.fill([2], 7).tolist()
    [7, 7]
    """
    x = as_array("value", value)
    require_scalar("value", x)
    return _broadcast(x, static_ints("dims", dims, minimum=0))


def _broadcast(x: jax.Array, shape: Shape) -> jax.Array:
    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, shape)

    return apply(body, x, backward=_pass_on)  # `apply` sums a gradient that is left broadcast


def _pass_on(_: None, g: Any) -> tuple:
    return (g,)
