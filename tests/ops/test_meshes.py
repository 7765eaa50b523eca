"""Ops under explicit mesh axes, as a data-parallel program uses them. test_every_op.py tries each op by itself."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from gradlib import array, custom_op, math
from tests.quick import quick_jit

RNG = np.random.default_rng(0)
X, W, IDS = RNG.normal(size=(4, 6)), RNG.normal(size=(6, 6)), np.array([5, 0, 5, 2])


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((2, 2), ("batch", "model"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


times = custom_op(jnp.multiply, forward=lambda out, x, y: (x, y), backward=lambda xy, g: (g * xy[1], g * xy[0]))


def ours(w, x, ids):
    hidden = math.tanh(math.add(math.matmul(x, w), array.gather(w, ids)))
    return math.reduce_sum(math.square(array.matrix_diag(times(hidden, w[:4]))))


def plain(w, x, ids):
    return ((jnp.tanh(x @ w + w[ids]) * w[:4]) ** 2).sum()


@pytest.mark.parametrize("weights", [(), (None, "model")], ids=["replicated", "split"])
def test_a_layer_has_two_orders_in_both_modes(mesh, weights):
    def orders(f):
        return quick_jit(lambda w, *rest: jax.jvp(lambda w: jax.value_and_grad(f)(w, *rest), (w,), (w,)))

    with jax.set_mesh(mesh):
        found = orders(ours)(put(mesh, W, *weights), put(mesh, X, "batch"), put(mesh, IDS, "batch"))
    for got, want in zip(*map(jax.tree.leaves, (found, orders(plain)(W, X, IDS))), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)


@pytest.mark.parametrize("is_set", [True, False], ids=["mesh set", "no mesh set"])
def test_without_jit_and_with_constants(mesh, is_set):
    x, w = put(mesh, X, "batch"), put(mesh, W)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        product, pull = jax.vjp(math.matmul, x, w)
        np.testing.assert_allclose(pull(product)[1], X.T @ X @ W)
        np.testing.assert_allclose(math.matmul(x, w), X @ W)
        np.testing.assert_allclose(quick_jit(lambda x: math.matmul(x, w))(x), X @ W)
        with pytest.raises(IndexError, match=r"must lie in \[0, 6\), but was 6"):
            array.gather(w, put(mesh, IDS + 1, "batch"))


def test_each_sharded_example_has_its_own_gradient(mesh):
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda w, x, i: math.reduce_sum(math.mul(array.gather(w, i), x)))
        found = quick_jit(jax.vmap(gradient, (None, 0, 0)))(
            put(mesh, W), put(mesh, X, "batch"), put(mesh, IDS, "batch")
        )
    np.testing.assert_allclose(found, np.eye(6)[IDS, :, None] * X[:, None])


def test_inside_a_shard_map_over_another_axis(mesh):
    def loss(w, x):
        specs = {"in_specs": (P("batch"), P()), "out_specs": P("batch")}
        return jax.shard_map(math.matmul, axis_names={"batch"}, **specs)(x, w).sum()

    with jax.set_mesh(mesh):
        found = quick_jit(jax.grad(loss))(put(mesh, W, None, "model"), put(mesh, X, "batch"))
    np.testing.assert_allclose(found, X.T @ np.ones((4, 6)))


ONES = [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("op", "want"),
    [
        (lambda x, w, ids: array.matrix_diag(x), P("batch", None, None)),
        (lambda x, w, ids: array.one_hot(ids, 6, dtype=jnp.float32), P("batch", None)),
        (lambda x, w, ids: array.gather(w, ids, axis=1), P(None, "batch")),
        (lambda x, w, ids: array.gather(w[:4], ids), P("batch", None)),
        (lambda x, w, ids: array.tensor_scatter_add(w[:4], ids[:, None], x), P(None, None)),
        (lambda x, w, ids: math.matmul(x, x, transpose_a=True), P(None, None)),
        (
            lambda x, w, ids: array.extract_image_patches(x[..., None, None], [1, 2, 1, 1], ONES, ONES, "SAME"),
            P("batch", None, None, None),
        ),
    ],
)
def test_a_batch_stays_sharded_and_a_sum_over_it_is_replicated(mesh, op, want):
    with jax.set_mesh(mesh):
        assert jax.eval_shape(op, put(mesh, X, "batch"), put(mesh, W), put(mesh, IDS, "batch")).sharding.spec == want
