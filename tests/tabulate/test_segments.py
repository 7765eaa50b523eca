import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gradlib import Table
from gradlib.tabulate import segment_contract
from tests.quick import quick_jit
from tests.tabulate.oracle import assert_close, plain_lookup, random_table

RNG = np.random.default_rng(0)
TABLES = [random_table(RNG, 2) for _ in range(2)]
STACK = Table.stack(TABLES)


def plain(table, x, weights, ids, count, gate):
    return jax.ops.segment_sum(weights[:, :, None] * (plain_lookup(table, x) * gate)[:, None], ids, count)


@functools.partial(jax.jit, static_argnames="is_sorted")
def compiled(x, weights, ids, gate, which, is_sorted):
    return segment_contract(STACK, x, weights, ids, 3, gate=gate, which=which, indices_are_sorted=is_sorted)


@pytest.mark.slow
@given(st.lists(st.integers(-2, 4), min_size=13, max_size=13), st.booleans())
@example([1] * 13, False)
@example([0] * 4 + [1] * 4 + [2] * 5, True)
@settings(max_examples=30)
def test_any_ids_give_the_plain_sum_and_dropped_edges_may_hold_nan(ids, is_sorted):
    rng, ids = np.random.default_rng(0), np.array(sorted(ids) if is_sorted else ids)
    x, weights, gate, which = rng.normal(size=13), *rng.normal(size=(2, 13, 2)), rng.integers(2, size=13)
    values = np.where(which[:, None], *(plain_lookup(table, x) for table in TABLES[::-1]))
    want = np.einsum("se,ec,em->scm", ids == np.arange(3)[:, None], weights, values * gate)
    for array in x, weights, gate:
        array[(ids < 0) | (ids > 2)] = np.nan
    np.testing.assert_allclose(compiled(x, weights, ids, gate, which, is_sorted), want, atol=1e-12)


@pytest.mark.parametrize("gate_shape", [(5, 2), (2,)])
def test_second_derivatives_in_every_argument(gate_shape):
    ids, point = np.array([1, 0, 1, 7, 1]), (TABLES[0], *(RNG.normal(size=s) for s in ((5,), (5, 2), gate_shape)))

    def product(op):
        slopes = jax.grad(lambda a: jnp.sin(op(*a[:3], ids, 2, gate=a[3])).sum())
        return quick_jit(lambda a: jax.jvp(slopes, (a,), (a,)))(point)

    assert_close(product(segment_contract), product(plain), 1e-10)


def test_a_broken_promise_of_order_is_refused_or_nan():
    arguments = np.zeros(13), np.ones((13, 2)), np.arange(13)[::-1] % 3
    with pytest.raises(ValueError, match="must not fall"):
        segment_contract(TABLES[0], *arguments, 3, indices_are_sorted=True)
    assert np.isnan(compiled(*arguments, arguments[1], np.zeros(13, int), True)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": np.ones(3)}, "x and weights must"),
        ({"segment_ids": [0, 1]}, "segment_ids must have the shape"),
        ({"segment_ids": [0.0, 1.0, 1.0]}, "segment_ids must hold integers"),
        ({"num_segments": -1}, "num_segments must be 0 or more"),
        ({"gate": np.ones((2, 2))}, "gate must broadcast"),
        ({"table": STACK, "which": [0, 1]}, "which must broadcast"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"table": TABLES[0], "x": np.ones(3), "weights": np.ones((3, 1)), "segment_ids": [0, 1, 1]}
    with pytest.raises((ValueError, TypeError), match=message):
        segment_contract(**good | {"num_segments": 2} | change)
