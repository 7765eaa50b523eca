"""The suite itself: each kind of faulty op must fail it, and for the right reason."""

import jax
import jax.numpy as jnp
import pytest

from gradlib._core import apply
from tests.ops.case import Call, Case, Diff, Held
from tests.ops.checks import check_case

stop = jax.lax.stop_gradient


def cube(slope, value=lambda x: x**3):
    def op(x):
        x = jnp.asarray(x)
        return apply(jax.custom_vjp(value), x, forward=lambda out, x: x, backward=lambda x, g: (g * slope(x),))

    return op


def failed_checks(op, *calls, dtypes=()):
    with pytest.raises(AssertionError, match="faulty fails") as caught:
        check_case(Case("faulty", calls or [Call(Diff(2))], dtypes=dtypes), op)
    return str(caught.value)


@pytest.mark.parametrize(
    ("slope", "first_wrong"),
    [
        (lambda x: 3.000001 * x**2, 1),
        (lambda x: 3 * stop(x) ** 2, 2),
        (lambda x: 6 * stop(x) * x - 3 * stop(x) ** 2, 3),
    ],
)
def test_a_rule_fails_from_the_order_at_which_it_is_wrong(slope, first_wrong):
    report = failed_checks(cube(slope))
    assert [order for order in (1, 2, 3) if f"\norder {order}" in report] == list(range(first_wrong, 4))
    assert ("\nforward_mode" in report) == (first_wrong == 1)


def test_a_rule_that_is_wrong_only_for_complex_numbers_fails():
    report = failed_checks(cube(lambda x: 3 * jnp.conj(x) ** 2), dtypes=["complex128"])
    assert "\ncomplex128" in report and "\norder" not in report


def test_a_result_that_widens_fails():
    widening = cube(lambda x: 3 * x**2, lambda x: jnp.asarray(x, "float64") ** 3)
    assert "float32: the result has dtypes ['float64']" in failed_checks(widening, dtypes=["float32"])


def test_a_gradient_for_a_held_array_fails():
    assert "\norder 1['gradient']" in failed_checks(jnp.sin, Call(Held([0.5])))


def test_an_eager_result_that_differs_fails():
    def op(x):
        return jnp.full(x.shape, isinstance(x, jax.core.Tracer))

    assert "\neager against jit" in failed_checks(op, Call(Held([1])))


@pytest.mark.parametrize("op", [jnp.sin, jax.jit(cube(lambda x: x))])
def test_an_op_is_never_compared_with_itself(op):
    with pytest.raises(AssertionError, match="needs a `reference`"):
        check_case(Case("own oracle", [Call(Diff(2))]), op)
