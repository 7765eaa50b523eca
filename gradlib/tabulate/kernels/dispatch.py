"""Chooses the kernel for a primitive, when the platform is known. Pallas is imported only if a kernel needs it."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jax.typing import DTypeLike

from gradlib._core.implementations import Implementation, chosen_implementation
from gradlib.tabulate.kernels import cards, composed, cpu, interpreting, self_check, xla_flat, xla_sorted

_PACKAGES = {"pallas_gpu": "gpu", "pallas_tpu": "tpu"}
_DTYPES = {"pallas_gpu": ("float32", "float64"), "pallas_tpu": ("float32",)}
_MOST_INDEX = 2**31 - 2**20  # int32, with room for a kernel to step past the end
_MOST_GPU_BLOCKS = 65535  # along the axes of the grid that hold components and channels


def default_implementation(dtype: DTypeLike | None = None) -> Implementation:
    """The backend that `implementation=None` runs on the default device.

    That is the one set by `gradlib.use_implementation` or `GRADLIB_IMPLEMENTATION`. If none is set, gradlib chooses
    `"pallas_gpu"` on a card of compute capability 9.0, provided the kernels agree with XLA on a small input, and
    otherwise `"xla"`. Under `jax.export`, or a `jit` that is split over several devices, it always chooses `"xla"`.

    Args:
        dtype: the table's dtype. None is JAX's default float.
    """
    if chosen := chosen_implementation():
        return chosen
    dtype = np.dtype(jnp.result_type(float) if dtype is None else dtype)
    may_run = _has_default_card() and dtype.name in _DTYPES["pallas_gpu"]
    return "pallas_gpu" if may_run and _passes(self_check.Call("contract", dtype, (0,)), is_named=False) else "xla"


def effects(name: str, implementation: str | None) -> set[Any]:
    """The primitive's side effects. It has none unless it is interpreted."""
    is_interpreted = implementation == "pallas_tpu" and name != "deposit" and interpreting.is_on()
    return {interpreting.effect()} if is_interpreted else set()


def lower(
    name: str, implementation: str | None, platform: str, ctx: Any, run: Callable[..., Any], values: Sequence[Any]
) -> Any:
    """Lowers the primitive `name` as `run(kernel, *operands)`."""
    named = chosen_implementation(implementation)
    if named and named != "xla" and (obstacle := _obstacle(name, named, platform, ctx)):
        raise _refusal(named, obstacle)
    implementation = named or _choose(name, platform, ctx)
    kernel = composed.kernel_of(_backend(name, implementation, platform, ctx), name)
    if implementation == "pallas_gpu" and name != "deposit":
        kernel = functools.partial(_after_self_check, name, kernel, named is not None)
    body = functools.partial(run, kernel)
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


def may_use_gpu_kernels(named: str | None, platform: str, ctx: Any) -> bool:
    """Whether this call is for one card, on which they are wanted. An exported function may run on any card."""
    is_general = ctx.module_context.lowering_parameters.for_export or _is_partitioned(ctx) or _is_symbolic(ctx)
    if platform != "cuda" or is_general:
        return False
    return _has_default_card() if named is None else named == "pallas_gpu" and not cards.target_card().obstacle


def _has_default_card() -> bool:
    card = cards.card_of(cards.default_device())
    return card is not None and card.is_default


def _choose(name: str, platform: str, ctx: Any) -> str:
    # The TPU kernels have not been timed, so they must be asked for.
    can_run = may_use_gpu_kernels(None, platform, ctx) and not _obstacle(name, "pallas_gpu", platform, ctx)
    return "pallas_gpu" if can_run else "xla"


def _after_self_check(name: str, kernel: Any, is_named: bool, *operands: Any, orders: tuple[int, ...]) -> Any:
    if not _passes(self_check.Call.of(name, operands, orders), is_named):
        kernel = composed.kernel_of(xla_flat, name)
    return kernel(*operands, orders=orders)


def _passes(call: self_check.Call, is_named: bool) -> bool:
    """A failure raises if the kernels were named, and warns if not. Without a card there is nothing to check on."""
    device = cards.default_device()
    if cards.card_of(device) is None or (failure := self_check.failure_of(device, call)) is None:
        return True
    if is_named:
        raise _refusal("pallas_gpu", f"cannot run: {failure}")
    self_check.warn_once(failure)
    return False


def _refusal(implementation: str, reason: str) -> ValueError:
    is_set = implementation == chosen_implementation()
    source = ", which use_implementation or GRADLIB_IMPLEMENTATION has set," if is_set else ""
    return ValueError(f'implementation="{implementation}"{source} {reason}. "xla" always works')


def _backend(name: str, implementation: str, platform: str, ctx: Any) -> Any:
    if implementation != "xla":
        try:
            return importlib.import_module(f"{__package__}.{_PACKAGES[implementation]}")
        except ImportError as error:
            reason = f"needs a part of Pallas that JAX {jax.__version__} could not import: {error}"
            raise _refusal(implementation, reason) from error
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
    if implementation == "pallas_gpu" and (obstacle := cards.target_card().obstacle):
        return obstacle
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
