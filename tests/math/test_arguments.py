import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import gradlib
from gradlib import math

BINARY = [math.add, math.sub, math.mul, math.div, math.pow, math.maximum]
MATRIX = np.ones((2, 3))


def test_three_ops_are_those_of_the_array_family():
    for name in ("identity", "pad", "stop_gradient"):
        assert getattr(math, name) is getattr(gradlib.array, name)


@pytest.mark.parametrize("function", BINARY)
@pytest.mark.parametrize("x64", [True, False])
def test_a_python_scalar_takes_the_dtype_of_the_array(function, x64):
    with jax.enable_x64(x64):
        x = jax.ShapeDtypeStruct((2,), jnp.bfloat16)
        assert jax.eval_shape(lambda x: function(x, 2), x).dtype == jnp.bfloat16
        assert jax.eval_shape(lambda x: function(2.0, x), x).dtype == jnp.bfloat16
        dx, dy = jax.eval_shape(gradlib.derivative(function, (0, 1)), x, np.float32(2))
        assert (dx.dtype, dx.shape, dy.dtype, dy.shape) == (jnp.bfloat16, (2,), np.float32, ())


def test_integers():
    small = np.array([1, 2], "int8")
    np.testing.assert_array_equal(math.reduce_sum(small), np.int8(3), strict=True)
    np.testing.assert_array_equal(math.pow(small, 3), np.array([1, 8], "int8"), strict=True)
    assert math.reduce_mean(small) == math.div(3, 2) == 1.5
    assert math.sqrt(9) == 3
    np.testing.assert_array_equal(
        jax.jit(math.pow)(np.array([2, 1, -1, -1]), np.array([-1, -5, -3, -2])), [0, 1, -1, 1]
    )


def test_the_mean_of_nothing_and_of_more_than_float16_can_count():
    out, gradient = jax.value_and_grad(math.reduce_mean)(np.zeros((0, 3)))
    assert np.isnan(out) and gradient.shape == (0, 3)
    out, gradient = jax.jit(jax.value_and_grad(math.reduce_mean))(np.ones(2**17, "float16"))
    assert out == 1 and (gradient == 2.0**-17).all()


def test_matmul_asks_for_full_precision_and_does_no_needless_work():
    def products(f, *args):
        return [line for line in jax.jit(f).lower(*args).as_text().splitlines() if "dot_general" in line]

    a, b = np.ones((7, 2, 3), "float32"), np.ones((3, 5), "float32")
    found = products(jax.value_and_grad(lambda a, b: math.matmul(a, b).sum(), (0, 1)), a, b)
    assert len(found) == 3 and all("HIGHEST" in line for line in found)
    assert not any("7x3x5" in line or "7x5x3" in line for line in found), "b must not get one gradient per batch"
    _, pull = jax.vjp(lambda a: math.matmul(a, b), a)
    assert a.shape not in [leaf.shape for leaf in jax.tree.leaves(pull)], "only the gradient of b needs a"


def test_a_reduction_keeps_explicit_sharding():
    with jax.set_mesh(jax.make_mesh((4,), ("i",), axis_types=(AxisType.Explicit,))):
        x = jax.device_put(np.ones((4, 2)), P("i"))
        gradient = jax.jit(jax.grad(lambda x: math.reduce_sum(math.reduce_mean(math.square(x), 0))))(x)
        assert jax.typeof(gradient) == jax.typeof(x)
    np.testing.assert_array_equal(gradient, np.full((4, 2), 0.5))


@pytest.mark.parametrize("function", BINARY)
def test_shapes_that_do_not_broadcast(function):
    with pytest.raises(ValueError, match=r"x and y must broadcast together, but had shapes \(2, 3\) and \(2,\)"):
        function(MATRIX, np.ones(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: math.where([True, False], MATRIX, 1.0), ValueError, "condition and x and y must broadcast"),
        (lambda: math.where(MATRIX, MATRIX, MATRIX), TypeError, "condition must hold booleans"),
        (lambda: math.maximum(1j, 1.0), TypeError, "must be real"),
        (lambda: math.pow(2, [1, -1]), ValueError, "must not be negative"),
        (lambda: math.reduce_sum(MATRIX, 2), ValueError, r"axis must lie in \[-2, 2\), but was 2"),
        (lambda: math.reduce_sum(MATRIX, [0, -2]), ValueError, "each axis once"),
        (lambda: math.reduce_mean(MATRIX, 0.5), ValueError, "axis must be an integer"),
        (lambda: jax.jit(math.reduce_sum)(MATRIX, [0]), TypeError, "axis must be a static"),
        (lambda: jax.jit(math.reduce_mean)(MATRIX, keepdims=True), TypeError, "keepdims must be a static"),
        (lambda: math.matmul(MATRIX, np.ones(3)), ValueError, "2 axes or more"),
        (lambda: math.matmul(MATRIX, MATRIX), ValueError, "had 3 and b had 2"),
        (lambda: math.matmul(MATRIX, np.ones((1, 3))), ValueError, "had 3 and b had 1"),
        (lambda: math.matmul(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "batch axes"),
        (lambda: jax.jit(math.matmul)(MATRIX, MATRIX, True), TypeError, "transpose_a must be a static"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
