"""With a list that is out of date, or beyond the tables, a number is right or there is none."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from ase.build import bulk
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib import atomistic, hvp
from gradlib.atomistic import Neighbors, Potential
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._neighbors import completing
from tests.atomistic import oracle
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import quick_jit

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

TREE = model_tree(sel=[64, 64], type_one_side=True, neuron=[2], fitting={"neuron": [3]})
POSITIONS, TYPES, CELL = random_structure(9, edge=4.2)
PAIR = np.array([[0, 0, 0], [0.6, 0, 0], [9, 0, 0]]), [0, 1, 0]
CROWD = np.array([[0, 0, 0], [1.2, 0, 0], [2.4, 0, 0]])
"""The same atoms, of which the second has two neighbours of one type."""

energy, update = quick_jit(Potential.energy), quick_jit(Neighbors.update)


@quick_jit
def every_order(model, positions, cell, neighbors):
    def total(x):
        return model.energy(x, cell, neighbors)

    value, (by_model, by_position) = jax.value_and_grad(Potential.energy, (0, 1))(model, positions, cell, neighbors)
    direction, first_layer = jnp.ones_like(positions).cumsum(0), by_model.parameters["fitting"][0]["w"]
    derivatives = by_position, jax.jvp(total, (positions,), (direction,))[1], hvp(total, positions, direction)
    return value, *derivatives, first_layer, model.descriptor(positions, cell, neighbors)


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE)


@pytest.fixture(scope="module")
def narrow(model):
    return model.tabulated(min_distance=0.9)


def exact(positions, cell=CELL, types=TYPES):
    return pytest.approx(oracle.atomic_energies(TREE, positions, np.array(types), cell).sum(), abs=1e-10)


def changed(seed, size):
    """Moved, strained and sometimes wrapped."""
    rng = np.random.default_rng(seed)
    strain = np.eye(3) + size / 4 * rng.uniform(-1, 0.5, (3, 3)) * rng.integers(2)
    wraps = rng.integers(-1, 2, POSITIONS.shape) * (rng.random() < 0.2)
    return (POSITIONS + size * rng.uniform(-1, 1, POSITIONS.shape) + wraps @ CELL) @ strain, CELL @ strain


@pytest.mark.parametrize("updates", [False, True])
def test_after_any_change_the_energy_is_right_unless_the_neighbours_do_not_fit(model, updates):
    neighbors, numbers = model.neighbors(POSITIONS, TYPES, CELL, skin=0.5, capacity=12), []

    @settings(max_examples=60)
    @given(st.integers(0, 2**31), st.sampled_from([0.01, 0.1, 0.2, 0.4, 1.2]))
    def check(seed, size):
        positions, cell = changed(seed, size)
        found = energy(model, positions, cell, update(neighbors, positions, cell) if updates else neighbors)
        around = oracle.pairs_within(positions, cell, None, 3.0)
        numbers.append(max(np.bincount(TYPES[atoms]).max(initial=0) for atoms, _ in around) <= 12)
        assert found == exact(positions, cell) if numbers[-1] else np.isnan(found)

    check()
    assert 10 < sum(numbers) < len(numbers)


@pytest.mark.slow
@pytest.mark.parametrize("pbc", [False, (True, False, True)])
def test_a_hybrid_has_its_forces_on_an_outrun_list_of_a_cluster_or_a_thin_slab(pbc):
    tree = model_tree([("se_r", {"neuron": [2], "rcut": rcut, "sel": [64, 64]}) for rcut in (3.0, 2.0)])
    hybrid, cell = from_tree(tree), CELL * [[0.5], [1], [1]]
    neighbors = hybrid.neighbors(2 * POSITIONS, TYPES, 2 * CELL, pbc=pbc, capacity=[24, 24, 12, 12])
    value, gradient = quick_jit(jax.value_and_grad(Potential.energy, 1))(hybrid, POSITIONS, cell, neighbors)
    assert value == pytest.approx(oracle.atomic_energies(tree, POSITIONS, TYPES, cell, pbc).sum(), abs=1e-10)
    assert gradient[0, 0] == pytest.approx(
        oracle.slope(tree, POSITIONS, TYPES, cell, np.eye(9, 3) * [1, 0, 0], pbc=pbc), rel=1e-6
    )


@pytest.mark.slow
def test_an_outrun_list_that_is_large_or_sharded(model, monkeypatch):
    neighbors, (positions, cell) = model.neighbors(POSITIONS, TYPES, CELL, capacity=16), changed(0, 0.4)
    sharded = neighbors.sharded(jax.make_mesh((2,), ("atoms",)))
    assert energy(model, positions, cell, sharded) == exact(positions, cell)
    monkeypatch.setattr(completing, "_MOST_ATOMS", 0)
    with_cell_list = quick_jit(lambda *arguments: model.energy(*arguments))
    for geometry in (positions, cell), (POSITIONS, CELL):
        assert with_cell_list(*geometry, neighbors) == exact(*geometry)
    assert with_cell_list(positions, cell, sharded) == exact(positions, cell)


@pytest.mark.slow
def test_a_line_search_relaxes_a_crystal_on_the_default_list():
    copper, atoms = atomistic.demo_model(), bulk("Cu", cubic=True, a=3.6)
    atoms.rattle(0.1, seed=3)
    solution = optimistix.minimise(
        lambda x, args: args[0].energy(x, atoms.cell.array, args[1]),
        optimistix.BFGS(1e-6, 1e-6),
        jnp.asarray(atoms.positions),
        args=(copper, copper.neighbors(atoms)),
    )
    assert np.abs(solution.value - atoms.positions).max() > 0.05
    assert np.abs(copper.evaluate(solution.value, atoms.symbols, atoms.cell).forces).max() < 1e-3


@pytest.mark.slow
def test_nan_reaches_every_derivative_even_of_an_atom_without_neighbours(model, narrow):
    neighbors = model.neighbors(*PAIR, capacity=1)
    assert all(
        np.isfinite(result).all() for result in every_order(narrow, 2 * PAIR[0], None, update(neighbors, 2 * PAIR[0]))
    )
    for positions, flag in (CROWD, "overflow"), (PAIR[0], "too_close"):
        assert all(np.isnan(result).all() for result in every_order(narrow, positions, None, neighbors))
        assert getattr(narrow.check(positions, None, neighbors), flag)


def test_large_systems_are_nan_too(narrow, tune):
    tune(largest_block=1, one_step=0)
    neighbors = narrow.neighbors(*PAIR, capacity=1)
    for positions in PAIR[0], CROWD:
        assert np.isnan(jax.grad(narrow.energy)(positions, None, neighbors)).all()


def test_finite_differences_need_no_skin(model):
    neighbors, rng = model.neighbors(POSITIONS, TYPES, CELL), np.random.default_rng(0)
    strain = np.eye(3) + 1e-3 * rng.normal(size=(3, 3))
    positions = POSITIONS @ strain + 0.01 * rng.uniform(-1, 1, POSITIONS.shape)
    assert energy(model, positions, CELL @ strain, neighbors) == exact(positions, CELL @ strain)


@pytest.mark.slow
def test_an_update_that_overflows_gives_up_the_skin_first(model):
    neighbors = model.neighbors(POSITIONS, TYPES, CELL, skin=1.0)
    positions, cell = 0.73 * POSITIONS, 0.73 * CELL
    neighbors = update(neighbors, positions, cell)
    assert neighbors.overflow and energy(model, positions, cell, neighbors) == exact(positions, cell)
    assert np.isnan(energy(model, positions / 2, cell / 2, update(neighbors, positions / 2, cell / 2)))


@pytest.mark.slow
def test_a_list_with_too_small_a_capacity_or_a_cell_too_skewed_to_search_gives_nan(model):
    with pytest.warns(UserWarning, match="left out"):
        assert np.isnan(energy(model, POSITIONS, CELL, model.neighbors(POSITIONS, TYPES, CELL, capacity=4)))
    neighbors = model.neighbors(POSITIONS, TYPES, CELL, skin=0.5, capacity=18)
    for shear, is_searched in (3, True), (300, False):
        cell = np.array([[1, 0, 0], [shear, 1, 0], [shear, shear, 1]]) @ CELL
        found = energy(model, POSITIONS, cell, update(neighbors, POSITIONS, cell))
        assert found == exact(POSITIONS) if is_searched else np.isnan(found)


def test_a_cell_is_not_ignored_unless_pbc_says_so(model):
    neighbors = model.neighbors(POSITIONS, TYPES)
    for function in model.energy, model.descriptor, model.check, lambda x, cell, _: neighbors.update(x, cell):
        with pytest.raises(ValueError, match="built with no cell"):
            function(POSITIONS, CELL, neighbors)
    assert np.isnan(energy(model, POSITIONS, CELL, neighbors))
    assert energy(model, POSITIONS, 0 * CELL, neighbors) == exact(POSITIONS, None)
    assert energy(model, POSITIONS, CELL, model.neighbors(POSITIONS, TYPES, pbc=False)) == exact(POSITIONS, None)


def test_jax_mds_conventions_are_not_guessed(model):
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, TYPES)
    with pytest.raises(ValueError, match="no cell or box"):
        energy_fn(POSITIONS, neighbor_fn.allocate(POSITIONS), box=CELL.T)
    for fractions in POSITIONS @ np.linalg.inv(CELL) % 1, np.random.default_rng(0).uniform(-1, 2, (99, 3)):
        with pytest.raises(ValueError, match="fractional_coordinates=True"):
            atomistic.to_jax_md(model, np.zeros(len(fractions), int), CELL.T)[0].allocate(fractions)
    neighbor_fn, energy_fn = atomistic.to_jax_md(model, [0, 1], CELL.T, fractional_coordinates=False)
    dimer = np.array([[0, 0, 0], [0.9, 0, 0]])
    assert quick_jit(energy_fn)(dimer, neighbor_fn.allocate(dimer)) == exact(dimer, CELL, [0, 1])


@pytest.mark.slow
def test_beyond_the_tables_hessians_use_the_networks(model, narrow):
    np.testing.assert_array_equal(narrow.hessian(*PAIR), model.hessian(*PAIR))


def test_too_small_a_sel_warns_once_for_a_run():
    model, texts = from_tree(model_tree("se_r", sel=[3, 3], neuron=[2])), {}
    for action in "always", "default":
        with warnings.catch_warnings(record=True, action=action) as caught:
            for scale in 1, 0.9, 0.8:
                model.neighbors(scale * POSITIONS, TYPES, scale * CELL)
        texts[action] = [str(warning.message) for warning in caught]
    assert len(set(texts["always"])) == 3 and texts["default"] == texts["always"][:1]
