"""Compiling with the least effort, for tests whose programs run once on tiny arrays."""

import contextlib
import functools
import os
from unittest import mock

import jax
import pytest
from jax._src import compiler

_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,  # the older emitters compile three times as fast
}


def quick_jit(f):
    """`jax.jit` with LLVM's optimisations off. It cannot be nested in another `jit`."""
    return jax.jit(f, compiler_options=_known_options())


@contextlib.contextmanager
def compiling_quickly():
    """Everything in this block compiles as under `quick_jit`. JAX has no public setting that covers all the options."""
    known, get_compile_options = _known_options(), compiler.get_compile_options

    def with_quick_options(*args, env_options_overrides=None, **kwargs):
        return get_compile_options(*args, env_options_overrides=known | (env_options_overrides or {}), **kwargs)

    with mock.patch.object(compiler, "get_compile_options", with_quick_options):
        yield


def quick_environment():
    """The variables of a child process that compiles as under `quick_jit`, and shares the tests' compiled programs."""
    flags = [f"--{name}={str(value).lower()}" for name, value in _known_options().items()]
    variables = {"XLA_FLAGS": " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()}
    if folder := jax.config.values["jax_compilation_cache_dir"]:
        variables |= {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return os.environ | variables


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
