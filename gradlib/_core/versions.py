"""Every difference between the supported versions of JAX, and what only its internals can tell."""

import inspect
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import xla_bridge
from jax._src.interpreters import partial_eval
from jax.extend.core import JaxprEqn


def is_custom_vjp(equation: JaxprEqn) -> bool:
    """Whether `equation` calls a `jax.custom_vjp` function."""
    return _calls(equation, "custom_vjp", "CustomVJP")


def is_custom_jvp(equation: JaxprEqn) -> bool:
    """Whether `equation` calls a `jax.custom_jvp` function."""
    return _calls(equation, "custom_jvp", "CustomJVP")


def _calls(equation: JaxprEqn, primitive: str, hijax_class: str) -> bool:
    # With JAX_CUSTOM_VJP3 or JAX_CUSTOM_JVP3 the primitive is a generic one, and a parameter says what it does.
    parameters = (type(value).__name__ for value in equation.params.values())
    return equation.primitive.name.startswith(primitive) or any(name.startswith(hijax_class) for name in parameters)


def pruned(traced: Any, leading: list[Any]) -> tuple[Any, list[Any]]:
    """A closed jaxpr without dead code or constants, and the values that it then takes before its remaining inputs.

    Those are its constants, and what is still used of `leading`, the values of its first inputs.
    """
    jaxpr, known = partial_eval.convert_constvars_jaxpr(traced.jaxpr), [*traced.consts, *leading]
    kept = [i >= len(known) for i in range(len(jaxpr.invars))]
    jaxpr, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), kept)
    return jaxpr, list(itertools.compress(known, is_used))


def scan_operands(equation: JaxprEqn) -> tuple[int, int]:
    """The numbers of a scan's constants and of its carried values."""
    if "num_consts" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carried, _ = map(len, equation.params["ft_in"].unpack())
    return constants, carried


def backends_are_running() -> bool:
    """Whether JAX has started its threads. No public function says so without starting them.

    It takes no lock, since after a fork the thread that held one is gone.
    """
    return bool(xla_bridge._backends)


def keep_loop_threaded(index: jax.Array) -> jax.Array:
    """A loop's `index`. From JAX 0.12 a loop runs on one core of a CPU, unless it calls a library, as a sort does."""
    return index if jax.__version_info__ < (0, 12) else jnp.sort(jnp.stack([index, index + 1]))[0]


def mosaic_ref_type(mosaic_gpu: Any, *, write: bool) -> Any:
    """The type of a ref that inline Mosaic GPU code takes. From JAX 0.12 it must say whether the code writes."""
    declares_writes = "write" in inspect.signature(mosaic_gpu.RefType).parameters
    return mosaic_gpu.RefType(write=write) if declares_writes else mosaic_gpu.RefType()
