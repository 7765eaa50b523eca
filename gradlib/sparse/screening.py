"""Keeps NaN and infinity in closed slots out of attention, where a weight of zero would not stop them."""

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core.rules import vary_alike
from gradlib.sparse.pattern import Pattern
from gradlib.sparse.slots import Keys, SlotScores, dots


def screened(pattern: Pattern, is_open: SlotScores, q: jax.Array, *keys: jax.Array) -> list[jax.Array]:
    """`q` and each of `keys` with zeros for what is not finite; and a term [B, H, S, 1] for each query's result.

    That is NaN if the query meets such a number in a slot that `is_open`, and otherwise zero.
    """
    is_bad = [~jnp.isfinite(x).all(-1, keepdims=True) for x in (q, *keys)]
    bad_query, bad_key, is_open = vary_alike((is_bad[0], jnp.stack(is_bad[1:]).any(0), is_open))

    def reached() -> jax.Array:
        masks = (jnp.expand_dims(mask, range(4 - mask.ndim)) for mask in is_open)
        flags = bad_key.astype(np.float32)
        in_slots = dots(jnp.ones_like(flags), Keys(flags, pattern.stripes(flags)), pattern.block_size)
        local, distant = ((mask & (bad_query | (bad > 0))).any(-1, keepdims=True) for mask, bad in zip(masks, in_slots))
        return local | distant

    is_lost = jax.lax.cond((bad_query | bad_key).any(), reached, lambda: bad_query)
    return [*(jnp.where(jnp.isfinite(x), x, 0) for x in (q, *keys)), jnp.where(is_lost, np.nan, 0).astype(q.dtype)]
