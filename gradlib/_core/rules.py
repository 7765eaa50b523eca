"""Joins an op's body, forward rule and backward rule into one differentiable function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradlib._core.arguments import is_traced
from gradlib._core.linearity import require_linear
from gradlib._core.tangents import in_both_modes

Rule = Callable[..., Any]


def custom_op(body: Callable[..., Any], *, backward: Rule, forward: Rule | None = None) -> Callable[..., Any]:
    """A function with the value of `body` and the derivatives of `backward`, in both modes and at every order.

    Its tangent is the transposed backward rule. All three functions may call other ops. They may close over static
    values, but every traced array must be an argument.

    >>> import gradlib, jax, jax.numpy as jnp
    >>> softplus = gradlib.custom_op(
    ...     lambda x: jnp.logaddexp(x, 0),
    ...     forward=lambda out, x: x,
    ...     backward=lambda x, g: (g * jax.nn.sigmoid(x),),
    ... )
    >>> jax.jacfwd(jax.grad(softplus))(0.0).item()
    0.25

    Args:
        body: takes and returns arrays, or pytrees of them. It may be a `jax.custom_vjp` with no rules yet.
        backward: `backward(saved, g)` returns a tuple with a gradient for each argument. One may be None for zero, and
            may be left broadcast. The rule must be linear in `g`.
        forward: `forward(out, *args)` returns what `backward` needs. Without it, `saved` is None.

    Raises:
        ValueError: when the op is differentiated, if `backward` is not linear in `g`, or its gradients do not fit.
    """
    for name, function in {"body": body, "backward": backward, "forward": forward or body}.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, but was a {type(function).__name__}")
    plain = body.fun if isinstance(body, jax.custom_vjp) else body
    check = functools.partial(require_linear, getattr(plain, "__name__", "the op"))

    @functools.wraps(plain, updated=())
    def op(*args: Any) -> Any:
        own = jax.custom_vjp(lambda *args: plain(*args))  # the rules attached to it depend on the arguments' types
        return apply(own, *args, backward=backward, forward=forward, check=check)

    return op


def apply(body: jax.custom_vjp, *args: Any, backward: Rule, forward: Rule | None = None, check: Any = None) -> Any:
    """Runs `body` on `args` with these rules, as `custom_op` describes them.

    gradlib's own ops call it with no `check` of linearity, which the tests make once instead of every trace.
    """
    if not is_traced(args) and not is_traced(out := body.fun(*args)):
        return out  # nothing to differentiate, and an eager call with rules is slow

    args = vary_alike(args)
    types = jax.tree.map(jax.typeof, args)

    def forward_rule(*xs: Any) -> tuple[Any, Any]:
        out = op(*xs)  # so that higher orders follow `backward` too, and not JAX's own derivative of the body
        return out, None if forward is None else forward(out, *xs)

    def backward_rule(saved: Any, g: Any) -> tuple[Any, ...]:
        gradients = backward(saved, g)
        if not isinstance(gradients, tuple | list) or len(gradients) != len(types):
            found = len(gradients) if isinstance(gradients, tuple | list) else f"a {type(gradients).__name__}"
            raise ValueError(f"backward must return a tuple of {len(types)}, one for each argument, but gave {found}")
        return tuple(map(_fitted, range(len(types)), types, gradients))

    body.defvjp(forward_rule, backward_rule)
    op = in_both_modes(body, check)
    return op(*args)


def vary_alike(tree: Any) -> Any:
    """Under `shard_map`, marks each array as varying over every mesh axis that any of them varies over.

    The transpose of that cast adds up the gradients of the shards, so no rule has to.
    """
    axes = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(tree)))

    def cast(leaf: Any) -> Any:
        missing = axes - jax.typeof(leaf).mat.varying
        return jax.lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def _fitted(position: int, types: Any, gradient: Any) -> Any:
    """`gradient`, summed over the axes along which its argument was broadcast, and in that argument's dtypes."""

    def fit(like: Any, g: Any) -> jax.Array | None:
        if g is None or not jnp.issubdtype(like.dtype, jnp.inexact):
            return None
        g = g if isinstance(g, jax.Array) else jnp.asarray(g)
        if g.shape != like.shape:
            if g.ndim < like.ndim or any(n not in (1, m) for n, m in zip(like.shape[::-1], g.shape[::-1])):
                raise ValueError(f"backward must give argument {position} shape {like.shape}, but gave it {g.shape}")
            g = g.sum([i for i in range(-g.ndim, 0) if i < -like.ndim or like.shape[i] == 1]).reshape(like.shape)
        if g.dtype == like.dtype:
            return g
        return (g if jnp.issubdtype(like.dtype, jnp.complexfloating) else g.real).astype(like.dtype)

    return jax.tree.map(lambda _: None, types) if gradient is None else jax.tree.map(fit, types, gradient)
