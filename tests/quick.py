"""Compiling with the least effort, for tests whose programs run once on tiny arrays."""

import functools

import jax
import pytest

_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,  # the older emitters compile three times as fast
}


def quick_jit(f):
    """`jax.jit` with LLVM's optimisations off. It cannot be nested in another `jit`."""
    return jax.jit(f, compiler_options=_known_options())


@functools.cache
def _known_options():
    """XLA's options come and go between releases."""
    return {name: value for name, value in _OPTIONS.items() if _accepts({name: value})}


def _accepts(options):
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def slow_unless(quick, cases):
    """The `cases` of a test, all marked as slow but the `quick` ones."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
