"""Every route to forces, through the same cases. On the host a number is right. In compiled code it may be NaN."""

import dataclasses
import functools
import itertools

import ase
import jax
import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import Potential, TensorModel
from gradlib.atomistic._api.loading import from_tree, to_tree
from gradlib.atomistic._engine.forces import Evaluator
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._neighbors.layout import ListSpec
from gradlib.atomistic._neighbors.structure import checked_structure
from tests.atomistic import oracle
from tests.atomistic.mliap import computed
from tests.atomistic.trees import SYMBOLS, model_tree, random_structure

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

TREE = model_tree(type_one_side=True, sel=[32, 32], neuron=[3, 48], fitting={"neuron": [3]})
STRUCTURE = POSITIONS, TYPES, CELL = random_structure(edge=4.4)
TABLES_END = 0.2

energy_and_gradient = jax.jit(jax.value_and_grad(Potential.energy, 1))
check = jax.jit(Potential.check)
through_jax_md = jax.jit(lambda energy_fn, *arguments: jax.value_and_grad(energy_fn)(*arguments))


def as_atoms(positions, types, cell):
    return ase.Atoms(np.take(SYMBOLS, types), positions, cell=cell, pbc=True)


def by_evaluate(model, *structure):
    return (found := model.evaluate(*structure)).energy, found.forces


def by_evaluate_many(model, *structure):
    _, nothing, found = model.evaluate_many([STRUCTURE, ase.Atoms(), structure])
    assert (nothing.energy, nothing.forces.shape) == (0, (0, 3))
    return found.energy, found.forces


# These two keep their state from case to case, as in a run of dynamics.
calculator_of, unified_of = functools.cache(atomistic.Calculator), functools.cache(atomistic.to_lammps)


def by_calculator(model, *structure):
    atoms, calculator = as_atoms(*structure), calculator_of(model)
    return calculator.get_potential_energy(atoms), calculator.get_forces(atoms)


def by_lammps(model, *structure):
    return (data := computed(unified_of(model), *structure)).energy, data.forces


def by_grad(model, positions, types, cell):
    energy, gradient = energy_and_gradient(model, positions, cell, model.neighbors(positions, types, cell, capacity=16))
    return energy, -gradient


def by_grad_of_prepared(model, *structure):
    return by_grad(model.prepared(), *structure)


def by_jax_md(model, positions, types, cell):
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, types, cell.T, skin=0.1, capacity=16)
    energy, gradient = through_jax_md(energy_fn, positions, neighbor_fn.allocate(positions))
    return energy, -gradient


ON_HOST = by_evaluate, by_evaluate_many, by_calculator, by_lammps
COMPILED = by_grad, by_grad_of_prepared, pytest.param(by_jax_md, marks=pytest.mark.slow)
every_route = pytest.mark.parametrize("route", [*ON_HOST, *COMPILED])


@pytest.fixture(scope="module")
def model():
    fast = from_tree(TREE).tabulated(min_distance=TABLES_END)
    narrowing = fast.prepared().core.narrowing
    assert narrowing.changes[0]["table"].width < 48 and 0.3 < narrowing.min_distance < 0.9
    return fast


def with_pair_at(distance):
    return np.vstack([POSITIONS[:-1], POSITIONS[0] + distance * np.array([0.6, 0, 0.8])]), TYPES, CELL


def assert_right(found, structure, tree=TREE):
    (energy, forces), direction = found, np.random.default_rng(0).normal(size=structure[0].shape)
    assert energy == pytest.approx(oracle.atomic_energies(tree, *structure).sum(), abs=1e-8)
    assert -np.vdot(forces, direction) == pytest.approx(oracle.slope(tree, *structure, direction), rel=1e-6)


def assert_nan(found):
    assert all(np.isnan(each).all() for each in found)


@every_route
def test_atoms_that_come_too_close_for_the_narrow_tables_and_part_again(route, model):
    for structure in STRUCTURE, with_pair_at(0.3), STRUCTURE:
        assert_right(route(model, *structure), structure)


@every_route
def test_atoms_too_close_for_all_tables(route, model):
    found = route(model, *(structure := with_pair_at(TABLES_END / 2)))
    assert_right(found, structure) if route in ON_HOST else assert_nan(found)


@pytest.mark.parametrize("route", ON_HOST)
def test_most_atoms_too_close_for_the_narrow_tables(route, model):
    pairs = np.vstack([POSITIONS[:3], POSITIONS[:3] + np.array([0.1, 0.2, 0.2]), POSITIONS[3:4]]), TYPES, CELL
    for structure in pairs, pairs, STRUCTURE, STRUCTURE:
        assert_right(route(model, *structure), structure)


@every_route
def test_other_weights_elements_and_atoms_compile_nothing(route, model, compilations):
    other = model.with_parameters(
        model.parameters | {"fitting": jax.tree.map(np.negative, model.parameters["fitting"])}
    )
    for each in model, other:
        route(each, *STRUCTURE)
    compilations.clear()
    for each, count in itertools.product((model, other), (2, 5, 9) if route in ON_HOST else (7,)):
        structure = random_structure(count, seed=count, edge=5.0)
        assert_right(route(each, *structure), structure, TREE if each is model else to_tree(other.dense()))
    assert not compilations


def scaled(model, arrays, factor):
    """As Equinox's `tree_at` would leave it."""
    chosen = set(map(id, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda leaf: factor * leaf if id(leaf) in chosen else leaf, model)


def after_a_step_on_the_whole_model(model):
    gradient = jax.jit(jax.grad(Potential.energy))(model, POSITIONS, CELL, model.neighbors(*STRUCTURE))
    return jax.tree.map(lambda array, slope: array - 1e-3 * np.sign(slope), model, gradient)


def averaged_with_another(model):
    other = model.with_parameters(jax.tree.map(lambda w: 1.5 * np.asarray(w), model.parameters))
    return jax.tree.map(lambda a, b: (a + b) / 2, model, other)


OUTDATED = {
    "an edited layer": lambda model: scaled(model, model.parameters["descriptor"][0]["embedding"][1]["b"], 1.01),
    "a step on the whole model": after_a_step_on_the_whole_model,
    "an average of two models": averaged_with_another,
    "outdated knots": lambda model: model.with_parameters(jax.tree.map(lambda w: 30 * np.asarray(w), model.parameters)),
}


@pytest.fixture(scope="module", params=OUTDATED)
def outdated(request, model):
    return OUTDATED[request.param](model)


@pytest.mark.parametrize("route", [*ON_HOST, by_grad, by_grad_of_prepared])
def test_tables_that_no_longer_follow_their_networks(route, outdated):
    found = route(outdated, *STRUCTURE)
    assert_nan(found) if route is by_grad else assert_right(found, STRUCTURE, to_tree(outdated.dense()))


def test_check_and_the_errors_of_the_tables_say_so(model, outdated):
    arguments = POSITIONS, CELL, model.neighbors(*STRUCTURE, capacity=16)
    good, bad = check(model, *arguments), check(outdated, *arguments)
    assert (good.ok, good.tables_outdated, bad.ok, bad.tables_outdated) == (True, False, False, True)
    assert max(max(table.error) for table in outdated.tables.values()) > 1e-5


@pytest.mark.parametrize("route", [by_evaluate, by_grad])
def test_an_edited_fitting_net_needs_no_new_tables_even_if_the_model_was_prepared(route, model):
    for each in model, model.prepared():
        edited = scaled(each, each.parameters["fitting"], 1.1)
        assert_right(route(edited, *STRUCTURE), STRUCTURE, to_tree(edited.dense()))


def test_a_cast_to_float32_and_a_small_step_in_the_parameters_keep_the_tables(model):
    moved = model.with_parameters(jax.tree.map(lambda w: 1.5 * np.asarray(w), model.parameters))
    for each in moved, jax.tree.map(lambda array: array.astype("float32"), model):
        assert jax.jit(lambda model: model.core.is_consistent())(each)


def test_numpy_weights_that_are_changed_in_place_are_noticed(model):
    on_host = jax.tree.map(np.array, model)
    by_evaluate(on_host, *STRUCTURE)
    on_host.parameters["fitting"][0]["w"] *= 2
    assert_right(by_evaluate(on_host, *STRUCTURE), STRUCTURE, to_tree(on_host.dense()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Dipoles(LocalModel):
    """The least that the engine needs, with a vector for each atom."""

    type_map, dtype, kind = ("O", "H"), np.dtype(float), "dipole"
    list_spec = ListSpec(type_map, (3.0,), ((5000,),), False)

    def atomic_values(self, layout, sites):
        weights = sites.filled * (9 - (sites.vectors**2).sum(-1)).clip(0) ** 3 * (1 + sites.types[..., None])
        return (weights[..., None] * sites.vectors).sum(2)


@pytest.mark.slow
def test_the_engine_takes_any_local_model_even_one_whose_values_are_vectors():
    def dipoles(positions):
        vectors = positions - positions[:, None]
        return ((9 - (vectors**2).sum(-1)).clip(0)[..., None] ** 3 * vectors).sum(1) * (1 + TYPES[:, None])

    positions, model = POSITIONS % 4, Dipoles()
    values, gradient, _ = Evaluator(model).totals(checked_structure(model.type_map, positions, TYPES, None, None), None)
    np.testing.assert_allclose(values, dipoles(positions), atol=1e-10)
    np.testing.assert_allclose(gradient, jax.jacfwd(dipoles)(positions).sum(0).transpose(1, 2, 0), atol=1e-10)
    pure = TensorModel(model).atomic_values(positions, None, TensorModel(model).neighbors(positions, TYPES))
    np.testing.assert_allclose(pure, values, atol=1e-10)
