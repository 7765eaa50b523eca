"""Printing from inside compiled code."""

import sys
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import as_array
from gradlib.debug._host import send_to_host, text


@op("tensor_stream:print")
def print(input: ArrayLike, data: Any = (), message: str = "") -> jax.Array:
    """Returns `input`, and prints `message` and the arrays in `data` on one line of standard output.

    It prints once per forward run, under `jit`, `grad`, `scan` and `jax.checkpoint` too. Under `vmap` that one line
    shows all lanes. The gradient is `g`, and `data` gets none. Lines from one compiled function may come in any order
    and after it returns: `jax.effects_barrier()` waits for them.

    Args:
        input: the array to pass on.
        data: an array, or a list or other pytree of them. Anything else in it is printed as it is.
        message: printed first, as it is. It is no format string.

    >>> import gradlib, jax
    >>> slope = jax.grad(lambda x: gradlib.debug.print(x, [x, 2 * x], "x and 2x:") ** 2)(3.0)
    x and 2x: 3.0 6.0
    >>> slope.item()
    6.0
    """
    x, words = as_array("input", input), [message] if text("message", message) else []
    items = jax.tree.leaves(data)
    sent = [i for i, item in enumerate(items) if isinstance(item, jax.Array)]
    # The callback outlives the trace, so it must hold no tracer.
    fixed = [None if i in sent else str(item) for i, item in enumerate(items)]

    def write(*arrays: np.ndarray) -> None:
        shown = iter(arrays)
        sys.stdout.write(" ".join(words + [str(next(shown)) if word is None else word for word in fixed]) + "\n")
        sys.stdout.flush()

    send_to_host(write, [items[i] for i in sent], beside=[x])

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return x

    def backward(_: None, g: jax.Array) -> tuple[jax.Array]:
        return (g,)

    return apply(body, x, backward=backward)
