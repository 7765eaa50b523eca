import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import array, custom_op, math
from tests.core.test_rules import nest

X = np.array([0.3, -1.2])


def cube_with(backward):
    def cube(x):
        return x**3

    return custom_op(cube, forward=lambda out, x: x, backward=backward)


@pytest.mark.parametrize("modes", list(itertools.product((jax.jacrev, jax.jacfwd), repeat=3)))
def test_a_rule_that_calls_other_ops_defines_three_orders_in_any_modes(modes):
    """The body has no derivative to fall back on."""
    sine = custom_op(
        lambda x: jax.lax.stop_gradient(jnp.sin(x)),
        forward=lambda out, x: x,
        backward=lambda x, g: (math.mul(g, math.cos(x)),),
    )
    np.testing.assert_allclose(nest(modes, sine)(0.3), -np.cos(0.3))


def test_forward_mode_inside_a_while_loop_and_linearize_and_its_transpose():
    cube = cube_with(lambda x, g: (3 * x**2 * g,))

    def twice(x):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, math.square(cube(s[1]))), (0, x))[1]

    np.testing.assert_allclose(jax.jvp(twice, (X,), (np.ones(2),))[1], 36 * X**35)
    push = jax.linearize(lambda x: array.tile(cube(x), [2]), X)[1]
    np.testing.assert_allclose(jax.jit(jax.vmap(push))(np.eye(2)), np.tile(np.diag(3 * X**2), 2))
    np.testing.assert_allclose(jax.linear_transpose(push, X)(np.ones(4))[0], 6 * X**2)


def test_gmres_solves_through_linear_ops():
    def operator(x):
        return math.add(math.mul(x, 4.0), array.gather(array.pad(x, [[1, 0]]), [0, 1, 2]))

    matrix, b = 4 * np.eye(3) + np.eye(3, k=-1), np.arange(1.0, 4)
    gradient = jax.jit(jax.grad(lambda b: jax.scipy.sparse.linalg.gmres(operator, b, tol=1e-12)[0].sum()))(b)
    np.testing.assert_allclose(gradient, np.linalg.inv(matrix).sum(0), rtol=1e-9)


def running(g, start):
    return jax.lax.scan(lambda total, x: (total + x, total + x), start, g)[1]


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, g: g + 1,
        lambda x, g: g - x,
        lambda x, g: g * g,
        lambda x, g: 3 * x**2,
        lambda x, g: jnp.clip(g, -1, 1),
        lambda x, g: g / jnp.linalg.norm(g),
        lambda x, g: jnp.where(x > 0, g, 1),
        lambda x, g: g.at[0].set(2.0),
        lambda x, g: jnp.append(g[:1], 1.0),
        lambda x, g: math.add(g, x),
        lambda x, g: jax.lax.cond(x[0] > 0, lambda: g, lambda: x),
        lambda x, g: running(g, 1.0),
    ],
)
@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
def test_a_rule_that_is_not_linear_is_refused_by_name(rule, mode):
    cube = cube_with(lambda x, g: (rule(x, g),))
    np.testing.assert_allclose(cube(X), X**3)
    with pytest.raises(ValueError, match=r"backward rule of cube must be linear.*insert_gradient_of"):
        jax.eval_shape(mode(cube), X)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, g: jnp.zeros_like(g).at[jnp.array([1, 1])].add(g * x) + 0 * x,
        lambda x, g: sum(g * c for c in x) + np.zeros(2),
        lambda x, g: jnp.where(x > 9, jnp.nan, jnp.pad(g[1:], (0, 1))),
        lambda x, g: jax.lax.cond(x[0] > 0, lambda: g, lambda: jnp.zeros(2)),
        lambda x, g: running(g, 0.0),
        lambda x, g: jnp.linalg.solve(jnp.eye(2) + jnp.outer(x, x), g),
        lambda x, g: array.scatter_nd([[1]], g[:1], [2]),
        lambda x, g: jnp.zeros_like(x),
    ],
)
def test_linear_rules_are_accepted_and_transposed(rule):
    cube = cube_with(lambda x, g: (rule(x, g),))
    found = jax.jit(lambda x: (jax.jacfwd(cube)(x), jax.vmap(lambda g: rule(x, g))(jnp.eye(2))))(X)
    np.testing.assert_allclose(*found, atol=1e-15)


def test_bad_rules_and_gradients_that_do_not_fit_are_named():
    with pytest.raises(TypeError, match="backward must be a function"):
        custom_op(jnp.sin, backward=None)
    for backward, message in [
        (lambda _, g: g, "a tuple of 1, one for each argument"),
        (lambda _, g: (g, g), "a tuple of 1.*gave 2"),
        (lambda _, g: (g.T,), r"argument 0 shape \(2, 3\), but gave it \(3, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.vjp(custom_op(lambda x: x, backward=backward), np.ones((2, 3)))


@pytest.mark.parametrize(("op", "want"), [(math.mul, 2), (math.div, -2), (math.pow, 2 * np.log(2)), (math.matmul, 2)])
def test_a_constant_that_a_jaxpr_hoists_has_its_gradient(op, want):
    x, constant = jnp.full((1, 1), 2.0), jnp.ones((1, 1))
    staged = jax.make_jaxpr(lambda x: op(x, constant).sum())(x)
    [found] = jax.grad(lambda consts: jax.core.eval_jaxpr(staged.jaxpr, consts, x)[0])(list(staged.consts))
    np.testing.assert_allclose(found, [[want]])
