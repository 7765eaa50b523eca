"""Narrow tables: their three steps keep the oracle's numbers, for each kind of descriptor that takes them."""

import ase
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree, to_tree
from gradlib.atomistic._model import bases, narrowing
from gradlib.atomistic._model.network import Layer
from gradlib.atomistic._model.reduced_layer import ReducedLayer, Use
from tests.atomistic import oracle
from tests.atomistic.test_prepared import assert_like_oracle
from tests.atomistic.trees import SYMBOLS, model_tree, random_structure
from tests.quick import slow_unless

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

WIDE = {"neuron": [3, 64]}
ANGLES = WIDE | {"rcut": 2.0}
CONCAT = {"tebd_input_mode": "concat", "set_davg_zero": True, "type_one_side": True}
# The parts of each model, and whether its tables should get bases of their own.
MODELS = {
    "se_e2_a and se_atten_v2": ([("se_e2_a", WIDE | {"type_one_side": True}), ("se_atten_v2", WIDE)], True),
    "two sides": ([("se_e2_a", WIDE | {"exclude_types": [[0, 0]]}), ("se_r", WIDE)], True),
    "angles": ([("se_e3", ANGLES), ("se_e3_tebd", ANGLES)], True),
    "not smooth": ([("dpa1", WIDE)], True),
    "concat": ([("dpa1", WIDE | CONCAT)], False),
}


@pytest.fixture
def reduced(tune):
    """Even a tiny fitting net takes the third step."""
    tune(least_reduced_layer=0)


def narrow_variant(model, order=1):
    return narrowing.applied(model.prepared(order).core)


@pytest.mark.parametrize("name", slow_unless(["se_e2_a and se_atten_v2"], MODELS))
def test_all_three_steps_give_the_oracles_values_for_the_present_weights(name, reduced):
    parts, has_own_bases = MODELS[name]
    tree = model_tree(parts, fitting={"numb_fparam": 1, "default_fparam": [0.4]})
    fast, structure = from_tree(tree).tabulated(), random_structure(5)
    narrow = narrow_variant(fast)
    assert all(part.table.width < 64 and (part.table_bases is not None) == has_own_bases for part in narrow.parts)
    assert narrow.fitting.networks.layers[0].small_w.size
    assert_like_oracle(fast.evaluate(*structure), tree, *structure)
    assert {table.width for table in fast.tables.values()} == {64}

    parameters = fast.parameters
    parameters["fitting"][0]["w"] = -np.asarray(parameters["fitting"][0]["w"])
    moved = fast.with_parameters(parameters)
    assert_like_oracle(moved.evaluate(*structure), to_tree(moved), *structure)


def test_near_a_minimum_the_energy_has_no_noise(reduced, monkeypatch):
    monkeypatch.setattr(narrowing, "_SHARE_FOR_ROUNDING", 1e3)  # so that this model is as noisy as a trained one
    model = from_tree(model_tree(types=1, seed=2, fitting={"neuron": [8]}, **WIDE)).tabulated()
    calculator, near, far = atomistic.Calculator(model), 1.2, 0.8

    def dimer(distance):
        return ase.Atoms(SYMBOLS[:1] * 2, [[0, 0, 0], [distance, 0, 0]])

    def noise(energy, distance):
        return np.diff([energy(dimer(distance + 1e-7 * step)) for step in range(12)], 3).std()

    assert abs(model.evaluate(dimer(near)).forces).max() < 0.01 < abs(model.evaluate(dimer(far)).forces).max() < 0.1
    assert noise(lambda atoms: model.evaluate(atoms).energy, near) < 1e-12
    assert noise(calculator.get_potential_energy, far) > 1e-11
    assert noise(calculator.get_potential_energy, near) < 1e-12
    assert noise(calculator.get_potential_energy, far) < 1e-12  # a line search may overshoot


@pytest.mark.slow
def test_second_derivatives_are_right_on_either_kind_of_narrow_table(reduced):
    tree, structure = model_tree(MODELS["se_e2_a and se_atten_v2"][0]), random_structure(3)
    fast, (first, second) = from_tree(tree).tabulated(), np.random.default_rng(0).normal(size=(2, 3, 3))
    want, neighbors = oracle.curvature(tree, *structure, first, second), fast.neighbors(*structure)
    assert type(narrow_variant(fast, 2).fitting.networks.layers[0]) is Layer
    assert first.ravel() @ fast.hessian(*structure) @ second.ravel() == pytest.approx(want, rel=1e-5)

    @jax.jit
    def product(model):
        return jax.jvp(lambda x: jax.grad(model.energy)(x, structure[2], neighbors), (structure[0],), (first,))[1]

    assert np.vdot(product(fast.prepared()), second) == pytest.approx(want, rel=1e-5)


@pytest.mark.slow
def test_members_of_an_ensemble_take_the_same_steps(reduced):
    trees = [model_tree(seed=seed, type_one_side=True, **WIDE) for seed in (0, 1)]
    members = from_tree(trees[0]).tabulated().prepared(), from_tree(trees[1]).tabulated(1e-3).prepared()
    assert len({member.core.narrowing.widths for member in members}) == 2
    ensemble, (positions, types, cell) = atomistic.stack(members), random_structure(3)
    neighbors = ensemble.neighbors(positions, types, cell)
    energies = jax.vmap(lambda member: member.energy(positions, cell, neighbors))(ensemble)
    assert ensemble.core.narrowing.changes[0]["table_bases"].shape[:2] == (2, 2)
    for energy, tree, tolerance in zip(energies, trees, (1e-8, 1e-4), strict=True):
        assert energy == pytest.approx(oracle.atomic_energies(tree, positions, types, cell).sum(), abs=tolerance)
    assert atomistic.stack([members[0], from_tree(trees[1]).tabulated().prepared(2)]).core.narrowing.order == 2
    with pytest.raises(ValueError, match="being prepared"):
        atomistic.stack([members[0], from_tree(trees[0]).tabulated()])


@given(st.integers(0, 2**32 - 1), st.integers(1, 6), st.integers(0, 12), st.integers(0, 3))
def test_a_basis_that_keeps_the_axes_gives_the_same_product(seed, axes, rank, dead_axes):
    """Also if some axes are zero, or there are more of them than dimensions."""
    rng = np.random.default_rng(seed)
    span = rng.normal(size=(rank, 16)) * 0.1 ** np.arange(rank)[:, None]
    span[:, :dead_axes] = 0
    basis = bases.Basis.of(rng.normal(size=(40, rank)) @ span).first(max(rank, axes))
    change, moments, w = (
        bases.change_keeping_axes(basis, axes),
        rng.normal(size=(4, rank)) @ span,
        rng.normal(size=16 * axes),
    )

    def features(sums):
        return (sums.T @ sums[:, :axes]).ravel()

    folded = change.fold(w[None, :, None])[0, :, 0]
    assert features(change.coordinates(moments)) @ folded == pytest.approx(features(moments) @ w, abs=1e-11)
    assert not np.triu(folded[: axes**2].reshape(axes, axes), 1).any()


@given(st.lists(st.sampled_from(Use), min_size=1, max_size=9).filter(lambda uses: min(uses) < Use.SKIP))
def test_a_reduced_layer_rounds_only_the_small_inputs(uses):
    rng, uses = np.random.default_rng(0), np.array(uses)
    x, w = rng.normal(size=(2, len(uses))) * np.where(uses == Use.FULL, 1, 1e-7), rng.normal(size=(1, len(uses), 3))
    layer = jax.tree.map(lambda stack: stack[0], ReducedLayer.of(Layer(w, None, None, "none", False), uses))
    np.testing.assert_allclose(jax.jit(Layer.__call__)(layer, x), x * (uses != Use.SKIP) @ w[0], rtol=0, atol=1e-12)
