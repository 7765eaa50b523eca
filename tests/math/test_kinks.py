"""Ties, zeros and other singular points, up to the third order and in both modes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradlib
from gradlib import math
from tests.quick import quick_jit


def orders(f, outer=jax.jacfwd):
    """The value of the scalar function `f` and its first three derivatives, for a batch of points."""
    first = jax.grad(f)
    return quick_jit(jax.vmap(lambda x: (f(x), first(x), outer(first)(x), outer(outer(first))(x))))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_a_tie_goes_to_x_at_every_order(outer):
    found = orders(lambda p: math.maximum(p[0], p[1]) ** 4, outer)(np.array([[2.0, 2.0], [1.0, 2.0]]))
    for order, value in enumerate([32, 48, 48], 1):
        expected = np.zeros((2,) * (order + 1))
        expected[(0,) * (order + 1)] = expected[(1,) * (order + 1)] = value
        np.testing.assert_array_equal(found[order], expected)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_abs_has_no_derivative_but_zero_at_zero(outer):
    found = orders(lambda x: jnp.exp(math.abs(x)), outer)(np.array([0.0, -0.0, -1.0]))
    np.testing.assert_allclose(np.transpose(found), [[1, 0, 0, 0], [1, 0, 0, 0], np.e * np.array([1, -1, 1, -1])])


def test_complex_abs_at_zero_and_its_curvature():
    _, first, second, third = orders(lambda p: math.abs(p[0] + 1j * p[1]))(np.array([[0.0, 0.0], [3.0, 4.0]]))
    np.testing.assert_allclose(first, [[0, 0], [0.6, 0.8]])
    np.testing.assert_allclose(second, [np.zeros((2, 2)), np.array([[16, -12], [-12, 9]]) / 125])
    assert not third[0].any()


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_whole_powers_are_polynomials_even_at_zero(outer):
    x, powers = np.array([0.0, 1e-200, -1.5]), np.arange(5)
    found = quick_jit(lambda x: orders_of_powers(x, powers, outer))(x)
    for order, n in itertools.product(range(4), powers):
        np.testing.assert_allclose(found[order][:, n], np.polynomial.Polynomial.basis(n).deriv(order)(x), rtol=1e-14)


def orders_of_powers(x, powers, outer):
    functions = [math.pow, jax.grad(math.pow)]
    functions += [outer(functions[1]), outer(outer(functions[1]))]
    return [jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x, powers) for f in functions]


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_pow_in_both_arguments(outer):
    points = np.array([[2.0, 0.0], [0.0, 0.0], [0.0, 1.0], [0.0, 2.0], [-2.0, 3.0]])
    _, first, second, third = orders(lambda p: math.pow(p[0], p[1]), outer)(points)
    log = np.log(2)
    np.testing.assert_allclose(first, [[0, log], [0, 0], [1, 0], [0, 0], [12, 0]])
    # At y = 0 the slope in x vanishes, but its derivative in y is 1 / x.
    np.testing.assert_allclose(second[0], [[0, 0.5], [0.5, log**2]])
    np.testing.assert_allclose(third[0], [[[0, -0.25], [-0.25, log]], [[-0.25, log], [log, log**3]]])
    np.testing.assert_array_equal(second[1:].reshape(4, 4), np.outer([0, 0, 2, -12], [1, 0, 0, 0]))
    np.testing.assert_array_equal(third[1:].reshape(4, 8), np.outer([0, 0, 0, 6], np.eye(8)[0]))


def test_an_infinite_slope_of_pow_does_not_spoil_the_other():
    x, y = np.array([0.0, 0.0, np.inf, -2.0, np.nan]), np.array([0.5, -1.0, -1.0, 0.5, 2.0])
    dx, dy = quick_jit(gradlib.derivative(math.pow, (0, 1)))(x, y)
    np.testing.assert_array_equal(dx, [np.inf, -np.inf, 0, np.nan, np.nan])
    np.testing.assert_array_equal(dy, [0, 0, 0, 0, np.nan])


def test_a_square_by_pow_at_zero_inside_scan():
    def f(x):
        return jax.lax.scan(lambda total, n: (total + math.pow(x, n), None), 0.0, jnp.arange(4.0))[0]

    np.testing.assert_array_equal(np.ravel(orders(f)(np.zeros(1))), [1, 1, 2, 6])


def test_log_and_sqrt_are_infinitely_steep_at_zero_and_tanh_is_flat_far_out():
    assert jax.grad(math.log)(0.0) == jax.grad(math.sqrt)(0.0) == np.inf
    found = orders(math.tanh)(np.array([-np.inf, -1e3, 1e300]))
    np.testing.assert_array_equal(found, [[-1, -1, 1], [0, 0, 0], [0, 0, 0], [0, 0, 0]])


def test_div_does_not_square_the_divisor():
    np.testing.assert_allclose(jax.grad(math.div, 1)(1e200, 1e200), -1e-200)
    np.testing.assert_allclose(jax.grad(math.div, 1)(1e-200, 1e-200), -1e200)


def test_where_lets_neither_a_value_nor_a_cotangent_leak():
    out, pull = jax.vjp(lambda x, y: math.where([True, False], x, y), jnp.array([1, np.nan]), jnp.array([np.inf, 2]))
    np.testing.assert_array_equal(out, [1, 2])
    np.testing.assert_array_equal(pull(jnp.array([np.inf, np.nan])), [[np.inf, 0], [0, np.nan]])
