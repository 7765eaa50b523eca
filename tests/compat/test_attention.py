"""MindSpore's layouts are written here index by index, where the library reshapes and transposes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import compat, sparse
from tests.quick import quick_jit
from tests.sparse.oracle import Sizes, assert_same_derivatives, dense_probabilities, normals

B, H, S, D, L, G = 2, 5, 128, 32, 64, 32
SIZES = Sizes(H, S, L, patterns=4, width=16)


def tiled(layout, x):
    b, h, i, c = np.indices(x.shape)
    t, e, n, r = b * S + i, h * D + c, i // L, i % L
    index = {
        "query": (e // 16, t // 16, t % 16, e % 16),
        "value": (t // 16, e // 16, e % 16, t % 16),
        "local_mask": ((n * L + c) // 16, (b * L + r) // 16, r % 16, c % 16),
        "global_mask": ((b * G + c) // 16, i // 16, i % 16, c % 16),
        "weights": (b, h, n, c // 16, r // 16, r % 16, c % 16),
        "output": (b, h, c // 16, i // 16, i % 16, c % 16),
    }[layout]
    result = np.full([axis.max() + 1 for axis in index], np.nan)
    result[index] = x
    return result


def with_gradients(f, args, cotangent):
    def run(args, cotangent):
        out, pull = jax.vjp(f, *args)
        return jax.tree.leaves((out, pull(cotangent)))

    return quick_jit(run)(args, cotangent)


def test_matmul_dds_and_its_gradients_in_tiles():
    q, k, local, distant = normals(0, *[(B, H, S, D)] * 2, (B, 1, S, L), (B, 1, S, G))
    g = normals(1, (B, H, S, L), (B, H, S, G))
    want = with_gradients(lambda q, k: sparse.matmul_dds(q, k, local, distant), (q, k), g)
    masks = tiled("local_mask", local), tiled("global_mask", distant)
    got = with_gradients(
        lambda q, k: compat.matmul_dds(q, k, *masks, bs=B, heads=H),
        (tiled("query", q), tiled("query", k)),
        tuple(tiled("weights", x) for x in g),
    )
    for layout, a, b in zip(["weights", "weights", "query", "query"], got, want, strict=True):
        np.testing.assert_allclose(a, tiled(layout, b), rtol=0, atol=1e-12, equal_nan=False)


def test_dsd_matmul_and_its_gradients_in_tiles():
    *args, g = normals(0, (B, H, S, L), (B, H, S, G), (B, H, S, D), (B, H, S, D))
    layouts = ["weights", "weights", "value"]
    want = with_gradients(sparse.dsd_matmul, args, g)
    got = with_gradients(compat.dsd_matmul, list(map(tiled, layouts, args)), tiled("output", g))
    for layout, a, b in zip(["output", *layouts], got, want, strict=True):
        np.testing.assert_allclose(a, tiled(layout, b), rtol=0, atol=1e-12, equal_nan=False)


def test_the_layer_keeps_mindspores_scale_and_masking():
    depth = 2
    real = np.ones((B, S))
    real[0, 40:], real[1, :3] = 0, 0
    mask = np.zeros((B, S, S))  # only the last row counts
    mask[:, -1] = real
    i, j = np.indices((S, S))
    within = (i // L == j // L) & (j <= i) & (real[:, None, :, None] * real[:, None, None, :] == 1)
    bias = np.where(within | (SIZES.visible(causal=False) & (j // L < i // L)), 0, -np.inf)

    def dense(*args):
        q, k, v = (x.reshape(B, S, H, depth).swapaxes(1, 2) for x in args)
        return (dense_probabilities(q, k, bias, 1 / depth) @ v).swapaxes(1, 2).reshape(B, S, H * depth)

    assert_same_derivatives(
        lambda *args: compat.fixed_sparse_attention(*args, mask, num_heads=H),
        dense,
        normals(0, *[(B, S, H * depth)] * 3),
    )


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float16])
def test_the_layer_takes_any_real_mask_with_half_precision(dtype):
    x = jnp.ones((1, 64, 4), jnp.float16)
    mask = np.broadcast_to(np.arange(64) < 10, (1, 64, 64)).astype(dtype)
    out = quick_jit(lambda mask: compat.fixed_sparse_attention(x, x, x, mask, num_heads=2))(mask)
    assert out.dtype == np.float16
    np.testing.assert_array_equal(out[0, :, 0], np.arange(64) < 10)


def zeros(*shape, dtype=np.float32):
    return np.zeros((*shape, 16, 16), dtype)


Q, W1, W2, V, TOKENS = zeros(2, 4), zeros(1, 2, 1, 4, 4), zeros(1, 2, 1, 1, 4), zeros(4, 2), np.zeros((1, 64, 6))
MASK = np.ones((1, 64, 64))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: compat.matmul_dds(Q, Q, None, None, bs=2, heads=2), ValueError, "q must have shape"),
        (lambda: compat.matmul_dds(Q, Q, None, None, bs=1, heads=3), ValueError, "q must have shape"),
        (lambda: compat.matmul_dds(Q, Q, None, None, bs=0, heads=1), ValueError, "bs must be 1 or more"),
        (lambda: compat.matmul_dds(Q, V, None, None, bs=1, heads=2), ValueError, "k must have shape"),
        (lambda: compat.matmul_dds(Q, Q, zeros(2, 8), None, bs=1, heads=2), ValueError, "local_mask must have shape"),
        (lambda: compat.matmul_dds(Q, Q, None, zeros(4, 1), bs=1, heads=2), ValueError, "global_mask must have shape"),
        (lambda: compat.matmul_dds(Q, Q, zeros(4, 4, dtype=int), None, bs=1, heads=2), TypeError, "local_mask"),
        (lambda: compat.dsd_matmul(Q, W2, V), ValueError, "w1 must have shape"),
        (lambda: compat.dsd_matmul(W1, W1, V), ValueError, "w2 must have shape"),
        (lambda: compat.dsd_matmul(W1, W2, Q), ValueError, "v must have shape"),
        (lambda: compat.dsd_matmul(W1, W2, V.astype("float16")), TypeError, "w1, w2, v must share one floating"),
        (lambda: compat.fixed_sparse_attention(*[TOKENS] * 3, MASK, num_heads=4), ValueError, "q must have shape"),
        (lambda: compat.fixed_sparse_attention(*[TOKENS[:, :32]] * 3, MASK, num_heads=2), ValueError, "multiple of 64"),
        (lambda: compat.fixed_sparse_attention(TOKENS, TOKENS, MASK, MASK, num_heads=2), ValueError, "v must have"),
        (lambda: compat.fixed_sparse_attention(*[TOKENS] * 3, MASK[0], num_heads=2), ValueError, "attention_mask"),
        (lambda: compat.fixed_sparse_attention(*[TOKENS] * 3, MASK + 0j, num_heads=2), TypeError, "must be real"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)
