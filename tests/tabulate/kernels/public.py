"""The public ops with their derivatives, as functions of an `implementation`."""

import jax
import jax.numpy as jnp
import numpy as np

from gradlib.tabulate import Table, contract, hermite, lookup


def make_arguments(atoms, slots, components, width, dtype, gated=False):
    """`(table, x, weights, gate)`. Some `x` lie beyond the table, and each list ends in a run of two."""
    rng = np.random.default_rng(0)
    knots = np.linspace(0, 1, 5)
    coefficients = hermite.interpolate(knots, rng.normal(size=(len(knots), 3, width)) * [[0.05], [0.3], [1]])
    table = Table(jnp.asarray(knots, dtype), jnp.asarray(coefficients, dtype))
    x = rng.uniform(-0.2, 1.2, (atoms, slots)).astype(dtype)
    x[:, -2:] = x[:, -1:]
    gate = rng.normal(size=(atoms, slots, width)).astype(dtype) if gated else None
    return table, x, rng.normal(size=(atoms, slots, components)).astype(dtype), gate


def contract_loss(implementation):
    def loss(table, x, weights, gate):
        return (contract(table, x, weights, gate=gate, implementation=implementation) ** 2).sum()

    return loss


def lookup_loss(implementation):
    return lambda table, x, weights, gate: (lookup(table, x, implementation=implementation) ** 2).sum()


def to_second_order(loss):
    """The loss, its gradient in `x`, `weights` and `gate`, and the tangents of both."""

    def run(table, *arguments):
        first = jax.value_and_grad(lambda moved: loss(table, *moved))
        return jax.jvp(first, (arguments,), (jax.tree.map(jnp.cos, arguments),))

    return run


def lowered_for(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
