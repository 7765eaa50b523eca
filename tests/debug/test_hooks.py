import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import debug
from gradlib.debug import insert_gradient_of, prevent_gradient
from tests.debug.nestings import NESTINGS


@pytest.mark.parametrize("nesting", ["grad", "grad of jit", "hessian", "grad of scan", "forward_mode"])
def test_prevent_gradient_raises(nesting):
    with pytest.raises(LookupError, match=r"no \{way\}"):
        NESTINGS[nesting][0](lambda x, i: prevent_gradient(x, "no {way}"))(1.0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_prevent_gradient_allows_what_does_not_pass_through_it(transform):
    def f(x, y):
        prevent_gradient(x)
        return x * prevent_gradient(y), prevent_gradient(x)

    assert jax.grad(transform(f), has_aux=True)(2.0, 3.0) == (3, 2)
    assert jax.vjp(transform(prevent_gradient), 2.0)[0] == 2


@pytest.mark.parametrize(
    ("nesting", "slope"),
    [
        ("grad", 2),
        ("grad of jit", 2),
        ("grad of checkpoint", 2),
        ("grad of scan", 24),
        ("grad of scan of checkpoint", 24),
    ],
)
def test_the_hook_runs_once_per_backward_pass_with_traced_arguments(nesting, slope, log):
    def hook(g, i, tag):
        debug.scalar_summary(tag, g, step=i)
        return g * (i + 2)

    nest, count = NESTINGS[nesting]
    assert nest(lambda x, i: insert_gradient_of(hook, x, i, "g"))(1.0) == slope
    assert log.scalars() == {"g": [(0, 1)] if count == 1 else [(0, 12), (1, 4), (2, 1)]}


def test_none_keeps_the_gradient_and_an_unused_hook_is_skipped():
    seen = []

    def f(x):
        insert_gradient_of(lambda g: seen.append("unused"), x)
        return 3 * insert_gradient_of(lambda g: seen.append(float(g)), x)

    assert (f(1.0), seen) == (3, [])
    assert (jax.grad(f)(1.0), seen) == (3, [3.0])


def test_the_hook_sees_a_whole_pytree_and_one_lane():
    def normalised(g, length):
        return jax.tree.map(lambda d: length * d / jnp.hypot(g["a"], g["b"]), g)

    def f(a, b, length):
        p = insert_gradient_of(normalised, {"a": a, "b": b, "count": jnp.int32(1)}, length)
        return p["a"] * p["b"] * p["count"]

    found = jax.jit(jax.vmap(jax.grad(f, (0, 1, 2)), (0, 0, None)))(jnp.array([3.0, 0.0]), jnp.array([4.0, 9.0]), 10.0)
    np.testing.assert_allclose(found, [[8, 10], [6, 0], [0, 0]])


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_higher_orders_differentiate_through_the_hook(outer):
    second = outer(jax.grad(lambda x: insert_gradient_of(jnp.sin, x) ** 3))(0.5)
    np.testing.assert_allclose(second, np.cos(3 * 0.5**2) * 6 * 0.5)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda g: g["w"], "structure of g"),
        (lambda g: {"w": g["w"][:1]}, r"shape of g\['w'\], \(2,\), but returned \(1,\)"),
        (lambda g: {"w": g["w"].astype("float32")}, r"dtype of g\['w'\], float64, but returned float32"),
        (1.0, "f must be a function"),
    ],
)
def test_a_mismatch_is_named(hook, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(jax.grad(lambda w: insert_gradient_of(hook, {"w": w})["w"].sum()), np.ones(2))


def test_a_hook_may_return_a_python_number():
    assert jax.grad(lambda x: insert_gradient_of(lambda g: 7, x))(jnp.float32(1)) == 7
