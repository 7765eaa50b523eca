"""Ops and their gradients export with symbolic shapes, and then give at any size what a plain call gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import Table, array, math, sparse, tabulate
from tests.quick import quick_jit

TABLE = Table.from_function(lambda x: jnp.stack([jnp.sin(x), x**2]), np.linspace(-4, 4, 5))


def ids(x):
    return jnp.arange(x.shape[0]) * 2 % 3


def heads(x):
    return jnp.tile(x[:, None, None, :2] + x.sum(1)[:, None, None, None], (1, 2, 4, 1))


FAMILIES = {
    "math": lambda x: [math.reduce_mean(math.pow(math.abs(x), x), 0), math.matmul(x, math.div(x, 2.0), True)],
    "slices": lambda x: [
        array.slice(x, [1, 0], [-1, 2]),
        array.strided_slice(x, [-1, 1], [0, 0], [-1, 2], end_mask=2),
        array.tensor_strided_slice_update(x, [1], [-1], None, 0.0),
        array.pad(x, [[1, 0], [1, 1]], "REFLECT"),
    ],
    "shapes": lambda x: [array.reshape(x, [x.shape[1], -1]), array.tile(x, [2, 1]), 1.0 * array.shape(x) * x[0, 0]],
    "indices": lambda x: [
        array.gather(x, ids(x)),
        array.scatter_nd(ids(x)[:, None], x, x.shape),
        array.tensor_scatter_max(x, ids(x)[:, None], x + 0.5),
        array.matrix_diag_part(x, (-1, 0)),
    ],
    "patches": lambda x: [array.extract_image_patches(heads(x), [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME")],
    "attention": lambda x: [sparse.fixed_sparse_attention(*[heads(x)] * 3, block_size=2, num_patterns=2)],
    "tables": lambda x: [
        TABLE(x),
        tabulate.contract(TABLE, x[:, 0], x, gate=x[:, :2]),
        tabulate.segment_contract(TABLE, x[:, 0], x, ids(x), x.shape[0]),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_one_export_serves_any_size(name):
    def with_gradient(x):
        results, pull = jax.vjp(FAMILIES[name], x)
        return results, pull(results)

    shape = jax.export.symbolic_shape("n, k", constraints=["n >= 3", "k >= 2"])
    exported = jax.export.export(jax.jit(with_gradient))(jax.ShapeDtypeStruct(shape, "float64"))
    x = np.random.default_rng(0).normal(size=(5, 3))
    for got, want in zip(*(jax.tree.leaves(quick_jit(f)(x)) for f in (exported.call, with_gradient)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-11)
