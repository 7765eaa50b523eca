"""Control flow for traced code, which stays cheap under `vmap` and correctly typed under `shard_map`."""

import functools
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from gradlib._core.rules import vary_alike

T = TypeVar("T")
C = TypeVar("C", bound=type)

STATIC = {"static": True}
"""The metadata of a dataclass field that is part of the pytree's structure."""


def pytree(cls: C) -> C:
    """Registers a dataclass as a pytree that `jax.export` can serialise."""
    jax.tree_util.register_dataclass(cls)
    codec: Any = {"serialize_auxdata": pickle.dumps, "deserialize_auxdata": pickle.loads}
    jax.export.register_pytree_node_serialization(cls, serialized_name=f"gradlib.{cls.__name__}", **codec)
    return cls


def exportable(cls: C) -> C:
    """The same for a named tuple."""
    jax.export.register_namedtuple_serialization(cls, serialized_name=f"gradlib.{cls.__name__}")
    return cls


def broadcasting(function: Callable[..., T]) -> Callable[..., T]:
    """`function` with NumPy's rules of broadcasting, whatever `jax_numpy_rank_promotion` the user has chosen."""

    @functools.wraps(function)
    def wrapped(*args: Any, **options: Any) -> T:
        with jax.numpy_rank_promotion("allow"):
            return function(*args, **options)

    return wrapped


def nan_unless(holds: Array, value: Array, positions: Array, cell: Array) -> Array:
    """`value` if it `holds`. If not, it and all its derivatives are NaN, even for an atom with no neighbours."""
    taint = jnp.where(holds, 0, jnp.nan).astype(value.dtype)
    everything = (positions.sum() + cell.sum()).astype(value.dtype)
    return value * (1 + taint) + jnp.expm1(taint * everything)


def repeat_while(goes_on: Callable[[T], Array], step: Callable[[T], T], state: T, *closed_over: Any) -> T:
    """`lax.while_loop`, with a state that varies over the same devices as what `step` has `closed_over`."""
    return jax.lax.while_loop(goes_on, step, vary_alike((state, closed_over))[0])


def when(condition: Array, function: Callable[[T], T], state: T, *closed_over: Any) -> T:
    """`function(state)` if `condition`, and else `state`.

    A loop of at most one pass, because under `vmap` a `cond` would always run, and this runs only if a lane needs it.
    """

    def once(pair: tuple[Array, T]) -> tuple[Array, T]:
        return pair[0] & False, function(pair[1])

    return repeat_while(lambda pair: pair[0], once, (condition, state), *closed_over)[1]


def if_needed(is_needed: Array, function: Callable[[T], T], state: T) -> T:
    """`function(state)`, which must equal `state` unless it `is_needed`. Unlike `when`, it can be differentiated."""
    if jax.sharding.get_abstract_mesh().manual_axes:  # a device that skipped a sum would leave the others waiting
        return function(state)
    return jax.lax.cond(in_any_lane(is_needed), function, lambda state: state, state)


@jax.custom_batching.custom_vmap
def in_any_lane(flag: Array) -> Array:
    """Whether `flag` is set in any lane of a `vmap`. With a flag for each lane, a `cond` would run both branches."""
    return flag


in_any_lane.def_vmap(lambda size, is_batched, flags: (in_any_lane(flags.any()), False))
