"""A loss on forces, through tables."""

import jax
import numpy as np
import optax
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from jax.flatten_util import ravel_pytree

from gradlib import atomistic
from gradlib.atomistic._api.loading import to_tree
from tests.atomistic import oracle
from tests.quick import quick_jit

pytestmark = pytest.mark.usefixtures("quick_compilation")

CUTOFFS = {"rcut": 3.4, "rcut_smth": 0.8, "neuron": [3, 6]}
CONFIG = {"descriptor": {"type": "se_e2_a", "axis_neuron": 3, **CUTOFFS}, "fitting_net": {"neuron": [8]}}


def loss(parameters, model, batch):
    return batch.mean_squared_errors(model.with_parameters(parameters)).forces


loss_and_gradient = quick_jit(jax.value_and_grad(loss))


def alloys(symbols, count):
    for seed in range(count):
        atoms = bulk("Cu", a=3.6, cubic=True)
        atoms.symbols = symbols
        atoms.rattle(0.1, seed=seed)
        atoms.calc = EMT()
        atoms.get_forces()
        yield atoms


def assert_same_gradients(fast, batch):
    found, expected = (loss_and_gradient(fast.parameters, model, batch)[1] for model in (fast, fast.dense()))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())
    assert all(np.any(array) for array in jax.tree.leaves(found["descriptor"]))


@pytest.fixture(scope="module")
def frames():
    return atomistic.read_frames(alloys("CuNiCuNi", 10), ["Cu", "Ni"])


@pytest.fixture(scope="module")
def start(frames):
    return atomistic.create(CONFIG, frames, key=jax.random.key(0)).tabulated()


@pytest.fixture(scope="module")
def batches(start, frames):
    return atomistic.Batches(start, frames, 2)


@pytest.fixture(scope="module")
def trained(start, batches):
    """After Adam, on the knots of `start`, and on the first four of the five batches."""
    optimizer = optax.adam(0.02)

    @quick_jit
    def update(parameters, state, gradient):
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(parameters, updates), state

    parameters, state = start.parameters, quick_jit(optimizer.init)(start.parameters)
    for batch in list(batches)[:4] * 60:
        parameters, state = update(parameters, state, loss_and_gradient(parameters, start, batch)[1])
    return start.with_parameters(parameters)


@pytest.mark.slow
def test_the_gradient_through_tables_is_that_through_the_networks(start, trained, batches):
    assert_same_gradients(start, next(iter(batches)))
    assert_same_gradients(trained, next(iter(batches)))


@pytest.mark.slow
def test_the_gradient_of_gated_and_angular_tables():
    parts = [
        {"type": "se_atten_v2", "attn_layer": 0, "tebd_dim": 2, "axis_neuron": 2, **CUTOFFS},
        {"type": "se_e3", **CUTOFFS},
    ]
    frames = atomistic.read_frames(alloys("Cu4", 1), ["Cu"])
    model = atomistic.create(CONFIG | {"descriptor": {"type": "hybrid", "list": parts}}, frames, key=jax.random.key(0))
    assert_same_gradients(model.tabulated(), *atomistic.Batches(model, frames))


def test_the_gradient_is_the_slope_of_the_loss(start, batches):
    batch, (flat, unflatten) = next(iter(batches)), ravel_pytree(start.parameters)
    direction = np.random.default_rng(0).normal(size=flat.shape)
    up, down = (loss_and_gradient(unflatten(flat + step * direction), start, batch)[0] for step in (1e-5, -1e-5))
    gradient = ravel_pytree(loss_and_gradient(start.parameters, start, batch)[1])[0]
    assert np.dot(gradient, direction) == pytest.approx(float(up - down) / 2e-5, rel=1e-6)


def test_training_lowers_the_error_on_other_frames_and_moves_only_weights(start, trained, batches):
    before, after = (loss_and_gradient(model.parameters, start, list(batches)[4])[0] for model in (start, trained))
    assert after < 0.1 * before
    for name in "mean", "deviation":
        np.testing.assert_array_equal(getattr(trained.core.parts[0], name), getattr(start.core.parts[0], name))
    np.testing.assert_array_equal(trained.core.parts[0].table.knots, start.core.parts[0].table.knots)


@pytest.mark.slow
def test_a_trained_model_is_invariant_under_rotation(trained, frames):
    frame, rotation = frames[0], np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    plain = trained.evaluate(frame.positions, frame.types, frame.cell)
    turned = trained.evaluate(frame.positions @ rotation, frame.types, frame.cell @ rotation)
    np.testing.assert_allclose(turned.atomic_energy, plain.atomic_energy, rtol=0, atol=1e-12)
    np.testing.assert_allclose(turned.forces, plain.forces @ rotation, rtol=0, atol=1e-11)
    exact = oracle.atomic_energies(to_tree(trained), frame.positions, frame.types, frame.cell)
    np.testing.assert_allclose(plain.atomic_energy, exact, rtol=0, atol=1e-7)


def test_knots_go_out_of_date_and_are_refitted(trained):
    def worst(model):
        return max(max(table.error) for table in model.measured().tables.values())

    assert all(table.error is None for table in trained.tables.values())
    assert worst(trained) > 2e-7
    assert worst(trained.tabulated(tol=1e-7)) <= 1e-7
