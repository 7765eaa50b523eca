"""Runs a compiled function on the blocks of a list from the host, each on a core of its own."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradlib.atomistic._engine.sites import Inputs
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.structure import Structure, padded
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.atomistic._runtime.tuning import Tuning, tuning

_SINGLE_NETS: "weakref.WeakKeyDictionary[Networks, list[Networks]]" = weakref.WeakKeyDictionary()


def block_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jit` for `function(layout, model, inputs, block, ...)`. It would only cost time to spread its loops."""
    on_one_core = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(broadcasting(function), static_argnums=0, compiler_options=on_one_core, **options)


def inputs_on_device(structure: Structure, neighbors: ListRecord, fparam: Any, aparam: Any) -> Inputs:
    """In float64, and padded like `neighbors`."""
    length = len(neighbors.types)
    positions, fparam, aparam = (
        padded(x, length) if np.ndim(x) > 1 else x for x in (structure.positions, fparam, aparam)
    )
    types = padded(structure.types, length) if neighbors.layout.is_pooled else None
    return jax.device_put(Inputs(positions, structure.cell, fparam, aparam, types))


def each_alone(blocks: Blocks, size: int) -> list[Blocks]:
    """Groups of one block, cut to `size`, which divides that of `blocks`."""
    pieces = Blocks(*(array.reshape(array.shape[1] // size * len(array), size, *array.shape[2:]) for array in blocks))
    return [Blocks(*(array[i : i + 1] for array in pieces)) for i in range(len(pieces.atoms))]


class Compiled:
    """A `block_jit` function as one of `(block, ...)`, which any thread may call, and which waits for its result."""

    def __init__(self, function: Any, layout: Layout, model: Model, inputs: Inputs, *example: Any) -> None:
        self._models, self._inputs = _with_one_fitting_net(model), inputs
        leaves, structure = jax.tree.flatten((self._models[0], inputs, *example))
        types = tuple((leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)) for leaf in leaves)
        self._compiled, self.scratch_bytes = _compiled(function, layout, structure, types, tuning())

    def __call__(self, block: Blocks, *args: Any) -> Any:
        model = self._models[block.types[0, 0] % len(self._models)]
        with jax.enable_x64(True):  # JAX keeps this setting for each thread
            return jax.block_until_ready(self._compiled(model, self._inputs, block, *args))


@functools.lru_cache(64)  # JAX's own caches take milliseconds to answer, which is much of a step of dynamics
def _compiled(function: Any, layout: Layout, structure: Any, types: tuple[Any, ...], _: Tuning) -> tuple[Any, int]:
    leaves = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype, sharding in types]
    compiled = function.lower(layout, *jax.tree.unflatten(structure, leaves)).compile()
    return compiled, compiled.memory_analysis().temp_size_in_bytes


def require_finite(model: Model, *results: np.ndarray) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise ValueError(
            f"the result is not finite: the model's weights hold NaN, or its values overflow {model.dtype}"
        )


def _with_one_fitting_net(model: Model) -> list[Model]:
    """`model` with each of its fitting nets alone. To pick one inside compiled code copies megabytes for each block."""
    fitting = model.fitting
    if fitting.networks.count == 1:
        return [model]
    if fitting.networks not in _SINGLE_NETS:
        stacked = jax.tree.map(np.asarray, fitting.networks)
        singles = [jax.tree.map(operator.itemgetter(slice(t, t + 1)), stacked) for t in range(stacked.count)]
        _SINGLE_NETS[fitting.networks] = jax.device_put(singles)
    return [
        dataclasses.replace(model, fitting=dataclasses.replace(fitting, networks=single))
        for single in _SINGLE_NETS[fitting.networks]
    ]
