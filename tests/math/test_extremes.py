import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import compat, debug, math


@pytest.mark.parametrize(("dtype", "power"), [("bfloat16", 258), ("float16", 2050), ("float32", 2**24 + 2)])
def test_the_slope_of_a_large_even_power_keeps_its_sign(dtype, power):
    assert float(jax.grad(lambda x: math.pow(x, power))(jnp.array(-1, dtype))) == -power


@pytest.mark.parametrize("x", [2.0**-14, 0.0])
def test_div_does_not_overflow_on_the_way_under_loss_scaling(x):
    assert float(jax.grad(lambda y: 1024 * math.div(jnp.float16(x), y))(jnp.float16(2**-7))) == -1024 * x * 2**14


def test_abs_has_a_direction_at_infinity_and_where_it_overflows():
    z = jnp.array([complex(np.inf, 0), complex(1, -np.inf), complex(3e38, 3e38)], "complex64")
    np.testing.assert_allclose(jax.vmap(jax.grad(math.abs))(z), [1, 1j, (1 - 1j) / 2**0.5], rtol=1e-6)


@pytest.mark.parametrize(
    "op", [math.reduce_mean, math.reduce_sum, math.abs, compat.matrix_diag, lambda x: debug.scalar_summary("n", x)]
)
def test_integers_that_would_wrap_are_refused(op):
    with jax.enable_x64(False), pytest.raises(TypeError, match="must fit the dtype int32"):
        op(np.array([3_000_000_000]))


@pytest.mark.parametrize("power", [0, 1, 2.0])
def test_whole_powers_at_zero_make_no_nan_on_the_way(power):
    with jax.debug_nans(True):
        assert jax.hessian(lambda x: math.pow(x, power))(0.0) == power * (power - 1)
