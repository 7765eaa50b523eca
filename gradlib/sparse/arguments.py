"""Checks on the arrays, masks and scale of the attention ops."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradlib._core.arguments import static


def float_arrays(**arrays: ArrayLike) -> list[jax.Array]:
    """The arguments as arrays of rank 4, which share one floating dtype."""
    values = {name: jnp.asarray(x) for name, x in arrays.items()}
    dtypes = {x.dtype for x in values.values()}
    if len(dtypes) != 1 or not jnp.issubdtype(dtypes.pop(), jnp.floating):
        found = ", ".join(str(x.dtype) for x in values.values())
        raise TypeError(f"{', '.join(values)} must share one floating dtype, but were {found}")
    for name, x in values.items():
        if x.ndim != 4:
            raise ValueError(f"{name} must have 4 axes, but had shape {x.shape}")
    return list(values.values())


def require_shape(name: str, x: jax.Array, meaning: str, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {meaning} = {shape}, but had {x.shape}")


def finite_scale(scale: Any) -> float:
    number = np.asarray(static("scale", scale))
    is_real = jnp.issubdtype(number.dtype, jnp.floating) or jnp.issubdtype(number.dtype, jnp.integer)
    if number.ndim or not is_real or not math.isfinite(number):
        raise ValueError(f"scale must be a finite number, but was {scale!r}")
    return float(number)


def slot_mask(name: str, mask: ArrayLike | None, meaning: str, shape: tuple[int, ...]) -> jax.Array | None:
    """A boolean or additive mask that broadcasts to `shape`, cut off from every derivative."""
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.floating):
        raise TypeError(f"{name} must be boolean or floating, but was {mask.dtype}")
    if not _broadcasts(mask.shape, shape):
        raise ValueError(f"{name} must broadcast to {meaning} = {shape}, but had shape {mask.shape}")
    return jax.lax.stop_gradient(mask)


def attention_mask(mask: ArrayLike | None, batch: int, heads: int, length: int) -> jax.Array | None:
    """A boolean mask in any of its three forms, with the four axes [batch, head, query, key]."""
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, True where a query may attend, but was {mask.dtype}")
    full = (batch, heads, length, length)
    if mask.shape == (batch, length):
        return mask[:, None, None, :]
    if mask.shape == (batch, length, length):
        return mask[:, None]
    if mask.ndim == 4 and _broadcasts(mask.shape, full):
        return mask
    raise ValueError(
        f"mask must have shape [B, S] = {(batch, length)} or [B, S, S] = {(batch, length, length)}, or have 4 axes "
        f"that broadcast to [B, H, S, S] = {full}, but had shape {mask.shape}"
    )


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1]))
