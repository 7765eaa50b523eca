"""Elementwise functions of one argument. Those that need floats convert integers."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import as_array
from gradlib.math._operands import promoted


@op("tensor_stream:negate")
def negate(x: ArrayLike) -> jax.Array:
    """`-x`, elementwise.

    The gradient is `-g`.

    >>> import gradlib, jax
    >>> jax.grad(gradlib.math.negate)(3.0).item()
    -1.0
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return -x

    def backward(_: None, g: jax.Array) -> tuple[jax.Array]:
        return (-g,)

    return apply(body, as_array("x", x), backward=backward)


@op("tensor_stream:abs")
def abs(x: ArrayLike) -> jax.Array:
    """The magnitude of `x`, elementwise. It is real for a complex `x`.

    The gradient is `g * sign(x)`, or `g * conj(x) / |x|` for a complex `x`. At 0 it is 0, as in TensorFlow and
    tensor_stream, where `jnp.abs` gives 1. Every higher derivative is 0 there too.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.derivative(gradlib.math.abs)(jnp.array([-2.0, 0.0, 3.0])).tolist()
    [-1.0, 0.0, 1.0]
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.abs(x)

    def forward(out: jax.Array, x: jax.Array) -> jax.Array:
        if not jnp.iscomplexobj(x):
            return jnp.sign(x)
        # JAX gives `sign` no derivative, though a complex number's direction turns as the number moves.
        # It is scaled first, since the magnitude may be infinite.
        parts = jnp.stack([x.real, -x.imag])
        parts = jnp.where(jnp.isinf(parts).any(0, keepdims=True), jnp.sign(parts) * jnp.isinf(parts), parts)
        at_zero, largest = out == 0, jax.lax.stop_gradient(jnp.abs(parts).max(0))
        scaled = jax.lax.complex(*(jnp.where(at_zero, 1, part) / jnp.where(at_zero, 1, largest) for part in parts))
        return jnp.where(at_zero, 0, scaled / jnp.abs(scaled))

    def backward(direction: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (g * direction,)

    return apply(body, as_array("x", x), forward=forward, backward=backward, overrules_body=True)


@op("tensor_stream:square")
def square(x: ArrayLike) -> jax.Array:
    """`x * x`, elementwise.

    The gradient is `2 * x * g`.

    >>> import gradlib, jax
    >>> jax.grad(gradlib.math.square)(3.0).item()
    6.0
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return x * x

    def backward(x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (g * (2 * x),)

    return apply(body, as_array("x", x), forward=_save_input, backward=backward)


@op("tensor_stream:exp")
def exp(x: ArrayLike) -> jax.Array:
    """`e` to the power `x`, elementwise.

    The gradient is `g * exp(x)`.

    >>> import gradlib, jax
    >>> jax.grad(gradlib.math.exp)(0.0).item()
    1.0
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.exp(x)

    def backward(out: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (g * out,)

    return apply(body, *promoted(x=x, inexact=True), forward=_save_output, backward=backward)


@op("tensor_stream:log")
def log(x: ArrayLike) -> jax.Array:
    """The natural logarithm of `x`, elementwise.

    The gradient is `g / x`, which is infinite at 0.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.derivative(gradlib.math.log)(jnp.array([0.0, 4.0])).tolist()
    [inf, 0.25]
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.log(x)

    def backward(x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (g / x,)

    return apply(body, *promoted(x=x, inexact=True), forward=_save_input, backward=backward)


@op("tensor_stream:sqrt")
def sqrt(x: ArrayLike) -> jax.Array:
    """The square root of `x`, elementwise.

    The gradient is `g / (2 * sqrt(x))`, which is infinite at 0.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.derivative(gradlib.math.sqrt)(jnp.array([0.0, 4.0])).tolist()
    [inf, 0.25]
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.sqrt(x)

    def backward(out: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (g / (2 * out),)

    return apply(body, *promoted(x=x, inexact=True), forward=_save_output, backward=backward)


@op("tensor_stream:sin")
def sin(x: ArrayLike) -> jax.Array:
    """The sine of `x` radians, elementwise.

    The gradient is `g * cos(x)`.

    >>> import gradlib, jax
    >>> jax.grad(gradlib.math.sin)(0.0).item()
    1.0
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.sin(x)

    def backward(x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (g * jnp.cos(x),)

    return apply(body, *promoted(x=x, inexact=True), forward=_save_input, backward=backward)


@op("tensor_stream:cos")
def cos(x: ArrayLike) -> jax.Array:
    """The cosine of `x` radians, elementwise.

    The gradient is `-g * sin(x)`.

    >>> import gradlib, jax
    >>> jax.hessian(gradlib.math.cos)(0.0).item()
    -1.0
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.cos(x)

    def backward(x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (-g * jnp.sin(x),)

    return apply(body, *promoted(x=x, inexact=True), forward=_save_input, backward=backward)


@op("tensor_stream:tan")
def tan(x: ArrayLike) -> jax.Array:
    """The tangent of `x` radians, elementwise.

    The gradient is `g / cos(x)**2`, computed as `g * (1 + tan(x)**2)`.

    >>> import gradlib, jax
    >>> jax.grad(gradlib.math.tan)(0.0).item()
    1.0
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.tan(x)

    def backward(out: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (g * (1 + out * out),)

    return apply(body, *promoted(x=x, inexact=True), forward=_save_output, backward=backward)


@op("tensor_stream:tanh")
def tanh(x: ArrayLike) -> jax.Array:
    """The hyperbolic tangent of `x`, elementwise.

    The gradient is `g * (1 - tanh(x)**2)`. It and every higher derivative stay finite however large `x` is.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.derivative(gradlib.math.tanh)(jnp.array([0.0, 1000.0])).tolist()
    [1.0, 0.0]
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.tanh(x)

    def backward(out: jax.Array, g: jax.Array) -> tuple[jax.Array]:
        return (g * ((1 - out) * (1 + out)),)  # the factors are exact near ±1, where the square would round

    return apply(body, *promoted(x=x, inexact=True), forward=_save_output, backward=backward)


def _save_input(out: jax.Array, x: jax.Array) -> jax.Array:
    return x


def _save_output(out: jax.Array, x: jax.Array) -> jax.Array:
    return out
