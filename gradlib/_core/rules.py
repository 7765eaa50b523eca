"""Joins an op's body, forward rule and backward rule into one differentiable function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradlib._core.arguments import is_traced
from gradlib._core.meshes import sharded_as
from gradlib._core.sealing import sealed
from gradlib._core.tangents import in_both_modes

Rule = Callable[..., Any]


def apply(
    body: jax.custom_vjp,
    *args: Any,
    backward: Rule,
    forward: Rule | None = None,
    check: Callable[..., bool] | None = None,
    overrules_body: bool = False,
) -> Any:
    """Runs `body` on `args` with these rules, as `custom_op` describes them.

    gradlib's own ops call it with no `check` of linearity, which the tests make once instead of every trace.
    `overrules_body` says that `backward` differs somewhere from JAX's own derivative of `body`, as at a kink.
    """
    if not is_traced(args) and not is_traced(out := body.fun(*args)):
        return out  # nothing to differentiate, and an eager call with rules is slow

    args = vary_alike(args)
    types = jax.tree.map(jax.typeof, args)

    def forward_rule(*xs: Any) -> tuple[Any, Any]:
        # It calls the op, so that higher orders follow `backward` too, and not JAX's own derivative of the body.
        out = sealed(op, *xs) if overrules_body else op(*xs)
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
    """`gradient`, summed over the axes along which its argument was broadcast, and with that argument's type."""

    def fit(like: Any, g: Any) -> jax.Array | None:
        if g is None or not jnp.issubdtype(like.dtype, jnp.inexact):
            return None
        g = g if isinstance(g, jax.Array) else jnp.asarray(g)
        if g.shape != like.shape:
            if g.ndim < like.ndim or any(n not in (1, m) for n, m in zip(like.shape[::-1], g.shape[::-1])):
                raise ValueError(f"backward must give argument {position} shape {like.shape}, but gave it {g.shape}")
            g = g.sum([i for i in range(-g.ndim, 0) if i < -like.ndim or like.shape[i] == 1]).reshape(like.shape)
        if g.dtype != like.dtype:
            g = (g if jnp.issubdtype(like.dtype, jnp.complexfloating) else g.real).astype(like.dtype)
        return sharded_as(like, g)

    return jax.tree.map(lambda _: None, types) if gradient is None else jax.tree.map(fit, types, gradient)
