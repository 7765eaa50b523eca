"""The formulations for a GPU, forced onto whatever device is here, against the oracle and the host's search."""

import re
import warnings

import ase
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib.atomistic import Calculator, Neighbors
from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._engine import energy, evaluation, on_device
from gradlib.atomistic._model.reading import from_tree
from gradlib.atomistic._neighbors import cell_list, neighbor_list
from tests.atomistic import oracle
from tests.atomistic.test_updating import by_vesin, listed, scattered
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import _known_options, quick_jit

pytestmark = [pytest.mark.usefixtures("quick_compilation", "as_on_a_gpu"), pytest.mark.filterwarnings("error")]

TREE = model_tree(sel=[16, 16], neuron=[2], fitting={"neuron": [3], "numb_fparam": 1, "numb_aparam": 1})
POSITIONS, TYPES, CELL = random_structure(24, edge=4.6)


def roomy_layout(model, needed, atoms):
    """One layout, so that structures of 17 to 24 atoms share a compilation. It has more slots than `sel`."""
    return neighbor_list.layout_for(model, np.maximum(needed, 32))


@pytest.fixture(scope="module")
def as_on_a_gpu():
    """A few atoms count as many: they go to the device, in several groups, of which the last is not full."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "platform", lambda: "gpu")
        patch.setattr(on_device, "_FEWEST_TO_EVALUATE", 17)
        patch.setattr(on_device, "_FEWEST_TO_LIST", 17)
        patch.setattr(cell_list, "_ON_ACCELERATOR", cell_list._ON_ACCELERATOR._replace(centres=16))
        patch.setattr(neighbor_list, "block_shape", lambda atoms, groups: (5, 6))
        patch.setattr(neighbor_list, "shared_layout", roomy_layout)
        patch.setattr(energy, "_steps", lambda model, count, size: 2)
        for name, static in ("_count", (1, 2)), ("_fill", (1, 3)), ("_survey", 0), ("_evaluate", 0):
            function = getattr(on_device, name).__wrapped__
            patch.setattr(on_device, name, jax.jit(function, static_argnums=static, compiler_options=_known_options()))
        jax.clear_caches()
        yield


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE).tabulated()


@pytest.fixture
def host_searches(monkeypatch):
    """Grows by one with each search on the host."""
    import vesin

    calls, search = [], vesin.NeighborList
    monkeypatch.setattr(vesin, "NeighborList", lambda **options: calls.append(1) or search(**options))
    return calls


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


def test_structures_of_several_sizes_match_the_oracle_with_no_host_search(model, host_searches):
    @settings(max_examples=6)
    @given(seed=st.integers(0, 2**31), atoms=st.integers(17, 24), edge=st.sampled_from([5.5, 7.0, 14.0]))
    def check(seed, atoms, edge):
        structure = random_structure(atoms, seed=seed, edge=edge)
        result = model.evaluate(*structure, **inputs(atoms))
        assert_matches_the_oracle(result, TREE, structure, 1e-9, **inputs(atoms))
        assert result.forces.flags.writeable and result.forces.dtype == np.float64

    check()
    assert not host_searches
    assert on_device._count._cache_size() == on_device._evaluate._cache_size() == 1


@given(st.integers(1025, 10**7))
def test_the_ladder_of_sizes_is_coarse_and_wastes_little(atoms):
    assert atoms <= on_device._rung(atoms) < (1.5 if atoms <= 2**16 else 1.25) * atoms
    assert len({on_device._rung(int(n)) for n in np.linspace(atoms, 2 * atoms)}) <= 5


def moved_next_to(atom, offset):
    return np.vstack([POSITIONS[:-1], POSITIONS[atom] + offset])


@pytest.mark.parametrize(
    ("positions", "types", "cell", "message"),
    [
        (moved_next_to(3, 1e-7), TYPES, CELL, "atoms 3 and 23 coincide"),
        (moved_next_to(3, CELL[1]), TYPES, CELL, "counting periodic images"),
        (POSITIONS / 20, TYPES, CELL / 20, "nanometres"),
        (POSITIONS / 1e4, TYPES, CELL / 1e4, "nanometres"),
        (moved_next_to(3, 1e11), TYPES, CELL, "within 1e9 cells"),
        (moved_next_to(3, np.nan), TYPES, CELL, "must be finite"),
        (1.2 * moved_next_to(3, 0.2), TYPES, 1.2 * CELL, "closer than the tables cover: atom"),
        (1.05 * POSITIONS, 0 * TYPES, 1.05 * CELL, r"sel is \[16, 16\], but \[\d+, 0\] is needed"),
    ],
    ids=["same", "image", "crowded", "collapsed", "far", "nan", "close", "sel"],
)
def test_errors_and_warnings_are_those_of_the_host(model, monkeypatch, host_searches, positions, types, cell, message):
    [found] = complaints(lambda: model.evaluate(positions, types, cell, **inputs(24)))
    assert re.search(message, found)
    assert not host_searches or "coincide" in found
    monkeypatch.setattr(on_device, "_FEWEST_TO_LIST", 99)
    assert complaints(lambda: model.neighbors(positions, types, cell)) == [found]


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


def test_the_calculator_keeps_its_list_on_the_device(model, monkeypatch, host_searches):
    searches, search = [], evaluation.neighbors_for
    monkeypatch.setattr(evaluation, "neighbors_for", lambda *args: searches.append(1) or search(*args))
    positions, types, cell = random_structure(21, edge=6.0)
    calculator = Calculator(model, skin=0.4, **inputs(21))
    atoms = ase.Atoms(np.array(model.type_map)[types], positions, cell=cell, pbc=True, calculator=calculator)
    for shift, count in (0, 1), (0.19, 1), (0.02, 2):
        atoms.positions[::2, 0] += shift
        want = oracle.atomic_energies(TREE, atoms.positions, types, cell, **inputs(21))
        np.testing.assert_allclose(atoms.get_potential_energies(), want, rtol=0, atol=1e-9)
        assert len(searches) == count and not host_searches
    atoms.positions[1] = atoms.positions[0]
    with pytest.raises(ValueError, match="coincide"):
        atoms.get_forces()


def test_a_users_list_is_that_of_the_host(model, monkeypatch, host_searches):
    structure = 1.05 * POSITIONS, 0 * TYPES, 1.05 * CELL
    lists, texts = [], []
    for fewest in 17, 99:
        monkeypatch.setattr(on_device, "_FEWEST_TO_LIST", fewest)
        texts.append(complaints(lambda: lists.append(model.neighbors(*structure, skin=0.3))))
        assert bool(host_searches) == (fewest == 99)
    assert texts[0] == texts[1] != []
    assert jax.tree.structure(lists[0]) == jax.tree.structure(lists[1]) and listed(lists[0]) == listed(lists[1])
    assert [jax.typeof(a) for a in jax.tree.leaves(lists[0])] == [jax.typeof(a) for a in jax.tree.leaves(lists[1])]


def test_too_small_a_capacity_and_a_skewed_cell_are_left_to_the_host(model, host_searches):
    with pytest.warns(UserWarning, match="left out of the list"):
        assert model.neighbors(1.2 * POSITIONS, TYPES, 1.2 * CELL, capacity=3).overflow
    skewed = model._structure(POSITIONS, TYPES, [[1, 0, 0], [40, 1, 0], [0, 0, 1]] @ CELL, None)
    assert on_device.padded_neighbors(model, skewed, 0.0) is None
    assert len(host_searches) == 1


def test_the_search_finds_what_vesin_finds_in_any_cell_under_vmap_and_shard_map(model, monkeypatch):
    monkeypatch.setattr(on_device, "_FEWEST_TO_LIST", 99)
    neighbors = model.neighbors(1.2 * POSITIONS, TYPES, 1.2 * CELL, capacity=200)
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("atoms",), axis_types=(jax.sharding.AxisType.Auto,))
    positions, cells = map(np.stack, zip(*(scattered(np.random.default_rng(seed)) for seed in range(12))))
    found = quick_jit(jax.vmap(Neighbors.update, (None, 0, 0)))(neighbors.sharded(mesh), positions, cells)
    found = jax.device_get(found)
    assert not found.overflow.any()
    for lane, structure in enumerate(zip(positions, cells)):
        assert listed(jax.tree.map(lambda leaf, i=lane: leaf[i], found)) == by_vesin(*structure, [True] * 3, 3.0)


def test_lowered_for_cuda_the_steps_are_few_and_wide(model):
    layout, pbc = neighbor_list.layout_for(model, [[32, 32]]), (True,) * 3
    atoms, index = np.zeros((5, 6), np.int32), np.zeros((5, 6, 64), np.int32)
    blocks = neighbor_list.Blocks(atoms, atoms, index, np.zeros((*index.shape, 3), np.int32))
    parameters = inputs(24)
    count = on_device._count.trace(np.array([3.0]), pbc, 2, TYPES.astype(np.int32), POSITIONS, CELL, atoms)
    fill = on_device._fill.trace(count.out_info[0], layout, 0.0, pbc, atoms)
    given = energy.Inputs(POSITIONS, CELL, np.array(parameters["fparam"]), parameters["aparam"])
    evaluate = on_device._evaluate.trace(layout, model.dense(), given, blocks)
    count, fill, evaluate = (t.lower(lowering_platforms=("cuda",)).as_text() for t in (count, fill, evaluate))
    # Loops over groups, bins and candidates. The one scatter inverts the sort by bin.
    assert [text.count("stablehlo.while") for text in (count, fill)] == [3, 3]
    assert [text.count('"stablehlo.scatter"') for text in (count, fill)] == [1, 0]
    # Over groups, and around the sort for a `sel` that is too small, which would otherwise always run.
    assert evaluate.count("stablehlo.while") == 2
