"""The gradient of the sum of a function's results, as TensorFlow and tensor_stream define it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core.arguments import static, static_int, static_ints
from gradlib._core.tangents import is_inexact


def derivative(
    fn: Callable[..., Any], wrt: int | Sequence[int] = 0, stop_gradients: int | Sequence[int] = ()
) -> Callable[..., Any]:
    """A function with the arguments of `fn` that gives the gradient of the sum of all that `fn` returns.

    For an elementwise `fn` that is the derivative at each element. It nests, and works under `jit` and `vmap`. Unlike
    tensor_stream's, it pulls a cotangent back, so it is right for any chain of ops, and it keeps no cache.

    Args:
        fn: returns an array or a pytree of them. Integer results count for nothing.
        wrt: the position of an argument, or a sequence of positions for a tuple of gradients. An argument may be a
            pytree of floats or complex numbers.
        stop_gradients: positions of arguments that this derivative holds constant. Like unused ones, they get zeros of
            their own shape. To hold an intermediate value constant, wrap it in `stop_gradient` inside `fn`.

    >>> import gradlib, jax.numpy as jnp
    >>> slope = gradlib.derivative(lambda x: x**3)
    >>> gradlib.derivative(slope)(jnp.array([1.0, 2.0])).tolist()
    [6.0, 12.0]
    >>> [d.item() for d in gradlib.derivative(gradlib.math.mul, wrt=(0, 1), stop_gradients=[1])(2.0, 3.0)]
    [3.0, 0.0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, but was {type(fn).__name__}")
    wanted, stopped = positions("wrt", wrt), positions("stop_gradients", stop_gradients)

    @functools.wraps(fn, assigned=("__module__", "__name__", "__qualname__"), updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        asked = within("wrt", wanted, len(args))
        constant = within("stop_gradients", stopped, len(args))
        moving = {i: _differentiable(i, args[i]) for i in asked if i not in constant}

        def results(moved: dict[int, Any]) -> list[Any]:
            out = fn(*(moved.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            return [leaf for leaf in jax.tree.leaves(out) if is_inexact(leaf)]

        out, pull = jax.vjp(results, moving)
        (found,) = pull([jnp.ones_like(leaf) for leaf in out])
        gradients = tuple(found[i] if i in found else jax.tree.map(jnp.zeros_like, args[i]) for i in asked)
        return gradients if _is_many(wrt) else gradients[0]

    return gradient


def positions(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    """One argument position or several, as a tuple."""
    return static_ints(name, value) if _is_many(static(name, value)) else (static_int(name, value),)


def within(name: str, chosen: tuple[int, ...], count: int) -> list[int]:
    """The positions `chosen`, counted from the front of `count` arguments."""
    for position in chosen:
        if not -count <= position < count:
            raise ValueError(f"{name} must point at one of the {count} positional arguments, but held {position}")
    return [position % count for position in chosen]


def _is_many(value: Any) -> bool:
    return isinstance(value, Sequence) or np.ndim(value) > 0


def _differentiable(position: int, argument: Any) -> Any:
    for leaf in jax.tree.leaves(argument):
        if not is_inexact(leaf):
            raise TypeError(
                f"argument {position} must hold floats to have a gradient, but held {jax.typeof(leaf).dtype}"
            )
    return argument
