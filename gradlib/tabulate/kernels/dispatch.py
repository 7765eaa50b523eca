"""Chooses the kernel for a primitive, when the platform is known. Pallas is imported only if a kernel needs it."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jax.typing import DTypeLike

from gradlib.tabulate.kernels import composed, cpu, interpreting, self_check, xla_flat, xla_sorted

Implementation = Literal["xla", "pallas_gpu", "pallas_tpu"]
IMPLEMENTATIONS = (None, *get_args(Implementation))

_PACKAGES = {"pallas_gpu": "gpu", "pallas_tpu": "tpu"}
_DTYPES = {"pallas_gpu": ("float32", "float64"), "pallas_tpu": ("float32",)}
_TRUSTED_COMPUTE_CAPABILITY = "9.0"
_MOST_INDEX = 2**31 - 2**20  # int32, with room for a kernel to step past the end
_MOST_GPU_BLOCKS = 65535  # along the axes of the grid that hold components and channels


def default_implementation(dtype: DTypeLike | None = None) -> Implementation:
    """The backend that `implementation=None` runs on the default device.

    That is `"pallas_gpu"` on a card of compute capability 9.0, provided the kernels agree with XLA on a tiny input,
    which the first call checks. Otherwise it is `"xla"`. Under `jax.export`, or a `jit` that is split over several
    devices, None always means `"xla"`.

    Args:
        dtype: the table's dtype. None is JAX's default float.
    """
    dtype = np.dtype(jnp.result_type(float) if dtype is None else dtype)
    device = default_device()
    is_trusted = getattr(device, "compute_capability", None) == _TRUSTED_COMPUTE_CAPABILITY
    if is_trusted and dtype.name in _DTYPES["pallas_gpu"] and self_check.gpu_kernels_work(device, dtype):
        return "pallas_gpu"
    return "xla"


def effects(name: str, implementation: str | None) -> set[Any]:
    """The primitive's side effects. It has none unless it is interpreted."""
    is_interpreted = implementation == "pallas_tpu" and name != "deposit" and interpreting.is_on()
    return {interpreting.effect()} if is_interpreted else set()


def lower(
    name: str, implementation: str | None, platform: str, ctx: Any, run: Callable[..., Any], values: Sequence[Any]
) -> Any:
    """Lowers the primitive `name` as `run(kernel, *operands)`."""
    if implementation is None:
        implementation = _choose(name, platform, ctx)
    elif implementation != "xla" and (obstacle := _obstacle(name, implementation, platform, ctx)):
        raise ValueError(f'implementation="{implementation}" {obstacle}. implementation="xla" always works')
    body = functools.partial(run, composed.kernel_of(_backend(name, implementation, platform, ctx), name))
    if any(aval.size == 0 for aval in (*ctx.avals_in, *ctx.avals_out)):
        body = functools.partial(_zeros, ctx.avals_out)

    return lower_plainly(body, ctx, values)


def lower_plainly(body: Callable[..., Any], ctx: Any, values: Sequence[Any]) -> Any:
    """Lowers a primitive as `body`, which sees plain arrays whatever mesh its operands live on."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        avals_in, avals_out = (
            [jax.core.ShapedArray(a.shape, a.dtype) for a in s] for s in (ctx.avals_in, ctx.avals_out)
        )
        plain = ctx.replace(avals_in=avals_in, avals_out=avals_out)
        if not ctx.tokens_in.effects():
            return mlir.lower_fun(body)(plain, *values)
        results = interpreting.lower_in_turn(body, plain, values)
        ctx.set_tokens_out(plain.tokens_out)
        return results


def may_use_gpu_kernels(platform: str, ctx: Any, dtype: np.dtype) -> bool:
    """Whether this call is for one card on which they are trusted. An exported function may run on any card."""
    is_general = ctx.module_context.lowering_parameters.for_export or _is_partitioned(ctx) or _is_symbolic(ctx)
    return platform == "cuda" and not is_general and default_implementation(dtype) == "pallas_gpu"


def _choose(name: str, platform: str, ctx: Any) -> str:
    # The TPU kernels have not been timed, so they must be asked for.
    can_run = not _obstacle(name, "pallas_gpu", platform, ctx)
    return "pallas_gpu" if can_run and may_use_gpu_kernels(platform, ctx, ctx.avals_out[0].dtype) else "xla"


def _backend(name: str, implementation: str, platform: str, ctx: Any) -> Any:
    if implementation != "xla":
        try:
            return importlib.import_module(f"{__package__}.{_PACKAGES[implementation]}")
        except ImportError as error:
            reason = f"needs a part of Pallas that JAX {jax.__version__} could not import: {error}"
            raise ValueError(f'implementation="{implementation}" {reason}') from error
    if _is_partitioned(ctx) or _is_symbolic(ctx):
        return xla_flat
    if platform == "cpu":
        return cpu
    return xla_sorted if name == "deposit" else xla_flat


def _obstacle(name: str, implementation: str, platform: str, ctx: Any) -> str | None:
    """Why that Pallas backend cannot take this call, if it cannot."""
    dtype, here = ctx.avals_out[0].dtype, "this platform" if platform == "other" else platform
    if dtype.name not in _DTYPES[implementation]:
        return f"needs a table of {' or '.join(_DTYPES[implementation])}, but its dtype was {dtype}"
    if implementation == "pallas_gpu" and platform != "cuda":
        return f"needs a CUDA card, and cannot run on {here}"
    if implementation == "pallas_tpu" and platform != "tpu" and not interpreting.is_on():
        return f"needs a TPU or pltpu.force_tpu_interpret_mode(), and cannot run on {here}"
    if bool(effects(name, implementation)) != bool(ctx.tokens_in.effects()):
        return "must be traced and lowered on the same side of pltpu.force_tpu_interpret_mode()"
    if _is_partitioned(ctx):
        return "cannot be split over devices by jit: call it inside jax.shard_map over all axes of the mesh"
    if _is_symbolic(ctx):
        return "needs concrete shapes, but some were symbolic"
    for shape in (aval.shape for aval in (*ctx.avals_in, *ctx.avals_out)):
        if max(shape[0], math.prod(shape[1:])) > _MOST_INDEX:
            return f"needs fewer than 2**31 atoms, and as few numbers for each, but an array had shape {shape}"
    if implementation == "pallas_gpu" and name not in ("deposit", "spread"):
        y = ctx.avals_out[0] if name in ("contract", "push") else ctx.avals_in[-1]
        if y.shape[1] > 2 * _MOST_GPU_BLOCKS or y.shape[2] > 64 * _MOST_GPU_BLOCKS:
            limits = f"{2 * _MOST_GPU_BLOCKS} components and a width of {64 * _MOST_GPU_BLOCKS}"
            return f"takes at most {limits}, but they were {y.shape[1]} and {y.shape[2]}"
    return None


def default_device() -> Any:
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device


def _zeros(types: Sequence[Any], *operands: Any) -> list[jax.Array]:
    return [jnp.zeros(result.shape, result.dtype) for result in types]


def _is_symbolic(ctx: Any) -> bool:
    return any(jax.export.is_symbolic_dim(size) for aval in ctx.avals_in for size in aval.shape)


def _is_partitioned(ctx: Any) -> bool:
    """Whether XLA may split this call over devices. It would gather all atoms on each for a loop or a custom kernel."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(size > 1 and axis not in context.manual_axes for axis, size in context.mesh.shape.items())
    return getattr(context, "num_devices", 1) > 1
