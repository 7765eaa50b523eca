"""Rows of the Hessian as a pure function, and fitting a model to them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType
from scipy.optimize import minimize

from gradlib import atomistic
from gradlib.atomistic import Potential
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic import oracle
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import quick_jit

pytestmark = pytest.mark.usefixtures("quick_compilation")

POSITIONS, TYPES, CELL = STRUCTURE = random_structure(7, edge=4.6)
ATOMS = np.array([5, 0, -2])
TREE = model_tree("se_r", neuron=[2], fitting={"neuron": [3]})


def assert_is_the_gradient(model, structure):
    """Of a sum of rows, along one random change in the weights, the positions and the cell together."""
    positions, _, cell = structure
    neighbors, rng = model.neighbors(*structure), np.random.default_rng(0)
    weights = rng.normal(size=(1, len(positions), 3, 3))

    @quick_jit
    @jax.value_and_grad
    def total(values):
        return (model.with_parameters(values[0]).hessian_rows(*values[1:], neighbors, [1]) * weights).sum()

    values, h = (model.parameters, positions, cell), 1e-6
    gradient = total(values)[1]
    for varied in range(3):
        move = [jax.tree.map(lambda x, on=i == varied: on * rng.normal(size=x.shape), v) for i, v in enumerate(values)]
        ahead, behind = (total(jax.tree.map(lambda x, d, s=s: x + s * d, values, tuple(move)))[0] for s in (h, -h))
        slope = sum(np.vdot(*pair) for pair in zip(jax.tree.leaves(gradient), jax.tree.leaves(move)))
        assert abs(slope) > 1e-5 and slope == pytest.approx(float(ahead - behind) / (2 * h), rel=1e-6)


def test_rows_are_the_oracles_or_nan():
    model, rng = from_tree(TREE), np.random.default_rng(0)
    neighbors, rows_of = model.neighbors(*STRUCTURE), quick_jit(Potential.hessian_rows)
    rows = rows_of(model, POSITIONS, CELL, neighbors, ATOMS)
    assert rows.shape == (3, 7, 3, 3)
    for atom, row in zip(ATOMS, rows):
        first, second = rng.normal(size=(2, 7, 3))
        first *= np.eye(7)[atom, :, None]
        want = oracle.curvature(TREE, *STRUCTURE, first, second)
        assert np.einsum("a,jab,jb", first[atom], row, second) == pytest.approx(want, rel=1e-6)
    assert np.isnan(rows_of(model, 0.7 * POSITIONS, 0.7 * CELL, neighbors, ATOMS)).all()
    assert np.isnan(rows_of(model, POSITIONS, CELL, neighbors, ATOMS + 2)).all()
    assert model.hessian_rows(POSITIONS, CELL, neighbors, []).shape == (0, 7, 3, 3)
    with pytest.raises(ValueError, match="indices of the 7 atoms, but held 7"):
        model.hessian_rows(POSITIONS, CELL, neighbors, [7])
    with pytest.raises(ValueError, match="list of indices, but had shape"):
        rows_of(model, POSITIONS, CELL, neighbors, 1.5)


@pytest.mark.slow
def test_the_gradient_is_that_of_differences():
    tree = model_tree("se_e3", types=1, neuron=[2], fitting={"neuron": [3]})
    assert_is_the_gradient(from_tree(tree), random_structure(4, types=1))


@pytest.mark.slow
def test_the_gradient_through_tables_is_that_of_differences():
    tree = model_tree(types=1, neuron=[2], fitting={"neuron": [3]})
    assert_is_the_gradient(from_tree(tree).tabulated(order=3), random_structure(4, types=1))


@pytest.mark.slow
def test_rows_are_nan_beyond_the_tables_and_the_same_on_many_devices():
    model = from_tree(TREE)
    fast, want = model.tabulated(), model.force_constants(*STRUCTURE, atoms=ATOMS)
    neighbors = fast.neighbors(*STRUCTURE).sharded(jax.make_mesh((2,), ("atoms",), (AxisType.Auto,)))
    rows_of = quick_jit(Potential.hessian_rows)
    np.testing.assert_allclose(rows_of(fast, POSITIONS, CELL, neighbors, ATOMS), want, atol=1e-6 * np.abs(want).max())
    short = jax.tree.map(lambda leaf: leaf + 2.5 if leaf is fast.min_distance else leaf, fast)
    assert np.isnan(rows_of(short, POSITIONS, CELL, neighbors, ATOMS)).all()


@pytest.mark.slow
def test_a_gradient_through_one_row_of_molybdenum_needs_little_memory(shared):
    model, atoms = atomistic.load(shared / "deepmd/models/trained_mo.dp"), bulk("Mo", a=3.16, cubic=True).repeat(3)

    def loss(parameters, model, neighbors):
        return (model.with_parameters(parameters).hessian_rows(atoms.positions, atoms.cell, neighbors, [0]) ** 2).sum()

    plan = quick_jit(jax.grad(loss)).lower(model.parameters, model, model.neighbors(atoms)).compile().memory_analysis()
    assert plan.temp_size_in_bytes + plan.output_size_in_bytes + plan.argument_size_in_bytes < 300e6


@pytest.mark.slow
def test_a_short_fit_to_a_row_of_emts_hessian_lowers_the_error_of_the_phonons():
    model, crystal = atomistic.demo_model(), bulk("Cu", a=3.59).repeat(3)
    positions, cell, neighbors = crystal.positions, crystal.cell.array, model.neighbors(crystal)

    def emt_forces(move):
        moved = crystal.copy()
        moved.positions[0] += move
        return EMT().get_forces(moved)

    target = np.stack([emt_forces(-move) - emt_forces(move) for move in 1e-4 * np.eye(3)], axis=1) / 2e-4

    def frequencies(row):
        """In THz, at the wave vectors that fit the cell, but for zero."""
        matrices = np.fft.fftn(np.reshape(row, (3, 3, 3, 3, 3)), axes=(0, 1, 2)).reshape(27, 3, 3)[1:]
        return np.sqrt(np.linalg.eigvalsh(matrices) / crystal.get_masses()[0]) * units.second / (2e12 * np.pi)

    def loss(weights):
        fitted = model.with_parameters(model.parameters | {"fitting": unravel(weights)})
        row = fitted.hessian_rows(positions, cell, neighbors, [0])[0]
        return jnp.sum((row - target) ** 2), row

    def with_gradient(weights):
        (value, _), gradient = step(weights)
        return float(value), np.asarray(gradient)

    step, (start, unravel) = (
        quick_jit(jax.value_and_grad(loss, has_aux=True)),
        ravel_pytree(model.parameters["fitting"]),
    )
    end = minimize(with_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": 20}).x
    before, after = (np.abs(frequencies(step(w)[0][1]) - frequencies(target)).max() for w in (start, end))
    assert after < before / 2
