"""The sparse Hessian, the operator and the dynamical matrix, against the NumPy oracle and against each other."""

import ase
import numpy as np
import pytest
from ase.build import bulk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.sparse import bsr_array
from scipy.sparse.linalg import aslinearoperator, eigsh

from gradlib._core.advice import offering
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._engine import elastic
from tests.atomistic import oracle
from tests.atomistic.trees import SYMBOLS, model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

SMALL = {"neuron": [4], "axis_neuron": 2, "type_one_side": True, "sel": [32, 32]}
TREE = model_tree(**SMALL, fitting={"neuron": [3, 3]})


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE)


def sample(count, edge, seed=0, pbc=True):
    positions, types, cell = random_structure(count, seed=seed, edge=edge)
    if pbc is not True:
        positions = positions @ np.linalg.inv(cell) % 1 @ cell
    return ase.Atoms([SYMBOLS[t] for t in types], positions, cell=cell, pbc=pbc)


def assert_close(got, want, tolerance=1e-12):
    assert np.shape(got) == np.shape(want) and np.abs(want).max() > 0
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def check_hessians(model, atoms, **inputs):
    """The operator differentiates the forces, so it shares no second derivative with the matrices."""
    sparse, dense = model.sparse_hessian(atoms, **inputs), model.hessian(atoms, **inputs)
    assert isinstance(sparse, bsr_array) and sparse.blocksize == (3, 3) and sparse.has_canonical_format
    assert_close(sparse.toarray(), dense)
    assert_close(dense.T, dense)
    assert np.abs(sparse @ np.tile(np.eye(3), (len(atoms), 1))).max() < 1e-12 * np.abs(dense).max()
    vectors = np.random.default_rng(0).normal(size=(3 * len(atoms), 2))
    assert_close(model.hessian_operator(atoms, **inputs) @ vectors, dense @ vectors)
    return sparse


def check_dynamical_matrix(model, atoms, copies, **inputs):
    """At the wave vectors that a supercell holds, its Hessian gives the dynamical matrix exactly."""
    qpoints, large = np.indices(copies).reshape(3, -1).T / copies - atoms.pbc, atoms.repeat(copies)
    waves = np.exp(2j * np.pi * qpoints @ atoms.cell.scaled_positions(large.positions).T) / large.get_masses() ** 0.5
    n, hessian = len(atoms), model.hessian(large, **inputs)
    waves = waves.repeat(3, axis=1).reshape(len(qpoints), -1, 3 * n)
    rows = hessian[: 3 * n].reshape(3 * n, -1, 3 * n)
    want = np.einsum("qi,icj,qcj->qij", waves[:, 0].conj(), rows, waves)
    assert_close(model.dynamical_matrix(atoms, qpoints, **inputs), want)


@pytest.mark.parametrize("count, edge", [(3, 2.6), (24, 5.0), (30, 9.0)], ids=["own images", "dense", "dilute"])
def test_the_matrices_and_the_operator_have_the_oracles_curvature(model, count, edge):
    atoms = sample(count, edge)
    first, second = np.random.default_rng(1).normal(size=(2, count, 3))
    types = [SYMBOLS.index(symbol) for symbol in atoms.symbols]
    want = oracle.curvature(TREE, atoms.positions, np.array(types), atoms.cell.array, first, second)
    sparse = check_hessians(model, atoms)
    assert first.ravel() @ sparse @ second.ravel() == pytest.approx(want, rel=1e-5)
    assert (len(sparse.data) < count**2) == (edge > 6)
    most = np.arange(count)[:0:-1]
    assert_close(
        model.force_constants(atoms, atoms=most), sparse.toarray().reshape(count, 3, -1, 3).swapaxes(1, 2)[most]
    )


@settings(max_examples=6)
@given(st.integers(0, 999), st.sampled_from([(2, 1, 3), (3, 2, 1), (5, 1, 1)]), st.booleans())
def test_dynamical_matrices_of_crystals_slabs_and_wires(model, seed, copies, is_open):
    atoms = sample(3, 3.4, seed, pbc=np.array(copies) > 1 if is_open else True)
    atoms.set_masses([2, 3, 50])
    check_dynamical_matrix(model, atoms, copies)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, options, is_tabulated",
    [
        ("se_e2_a", SMALL | {"type_one_side": False, "exclude_types": [[1, 1]]}, True),
        ("se_r", {"neuron": [2], "sel": [32, 32]}, False),
        ("se_atten_v2", {"sel": [64]}, False),
    ],
)
def test_other_descriptors_and_inputs(kind, options, is_tabulated):
    tree = model_tree(kind, **options, fitting={"neuron": [3], "numb_fparam": 1}, model={"atom_exclude_types": [1]})
    model = from_tree(tree).tabulated() if is_tabulated else from_tree(tree)
    check_hessians(model, sample(24, 5.0), fparam=[0.3])
    check_dynamical_matrix(model, sample(3, 3.4), (3, 1, 1), fparam=[0.3])


def test_the_operator_serves_scipy_and_keeps_its_structure(model):
    atoms, calls = sample(24, 5.0), []
    operator, dense = model.hessian_operator(atoms), model.hessian(atoms)
    model.sparse_hessian(atoms, progress=lambda *call: calls.append(call))
    assert calls == [(i + 1, len(calls)) for i in range(len(calls))] != []
    atoms.positions[0] += 0.3
    assert_close(eigsh(operator, 2, which="LA", v0=np.arange(72.0))[0], np.linalg.eigvalsh(dense)[-2:], 1e-10)
    shifted, ones = operator + aslinearoperator(2 * np.linalg.norm(dense) * np.eye(72)), np.ones(72)
    found = minimize(
        lambda x: (x @ (shifted @ x) / 2 - x @ ones, shifted @ x - ones),
        0 * ones,
        jac=True,
        hess=lambda _: shifted,
        method="Newton-CG",
    )
    assert_close(shifted @ found.x, ones, 1e-4)
    for vector in np.arange(72), np.arange(72) * (1 + 2j):
        assert_close(operator.T @ vector, dense @ vector)


def test_no_atoms_and_lone_atoms(model):
    for atoms in ase.Atoms(), ase.Atoms("OH", [[0, 0, 0], [9, 0, 0]]):
        size = 3 * len(atoms)
        np.testing.assert_array_equal(model.sparse_hessian(atoms).toarray(), np.zeros((size, size)), strict=True)
        np.testing.assert_array_equal(model.hessian_operator(atoms) @ np.ones(size), np.zeros(size), strict=True)
        np.testing.assert_array_equal(model.dynamical_matrix(atoms, [[0, 0, 0]]), np.zeros((1, size, size)))
    assert model.dynamical_matrix(atoms, []).shape == (0, 6, 6)


def test_wrong_wave_vectors_and_masses_are_refused(model):
    slab = sample(3, 3.4, pbc=[1, 1, 0])
    for qpoints, words in [
        ([[0.1, 0, 0], [0, 0, 0.5]], r"0 along an open axis, but one was \[0.0, 0.0, 0.5\]"),
        ([0, 0, 0], r"shape \(count, 3\), but had \(3,\)"),
        ([[np.nan, 0, 0]], "must be finite"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.dynamical_matrix(slab, qpoints)
    with pytest.raises(TypeError, match="which has the masses"):
        model.dynamical_matrix(slab.positions, [[0, 0, 0]])
    slab.set_masses([1, 0, 1])
    with pytest.raises(ValueError, match="masses must be positive"):
        model.dynamical_matrix(slab, [[0, 0, 0]])


def test_what_cannot_fit_is_refused_with_advice_that_the_user_can_follow(model, monkeypatch, host_searches):
    atoms = bulk("O", "fcc", a=2.9).repeat(10)
    monkeypatch.setattr("os.sysconf", lambda name: 1000)  # a machine with 1 MB
    with pytest.raises(ValueError, match=r"the sparse Hessian must fit .* hessian_operator gives"):
        model.sparse_hessian(atoms)
    with pytest.raises(ValueError, match=r"the dynamical matrices must fit .* fewer qpoints"):
        model.dynamical_matrix(atoms, [[0, 0, 0]])
    with pytest.raises(ValueError, match="use sparse_hessian"):
        model.hessian(atoms)
    with offering("hessian", command_line=True), pytest.raises(ValueError, match=r"or leave out --hessian$"):
        model.hessian(atoms)
    assert not host_searches


def test_the_iteration_for_elastic_constants_equals_a_direct_solution_or_says_that_it_failed(monkeypatch):
    """A network of springs in two separate parts, so that the matrix is singular, with stiffnesses far apart."""
    rng, eps = np.random.default_rng(0), np.finfo(float).eps
    first = rng.integers(0, 60, 400)
    springs = (np.eye(60)[first] - np.eye(60)[(first + 2 * rng.integers(1, 9, 400)) % 60]) * rng.lognormal(
        0, 2, (400, 1)
    )
    matrix, couplings = springs.T @ springs, springs.T @ rng.normal(size=(400, 6))
    want = couplings.T @ np.linalg.pinv(matrix, rcond=1e-13, hermitian=True) @ couplings
    assert_close(elastic._relaxation(bsr_array(matrix), couplings, eps), want, 1e-9)
    with pytest.warns(UserWarning, match="at a minimum"):  # of a mode that no strain moves
        saddle = np.diag([-0.01, *range(1, 9)])
        elastic._relaxation(bsr_array(saddle), np.eye(9, 6, -1), eps)
    monkeypatch.setattr(elastic, "_MOST_ITERATIONS", 5)
    with pytest.raises(ValueError, match="did not converge"):
        elastic._relaxation(bsr_array(matrix), couplings, eps)
