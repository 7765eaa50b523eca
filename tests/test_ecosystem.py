"""gradlib's ops inside the solvers of other JAX libraries, which differentiate forwards."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest

from gradlib import Table, math
from tests.quick import quick_jit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solve", "solver"),
    [(optimistix.root_find, optimistix.Newton), (optimistix.least_squares, optimistix.LevenbergMarquardt)],
)
def test_optimistix_finds_a_root_and_its_derivative(solve, solver):
    table = Table.from_function(jnp.exp, np.linspace(0, 2, 60))

    def root(target):
        return solve(lambda y, a: math.sub(table(math.square(y))[0], a), solver(1e-12, 1e-12), 0.8, args=target).value

    found = quick_jit(jax.value_and_grad(root))(2.0)
    np.testing.assert_allclose(found, [np.sqrt(np.log(2)), 1 / (4 * np.sqrt(np.log(2)))], rtol=1e-8)


def test_diffrax_differentiates_forwards():
    def end(rate):
        term = diffrax.ODETerm(lambda t, y, rate: math.mul(math.negate(rate), math.square(y)))
        solution = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 1e-3, 1.0, rate, adjoint=diffrax.ForwardMode())
        return solution.ys[0]

    assert quick_jit(jax.jacfwd(end))(0.5) == pytest.approx(-1 / 1.5**2, rel=1e-5)
