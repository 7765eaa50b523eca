import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import debug


def test_each_run_prints_its_own_values_and_the_text_as_it_is(printed):
    f = jax.jit(lambda x: debug.print(x, [x + 1, "then {}", np.arange(2)], "{x} 100%"))
    for x in (1, 5):
        assert f(x) == x
        assert printed() == [f"{{x}} 100% {x + 1} then {{}} [0 1]"]


def test_data_may_be_one_array_and_gets_no_gradient(printed):
    assert jax.grad(lambda x, y: 2 * debug.print(x, y * jnp.ones(2)), (0, 1))(1.0, 3.0) == (2, 0)
    assert printed() == ["[3. 3.]"]


def test_one_line_shows_all_lanes(printed):
    jax.vmap(lambda x: debug.print(debug.print(x, [x], "lanes"), [jnp.int32(7)], "shared"))(jnp.arange(3))
    assert sorted(printed()) == ["lanes [0 1 2]", "shared 7"]


def test_the_message_must_be_text():
    with pytest.raises(TypeError, match="message must be a string"):
        debug.print(1.0, message=1)
