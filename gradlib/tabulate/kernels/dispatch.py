"""Chooses the kernel for a primitive, when the platform is known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from gradlib.tabulate.kernels import xla_cpu, xla_flat

Implementation = Literal["xla", "pallas_gpu", "pallas_tpu"]
IMPLEMENTATIONS = (None, *get_args(Implementation))


def default_implementation() -> Implementation:
    """The backend that `implementation=None` runs on the default device."""
    return "xla"


def lower(
    name: str, implementation: str | None, platform: str, ctx: Any, run: Callable[..., Any], values: Sequence[Any]
) -> Any:
    """Lowers the primitive `name` as `run(kernel, *operands)`."""
    if implementation not in (None, "xla"):
        raise ValueError(f"implementation={implementation!r} cannot run on {platform}")
    backend = xla_cpu if platform == "cpu" and not _is_partitioned(ctx) else xla_flat
    body = functools.partial(run, getattr(backend, name))
    if any(aval.size == 0 for aval in (*ctx.avals_in, *ctx.avals_out)):
        body = functools.partial(_zeros, ctx.avals_out)

    # Kernels see plain arrays, whatever mesh their operands live on.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        avals_in, avals_out = (
            [jax.core.ShapedArray(a.shape, a.dtype) for a in s] for s in (ctx.avals_in, ctx.avals_out)
        )
        return mlir.lower_fun(body)(ctx.replace(avals_in=avals_in, avals_out=avals_out), *values)


def _zeros(types: Sequence[Any], *operands: Any) -> list[jax.Array]:
    return [jnp.zeros(result.shape, result.dtype) for result in types]


def _is_partitioned(ctx: Any) -> bool:
    """Whether XLA may split this call over devices. It would gather all atoms on each for a loop or a custom kernel."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(size > 1 and axis not in context.manual_axes for axis, size in context.mesh.shape.items())
    return getattr(context, "num_devices", 1) > 1
