import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import gradlib
from gradlib.sparse import attention, fixed_sparse_attention
from tests.quick import quick_jit
from tests.sparse.oracle import Sizes, assert_same_derivatives, dense_attention, derivatives, normals

SIZES = Sizes(heads=3, length=15, block=5, patterns=2, width=2)


def inputs(sizes, batch=2, depth=3):
    lead = (batch, sizes.heads, sizes.length)
    return normals(0, (*lead, depth), (*lead, depth), (*lead, 2))


def pair(sizes, mask, causal, scale=None):
    """Our op and the dense oracle."""
    allowed = sizes.visible(causal)
    if mask is not None:
        allowed = allowed & {2: mask[:, None, None], 3: mask[:, None], 4: mask}[mask.ndim]
    return (
        lambda q, k, v: fixed_sparse_attention(q, k, v, mask, causal=causal, scale=scale, **sizes.keywords),
        lambda q, k, v: dense_attention(q, k, v, allowed, q.shape[3] ** -0.5 if scale is None else scale),
    )


def random_mask(*shape):
    return np.random.default_rng(1).random(shape) < 0.6


def test_hand_check():
    v = np.broadcast_to(np.array([1.0, 2, 4, 8])[:, None], (1, 2, 4, 1))
    out = quick_jit(lambda v: fixed_sparse_attention(0 * v, 0 * v, v, block_size=2, num_patterns=2))(v)
    np.testing.assert_allclose(out[0, :, :, 0], [[1, 1.5, 3, 14 / 3], [1, 1.5, 2.5, 13 / 3]], rtol=1e-15)


@pytest.mark.parametrize("causal", [True, False])
def test_two_orders_match_dense_attention_under_a_random_mask(causal):
    mask = random_mask(2, 3, 15, 15)
    mask[0, :, 7] = False
    assert_same_derivatives(*pair(SIZES, mask, causal, scale=0.7), inputs(SIZES))


@pytest.mark.parametrize(
    "shape", [(2, 15), (2, 15, 15), (1, 1, 1, 1), (1, 3, 1, 15), (2, 1, 15, 1), (1, 1, 15, 15)], ids=str
)
def test_every_form_of_mask(shape):
    ours, dense = pair(SIZES, random_mask(*shape), causal=False)
    got, want = quick_jit(lambda *args: (ours(*args), dense(*args)))(*inputs(SIZES))
    assert np.any(want)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-10)


@st.composite
def valid_sizes(draw):
    patterns, width = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    block = patterns * width + draw(st.integers(0, 2))
    return Sizes(draw(st.integers(1, 6)), block * draw(st.integers(1, 4)), block, patterns, width)


@pytest.mark.slow
@settings(max_examples=6)
@given(valid_sizes(), st.booleans())
def test_any_valid_sizes(sizes, causal):
    assert_same_derivatives(*pair(sizes, random_mask(2, sizes.length, sizes.length), causal), inputs(sizes), order=1)


@pytest.mark.slow
def test_default_sizes_at_a_length_that_is_cut_into_uneven_bands():
    sizes = Sizes(heads=2, length=576, block=64, patterns=4, width=16)
    _, dense = pair(sizes, None, causal=True)
    assert_same_derivatives(fixed_sparse_attention, dense, inputs(sizes, batch=1), order=1)


def test_bands_keep_second_derivatives_and_masks(monkeypatch):
    monkeypatch.setattr(attention, "_FEWEST_ROWS_IN_A_BAND", 7)
    assert_same_derivatives(*pair(SIZES, random_mask(2, 15, 15), causal=True), inputs(SIZES))


def test_a_closed_row_is_zero_up_to_the_third_order():
    sizes = Sizes(heads=1, length=4, block=2, patterns=2, width=1)
    mask = np.ones((1, 4, 4), bool)
    mask[:, 2] = False
    ours, _ = pair(sizes, mask, causal=False)

    def gradient(args):
        return jax.grad(lambda args: (ours(*args)[:, :, 2] * 3).sum())(args)

    def second(args):
        return jax.jvp(gradient, (args,), (args,))

    def all_orders(args):
        return ours(*args)[:, :, 2], jax.jvp(second, (args,), (args,))

    for array in jax.tree.leaves(quick_jit(all_orders)(inputs(sizes, batch=1))):
        np.testing.assert_array_equal(array, 0)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_with_scores_far_beyond_its_range(dtype):
    q, k, v = inputs(SIZES)
    # Every score is near 1e5, where float16 overflows, and they differ by a few units, which bfloat16 would lose.
    q, k = np.round(q), np.round(k)
    q[..., 0] = k[..., 0] = 320
    args = tuple(jnp.asarray(x, dtype) for x in (q, k, v))
    ours, dense = pair(SIZES, None, causal=True, scale=1.0)
    got = quick_jit(lambda args: derivatives(ours, args, order=1))(args)
    want = quick_jit(lambda args: derivatives(dense, args, order=1))(tuple(np.asarray(x, float) for x in args))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == dtype
        np.testing.assert_allclose(np.asarray(a, float), b, rtol=0, atol=4 * float(jnp.finfo(dtype).eps) * abs(b).max())


@pytest.mark.parametrize("causal", [True, False])
def test_no_array_is_as_large_as_the_square_of_the_length(causal):
    length = 2048
    x, valid = jax.ShapeDtypeStruct((1, 1, length, 8), "float32"), jax.ShapeDtypeStruct((1, length), bool)

    def second_order(x, valid):
        return gradlib.hvp(lambda x: fixed_sparse_attention(x, x, x, valid, causal=causal).sum(), x, x)

    def largest(jaxpr):
        inner = [largest(j) for equation in jaxpr.eqns for j in jaxprs_in_params(equation.params)]
        return max([0, *inner, *(v.aval.size for equation in jaxpr.eqns for v in equation.outvars)])

    assert length * 64 < largest(jax.make_jaxpr(second_order)(x, valid).jaxpr) <= length * length // 4


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_batch_and_heads_stay_sharded(axis_type):
    sizes = SIZES._replace(heads=6)
    ours, dense = pair(sizes, None, causal=True)
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), axis_types=(axis_type,) * 2)
    args = inputs(sizes)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(args, NamedSharding(mesh, PartitionSpec("batch", "heads")))
        compiled = quick_jit(lambda args: derivatives(ours, args, order=1)).lower(sharded).compile()
        got = compiled(sharded)
    assert "all-gather" not in compiled.as_text()
    want = quick_jit(lambda args: derivatives(dense, args, order=1))(args)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10)


@pytest.mark.filterwarnings("error")
def test_without_x64():
    ours, dense = pair(SIZES, random_mask(2, 15), causal=True)
    want = quick_jit(dense)(*inputs(SIZES))
    with jax.enable_x64(False):
        got = quick_jit(ours)(*inputs(SIZES))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-6)
