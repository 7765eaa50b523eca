import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import gradlib
from gradlib._core import apply


def larger(x, y):
    """A tie goes to x, where JAX's own rule would share it."""

    @jax.custom_vjp
    def body(x, y):
        return jnp.maximum(x, y)

    def forward(out, x, y):
        return x >= y

    def backward(x_won, g):
        return jnp.where(x_won, g, 0), jnp.where(x_won, 0, g)

    return apply(body, x, y, forward=forward, backward=backward)


@jax.custom_vjp
def recursive_sin(x):
    """The usual way to write a rule, on which jax.hessian fails."""
    return jnp.sin(x)


recursive_sin.defvjp(lambda x: (recursive_sin(x), x), lambda x, g: (g * jnp.cos(x),))


def nest(modes, f):
    return functools.reduce(lambda g, mode: mode(g), modes, f)


@pytest.mark.parametrize("modes", list(itertools.product((jax.jacrev, jax.jacfwd), repeat=3)))
def test_every_order_follows_the_rule_at_a_kink(modes):
    def f(x):
        return larger(x, 2.0) ** 4

    assert jax.jit(nest(modes, f))(2.0) == 48


def test_gradients_are_summed_over_broadcast_axes_and_keep_their_dtype():
    x, y = jnp.ones((3, 1), "float32"), jnp.array([0.0, 0.0, 2.0, 0.0])
    dx, dy = jax.grad(lambda x, y: larger(x, y).sum(), (0, 1))(x, y)
    np.testing.assert_array_equal(dx, np.full((3, 1), 3, "float32"), strict=True)
    np.testing.assert_array_equal(dy, [0, 0, 3, 0])


def test_pytree_arguments_and_integer_results():
    def scaled(parts, count):
        @jax.custom_vjp
        def body(parts, count):
            return [count * part for part in parts], count + 1

        def backward(count, g):
            return [count * part for part in g[0]], None

        return apply(body, parts, count, forward=lambda out, parts, count: count, backward=backward)

    def f(x, count):
        (a, b), more = scaled([x, x**2], count)
        return a * b * more

    assert jax.jit(jax.hessian(f))(2.0, 3) == 9 * 4 * 6 * 2


def test_a_replicated_argument_collects_the_gradients_of_all_shards():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ["i"])
    f = jax.shard_map(larger, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
    assert jax.jit(jax.grad(lambda y: f(jnp.arange(8.0), y).sum()))(4.5) == 5


def test_forward_mode_takes_closures_static_arguments_and_any_results():
    def outer(scale):
        def f(x, *, label):
            return {"y": recursive_sin(scale * x), "best": jnp.argmax(x), "label": label, "nothing": None}

        out = gradlib.forward_mode(f)(jnp.array([1.0, 2.0]), label="text")
        assert out["label"] == "text" and out["nothing"] is None
        return out["y"], out["best"]

    (_, best), (tangent, _) = jax.jvp(outer, (0.5,), (1.0,))
    assert best == 1
    np.testing.assert_allclose(tangent, [np.cos(0.5), 2 * np.cos(1.0)])


@pytest.mark.parametrize("modes", list(itertools.product((jax.jacrev, jax.jacfwd), repeat=3)))
def test_forward_mode_nests_on_a_rule_that_calls_itself(modes):
    np.testing.assert_allclose(nest(modes, gradlib.forward_mode(recursive_sin))(0.3), -np.cos(0.3))


@pytest.mark.parametrize("sin", [jnp.sin, recursive_sin])
@pytest.mark.parametrize("transform", [jax.jit, lambda f: f])
def test_hvp_on_a_pytree_and_its_gradient(sin, transform):
    def product(a):
        return gradlib.hvp(lambda p: sin(p["a"]) ** 2 * p["b"], {"a": a, "b": 3.0}, {"a": 1, "b": 0})

    np.testing.assert_allclose(transform(product)(0.4)["a"], 6 * np.cos(0.8))
    np.testing.assert_allclose(transform(product)(0.4)["b"], np.sin(0.8))
    np.testing.assert_allclose(transform(jax.grad(lambda a: product(a)["a"]))(0.4), -12 * np.sin(0.8))


def test_hvp_allows_python_branches():
    assert gradlib.hvp(lambda x: x**3 if x > 0 else x, 2.0, 1.0) == 12


def test_hvp_refuses_a_direction_of_another_shape():
    with pytest.raises(ValueError, match=r"shape of x, \(2,\), but had \(3,\)"):
        gradlib.hvp(jnp.sum, jnp.ones(2), jnp.ones(3))
    with pytest.raises(ValueError, match="structure of x"):
        gradlib.hvp(jnp.sum, jnp.ones(2), [jnp.ones(2)])


def test_a_numpy_cotangent_reaches_the_rule_as_a_jax_array():
    seen = []

    def backward(_, g):
        seen.append(g)
        return (g,)

    with jax.enable_x64(False):
        jax.vjp(lambda x: apply(jax.custom_vjp(lambda x: x), x, backward=backward), jnp.ones(2))[1](np.ones(2))
    assert [(isinstance(g, jax.Array), g.dtype) for g in seen] == [(True, np.float32)]
