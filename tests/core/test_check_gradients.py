"""JAX's own derivatives are the right rules here, and each wrong rule is made wrong in one known way."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from gradlib import check_gradients

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

DTYPES = [jnp.bfloat16, np.float32, np.float64]


def normal(*shape, dtype=float):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def with_backward(f, backward):
    wrapped = jax.custom_vjp(lambda x: f(x))
    wrapped.defvjp(lambda x: (f(x), x), lambda x, g: (backward(x, g).astype(x.dtype),))
    return wrapped


def with_slope(f, slope):
    return with_backward(f, lambda x, g: g * slope(x))


def sine_off_at(index, shape, factor=1.01):
    factors = np.ones(shape)
    factors[index] = factor
    return with_slope(jnp.sin, lambda x: jnp.cos(x) * factors)


def only_in(dtype, f):
    def strict(x):
        if x.dtype != dtype:
            raise TypeError("no kernel for this dtype")
        return f(x)

    return strict


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("f", [jnp.exp, lambda x: jnp.sin(300 * x)], ids=["exp", "sin(300 x)"])
def test_no_false_alarm_in_any_dtype(f, dtype):
    check_gradients(f, (np.array([0.5, -1.3, 0.01], dtype),))


RIGHT = {
    "inputs of every size": (jnp.log, np.logspace(-60, 60, 7)),
    "tiny inputs to an ordinary function": (jnp.exp, np.array([0, 1e-300, 1e-9])),
    "large inputs to an ordinary function": (jnp.sin, np.array([1e3, 1e10])),
    "a function on a tiny scale": (lambda x: 1e-20 * jnp.sin(1e20 * x), np.array([0, 3e-20])),
    "a large offset": (lambda x: 1e10 + x * x, 1.0),
    "stationary points": (lambda x: x**3 + jnp.cos(x), 0.0),
    "slopes that cancel": (lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2, normal(5)),
    "close to a pole": (lambda x: 1 / (x - 1), 1.0001),
    "close to kinks": (lambda x: jax.nn.relu(x) + jnp.median(x), np.array([-0.3, -1e-5, 1e-5, 2e-3, 2])),
    "saturated attention": (lambda x: jax.nn.softmax(x @ x.T) @ x, 3 * normal(4, 3)),
    "float32 inside": (lambda x: x * x + jnp.sin(x.astype("float32")), normal(5)),
    "a kernel for float32 alone": (only_in(np.float32, lambda x: jnp.sin(300 * x)), normal(5, dtype="float32")),
    "masked inputs": (jax.nn.logsumexp, np.array([-np.inf, 1, 50, 49])),
    "a branch in Python": (lambda x: x**3 if x > 0 else -x, 2.0),
}
SECOND_ORDER_TOO = {"stationary points", "slopes that cancel", "close to kinks", "saturated attention"}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name):
    f, x = RIGHT[name]
    check_gradients(f, (x,), order=2 if name in SECOND_ORDER_TOO else 1)


@pytest.mark.parametrize(("dtype", "x64"), [(np.float64, True), (np.float32, True), (np.float32, False)])
def test_one_percent_in_one_of_fifty_entries(dtype, x64):
    with jax.enable_x64(x64):
        with pytest.raises(AssertionError, match=r"^order 1, argument 0: .* worst at args\[0\]\[17\]\..*ences\.$"):
            check_gradients(sine_off_at(17, 50), (normal(50, dtype=dtype),))
        assert jax.config.jax_enable_x64 == x64


def test_one_entry_of_a_large_array_is_found():
    with pytest.raises(AssertionError, match=r"worst at args\[0\]\[61, 7\]"):
        check_gradients(sine_off_at((61, 7), (100, 50)), (normal(100, 50),))


def test_the_worst_of_several_entries_is_named():
    with pytest.raises(AssertionError, match=r"worst at args\[0\]\[3\].*Other entries found wrong: 2"):
        check_gradients(sine_off_at([0, 3, 4], 6, [1.01, 1.5, 0.9]), (np.linspace(0, 1, 6),))


WRONG = {
    "bfloat16": (with_slope(jnp.exp, lambda x: 1.05 * jnp.exp(x)), jnp.bfloat16(0.5)),
    "a kernel for float32 alone": (only_in(np.float32, sine_off_at(1, 3)), np.ones(3, "float32")),
    "only in float32": (with_slope(jnp.sin, lambda x: jnp.cos(x) * (1 + (x.dtype == "float32"))), np.float32(1)),
    "hidden by an offset in float32": (with_slope(lambda x: 1e8 + jnp.sin(x), jnp.zeros_like), np.float32(1)),
    "zero at a tiny input": (with_slope(lambda x: jnp.log(1 + x), jnp.zeros_like), 1e-20),
    "a small entry beside a large one": (
        with_slope(jnp.square, lambda x: jnp.where(x < 1, 3, 2) * x),
        np.array([1e-9, 1e9]),
    ),
    "a narrow bump left out": (with_slope(lambda x: x + jnp.exp(-((100 * x) ** 2)), jnp.ones_like), 0.01),
    "straight through": (with_slope(jnp.round, jnp.ones_like), 0.3),
    "beyond both sides of a kink": (with_slope(jax.nn.relu, lambda x: 2 + x), 0.0),
    "ignores the cotangent": (with_backward(jnp.sin, lambda x, g: jnp.cos(x)), 1.0),
    "not transposed": (with_backward(jnp.cumsum, lambda x, g: jnp.cumsum(g)), normal(3)),
    "conjugated": (with_slope(jnp.square, lambda z: 2 * z.conj()), 1 + 2j),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_is_caught(name):
    f, x = WRONG[name]
    with pytest.raises(AssertionError, match="order 1, argument 0: the derivative is wrong"):
        check_gradients(f, (x,), order=1)


@hypothesis.settings(max_examples=6, phases=["explicit", "generate"])
@hypothesis.example(12, 1, 0.0, -1e-4)
@hypothesis.given(st.integers(-30, 30), st.integers(-100, 100), st.floats(-1, 1), st.sampled_from([-1e-4, 1e-2, -2]))
def test_scale_changes_no_verdict(input_power, output_power, at, error):
    width, height = 10.0**input_power, 10.0**output_power

    def check(factor):
        f = with_slope(lambda x: height * jnp.exp(x / width), lambda x: factor * height / width * jnp.exp(x / width))
        check_gradients(f, (np.array([at, 2]) * width,), order=1)

    check(1)
    with pytest.raises(AssertionError, match="is wrong"):
        check(1 + error)


@pytest.mark.parametrize(
    ("f", "x", "order"),
    [
        (with_slope(jnp.sin, lambda x: jax.lax.stop_gradient(jnp.cos(x))), 0.5, 2),
        (with_backward(jnp.sin, lambda x, g: jax.lax.stop_gradient(g) * jnp.cos(x)), 0.5, 2),
        (with_slope(jnp.exp, with_slope(jnp.exp, lambda x: jax.lax.stop_gradient(jnp.exp(x)))), 0.5, 3),
        (with_slope(lambda x: x**3, lambda x: 3 * x), 1.0, 2),
        (with_slope(jnp.sin, jnp.ones_like), 0.0, 3),
    ],
    ids=["frozen input", "frozen cotangent", "frozen deeper", "right at 1 alone", "right at 0 alone"],
)
def test_the_first_wrong_order_is_named(f, x, order):
    check_gradients(f, (x,), order - 1)
    with pytest.raises(AssertionError, match=f"^order {order}, argument 0: the derivative is wrong"):
        check_gradients(f, (x,), order)


def test_pytrees_with_integers_complex_numbers_and_text():
    def f(sine, count, p, scale):
        assert type(count) is int and p["name"] == "text" and jax.typeof(scale).weak_type
        return {
            "y": sine(p["w"])[p["index"]] * jnp.abs(p["z"]) * scale**count,
            "z": p["z"] ** 2,
            "best": p["w"].argmax(),
        }

    p = {"w": normal(3), "z": np.array([1 + 2j]), "index": np.array([2, 2, 0]), "name": "text", "none": np.zeros(0)}
    check_gradients(f, (jnp.sin, 3, p, 0.7))
    with pytest.raises(AssertionError, match=r"argument 2: .* worst at args\[2\]\['w'\]\[2\]\. .* f\(\*args\)\['y'\]"):
        check_gradients(f, (sine_off_at(2, 3), 3, p, 0.7))
    check_gradients(f, (sine_off_at(2, 3), 3, p, 0.7), order=1, wrt=-1)


def test_rtol_admits_a_rule_that_approximates():
    check_gradients(sine_off_at(0, 2), (np.ones(2),), order=1, rtol=0.02)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (
            lambda x: jnp.where(x > 0, jnp.sqrt(x), 0),
            r"order 1, argument 0: .* not finite: it is NaN at args\[0\]\[1\]",
        ),
        (lambda x: jnp.abs(x + 1) ** 1.5, r"order 2, argument 0: .* not finite: .* at args\[0\]\[1\]"),
        (jnp.log, r"f\(\*args\)\[1\] is nan"),
        (with_backward(jnp.sin, lambda x, g: g[0]), "order 1: the derivative cannot be taken"),
        (with_slope(jnp.sin, lambda x: jax.pure_callback(np.cos, x, x)), "order 2: the derivative cannot be taken"),
    ],
)
def test_a_derivative_that_does_not_exist(f, message):
    with pytest.raises(AssertionError, match=message):
        check_gradients(f, (np.array([1.0, -1.0]),))


def test_a_forward_rule_with_another_value():
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.cos(x), x), lambda x, g: (g * jnp.cos(x),))
    with pytest.raises(AssertionError, match="the forward rule is wrong"):
        check_gradients(f, (0.3,))


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (jax.nn.relu, "kink"),
        (jnp.sign, "jumps"),
        (lambda x: x**2.5, "ends"),
        (with_slope(lambda x: 1e20 + x, lambda x: 2 + x), "rounding hides"),
    ],
)
def test_what_cannot_be_checked_does_not_pass_in_silence(f, reason):
    with pytest.warns(RuntimeWarning, match=rf"order 1, argument 0: args\[0\] could not be checked: .*{reason}"):
        check_gradients(f, (0.0,), order=1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check_gradients(jnp.sin, (1,)), ValueError, "arguments hold no floats"),
        (lambda: check_gradients(jnp.sin, (np.zeros(0),)), ValueError, "arguments hold no floats"),
        (lambda: check_gradients(jnp.tanh, (np.inf,)), ValueError, "is finite"),
        (lambda: check_gradients(lambda x: x > 0, (1.0,)), ValueError, "results of f hold no floats"),
        (lambda: check_gradients(jnp.sin, np.ones(2)), TypeError, r"such as \(x,\)"),
        (lambda: check_gradients(jnp.sin, (1.0,), order=0), ValueError, "order must be 1 or more"),
        (lambda: check_gradients(jnp.sin, (1.0,), wrt=1), ValueError, "wrt must point"),
        (lambda: check_gradients(jnp.sin, (1.0,), rtol=np.nan), ValueError, "rtol must lie"),
        (lambda: check_gradients(lambda x: {}["own error"], (1.0,)), KeyError, "own error"),
        (lambda: jax.jit(lambda x: check_gradients(jnp.sin, (x,)))(1.0), TypeError, "must be concrete"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
