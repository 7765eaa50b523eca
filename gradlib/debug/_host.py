"""Hands arrays to Python exactly once per execution, under any nesting of transformations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core.arguments import static


def send_to_host(receive: Callable[..., None], arrays: Sequence[Any], *, beside: Sequence[Any] = ()) -> None:
    """Calls `receive` with `arrays` as NumPy arrays. Each `vmap` adds a leading axis to all, outermost first.

    A callback inside a `custom_vjp` is lost under the gradient of `scan`, and a bare one is repeated by
    `jax.checkpoint` and unrolled by `vmap`. Inside a `custom_vmap` it suffers none of these.

    Args:
        receive: runs on the host, perhaps on another thread.
        arrays: what it receives.
        beside: arrays that it does not need, but with which the call must stay. The gradient of `scan` moves out of
            the loop whatever depends on nothing that changes in it.
    """

    @jax.custom_batching.custom_vmap
    def send(arrays: list[Any], beside: list[Any]) -> tuple[()]:
        jax.debug.callback(lambda *values: receive(*map(np.asarray, values)), *arrays)
        return ()

    @send.def_vmap
    def send_all_lanes(lanes: int, batched: list[Any], arrays: list[Any], beside: list[Any]) -> tuple[Any, Any]:
        if any(batched[0]):
            arrays = [x if has else jnp.broadcast_to(x, (lanes, *jnp.shape(x))) for x, has in zip(arrays, batched[0])]
        return send(arrays, beside), ()

    send(*jax.lax.stop_gradient((list(arrays), list(beside))))


def wait_for_host() -> None:
    """Waits for the callbacks that this thread has under way. If a program among them failed, raises that once."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        # JAX raises it at every barrier until each device has run another program with a callback.
        for device in jax.local_devices():
            _empty_callback(jax.device_put(0, device))
        jax.effects_barrier()
        raise


@jax.jit
def _empty_callback(x: jax.Array) -> None:
    jax.debug.callback(lambda _: None, x)


def text(name: str, value: Any) -> str:
    """`value`, which must be a string."""
    if not isinstance(static(name, value), str):
        raise TypeError(f"{name} must be a string, but was {value!r}")
    return value
