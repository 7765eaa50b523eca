"""A barrier that makes XLA store an array on a CPU, at every order of derivative.

XLA fuses cheap work into each of its uses. A use with a last axis of three is not vectorised and repeats that work.
"""

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradlib.tabulate.kernels.cpu.fusing import together


def fusion_barrier(array: Array) -> Array:
    """`array` itself."""
    return _barrier_p.bind(array)


def _on_cpu(array: Array) -> Array:
    first, zeros = together([array, jnp.zeros_like(array)])
    return first + zeros


_barrier_p = Primitive("fusion_barrier")
_barrier_p.def_impl(lambda array: array)
_barrier_p.def_abstract_eval(lambda array: array)
ad.deflinear2(_barrier_p, lambda cotangent, _: [fusion_barrier(cotangent)])
batching.defvectorized(_barrier_p)
mlir.register_lowering(_barrier_p, lambda _, array: [array])
mlir.register_lowering(_barrier_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
