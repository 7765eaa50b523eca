"""Ops that choose between two values. The gradient is selected, never multiplied by a mask, so NaN cannot leak."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import as_array, is_traced
from gradlib.math._operands import broadcastable, promoted, with_one_rank

Branch = ArrayLike | Callable[[], Any]


@op("tensor_stream:max")
def maximum(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """The larger of `x` and `y`, broadcast together.

    `x` gets `g` where `x >= y`, and `y` gets it elsewhere. So a tie goes wholly to `x`, at every order, as in
    TensorFlow; JAX halves it. tensor_stream inverts the mask for `y`, and does not sum over broadcast axes.

    >>> import gradlib, jax
    >>> [d.item() for d in jax.grad(gradlib.math.maximum, (0, 1))(2.0, 2.0)]
    [1.0, 0.0]
    """
    x, y = broadcastable(x=x, y=y)
    if jnp.iscomplexobj(x):
        raise TypeError(f"x and y must be real to have a maximum, but were {x.dtype}")

    @jax.custom_vjp
    def body(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.maximum(x, y)

    def forward(out: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return x >= y

    def backward(x_won: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(x_won, g, 0), jnp.where(x_won, 0, g)

    return apply(body, x, y, forward=forward, backward=backward, overrules_body=True)


@op("tensor_stream:where")
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`x` where the boolean `condition` holds and `y` elsewhere, all three broadcast together.

    Each element of `g` goes to the side that was chosen, and the other side gets 0. tensor_stream multiplies by masks,
    which lets inf and NaN through from the other side, and does not sum over broadcast axes.

    The op that made the other side still sees that 0, and `0 * inf` is NaN: make its input safe, or use `cond`.

    >>> import gradlib, jax.numpy as jnp
    >>> first = jnp.array([True, False])
    >>> gradlib.derivative(gradlib.math.where, wrt=1)(first, jnp.array([1.0, jnp.nan]), 0.0).tolist()
    [1.0, 0.0]
    """
    condition = jnp.asarray(condition)
    if condition.dtype != bool:
        raise TypeError(f"condition must hold booleans, but held {condition.dtype}")
    x, y = promoted(x=x, y=y)
    condition, x, y = with_one_rank(condition=condition, x=x, y=y)

    @jax.custom_vjp
    def body(condition: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(condition, x, y)

    def forward(out: jax.Array, condition: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return condition

    def backward(condition: jax.Array, g: jax.Array) -> tuple[None, jax.Array, jax.Array]:
        return None, jnp.where(condition, g, 0), jnp.where(condition, 0, g)

    return apply(body, condition, x, y, forward=forward, backward=backward)


@op("tensor_stream:cond")
def cond(pred: ArrayLike, true_fn: Branch, false_fn: Branch) -> Any:
    """The result of `true_fn` if the scalar `pred` holds, and otherwise that of `false_fn`.

    `g` goes to the branch that was taken, and from there to whatever it closes over. A function that was not taken
    adds nothing, not even NaN, which tensor_stream's masks let through.

    Args:
        pred: a boolean, or an integer that is true unless 0. Where `vmap` batches it both branches run, and each lane
            keeps the value and the gradient of its own.
        true_fn: an array, or a function of no arguments that returns an array or a pytree of them.
        false_fn: likewise, with the same shapes and dtypes. Both functions are traced, but only one is run.

    >>> import gradlib, jax
    >>> def safe_root(x):
    ...     return gradlib.math.cond(x > 0, lambda: gradlib.math.sqrt(x), 0.0)
    >>> jax.grad(safe_root)(4.0).item(), jax.grad(safe_root)(-4.0).item()
    (0.25, 0.0)
    """
    pred = as_array("pred", pred)
    if pred.shape != ():
        raise ValueError(f"pred must be a scalar, but had shape {pred.shape}; use `where` to choose by element")
    if jnp.issubdtype(pred.dtype, jnp.inexact):
        raise TypeError(f"pred must be a boolean or an integer, but was {pred.dtype}")
    pred = pred.astype(bool)

    if not callable(true_fn) and not callable(false_fn):
        x, y = as_array("true_fn", true_fn), as_array("false_fn", false_fn)
        _common_dtype(jax.typeof(x), jax.typeof(y))
        return where(pred, x, y)

    (run_true, true_types), (run_false, false_types) = _staged(true_fn), _staged(false_fn)
    structure, other = jax.tree.structure(true_types), jax.tree.structure(false_types)
    if structure != other:
        raise ValueError(f"both branches must give one structure, but gave {structure} and {other}")
    dtypes = list(map(_common_dtype, jax.tree.leaves(true_types), jax.tree.leaves(false_types)))

    def finish(run: Callable[[], list[Any]]) -> Any:
        return structure.unflatten([jnp.asarray(leaf, dtype) for leaf, dtype in zip(run(), dtypes)])

    if is_traced(pred):
        return jax.lax.cond(pred, lambda: finish(run_true), lambda: finish(run_false))
    return finish(run_true if pred else run_false)


def _staged(branch: Branch) -> tuple[Callable[[], list[Any]], Any]:
    """Traces `branch` once. Returns a function that gives the leaves of its result, and the result's types."""
    function = branch if callable(branch) else lambda: as_array("a branch", branch)
    traced, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
    types = jax.tree.structure(shapes).unflatten(traced.out_avals)
    return lambda: jax.core.eval_jaxpr(traced.jaxpr, traced.consts), types


def _common_dtype(first: Any, second: Any) -> Any:
    """The dtype of both branches. Only what came from a Python scalar may change its own."""
    if first.shape != second.shape:
        raise ValueError(f"both branches must give one shape, but gave {first.shape} and {second.shape}")
    dtype = jnp.result_type(*(side.dtype.type(0).item() if side.weak_type else side.dtype for side in (first, second)))
    if any(side.dtype != dtype and not side.weak_type for side in (first, second)):
        raise TypeError(f"both branches must give one dtype, but gave {first.dtype} and {second.dtype}")
    return dtype
