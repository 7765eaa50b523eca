"""Compares the GPU kernels with XLA on a tiny input, since they lean on more than Pallas promises."""

import concurrent.futures
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradlib.tabulate.kernels import xla_flat
from gradlib.tabulate.kernels.composed import kernel_of


@functools.cache
def gpu_kernels_work(device: Any, dtype: np.dtype) -> bool:
    """Whether they give XLA's results on `device`. If not, this warns, once."""
    return passes(functools.partial(_compare, dtype), device, dtype, "GPU kernels")


def passes(compare: Callable[[], None], device: Any, dtype: np.dtype, kernels: str) -> bool:
    """Whether `compare` runs through on `device`. If not, this warns."""

    def on_device() -> None:
        with jax.enable_x64(dtype == np.float64), jax.default_device(device):
            compare()

    # The caller is in the middle of lowering. A new thread is free of its traces, meshes and local settings.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        failure = pool.submit(on_device).exception()
    if failure is not None:
        warnings.warn(
            f"gradlib's {dtype} {kernels} failed their self-check under JAX {jax.__version__}, so a slower form will "
            f"run. {type(failure).__name__}: {failure}",
            stacklevel=3,
        )
    return failure is None


def require_agreement(got: dict[str, Any], expected: dict[str, Any], roundings: int = 100) -> None:
    """Each has lists of arrays under the names of what they are."""
    for name in expected:
        for ours, theirs in zip(jax.device_get(got[name]), jax.device_get(expected[name]), strict=True):
            error = abs(ours - theirs).max() / abs(theirs).max()
            if not error < roundings * np.finfo(theirs.dtype).eps:
                raise ArithmeticError(f"{name} differs from XLA's by {error:.1e} of its largest entry")


def _compare(dtype: np.dtype) -> None:
    kernels, operands = importlib.import_module("gradlib.tabulate.kernels.gpu"), _operands(dtype)
    got, expected = (jax.jit(functools.partial(_results, each))(*operands) for each in (kernels, xla_flat))
    require_agreement(got, expected)


def _operands(dtype: np.dtype) -> list[np.ndarray]:
    """Lists with no padding, some, and nothing else, for more atoms than there are blocks, at a width with a rest."""
    atoms, slots, components, width, rows = 150, 37, 4, 68 if dtype == np.float32 else 34, 5
    rng = np.random.default_rng(0)
    is_live = np.arange(slots) < np.arange(atoms)[:, None] % (slots + 1)
    row = np.where(is_live, rng.integers(rows, size=is_live.shape), 1).astype("int32")
    offset = np.where(is_live, rng.random(is_live.shape), 0.5)
    others = [rng.normal(size=s) for s in ((rows, 6, width), (atoms, slots, components), (atoms, components, width))]
    return [row, *(array.astype(dtype) for array in (offset, *others))]


def _results(kernels: Any, row: Any, offset: Any, table: Any, weights: Any, y: Any) -> dict[str, list[Any]]:
    results = {}
    for label, end in ("", None), (" of single slots", 1):
        slots = row[:, :end], offset[:, :end], None, table
        results[f"contract{label}"] = [kernels.contract(*slots, [weights[:, :end]], orders=(0,))]
        results[f"expand{label}"] = kernels.expand(*slots, y, orders=(0, 1))
    slots = row, offset, None, table
    results["push"] = [kernel_of(kernels, "push")(*slots, weights, weights[::-1], offset, orders=(0, 1))]
    results["pull"] = kernel_of(kernels, "pull")(*slots, weights, y, orders=(0, 1))
    results["spread"] = [kernels.spread(row, offset, table, y, [weights], orders=(0,))]
    return results
