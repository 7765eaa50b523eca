import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import array, custom_op, math
from tests.core.test_rules import nest
from tests.quick import quick_jit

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


def shifted_power(x, exponent, shift, *, sign=1):
    return sign * x**exponent + shift


power = custom_op(
    shifted_power,
    forward=lambda out, x, shift, exponent, sign: x,
    backward=lambda x, g, exponent, sign: (sign * exponent * x ** (exponent - 1) * g, g),
    static_argnames=["exponent", "sign"],
)


def test_static_arguments_come_by_keyword_by_position_or_from_the_defaults():
    def derivatives(x):
        calls = [lambda x: power(x, 3, x), lambda x: power(x, 4, x, sign=-1)]
        return [[f(x), jax.grad(f)(x), jax.hessian(f)(x)] for f in calls]

    assert jax.jit(derivatives)(2.0) == [[10, 13, 12], [-14, -31, -48]]
    total = custom_op(
        lambda x, axis: x.sum(axis),
        forward=lambda out, x, axis: x,
        backward=lambda x, g, axis: (jnp.broadcast_to(jnp.expand_dims(g, axis), x.shape),),
        static_argnames="axis",
    )
    assert jax.jit(total, static_argnames="axis")(np.ones((2, 3)), axis=1).tolist() == [3, 3]
    assert jax.jvp(lambda x: total(x, axis=0), (np.ones((2, 3)),), (np.eye(2, 3),))[1].tolist() == [1, 1, 0]


def test_misused_static_arguments_are_named():
    with pytest.raises(TypeError, match="exponent must be a static Python value, but was traced"):
        jax.jit(power)(2.0, 3, 1.0)
    with pytest.raises(TypeError, match="shift must be passed by position"):
        power(2.0, 3, shift=1.0)
    with pytest.raises(TypeError, match="exponent must be passed once"):
        power(2.0, 3, 1.0, exponent=3)
    with pytest.raises(ValueError, match=r"static_argnames must be among the parameters of body.*'exponnet'"):
        custom_op(shifted_power, backward=print, static_argnames="exponnet")


MATRIX = np.array([[2.0, 1.0], [1.0, 3.0]])


def solve_on_the_host(b):
    like = jax.ShapeDtypeStruct(b.shape, b.dtype)
    return jax.pure_callback(lambda b: np.linalg.solve(MATRIX, b), like, b, vmap_method="sequential")


def solve_by_iteration(b):
    """Linear in `b` as a whole, though its tolerance and its steps are not."""
    tolerance = 1e-28 * (b @ b)

    def descend(state):
        x, r = state
        length = r @ r / (r @ MATRIX @ r)
        return x + length * r, r - length * (MATRIX @ r)

    return jax.lax.while_loop(lambda state: state[1] @ state[1] > tolerance, descend, (0 * b, b))[0]


def solve_and_set(b):
    return jnp.zeros(2).at[jnp.arange(2)].set(np.linalg.inv(MATRIX) @ b)


@pytest.mark.parametrize("solve", [solve_on_the_host, solve_by_iteration, solve_and_set])
def test_a_rule_that_cannot_be_transposed_serves_reverse_mode_only(solve):
    op = custom_op(
        lambda b, s: s * solve(b),
        forward=lambda out, b, s: (out, s),
        backward=lambda saved, g: (saved[1] * solve(g), g @ saved[0] / saved[1]),
    )
    inverse, scales = np.linalg.inv(MATRIX), np.array([1.0, 2.0, 4.0])

    def in_reverse(b):
        shared = jax.grad(lambda b, scales: jax.vmap(op, (None, 0))(b, scales).sum(), (0, 1))(b, scales)
        twice = jax.jacrev(lambda b: jax.lax.scan(lambda b, _: (jax.checkpoint(op)(b, 1.0), None), b, length=2)[0])(b)
        return *shared, twice

    want = 7 * inverse.sum(0), np.full(3, (inverse @ X).sum()), inverse @ inverse
    for found, expected in zip(quick_jit(in_reverse)(X), want, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)
    for transform in (jax.jacfwd, lambda f: jax.jit(jax.jacfwd(f))):
        with pytest.raises(ValueError, match=r"cannot transpose this one.*Use reverse mode"):
            transform(op)(X, 1.0)


def test_an_op_that_is_its_own_rule_has_every_order_in_reverse_mode():
    op = custom_op(solve_on_the_host, backward=lambda _, g: (op(g),))
    hessian = jax.jacrev(jax.grad(lambda b: (op(b) ** 2).sum() / 2))(X)
    np.testing.assert_allclose(hessian, np.linalg.inv(MATRIX @ MATRIX))


def test_a_callback_that_g_does_not_pass_through_hides_no_fault():
    cube = cube_with(lambda x, g: (solve_on_the_host(x) * jnp.clip(g, -1, 1),))
    with pytest.raises(ValueError, match="must be linear"):
        jax.eval_shape(jax.jacrev(cube), X)


@pytest.mark.parametrize("culprit", ["body", "forward rule", "backward rule"])
@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.grad(jax.jit(f), 1), lambda f: jax.jacfwd(f, (0, 1))])
def test_closing_over_a_traced_array_is_refused_by_name(culprit, transform):
    def f(w, x):
        def scale(x):
            return x * (w if culprit == "body" else 1)

        return custom_op(
            scale,
            forward=lambda out, x: w if culprit == "forward rule" else 1.0,
            backward=lambda saved, g: (g * (w if culprit == "backward rule" else saved),),
        )(x if culprit == "body" else x * w)

    with pytest.raises(TypeError, match=f"the {culprit} of scale must not close over a traced array.*as an argument"):
        transform(f)(2.0, 3.0)


@pytest.mark.skipif(jax.config.values.get("jax_custom_jvp3", False), reason="JAX then traces every body")
def test_a_body_may_branch_on_values_where_nothing_is_compiled():
    op = custom_op(lambda x: x**2 if x > 0 else -x, forward=lambda out, x: x, backward=lambda x, g: (2 * x * g,))
    assert jax.grad(jax.grad(op))(3.0) == 2
