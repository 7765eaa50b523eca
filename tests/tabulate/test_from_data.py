import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib import Table
from tests.tabulate.oracle import assert_close, by_scipy


def six_digits(numbers):
    return np.char.mod("%.5e", numbers).astype(float)


def morse(r, depth=0.34, rate=1.36, well=2.87):
    """The value and the curvature."""
    decay = np.exp(-rate * (r - well))
    return depth * (decay**2 - 2 * decay), depth * rate**2 * (4 * decay**2 - 2 * decay)


WRITTEN = {
    "six decimals": lambda r, y: (r, y.round(6)),
    "six significant digits": lambda r, y: (r, six_digits(y)),
    "both columns": lambda r, y: (six_digits(r), six_digits(y)),
    "in other units": lambda r, y: (r, six_digits(y / 27.211) * 27.211),
    "float32": lambda r, y: (r, y.astype("float32")),
}


@pytest.mark.parametrize("written", WRITTEN)
@settings(max_examples=3)
@given(depth=st.floats(0.2, 5), rate=st.floats(1, 2), start=st.floats(1.2, 2.4))
def test_a_rounded_morse_curve_keeps_its_curvature(written, depth, rate, start):
    r = np.linspace(start, 7, 5000)
    value, curvature = morse(r, depth, rate)
    table = Table.from_data(*WRITTEN[written](r, value))
    assert table.rows < 150 and table.dtype == ("float32" if written == "float32" else "float64")
    last_digit = 5e-6 * (abs(value).max() + abs(np.gradient(value, r)).max() * (written == "both columns"))
    np.testing.assert_allclose(by_scipy(table)(r)[:, 0], value, rtol=0, atol=last_digit)
    assert_close(by_scipy(table)(r, 2)[:, 0], curvature, 2e-3)


def test_the_three_functions_of_an_eam_file():
    """Finnis and Sinclair's forms: a root that is singular at 0, and two functions that are zero beyond a cutoff."""
    rho, r = np.linspace(0, 40, 3000), np.linspace(0, 5, 3000)
    embedding = by_scipy(Table.from_data(rho, six_digits(-np.sqrt(rho)), outside=("nan", "tangent")))
    np.testing.assert_allclose(embedding(rho[100:], 2)[:, 0], rho[100:] ** -1.5 / 4, rtol=0.02)

    density = np.polynomial.Polynomial.fromroots([4.4, 4.4])
    pair = np.polynomial.Polynomial.fromroots([3.25, 3.25]) * np.polynomial.Polynomial([47.1, -33.8, 6.25])
    columns = np.stack([density(r) * (r < 4.4), r * pair(r) * (r < 3.25)], axis=1)
    found = by_scipy(Table.from_data(r, six_digits(columns), outside="zero"))(r, 2)
    for column, exact, cutoff in (0, density, 4.4), (1, pair * np.polynomial.Polynomial([0, 1]), 3.25):
        away = abs(r - cutoff) > r[1]  # the curvature jumps at the cutoff, and a table's cannot
        assert_close(found[away, column], (exact.deriv(2)(r) * (r < cutoff))[away], 2e-3)


@pytest.mark.parametrize("rounded", [six_digits, lambda y: y.round(6)], ids=["digits", "decimals"])
def test_a_capped_and_truncated_pair_does_not_ripple(rounded):
    r = np.linspace(0, 7, 4000)
    (value, curvature), inside = morse(r.clip(1.5)), (r > 1.5) & (r < 5.5)
    curve = by_scipy(table := Table.from_data(r, rounded(value * (r < 5.5))))
    assert_close(curve(r, 2)[:, 0], curvature * inside, 2e-3)
    knots = np.asarray(table.knots)[1:-1]
    for order in range(3):
        np.testing.assert_allclose(curve(np.nextafter(knots, 0), order), curve(knots, order), atol=1e-6)


def test_a_steep_wall_hides_no_error_in_the_well():
    r = np.linspace(0.1, 3, 3000)
    curve, well = by_scipy(Table.from_data(r, six_digits(4 * (r**-12 - r**-6)))), r[r > 1]
    assert_close(curve(well, 2)[:, 0], 624 * well**-14 - 168 * well**-8, 2e-3)


@settings(max_examples=8)
@given(seed=st.integers(0, 999), told=st.sampled_from([None, 1, 0.5]), is_periodic=st.booleans())
def test_noisy_uneven_columns_are_smoothed_each_by_its_own_noise(seed, told, is_periodic):
    rng, noise = np.random.default_rng(seed), np.array([1e-2, 1e-4])
    x = rng.permutation([0, 2 * np.pi, *(2 * np.pi * rng.beta(1.2, 1, 1000)).round(2)])  # with repeats
    exact = np.stack([np.sin(2 * x), np.exp(np.cos(x))], axis=1)
    y, outside = exact + noise * rng.normal(size=exact.shape), "periodic" if is_periodic else "tangent"
    table = Table.from_data(x, y, noise=told and told * noise, outside=outside)
    curve, knots = by_scipy(table), np.asarray(table.knots)
    assert (knots[0], knots[-1]) == (0, 2 * np.pi) and table.outside == outside
    assert (np.sqrt(((curve(x) - exact) ** 2).mean(0)) < noise / 3).all()
    for order in range(3):
        np.testing.assert_allclose(curve(knots[1:-1] - 1e-13, order), curve(knots[1:-1], order), atol=1e-9)
        if is_periodic:
            np.testing.assert_allclose(curve(knots[0], order), curve(knots[-1], order), atol=1e-9)


def test_weak_waves_and_a_narrow_peak_are_not_taken_for_noise():
    x, noise = np.linspace(0, 6, 3000), np.random.default_rng(0).normal(size=3000)
    exact = np.stack([1.5 * np.sin(30 * x), 100 / (1 + (50 * (x - 2.2)) ** 2)], axis=1)
    assert ((by_scipy(Table.from_data(x, exact + noise[:, None]))(x) - exact).std(0) < 0.5).all()  # half the noise


@pytest.mark.parametrize("count", [2, 3, 6, 7, 12, 40])
def test_few_exact_samples_are_followed(count):
    r = np.linspace(2, 6, count)
    assert_close(by_scipy(Table.from_data(r, morse(r)[0]))(r)[:, 0], morse(r)[0], 1e-4)
    rough = np.arange(count) ** 2 % 5
    assert_close(by_scipy(Table.from_data(r, rough, noise=0))(r)[:, 0], rough, 1e-10)


def test_a_sample_counts_by_its_own_noise():
    x = np.linspace(0, 1, 50)
    is_poor = np.arange(50) % 5 == 2
    table = Table.from_data(x, x**2 + 0.3 * is_poor, noise=np.where(is_poor, 1, 1e-4))
    assert_close(by_scipy(table)(x)[:, 0], x**2, 1e-6)


def test_with_x64_off_the_fit_is_still_in_float64():
    r = np.linspace(1.5, 6, 5000)
    with jax.enable_x64(False):
        table = Table.from_data(r, morse(r)[0].round(6))
    assert table.dtype == "float32"
    assert_close(by_scipy(table)(r, 2)[:, 0], morse(r)[1], 2e-3)


X = np.arange(20.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Table.from_data(X, X[1:]), ValueError, r"\(20,\) and \(19,\)"),
        (lambda: Table.from_data([1, 1], [2, 3]), ValueError, "2 or more different"),
        (lambda: Table.from_data(X, np.where(X == 6, np.nan, X)), ValueError, "nan at x = 6 "),
        (lambda: Table.from_data(np.where(X == 6, np.inf, X), X), ValueError, "sample 6 was inf"),
        (lambda: Table.from_data(X, 1j * X), TypeError, "real numbers"),
        (lambda: Table.from_data(X, X, noise=-1), ValueError, "0 or more, but held -1"),
        (lambda: Table.from_data(X, X, noise=[1, 2]), ValueError, r"noise .* shape \(2,\)"),
        (lambda: Table.from_data(X, X, outside="periodic"), ValueError, "exactly one period"),
        (lambda: jax.jit(Table.from_data)(X, X), TypeError, "from_values"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
