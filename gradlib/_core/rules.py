"""Joins an op's body, forward rule and backward rule into one differentiable function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero


def apply(
    body: jax.custom_vjp,
    *args: Any,
    backward: Callable[..., tuple[Any, ...]],
    forward: Callable[..., Any] = lambda out, *args: None,
    both_modes: bool = False,
) -> Any:
    """Runs `body` on `args`, which are arrays or pytrees of arrays, with the given rules as its derivative.

    Args:
        body: the op's value. The rules and the body may close over shapes and static values, never over tracers.
        forward: `forward(out, *args)` picks what the backward rule needs.
        backward: `backward(saved, g)` gives one gradient for each argument. A gradient may be None for zero, and may
            be left broadcast. The rule must be linear in `g` and transposable, and may call no other op.
        both_modes: lets `jax.jvp` act on the op directly, as if it were wrapped in `forward_mode`.
    """
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        return body.fun(*args)  # nothing to differentiate, and an eager custom_vjp call is slow

    args = vary_alike(args)
    types = jax.tree.map(jax.typeof, args)
    # Higher orders must follow `backward` too, and not JAX's own derivative of the body.
    with_our_tangent = with_tangent(body.fun, body)

    def forward_rule(*xs: Any) -> tuple[Any, Any]:
        out = with_our_tangent(*xs)
        return out, forward(out, *xs)

    def backward_rule(saved: Any, g: Any) -> tuple[Any, ...]:
        g = jax.tree.map(lambda x: jnp.asarray(x) if is_inexact(x) else x, g)  # JAX passes NumPy cotangents on as is
        gradients = zip(backward(saved, g), types, strict=True)
        return tuple(d if d is None else jax.tree.map(_fit_gradient, like, d) for d, like in gradients)

    body.defvjp(forward_rule, backward_rule)
    return (with_our_tangent if both_modes else body)(*args)


def with_tangent(
    plain: Callable[..., Any], differentiable: Callable[..., Any], vjp: Callable[..., Any] = jax.vjp
) -> Callable[..., Any]:
    """`plain`, whose tangent is the transposed backward pass of `differentiable`, in just the leaves that move."""

    def tangent_rule(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        directions = {
            i: tangent
            for i, tangent in enumerate(structure.flatten_up_to(tangents))
            if type(tangent) is not SymbolicZero and is_inexact(leaves[i])
        }

        def of_moved(moved: dict[int, Any]) -> Any:
            return differentiable(*structure.unflatten([moved.get(i, x) for i, x in enumerate(leaves)]))

        out, pull = vjp(of_moved, {i: leaves[i] for i in directions})
        return out, _transposed(pull, out, directions)

    wrapped = jax.custom_jvp(plain)
    wrapped.defjvp(tangent_rule, symbolic_zeros=True)
    return wrapped


def vary_alike(tree: Any) -> Any:
    """Under `shard_map`, marks each array as varying over every mesh axis that any of them varies over.

    The transpose of that cast adds up the gradients of the shards, so no rule has to.
    """
    axes = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(tree)))

    def cast(leaf: Any) -> Any:
        missing = axes - jax.typeof(leaf).mat.varying
        return jax.lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def is_inexact(x: Any) -> bool:
    """Whether `x` holds floats or complex numbers, the only values that have derivatives."""
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _transposed(pull: Callable[[Any], Any], out: Any, directions: dict[int, Any]) -> Any:
    """The transpose of the backward pass `pull`, at `directions`. Integer results have no tangent."""
    leaves, structure = jax.tree.flatten(out)
    inexact = {i: leaf for i, leaf in enumerate(leaves) if is_inexact(leaf)}

    def complete(parts: dict[int, Any]) -> Any:
        filled = [parts[i] if i in parts else np.zeros(np.shape(x), jax.dtypes.float0) for i, x in enumerate(leaves)]
        return structure.unflatten(filled)

    if not inexact or not directions:
        return complete({i: jnp.zeros_like(leaf) for i, leaf in inexact.items()})
    return complete(jax.linear_transpose(lambda g: pull(complete(g)), inexact)((directions,))[0])


def _fit_gradient(like: Any, g: jax.Array | None) -> jax.Array | None:
    """Sums `g` over the axes along which its argument was broadcast, and gives it that argument's dtype."""
    if g is None or not jnp.issubdtype(like.dtype, jnp.inexact):
        return None
    if g.shape != like.shape:
        stretched = tuple(i for i in range(-g.ndim, 0) if i < -like.ndim or like.shape[i] == 1)
        g = g.sum(stretched).reshape(like.shape)
    if jnp.iscomplexobj(g) and not jnp.issubdtype(like.dtype, jnp.complexfloating):
        g = g.real
    return g.astype(like.dtype)
