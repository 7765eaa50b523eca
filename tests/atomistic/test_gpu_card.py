"""Whole models on a real card: `pytest -m gpu`."""

import jax
import numpy as np
import pytest

import gradlib
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._model import fused_check
from gradlib.tabulate.kernels import cards
from tests.atomistic import oracle
from tests.atomistic.test_updating import by_vesin, listed
from tests.atomistic.trees import model_tree, random_structure

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning")]

TREE = model_tree(sel=[32, 32])
UNIT = random_structure(8)
TOLERANCE = {"float64": 1e-9, "float32": 2e-5}


@pytest.fixture(autouse=True)
def kernels_wherever_they_compile():
    """They are not the default on every card that has them."""
    card = cards.target_card()
    with gradlib.use_implementation(None if card.is_default or card.obstacle else "pallas_gpu"):
        yield


def supercell(copies):
    positions, types, cell = UNIT
    origins = np.indices((copies,) * 3).reshape(3, -1).T @ cell
    return (origins[:, None] + positions).reshape(-1, 3), np.tile(types, len(origins)), copies * cell


def assert_repeats_the_unit(model, forces):
    want = model.evaluate(*UNIT).forces
    assert np.abs(np.reshape(forces, (-1, *want.shape)) - want).max() < TOLERANCE[model.dtype.name]


@pytest.mark.parametrize(("dtype", "copies"), [("float64", 6), ("float32", 6), ("float64", 63)])
def test_evaluate_stays_on_the_card_and_repeats_the_unit_cell(dtype, copies, host_searches):
    with jax.enable_x64(dtype == "float64"):
        model = from_tree(TREE, dtype=dtype).tabulated()
        result = model.evaluate(*supercell(copies))
        assert not host_searches
        assert_repeats_the_unit(model, result.forces)
        np.testing.assert_allclose(result.virial / copies**3, model.evaluate(*UNIT).virial, atol=TOLERANCE[dtype])
    want = np.tile(oracle.atomic_energies(TREE, *UNIT), copies**3)
    np.testing.assert_allclose(result.atomic_energy, want, rtol=0, atol=TOLERANCE[dtype])


def test_a_list_from_the_card_gives_forces_before_and_after_an_update():
    model = from_tree(TREE).tabulated()
    positions, types, cell = supercell(33)
    neighbors = model.neighbors(positions, types, cell, skin=0.5)
    for moved in positions, positions + 1:
        neighbors = neighbors.update(moved, cell)
        assert model.check(moved, cell, neighbors).ok
        assert_repeats_the_unit(model, -jax.grad(model.energy)(moved, cell, neighbors))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("width", "axes"), [(4, 2), (100, 16), (255, 31)])
def test_the_fused_descriptor_passes_its_self_check(dtype, width, axes):
    kinds = {"se_e2_a": {"neuron": [width]}, "se_atten_v2": {"neuron": [min(width, 128)], "attn_layer": 0}}
    for kind, options in kinds.items():
        model = from_tree(model_tree(kind, axis_neuron=axes, **options), dtype=dtype).tabulated()
        assert fused_check.kernels_work(model.core.parts[0])


def test_an_update_finds_what_vesin_finds():
    positions, types, cell = supercell(6)
    moved = positions + np.random.default_rng(0).normal(0, 0.3, positions.shape)
    neighbors = from_tree(TREE).neighbors(positions, types, cell, capacity=48).update(moved, cell)
    assert listed(neighbors) == by_vesin(moved, cell, [True] * 3, 3.1)


def test_positions_in_nanometres_are_refused():
    positions, types, cell = supercell(12)
    with pytest.raises(ValueError, match="nanometres"):
        from_tree(TREE).evaluate(positions / 10, types, cell / 10)
