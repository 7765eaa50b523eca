"""Kinks at higher orders, dtypes, and values that could wrap, overflow or leak."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import gradlib
from gradlib import array
from tests.quick import quick_jit


def three_orders(f, x):
    second = jax.hessian(f)
    return quick_jit(lambda x: (jax.grad(f)(x), second(x), jax.jacrev(jax.grad(f))(x), jax.jacrev(second)(x)))(x)


@pytest.mark.parametrize(
    ("op", "shares"),
    [
        (lambda x: array.tensor_scatter_max(x[:1], [[0], [0]], x[1:]), [1 / 3, 1 / 3, 1 / 3]),
        (lambda x: array.tensor_scatter_min(x[:1], [[0], [0]], x[1:] + np.array([0, 1])), [1 / 2, 1 / 2, 0]),
        (lambda x: array.tensor_scatter_update(x[:1], [[0], [0]], x[1:]), [0, 0, 1]),
        (lambda x: array.quantize_and_dequantize(3 * x[:1], 0, x[1], False, 1, True), [3, 0, 0]),
    ],
    ids=["max", "min", "update", "clipped"],
)
def test_every_order_follows_the_choice_at_a_kink(op, shares):
    """Each op gives 2 here, and must act like the linear function with the slopes `shares`."""
    first, by_forward, by_reverse, third = three_orders(lambda x: (op(x) ** 3).sum(), np.full(3, 2.0))
    assert_allclose(first, 12 * np.array(shares))
    assert_allclose(by_forward, 12 * np.outer(shares, shares))
    assert_allclose(by_reverse, by_forward)
    assert_allclose(third, 6 * np.einsum("i,j,k", shares, shares, shares))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: array.quantize_and_dequantize(x, 0, 2, False, 1),
        lambda x: jax.vmap(gradlib.math.maximum, (0, None))(x[None], 2.0)[0],
        gradlib.custom_op(jnp.round, backward=lambda _, g: (g,)),
    ],
    ids=["quantize", "maximum under vmap", "custom_op"],
)
def test_higher_orders_follow_the_rule_inside_scan(op):
    def f(x):
        return jax.lax.scan(lambda c, _: (op(c), None), x, length=2)[0] ** 3

    assert three_orders(f, 2.0) == (12, 12, 12, 6)


def test_stop_gradient_holds_at_every_order():
    assert three_orders(lambda x: x**2 * array.stop_gradient(x), 3.0) == (18, 6, 6, 0)


@pytest.mark.parametrize(
    "indices",
    [
        np.array([1, 2**32 + 1, -(2**32) + 1]),
        np.uint64([1, 2**63 + 1, 2**32]),
        np.uint32([1, 2**32 - 1, 2**31]),
        np.int8([1, -1, -128]),
    ],
    ids=lambda indices: indices.dtype.name,
)
def test_no_index_wraps_into_range(indices):
    x = np.arange(1.0, 301)

    def results(i):
        written = [array.scatter_nd(i[:, None], x[:3], [300], policy).sum() for policy in ("IGNORE", "")]
        return array.gather(x, i), written, array.one_hot(i, 300).sum(1)

    np.testing.assert_equal(jax.device_get(quick_jit(results)(indices)), ([2, np.nan, np.nan], [1, np.nan], [1, 0, 0]))
    with jax.enable_x64(False):
        assert quick_jit(lambda: array.gather_nd(x, indices[:, None], 0, "IGNORE"))().tolist() == [2, 0, 0]


def test_nan_and_inf_stay_where_they_are():
    def gradients(x, g):
        ops = [
            lambda x: array.gather(x, jnp.array([-1, 0, 9])),
            lambda x: array.pad(x[:1], [[1, 0]], constant_values=x[1])[jnp.array([1, 0, 1])],
            lambda x: array.tensor_scatter_update(x, [[0], [2]], jnp.zeros(2)),
        ]
        return [jax.vjp(op, x)[1](g)[0] for op in ops], array.diag(g), array.matrix_diag(g)

    g = np.array([np.inf, 1, np.nan])
    (gathered, padded, updated), *matrices = quick_jit(gradients)(np.ones(3), g)
    assert (gathered.tolist(), padded[1], updated.tolist()) == ([1, 0, 0], 1, [0, 1, 0])
    assert_array_equal(matrices, [np.diag(g)] * 2)


def test_bfloat16_counts_beyond_256():
    x, zeros = jnp.ones(1, jnp.bfloat16), np.zeros((1024, 1), np.int32)

    def gradients(x):
        ops = [
            lambda x: array.gather_nd(x, zeros),
            lambda x: array.tile(x, [1024]),
            lambda x: array.tensor_scatter_max(x, zeros[1:], jnp.ones(1023, x.dtype)),
        ]
        return [jax.grad(lambda x, op=op: op(x).sum())(x)[0] for op in ops]

    assert quick_jit(gradients)(x) == [1024, 1024, 1 / 1024]


def test_python_values_take_the_dtype_of_the_array():
    x = np.ones(2, np.float16)
    calls = [
        lambda: array.stack([x, [1.0, 2.0]]),
        lambda: array.concat([[1], x], 0),
        lambda: array.pad(x, [[1, 1]], constant_values=0.5),
        lambda: array.pad(x, [[1, 1]], constant_values=np.float64(0.5)),
        lambda: array.matrix_diag(x, padding_value=2),
        lambda: array.tensor_scatter_add([0.0, 0.0], [[0], [1]], x),
        lambda: array.one_hot([0], 2, 5.0, x[0]),
        lambda: array.quantize_and_dequantize(x, -1.0, 1.0),
    ]
    assert [jax.eval_shape(call).dtype for call in calls] == [np.float16] * len(calls)


def test_gradients_keep_the_dtype_of_their_own_argument():
    args = np.ones(2, np.float32), np.float64(1)
    for f in (lambda x, y: array.concat([x, y[None]], 0), lambda x, y: array.pad(x, [[1, 1]], constant_values=y)):
        gradients = jax.eval_shape(jax.grad(lambda x, y, f=f: f(x, y).sum(), (0, 1)), *args)
        assert [g.dtype for g in gradients] == [np.float32, np.float64]


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_integers_and_booleans_keep_their_dtype(dtype):
    x = np.array([[1, 0], [1, 1]], dtype)

    def results(x):
        return [
            array.gather_nd(x, [[1], [5]], bad_indices_policy="IGNORE"),
            array.diag(x[0]),
            array.matrix_diag(x[0]),
            array.matrix_band_part(x, 0, 0),
            array.pad(x[:1], [[0, 1], [0, 0]]),
            array.tensor_scatter_update(x, [[1, 1]], [0]),
            array.tensor_strided_slice_update(x, [0], [2], [2], 0),
            array.extract_image_patches(x[None, :, :, None], [1, 1, 2, 1], [1, 1, 2, 1], [1] * 4, "SAME")[0, :, 0],
        ]

    want = [
        [1, 1, 0, 0],
        [1, 0, 0, 0],
        [1, 0, 0, 0],
        [1, 0, 0, 1],
        [1, 0, 0, 0],
        [1, 0, 1, 0],
        [0, 0, 1, 1],
        [1, 0, 1, 1],
    ]
    for got, entries in zip(quick_jit(results)(x), want, strict=True):
        assert_array_equal(got.ravel(), np.array(entries, dtype), strict=True)


def test_without_x64_nothing_warns_or_wraps():
    def f(x):
        y = array.tensor_scatter_update(array.pad(x, [[1, 1]]), np.array([[0]]), np.array([5.0]))
        return array.reverse_sequence(array.matrix_diag(array.gather(y, np.array([0, 1]))), np.array([2, 1]), 1).sum()

    with jax.enable_x64(False), warnings.catch_warnings(action="error"):
        value, gradient = quick_jit(jax.value_and_grad(f))(np.array([1.0, 2.0]))
        assert (value, value.dtype, gradient.tolist()) == (6, np.float32, [1, 0])
        assert array.invert_permutation(np.array([1, 0])).dtype == np.int32
        with pytest.raises(TypeError, match="input must fit the dtype int32"):
            array.identity(np.array([2**40]))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("update", "float32"), ("add", "complex64"), ("sub", "float32"), ("max", "float32"), ("min", "int32")],
)
def test_a_traced_write_out_of_range_spoils_the_result_and_its_gradient(name, dtype):
    op, x = getattr(array, f"tensor_scatter_{name}"), np.arange(3).astype(dtype)

    def in_lanes(x):
        return jax.vmap(lambda i: op(x, i, x[:1]))(jnp.array([[[0]], [[3]], [[-1]]]))

    good, *bad = quick_jit(in_lanes)(x)
    np.testing.assert_array_equal(good, x)
    np.testing.assert_array_equal(bad, np.full((2, 3), -(2**31) if dtype == "int32" else np.nan))
    if dtype == "float32":
        assert np.isnan(quick_jit(jax.grad(lambda x: in_lanes(x)[1].sum()))(x)).all()


def test_a_traced_read_out_of_range_is_nan_in_its_own_place():
    def reads(i):
        x = np.array([[1.0, 2.0]])
        return array.gather_nd(x, i), array.gather(x[0, :0], i[0, :1]), array.gather_nd(x.astype(int), i)

    found = jax.device_get(quick_jit(reads)(np.array([[0, 1], [0, 2], [1, 0]])))
    np.testing.assert_equal(found, ([2, np.nan, np.nan], [np.nan], [2, -(2**63), -(2**63)]))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.float32])
def test_a_bad_traced_index_or_length_gives_what_jnp_take_fills_in(dtype):
    x = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1]], dtype)

    def results(x, beyond, lengths):
        found = [
            array.gather(x[0], beyond),
            array.gather(x[0, :0], beyond * 0),
            array.tensor_scatter_update(x[0], beyond[None, None], x[0, :1]),
            array.reverse_sequence(x, lengths, 1)[::2],
        ]
        return jnp.take(x[0], beyond), found, array.reverse_sequence(x, lengths, 1)[1]

    fill, found, good_row = quick_jit(results)(x, 3, np.array([-1, 3, 2**32 + 1]))
    for result in found:
        assert_array_equal(result, np.full(result.shape, fill), strict=True)
    assert_array_equal(good_row, x[1, ::-1])


def test_a_bad_traced_length_makes_the_gradient_of_its_own_sequence_nan():
    gradient = quick_jit(jax.grad(lambda x, n: array.reverse_sequence(x, n, 0, 1).sum()))(
        np.ones((3, 2)), np.array([4, 2])
    )
    assert_array_equal(gradient, [[np.nan, 1]] * 3)


def test_a_traced_vector_that_is_no_permutation_has_no_inverse():
    found = quick_jit(jax.vmap(array.invert_permutation))(np.int8([[2, 0, 1], [0, 0, 1], [0, 1, 3], [-1, 0, 1]]))
    assert found.tolist() == [[1, 2, 0], *[[-128] * 3] * 3]


def test_a_traced_integer_that_does_not_fit_does_not_wrap():
    def written(updates):
        return [array.tensor_scatter_update(np.zeros(3, t), [[0], [1], [2]], updates) for t in (np.int8, np.uint32)]

    narrow, unsigned = quick_jit(written)(np.int32([7, 257, -2]))
    assert (narrow.tolist(), unsigned.tolist()) == ([7, -128, -2], [7, 257, 2**32 - 1])


def test_each_lane_and_each_shard_has_its_own_indices():
    def read(x, i):
        return array.gather(array.tensor_scatter_update(x, i[:1, None], [0.0], "IGNORE"), i[1:])

    sharded = jax.shard_map(read, mesh=Mesh(jax.devices()[:2], "i"), in_specs=(P(), P("i")), out_specs=P("i"))
    x, indices = np.array([1.0, 2.0, 3.0]), np.array([[0, 0, 1], [5, 1, 2]])
    for f, i in ((jax.vmap(read, (None, 0)), indices), (sharded, indices.ravel())):
        value, gradient = quick_jit(jax.value_and_grad(lambda x, i, f=f: (f(x, i) ** 2).sum()))(x, i)
        assert (value, gradient.tolist()) == (17, [0, 8, 6])


def test_a_traced_range_that_is_upside_down_gives_nan():
    def results(low, high):
        x = np.array([0.25, 0.5])
        quantized = array.quantize_and_dequantize(x, low, high, range_given=True)
        return quantized, *array.fake_quant_with_min_max_vars_gradient(x, x, low, high)

    for good, bad in quick_jit(jax.vmap(results))(np.array([-1.0, 1.0]), np.array([1.0, -1.0])):
        assert np.isfinite(good).all() and np.isnan(bad).all()


def test_a_degenerate_range_quantizes_to_finite_values():
    x = np.array([[0.0, 0.0], [-3.0, -0.5]])
    assert_array_equal(quick_jit(lambda x: array.quantize_and_dequantize(x, 0, 0, False, axis=0))(x), x)
    assert_allclose(quick_jit(lambda x: array.quantize_and_dequantize(x, 0, 0, range_given=True))(x), 0, atol=1e-300)


def test_patch_gradient_is_exact_beyond_2_to_the_24_pixels():
    ones = [1, 1, 1, 1]

    def last_pixels(x):
        return array.extract_image_patches(x, ones, [1, 4099, 4099, 1], ones, "VALID").sum()

    gradient = jax.jit(jax.grad(last_pixels))(np.zeros((1, 4100, 4100, 1), np.float32))
    assert np.flatnonzero(np.asarray(gradient)).tolist() == [0, 4099, 4099 * 4100, 4100**2 - 1]


def test_linear_ops_save_no_float_array():
    def f(x):
        return array.gather(array.pad(array.tile(array.matrix_diag(x), [2, 1]), [[1, 1], [0, 0]], "REFLECT"), [0, 1])

    saved = jax.eval_shape(lambda x: jax.tree.leaves(jax.vjp(f, x)[1]), np.ones(5))
    assert {leaf.dtype.name for leaf in saved} == {"int32"}


def test_the_catalogue_holds_every_function_and_all_of_tensorflows_names():
    entries = [entry for name, entry in gradlib.catalogue().items() if name.startswith("array.")]
    assert sorted(entry.function.__name__ for entry in entries) == sorted(array.__all__)
    names = [name for entry in entries for name in entry.covers if name.startswith("tensorflow:")]
    assert len(names) == len(set(names)) == 80  # gradlib.debug covers the other three
