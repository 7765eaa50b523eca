"""`x**y`, and its partial derivatives of every order in closed form."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import is_traced
from gradlib._core.compiling import report_fault
from gradlib.math._operands import broadcastable, widened


@op("tensor_stream:pow")
def pow(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`x` to the power `y`, broadcast together. `0**0` is 1.

    `x` gets `g * y * x**(y - 1)`, which is 0 where `y == 0`: at `x = y = 0` TensorFlow, tensor_stream and JAX all give
    NaN. Likewise a whole power has the derivatives of a polynomial at `x = 0`, to any order.

    `y` gets `g * x**y * log(x)`, which is 0 where `x <= 0` (for complex numbers, where `x == 0`). JAX gives NaN at
    `x < 0`, and TensorFlow at `x = 0, y < 0`. Every higher derivative that involves `y` is 0 there too, so Hessians are
    symmetric.

    Raises:
        ValueError: if both are integers and `y` is negative. A traced `y` cannot raise: the result is rounded
            towards zero.

    >>> import gradlib, jax
    >>> [d.item() for d in jax.grad(gradlib.math.pow, (0, 1))(0.0, 0.0)]
    [0.0, 0.0]
    >>> jax.hessian(gradlib.math.pow)(0.0, 2.0).item()
    2.0
    """
    given_exponent = y
    x, y = broadcastable(x=x, y=y)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return _integer_power(x, y, given_exponent)

    @jax.custom_vjp
    def body(x: jax.Array, y: jax.Array) -> jax.Array:
        return x**y

    def forward(out: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x, y

    def backward(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, y, g = map(widened, (*saved, g))
        return g * _partial_derivative(1, 0, x, y), g * _partial_derivative(0, 1, x, y)

    return apply(body, x, y, forward=forward, backward=backward, overrules_body=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _partial_derivative(in_x: int, in_y: int, x: jax.Array, y: jax.Array) -> jax.Array:
    """`x**y` differentiated `in_x` times in `x` and `in_y` times in `y`.

    Differentiating a masked formula would lose the mixed derivative at `y = 0` or meet `0 * inf` at `x = 0`.
    """
    no_logarithm = (x == 0) if jnp.iscomplexobj(x) else (x <= 0)
    if in_y:
        x = jnp.where(no_logarithm, 1, x)
    # factors[j] * x**(y - i) is the derivative of order i in x and j in y. Raising i follows Leibniz's rule.
    factors: list[Any] = [1, *(jnp.log(x) ** j for j in range(1, in_y + 1))]
    for i in range(in_x):
        factors = [(y - i) * factor + (j * factors[j - 1] if j else 0) for j, factor in enumerate(factors)]
    factor = jnp.broadcast_to(factors[in_y], jnp.broadcast_shapes(x.shape, y.shape))
    power = jnp.where(factor == 0, 1, x) ** (y - in_x)  # a zero factor wins over an infinite power, and conversely
    if in_x % 2 and not jnp.iscomplexobj(x):  # a very large exponent stays even when 1 is taken from it
        power = jnp.where((x < 0) & (y % 2 == 0) & ((y - in_x) % 2 == 0), -power, power)
    product = jnp.where(power == 0, 1, factor) * power
    return jnp.where(no_logarithm, 0, product) if in_y else product


def _next_order(in_x: int, in_y: int, point: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    out = _partial_derivative(in_x, in_y, *point)
    terms = [
        tangent * _partial_derivative(*orders, *point)
        for tangent, orders in zip(tangents, [(in_x + 1, in_y), (in_x, in_y + 1)])
        if type(tangent) is not SymbolicZero
    ]
    return out, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(out)


_partial_derivative.defjvp(_next_order, symbolic_zeros=True)


def _integer_power(x: jax.Array, y: jax.Array, given_exponent: Any) -> jax.Array:
    if not is_traced(given_exponent) and np.any(np.less(given_exponent, 0)):
        raise ValueError(f"y must not be negative if x and y are integers, but was {given_exponent}; use a float x")
    report_fault(lambda: jnp.less(given_exponent, 0))
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, x ** jnp.abs(y))
