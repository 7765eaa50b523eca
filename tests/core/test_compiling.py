"""An op is traced once for many calls, and compiling it loses none of its checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import array
from gradlib._core.compiling import compiled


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
