"""Raising on NaN and infinity, in values and in gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import as_array
from gradlib._core.tangents import is_inexact
from gradlib.debug._host import text


@op("tensorflow:CheckNumerics", "tensorflow:CheckNumericsV2")
def check_numerics(tensor: ArrayLike, message: str) -> jax.Array:
    """Returns `tensor`, and raises if it or its gradient holds NaN or an infinity.

    The error quotes `message`, says whether the tensor or its gradient was at fault, and names which of NaN, +inf and
    -inf were found. The gradient is `g`, and is checked at every order. The check runs even if the result is unused,
    and compiled code calls the host only when it fails. Where `vmap` batches the predicate of a `cond`, both branches
    run, and so do their checks.

    Raises:
        FloatingPointError: outside compiled code. Inside it, JAX passes the same text on in a
            `jax.errors.JaxRuntimeError`, at the latest when a result is read.

    >>> import gradlib, jax
    >>> try:
    ...     jax.grad(lambda x: gradlib.math.sqrt(gradlib.debug.check_numerics(x, "before the root")))(0.0)
    ... except FloatingPointError as error:
    ...     print(error)
    before the root: the gradient holds +inf
    """
    x, message = as_array("tensor", tensor), text("message", message)
    if not is_inexact(x):
        return x
    # Outside the custom_vjp, where the gradient of `scan` would drop it.
    _finite.bind(jax.lax.stop_gradient(x), subject=f"{message}: the tensor")

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return x

    def backward(_: None, g: jax.Array) -> tuple[jax.Array]:
        return (_finite.bind(g, subject=f"{message}: the gradient"),)

    return apply(body, x, backward=backward, overrules_body=True)


# An identity that checks. It is a primitive because a backward rule must be transposable, which no callback is.
_finite = Primitive("check_numerics")


@jax.jit
def _faults(x: jax.Array) -> jax.Array:
    parts = jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x
    return jnp.stack([jnp.isnan(parts).any(), jnp.isposinf(parts).any(), jnp.isneginf(parts).any()])


def _raise_on(subject: str, faults: Any) -> None:
    found = [name for name, present in zip(("NaN", "+inf", "-inf"), np.asarray(faults)) if present]
    if found:
        raise FloatingPointError(f"{subject} holds {' and '.join(found)}")


def _check_now(x: jax.Array, *, subject: str) -> jax.Array:
    _raise_on(subject, _faults(x))
    return x


def _check_when_run(x: jax.Array, *, subject: str) -> jax.Array:
    def report() -> None:
        jax.debug.callback(functools.partial(_raise_on, subject), _faults(x))

    jax.lax.cond(jnp.isfinite(x).all(), lambda: None, report)
    return x


@functools.cache
def _callback_effects() -> Any:
    """The effects of a debug callback, which have no public name. They keep an unused check alive."""
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


_finite.def_impl(_check_now)
_finite.def_effectful_abstract_eval(lambda x, *, subject: (x, _callback_effects()))
mlir.register_lowering(_finite, mlir.lower_fun(_check_when_run, multiple_results=False))
ad.deflinear2(_finite, lambda g, _, *, subject: [_finite.bind(g, subject=subject)])
batching.defvectorized(_finite)
