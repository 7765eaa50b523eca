import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from jax.tree_util import Partial

from gradlib import Table
from gradlib.tabulate import contract, lookup, segment_contract
from tests.quick import quick_jit, slow_unless
from tests.tabulate.oracle import assert_close, by_scipy

pytestmark = pytest.mark.usefixtures("quick_compilation")

KNOTS = np.array([1.0, 1.3, 1.8, 2.1, 2.6, 3.0])  # without 0, where empty slots would read
EVEN = np.linspace(1, 3, 6)
POINTS = np.array([-7.3, 0.9, 1.0, 1.7, 2.9, 3.1, 11.4])
OUTSIDES = ["tangent", "zero", "clamp", "nan", ("clamp", "zero"), ("nan", "tangent"), "periodic"]


def ripple(phase, x):
    """Its period is 2."""
    return jnp.stack([2 + jnp.sin(jnp.pi * x + phase), jnp.cos(jnp.pi * x - phase)])


RIPPLE = Partial(ripple, np.array(0.4))


def samples(x):
    return np.stack([2 + np.sin(np.pi * x + 0.4), np.cos(np.pi * x - 0.4)], axis=1)


BUILDERS = {
    "fit": functools.partial(Table.fit, RIPPLE, 1, 3, tol=1e-4),
    "from_function": functools.partial(Table.from_function, RIPPLE, KNOTS),
    "from_values": functools.partial(Table.from_values, KNOTS, samples(KNOTS)),
    "from_data": functools.partial(Table.from_data, np.linspace(1, 3, 99), samples(np.linspace(1, 3, 99)).round(4)),
    "from_deepmd": lambda **options: Table.from_deepmd(*Table.from_function(RIPPLE, EVEN).to_deepmd(), **options),
}


def expected(table, outside, x, order):
    """From the rows between the end knots alone."""
    curve = by_scipy(table)
    if outside == "periodic":
        return curve(x, order, extrapolate="periodic")
    out = curve(x, order)
    for name, end, is_beyond in zip([outside] * 2 if isinstance(outside, str) else outside, (1, 3), (x < 1, x > 3)):
        value, slope = {"tangent": (1, 1), "clamp": (1, 0), "zero": (0, 0), "nan": (np.nan, np.nan)}[name]
        value, slope = value * curve(end), slope * curve(end, 1)
        out[is_beyond] = [value + (x[is_beyond, None] - end) * slope, slope, 0 * slope][order]
    return out


@pytest.fixture(scope="module")
def members():
    return [BUILDERS["from_function"](outside=outside) for outside in OUTSIDES]


@quick_jit
def of_each_member(stack, x):
    return [lookup(stack, x, order=order, which=np.arange(len(OUTSIDES))[:, None]) for order in range(3)]


@pytest.mark.parametrize("builder", slow_unless(["from_function", "from_data"], BUILDERS))
def test_every_builder_with_every_outside_in_one_stack(builder):
    tables = [BUILDERS[builder](outside=outside) for outside in OUTSIDES]
    stack = Table.stack([jax.device_get(table).padded(40) for table in tables])
    assert stack.outside == [table.outside for table in tables] == OUTSIDES
    for order, found in enumerate(of_each_member(stack, POINTS)):
        want = [expected(table, outside, POINTS, order) for table, outside in zip(tables, OUTSIDES)]
        np.testing.assert_allclose(found, want, atol=1e-10)
    for table in tables:
        assert_close(by_scipy(table)(KNOTS), samples(KNOTS), 1e-3)
        assert (table.error is not None) == (builder == "fit")
    for order in range(3):
        np.testing.assert_allclose(*by_scipy(tables[-1])([1, 3], order), atol=1e-10)


@pytest.mark.parametrize("outside", slow_unless(["nan"], ["nan", ("clamp", "zero"), "periodic"]))
def test_the_sums_and_their_gradients(members, outside):
    table, weights, ids = members[OUTSIDES.index(outside)], np.arange(1.0, 8)[:, None], np.array([0, 0, 1, 1, 1, 2, 2])

    def sums(x):
        by_slot = contract(table, x[None], weights * (ids == 1)[:, None])
        return by_slot, contract(table, x[2:5], weights[2:5]), segment_contract(table, x, weights, ids, 4)[:, 0]

    (masked, inside, by_segment), slopes = quick_jit(lambda x: (sums(x), jax.grad(lambda x: sums(x)[2].sum())(x)))(
        POINTS
    )
    terms = weights * expected(table, outside, POINTS, 0)
    np.testing.assert_allclose(by_segment, [terms[ids == i].sum(0) for i in range(4)], atol=1e-12)
    np.testing.assert_allclose(masked[0, 0], (terms * (ids == 1)[:, None]).sum(0))
    assert_close(inside[0], terms[2:5].sum(0))
    np.testing.assert_allclose(slopes, (weights * expected(table, outside, POINTS, 1)).sum(1), atol=1e-11)


@pytest.mark.slow
def test_on_the_tpu_kernels(members):
    stack, which = Table.stack(members).astype("float32"), np.arange(len(OUTSIDES))[:, None]
    with pltpu.force_tpu_interpret_mode():
        found = lookup(stack, POINTS.astype("float32"), which=which, implementation="pallas_tpu")
    np.testing.assert_allclose(found, [expected(*each, POINTS, 0) for each in zip(members, OUTSIDES)], atol=2e-5)


def test_infinite_and_huge_points(members):
    x = np.array([-np.inf, np.inf, np.nan, 1e300, -1e17, 1 - 1e-16, 3.0])
    values, slopes, curvatures = of_each_member(Table.stack([each.padded(40) for each in members]), x)
    assert not values[1, :2].any() and not slopes[1:3, :2].any() and np.isnan(values[:, 2]).all()
    assert_close(values[2, :2], samples(KNOTS[[0, -1]]))
    assert np.isnan(values[-1, :2]).all() and (abs(values[-1, 3:]) < 3.1).all()
    assert_close(curvatures[-1, 5:], by_scipy(members[-1])([1, 1], 2), 1e-10)


def test_outside_survives_every_method(members, tmp_path):
    for table in members[4], members[-1]:
        table.save(tmp_path / "table")
        others = [table.measure(RIPPLE), table.padded(9), Table.stack([table] * 2)[1], Table.load(tmp_path / "table")]
        others += [table.with_function(RIPPLE), table.astype("float32"), table.astype("float32").astype("float64")]
        for other in others:
            assert other.outside == table.outside and repr(table.outside) in repr(other)
            assert_close(np.asarray(other.coefficients)[[0, -1]], np.asarray(table.coefficients)[[0, -1]], 1e-6)
    assert members[-1].covers(np.array([-9, np.inf])).tolist() == [True, False]
    nested = Table.stack([Table.stack(members[:2]), Table.stack([members[-1]] * 2)])
    assert [each.outside for each in (nested[0], nested[0][1], nested[1])] == [OUTSIDES[:2], "zero", "periodic"]


def test_vmap_over_a_stack_whose_members_differ_is_right_or_refused(members):
    found = quick_jit(jax.vmap(lambda table: table(POINTS)))(Table.stack(members[:3]))
    assert_close(found, np.stack([expected(*each, POINTS, 0) for each in zip(members[:3], OUTSIDES)]))
    with pytest.raises(ValueError, match="which="):
        jax.vmap(lambda table: table(POINTS))(Table.stack(members))
    with pytest.raises(ValueError, match="one outside"):
        jax.vmap(lambda table: table.with_function(RIPPLE))(Table.stack(members[:3]))


@functools.cache
def periodic_builder():
    return quick_jit(functools.partial(Table.from_values, outside="periodic"))


@settings(max_examples=10)
@given(seed=st.integers(0, 999))
def test_a_periodic_table_is_smooth_at_every_knot_and_its_seam_whatever_the_values(seed):
    rng = np.random.default_rng(seed)
    knots, values = np.cumsum(rng.uniform(0.2, 1, 7)), rng.normal(size=(7, 2))
    curve, seam = by_scipy(periodic_builder()(knots, values)), (values[:1] + values[-1:]) / 2
    assert_close(curve(knots), np.concatenate([seam, values[1:-1], seam]))
    for order in range(3):
        np.testing.assert_allclose(curve(knots[1:] - 1e-13, order), curve([*knots[1:-1], knots[0]], order), atol=1e-8)
    # The seam is a knot like any other: the same curve results if the table starts one knot later.
    later = periodic_builder()(
        np.append(knots[1:], knots[1] + np.ptp(knots)), np.concatenate([values[1:-1], seam, values[1:2]])
    )
    x = np.linspace(0, 9, 50)
    assert_close(by_scipy(later)(x, extrapolate="periodic"), curve(x, extrapolate="periodic"), 1e-11)


@pytest.mark.slow
def test_a_period_that_is_slightly_off_does_not_spoil_the_last_row():
    table, x = Table.from_function(RIPPLE, np.linspace(1, 3.00001, 400), outside="periodic"), np.linspace(1, 3, 999)
    assert_close(by_scipy(table)(x, 2), -(np.pi**2) * (samples(x) - [2, 0]), 1e-4)


def test_a_traced_function_that_is_not_periodic_gives_nan():
    build = quick_jit(
        lambda rate: Table.from_function(lambda x: jnp.cos(rate * x), KNOTS, outside="periodic").coefficients
    )
    assert np.isfinite(build(np.pi)).all() and np.isnan(build(np.pi / 2)).all()  # whose slopes differ


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BUILDERS["from_values"](outside="wrap"), "outside must be one of .* but was 'wrap'"),
        (lambda: BUILDERS["from_values"](outside=("periodic", "zero")), "outside must be"),
        (lambda: BUILDERS["from_values"](outside=None), "outside must be"),
        (lambda: Table.from_function(RIPPLE, KNOTS * 0.9, outside="periodic"), "same at both ends .* value"),
        (lambda: Table.fit(jnp.square, -1, 1, outside="periodic"), "slope is -2 at x = -1 and 2 at x = 1"),
        (lambda: Table.fit(RIPPLE, 1, 3.00001, max_rows=99, outside="periodic"), "Give the period exactly"),
        (lambda: Table.from_function(RIPPLE, EVEN, outside="zero").to_deepmd(), "must have outside='tangent'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
