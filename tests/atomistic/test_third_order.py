"""Third-order force constants, against differences of Hessians, and under phono3py."""

import itertools
import os
from pathlib import Path

import jax
import numpy as np
import pytest
import spglib
from ase.build import bulk
from hypothesis import given, settings
from hypothesis import strategies as st
from phono3py import Phono3py
from phonopy.structure.atoms import PhonopyAtoms

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._neighbors.structure import checked_structure
from gradlib.atomistic._neighbors.symmetry import Symmetry
from tests.atomistic.trees import KINDS, SYMBOLS, model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

MODELS = Path(__file__).parents[1] / "data" / "models"
LONG_TO_COMPILE = "attention.pth", "zbl.pth", "expt_dpa4c.pt"
STRUCTURE = random_structure(5)
SMALL = {"neuron": [2], "axis_neuron": 1, "type_one_side": True, "sel": [32, 32]}
CRYSTALS = {
    "rocksalt": bulk("OH", "rocksalt", a=3.7).repeat((3, 3, 1)),
    "zincblende": bulk("OH", "zincblende", a=4.1).repeat(2),
    "wurtzite": bulk("OH", "wurtzite", a=2.7, c=4.3, u=0.39).repeat((2, 2, 1)),
    "fcc": bulk("O", "fcc", a=2.9).repeat(3),
    "a slab of fcc": bulk("O", "fcc", a=2.9).repeat((3, 2, 2)),
}
CRYSTALS["a slab of fcc"].pbc = True, True, False


@pytest.fixture(scope="module")
def model():
    return from_tree(model_tree(**SMALL, fitting={"neuron": [3], "numb_aparam": 1}))


def error(model, constants, positions, types, cell, *, oracle=None, seed=0, **options):
    """Of `constants` along a random move of all atoms, from differences of Hessians; relative to the largest entry."""
    move, h = np.random.default_rng(seed).normal(size=positions.shape), 1e-5
    move /= np.linalg.norm(move)
    ahead, behind = ((oracle or model).force_constants(positions + s * move, types, cell, **options) for s in (h, -h))
    assert np.abs(constants).max() > 1e-4
    return (
        np.abs(np.einsum("ijkabc,kc->ijab", constants, move) - (ahead - behind) / (2 * h)).max()
        / np.abs(constants).max()
    )


def assert_symmetric(constants, tolerance):
    """In every order of the three pairs of indices; and a shift of all atoms changes nothing."""
    bound = tolerance * np.abs(constants).max()
    for order in itertools.permutations(range(3)):
        assert np.abs(constants.transpose(*order, *(3 + i for i in order)) - constants).max() < bound
    assert np.abs(constants.sum(2)).max() < bound


@settings(max_examples=5)
@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from([True, False, (True, False, True)]))
@pytest.mark.slow
def test_any_structure_gives_the_differences_of_its_hessians(model, seed, count, pbc):
    structure = random_structure(count, seed=seed, edge=2.2 + 0.2 * count)
    if pbc is not True:
        structure = structure[0] @ np.linalg.inv(structure[2]) % 1 @ structure[2], *structure[1:]
    options = {"pbc": pbc, "aparam": np.arange(count) / 3}
    constants = model.force_constants(*structure, order=3, **options)
    assert constants.shape == (count, count, count, 3, 3, 3) and constants.flags.c_contiguous
    assert error(model, constants, *structure, **options) < 1e-6
    assert_symmetric(constants, 1e-11)


@pytest.mark.parametrize(
    ("name", "flaw"),
    [
        ("zincblende", "position"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [*zip(CRYSTALS, itertools.cycle([None, "rotated"])), ("rocksalt", "aparam")]
        ),
    ],
)
def test_what_symmetry_copies_is_what_differences_give(model, name, flaw):
    atoms = CRYSTALS[name].copy()
    options = {"pbc": atoms.pbc, "aparam": np.zeros(len(atoms)), "atoms": [3, 0, 1, -1, 3]}
    if flaw == "rotated":
        atoms.rotate(37, (1, 2, 3), rotate_cell=True)
        atoms.positions[::2] += atoms.cell[0]
    options["aparam"][2] = flaw == "aparam"
    atoms.positions[2, 0] += 1e-4 * (flaw == "position")
    structure = atoms.positions, atoms.symbols, atoms.cell.array
    assert error(model, model.force_constants(*structure, order=3, **options), *structure, **options) < 1e-7


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", list(CRYSTALS)[:4])
def test_spglibs_symmetries_are_found_in_any_cell(name):
    atoms = CRYSTALS[name]
    skewed = np.array([[1, 0, 0], [3, 1, 0], [-2, 5, 1]]) @ atoms.cell.array
    structure = checked_structure(SYMBOLS, atoms.positions + 0.3, atoms.symbols, skewed, None)
    site = Symmetry(structure, structure.types[:, None]).around(1)
    want = spglib.get_symmetry_dataset((atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers))
    assert len(site.copies) == (want.rotations == np.eye(3)).all((1, 2)).sum() > 1
    assert len(site.group.rotations) * (want.equivalent_atoms == want.equivalent_atoms[1]).sum() == len(want.rotations)


@given(st.lists(st.integers(-9, 9), min_size=3, max_size=3), st.sampled_from([(0, 48), (1e-7, 4), (1e-3, 4)]))
def test_a_shear_that_spglib_would_overlook_breaks_the_symmetry_in_any_basis(skew, case):
    """A cube has 48 symmetries. With x sheared along y, and y stretched, the 4 of a monoclinic lattice remain."""
    (strain, count), basis = case, np.eye(3)
    basis[np.tril_indices(3, -1)] = skew
    cell = basis @ (3 * np.array([[1, 0, 0], [strain, 1 + strain, 0], [0, 0, 1]]))
    structure = checked_structure(SYMBOLS, [[0.1, 0.2, 0.3]], ["O"], cell, None)
    assert len(Symmetry(structure, structure.types[:, None]).around(0).group.rotations) == count


@pytest.mark.slow
def test_symmetries_at_the_edge_of_the_tolerance_do_no_harm(model):
    atoms, options = bulk("O", "fcc", a=2.9).repeat((3, 3, 1)), {"aparam": [0], "atoms": [0], "order": 3}
    want = model.force_constants(atoms, **options)
    for seed in range(4):
        shaken = atoms.copy()
        shaken.rattle(2e-9, seed)
        np.testing.assert_allclose(model.force_constants(shaken, **options), want, atol=1e-6 * np.abs(want).max())


@pytest.mark.slow
def test_symmetry_saves_most_of_the_work_and_progress_counts_it(model):
    atoms, totals = CRYSTALS["fcc"].copy(), []
    for _ in range(2):
        calls = []
        model.force_constants(atoms, aparam=[0], atoms=[0], order=3, progress=lambda *c, to=calls: to.append(c))
        assert [done for done, _ in calls] == list(range(1, calls[0][1] + 1))
        totals.append(len(calls))
        atoms.rattle(1e-3)
    assert 4 * totals[0] < totals[1]


def test_a_model_that_tells_directions_apart_is_not_copied_by_symmetry():
    tree = model_tree(**SMALL, fitting={"neuron": [3], "numb_aparam": 1})
    tree["model"]["descriptor"]["@variables"]["dstd"][..., 3] *= 2
    model, atoms, options = from_tree(tree), CRYSTALS["rocksalt"], {"aparam": [0], "atoms": [0]}
    constants = model.force_constants(atoms, order=3, **options)
    assert error(model, constants, atoms.positions, atoms.symbols, atoms.cell.array, **options) < 1e-7


@pytest.mark.slow
def test_coarse_tables_give_way_to_the_networks_and_without_those_there_is_no_number(model):
    got, want = (m.force_constants(*STRUCTURE, aparam=[0], order=3) for m in (model.tabulated(1e-2, order=3), model))
    np.testing.assert_array_equal(got, want)
    with pytest.raises(ValueError, match=r"only 1e-03, needs the embedding networks.*before `dp compress`"):
        atomistic.load(MODELS / "v3_compressed_se_a.pb.gz").force_constants(*STRUCTURE, order=3)


def test_too_much_is_refused_before_any_search(model, host_searches):
    atoms = bulk("O", "fcc", a=2.9).repeat(20)
    with pytest.raises(ValueError, match=r"shape \(8000, 8000, 8000, 3, 3, 3\) takes 110,592\.0 GB.* with atoms="):
        model.force_constants(atoms, aparam=[0], order=3)
    with pytest.raises(ValueError, match=r"the Hessian must fit .* takes 72,000\.0 GB.*force_constants\(atoms=\)"):
        model.hessian(np.zeros((10**6, 3)), np.zeros(10**6, int), aparam=[0])
    with pytest.raises(ValueError, match=r"the sparse Hessian must fit .* takes 72,000\.0 GB.*relaxed=False"):
        model.elastic_constants(np.zeros((10**6, 3)), np.zeros(10**6, int), np.eye(3), aparam=[0])
    assert not host_searches


def test_mistakes_are_refused_and_nothing_gives_nothing(model):
    with pytest.raises(ValueError, match="order must be one of 2, 3, but was 4"):
        model.force_constants(*STRUCTURE, aparam=[0], order=4)
    with pytest.raises(ValueError, match="indices of the 5 atoms, but held 5"):
        model.force_constants(*STRUCTURE, aparam=[0], order=3, atoms=[5])
    assert model.force_constants(*STRUCTURE, aparam=[0], order=3, atoms=[]).shape == (0, 5, 5, 3, 3, 3)
    assert not model.force_constants([[0, 0, 0], [9, 0, 0]], [0, 1], aparam=[0], order=3).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hybrid", *(LONG_TO_COMPILE if os.environ.get("GRADLIB_ALL_MODELS") else [])])
def test_every_descriptor_on_its_networks_and_on_tables(name):
    parts = [(kind, {"neuron": [2], "sel": [16]}) for kind in KINDS]
    model = (
        atomistic.load(MODELS / name, "float64")
        if "." in name
        else from_tree(model_tree(parts, types=1, fitting={"neuron": [3]}))
    )
    structure = random_structure(4, types=len(model.type_map), edge=3.9)
    constants = model.force_constants(*structure, order=3)
    assert error(model, constants, *structure) < 1e-6
    assert_symmetric(constants, 1e-11)
    on_tables = model.tabulated(min_distance=0.9, order=3).force_constants(*structure, order=3)
    assert 0 < np.abs(on_tables - constants).max() < 2e-5 * np.abs(constants).max()
    assert_symmetric(on_tables, 1e-11)


@pytest.mark.slow
def test_tables_of_order_2_or_whose_weights_have_moved_give_way_to_the_networks(model):
    moved = model.tabulated(order=3).with_parameters(jax.tree.map(lambda w: 4 * w, model.parameters))
    for rough in model.tabulated(), moved:
        got, want = (each.force_constants(*STRUCTURE, aparam=[0], order=3) for each in (rough, rough.dense()))
        np.testing.assert_array_equal(got, want)


@pytest.mark.slow
def test_phono3py_finds_the_conductivity_of_its_own_displacements():
    model, copper = atomistic.demo_model(), bulk("Cu", a=3.59)
    unit = PhonopyAtoms(symbols=["Cu"], cell=copper.cell.array, scaled_positions=[[0, 0, 0]])
    exact, displaced = (Phono3py(unit, [3, 3, 3], primitive_matrix="P") for _ in range(2))
    structure = exact.supercell.positions, exact.supercell.symbols, exact.supercell.cell
    exact.fc2, exact.fc3 = (model.force_constants(*structure, atoms=exact.primitive.p2s_map, order=k) for k in (2, 3))
    displaced.generate_displacements(distance=0.003)  # their error is linear in this
    found = model.evaluate_many((s.positions, s.symbols, s.cell) for s in displaced.supercells_with_displacements)
    displaced.forces = np.array([each.forces for each in found])
    displaced.produce_fc3()
    for phonons in exact, displaced:
        phonons.sigmas = [0.2]  # with tetrahedra, the choice among degenerate modes alone moves the result by 0.7%
        phonons.mesh_numbers = [7, 7, 7]
        phonons.init_phph_interaction()
        phonons.run_thermal_conductivity(temperatures=[300])
    got, want = (phonons.thermal_conductivity.kappa[0, 0, :3] for phonons in (exact, displaced))
    assert want.min() > 1
    np.testing.assert_allclose(got, want, rtol=0.01)
