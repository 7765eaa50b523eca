import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import BPoly

from gradlib import Table
from gradlib.tabulate import contract, lookup
from tests.quick import quick_jit
from tests.tabulate.oracle import KNOTS, assert_close, by_scipy
from tests.tabulate.test_fitting import in_every_row
from tests.tabulate.test_table import wave, wave_derivative

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("order", [1, 3, 4])
def test_rows_and_all_their_derivatives_are_scipys_hermite_interpolant(order):
    table, x = Table.from_function(wave, KNOTS, order=order), np.linspace(-0.99, 1.99, 7)
    want = BPoly.from_derivatives(KNOTS, np.stack([wave_derivative(KNOTS, d) for d in range(order + 1)], 1))
    assert table.order == table.with_function(wave).order == order
    for d in range(order + 2):
        assert_close(by_scipy(table)(x, d), want(x, d), 1e-7)

    def results(table, x):
        highest = jax.grad(lambda x: lookup(table, x, order=2 * order).sum())(x)
        by_table = jax.grad(lambda table: contract(table, x, x[:, None]).sum())(table).coefficients
        return highest, lookup(table, x, order=2 * order + 2), jnp.vdot(by_table, table.coefficients)

    highest, beyond, total = quick_jit(results)(table, x)
    assert_close(highest, by_scipy(table)(x, 2 * order + 1).sum(-1))
    assert not beyond.any() and total == pytest.approx(x @ want(x).sum(-1))


@pytest.mark.parametrize(("order", "tol"), [(1, 1e-6), (3, 1e-7), (4, 1e-7)])
def test_every_matched_derivative_meets_tol(order, tol):
    table = Table.fit(wave, -1, 9, tol=tol, order=order)
    x = in_every_row(table, 41)
    for d in range(order + 1):
        assert_close(by_scipy(table)(x, d), wave_derivative(x, d), tol)
    assert (table.error.curvature > tol) == (order == 1)


@pytest.mark.parametrize(("lower", "upper"), [(0.2, 3), (0.05, 30)])
def test_a_steep_wall_hides_no_error_in_the_well(lower, upper):
    curve, r = by_scipy(Table.fit(lambda r: 4 * (r**-12.0 - r**-6.0), lower, upper)), np.linspace(0.95, 2.5, 999)
    assert_close(curve(r)[:, 0], 4 * (r**-12 - r**-6), 2e-6)
    assert_close(curve(r, 2)[:, 0], 624 * r**-14 - 168 * r**-8, 2e-6)


@pytest.mark.parametrize("max_rows", [20, 60, 100])
def test_too_few_rows_for_wall_and_well_are_refused(max_rows):
    with pytest.raises(ValueError, match=f"max_rows={max_rows}"):
        Table.fit(lambda r: 4 * (r**-12.0 - r**-6.0), 0.2, 3, max_rows=max_rows)


def test_a_kink_far_below_a_wall_spoils_nothing_around_it():
    def repulsion(r):
        return jnp.where(r < 2 ** (1 / 6), 4 * (r**-12.0 - r**-6.0) + 1, 0)

    r = np.linspace(0.95, 1.5, 999)
    assert_close(by_scipy(Table.fit(repulsion, 0.2, 3))(r)[:, 0], repulsion(r), 2e-6)


def test_a_tail_that_is_all_rounding_is_no_reason_to_refuse():
    table, x = Table.fit(lambda x: 1 - jnp.tanh(x), 0, 60), np.linspace(0, 60, 999)
    assert_close(by_scipy(table)(x)[:, 0], 1 - np.tanh(x), 1e-7)


@settings(max_examples=4)
@given(st.sampled_from([1e-4, 1e-7]), st.sampled_from([1e-5, 1e-8]), st.integers(1, 3))
def test_rtol_and_atol_hold_for_each_output_and_derivative(rtol, atol, order):
    sizes = np.array([1, 1e3])
    table = Table.fit(lambda x: sizes * wave(x), 0, 20, rtol=rtol, atol=atol, order=order)
    x = in_every_row(table, 21)
    for d in range(order + 1):
        np.testing.assert_allclose(by_scipy(table)(x, d), sizes * wave_derivative(x, d), rtol, atol)


def test_rtol_alone_is_refused_where_a_derivative_is_zero_and_the_advice_works():
    def peak(t):
        return jnp.exp(-4 * jnp.log(t / 3e4) ** 2) + 1e-6 * t

    with pytest.raises(ValueError, match=r"(slope|curvature) of fn passes through zero near x = .*Give atol"):
        Table.fit(peak, 1e4, 1e6, rtol=1e-3)
    assert max(Table.fit(peak, 1e4, 1e6, rtol=1e-3, atol=1e-14).error) < 1e-2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Table.fit(wave, 0, 1, order=5), "order must be one of 1, 2, 3, 4"),
        (lambda: Table.fit(wave, 0, 1, rtol=-1), "rtol and atol must be"),
        (lambda: Table.fit(wave, 0, 1, atol="small"), "atol must be a real number"),
        (lambda: Table.fit(wave, 0, 1, atol=1e-8, dtype="float32"), "in float32, whose rounding"),
        (lambda: Table.fit(lambda x: wave(x / 1e10), 0, 1e10, tol=1e-5, dtype="float32"), "fit in float32"),
        (lambda: Table.fit(lambda x: 1e-50 * wave(x), 0, 1, dtype="float32"), "fit in float32"),
        (lambda: Table.from_function(lambda x: jnp.sin(1e9 * x), np.float32([0, 1e-9])), "fit in float32"),
        (lambda: Table.from_values(KNOTS, np.ones(5)), r"values must have shape \(6, M\)"),
        (lambda: Table.from_values(KNOTS, np.ones(6), np.ones((6, 2))), "slopes must have the shape"),
        (lambda: Table.from_values(KNOTS, [0, 0, 0, np.nan, 0, 0]), "must be finite.* value is nan at x = 0.1 "),
        (lambda: Table.from_values(KNOTS, KNOTS, [0, 0, 0, np.inf, 0, 0]), "slope is inf at x = 0.1 "),
        (lambda: Table.stack([Table.from_function(wave, KNOTS, order=k) for k in (1, 3)]), "one order"),
        (lambda: Table.from_function(wave, [0, 1], order=3).to_deepmd(), "must have order 2"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_what_float32_cannot_hold_is_nan_when_traced_and_half_precision_is_refused():
    knots = np.linspace(0, 1e8, 3, dtype="float32")
    assert np.isnan(quick_jit(lambda c: Table.from_function(lambda x: jnp.sin(c * x), knots)(1.0))(np.float32(3e-8)))
    with pytest.raises(TypeError, match="bfloat16"):
        jax.tree.map(lambda array: array.astype("bfloat16"), Table.from_function(wave, KNOTS))(0.5)


def test_many_knots_in_float32_keep_the_curvature_where_terms_cancel():
    def fn(x):
        return (jnp.sin(x) + 3) - (jnp.cos(x) + 2.5)

    x = np.linspace(0, 2, 9999)
    with jax.enable_x64(False):
        table = quick_jit(lambda: Table.from_function(fn, np.linspace(0, 2, 1000)))()
    assert_close(by_scipy(table)(x, 2)[:, 0], np.cos(x) - np.sin(x), 2e-3)


@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from([2, 7]), st.booleans())
def test_from_values_passes_through_them_with_two_continuous_derivatives(seed, count, has_slopes):
    rng = np.random.default_rng(seed)
    knots, (values, slopes) = np.cumsum(rng.uniform(0.1, 1, count)), rng.normal(size=(2, count, 2))
    curve = by_scipy(Table.from_values(knots, values, slopes if has_slopes else None))
    np.testing.assert_allclose(curve(knots), values, atol=1e-12)
    if has_slopes:
        np.testing.assert_allclose(curve(knots, 1), slopes, atol=1e-11)
    for d in 1, 2:
        np.testing.assert_allclose(curve(knots[1:-1] - 1e-13, d), curve(knots[1:-1], d), atol=1e-8)


def test_from_values_reproduces_a_quartic_and_is_linear_in_them():
    x, values = np.linspace(-1, 2, 9), KNOTS**4 - KNOTS
    assert_close(Table.from_values(KNOTS, values)(x)[:, 0], x**4 - x)
    jacobian = quick_jit(jax.jacrev(lambda values: Table.from_values(KNOTS, values)(x)[:, 0]))(0 * values)
    assert_close(jacobian @ values, x**4 - x)


def test_a_changed_table_claims_no_error_and_keeps_its_structure(tmp_path):
    table = Table.fit(wave, 0, 2)
    gradient = jax.grad(lambda table: table(0.5).sum())(table)
    changed = [
        optax.apply_updates(table, jax.tree.map(lambda g: -1e-9 * g, gradient)),
        jax.tree.map(lambda array: 2 * array, table),
        dataclasses.replace(table, coefficients=-table.coefficients),
        dataclasses.replace(table, knots=table.knots + 1),
        table.with_function(wave),
    ]
    for each in changed:
        each.save(tmp_path / "table")
        assert each.error is None is Table.load(tmp_path / "table").error
        assert jax.tree.structure(each) == jax.tree.structure(table)
    through_jit = quick_jit(lambda table: (table.padded(99), table.error.slope))
    assert through_jit(table)[0].error == table.error and through_jit(table)[1] == table.error.slope
    assert through_jit(changed[0])[0].error is None and np.isnan(through_jit(changed[0])[1])
