"""The two halves of block-sparse attention: from queries and keys to probabilities, and from those to the output."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib.sparse.arguments import finite_scale, float_arrays, require_shape, slot_mask
from gradlib.sparse.pattern import Pattern
from gradlib.sparse.screening import screened
from gradlib.sparse.slots import Keys, SlotScores, dots, mix, softmax, softmax_gradient, spread, widen


@op("mindspore:MatmulDDS", "mindspore:MatmulDDSGrad")
def matmul_dds(
    q: ArrayLike,
    k: ArrayLike,
    local_mask: ArrayLike | None = None,
    global_mask: ArrayLike | None = None,
    *,
    block_size: int = 64,
    num_patterns: int = 4,
    global_width: int | None = None,
    scale: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Attention probabilities over each query's local and global slots, from one softmax over both.

    A query has L = `block_size` local slots, the keys of its own block, and G = S / L * `global_width` global slots,
    one stripe of every block. The stripe of its own block is both local and global, so those keys count twice unless
    `global_mask` closes them; `fixed_sparse_attention` counts each key once.

    The masks are constants, not learnable biases: their gradient is zero. A row with no open slot gives zeros.

    Args:
        q: queries, [B, H, S, D].
        k: keys, [B, H, S, D].
        local_mask: broadcasts to [B, H, S, L]. Floats are added to the scores; booleans are True where a slot is open.
        global_mask: likewise, for [B, H, S, G].
        block_size: L, which must divide S.
        num_patterns: P. Head h takes stripe h % P, counted from the end of a block.
        global_width: the keys in a stripe, W, with P * W <= L. None means L // P.
        scale: multiplies the scores before the masks are added.

    Returns:
        The local probabilities, [B, H, S, L], and the global ones, [B, H, S, G], in the dtype of `q`.

    Raises:
        ValueError: if the sizes or shapes do not fit together.
        TypeError: unless `q` and `k` share one floating dtype and each mask is boolean or floating.

    >>> import jax.numpy as jnp
    >>> from gradlib.sparse import matmul_dds
    >>> q = jnp.zeros((1, 1, 4, 8))
    >>> local, distant = matmul_dds(q, q, block_size=2, num_patterns=2)
    >>> local[0, 0, 0].tolist(), distant[0, 0, 0].tolist()
    ([0.25, 0.25], [0.25, 0.25])
    """
    q, k = float_arrays(q=q, k=k)
    require_shape("k", k, "[B, H, S, D]", q.shape)
    pattern, scale = Pattern.checked(q.shape, block_size, num_patterns, global_width), finite_scale(scale)
    local_mask = slot_mask("local_mask", local_mask, "[B, H, S, L]", (*q.shape[:3], pattern.block_size))
    global_mask = slot_mask("global_mask", global_mask, "[B, H, S, G]", (*q.shape[:3], pattern.global_slots))

    @jax.custom_vjp
    def body(q: jax.Array, k: jax.Array, masks: tuple[jax.Array | None, jax.Array | None]) -> SlotScores:
        return softmax(dots(scale * q, Keys(k, pattern.stripes(k)), pattern.block_size), *masks)

    def forward(p: SlotScores, q: jax.Array, k: jax.Array, masks: object) -> tuple[jax.Array, jax.Array, SlotScores]:
        return q, k, p

    def backward(saved: tuple[jax.Array, jax.Array, SlotScores], dp: SlotScores) -> tuple[jax.Array, jax.Array, None]:
        q, k, p = saved
        dz = softmax_gradient(p, dp)
        dk = spread(dz, q)
        return scale * mix(dz, Keys(k, pattern.stripes(k))), scale * (dk.own + pattern.unstripe(dk.stripes)), None

    q, k, lost = screened(pattern, SlotScores(_is_open(local_mask), _is_open(global_mask)), q, k)
    p = apply(body, widen(q), widen(k), (local_mask, global_mask), forward=forward, backward=backward)
    return p.local.astype(q.dtype) + lost, p.distant.astype(q.dtype) + lost


@op("mindspore:DSDMatmul", "mindspore:DSDGrad")
def dsd_matmul(
    local_prob: ArrayLike,
    global_prob: ArrayLike,
    v: ArrayLike,
    *,
    block_size: int = 64,
    num_patterns: int = 4,
    global_width: int | None = None,
) -> jax.Array:
    """The weighted sum of the values in each query's local and global slots.

    The weights need not be normalised. The slots and the three sizes are those of `matmul_dds`.

    Args:
        local_prob: weights of the local slots, [B, H, S, L].
        global_prob: weights of the global slots, [B, H, S, G].
        v: values, [B, H, S, Dv].
        block_size: L, which must divide S.
        num_patterns: P. Head h takes stripe h % P, counted from the end of a block.
        global_width: the keys in a stripe, W, with P * W <= L. None means L // P.

    Returns:
        [B, H, S, Dv], in the dtype of `v`.

    Raises:
        ValueError: if the sizes or shapes do not fit together.
        TypeError: unless the arrays share one floating dtype.
    """
    local_prob, global_prob, v = float_arrays(local_prob=local_prob, global_prob=global_prob, v=v)
    pattern = Pattern.checked(v.shape, block_size, num_patterns, global_width)
    require_shape("local_prob", local_prob, "[B, H, S, L]", (*v.shape[:3], pattern.block_size))
    require_shape("global_prob", global_prob, "[B, H, S, G]", (*v.shape[:3], pattern.global_slots))

    @jax.custom_vjp
    def body(p: SlotScores, v: jax.Array) -> jax.Array:
        return mix(p, Keys(v, pattern.stripes(v)))

    def forward(out: jax.Array, p: SlotScores, v: jax.Array) -> tuple[SlotScores, jax.Array]:
        return p, v

    def backward(saved: tuple[SlotScores, jax.Array], g: jax.Array) -> tuple[SlotScores, jax.Array]:
        p, v = saved
        dv = spread(p, g)
        return dots(g, Keys(v, pattern.stripes(v)), pattern.block_size), dv.own + pattern.unstripe(dv.stripes)

    weights = SlotScores(widen(local_prob), widen(global_prob))
    return apply(body, weights, widen(v), forward=forward, backward=backward).astype(v.dtype)


def _is_open(mask: jax.Array | None) -> jax.Array:
    if mask is None:
        return jnp.ones((), bool)
    return mask if mask.dtype == bool else mask != -jnp.inf
