"""The host's neighbour search and the list's layout, against brute force. Nothing here compiles a model."""

import tracemalloc

import jax
import numpy as np
import pytest
import vesin
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._neighbors.layout import ListSpec
from gradlib.atomistic._neighbors.shapes import list_blocks
from gradlib.atomistic._neighbors.slots import spans
from tests.atomistic import oracle
from tests.atomistic.trees import model_tree, random_structure

pytestmark = pytest.mark.filterwarnings("ignore:more neighbours")


@pytest.fixture(scope="module")
def model():
    return from_tree(model_tree(types=3))


def listed(neighbors, part=0):
    """For each atom, the set of (neighbour, shift) in the slots that one part reads."""
    layout, blocks, n = neighbors.layout, jax.device_get(neighbors.blocks), len(neighbors.types)
    slots = np.concatenate([span.start + np.arange(w) for span, w in zip(spans(layout.segments), layout.widths[part])])
    found = {}
    for place in zip(*np.nonzero(blocks.atoms < n)):
        pairs = zip(blocks.index[place][slots].tolist(), blocks.shifts[place][slots].tolist())
        found[blocks.atoms[place]] = sorted((j, *shift) for j, shift in pairs if j < n)
    return [found[i] for i in range(n)]


def by_brute_force(positions, cell, pbc, cutoff):
    pairs = oracle.pairs_within(positions, cell, pbc, cutoff)
    return [sorted((j, *shift) for j, shift in zip(atoms.tolist(), shifts.tolist())) for atoms, shifts in pairs]


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**31),
    atoms=st.integers(1, 12),
    edge=st.sampled_from([1.5, 3.0, 9.0]),
    pbc=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    shear=st.integers(0, 4),
    open_vector=st.sampled_from([0.0, 1e-3, np.nan]),
    skin=st.sampled_from([0.0, 0.7]),
)
def test_no_neighbour_is_lost_in_small_skewed_or_partly_open_cells(
    model, seed, atoms, edge, pbc, shear, open_vector, skin
):
    rng = np.random.default_rng(seed)
    cell = edge * (np.eye(3) + rng.uniform(-0.25, 0.25, (3, 3))) * rng.choice([-1, 1], (3, 1))
    positions, types = rng.uniform(-1, 2, (atoms, 3)) @ cell, rng.integers(0, 3, atoms)
    cell[1] += shear * cell[0]
    cell[~np.array(pbc)] = open_vector
    neighbors = model.neighbors(positions, types, cell, pbc=pbc, skin=skin)
    assert listed(neighbors) == by_brute_force(positions, cell, pbc, 3 + max(skin, 0.1))

    blocks = jax.device_get(neighbors.blocks)
    assert (blocks.types == blocks.types[:, :1]).all()
    for place in zip(*np.nonzero(blocks.atoms < atoms)):
        assert blocks.types[place] == types[blocks.atoms[place]]
        for t, span in enumerate(spans(neighbors.layout.segments)):
            index, shifts = blocks.index[place][span], blocks.shifts[place][span]
            count = np.count_nonzero(index < atoms)
            assert (types[index[:count]] == t).all()
            vectors = positions[index[:count]] - positions[blocks.atoms[place]] + shifts[:count] @ np.nan_to_num(cell)
            assert (np.diff(np.linalg.norm(vectors, axis=1)) > -1e-6).all()


@settings(max_examples=40)
@given(seed=st.integers(0, 2**31), pbc=st.tuples(st.booleans(), st.booleans(), st.booleans()), thin=st.booleans())
def test_no_neighbour_is_lost_or_gained_between_clusters_in_a_void(model, seed, pbc, thin):
    rng = np.random.default_rng(seed)
    cell = (np.eye(3) + rng.uniform(-0.2, 0.2, (3, 3))) * [[900], [700], [2.5 if thin else 300]]
    centres = rng.choice([0, 0.004, 0.008, 0.5, 1, -2], (4, 3)) @ cell
    positions = np.repeat(centres, 5, axis=0) + rng.uniform(-2, 2, (20, 3))
    neighbors = model.neighbors(positions, rng.integers(0, 3, 20), cell, pbc=pbc)
    assert listed(neighbors) == by_brute_force(positions, cell, pbc, 3.1)


@pytest.mark.parametrize("cell", [None, 1e5 * np.eye(3)], ids=["open", "periodic"])
def test_a_far_atom_does_not_stretch_the_space_that_is_searched(model, monkeypatch, cell):
    extents, compute = [], vesin.NeighborList.compute

    def measured(search, points, box, *rest):
        extents.append(max(np.ptp(points), np.abs(box).max()))
        return compute(search, points, box, *rest)

    monkeypatch.setattr(vesin.NeighborList, "compute", measured)
    positions = np.vstack([2.0 * np.indices((3, 3, 3)).reshape(3, -1).T, [1e4] * 3])
    assert listed(model.neighbors(positions, [0] * 28, cell)) == by_brute_force(positions, cell, None, 3.1)
    assert max(extents) < 20


def test_each_part_of_a_hybrid_reads_its_own_neighbours_from_the_start_of_a_segment():
    hybrid = from_tree(model_tree([("se_e3", {"rcut": 2.0}), ("se_atten_v2", {})]))
    positions, types, cell = random_structure(300, edge=12)
    neighbors = hybrid.neighbors(positions, types, cell)
    assert sum(neighbors.layout.widths[0]) < sum(neighbors.layout.widths[1])
    assert listed(neighbors, 1) == by_brute_force(positions, cell, None, 3.1)
    for have, need in zip(listed(neighbors, 0), by_brute_force(positions, cell, None, 2.0)):
        assert set(need) <= set(have)
    assert hybrid.neighbors(positions, types, cell, capacity=[16, 20, 40]).capacity == (16, 20, 40, 40)


@given(st.lists(st.integers(0, 400), min_size=1, max_size=5))
def test_blocks_hold_any_composition(counts):
    blocks, size = list_blocks(ListSpec(tuple("OHCNS"[: len(counts)]), (3.0,), ((8,),), True), sum(counts))
    assert sum(-(-count // size) for count in counts) <= blocks


def test_lists_of_one_capacity_have_one_shape_whatever_the_elements(model):
    positions, types, cell = random_structure()
    first = model.neighbors(positions, types, cell, capacity=40)
    assert first.capacity == (40, 40, 40)
    for other_types, capacity in (["C"] * 7, first.capacity), ([0, 1, 2, 2, 2, 2, 2], [40, 40, 40]):
        other = model.neighbors(positions, other_types, cell, capacity=capacity)
        assert jax.tree.structure(other) == jax.tree.structure(first)
        assert [leaf.shape for leaf in jax.tree.leaves(other)] == [leaf.shape for leaf in jax.tree.leaves(first)]


def test_too_small_a_capacity_warns_and_flags(model):
    with pytest.warns(UserWarning, match=r"capacity is \[3, 3, 3\], but \[\d+, \d+, 0\] is needed") as caught:
        assert model.neighbors(*random_structure(), capacity=3).overflow
    assert caught[0].filename == __file__


POSITIONS, CELL = np.array([[0.0, 0, 0], [1, 0, 0]]), 5 * np.eye(3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positions": [[0, 0, 0], [1, np.nan, 0]]}, "finite.*atom 1"),
        ({"positions": [[np.inf, 0, 0], [1, 0, 0]]}, "finite.*atom 0"),
        ({"positions": np.zeros(6)}, r"shape \(n, 3\)"),
        ({"positions": [[0, 0, 0], [1, 0]]}, "array of numbers"),
        ({"positions": [[1, 1, 1], [1, 1, 1]]}, "atoms 0 and 1 coincide"),
        ({"positions": [[1, 1, 1], [1, 1, 1 + 5e-7]], "cell": None}, "atoms 0 and 1 coincide"),
        ({"positions": [[0, 0, 0], [5, 0, 10]]}, "coincide.*periodic images"),
        ({"positions": [[0, 0, 0], [1e13, 0, 0]]}, "within 1e9 cells"),
        ({"cell": np.diag([5, 5, 1e-7])}, "own image"),
        ({"cell": [[1, 0, 0], [0, 1, 0], [1, 1, 0]]}, "linearly independent"),
        ({"cell": np.zeros((3, 3))}, "linearly independent"),
        ({"cell": [[5, 0, 0], [10, 0, 0], [0, 0, 0]], "pbc": [True, True, False]}, "linearly independent"),
        ({"cell": np.full((3, 3), np.nan)}, "cell must be finite"),
        ({"cell": [5, 5, 5]}, r"shape \(3, 3\)"),
        ({"cell": None, "pbc": True}, "cell must be given"),
        ({"pbc": [True, False]}, "one bool or three"),
        ({"types": ["O", "Xe"]}, "'Xe' is unknown.*O, H, C"),
        ({"types": [0, 3]}, "type 3 is unknown"),
        ({"types": [-1, 0]}, "type -1 is unknown"),
        ({"types": [0]}, "each of the 2 atoms"),
        ({"types": "OH"}, "each of the 2 atoms"),
        ({"skin": -1}, "skin must be"),
        ({"skin": np.nan}, "skin must be"),
        ({"capacity": -1}, "capacity must be 0 or more"),
        ({"capacity": [8, 8]}, "one for each of the 3 types"),
        ({"capacity": 10**9}, "limit of 5000"),
    ],
)
def test_bad_structures_are_refused(model, changes, message):
    with pytest.raises(ValueError, match=message):
        model.neighbors(**{"positions": POSITIONS, "types": [0, 1], "cell": CELL, **changes})


def test_wrong_kinds_of_argument_are_type_errors(model):
    with pytest.raises(TypeError, match="integers or element symbols"):
        model.neighbors(POSITIONS, [0.0, 1.5])
    with pytest.raises(TypeError, match="must be concrete"):
        jax.eval_shape(lambda x: model.neighbors(x, [0, 1]), POSITIONS)


def test_symbols_may_come_straight_from_ase(model):
    from ase import Atoms

    atoms = Atoms("HO", POSITIONS, cell=CELL, pbc=[True, False, True])
    neighbors = model.neighbors(atoms.positions, atoms.symbols, atoms.cell, pbc=atoms.pbc)
    assert (neighbors.types.tolist(), neighbors.pbc) == ([1, 0], (True, False, True))


@pytest.mark.parametrize(
    ("atoms", "extent", "cell"),
    [(20_000, 6.0, 6.0), (20_000, 6.0, None), (20_000, 6.0, 60.0), (3, 0.1, 0.1), (1, 1.0, 1e-4)],
    ids=["in nanometres", "no cell", "only the positions", "tiny cell", "absurd cell"],
)
def test_too_many_neighbours_are_refused_before_they_are_stored(model, atoms, extent, cell):
    positions = np.random.default_rng(0).uniform(0, extent, (atoms, 3)) * (1 if cell == extent else 0.7)
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"limit is 5000.*nanometres"):
        model.evaluate(positions, np.zeros(atoms, int), None if cell is None else cell * np.eye(3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # the pairs of the first case would take 8 GB
