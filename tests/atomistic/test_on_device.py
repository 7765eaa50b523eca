"""The formulations for a GPU, forced onto whatever device is here, against the oracle and the host's search."""

import dataclasses
import re
import warnings

import ase
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib.atomistic import Calculator, Neighbors
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._runtime.tuning import GPU, tuned
from tests.atomistic import oracle
from tests.atomistic.test_updating import by_vesin, listed, scattered
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import quick_jit

pytestmark = [pytest.mark.usefixtures("quick_compilation", "as_on_a_gpu"), pytest.mark.filterwarnings("error")]

TREE = model_tree(sel=[16, 16], neuron=[2], fitting={"neuron": [3], "numb_fparam": 1, "numb_aparam": 1})
POSITIONS, TYPES, CELL = random_structure(24, edge=4.6)


# A few atoms count as many: they go to the device, in several groups, of which the last is not full.
SMALL_GPU = dataclasses.replace(
    GPU, evaluates_on_device=17, lists_on_device=17, searched_together=16, largest_block=6, step_on_tables=18
)


@pytest.fixture(scope="module")
def as_on_a_gpu():
    with tuned(SMALL_GPU):
        yield


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE).tabulated()


def inputs(atoms):
    return {"fparam": [0.3], "aparam": np.linspace(0, 1, atoms)[:, None]}


def complaints(function):
    """The texts of the warnings and of the error."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            function()
        except ValueError as error:
            return [str(error)]
    assert {warning.filename for warning in caught} <= {__file__}
    return [str(warning.message) for warning in caught]


def assert_matches_the_oracle(result, tree, structure, tolerance, **options):
    rng = np.random.default_rng(0)
    direction, strain = rng.normal(size=structure[0].shape), rng.normal(size=(3, 3))
    energies = oracle.atomic_energies(tree, *structure, **options)
    np.testing.assert_allclose(result.atomic_energy, energies, rtol=0, atol=tolerance)
    slope = -np.vdot(result.forces, direction) - np.vdot(result.virial, strain)
    assert slope == pytest.approx(oracle.slope(tree, *structure, direction, strain, **options), abs=100 * tolerance)


@pytest.mark.slow
def test_structures_of_several_sizes_match_the_oracle_with_no_host_search(model, host_searches):
    @settings(max_examples=4)
    @given(seed=st.integers(0, 2**31), atoms=st.integers(17, 24), edge=st.sampled_from([7.0, 14.0]))
    def check(seed, atoms, edge):
        structure = random_structure(atoms, seed=seed, edge=edge)
        result = model.evaluate(*structure, **inputs(atoms))
        assert_matches_the_oracle(result, TREE, structure, 1e-9, **inputs(atoms))
        assert result.forces.flags.writeable and result.forces.dtype == np.float64

    check()
    assert not host_searches


@pytest.mark.slow
def test_sizes_share_compilations(model, compilations):
    def compiles(atoms):
        before = len(compilations)
        model.evaluate(*random_structure(atoms, edge=14.0), **inputs(atoms))
        return len(compilations) > before

    assert sum(map(compiles, range(17, 25))) <= 1


def moved_next_to(atom, offset):
    return np.vstack([POSITIONS[:-1], POSITIONS[atom] + offset])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("positions", "types", "cell", "message"),
    [
        (moved_next_to(3, 1e-7), TYPES, CELL, "atoms 3 and 23 coincide"),
        (moved_next_to(3, CELL[1]), TYPES, CELL, "counting periodic images"),
        (POSITIONS / 20, TYPES, CELL / 20, "nanometres"),
        (POSITIONS / 1e4, TYPES, CELL / 1e4, "nanometres"),
        (moved_next_to(3, 1e11), TYPES, CELL, "within 1e9 cells"),
        (moved_next_to(3, np.nan), TYPES, CELL, "must be finite"),
        pytest.param(
            1.05 * POSITIONS,
            0 * TYPES,
            1.05 * CELL,
            r"sel is \[16, 16\], but \[\d+, 0\] is needed",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["same", "image", "crowded", "collapsed", "far", "nan", "sel"],
)
def test_errors_and_warnings_are_those_of_the_host(model, host_searches, positions, types, cell, message):
    [found] = complaints(lambda: model.evaluate(positions, types, cell, **inputs(24)))
    assert re.search(message, found)
    assert not host_searches or "coincide" in found
    assert complaints(lambda: model.force_constants(positions, types, cell, atoms=[0], **inputs(24))) == [found]


@pytest.mark.slow
def test_beyond_the_tables_the_networks_answer(model, host_searches):
    structure = 1.5 * moved_next_to(3, 0.03), TYPES, 1.5 * CELL
    assert_matches_the_oracle(model.evaluate(*structure, **inputs(24)), TREE, structure, 1e-9, **inputs(24))
    assert not host_searches


@pytest.mark.slow
def test_a_hybrid_slab_in_float32_loses_nothing_to_far_away_atoms(host_searches):
    small = {"neuron": [2], "sel": [32, 32]}
    tree = model_tree([("se_r", small), ("se_r", {"rcut": 2.0, **small})], fitting={"neuron": [3]})
    positions, types, cell = structure = random_structure(19, edge=5.0)
    pbc = True, False, True
    with jax.enable_x64(False):
        result = from_tree(tree, dtype="float32").evaluate(positions + 1e5, types, cell, pbc=pbc)
    assert_matches_the_oracle(result, tree, structure, 2e-7, pbc=pbc)
    np.testing.assert_allclose(result.forces.sum(0), 0, atol=1e-15)  # as no sum in float32 would be
    assert not host_searches


def test_the_calculator_keeps_its_list_on_the_device(model, host_searches):
    positions, types, cell = random_structure(21, edge=6.0)
    calculator = Calculator(model, skin=0.4, **inputs(21))
    atoms = ase.Atoms(np.array(model.type_map)[types], positions, cell=cell, pbc=True, calculator=calculator)
    for shift in 0, 0.19, 0.02, 1.0:
        atoms.positions[::2, 0] += shift
        want = oracle.atomic_energies(TREE, atoms.positions, types, cell, **inputs(21))
        np.testing.assert_allclose(atoms.get_potential_energies(), want, rtol=0, atol=1e-9)
        assert not host_searches
    atoms.positions[1] = atoms.positions[0]
    with pytest.raises(ValueError, match="coincide"):
        atoms.get_forces()


@pytest.mark.slow
def test_a_users_list_is_that_of_the_host(model, host_searches):
    structure = 1.05 * POSITIONS, 0 * TYPES, 1.05 * CELL
    lists, texts = [], []
    for fewest in 17, 99:
        with tuned(dataclasses.replace(SMALL_GPU, lists_on_device=fewest)):
            texts.append(complaints(lambda: lists.append(model.neighbors(*structure, skin=0.3))))
        assert bool(host_searches) == (fewest == 99)
    assert texts[0] == texts[1] != []
    assert jax.tree.structure(lists[0]) == jax.tree.structure(lists[1]) and listed(lists[0]) == listed(lists[1])
    assert [jax.typeof(a) for a in jax.tree.leaves(lists[0])] == [jax.typeof(a) for a in jax.tree.leaves(lists[1])]


def test_too_small_a_capacity_is_reported_and_a_skewed_cell_is_left_to_the_host(model, host_searches):
    with pytest.warns(UserWarning, match="left out of the list"):
        assert model.neighbors(1.2 * POSITIONS, TYPES, 1.2 * CELL, capacity=3).overflow
    assert not host_searches
    positions, skewed = 1.2 * POSITIONS, [[1, 0, 0], [40, 1, 0], [0, 0, 1]] @ (1.2 * CELL)
    assert listed(model.neighbors(positions, TYPES, skewed)) == by_vesin(positions, skewed, [True] * 3, 3.1)
    assert len(host_searches) == 2


@pytest.mark.slow
def test_the_search_finds_what_vesin_finds_in_any_cell_under_vmap_and_shard_map(model):
    neighbors = model.neighbors(1.2 * POSITIONS, TYPES, 1.2 * CELL, capacity=200)
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("atoms",), axis_types=(jax.sharding.AxisType.Auto,))
    positions, cells = map(np.stack, zip(*(scattered(np.random.default_rng(seed)) for seed in range(12))))
    found = quick_jit(jax.vmap(Neighbors.update, (None, 0, 0)))(neighbors.sharded(mesh), positions, cells)
    found = jax.device_get(found)
    assert not found.overflow.any()
    for lane, structure in enumerate(zip(positions, cells)):
        assert listed(jax.tree.map(lambda leaf, i=lane: leaf[i], found)) == by_vesin(*structure, [True] * 3, 3.1)


def test_lowered_for_cuda_the_steps_are_few_and_wide(model):
    neighbors = model.neighbors(1.2 * POSITIONS, TYPES, 1.2 * CELL, capacity=16)
    update = jax.jit(Neighbors.update).trace(neighbors, POSITIONS, CELL)
    text = update.lower(lowering_platforms=("cuda",)).as_text()
    # Two loops choose what to do, and the others go over groups, depths, bins and candidates. The one scatter inverts
    # the sort by bin.
    assert (text.count("stablehlo.while"), text.count('"stablehlo.scatter"')) == (6, 1)
