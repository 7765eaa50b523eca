import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradlib
from gradlib import debug, math
from tests.quick import quick_jit


def root_or_cube(x):
    return math.cond(x > 0, lambda: math.sqrt(x), lambda: math.pow(x, 3))


X = np.array([4.0, 0.0, -2.0])
DERIVATIVES = [[1 / 4, 0, 12], [-1 / 32, 0, -12], [3 / 256, 6, 6]]


def test_a_known_predicate_runs_one_branch(capsys):
    assert [jax.grad(root_or_cube)(x) for x in X] == DERIVATIVES[0]
    assert math.cond(0, lambda: debug.print(1.0, message="true"), lambda: debug.print(2.0, message="false")) == 2
    jax.effects_barrier()
    assert capsys.readouterr().out == "false\n"


def test_the_other_branch_adds_no_nan_at_any_order():
    first = jax.grad(root_or_cube)
    found = quick_jit(lambda x: (first(x), jax.grad(first)(x), jax.hessian(first)(x)))
    np.testing.assert_allclose(np.transpose([found(x) for x in X]), DERIVATIVES)


def test_nor_when_vmap_runs_both_branches():
    first = gradlib.derivative(jax.vmap(root_or_cube))
    found = quick_jit(lambda x: (first(x), gradlib.derivative(first)(x), jax.vmap(jax.grad(root_or_cube))(x)))(X)
    np.testing.assert_allclose(found, [DERIVATIVES[0], DERIVATIVES[1], DERIVATIVES[0]])


@pytest.mark.parametrize("transform", [lambda f: f, quick_jit])
def test_branches_may_be_arrays_numbers_and_pytrees(transform):
    def f(pred, x):
        pair = math.cond(pred, lambda: {"a": x, "b": 1.0}, lambda: {"a": 0.0, "b": 5 * x})
        return pair["a"] + pair["b"] + math.cond(pred, 2 * x, lambda: 7 * x) + math.cond(pred, 0, x)

    run = transform(jax.value_and_grad(f, 1))
    for pred, expected in [(True, [7, 3]), (False, [26, 13])]:
        np.testing.assert_array_equal(run(pred, np.float32(2)), np.array(expected, "float32"), strict=True)


def test_a_branch_is_traced_afresh_at_each_call():
    values = [1.0]

    def latest():
        return values[-1]

    assert math.cond(True, latest, 0.0) == 1
    values.append(2.0)
    assert math.cond(True, latest, 0.0) == 2


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([True], 1.0, 2.0), ValueError, "pred must be a scalar"),
        ((0.5, 1.0, 2.0), TypeError, "pred must be a boolean"),
        ((True, np.ones(2), 1.0), ValueError, r"one shape, but gave \(2,\) and \(\)"),
        ((True, lambda: jnp.ones(2), np.ones(3)), ValueError, "one shape"),
        ((True, np.float32(1), np.float64(1)), TypeError, "one dtype, but gave float32 and float64"),
        ((False, lambda: np.int32(1), 0.5), TypeError, "one dtype"),
        ((True, lambda: (1.0, 2.0), 1.0), ValueError, "one structure"),
    ],
)
def test_refusals(args, error, message):
    with pytest.raises(error, match=message):
        math.cond(*args)
