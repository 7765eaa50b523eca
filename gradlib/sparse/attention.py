"""Block-sparse attention as one op."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import one_of
from gradlib.sparse.arguments import attention_mask, finite_scale, float_arrays, require_shape
from gradlib.sparse.pattern import Pattern
from gradlib.sparse.screening import screened
from gradlib.sparse.slots import Keys, SlotScores, dots, mix, softmax, softmax_gradient, spread, widen

_MOST_BANDS = 4
_FEWEST_ROWS_IN_A_BAND = 256


@op("mindspore:FixedSparseAttention")
def fixed_sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = True,
    block_size: int = 64,
    num_patterns: int = 4,
    global_width: int | None = None,
    scale: float | None = None,
) -> jax.Array:
    """Attention in which each query sees its own block, and one stripe of keys from every other block.

    This is `dsd_matmul` of `matmul_dds`, with each key counted once and no rounding in between. A query that may
    attend to nothing gives zeros, and NaN behind the mask reaches no result or gradient. No S x S array is built.
    The stripe depends on a head's index in the array given
    here, so under `shard_map` over heads each shard must hold a multiple of `num_patterns`.

    Args:
        q: queries, [B, H, S, D].
        k: keys, [B, H, S, D].
        v: values, [B, H, S, Dv].
        mask: boolean, True where a query may attend. It is [B, S] for valid keys, or [B, S, S], or has 4 axes that
            broadcast to [B, H, S, S].
        causal: whether a query is kept from the keys after it.
        block_size: L, which must divide S.
        num_patterns: P. Head h takes stripe h % P, counted from the end of a block.
        global_width: the keys in a stripe, W, with P * W <= L. None means L // P.
        scale: multiplies the scores. None means 1 / sqrt(D).

    Returns:
        [B, H, S, Dv], in the dtype of `v`.

    Raises:
        ValueError: if the sizes or shapes do not fit together.
        TypeError: unless `q`, `k` and `v` share one floating dtype and `mask` is boolean.

    >>> import jax.numpy as jnp
    >>> from gradlib.sparse import fixed_sparse_attention
    >>> v = jnp.array([1.0, 2.0, 4.0, 9.0]).reshape(1, 1, 4, 1)
    >>> fixed_sparse_attention(0 * v, 0 * v, v, block_size=2, num_patterns=2).ravel().tolist()
    [1.0, 1.5, 3.0, 5.0]
    """
    q, k, v = float_arrays(q=q, k=k, v=v)
    require_shape("k", k, "[B, H, S, D]", q.shape)
    require_shape("v", v, "[B, H, S, Dv]", (*q.shape[:3], v.shape[3]))
    pattern = Pattern.checked(q.shape, block_size, num_patterns, global_width)
    factor = max(q.shape[3], 1) ** -0.5 if scale is None else finite_scale(scale)
    mask = attention_mask(mask, *q.shape[:3])
    causal = bool(one_of("causal", causal, (True, False)))
    bands = _bands(pattern, causal)

    def probabilities(q: jax.Array, k: jax.Array, mask: jax.Array | None) -> list[SlotScores]:
        local, distant = pattern.slot_masks(mask, causal)
        return [
            softmax(
                dots(factor * q[:, :, band.rows], band.keys(k, pattern), pattern.block_size),
                local[:, :, band.rows],
                distant[:, :, band.rows, : band.global_slots],
            )
            for band in bands
        ]

    @jax.custom_vjp
    def body(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> jax.Array:
        return jnp.concatenate([mix(p, band.keys(v, pattern)) for band, p in zip(bands, probabilities(q, k, mask))], 2)

    def forward(out: jax.Array, *args: jax.Array) -> tuple[jax.Array, ...]:
        return args  # the probabilities are far larger; within one jit, XLA reuses them all the same

    def backward(saved: tuple[jax.Array, ...], g: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
        q, k, v, mask = saved
        dq, dk, dv = [], [], []
        for band, p in zip(bands, probabilities(q, k, mask)):
            dz = softmax_gradient(p, dots(g[:, :, band.rows], band.keys(v, pattern), pattern.block_size))
            dq.append(mix(dz, band.keys(k, pattern)))
            dk.append(spread(dz, q[:, :, band.rows]))
            dv.append(spread(p, g[:, :, band.rows]))
        return factor * jnp.concatenate(dq, 2), factor * _joined(dk, pattern), _joined(dv, pattern), None

    q, k, v, lost = screened(pattern, SlotScores(*pattern.slot_masks(mask, causal)), q, k, v)
    return apply(body, widen(q), widen(k), widen(v), mask, forward=forward, backward=backward).astype(v.dtype) + lost


class _Band(NamedTuple):
    """A run of whole blocks of queries, and how many global slots they can reach."""

    rows: slice
    global_slots: int

    def keys(self, x: jax.Array, pattern: Pattern) -> Keys:
        return Keys(x[:, :, self.rows], pattern.stripes(x)[:, :, : self.global_slots])


def _bands(pattern: Pattern, causal: bool) -> list[_Band]:
    """Under a causal mask, early queries cannot reach later stripes, so a few bands skip much of the work."""
    count = min(_MOST_BANDS, pattern.blocks, pattern.length // _FEWEST_ROWS_IN_A_BAND)
    if not causal or count <= 1:
        return [_Band(slice(None), pattern.global_slots)]
    edges = [pattern.blocks * i // count for i in range(count + 1)]
    return [
        _Band(slice(start * pattern.block_size, stop * pattern.block_size), stop * pattern.width)
        for start, stop in itertools.pairwise(edges)
    ]


def _joined(parts: list[Keys], pattern: Pattern) -> jax.Array:
    """One [B, H, S, D] gradient from those of each band's keys."""
    stripes = [
        jnp.pad(part.stripes, [(0, 0), (0, 0), (0, pattern.global_slots - part.stripes.shape[2]), (0, 0)])
        for part in parts
    ]
    return jnp.concatenate([part.own for part in parts], 2) + pattern.unstripe(sum(stripes[1:], stripes[0]))
