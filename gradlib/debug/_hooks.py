"""Identities that change or refuse the backward pass."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradlib._core import op
from gradlib._core.arguments import as_array, is_traced
from gradlib._core.meshes import sharded_as
from gradlib._core.rules import vary_alike
from gradlib._core.tangents import is_inexact
from gradlib.debug._host import text

T = TypeVar("T")


@op("tensorflow:PreventGradient")
def prevent_gradient(input: ArrayLike, message: str = "") -> jax.Array:
    """Returns `input`, and raises if a gradient is pulled back through it.

    Use it where `stop_gradient` would hide a mistake behind zeros. Under `jit` the error comes while tracing.
    `jax.jvp` refuses it too.

    Raises:
        LookupError: from the backward pass, quoting `message`.

    >>> import gradlib, jax
    >>> try:
    ...     jax.grad(lambda x: gradlib.debug.prevent_gradient(x, "labels are data"))(1.0)
    ... except LookupError as error:
    ...     print(error)
    prevent_gradient forbids this gradient: labels are data
    """
    reason = f": {message}" if text("message", message) else ""

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return x

    def backward(_: None, g: jax.Array) -> NoReturn:
        raise LookupError(f"prevent_gradient forbids this gradient{reason}")

    # Not `apply`, which traces the rule whether or not a gradient comes.
    body.defvjp(lambda x: (x, None), backward)
    return body(as_array("input", input))


@op("mindspore:InsertGradientOf")
def insert_gradient_of(f: Callable[..., Any], x: T, *args: Any) -> T:
    """Returns `x`, and replaces its cotangent `g` by `f(g, *args)` in the backward pass.

    The hook runs once per backward pass, sees one lane under `vmap`, and is skipped if the result is unused. Higher
    orders differentiate the changed gradient, through `f`. `jax.jvp` refuses it, as it does any `custom_vjp`.

    Args:
        f: JAX code. It returns a cotangent with the structure, shapes and dtypes of `g`, or None to keep `g`.
            Summaries and `print` work inside it.
        x: an array or a pytree of them. For an integer leaf `g` holds zeros, and what `f` returns there is ignored.
        *args: passed on to `f`, and given zero gradient. Every traced value that `f` needs must come this way, and
            not by closure. MindSpore's hook takes `g` alone.

    Raises:
        TypeError: from the backward pass, if the result of `f` does not match `g`.

    >>> import gradlib, jax, jax.numpy as jnp
    >>> def product(x, y):
    ...     x, y = gradlib.debug.insert_gradient_of(lambda g: [jnp.clip(d, 0.2, 1.0) for d in g], [x, y])
    ...     return x * y
    >>> [round(d.item(), 6) for d in jax.grad(product, (0, 1))(1.1, 0.1)]
    [0.2, 1.0]
    """
    if not callable(f):
        raise TypeError(f"f must be a function of the cotangent, but was {type(f).__name__}; x comes second")
    x = jax.tree.map(lambda leaf: as_array("x", leaf), x)
    if not is_traced(x):
        return x
    leaves, structure = jax.tree.flatten(args)
    traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    static = [None if i in traced else leaf for i, leaf in enumerate(leaves)]
    x, traced = vary_alike((x, traced))
    types = jax.tree.map(jax.typeof, x)

    # Not `apply`, which would transpose the hook for higher orders: it need not be linear.
    @jax.custom_vjp
    def body(x: T, traced: dict[int, Any]) -> T:
        return x

    def forward(x: T, traced: dict[int, Any]) -> tuple[T, dict[int, Any]]:
        return x, traced

    def backward(traced: dict[int, Any], g: T) -> tuple[T, None]:
        shown = jax.tree.map(lambda d, like: d if is_inexact(d) else jnp.zeros(like.shape, like.dtype), g, types)
        changed = f(shown, *structure.unflatten([traced.get(i, leaf) for i, leaf in enumerate(static)]))
        return g if changed is None else _matched(changed, g), None

    body.defvjp(forward, backward)
    return body(x, traced)


def _matched(changed: Any, g: T) -> T:
    """What a hook returned, which must be like the cotangent `g`."""
    found, expected = jax.tree.structure(changed), jax.tree.structure(g)
    if found != expected:
        raise TypeError(f"f must return None or the structure of g, {expected}, but returned {found}")

    def match(path: Any, new: Any, old: jax.Array) -> jax.Array:
        if not is_inexact(old):
            return old
        new, name = jnp.asarray(new), f"g{jax.tree_util.keystr(path)}"
        if new.shape != old.shape:
            raise TypeError(f"f must return the shape of {name}, {old.shape}, but returned {new.shape}")
        if (jnp.result_type(new, old.dtype) if new.weak_type else new.dtype) != old.dtype:
            raise TypeError(f"f must return the dtype of {name}, {old.dtype}, but returned {new.dtype}")
        return sharded_as(jax.typeof(old), vary_alike((new.astype(old.dtype), old))[0])

    return jax.tree.map_with_path(match, changed, g)
