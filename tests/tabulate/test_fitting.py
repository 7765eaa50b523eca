import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.tree_util import Partial
from scipy.interpolate import PPoly

from gradlib import Table, atomistic
from gradlib.tabulate import lookup

pytestmark = pytest.mark.usefixtures("quick_compilation")


def steps(rates, centres, x):
    return jnp.tanh(rates * (x - centres))


def step_derivatives(rates, centres, x):
    y = np.tanh(rates * (x[:, None] - centres))
    return y, rates * (1 - y**2), -2 * rates**2 * y * (1 - y**2)


def relative_errors(got, want):
    return np.array([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(got, want, strict=True)])


def by_scipy(table, x):
    polynomial = PPoly(np.asarray(table.coefficients)[1:-1, ::-1].swapaxes(0, 1), table.knots)
    return [polynomial(x, order) for order in range(3)]


def in_every_row(table, count):
    knots = np.unique(table.knots)
    return (knots[:-1, None] + np.diff(knots)[:, None] * np.linspace(0, 1, count)).ravel()


@given(seed=st.integers(0, 2**32 - 1), tol=st.sampled_from([1e-3, 1e-6, 1e-8]))
@settings(max_examples=12)
def test_tol_is_met_and_error_is_true(seed, tol):
    rng = np.random.default_rng(seed)
    rates, centres = 10 ** rng.uniform(-1, 2, 5), rng.uniform(-1, 9, 5)
    table = Table.fit(Partial(steps, rates, centres), -1, 9, tol=tol)
    x = in_every_row(table, 41)
    measured = relative_errors(by_scipy(table, x), step_derivatives(rates, centres, x))
    assert tol / 10 < measured.max() <= tol
    np.testing.assert_allclose(table.error, measured, rtol=0.15, atol=1e-12)
    assert table.knots[0] == -1 and table.knots[-1] == 9


def test_a_narrow_bump_is_found_and_draws_the_knots():
    table = Table.fit(lambda x: (jnp.sin(x) + jnp.exp(-(((x - 3.21) / 0.002) ** 2)))[None], 0, 10, tol=1e-5)
    np.testing.assert_allclose(by_scipy(table, 3.21)[0], np.sin(3.21) + 1, atol=1e-5)
    assert np.mean(abs(table.knots - 3.21) < 0.05) > 0.5


@pytest.mark.parametrize("fn", [lambda x: 0 * x, lambda x: 0 * x + 3, lambda x: 0.1 * x + 1 / 3, lambda x: x**5 + 1e3])
def test_errors_at_rounding_level_count_as_zero(fn):
    table = Table.fit(lambda x: fn(x)[None], -1, 2)
    assert table.rows <= 16 and not any(table.error)


@pytest.mark.slow
@pytest.mark.parametrize("tol", [1e-5, 1e-8])
def test_with_x64_off_the_fit_is_float64_and_the_error_stays_true(tol):
    rates, centres = np.array([0.5, 20], "float32"), np.array([1, 7], "float32")
    with jax.enable_x64(False):
        table = Table.fit(Partial(steps, jnp.asarray(rates), jnp.asarray(centres)), -1, 9.1, tol=tol)
        x = np.linspace(-1, 9.1, 20001).astype("float32")
        got = [np.asarray(lookup(table, x, order=order)) for order in range(4)]
    y, slope, curvature = step_derivatives(rates, centres, x.astype("float64"))
    *measured, third = relative_errors(got, [y, slope, curvature, -2 * rates * (slope**2 + y * curvature)])
    assert table.dtype == "float32" and table.covers(x).all()
    assert (np.array(measured) <= table.error).all() and max(table.error) < max(tol, 1e-6)
    assert third < 2e-3


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (jax.nn.relu, {}, r"cannot meet tol.*near x = -?(0|\d.*e-\d+)\. .*relu"),
        (lambda x: jnp.sin(40 * x), {"max_rows": 20}, "max_rows=20"),
        (jnp.sin, {"tol": 1e-15}, "floor"),
        (lambda x: jnp.sqrt(1 - x), {}, r"finite.*at x = 1"),
        (lambda x: 1 / (x - 0.123), {}, r"x = 0\.12"),
        (jnp.sin, {"tol": 0}, "tol must be a positive"),
        (jnp.sin, {"max_rows": 0}, "max_rows must be 1 or more"),
    ],
)
def test_refusals(fn, options, message):
    with pytest.raises(ValueError, match=message):
        Table.fit(lambda x: fn(x)[None], -1.03, 2, **options)


def test_an_empty_range_and_tracers_are_refused():
    with pytest.raises(ValueError, match="lower < upper"):
        Table.fit(lambda x: x[None], 1, 1)
    with pytest.raises(TypeError, match="from_function"):
        jax.jit(lambda a: Table.fit(lambda x: a * x[None], 0, 1))(1.0)


@pytest.mark.parametrize(("name", "upper"), [("trained_water", 15), ("trained_mo", 30), ("trained_cu_float32", 30)])
@pytest.mark.slow
def test_trained_nets(shared, name, upper):
    tree = atomistic.formats.read_model(shared / "deepmd" / "models" / f"{name}.dp")
    layers = tree["model"]["descriptor"]["embeddings"]["networks"][0]["layers"]

    def net(x):
        x = x[None]
        for layer in layers:
            y = jnp.tanh(x @ layer["@variables"]["w"] + layer["@variables"]["b"].ravel())
            x = y + jnp.tile(x, 2) if len(y) == 2 * len(x) else y
        return x

    table = Table.fit(net, -1, upper)
    x = in_every_row(table, 12)
    want = jax.jit(jax.vmap(lambda x: (net(x), jax.jacfwd(net)(x), jax.jacfwd(jax.jacfwd(net))(x))))(x)
    assert relative_errors(by_scipy(table, x), want).max() <= 1e-7
    assert table.rows < 1600
