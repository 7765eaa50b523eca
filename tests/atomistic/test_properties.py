"""Elastic constants, atomic energies and virials, the heat flux, and what the calculator makes of them."""

import ase
import ase.io
import jax
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.calculator import PropertyNotImplementedError
from ase.constraints import FixAtoms
from ase.stress import voigt_6_to_full_3x3_strain
from ase.vibrations import Vibrations
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import root

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic import oracle
from tests.atomistic.trees import SYMBOLS, model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

TREES = [
    model_tree(seed=seed, neuron=[2], type_one_side=True, sel=[32, 32], fitting={"neuron": [3]}) for seed in range(3)
]


@pytest.fixture(scope="module")
def models():
    return list(map(from_tree, TREES))


@pytest.fixture(scope="module")
def model(models):
    return models[0]


def sample(count=6, seed=0, pbc=True):
    positions, types, cell = random_structure(count, seed=seed)
    if not pbc:
        positions, cell = positions @ np.linalg.inv(cell) % 1 @ cell, None
    velocities = np.random.default_rng(seed).normal(size=(count, 3))
    return ase.Atoms([SYMBOLS[t] for t in types], positions, cell=cell, pbc=pbc, velocities=velocities)


def arrays(atoms):
    return atoms.positions, np.array([SYMBOLS.index(s) for s in atoms.symbols]), atoms.cell.array


def at_rest(atoms, calculator):
    """With the first atom where it is, and no force on any."""

    def forces(others):
        atoms.positions[1:] = others.reshape(-1, 3)
        return calculator.get_forces(atoms)[1:].ravel()

    assert np.abs(forces(root(forces, atoms.positions[1:].ravel(), tol=1e-13).x)).max() < 1e-11
    return atoms


def stress_differences(model, atoms, relaxed, h=1e-5):
    calculator = atomistic.Calculator(model)

    def stress(strain):
        strained = atoms.copy()
        strained.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
        return calculator.get_stress(at_rest(strained, calculator) if relaxed else strained)

    return np.transpose([stress(strain) - stress(-strain) for strain in h * np.eye(6)]) / (2 * h)


def assert_close(got, want, tolerance):
    assert np.shape(got) == np.shape(want) and np.abs(want).max() > 0
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


@settings(max_examples=5)
@given(st.integers(0, 999), st.integers(1, 6))
def test_clamped_constants_are_the_differences_of_any_stress(model, seed, count):
    atoms = sample(count, seed)
    atoms.set_cell(atoms.cell * (0.8 if count < 3 else 1) * [1, 1, -1], scale_atoms=True)
    assert_close(model.elastic_constants(atoms, relaxed=False), stress_differences(model, atoms, False), 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:relaxed elastic constants need atoms at a minimum")
@pytest.mark.parametrize(
    "atoms", [bulk("OH", "zincblende", a=3.9), bulk("O", "hcp", a=2.1, c=3.3)], ids=["cubic", "hcp"]
)
def test_relaxed_constants_are_the_differences_of_the_stress_with_the_atoms_at_rest(model, atoms):
    relaxed, clamped = (model.elastic_constants(atoms, relaxed=flag) for flag in (True, False))
    assert_close(relaxed, stress_differences(model, atoms, True), 1e-6)
    assert np.abs(relaxed - clamped).max() > 1e-3 * np.abs(clamped).max()
    assert_close(model.elastic_constants(atoms.repeat((2, 1, 1))), relaxed, 1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_copper_at_rest_is_cubic_or_hexagonal_and_softer_where_its_atoms_move():
    model = atomistic.demo_model().tabulated()
    fcc, hcp = bulk("Cu", a=3.59, cubic=True), bulk("Cu", "hcp", a=2.54)
    cubic, hexagonal = model.elastic_constants(fcc), model.elastic_constants(hcp)
    assert_close(cubic, stress_differences(model, fcc, False), 1e-6)
    assert_close(hexagonal, stress_differences(model, hcp, True), 1e-6)
    assert hexagonal[5, 5] == pytest.approx((hexagonal[0, 0] - hexagonal[0, 1]) / 2, rel=1e-8)
    assert hexagonal[5, 5] < 0.99 * model.elastic_constants(hcp, relaxed=False)[5, 5]


def test_elastic_constants_say_when_the_atoms_are_not_at_a_minimum_or_there_is_no_crystal(model):
    steep = model.with_parameters(jax.tree.map(lambda w: 3 * w, model.parameters))
    with pytest.warns(UserWarning, match="at rest, but a force is"), pytest.warns(UserWarning, match="at a minimum"):
        steep.elastic_constants(sample())
    with pytest.raises(ValueError, match=r"periodic along all axes, but pbc was \(True, True, False\)"):
        model.elastic_constants(sample(), pbc=[1, 1, 0])
    lone_atoms = ase.Atoms("OH", [[0, 0, 0], [4, 4, 4]], cell=[8, 8, 8], pbc=True)
    assert not model.elastic_constants(lone_atoms).any()


def test_atomic_energies_are_the_oracles_or_nan(model):
    positions, types, cell = arrays(sample())
    neighbors, want = model.neighbors(positions, types, cell), oracle.atomic_energies(TREES[0], positions, types, cell)
    assert_close(model.atomic_energies(positions, cell, neighbors), want, 1e-14)
    assert np.isnan(model.atomic_energies(0.6 * positions, 0.6 * cell, neighbors)).all()


@pytest.mark.slow
def test_atomic_virials_are_deepmd_kits(shared):
    want = np.load(shared / "deepmd/models/trained_water.atomic_virial.npz")
    model = atomistic.load(shared / "deepmd/models/trained_water.dp")
    assert_close(model.atomic_virials(want["coord"], want["atype"], want["cell"]), want["atomic_virial"], 1e-11)


@settings(max_examples=5)
@given(st.integers(0, 999), st.integers(3, 7))
def test_the_heat_flux_is_the_rate_of_change_of_the_energys_moment(model, seed, count):
    """Under Newton's equations. The oracle's derivative is taken by a complex step."""
    atoms = sample(count, seed, pbc=False)
    atoms.positions *= 0.6  # so that the atoms feel each other
    (x, types, _), v, m, h = arrays(atoms), atoms.get_velocities(), atoms.get_masses(), 1e-30
    x, v = x + 1j * h * v, v + 1j * h * model.evaluate(atoms).forces / m[:, None]
    want = ((oracle.atomic_energies(TREES[0], x, types) + m * (v**2).sum(1) / 2) @ x).imag / h
    assert_close(model.heat_flux(atoms), want, 1e-13)
    assert np.abs(np.einsum("ja,jab->b", v.real, model.atomic_virials(atoms))).max() > 1e-8 * np.abs(want).max()


def test_the_heat_flux_wants_the_motion(model):
    atoms = sample()
    given = {"velocities": atoms.get_velocities(), "masses": atoms.get_masses()}
    np.testing.assert_array_equal(model.heat_flux(*arrays(atoms), **given), model.heat_flux(atoms))
    with pytest.raises(TypeError, match="masses must be given"):
        model.heat_flux(*arrays(atoms), velocities=given["velocities"])
    with pytest.raises(ValueError, match=r"velocities must have shape \(6, 3\), but had \(3,\)"):
        model.heat_flux(atoms, velocities=[1, 0, 0])
    assert model.atomic_virials(ase.Atoms()).shape == (0, 3, 3) and not model.heat_flux(ase.Atoms()).any()


def test_the_calculators_stresses_add_up_and_its_flux_follows_the_velocities(model):
    atoms = sample()
    atoms.calc = atomistic.Calculator(model)
    stress, virials = atoms.get_stress(), model.atomic_virials(atoms)
    assert "stresses" not in atoms.calc.results
    assert_close(atoms.calc.get_heat_flux(), model.heat_flux(atoms), 1e-13)
    assert_close(atoms.get_stresses().sum(0), stress, 1e-13)
    assert_close(atoms.get_stresses(voigt=False), -(virials + virials.swapaxes(1, 2)) / 2 / atoms.get_volume(), 1e-13)
    for change in atoms.arrays["momenta"], atoms.positions:
        change[0] += 0.1
        assert_close(atoms.calc.get_heat_flux(atoms), model.heat_flux(atoms), 1e-13)
    fresh = atomistic.Calculator(model)
    assert_close(fresh.get_stresses(atoms), atoms.get_stresses(), 1e-13)
    with pytest.raises(PropertyNotImplementedError):
        fresh.get_stresses(sample(pbc=False))


def test_vibrations_are_those_of_the_atoms_that_are_not_fixed(model, tmp_path):
    atoms = sample()
    atoms.calc, atoms.constraints = atomistic.Calculator(model), FixAtoms([0, 2, 3])
    whole = atoms.calc.get_hessian(atoms).reshape(6, 3, 6, 3)
    assert_close(atoms.calc.get_hessian(atoms, [4, -5]), whole[[4, 1]][:, :, [4, 1]].reshape(6, 6), 1e-13)
    by_differences = Vibrations(atoms, [1, 4, 5], name=tmp_path / "vib", delta=1e-5)
    by_differences.run()
    exact = atoms.calc.get_vibrations(atoms)
    assert exact.get_indices().tolist() == [1, 4, 5]
    assert_close(exact.get_energies(), by_differences.get_energies(), 1e-6)
    assert len(atoms.calc.get_vibrations(atoms, [0]).get_frequencies()) == 3
    with pytest.raises(ValueError, match="indices must be indices of the 6 atoms, but held 6"):
        atoms.calc.get_hessian(atoms, [6])
    atoms.constraints = FixAtoms(range(6))
    with pytest.raises(ValueError, match="atoms that vibrate must be one or more"):
        atoms.calc.get_vibrations(atoms)


@pytest.mark.parametrize("kind", ["ensemble", "list"])
def test_a_committee_gives_means_and_deviations(models, kind, tmp_path):
    atoms = sample()
    models[2].save(tmp_path / "last.dp")
    atoms.calc = atomistic.Calculator(
        atomistic.stack(models) if kind == "ensemble" else [*models[:2], tmp_path / "last.dp"]
    )
    energies, _, forces, virials = (np.array(each) for each in zip(*(model.evaluate(atoms) for model in models)))
    assert atoms.get_potential_energy() == pytest.approx(energies.mean(), rel=1e-14)
    assert_close(atoms.get_forces(), forces.mean(0), 1e-12)
    assert_close(atoms.get_stress(voigt=False), -virials.mean(0) / atoms.get_volume(), 1e-12)
    deviation = np.sqrt(np.mean(np.linalg.norm(forces - forces.mean(0), axis=2) ** 2, axis=0))
    assert_close(atoms.calc.results["forces_deviation"], deviation, 1e-12)
    assert atoms.calc.get_property("energy_deviation", atoms) == pytest.approx(energies.std())
    assert_close(atoms.calc.get_hessian(atoms), sum(model.hessian(atoms) for model in models) / 3, 1e-12)
    for name in "run.traj", "run.extxyz":
        ase.io.write(tmp_path / name, atoms)
        np.testing.assert_allclose(ase.io.read(tmp_path / name).get_forces(), forces.mean(0), atol=1e-8)


def test_only_a_committee_has_a_deviation(model):
    with pytest.raises(PropertyNotImplementedError):
        atomistic.Calculator(model).get_property("forces_deviation", sample())
    assert not atomistic.Calculator([model]).get_property("forces_deviation", sample()).any()
    with pytest.raises(ValueError, match="one or more models"):
        atomistic.Calculator([])
    for twins in [model, model], atomistic.stack([model, model]):
        with pytest.raises(ValueError, match="members 0 and 1 are identical"):
            atomistic.Calculator(twins)


def test_several_structures_give_one_stacked_list(model):
    structures = [sample(seed=seed) for seed in range(3)]
    structures[1].set_cell(0.8 * structures[1].cell, scale_atoms=True)
    neighbors = model.neighbors(iter(structures), skin=0.2)
    positions, _, cells = (np.array(each) for each in zip(*map(arrays, structures)))
    want = [oracle.atomic_energies(TREES[0], *arrays(atoms)) for atoms in structures]
    assert_close(jax.vmap(model.atomic_energies)(positions, cells, neighbors), np.array(want), 1e-14)
    with pytest.warns(UserWarning, match="neighbours were left out"):
        assert model.neighbors(structures, capacity=12).overflow[1]
    with pytest.raises(ValueError, match=r"structure 0 has 6 atoms .*, and structure 3 has 5 atoms"):
        model.neighbors([*structures, sample(5)])
    with pytest.raises(ValueError, match=r"structure 1 has 6 atoms and pbc \(False"):
        model.neighbors([sample(), sample(pbc=False)])
    structures[2].positions[0] = structures[2].positions[1]
    with pytest.raises(ValueError, match="structure 2: atoms 0 and 1 coincide"):
        model.neighbors(structures)
