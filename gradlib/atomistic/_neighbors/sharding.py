"""One structure on many devices. Each has all positions and the model, and its own share of the neighbour list."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradlib._core import versions
from gradlib._core.rules import vary_alike
from gradlib._core.tangents import is_inexact
from gradlib.atomistic._neighbors.record import ListRecord

T = TypeVar("T")
L = TypeVar("L", bound=ListRecord)

_BLOCKS_PER_DEVICE = 8  # with fewer blocks, an uneven share leaves a device idle for too long


def sharded(neighbors: L, mesh: Mesh, axis_name: str | Sequence[str] | None) -> L:
    """`neighbors` with its blocks of atoms split along `axis_name`, and its other arrays on every device."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, but was a {type(mesh).__name__}")
    axes = mesh.axis_names if axis_name is None else (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)
    if not axes or not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"axis_name must be among the mesh's axes {mesh.axis_names}, but was {axis_name!r}")
    if neighbors.sharding is not None:
        raise ValueError("neighbors must be a list from model.neighbors, but was sharded already")
    _require_no_hanging_cache(mesh)
    devices = math.prod(mesh.shape[axis] for axis in axes)
    count, size = neighbors.blocks.atoms.shape
    while count % devices and count < _BLOCKS_PER_DEVICE * devices and size % 2 == 0:
        count, size = 2 * count, size // 2

    def dealt(array: Array, empty: int) -> Array:
        array = array.reshape(count, size, *array.shape[2:])
        return jnp.pad(array, [(0, -count % devices)] + [(0, 0)] * (array.ndim - 1), constant_values=empty)

    n, sharding = len(neighbors.types), NamedSharding(mesh, PartitionSpec(axes))
    blocks = jax.tree.map(dealt, neighbors.blocks, neighbors.blocks._replace(atoms=n, types=0, index=n, shifts=0))
    rest = jax.device_put(dataclasses.replace(neighbors, blocks=None), NamedSharding(mesh, PartitionSpec()))  # type: ignore[arg-type]
    layout = dataclasses.replace(neighbors.layout, blocks_by_type=None)
    return dataclasses.replace(rest, blocks=jax.device_put(blocks, sharding), layout=layout, sharding=sharding)


def _require_no_hanging_cache(mesh: Mesh) -> None:
    settings = jax.config.values
    has_cache = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    joins_cpu_processes = mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu"
    if versions.CACHED_CODE_HANGS_CPU_PROCESSES and has_cache and joins_cpu_processes:
        raise ValueError(
            f"under JAX {jax.__version__}, a mesh of several processes on CPUs can hang in code from JAX's compilation "
            "cache. Upgrade JAX to 0.12.2 or later, or set JAX_ENABLE_COMPILATION_CACHE=false"
        )


def over_blocks(
    function: Callable[..., tuple[Any, Any]], neighbors: ListRecord, *shared: Any, combine: Any = jax.lax.psum
) -> tuple[Any, Any]:
    """Runs `function(blocks, *shared)` on each device's blocks.

    It returns a pair: results for each block, which stay on their device, and results that `combine` joins.
    """
    shared, sharding = replicated(shared), neighbors.sharding
    if sharding is None:
        return function(neighbors.blocks, *shared)

    def on_one_device(*arguments: Any) -> tuple[Any, Any]:
        # With the cast outside the loop, gradients of shared arrays are summed over devices once, not for each block.
        by_block, joined = function(*vary_alike(arguments))
        return by_block, combine(joined, sharding.spec[0])

    in_specs, out_specs = (sharding.spec, *[PartitionSpec()] * len(shared)), (sharding.spec, PartitionSpec())
    mapped = jax.shard_map(on_one_device, mesh=sharding.mesh, in_specs=in_specs, out_specs=out_specs)
    return mapped(neighbors.blocks, *shared)


def with_auto_axes(function: Callable[..., T]) -> Callable[..., T]:
    """Lets `function` be mapped over frames along an Explicit mesh axis, where JAX refuses most gathers.

    Its positional arguments are pytrees of arrays. With a sharded list among them, `over_blocks` is in charge instead.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **options: Any) -> T:
        bound = functools.partial(function, **options)
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None or any(isinstance(arg, ListRecord) and arg.sharding is not None for arg in args):
            return bound(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            args = jax.tree.map(_on_current_mesh, args)
            return jax.sharding.auto_axes(bound, axes=mesh.explicit_axes, out_sharding=PartitionSpec())(*args)

    return wrapped


def _on_current_mesh(leaf: Array) -> Array:
    """Multiplies by one. `reshard` would fail in reverse mode, where it takes each frame's gradient off the mesh."""
    return leaf * jnp.ones((), leaf.dtype) if is_inexact(leaf) and jax.typeof(leaf).sharding.mesh.empty else leaf


def replicated(tree: T) -> T:
    """`tree` whole on every device. XLA does this itself along Auto axes; along Explicit ones it must be asked."""

    def whole(leaf: Any) -> Any:
        sharding = jax.typeof(leaf).sharding
        if not any(sharding.spec):
            return leaf
        mesh = sharding.mesh if isinstance(leaf, jax.core.Tracer) else leaf.sharding.mesh
        return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(whole, tree)
