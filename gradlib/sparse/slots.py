"""Products and the softmax over a query's slots. These are plain `jax.numpy`, so backward rules may call them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


class SlotScores(NamedTuple):
    """One number for each query and slot."""

    local: jax.Array  # [B, H, R, L]
    distant: jax.Array  # [B, H, R, G]


class Keys(NamedTuple):
    """Keys or values, as R queries see them."""

    own: jax.Array  # [B, H, R, D]: the rows of the queries' own blocks
    stripes: jax.Array  # [B, H, G, D]


def widen(x: jax.Array) -> jax.Array:
    """`x` in the dtype that sums are taken in."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def dots(rows: jax.Array, keys: Keys, block_size: int) -> SlotScores:
    """The inner product of each row with the key in each of its slots."""
    local = _einsum("bhnid,bhncd->bhnic", _in_blocks(rows, block_size), _in_blocks(keys.own, block_size))
    return SlotScores(local.reshape(*rows.shape[:3], block_size), _einsum("bhid,bhgd->bhig", rows, keys.stripes))


def mix(weights: SlotScores, keys: Keys) -> jax.Array:
    """For each row, the weighted sum of the keys in its slots."""
    block_size = weights.local.shape[3]
    local = _einsum("bhnic,bhncd->bhnid", _in_blocks(weights.local, block_size), _in_blocks(keys.own, block_size))
    return local.reshape(keys.own.shape) + _einsum("bhig,bhgd->bhid", weights.distant, keys.stripes)


def spread(weights: SlotScores, rows: jax.Array) -> Keys:
    """For each key, the weighted sum of the rows that see it: the transpose of `mix`."""
    block_size = weights.local.shape[3]
    own = _einsum("bhnic,bhnid->bhncd", _in_blocks(weights.local, block_size), _in_blocks(rows, block_size))
    return Keys(own.reshape(rows.shape), _einsum("bhig,bhid->bhgd", weights.distant, rows))


def softmax(scores: SlotScores, local_mask: jax.Array | None, global_mask: jax.Array | None) -> SlotScores:
    """One softmax over both kinds of slot. A row with no open slot gives zeros, and so do all its derivatives."""
    masked = _masked(scores.local, local_mask), _masked(scores.distant, global_mask)
    largest = jnp.maximum(*(jax.lax.stop_gradient(z).max(-1, keepdims=True, initial=-jnp.inf) for z in masked))
    closed = largest == -jnp.inf
    weights = SlotScores(*(jnp.exp(z - jnp.where(closed, 0, largest)) for z in masked))
    share = 1 / jnp.where(closed, 1, _row_sums(*weights))
    return SlotScores(*(w * share for w in weights))


def softmax_gradient(p: SlotScores, dp: SlotScores) -> SlotScores:
    """The gradient of the scores, from the probabilities and their gradient."""
    mean = _row_sums(p.local * dp.local, p.distant * dp.distant)
    return SlotScores(p.local * (dp.local - mean), p.distant * (dp.distant - mean))


def _masked(scores: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is None:
        return scores
    mask = jnp.expand_dims(mask, range(scores.ndim - mask.ndim))
    return jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)


def _row_sums(local: jax.Array, distant: jax.Array) -> jax.Array:
    return local.sum(-1, keepdims=True) + distant.sum(-1, keepdims=True)


def _in_blocks(x: jax.Array, block_size: int) -> jax.Array:
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, heads, rows // block_size, block_size, columns)
