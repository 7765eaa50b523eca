"""Ops on arrays that are sharded over explicit mesh axes.

There the sharding is part of an array's type. JAX refuses each step whose result it cannot type, such as most
scatters, and the product that gives a shared weight its gradient. So an op runs with those axes set to Auto, where
XLA shards every step, and only its results are given a type.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

P = ParamSpec("P")
T = TypeVar("T")


def is_sharded(x: Any) -> bool:
    """Whether `x` is an array that is split over an explicit mesh axis."""
    return isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)


def sharded_as(like: jax.core.ShapedArray, x: jax.Array) -> jax.Array:
    """`x`, split over the explicit mesh axes as the type `like` is."""
    found = jax.typeof(x).sharding
    if tuple(found.spec) == tuple(like.sharding.spec):
        return x
    mesh = found.mesh if any(found.spec) else like.sharding.mesh  # an array that is whole may name no mesh
    return jax.sharding.reshard(x, NamedSharding(mesh, like.sharding.spec))


def under_any_sharding(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, with all its derivatives, for arrays that are sharded in any way."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves = jax.tree.leaves((args, kwargs))
        # A function among the arguments is the caller's code, which must see the mesh as the caller set it.
        if not any(map(_may_be_sharded, leaves)) or any(map(_is_function, leaves)) or _is_in_shard_map():
            return function(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)  # so that the first parameter comes first
        return _with_auto_axes(function, (bound.args, bound.kwargs))

    return wrapped


def with_result_split(function: Callable[..., jax.Array], splits: Sequence[Any], *arrays: jax.Array) -> jax.Array:
    """`function` of `arrays`, one of which is sharded, with its result's axes split over the mesh axes `splits`."""
    if _is_in_shard_map():
        return function(*arrays)
    mesh = _mesh_of(arrays)
    sharding = NamedSharding(mesh, _without_repeats(splits))
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(*arrays)


def _with_auto_axes(function: Callable[..., T], call: tuple[Any, Any]) -> T:
    leaves, structure = jax.tree.flatten(jax.tree.map(_on_host_if_static, call))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def of_arrays(arrays: dict[int, jax.Array]) -> T:
        args, kwargs = structure.unflatten([arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    mesh = _mesh_of(leaves)
    run = jax.sharding.auto_axes(of_arrays, axes=mesh.explicit_axes)
    replicated = functools.partial(run, out_sharding=NamedSharding(mesh, PartitionSpec()))
    if not any(map(is_sharded, leaves)):
        return replicated(arrays)
    try:
        specs = jax.tree.map(_spec_of, jax.eval_shape(of_arrays, arrays))
    except Exception:  # JAX has no one class for a step that it cannot type. A bad argument raises again below.
        whole = jax.eval_shape(replicated, arrays)
        types = list(map(jax.typeof, arrays.values()))
        specs = jax.tree.map(lambda result: _inherited(result.shape, types), whole)
    return run(arrays, out_sharding=jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def _is_function(x: Any) -> bool:
    return callable(x) and not isinstance(x, type)  # a dtype such as `jnp.float32` can be called too


def _is_in_shard_map() -> bool:
    """JAX cannot differentiate `auto_axes` there. Any axes that the `shard_map` leaves out stay explicit."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _may_be_sharded(x: Any) -> bool:
    """The lanes of a `vmap` may be sharded too. A tracer's type does not show that, but it does name the mesh."""
    return bool(jax.typeof(x).sharding.mesh.explicit_axes) if isinstance(x, jax.core.Tracer) else is_sharded(x)


def _on_host_if_static(leaf: Any) -> Any:
    """Known integers and scalars may be static arguments, or indices to check. They must not turn into tracers."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer) or is_sharded(leaf):
        return leaf
    if leaf.ndim == 0 and jax.typeof(leaf).weak_type:
        return leaf.item()
    return np.asarray(leaf) if leaf.ndim == 0 or leaf.dtype.kind in "iu" else leaf


def _mesh_of(values: Sequence[Any]) -> Any:
    return jax.typeof(next(filter(_may_be_sharded, values))).sharding.mesh


def _spec_of(result: jax.ShapeDtypeStruct) -> PartitionSpec:
    return PartitionSpec() if result.sharding is None else result.sharding.spec


def _inherited(shape: tuple[int, ...], types: Sequence[jax.core.ShapedArray]) -> PartitionSpec:
    """How to split a result that JAX could not type. Any choice gives the right numbers.

    A changed copy of the first argument is split as that is. Otherwise a sharded axis passes its split on to an axis
    of the same length, if possible at the same position.
    """
    if types[0].shape == shape:
        return types[0].sharding.spec
    splits: list[Any] = [None] * len(shape)
    for like in types:
        for axis, (split, length) in enumerate(zip(like.sharding.spec, like.shape)):
            heirs = [i for i, n in enumerate(shape) if n == length and splits[i] is None]
            if split and heirs and split not in splits:
                splits[axis if axis in heirs else heirs[0]] = split
    return _without_repeats(splits)


def _without_repeats(splits: Sequence[Any]) -> PartitionSpec:
    """A mesh axis can split only one axis of an array, so the first that names it keeps it."""
    kept: list[Any] = []
    for split in splits:
        kept.append(None if set(jax.tree.leaves(split)) & set(jax.tree.leaves(kept)) else split)
    return PartitionSpec(*kept)
