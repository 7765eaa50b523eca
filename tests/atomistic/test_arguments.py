"""An `ase.Atoms` for a structure, and what may be traced."""

import ase
import jax
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic import oracle
from tests.atomistic.trees import KINDS, SYMBOLS, model_tree, random_structure
from tests.quick import slow_unless

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

TREE = model_tree("se_r", neuron=[2], fitting={"neuron": [3], "numb_fparam": 1, "numb_aparam": 2})
POSITIONS, TYPES, CELL = random_structure(4)
SLAB, FPARAM, APARAM = (True, False, True), [0.3], np.arange(8.0).reshape(4, 2) / 8


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE)


@pytest.fixture
def atoms():
    info = {"fparam": 0.3, "aparam": APARAM.ravel()}  # flat, as the comment line of an XYZ file holds it
    return ase.Atoms(np.take(SYMBOLS, TYPES), POSITIONS, cell=CELL, pbc=SLAB, info=info)


def exact(pbc=SLAB, fparam=FPARAM, aparam=APARAM):
    return pytest.approx(oracle.atomic_energies(TREE, POSITIONS, TYPES, CELL, pbc, fparam, aparam).sum(), abs=1e-11)


@pytest.mark.slow
def test_atoms_bring_their_pbc_and_parameters(model, atoms):
    assert model.evaluate(atoms).energy == exact() != exact(pbc=True).expected
    assert atomistic.Calculator(model).get_potential_energy(atoms) == exact()
    assert model.energy(POSITIONS, CELL, model.neighbors(atoms), fparam=FPARAM, aparam=APARAM) == exact()
    hessian = model.hessian(POSITIONS, TYPES, CELL, pbc=SLAB, fparam=FPARAM, aparam=APARAM)
    np.testing.assert_array_equal(model.hessian(atoms), hessian)
    np.testing.assert_allclose(model.force_constants(atoms, atoms=[1])[0, 2], hessian[3:6, 6:9], atol=1e-14)


def test_keywords_outrank_a_column_and_that_outranks_a_key(model, atoms):
    atoms.arrays["aparam"] = -APARAM
    assert model.evaluate(atoms).energy == exact(aparam=-APARAM)
    assert model.evaluate(atoms, pbc=False, fparam=2, aparam=2 * APARAM).energy == exact(False, [2], 2 * APARAM)


def test_parameters_for_another_model_are_left_alone(atoms):
    from_tree(model_tree("se_r")).validate(atoms)
    with pytest.raises(ValueError, match="fparam must be None"):
        from_tree(model_tree("se_r")).validate(atoms, fparam=0.3)


def test_a_structure_is_given_once(model, atoms):
    for arguments in (TYPES,), (None, CELL):
        with pytest.raises(ValueError, match="left out beside an ase"):
            model.evaluate(atoms, *arguments)
    for method, positions in (model.neighbors, POSITIONS), (model.evaluate, [atoms]):
        with pytest.raises(TypeError, match="types must be given unless"):
            method(positions)
    atoms.cell[0] = 0
    with pytest.raises(ValueError, match="linearly independent"):
        model.validate(atoms)


def test_accessors(model):
    assert (model.descriptor_types, model.numb_fparam, model.numb_aparam, model.default_fparam) == (
        ("se_r",),
        1,
        2,
        None,
    )


@pytest.mark.parametrize("function", ["evaluate", "hessian", "force_constants"])
def test_host_functions_point_traced_code_to_energy(model, atoms, function):
    with pytest.raises(TypeError, match="use `energy`"):
        jax.eval_shape(lambda model: getattr(model, function)(atoms), model)
    with pytest.raises(TypeError, match="use `energy`"):
        jax.eval_shape(lambda fparam: getattr(model, function)(atoms, fparam=fparam), 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_unless(["se_e2_a", "se_r"], KINDS))
def test_nothing_relies_on_rank_promotion(kind, tune):
    tune(largest_block=2, one_step=0 if kind == "se_r" else 320)
    with jax.numpy_rank_promotion("raise"):
        fast = from_tree(model_tree(kind, neuron=[2])).tabulated(1e-3)
        neighbors = fast.neighbors(POSITIONS, TYPES, CELL, pbc=SLAB, skin=0.3)

        def loss(parameters, x):
            model, updated = fast.with_parameters(parameters), neighbors.update(x, CELL)
            forces = jax.grad(model.energy)(x, CELL, updated)
            return (forces**2).sum() + model.descriptor(x, CELL, updated).sum() * model.check(x, CELL, updated).ok

        slopes = jax.eval_shape(jax.grad(loss), fast.parameters, POSITIONS)
    assert jax.tree.map(np.shape, slopes) == jax.tree.map(np.shape, fast.parameters)
