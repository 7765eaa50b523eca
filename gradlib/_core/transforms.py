"""Forward-mode differentiation of code that holds `jax.custom_vjp` functions."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from gradlib._core import versions
from gradlib._core.tangents import inexact_leaves, is_inexact, moving_leaves, pruned

P = ParamSpec("P")
T = TypeVar("T")


def forward_mode(f: Callable[P, T]) -> Callable[P, T]:
    """Makes `f` fit for `jax.jvp`, `jax.jacfwd` and `jax.linearize`, which JAX refuses on a `custom_vjp`.

    gradlib's ops and those of `custom_op` need no wrapper; your own `jax.custom_vjp` functions do.
    The tangent is the transposed backward pass, so both modes follow the same rules. `f` may have any arguments,
    closures and results. It is traced as under `jax.jit`, and its backward pass must be linear and transposable.

    >>> import gradlib, jax
    >>> jax.jvp(gradlib.forward_mode(gradlib.math.sin), (0.0,), (2.0,))[1].item()
    2.0
    """

    @functools.wraps(f)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        run, inputs, _ = _stage(lambda: f(*args, **kwargs))
        return run(_with_forward_rule, inputs)

    return wrapped


def hvp(f: Callable[[T], Any], x: T, v: T) -> T:
    """The Hessian of the scalar function `f` at the pytree `x`, times `v`. The result is differentiable in turn.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.hvp(lambda x: (x**3).sum(), jnp.array([1.0, 2.0]), jnp.array([1.0, 0.5])).tolist()
    [6.0, 6.0]
    """
    if jax.tree.structure(v) != jax.tree.structure(x):
        raise ValueError(f"v must have the structure of x, {jax.tree.structure(x)}, but had {jax.tree.structure(v)}")

    return jax.jvp(fit_for_jvp(jax.grad(f)), (x,), (jax.tree.map(_direction, x, v),))[1]


def fit_for_jvp(f: Callable[[Any], T]) -> Callable[[Any], T]:
    """`forward_mode(f)` if `f` holds a `custom_vjp`, and otherwise `f`, whose own tangent needs less memory."""

    def wrapped(x: Any) -> T:
        try:
            run, inputs, jaxpr = _stage(lambda: f(x))
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError):
            return f(x)  # it branches on values in Python, so it cannot be staged
        return run(_with_forward_rule if _refuses_jvp(jaxpr) else lambda evaluate: evaluate, inputs)

    return wrapped


def _stage(thunk: Callable[[], T]) -> tuple[Callable[..., T], list[Any], Jaxpr]:
    """Traces `thunk`, so that each tracer that it uses, closed over or not, becomes an explicit input."""
    result: dict[str, Any] = {}

    def traced_leaves() -> list[Any]:
        leaves, result["structure"] = jax.tree.flatten(thunk())
        result["static"] = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.core.Tracer)}
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    closed = jax.make_jaxpr(traced_leaves)()
    jaxpr, inputs = pruned(closed, [])

    def evaluate(*inputs: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, (), *inputs)

    def run(wrap: Callable[..., Any], inputs: list[Any]) -> T:
        arrays, structure, static = iter(wrap(evaluate)(*inputs)), result["structure"], result["static"]
        return structure.unflatten([static[i] if i in static else next(arrays) for i in range(structure.num_leaves)])

    return run, inputs, jaxpr


def _with_forward_rule(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` of arrays, whose tangent is its transposed backward pass, in just the arguments that move."""

    def tangent_rule(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        def of_moved(moved: dict[int, Any]) -> Any:
            return f(*(moved.get(i, x) for i, x in enumerate(args)))

        directions = moving_leaves(args, tangents)
        # The forward pass may hold a custom_vjp in turn, which the next order would meet.
        out, pull = forward_mode(jax.vjp)(of_moved, {i: args[i] for i in directions})
        results, complete = inexact_leaves(out)
        if not results or not directions:
            return out, complete(list(map(jnp.zeros_like, results)))
        return out, complete(jax.linear_transpose(lambda g: pull(complete(g)), results)((directions,))[0])

    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(tangent_rule, symbolic_zeros=True)
    return wrapped


def _refuses_jvp(jaxpr: Jaxpr) -> bool:
    return any(
        versions.is_custom_vjp(equation)
        or (not versions.is_custom_jvp(equation) and any(map(_refuses_jvp, jaxprs_in_params(equation.params))))
        for equation in jaxpr.eqns
    )


def _direction(x: Any, v: Any) -> Any:
    if not is_inexact(x):
        raise TypeError(f"x must hold floats, but held {jax.typeof(x).dtype}")
    if jnp.shape(v) != jnp.shape(x):
        raise ValueError(f"v must have the shape of x, {jnp.shape(x)}, but had {jnp.shape(v)}")
    return jnp.asarray(v, jax.typeof(x).dtype)
