"""An op is traced once for many calls, and compiling it loses none of its checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import array, math
from gradlib._core.arguments import is_traced
from gradlib._core.compiling import compiled, report_fault
from gradlib.array._operands import Integers


def test_new_values_reuse_a_trace_and_new_static_arguments_do_not():
    seen = []

    @compiled
    def scaled(x: jax.Array, factor: jax.typing.ArrayLike, mode: object = None) -> jax.Array:
        seen.append(mode)
        return x * factor

    x, mode = jnp.ones(2), [1]
    assert [scaled(x, factor, mode).tolist() for factor in (2.0, 3.0)] == [[2, 2], [3, 3]]
    scaled(x, mode=[1], factor=4.0)
    mode[0] = True
    scaled(x, 2.0, mode)
    assert repr(seen) == "[[1], [True]]"


def test_known_values_are_still_checked():
    x, integers = jnp.ones(2), jnp.int8([1, 1])
    for error, call in [
        (IndexError, lambda: array.gather(x, jnp.array([2]))),
        (TypeError, lambda: array.pad(integers, [[1, 1]], constant_values=jnp.array(300))),
        (ValueError, lambda: array.invert_permutation(integers)),
        (ValueError, lambda: array.quantize_and_dequantize(x, 1.0, -1.0, range_given=True)),
        (ValueError, lambda: array.fake_quant_with_min_max_vars_gradient(x, x, 1.0, -1.0)),
    ]:
        with pytest.raises(error, match="must"):
            call()
    assert array.pad(integers, np.array([[1, 0]]), constant_values=2.0).tolist() == [2, 1, 1]
    assert array.constant(x).tolist() == [1, 1]


def test_a_call_that_does_not_fit_the_signature_is_pythons_error():
    x = jnp.ones(2)
    for call in (lambda: array.identity(x, x), lambda: array.identity(x, input=x), lambda: array.identity(x, name=1)):
        with pytest.raises(TypeError, match="argument"):
            call()


def test_known_integers_reuse_a_trace_until_one_is_bad():
    seen = []

    @compiled
    def first_of(x: jax.Array, places: Integers) -> jax.Array:
        seen.append(is_traced(places))
        if not is_traced(places) and (np.asarray(places) < 0).any():
            raise IndexError("places must not be negative")
        report_fault(lambda: places < 0)
        return x[places[0]]

    x = jnp.arange(3.0)
    assert [first_of(x, places).item() for places in ([1, 0], np.array([2, 2]), [0, 1])] == [1, 2, 0]
    assert seen == [True]
    with pytest.raises(IndexError):
        first_of(x, [1, -1])
    with pytest.raises(IndexError):
        jax.make_jaxpr(lambda: first_of(np.ones(3), np.array([1, -1])))()


@pytest.mark.parametrize("given_as", [list, np.array, jnp.array])
def test_random_indices_are_read_or_refused_as_numpy_would(given_as):
    rng, x = np.random.default_rng(0), np.arange(10.0, 15)
    for places in rng.integers(-1, 7, (30, 2)).tolist():
        if all(0 <= i < 5 for i in places):
            assert array.gather(x, given_as(places)).tolist() == x[places].tolist()
        else:
            with pytest.raises(IndexError, match=r"must lie in \[0, 5\)"):
                array.gather(x, given_as(places))


def test_a_value_that_jit_would_wrap_or_round_is_still_refused():
    with jax.enable_x64(False):
        x = jnp.ones(2)
        for error, call in [
            (IndexError, lambda: array.gather(x, np.array([2**32]))),
            (IndexError, lambda: array.gather(x, [2**32 + 1])),
            (IndexError, lambda: array.gather(x, 2**32)),
            (ValueError, lambda: math.pow(jnp.uint8([2]), -1)),
            (ValueError, lambda: array.quantize_and_dequantize(x, 1 + 1e-12, 1.0, range_given=True)),
        ]:
            with pytest.raises(error, match="must"):
                call()
