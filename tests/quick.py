"""Compiling with the least effort, for tests whose programs run once on tiny arrays."""

import jax

_OPTIONS = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def quick_jit(f):
    """`jax.jit` with LLVM's optimisations off. It cannot be nested in another `jit`."""
    return jax.jit(f, compiler_options=_OPTIONS)
