"""The four operations of arithmetic. Arguments broadcast, and each gradient is summed back to its argument's shape."""

import jax
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib.math._operands import broadcastable, widened

Pair = tuple[jax.Array, jax.Array]


@op("tensor_stream:add")
def add(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`x + y`, broadcast together.

    Each argument gets `g`, summed over the axes along which it was broadcast.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.derivative(gradlib.math.add, wrt=1)(jnp.ones((3, 2)), jnp.ones(2)).tolist()
    [3.0, 3.0]
    """

    @jax.custom_vjp
    def body(x: jax.Array, y: jax.Array) -> jax.Array:
        return x + y

    def backward(_: None, g: jax.Array) -> Pair:
        return g, g

    return apply(body, *broadcastable(x=x, y=y), backward=backward)


@op("tensor_stream:sub")
def sub(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`x - y`, broadcast together.

    `x` gets `g` and `y` gets `-g`, each summed over the axes along which it was broadcast.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.derivative(gradlib.math.sub, wrt=1)(jnp.ones(3), 1.0).item()
    -3.0
    """

    @jax.custom_vjp
    def body(x: jax.Array, y: jax.Array) -> jax.Array:
        return x - y

    def backward(_: None, g: jax.Array) -> Pair:
        return g, -g

    return apply(body, *broadcastable(x=x, y=y), backward=backward)


@op("tensor_stream:mul")
def mul(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`x * y`, broadcast together.

    `x` gets `g * y` and `y` gets `g * x`, each summed back to its own shape. tensor_stream adds the two terms
    before it sums.

    >>> import gradlib, jax.numpy as jnp
    >>> dx, dy = gradlib.derivative(gradlib.math.mul, wrt=(0, 1))(jnp.array([1.0, 2.0]), 5.0)
    >>> dx.tolist(), dy.item()
    ([5.0, 5.0], 3.0)
    """

    @jax.custom_vjp
    def body(x: jax.Array, y: jax.Array) -> jax.Array:
        return x * y

    def forward(out: jax.Array, x: jax.Array, y: jax.Array) -> Pair:
        return x, y

    def backward(saved: Pair, g: jax.Array) -> Pair:
        x, y = saved
        return g * y, g * x

    return apply(body, *broadcastable(x=x, y=y), forward=forward, backward=backward)


@op("tensor_stream:div")
def div(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`x / y`, broadcast together. The division is true: integers give floats.

    `x` gets `g / y` and `y` gets `-g * x / y**2`, each summed back to its own shape. tensor_stream adds the two terms
    before it sums. The first derivative never forms `y**2`, which overflows long before the gradient does.

    >>> import gradlib, jax
    >>> [d.item() for d in jax.grad(gradlib.math.div, (0, 1))(3.0, 2.0)]
    [0.5, -0.75]
    """

    @jax.custom_vjp
    def body(x: jax.Array, y: jax.Array) -> jax.Array:
        return x / y

    def forward(out: jax.Array, x: jax.Array, y: jax.Array) -> Pair:
        return x, y

    def backward(saved: Pair, g: jax.Array) -> Pair:
        x, y, g = map(widened, (*saved, g))
        dx = g / y
        return dx, -dx * (x / y)

    return apply(body, *broadcastable(x=x, y=y, inexact=True), forward=forward, backward=backward)
