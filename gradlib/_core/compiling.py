"""Runs an op through `jax.jit` wherever that loses none of its checks.

A repeated call then skips the checks of its shapes and static arguments. Without `jit` it runs one program in place of
one for each step, and under a transformation JAX reuses the trace of the op and of its rules.
"""

import ast
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, whose parameters are arrays where their annotations allow a `jax.Array`, and static elsewhere."""
    parameters = inspect.signature(function).parameters
    array_names = {name for name, parameter in parameters.items() if _allows_arrays(parameter.annotation)}
    positional = [name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    # The static arguments travel as their text. That can be hashed though they hold lists, and it tells 1 from True.
    def run(statics: str, arrays: dict[str, Any]) -> T:
        return function(**ast.literal_eval(statics), **arrays)  # type: ignore[call-arg]

    run.__name__ = function.__name__
    jitted = jax.jit(run, static_argnums=0, inline=True)

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        given = dict(zip(positional, args), **kwargs)
        if len(given) == len(args) + len(kwargs):  # or else Python must say what is wrong with the call
            arrays = {name: given.pop(name) for name in array_names & given.keys()}
            if _may_be_traced(arrays) and _is_literal(statics := repr(given)):
                return jitted(statics, arrays)
        return function(*args, **kwargs)

    return wrapped


def _allows_arrays(annotation: Any) -> bool:
    return annotation is jax.Array or any(map(_allows_arrays, typing.get_args(annotation)))


def _may_be_traced(arrays: dict[str, Any]) -> bool:
    """Whether no check needs the values of `arrays`, as those of indices and of casts to integers do."""
    values = []
    for value in arrays.values():
        if type(value) in (list, tuple) and value and all(isinstance(item, jax.Array) for item in value):
            values += value
        elif value is not None:
            values.append(value)
    if len(values) == 1 and isinstance(values[0], jax.Array):
        return True
    return bool(values) and (all(map(_holds_floats, values)) or all(isinstance(x, jax.core.Tracer) for x in values))


def _holds_floats(value: Any) -> bool:
    is_array = isinstance(value, jax.Array) or type(value) is np.ndarray
    return _is_inexact(value.dtype) if is_array else type(value) is float


@functools.cache
def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@functools.lru_cache(maxsize=4096)
def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return False
    return True
