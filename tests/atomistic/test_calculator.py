"""The calculator under ASE's own tools, and force constants under phonopy's."""

import subprocess
import sys
import warnings

import ase
import ase.io
import jax
import numpy as np
import phonopy
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.filters import FrechetCellFilter
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from hypothesis import given
from hypothesis import strategies as st
from phonopy.structure.atoms import PhonopyAtoms

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic import oracle
from tests.atomistic.trees import SYMBOLS, model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

TREE = model_tree(sel=[32, 32], type_one_side=True)


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE)


def sample(calculator, count=7, pbc=True, edge=4.2):
    positions, types, cell = random_structure(count, edge=edge)
    return ase.Atoms([SYMBOLS[t] for t in types], positions, cell=cell, pbc=pbc, calculator=calculator)


def expected_energies(atoms, tree=TREE, **inputs):
    types = np.array([SYMBOLS.index(symbol) for symbol in atoms.symbols])
    return oracle.atomic_energies(tree, atoms.positions, types, atoms.cell.array, atoms.pbc, **inputs)


def energy_history(atoms, timestep, steps, kelvin):
    """The total and the potential energy at each step of a constant-energy run."""
    thermal = np.sqrt(units.kB * kelvin * atoms.get_masses())[:, None]
    atoms.set_momenta(thermal * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    run = VelocityVerlet(atoms, timestep * units.fs).irun(steps)
    return np.array([(atoms.get_total_energy(), atoms.get_potential_energy()) for _ in run]).T


@pytest.mark.slow
def test_ase_is_imported_only_with_the_calculator():
    code = "import sys, gradlib.atomistic as a; assert not {'ase', 'jax_md'} & set(sys.modules); a.Calculator"
    subprocess.run([sys.executable, "-c", code + "; assert 'ase' in sys.modules"], check=True, timeout=300)
    with pytest.raises(AttributeError, match="no attribute 'calculator_'"):
        _ = atomistic.calculator_


def test_properties_follow_ase(model):
    atoms = sample(atomistic.Calculator(model))
    np.testing.assert_allclose(atoms.get_potential_energies(), expected_energies(atoms), rtol=1e-13)
    assert atoms.get_potential_energy(force_consistent=True) == pytest.approx(expected_energies(atoms).sum(), rel=1e-13)
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-4), atol=1e-8)
    assert np.abs(atoms.get_stress()).min() > 1e-7
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-9)


def test_without_a_cell_there_is_no_stress(model):
    atoms = ase.Atoms("OH2", [[0, 0, 0], [1, 0, 0], [0, 1, 0]], calculator=atomistic.Calculator(model))
    np.testing.assert_allclose(atoms.get_potential_energies(), expected_energies(atoms), rtol=1e-13)
    with pytest.raises(PropertyNotImplementedError):
        atoms.get_stress()


@pytest.mark.slow
def test_a_path_is_read_in_float64_and_the_setting_is_left_alone(model, tmp_path):
    model.save(tmp_path / "model.dp")
    with jax.enable_x64(False), warnings.catch_warnings():
        warnings.simplefilter("error")
        atoms = sample(atomistic.Calculator(tmp_path / "model.dp"))
        energies, hessian = atoms.get_potential_energies(), atoms.calc.get_hessian()
        assert not jax.config.jax_enable_x64
    np.testing.assert_allclose(energies, expected_energies(atoms), rtol=1e-13)
    step, forces = 1e-5 * np.random.default_rng(0).normal(size=(7, 3)), []
    for positions in atoms.positions - step, atoms.positions + step:
        atoms.positions = positions
        forces.append(atoms.get_forces().ravel())
    np.testing.assert_allclose(hessian @ step.ravel(), (forces[0] - forces[1]) / 2, atol=1e-13)


def test_the_list_is_reused_within_the_skin(model, host_searches):
    atoms = sample(atomistic.Calculator(model, skin=0.4))
    for move, scale, count in (0, 1, 1), (0.19, 1, 1), (0.02, 1, 2), (0, 0.9, 2), (0, 0.97, 3):
        atoms.positions[0, 0] += move
        atoms.set_cell(scale * atoms.cell.array, scale_atoms=True)
        atoms.get_forces()
        assert len(host_searches) == count


CHANGES = {
    "rattle": lambda atoms, rng: atoms.rattle(0.1, rng=rng),
    "wrap": lambda atoms, rng: atoms.wrap(),
    "squeeze": lambda atoms, rng: atoms.set_cell(atoms.cell @ (np.eye(3) - rng.uniform(0, 0.06, (3, 3))), True),
    "cell alone": lambda atoms, rng: atoms.set_cell(0.96 * atoms.cell.array),
    "pbc": lambda atoms, rng: atoms.set_pbc(rng.random(3) < 0.7),
    "elements": lambda atoms, rng: atoms.set_atomic_numbers(rng.permutation(atoms.numbers)),
    "remove": lambda atoms, rng: atoms.pop(),
}


@given(st.lists(st.sampled_from(sorted(CHANGES)), min_size=3, max_size=6), st.integers(0, 99))
def test_no_sequence_of_changes_leaves_an_old_answer(model, changes, seed):
    atoms, rng = sample(atomistic.Calculator(model)), np.random.default_rng(seed)
    atoms.get_forces()
    for change in changes:
        CHANGES[change](atoms, rng)
        np.testing.assert_allclose(atoms.get_potential_energies(), expected_energies(atoms), rtol=1e-13)


def test_frame_and_atom_parameters(model, tmp_path):
    tree = model_tree(sel=[32, 32], neuron=[2], fitting={"neuron": [3], "numb_fparam": 2, "numb_aparam": 1})
    atoms, fparam, aparam = sample(atomistic.Calculator(from_tree(tree))), np.array([0.3, 0.5]), np.arange(7.0)[:, None]

    def assert_uses(fparam, aparam):
        want = expected_energies(atoms, tree, fparam=np.asarray(fparam), aparam=aparam)
        np.testing.assert_allclose(atoms.get_potential_energies(), want, rtol=1e-13)
        assert not atoms.calc.calculation_required(atoms, ["forces"])

    with pytest.raises(ValueError, match="needs fparam"):
        atoms.get_forces()
    atoms.info = {"fparam": fparam, "aparam": aparam}
    assert_uses(fparam, aparam)
    fparam[0] = 2  # in place
    assert_uses([2, 0.5], aparam)
    atoms.arrays["aparam"] = -aparam[:, 0]
    assert_uses(fparam, -aparam)
    atoms.calc.set(fparam=[1, 1])
    assert_uses([1, 1], -aparam)
    atoms.calc = atomistic.Calculator(atoms.calc.model, aparam=2 * aparam)
    assert_uses(fparam, 2 * aparam)
    ase.io.write(tmp_path / "run.traj", atoms)
    assert ase.io.read(tmp_path / "run.traj").get_potential_energy() == atoms.get_potential_energy()
    del atoms.info["fparam"]
    with pytest.raises(ValueError, match="needs fparam"):
        atoms.get_forces()
    atoms.calc = atomistic.Calculator(model)  # it takes none, and ignores what the atoms carry
    np.testing.assert_allclose(atoms.get_potential_energies(), expected_energies(atoms), rtol=1e-13)


def test_mistakes_are_refused_and_leave_no_results(model):
    with pytest.raises(TypeError, match="a Potential or a path"):
        atomistic.Calculator(TREE)
    with pytest.raises(ValueError, match="skin must be"):
        atomistic.Calculator(model, skin=-1)
    with pytest.raises(ValueError, match="but skn was given"):
        atomistic.Calculator(model).set(skn=1)
    with pytest.raises(ValueError, match="atoms must be given"):
        atomistic.Calculator(model).get_hessian()
    atoms = sample(atomistic.Calculator(model))
    atoms.get_forces()
    atoms.positions[1] = atoms.positions[2]
    for _ in range(2):
        with pytest.raises(ValueError, match="coincide"):
            atoms.get_forces()
    atoms.symbols[1] = "Xe"
    with pytest.raises(ValueError, match="'Xe' is unknown"):
        atoms.get_forces()


def test_a_random_model_conserves_energy_to_second_order_in_the_step(model, host_searches):
    (coarse, potential), (fine, _) = (
        energy_history(sample(atomistic.Calculator(model)), 0.4 / k, 60 * k, 1000) for k in (1, 2)
    )
    assert 4 <= len(host_searches) < 30
    assert np.ptp(coarse) < 1e-2 * np.ptp(potential)
    assert np.ptp(coarse) / np.ptp(fine) == pytest.approx(4, rel=0.05)


@pytest.mark.slow
def test_an_optimiser_with_a_cell_filter_finds_the_perfect_crystal(host_searches):
    atoms = bulk("Cu", cubic=True, a=3.68)
    atoms.set_cell(atoms.cell @ [[1, 0.03, 0], [0, 0.98, 0], [0.02, 0, 1]], scale_atoms=True)
    atoms.rattle(0.05)
    atoms.calc = atomistic.Calculator(atomistic.demo_model())
    optimiser = BFGS(FrechetCellFilter(atoms), logfile=None)
    assert optimiser.run(fmax=1e-5, steps=100) and len(host_searches) < optimiser.nsteps / 4
    np.testing.assert_allclose(atoms.cell.angles(), 90, atol=1e-2)
    np.testing.assert_allclose(atoms.cell.lengths(), 3.59, atol=0.01)  # as in EMT, on which the model was trained
    np.testing.assert_allclose(atoms.get_distances(0, [1, 2, 3], mic=True), atoms.cell.lengths()[0] / 2**0.5, atol=1e-4)


def test_force_constants_give_phonopys_own_frequencies(model):
    unit = PhonopyAtoms(
        symbols=["O", "H"], cell=np.diag([2.5, 2.7, 2.6]), scaled_positions=[[0, 0, 0], [0.5, 0.4, 0.5]]
    )
    exact, displaced = (phonopy.Phonopy(unit, [2, 2, 3], primitive_matrix="P") for _ in range(2))
    supercell, calculator = exact.supercell, atomistic.Calculator(model)
    rows = exact.primitive.p2s_map
    exact.force_constants = model.force_constants(supercell.positions, supercell.symbols, supercell.cell, atoms=rows)

    displaced.generate_displacements(distance=1e-4, is_plusminus=True)
    displaced.forces = [
        calculator.get_forces(ase.Atoms(moved.symbols, moved.positions, cell=moved.cell, pbc=True))
        for moved in displaced.supercells_with_displacements
    ]
    displaced.produce_force_constants(calculate_full_force_constants=False)
    np.testing.assert_allclose(exact.force_constants, displaced.force_constants, atol=1e-8)
    points = [[0.1, 0.2, 0.3], [0.5, 0, 0], [0, 0, 0]]
    for phonon in exact, displaced:
        phonon.run_qpoints(points)
    assert np.abs(exact.qpoints.frequencies[:2]).min() > 1e-2
    np.testing.assert_allclose(exact.qpoints.frequencies[:2], displaced.qpoints.frequencies[:2], atol=1e-4)
    assert np.sort(np.abs(exact.qpoints.frequencies[2]))[2] < 1e-6  # the acoustic modes, with no sum rule imposed
