"""`evaluate`, `hessian` and `force_constants`, on one small model so that they compile once."""

import warnings

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradlib.atomistic._api.loading import from_tree
from tests.atomistic import oracle
from tests.atomistic.trees import model_tree, random_structure

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

TREE = model_tree(sel=[32, 32], fitting={"numb_fparam": 1, "default_fparam": [0.2]})


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE).tabulated()


@given(seed=st.integers(0, 2**31), atoms=st.integers(2, 9))
def test_rotation_translation_wrapping_and_permutation_change_nothing(model, seed, atoms):
    positions, types, cell = random_structure(atoms, seed=seed)
    rng = np.random.default_rng(seed)
    rotation, order = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.permutation(atoms)
    moved = (positions + rng.integers(-3, 4, (atoms, 3)) @ cell + rng.normal(size=3))[order] @ rotation
    before = model.evaluate(positions, types, cell)
    after = model.evaluate(moved, [model.type_map[t] for t in types[order]], cell @ rotation)
    np.testing.assert_allclose(after.atomic_energy, before.atomic_energy[order], rtol=0, atol=1e-12)
    np.testing.assert_allclose(after.forces, before.forces[order] @ rotation, atol=1e-12)
    np.testing.assert_allclose(after.virial, rotation.T @ before.virial @ rotation, atol=1e-12)
    np.testing.assert_allclose(before.forces.sum(0), 0, atol=1e-13)


@pytest.mark.parametrize("pbc", [False, (True, False, True), (False, True, False)])
def test_clusters_slabs_and_wires(model, pbc):
    positions, types, cell = random_structure()
    result = model.evaluate(positions, types, cell, pbc=pbc, fparam=0.9)
    want = oracle.atomic_energies(TREE, positions, types, cell, pbc, fparam=[0.9])
    np.testing.assert_allclose(result.atomic_energy, want, rtol=0, atol=1e-9)


def test_a_supercell_in_many_blocks_repeats_its_cell_and_sizes_share_compilations(model, compilations):
    positions, types, cell = random_structure()
    unit = model.evaluate(positions, types, cell)
    counts = set()
    for copies in 6, 19, 40:
        supercell = (positions + np.arange(copies)[:, None, None] * cell[0]).reshape(-1, 3)
        arguments = supercell, np.tile(types, copies), cell * [[copies], [1], [1]]
        result = model.evaluate(*arguments)
        np.testing.assert_allclose(result.forces, np.tile(unit.forces, (copies, 1)), atol=1e-11)
        np.testing.assert_allclose(result.virial, copies * unit.virial, atol=1e-10)
        assert result.energy == pytest.approx(copies * unit.energy, rel=1e-14)
        counts.add(len(compilations))
    assert len(counts) == 1


def test_no_atoms_and_a_lone_atom(model):
    nothing = model.evaluate(np.zeros((0, 3)), [], np.eye(3))
    assert (nothing.energy, nothing.forces.shape, nothing.virial.any()) == (0, (0, 3), False)
    assert model.hessian([], []).shape == (0, 0)
    lone = model.evaluate([[1, 2, 3]], ["H"])
    assert lone.energy == pytest.approx(oracle.atomic_energies(TREE, np.ones((1, 3)), [1])[0], abs=1e-9)
    np.testing.assert_array_equal(lone.forces, 0)
    np.testing.assert_array_equal(model.hessian([[1, 2, 3]], ["H"]), np.zeros((3, 3)))


def test_hessian_entry_by_entry_with_padding_and_own_images(model):
    positions, types, cell = random_structure(3, edge=2.6)
    calls = []
    hessian = model.hessian(positions, types, cell, progress=lambda *call: calls.append(call))
    assert calls == [(i + 1, len(calls)) for i in range(len(calls))] != []
    unit = np.eye(9).reshape(9, 3, 3)
    for i, j in zip(*np.triu_indices(9)):
        want = oracle.curvature(TREE, positions, types, cell, unit[i], unit[j])
        assert hessian[i, j] == pytest.approx(want, abs=2e-6 * np.abs(hessian).max())
    np.testing.assert_allclose(hessian, hessian.T, atol=1e-13)


def test_force_constants_are_rows_of_the_hessian_where_few_centres_feel_an_atom(model):
    positions, types, cell = random_structure(30, edge=8.0)
    hessian = model.hessian(positions, types, cell)
    first, second = np.random.default_rng(0).normal(size=(2, 30, 3))
    want = oracle.curvature(TREE, positions, types, cell, first, second)
    assert first.ravel() @ hessian @ second.ravel() == pytest.approx(want, rel=1e-5)

    blocks = hessian.reshape(30, 3, 30, 3).swapaxes(1, 2)
    for atoms in [17], [29, 3, 3, -2], []:
        np.testing.assert_allclose(
            model.force_constants(positions, types, cell, atoms=atoms), blocks[atoms], atol=1e-13
        )
    for atoms, message in ([30], "held 30"), ([0.5], "list of indices"), (3, "list of indices"):
        with pytest.raises(ValueError, match=message):
            model.force_constants(positions, types, cell, atoms=atoms)


@pytest.mark.parametrize("distance", [0.8, 3.0, 3.0 + 1e-12])
def test_hessians_are_finite_on_the_ends_of_the_switch(model, distance):
    hessian = model.hessian([[0, 0, 0], [distance, 0, 0]], [0, 1])
    assert np.isfinite(hessian).all()
    assert (np.abs(hessian).max() < 1e-12) == (distance >= 3)


def test_too_small_a_sel_is_reported_with_the_number_needed():
    model = from_tree(model_tree("se_r", sel=[3, 30], neuron=[2]))
    positions, types, cell = random_structure()
    counts = [np.bincount(types[atoms], minlength=2) for atoms, _ in oracle.pairs_within(positions, cell, None, 3)]
    for function in model.evaluate, model.neighbors:
        with pytest.warns(UserWarning, match="sel is") as caught:
            function(positions, types, cell)
        assert f"sel is [3, 30], but {np.max(counts, 0).tolist()} is needed" in str(caught[0].message)
    with warnings.catch_warnings(action="error"):
        model.neighbors(positions, 0 * types + 1, cell, skin=2.0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"aparam": [1, 2]}, r"needs fparam, of shape \(2,\)"),
        ({"fparam": [1, 2]}, r"needs aparam, of shape \(2, 1\)"),
        ({"fparam": [1], "aparam": [1, 2]}, r"fparam must have shape \(2,\)"),
        ({"fparam": [1, 2], "aparam": [1, 2, 3]}, r"aparam must have shape \(2, 1\)"),
        ({"fparam": [1, np.nan], "aparam": [1, 2]}, "fparam must be finite"),
        ({"fparam": "hot", "aparam": [1, 2]}, "fparam must be numbers"),
    ],
)
def test_bad_parameters_are_refused(inputs, message):
    model = from_tree(model_tree(fitting={"numb_fparam": 2, "numb_aparam": 1}))
    for function in model.evaluate, model.hessian:
        with pytest.raises(ValueError, match=message):
            function(np.eye(2, 3), [0, 1], **inputs)


def test_a_parameter_that_the_model_lacks_and_weights_of_nan_are_refused(model):
    with pytest.raises(ValueError, match="aparam must be None"):
        model.evaluate(np.eye(2, 3), [0, 1], aparam=[1, 2])
    parameters = model.parameters
    parameters["fitting"][0]["w"] = np.nan * np.asarray(parameters["fitting"][0]["w"])
    with pytest.raises(ValueError, match="not finite"):
        model.with_parameters(parameters).measured().evaluate(np.eye(2, 3), [0, 1])


@pytest.mark.slow
def test_float32_loses_nothing_to_large_offsets_or_far_away_atoms():
    tree = model_tree()
    for network in tree["model"]["fitting"]["nets"]["networks"]:
        network["layers"][-1]["@variables"]["b"] += -29944.123456
    positions, types, cell = random_structure()
    with jax.enable_x64(False):
        result = from_tree(tree, dtype="float32").tabulated().evaluate(positions + 1e5, types, cell)
    assert result.energy == pytest.approx(oracle.atomic_energies(tree, positions, types, cell).sum(), abs=1e-5)
    direction = np.random.default_rng(0).normal(size=positions.shape)
    want = oracle.slope(tree, positions, types, cell, direction)
    assert -np.vdot(result.forces, direction) == pytest.approx(want, abs=2e-5 * np.abs(result.forces).sum())
