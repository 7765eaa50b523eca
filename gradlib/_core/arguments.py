"""Checks on arguments. Each refusal says what the argument must be and what it was."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")


def is_traced(value: Any) -> bool:
    """Whether any leaf of `value` is a tracer."""
    if value is None or type(value) in (int, str):  # the usual static arguments
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def as_array(name: str, value: Any) -> jax.Array:
    """`value` as a JAX array. With x64 off, JAX by itself would wrap an integer that needs 64 bits."""
    if isinstance(value, jax.Array):
        return value
    if not isinstance(value, int | float | complex) and not is_traced(value):
        known = np.asarray(value)
        if known.dtype.kind in "iu":
            require_exact(name, known, jax.dtypes.canonicalize_dtype(known.dtype))
    return jnp.asarray(value)


def require_exact(name: str, values: jax.Array | np.ndarray, dtype: np.dtype) -> None:
    """Refuses concrete `values` that a cast to `dtype` would change."""
    if values.dtype != dtype:
        values = np.asarray(values)
        with np.errstate(invalid="ignore"):
            changed = values[values.astype(dtype) != values]
        if changed.size:
            raise TypeError(f"{name} must fit the dtype {dtype}, but held {changed[0]}")


def static(name: str, value: T) -> T:
    """`value`, which must be known at trace time."""
    if is_traced(value):
        raise TypeError(f"{name} must be a static Python value, but was traced; close over it or use static_argnames")
    return value


def static_int(name: str, value: Any, *, minimum: int | None = None) -> int:
    """`value` as a Python integer, unless it is a symbolic size of `jax.export`."""
    if jax.export.is_symbolic_dim(static(name, value)):
        return value
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, but was {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be {minimum} or more, but was {number}")
    return number


def static_ints(name: str, values: Any, *, minimum: int | None = None) -> tuple[int, ...]:
    """A list, tuple or concrete vector of integers, as a tuple."""
    static(name, values)
    is_vector = isinstance(values, np.ndarray | jax.Array) and values.ndim == 1
    if not is_vector and (not isinstance(values, Sequence) or isinstance(values, str)):
        raise ValueError(f"{name} must be a list of integers, but was {values!r}")
    return tuple(static_int(f"{name}[{i}]", value, minimum=minimum) for i, value in enumerate(values))


def static_axis(name: str, value: Any, rank: int) -> int:
    """An axis of an array with `rank` axes, counted from the front."""
    axis = static_int(name, value)
    if not -rank <= axis < rank:
        raise ValueError(f"{name} must lie in [{-rank}, {rank}), but was {axis}")
    return axis % rank


def one_of(name: str, value: T, choices: Sequence[Any]) -> T:
    """`value`, which must be among `choices`."""
    if static(name, value) not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but was {value!r}")
    return value
