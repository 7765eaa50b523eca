"""A barrier that makes XLA store arrays on a CPU, at every order of derivative.

XLA fuses cheap work into each of its uses. A use with a last axis of three is not vectorised and repeats that work.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradlib._core.rules import vary_alike
from gradlib.tabulate.kernels.cpu.fusing import together


def fusion_barrier(*arrays: Array) -> Sequence[Array]:
    """The `arrays` themselves, which must have one shape. One loop computes them all."""
    return _barrier_p.bind(*vary_alike(arrays))


def _on_cpu(*arrays: Array) -> Sequence[Array]:
    if len(arrays) > 1:
        return together(arrays)
    first, zeros = together([arrays[0], jnp.zeros_like(arrays[0])])
    return [first + zeros]


def _of_tangents(tangents: Sequence[Any]) -> Sequence[Array]:
    return fusion_barrier(*map(ad.instantiate_zeros, tangents))


def _batched(arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Sequence[Array], list[int]]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes) if axis is not None)
    return fusion_barrier(*(batching.bdim_at_front(*each, size) for each in zip(arrays, axes))), [0] * len(arrays)


_barrier_p = Primitive("fusion_barrier")
_barrier_p.multiple_results = True
_barrier_p.def_impl(lambda *arrays: arrays)
_barrier_p.def_abstract_eval(lambda *arrays: arrays)
ad.primitive_jvps[_barrier_p] = lambda primals, tangents: (fusion_barrier(*primals), _of_tangents(tangents))
ad.primitive_transposes[_barrier_p] = lambda cotangents, *_: _of_tangents(cotangents)
batching.primitive_batchers[_barrier_p] = _batched
mlir.register_lowering(_barrier_p, lambda _, *arrays: arrays)
mlir.register_lowering(_barrier_p, mlir.lower_fun(_on_cpu), platform="cpu")
