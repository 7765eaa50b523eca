"""Faults of JAX itself that would give wrong numbers. pyproject.toml excludes the versions that have them."""

import jax
import jax.numpy as jnp
import numpy as np


def test_sums_of_squares_over_many_rows_are_compiled_correctly():
    """JAX 0.10.2 gets them wrong on a CPU: https://github.com/jax-ml/jax/issues/39103."""
    rng = np.random.default_rng(0)
    matrix, rows = rng.normal(size=(3, 3)), rng.normal(size=(20_000, 3))
    found = jax.jit(jax.vmap(lambda row: jnp.sum((matrix @ row) ** 2)))(rows)
    np.testing.assert_allclose(found, ((rows @ matrix.T) ** 2).sum(1), rtol=1e-12)
