"""Every difference between the supported versions of JAX, and what only its internals can tell."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import compilation_cache, core, xla_bridge
from jax.extend.core import JaxprEqn, jaxprs_in_params

SCAN_KEEPS_RULES = jax.__version_info__ >= (0, 12)
"""Whether a `custom_jvp` inside `scan` still has its rule after the scan was differentiated."""

CACHED_CODE_HANGS_CPU_PROCESSES = (0, 10, 1) < jax.__version_info__ < (0, 12, 2)
"""Whether a program from the persistent cache can wait for ever in a collective between processes on CPUs.

JAX 0.12.1 does so in the first all-reduce, inside Gloo. 0.10.1 and 0.12.2 do not, and the others were not tried.
"""

COMPILES_WHOLE_LOOPS = jax.__version_info__ >= (0, 12)
"""Whether a loop on a CPU becomes one function for one core, unless it calls a library."""


def is_custom_vjp(equation: JaxprEqn) -> bool:
    """Whether `equation` calls a `jax.custom_vjp` function."""
    return _calls(equation, "custom_vjp", "CustomVJP")


def is_custom_jvp(equation: JaxprEqn) -> bool:
    """Whether `equation` calls a `jax.custom_jvp` function."""
    return _calls(equation, "custom_jvp", "CustomJVP")


def inner_jaxprs(equation: JaxprEqn) -> list[Any]:
    """The jaxprs that `equation` calls. With JAX_CUSTOM_VJP3 or JAX_CUSTOM_JVP3 a body lies one level deeper."""
    bodies = [value.traced.jaxpr for value in equation.params.values() if hasattr(value, "traced")]
    return [*jaxprs_in_params(equation.params), *(body.jaxpr for body in bodies)]


def _calls(equation: JaxprEqn, primitive: str, hijax_class: str) -> bool:
    # With JAX_CUSTOM_VJP3 or JAX_CUSTOM_JVP3 the primitive is a generic one, and a parameter says what it does.
    parameters = (type(value).__name__ for value in equation.params.values())
    return equation.primitive.name.startswith(primitive) or any(name.startswith(hijax_class) for name in parameters)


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


def store_compiled_code_in(storage: Any) -> None:
    """Gives JAX's persistent cache a storage with `get(key)` and `put(key, code)`. No setting can do that."""
    compilation_cache._cache = storage


def is_eager() -> bool:
    """Whether this call is outside `jit` and every other transformation."""
    return core.trace_state_clean()


def keep_loop_threaded(index: jax.Array) -> jax.Array:
    """A loop's `index`, through a sort. That calls a library, so the loop's steps can still use all cores."""
    return jnp.sort(jnp.stack([index, index + 1]))[0] if COMPILES_WHOLE_LOOPS else index


def first_jax_with_mosaic(capability: tuple[int, int]) -> tuple[int, ...] | None:
    """The oldest supported JAX whose Mosaic GPU compiles for cards of this compute capability, if any does."""
    if capability < (8, 0):
        return None
    return (0, 10, 1) if capability[0] in (9, 10) else (0, 11)


def mosaic_kernel(mosaic_gpu: Any, body: Any, outputs: Any, scratch: Any, **options: Any) -> Any:
    """`mosaic_gpu.kernel`, whose arguments have other names in JAX 0.10.1."""
    if jax.__version_info__ < (0, 10, 2):
        return mosaic_gpu.kernel(body, out_shape=outputs, scratch_shapes=scratch, **options)
    return mosaic_gpu.kernel(body, out_type=outputs, scratch_types=scratch, **options)


def shift_right(value: Any, bits: int) -> Any:
    """`value >> bits` inside a Mosaic GPU kernel. JAX 0.10.1 cannot lower a shift there, but an exact division."""
    if jax.__version_info__ < (0, 10, 2) and isinstance(value, jax.core.Tracer):
        return jax.lax.div(value & -(1 << bits), jnp.int32(1 << bits))
    return value >> bits


def mosaic_ref_type(mosaic_gpu: Any, *, write: bool) -> Any:
    """The type of a ref that inline Mosaic GPU code takes. From JAX 0.12 it must say whether the code writes."""
    declares_writes = "write" in inspect.signature(mosaic_gpu.RefType).parameters
    return mosaic_gpu.RefType(write=write) if declares_writes else mosaic_gpu.RefType()
