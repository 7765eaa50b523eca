"""NaN behind a mask reaches nothing, and NaN in front of it is not lost."""

import jax
import numpy as np
import pytest

from gradlib.sparse import fixed_sparse_attention, matmul_dds
from tests.quick import quick_jit

SIZES = {"block_size": 2, "num_patterns": 2}
CLEAN, IS_REAL = np.random.default_rng(0).normal(size=(3, 1, 2, 6, 2)), np.arange(6) < 3
OPS = {
    "a mask": lambda q, k, v: fixed_sparse_attention(q, k, v, np.outer(IS_REAL, IS_REAL)[None], causal=False, **SIZES),
    "the future": lambda q, k, v: fixed_sparse_attention(q, k, v, **SIZES),
    "added infinities": lambda q, k, v: matmul_dds(
        q, k, np.where(np.repeat(IS_REAL.reshape(3, 2), 2, 0), 0, -np.inf), np.arange(3) < 1, **SIZES
    )[0],
}


@pytest.mark.parametrize("name", OPS)
def test_what_is_not_finite_reaches_only_the_queries_that_meet_it(name):
    @quick_jit
    def results(arrays):
        out, pull = jax.vjp(lambda arrays: OPS[name](*arrays)[:, :, :3], arrays)
        return out, pull(out)[0]

    for got, want in zip(results(np.where(IS_REAL[:, None], CLEAN, [np.nan, np.inf])), results(CLEAN)):
        np.testing.assert_allclose(got, want, atol=1e-14, equal_nan=False)
    spoilt = CLEAN.copy()
    spoilt[1, :, :, 2, 0] = np.nan
    assert np.isnan(results(spoilt)[0][:, :, 2]).all()
