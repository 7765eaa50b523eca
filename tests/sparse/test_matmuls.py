import jax
import jax.numpy as jnp
import numpy as np

from gradlib.sparse import dsd_matmul, matmul_dds
from tests.quick import quick_jit
from tests.sparse.oracle import Sizes, assert_same_derivatives, dense_probabilities, normals

SIZES = Sizes(heads=4, length=14, block=7, patterns=3, width=2)
LOCAL, GLOBAL, ROWS = (2, 4, 14, 7), (2, 4, 14, 4), (2, 4, 14, 3)


def test_hand_check_counts_the_own_stripe_twice():
    def both(v):
        sizes = {"block_size": 2, "num_patterns": 2}
        return dsd_matmul(*matmul_dds(0 * v, 0 * v, **sizes), v, **sizes)

    out = quick_jit(both)(np.broadcast_to(np.array([1.0, 2, 4, 8])[:, None], (1, 2, 4, 1)))
    np.testing.assert_array_equal(out[0, :, :, 0], [[3.25, 3.25, 5.5, 5.5], [2, 2, 4.25, 4.25]])


def test_probabilities_match_dense_under_an_additive_and_a_boolean_mask():
    bias, draw = normals(1, (2, 1, 14, 7), (14, 4))
    bias[bias < -0.5] = -np.inf
    is_open = draw > -0.5
    bias[1, 0, 3], is_open[3] = -np.inf, False
    slots = np.broadcast_to(bias, LOCAL), np.broadcast_to(np.where(is_open, 0, -np.inf), GLOBAL)
    dense_bias = np.logaddexp(*quick_jit(lambda slots: SIZES.scatter(*slots, -np.inf))(slots))

    assert_same_derivatives(
        lambda q, k: sum(SIZES.scatter(*matmul_dds(q, k, bias, is_open, scale=0.3, **SIZES.keywords), 0)),
        lambda q, k: dense_probabilities(q, k, dense_bias, 0.3),
        normals(0, ROWS, ROWS),
    )


def test_dsd_matmul_takes_any_weights():
    assert_same_derivatives(
        lambda *args: dsd_matmul(*args, **SIZES.keywords),
        lambda local, distant, v: sum(SIZES.scatter(local, distant, 0)) @ v,
        normals(0, LOCAL, GLOBAL, ROWS),
    )


def test_masks_are_constants_at_the_first_and_second_order():
    def loss(q, masks):
        return sum((p**3).sum() for p in matmul_dds(q, q, *masks, **SIZES.keywords))

    def orders(q, masks):
        return jax.grad(loss, 1)(q, masks), jax.grad(lambda masks: jax.grad(loss)(q, masks).sum())(masks)

    q, *masks = normals(0, ROWS, LOCAL, GLOBAL)
    for gradient in jax.tree.leaves(quick_jit(orders)(q, masks)):
        np.testing.assert_array_equal(gradient, 0)


def test_a_finite_mask_is_a_plain_addend_in_half_precision():
    q = jnp.asarray(normals(0, ROWS)[0], jnp.float16)
    run = quick_jit(lambda mask: matmul_dds(q, q, mask, mask, **SIZES.keywords))
    for shifted, plain in zip(run(np.float32(-10000)), run(np.float32(0))):
        assert shifted.dtype == np.float16
        np.testing.assert_allclose(shifted, plain, atol=1e-3)
