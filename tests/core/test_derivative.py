import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import debug, derivative, math

X, Y = np.array([1.0, 2.0]), np.array([[3.0], [4.0]])


def test_it_sums_all_results_and_passes_keywords_on():
    def f(x, y, *, power):
        return {"product": math.mul(x, y), "more": [x**power, jnp.argmax(x)]}

    dy, dx, again = derivative(f, wrt=[-1, 0, 1])(X, Y, power=3)
    np.testing.assert_array_equal(dx, 7 + 3 * X**2)
    np.testing.assert_array_equal(dy, [[3], [3]])
    np.testing.assert_array_equal(again, dy)


def test_one_position_gives_an_array_and_a_sequence_a_tuple():
    assert derivative(math.square, np.int64(0))(3.0) == 6
    assert derivative(math.square, (0,))(3.0) == (6,)
    assert derivative(math.square, ())(3.0) == ()


def test_stopped_and_unused_arguments_get_zeros_like_themselves():
    def f(x, y, unused):
        return x * debug.prevent_gradient(y)

    _, dy, dz = derivative(f, (0, 1, 2), stop_gradients=[1])(X, Y, {"w": np.ones(3, "float32")})
    np.testing.assert_array_equal(dy, np.zeros((2, 1)), strict=True)
    np.testing.assert_array_equal(dz["w"], np.zeros(3, "float32"), strict=True)


def test_no_result_is_remembered_from_another_call():
    assert [derivative(math.mul, 0, stopped)(2.0, 3.0) for stopped in ((), (0,), ())] == [3, 0, 3]


def test_it_nests_under_jit_and_a_stop_binds_one_derivative_only():
    def f(x, y):
        return math.mul(math.sin(x), math.square(y))

    third = derivative(derivative(derivative(f, stop_gradients=[1])), wrt=1)
    np.testing.assert_allclose(jax.jit(third)(X, 3.0), -6 * np.sin(X).sum())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: derivative(1.0), TypeError, "fn must be a function"),
        (lambda: derivative(math.sin, "x"), ValueError, "wrt must be a list of integers"),
        (lambda: derivative(math.sin, 1)(1.0), ValueError, "wrt must point at one of the 1 positional arguments"),
        (lambda: derivative(math.sin, 0, [-2])(1.0), ValueError, "stop_gradients must point"),
        (lambda: derivative(math.mul, 1)(1.0, 2), TypeError, "argument 1 must hold floats"),
        (lambda: jax.jit(lambda i: derivative(math.sin, i)(1.0))(0), TypeError, "wrt must be a static"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
