"""A table evaluated in the plainest way, for ordinary autodiff to work on."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.interpolate import PPoly

from gradlib import Table

KNOTS = np.array([-1.0, -0.3, 0.0, 0.1, 0.8, 2.0])


def random_table(rng, width, knots=KNOTS, dtype="float64"):
    """Rows that have nothing to do with each other, so that reading a wrong one shows."""
    coefficients = rng.normal(size=(len(knots) + 1, 6, width))
    coefficients[[0, -1], 2:] = 0
    return Table(jnp.asarray(knots, dtype), jnp.asarray(coefficients, dtype))


def plain_lookup(table, x, order=0):
    knots = table.knots
    row = (x[..., None] >= knots[:-1]).sum(-1) + (x > knots[-1])
    terms = table.coefficients.at[0, 2:].set(0).at[-1, 2:].set(0)[row]

    def polynomial(x):
        return jnp.polyval(jnp.moveaxis(terms, -2, 0)[::-1], (x - knots[jnp.maximum(row - 1, 0)])[..., None])

    for _ in range(order):
        polynomial = _derivative(polynomial)
    return polynomial(x)


def plain_contract(table, x, weights, gate=None):
    values = plain_lookup(table, x) * (1 if gate is None else gate)
    return (weights[..., None] * values[..., None, :]).sum(-3)


def plain_deepmd(table, knots, x):
    """DeePMD's layout, read as its description says."""
    end = jnp.where(x < knots[0], knots[0], jnp.where(x > knots[-1], knots[-1], x))
    row = (end[..., None] >= knots[1:-1]).sum(-1)
    terms = jnp.moveaxis(table.reshape(len(table), -1, 6)[row], -1, 0)[::-1]
    value, slope = jax.jvp(
        lambda at: jnp.polyval(terms, (at - jnp.asarray(knots)[row])[..., None]), (end,), (jnp.ones_like(end),)
    )
    return value + slope * (x - end)[..., None]


def _derivative(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def by_scipy(table):
    """The rows between the end knots, as a polynomial that SciPy evaluates."""
    return PPoly(np.asarray(table.coefficients, float)[1:-1, ::-1].swapaxes(0, 1), np.asarray(table.knots, float))


def assert_close(got, want, tolerance=1e-12):
    """Entry by entry, relative to the largest entry of each array."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.shape == b.shape
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=0))


def slots(rng, atoms, count, components, live=None):
    """Points inside and outside the table, with a trailing run of equal ones after each atom's `live`."""
    x = rng.uniform(-1.5, 2.5, (atoms, count))
    if live is not None:
        x = np.where(np.arange(count) < np.reshape(live, (-1, 1)), x, -0.4)
    return x, rng.normal(size=(atoms, count, components))
