"""Runs an op through `jax.jit` wherever that loses none of its checks.

A repeated call then skips the checks of its shapes and static arguments. Without `jit` it runs one program in place of
one for each step, and under a transformation JAX reuses the trace of the op and of its rules.

Some checks need values, such as those of indices. Without `jit`, the program also returns whether it met a
value that the op would refuse. If it did, the op runs again as it is written, and so raises its own error.
"""

import ast
import contextlib
import contextvars
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core import versions

P = ParamSpec("P")
T = TypeVar("T")

ONLY_INTEGERS = "only integers"
"""With `typing.Annotated`, it marks a parameter for which a list means the same as a NumPy array."""

_FAULTS: contextvars.ContextVar[list[jax.Array] | None] = contextvars.ContextVar("faults", default=None)


def report_fault(is_bad: Callable[[], jax.Array]) -> None:
    """Tells `compiled` where traced values are such that the op would refuse them if it knew them."""
    if (faults := _FAULTS.get()) is not None:
        faults.append(is_bad().any())


def compiled(function: Callable[P, T], *, checks_values: bool = False) -> Callable[P, T]:
    """`function`, whose parameters are arrays where their annotations allow a `jax.Array`, and static elsewhere.

    `checks_values` says that it looks at the values of floats, or of its only array.
    """
    parameters = inspect.signature(function).parameters
    array_names = {name for name, parameter in parameters.items() if _holds(parameter.annotation, jax.Array)}
    integer_names = {name for name in array_names if _holds(parameters[name].annotation, ONLY_INTEGERS)}
    positional = [name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    # The static arguments travel as their text. That can be hashed though they hold lists, and it tells 1 from True.
    def run(statics: str, arrays: dict[str, Any]) -> T:
        return function(**ast.literal_eval(statics), **arrays)  # type: ignore[call-arg]

    def run_and_report(statics: str, arrays: dict[str, Any]) -> tuple[Any, Any]:
        return _with_faults(functools.partial(run, statics), arrays)

    run.__name__ = run_and_report.__name__ = function.__name__
    jitted, reporting = (jax.jit(each, static_argnums=0, inline=True) for each in (run, run_and_report))

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        given = dict(zip(positional, args), **kwargs)
        if len(given) == len(args) + len(kwargs):  # or else Python must say what is wrong with the call
            arrays = {name: given.pop(name) for name in array_names & given.keys()}
            values = _values(arrays)
            if not checks_values and _needs_no_check(values):
                if _is_literal(statics := repr(given)):
                    return jitted(statics, arrays)
            elif values and versions.is_eager():
                with contextlib.suppress(TypeError, ValueError, OverflowError, FloatingPointError):  # the op says more
                    arrays |= {n: np.asarray(arrays[n]) for n in integer_names if type(arrays.get(n)) is list}
                    if all(map(_passes_unchanged, _values(arrays))) and _is_literal(statics := repr(given)):
                        result, is_faulty = reporting(statics, arrays)
                        if is_faulty is None or not np.asarray(is_faulty):
                            return result
        return function(*args, **kwargs)

    return wrapped


def _with_faults(function: Callable[[dict[str, Any]], Any], arrays: dict[str, Any]) -> tuple[Any, Any]:
    """The traced `function(arrays)`, and whether it must be called with their values instead. None means never."""
    if any(jax.typeof(array).sharding.mesh.explicit_axes for array in jax.tree.leaves(arrays)):
        return None, True  # the op would run inside a trace of its own, from which no fault can be reported
    faults: list[jax.Array] = []
    token = _FAULTS.set(faults)
    try:
        return function(arrays), functools.reduce(jnp.logical_or, faults) if faults else None
    except (TypeError, ValueError):  # such as a cast to integers, which only known floats may get
        return None, True
    finally:
        _FAULTS.reset(token)


def _holds(annotation: Any, part: Any) -> bool:
    return annotation is part or any(_holds(each, part) for each in typing.get_args(annotation))


def _values(arrays: dict[str, Any]) -> list[Any]:
    values = []
    for value in arrays.values():
        if type(value) in (list, tuple) and value and all(isinstance(item, jax.Array) for item in value):
            values += value
        elif value is not None:
            values.append(value)
    return values


def _needs_no_check(values: list[Any]) -> bool:
    """Whether no check needs these values, as those of indices and of casts to integers do."""
    if len(values) == 1 and isinstance(values[0], jax.Array):
        return True
    return bool(values) and (all(map(_holds_floats, values)) or all(isinstance(x, jax.core.Tracer) for x in values))


def _passes_unchanged(value: Any) -> bool:
    """Whether `value` is a number or an array that `jit` takes without wrapping an integer."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind not in "iu":
            return value.dtype.kind in "bfc"
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        return dtype == value.dtype or bool((value.astype(dtype) == value).all())
    return isinstance(value, int | float | jax.Array)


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
