"""Gradients in the knots, the derivatives at the end knots, and knots that are very uneven or very close."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from gradlib import Table, tabulate
from gradlib.tabulate import contract, lookup, segment_contract
from tests.quick import quick_jit, slow_unless
from tests.tabulate.oracle import assert_close, by_scipy

pytestmark = pytest.mark.usefixtures("quick_compilation")


def of_function(knots, values, **options):
    return Table.from_function(lambda x: jnp.sin(values[:2] + 2 * np.pi * x / (knots[-1] - knots[0])), knots, **options)


def on_padded_knots(knots, values):
    return Table.from_values(knots, values, outside="clamp").padded(9).with_function(lambda x: jnp.sin(values[0] * x))


def graded(knots, values):
    """Each row is about 1.5 times the last, where the quartics and the parabolas both count."""
    return Table.from_values(0.3 * 1.5 ** np.arange(6) + knots / 500, values)


BUILDERS = {
    "values": Table.from_values,
    "values, periodic": functools.partial(Table.from_values, outside="periodic"),
    "values, flat ends": functools.partial(Table.from_values, outside=("clamp", "zero")),
    "values, graded": graded,
    "function": of_function,
    "function, periodic": functools.partial(of_function, outside="periodic", order=3),
    "with_function": on_padded_knots,
}


@functools.cache
def loss_and_gradient(builder):
    def loss(point, x):
        table = BUILDERS[builder](*point)
        if builder != "values":
            return table(x).sum()
        by_segment = segment_contract(table, x, x[:, None], np.arange(9) % 2, 2)
        return lookup(table, x, order=1).sum() + contract(table, x, x[:, None]).sum() + (by_segment**2).sum()

    return quick_jit(jax.value_and_grad(loss))


@pytest.mark.slow
@pytest.mark.parametrize("builder", BUILDERS)
@settings(max_examples=6)
@given(seed=st.integers(0, 999))
def test_gradients_in_knots_and_values_equal_differences(builder, seed):
    rng, run = np.random.default_rng(seed), loss_and_gradient(builder)
    point, x = np.stack([np.cumsum(rng.uniform(0.3, 0.8, 6)), rng.normal(size=6)]), rng.uniform(-1, 5, 9)
    steps = 1e-6 * np.eye(12).reshape(12, 2, 6)
    want = np.reshape([(run(point + step, x)[0] - run(point - step, x)[0]) / 2e-6 for step in steps], (2, 6))
    assert want[0].any()
    assert_close(run(point, x)[1], want, 1e-7)


@pytest.mark.slow
def test_the_gradient_in_table_info_equals_differences():
    rng = np.random.default_rng(0)
    rows, x, info = rng.normal(size=(6, 12)), rng.uniform(-1, 4, (2, 20)), np.array([0, 1, 3, 0.25, 1, -1])
    run = quick_jit(jax.value_and_grad(lambda info: tabulate.tabulate_fusion_se_r(rows, info, x).sum()))
    assert_close(run(info)[1], np.array([(run(info + h)[0] - run(info - h)[0]) / 2e-7 for h in 1e-7 * np.eye(6)]), 1e-7)


def test_knots_that_are_not_differentiated_get_no_scatter():
    table, x = Table(np.arange(4.0), np.ones((5, 6, 1))), np.ones(3)
    in_x, in_knots = (
        str(jax.make_jaxpr(jax.grad(lambda x, knots: Table(knots, table.coefficients)(x).sum(), i))(x, table.knots))
        for i in range(2)
    )
    assert "scatter" not in in_x and "scatter" in in_knots


def cosine_cutoff(radius, r):
    return jnp.where(r < radius, 0.5 + 0.5 * jnp.cos(jnp.pi * r / radius), 0)


def with_other_formulas_at_the_ends(r):
    """A cutoff, a truncation, a tie and a bump, which are all smooth inside [0, 5], and a sinc, which is right at 0."""
    bump = jnp.exp(-1 / (r * (5 - r)))
    return jnp.stack(
        [cosine_cutoff(5, r), (r * r < 25) * jnp.exp(-r), jnp.maximum(r, 0) + abs(5 - r) ** 3, bump, jnp.sinc(r)]
    )


@pytest.mark.parametrize(
    "builder", slow_unless(["from_function"], ["from_function", "float32", "with_function", "fit"])
)
def test_the_derivatives_at_an_end_knot_are_those_from_inside(builder):
    knots, fn = (
        np.linspace(0, 5, 41, dtype="float32" if builder == "float32" else float),
        with_other_formulas_at_the_ends,
    )
    if builder == "fit":
        table = Table.fit(fn, 0, 5, tol=1e-5).measure(fn)
        assert max(table.error) < 1e-5
    elif builder == "with_function":
        table = quick_jit(lambda table: table.with_function(fn))(Table.from_values(knots, knots).padded(44))
    else:
        table = quick_jit(lambda: Table.from_function(fn, knots))()
    wave, tail = np.pi**2 / 50, np.exp(-5)
    at_0 = [[1, 1, 125, 0, 1], [0, -1, -74, 0, 0], [-wave, 1, 30, 0, -(np.pi**2) / 3]]
    at_5 = [[0, tail, 5, 0, 0], [0, -tail, 1, 0, -1 / 5], [wave, tail, 0, 0, 2 / 25]]
    found = [[by_scipy(table)(end, order) for order in range(3)] for end in (0, 5)]
    np.testing.assert_allclose(found, [at_0, at_5], atol=1e-3 if builder == "float32" else 1e-8)


@pytest.mark.slow
def test_a_cutoff_radius_can_be_learned_with_the_last_knot():
    def tabulated(radius):
        return Table.from_function(functools.partial(cosine_cutoff, radius), jnp.linspace(0.5, radius, 30))(4.9)[0]

    assert_close(quick_jit(jax.grad(tabulated))(5.0), jax.grad(cosine_cutoff)(5.0, 4.9), 1e-6)


LOGARITHMIC = np.geomspace(1e1, 1e7, 13)


@pytest.mark.parametrize(
    "knots",
    [
        LOGARITHMIC,
        -LOGARITHMIC[::-1],
        np.geomspace(10, 1e4, 13),
        np.outer([1, 10, 100, 1e3, 1e4], [1, 2, 5]).ravel()[2:],
    ],
)
def test_from_values_on_logarithmic_knots_is_about_as_close_as_a_cubic_spline(knots):
    def exact(x):
        return np.stack([abs(x) ** 0.5, np.log(abs(x)), abs(x) ** 1.5, x], axis=1)

    table, x = Table.from_values(knots, exact(knots)), np.geomspace(knots[0], knots[-1], 999)
    ours, theirs = (
        abs(curve(x) / exact(x) - 1).max(0) for curve in (by_scipy(table), CubicSpline(knots, exact(knots)))
    )
    assert (ours < 4 * theirs + 1e-12).all()


def test_random_knots_keep_their_quartics():
    knots, x = np.sort(np.random.default_rng(0).uniform(1, 2, 13)), np.linspace(1.1, 1.9, 99)
    assert_close(by_scipy(Table.from_values(knots, np.outer(knots**4, np.ones(4))))(x)[:, 0], x**4, 1e-10)


@pytest.mark.parametrize("rows", slow_unless([500], [100, 500, 4000]))
def test_fine_float32_rows_keep_the_curvature_of_a_long_sum_and_a_real_step(rows):
    x, phases = np.linspace(0, 3, 9999), np.arange(30.0)

    def fn(x):
        return jnp.stack([jnp.sin(x + phases).sum(), jnp.sin(x) + 1e-4 * (x > 1.51)])

    with jax.enable_x64(False):
        table = quick_jit(lambda: Table.from_function(fn, np.linspace(0, 3, rows)))()
    curve, inner = by_scipy(table), np.asarray(table.knots, float)[1:-1]
    assert_close(curve(x, 2)[:, 0], -np.sin(x[:, None] + phases).sum(1), 1e-2)
    np.testing.assert_allclose(curve(inner - 1e-12)[:, 1], curve(inner)[:, 1], atol=1e-6)
