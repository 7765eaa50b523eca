"""MindSpore's sparse attention ops and layer. They change layouts around `gradlib.sparse`, which holds the rules."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradlib import sparse
from gradlib._core import op
from gradlib._core.arguments import static_int
from gradlib.compat import tiles
from gradlib.compat.tiles import BLOCK_SIZE, GLOBAL_WIDTH, NUM_PATTERNS
from gradlib.sparse.arguments import float_arrays, require_shape
from gradlib.sparse.pattern import Pattern
from gradlib.sparse.slots import widen

_SIZES: dict[str, Any] = {"block_size": BLOCK_SIZE, "num_patterns": NUM_PATTERNS, "global_width": GLOBAL_WIDTH}
_MASKED = -10000.0


@op("mindspore:MatmulDDS", "mindspore:MatmulDDSGrad")
def matmul_dds(
    q: ArrayLike, k: ArrayLike, local_mask: ArrayLike | None, global_mask: ArrayLike | None, *, bs: int, heads: int
) -> tuple[jax.Array, jax.Array]:
    """`sparse.matmul_dds` in MindSpore's tiled layouts, with blocks of 64 and no scaling.

    S is any multiple of 64, and D of 16. The masks are shared by the heads and get a zero gradient. The gradient of
    `k` has the layout of `k`, not the transposed one of MindSpore's kernel.

    Args:
        q: (H·D/16, B·S/16, 16, 16).
        k: like `q`.
        local_mask: (S/16, B·4, 16, 16), added to the scores. Booleans are True where a slot is open.
        global_mask: (B·S/64, S/16, 16, 16), likewise.
        bs: the batch size, B.
        heads: H.

    Returns:
        The local probabilities, (B, H, S/64, 4, 4, 16, 16), and the global ones, (B, H, S/64, S/64, 4, 16, 16).

    Raises:
        ValueError: if the shapes do not fit together.
        TypeError: unless `q` and `k` share one floating dtype and each mask is boolean or floating.
    """
    batch, heads = static_int("bs", bs, minimum=1), static_int("heads", heads, minimum=1)
    require_shape("k", jnp.asarray(k), "of q", jnp.shape(q))
    q, k = tiles.untile_queries("q", q, batch, heads), tiles.untile_queries("k", k, batch, heads)
    if local_mask is not None:
        local_mask = tiles.untile_local_mask(local_mask, batch, q.shape[2])
    if global_mask is not None:
        global_mask = tiles.untile_global_mask(global_mask, batch, q.shape[2])
    local, distant = sparse.matmul_dds(q, k, local_mask, global_mask, **_SIZES)
    return tiles.tile_weights(local), tiles.tile_weights(distant)


@op("mindspore:DSDMatmul", "mindspore:DSDGrad")
def dsd_matmul(w1: ArrayLike, w2: ArrayLike, v: ArrayLike) -> jax.Array:
    """`sparse.dsd_matmul` in MindSpore's tiled layouts, with blocks of 64.

    Args:
        w1: local weights, (B, H, S/64, 4, 4, 16, 16).
        w2: global weights, (B, H, S/64, S/64, 4, 16, 16).
        v: (B·S/16, H·D/16, 16, 16).

    Returns:
        (B, H, D/16, S/16, 16, 16).

    Raises:
        ValueError: if the shapes do not fit together.
        TypeError: unless the arrays share one floating dtype.
    """
    local, distant = tiles.untile_weights(w1, w2)
    local, distant, v = float_arrays(w1=local, w2=distant, v=tiles.untile_values(v, *local.shape[:3]))
    return tiles.tile_output(sparse.dsd_matmul(local, distant, v, **_SIZES))


@op("mindspore:FixedSparseAttention")
def fixed_sparse_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, attention_mask: ArrayLike, *, num_heads: int
) -> jax.Array:
    """MindSpore's FixedSparseAttention layer, with its scaling and its way of masking.

    The layer is always causal, and scales the scores by 1/D, not 1/sqrt(D). It reads only the last row of the mask,
    and applies that within blocks alone, so padded keys stay visible from later blocks. A query with nothing to
    attend to gives zeros. New code is better served by `sparse.fixed_sparse_attention`.

    Args:
        q: [B, S, H·D], with S a multiple of 64.
        k: like `q`.
        v: like `q`.
        attention_mask: [B, S, S], whose last row is 1 for a real token and 0 for padding. Its gradient is zero.
        num_heads: H.

    Returns:
        [B, S, H·D].

    Raises:
        ValueError: if the shapes do not fit together.
        TypeError: unless `q`, `k` and `v` share one floating dtype and the mask is real.
    """
    heads = static_int("num_heads", num_heads, minimum=1)
    shape = jnp.shape(q)
    if len(shape) != 3 or shape[1] % BLOCK_SIZE or shape[2] % heads:
        raise ValueError(f"q must have shape [B, S, H·D] with S a multiple of 64 and H = {heads}, but had {shape}")
    batch, length, depth = shape[0], shape[1], shape[2] // heads
    mask = jnp.asarray(attention_mask)
    require_shape("attention_mask", mask, "[B, S, S]", (batch, length, length))
    if jnp.iscomplexobj(mask):
        raise TypeError(f"attention_mask must be real, but was {mask.dtype}")

    def split_heads(name: str, x: ArrayLike) -> jax.Array:
        require_shape(name, x := jnp.asarray(x), "[B, S, H·D]", shape)
        return x.reshape(batch, length, heads, depth).swapaxes(1, 2)

    q, k, v = float_arrays(q=split_heads("q", q), k=split_heads("k", k), v=split_heads("v", v))
    real = mask[:, -1:].reshape(batch, length).astype(widen(q).dtype)
    p = sparse.matmul_dds(widen(q), widen(k), *_layer_masks(real), scale=1 / max(depth, 1), **_SIZES)
    return sparse.dsd_matmul(*p, widen(v), **_SIZES).astype(v.dtype).swapaxes(1, 2).reshape(shape)


def _layer_masks(real: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The layer's local and global masks, from [B, S] flags of real tokens."""
    batch, length = real.shape
    not_ahead, earlier_block = Pattern(1, length, BLOCK_SIZE, NUM_PATTERNS, GLOBAL_WIDTH).slot_masks(None, causal=True)
    blocks = real.reshape(batch, length // BLOCK_SIZE, BLOCK_SIZE)
    both_real = (blocks[..., :, None] * blocks[..., None, :]).reshape(batch, 1, length, BLOCK_SIZE)
    local = _MASKED * (1 - jnp.where(not_ahead, both_real, 0))
    # A softmax would cancel a finite penalty that a whole row shares, and let that row see the future.
    return jnp.where(local <= _MASKED, -jnp.inf, local), earlier_block
