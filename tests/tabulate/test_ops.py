import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib import Table
from gradlib.tabulate import contract, lookup
from gradlib.tabulate.kernels import cpu
from gradlib.tabulate.kernels.cpu import products
from tests.quick import quick_jit
from tests.tabulate.oracle import KNOTS, assert_close, plain_contract, plain_lookup, random_table, slots


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def value_and_gradients(op, *args):
    def run(*args):
        out, pull = jax.vjp(op, *args)
        return out, pull(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    return (jax.jit if op is contract else quick_jit)(run)(*args)


@pytest.mark.parametrize(
    ("atoms", "count", "components", "width", "dtype"),
    [(5, 1, 2, 1, "float64"), (7, 53, 4, 7, "float32"), (5, 33, 9, 129, "float64"), (11, 301, 1, 1030, "float64")],
)
@pytest.mark.slow
def test_awkward_sizes_in_tiles_that_overlap(rng, monkeypatch, atoms, count, components, width, dtype):
    monkeypatch.setattr(cpu, "_goes_per_atom", lambda *_: False)
    monkeypatch.setattr(products, "_MOST_TILE_BYTES", 3 * 24 * width * np.dtype(dtype).itemsize)
    live = np.resize([0, 1, 32, 33, count], atoms)
    args = random_table(rng, width, dtype=dtype), *(a.astype(dtype) for a in slots(rng, atoms, count, components, live))
    got = value_and_gradients(contract, *args)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(got)} == {dtype}
    assert_close(got, value_and_gradients(plain_contract, *args), 100 * np.finfo(dtype).eps)


@pytest.mark.slow
@given(seed=st.integers(0, 2**32 - 1), live=st.lists(st.integers(0, 60), min_size=3, max_size=3))
def test_the_order_of_slots_does_not_matter(seed, live):
    rng = np.random.default_rng(seed)
    table, (x, weights), shuffled = random_table(rng, 3), slots(rng, 3, 60, 2, live), rng.permutation(60)
    want = plain_contract(table, x, weights)
    assert_close(contract(table, x, weights), want)
    assert_close(contract(table, x[:, shuffled], weights[:, shuffled]), want)


@settings(max_examples=8)
@given(widths=st.lists(st.floats(1e-3, 1.0), min_size=1, max_size=33))
def test_rows_are_found_on_and_beside_any_knots(widths):
    knots = np.cumsum([-1.0, *widths])
    table = random_table(np.random.default_rng(0), 1, knots).padded(33)
    x = np.resize(np.concatenate([knots, knots - 1e-9, knots + 1e-9]), 102)
    assert_close(lookup(table, x), jax.jit(plain_lookup)(table, x))


@settings(max_examples=8)
@given(seed=st.integers(0, 999), unevenness=st.sampled_from([0, 0.12, 0.45]))
def test_many_points_find_their_rows_whether_or_not_the_knots_are_even(seed, unevenness):
    rng = np.random.default_rng(seed)
    knots = (np.arange(20) + unevenness * rng.uniform(-1, 1, 20)) * rng.uniform(0.1, 1) - 3
    table, beside = random_table(rng, 1, knots), [np.nextafter(knots, side) for side in (-99, 99)]
    x = np.resize(np.concatenate([knots, *beside, rng.uniform(-9, 29, 999)]), 4096)
    assert_close(lookup(table, x), jax.jit(plain_lookup)(table, x))
    assert np.isfinite(lookup(table, np.resize([-1e300, 1e300, np.nan], 4096))[:3, 0]).tolist() == [True, True, False]


@pytest.mark.slow
def test_many_points_on_even_knots_under_vmap_and_grad(rng):
    stack = Table.stack([random_table(rng, 1, np.linspace(0, 2, 20) ** power) for power in (1, 2)])
    x = rng.uniform(-1, 5, (2, 4096))

    def both(read):
        gradient = jax.grad(lambda table, x: jnp.sin(read(table, x)).sum(), (0, 1))
        return quick_jit(lambda: (jax.vmap(gradient)(stack, x), jax.vmap(gradient, (None, 0))(stack[0], x)))()

    assert_close(both(lookup), both(plain_lookup))


def test_float32_next_to_knots():
    table = Table.fit(lambda x: jnp.sin(x)[None], -1.0, 30.0, tol=1e-5, dtype="float32")
    knots = np.asarray(table.knots)
    x = np.concatenate([np.nextafter(knots, np.float32(side)) for side in (-99, 99)])
    assert_close(lookup(table, x, order=1)[:, 0], np.cos(x.astype("float64")), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (2, 1, 4), (3, 4), (5, 2, 3, 4)])
def test_a_gate_broadcasts(rng, shape):
    table, (x, weights), gate = random_table(rng, 4), slots(rng, 2, 3, 2), rng.normal(size=shape)
    assert_close(contract(table, x, weights, gate=gate), plain_contract(table, x, weights, gate))


def test_which_picks_members_of_different_lengths(rng):
    members = random_table(rng, 2, KNOTS[1:4]), random_table(rng, 2)
    (x, weights), which = slots(rng, 2, 40, 3, live=[10, 38]), np.arange(40) % 2
    x[0, :4] = KNOTS[[1, 0, 3, 5]]  # the ends of each

    def ours(members, x):
        return contract(Table.stack(members), x, weights, which=which)

    def plain(members, x):
        return sum(plain_contract(m, x, weights * (which == i)[:, None]) for i, m in enumerate(members))

    assert_close(value_and_gradients(ours, members, x), value_and_gradients(plain, members, x))
    both = lookup(Table.stack(members), 0.05, which=[0, 1])
    assert_close(both, jnp.stack([plain_lookup(member, jnp.array(0.05)) for member in members]))


def test_a_traced_which_out_of_range_gives_nan(rng):
    table = Table.stack([random_table(rng, 1)] * 2)
    out = jax.jit(lambda which: lookup(table, 0.5, which=which))(jnp.array([-1, 0, 1, 2, 2**32]))
    assert np.isnan(out[:, 0]).tolist() == [True, False, False, True, True]


def test_nan_in_gives_nan_out_at_every_order_and_through_a_zero_weight(rng):
    table, (x, weights) = random_table(rng, 2), slots(rng, 3, 60, 1, live=[5, 5, 5])
    x[1, 40], weights[1, 40], weights[2, 50] = np.nan, 0, np.nan
    assert np.isnan(contract(table, x, weights)).all(axis=(1, 2)).tolist() == [False, True, True]
    assert all(np.isnan(lookup(table, np.nan, order=order)).all() for order in (0, 5, 6))


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_axes(rng, shape):
    args = random_table(rng, 4), *slots(rng, *shape)
    assert_close(value_and_gradients(contract, *args), value_and_gradients(plain_contract, *args))


def test_with_x64_off(rng):
    table, (x, weights) = random_table(rng, 2, dtype="float32"), slots(rng, 2, 30, 2, live=[3, 30])
    want = value_and_gradients(plain_contract, table.astype("float64"), x, weights)[1]
    with jax.enable_x64(False):
        out = value_and_gradients(contract, table, x, weights)[1]
    assert_close(out, want, 1e-5)


def test_strict_promotion_settings_are_respected(rng):
    table, (x, weights) = Table.stack([random_table(rng, 2)] * 2), slots(rng, 2, 31, 2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        out, _ = value_and_gradients(lambda *args: contract(*args, which=1), table, x, weights)
    assert_close(out, plain_contract(table[1], x, weights))


X, W = np.zeros(3), np.zeros((3, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda t: lookup(t, X.astype("float32")),
            TypeError,
            "x must have the table's dtype, float64, but had float32",
        ),
        (lambda t: lookup(t, 1j), TypeError, "complex"),
        (lambda t: contract(t, X, W.astype("float32")), TypeError, "weights must have"),
        (lambda t: contract(t, X, W, gate=X.astype("float32")), TypeError, "gate must have"),
        (lambda t: lookup(t.coefficients, X), TypeError, "gradlib.Table"),
        (lambda t: lookup(t, X, order=-1), ValueError, "order must be 0 or more"),
        (lambda t: jax.jit(lambda d: lookup(t, X, order=d))(1), TypeError, "order must be a static"),
        (lambda t: lookup(t, X, implementation="triton"), ValueError, "implementation must be one of"),
        (lambda t: contract(t, X, W.T), ValueError, r"\(3,\) and \(2, 3\)"),
        (lambda t: contract(t, np.zeros((2, 3)), np.zeros((4, 3, 2))), ValueError, "broadcast"),
        (lambda t: contract(t, X, W, gate=np.zeros(5)), ValueError, "gate must broadcast"),
        (lambda t: contract(t, X[:1], W[:1], gate=np.zeros((5, 4))), ValueError, "the 1 slots"),
        (lambda t: lookup(t, X, which=0), ValueError, "stacked table and only then"),
        (lambda t: lookup(Table.stack([t]), X), ValueError, "which must be given"),
        (lambda t: lookup(Table.stack([t]), X, which=-1), ValueError, r"\[0, 1\), but held -1"),
        (lambda t: lookup(Table.stack([t]), X, which=0.0), TypeError, "integers"),
    ],
)
def test_refusals(rng, call, error, message):
    with pytest.raises(error, match=message):
        call(random_table(rng, 4))


def test_a_few_points_give_a_stack_the_derivatives_of_its_members(rng):
    """They take a way of their own. Two points share a row, and two lie beyond the ends."""
    stack = Table.stack([random_table(rng, 2), random_table(rng, 2)])
    x, which = np.array([0.3, 0.3, 0.3, KNOTS[0] - 1, KNOTS[-1] + 1]), np.array([1, 1, 0, 1, 0])

    def of_members(stack, x):
        return jnp.where(which[:, None], plain_lookup(stack[1], x), plain_lookup(stack[0], x))

    def two_orders(f):
        gradient = jax.grad(lambda stack, x: (f(stack, x) ** 2).sum(), (0, 1))
        return quick_jit(lambda *point: jax.jvp(gradient, point, jax.tree.map(jnp.cos, point)))(stack, x)

    assert_close(two_orders(lambda stack, x: lookup(stack, x, which=which)), two_orders(of_members))


@pytest.mark.parametrize("shape", [(7,), (2, 3)])
def test_short_calls_without_jit_match_the_plain_sums(rng, shape):
    """They take a point at a time."""
    table, x, weights = (
        random_table(rng, 3),
        rng.uniform(KNOTS[0] - 1, KNOTS[-1] + 1, shape),
        rng.normal(size=(*shape, 2)),
    )
    assert_close(lookup(table, x, order=1), quick_jit(lambda x: plain_lookup(table, x, 1))(x))
    assert_close(contract(table, x, weights), quick_jit(plain_contract)(table, x, weights))
