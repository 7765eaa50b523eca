"""`Neighbors.update` against vesin, and under JAX's transformations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import vesin
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib.atomistic import Neighbors
from gradlib.atomistic._api.loading import from_tree
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import quick_jit

pytestmark = pytest.mark.usefixtures("quick_compilation")

RCUT, SKIN, ATOMS = 3.0, 0.6, 24
PERIODIC = True, True, True
update = quick_jit(Neighbors.update)
is_stale = quick_jit(Neighbors.is_stale)
seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def model():
    return from_tree(model_tree(sel=[400, 400]))


@functools.cache
def start(model, pbc=PERIODIC, capacity=400):
    """A list of a shape that many tests share, with its structure."""
    positions, types, cell = random_structure(ATOMS, edge=6.0)
    return model.neighbors(positions, types, cell, pbc=pbc, skin=SKIN, capacity=capacity), positions, cell


def listed(neighbors):
    """Rows of (atom, neighbour, shift), sorted, with any repeats."""
    atoms, _, index, shifts = jax.tree.map(np.asarray, neighbors.blocks)
    filled = index < len(neighbors.types)
    rows = np.column_stack([np.broadcast_to(atoms[..., None], index.shape)[filled], index[filled], shifts[filled]])
    return sorted(map(tuple, rows.tolist()))


def by_vesin(positions, cell, pbc, cutoff):
    found = vesin.NeighborList(cutoff=cutoff, full_list=True).compute(positions, cell, list(pbc), "ijS")
    return sorted(map(tuple, np.column_stack([array.astype(int) for array in found]).tolist()))


def scattered(rng, atoms=ATOMS):
    """Atoms in and far outside a skewed cell of either handedness, with edges below and far above the cutoff."""
    edges = rng.choice([1.7, 3.0, 4.0, 8.0, 12.0, 30.0], 3) * rng.uniform(1, 1.2, 3)
    edges *= max(1, (25 / edges.prod()) ** (1 / 3))
    cell = (np.eye(3) + np.tril(rng.uniform(-1.2, 1.2, (3, 3)), -1)) * edges
    cell = cell[rng.permutation(3)] @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    inside = rng.uniform(-3, 3, (atoms, 3)) if rng.random() < 0.5 else rng.uniform(size=(atoms, 3)) @ cell
    return inside + (rng.integers(-300, 300, (atoms, 3)) * (rng.random((atoms, 1)) < 0.3)) @ cell, cell


def assert_same(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("pbc", [PERIODIC, (True, False, True), (False, True, False), (False, False, False)])
@settings(max_examples=30)
@given(seed=seeds)
def test_a_search_finds_what_vesin_finds(model, pbc, seed):
    positions, cell = scattered(np.random.default_rng(seed))
    open_axes_zero = np.where(np.array(pbc)[:, None], cell, 0)
    neighbors = update(start(model, pbc)[0], positions, open_axes_zero)
    assert listed(neighbors) == by_vesin(positions, cell, pbc, RCUT + SKIN)
    assert not neighbors.overflow and not is_stale(neighbors, positions, cell)

    atoms, _, index, shifts = jax.tree.map(np.asarray, neighbors.blocks)
    vectors = positions.take(index, 0, mode="clip") - positions.take(atoms, 0, mode="clip")[:, :, None] + shifts @ cell
    distances = np.where(index < ATOMS, np.linalg.norm(vectors, axis=-1), 99)
    for kind, segment in enumerate((slice(400), slice(400, 800))):
        assert set(np.append(neighbors.types, np.int32(kind))[index[..., segment]].ravel()) == {kind}
        assert np.diff(distances[..., segment]).min() > -1e-2


@pytest.mark.slow
def test_a_large_cell_with_many_bins_and_blocks_in_float32(model):
    rng = np.random.default_rng(0)
    cell = np.array([[24, 0, 0], [7, -19, 0], [-5, 3, 16.0]])
    before, after = (rng.uniform(-1, 2, (2, 700, 3)) @ cell).astype(np.float32)
    after[:40] = rng.uniform(0, 2, (40, 3))  # more in one bin than are tried at once
    with jax.enable_x64(False):
        neighbors = model.neighbors(before, np.arange(700) % 2, cell, skin=SKIN, capacity=48).update(after, cell)
    assert neighbors.positions.dtype == np.float32 and not neighbors.overflow
    assert listed(neighbors) == by_vesin(after.astype(float), cell, PERIODIC, RCUT + SKIN)


def test_atoms_exactly_on_the_faces_of_cell_and_bins(model):
    cell = np.diag([4, 3, 2]) * 3.6036
    positions = np.indices((4, 3, 2)).reshape(3, -1).T * 3.6036 / [1, 2, 2] - [1e-17, 0, 1e-17]
    assert listed(update(start(model)[0], positions, cell)) == by_vesin(positions, cell, PERIODIC, RCUT + SKIN)


def test_a_list_that_is_not_stale_is_left_alone(model):
    neighbors, positions, cell = start(model)
    steps = np.random.default_rng(0).normal(size=positions.shape)
    steps /= np.linalg.norm(steps, axis=1, keepdims=True)
    assert_same(update(neighbors, positions + 0.499 * SKIN * steps, cell), neighbors)
    moved = positions + 0.501 * SKIN * steps
    assert listed(update(neighbors, moved, cell)) == by_vesin(moved, cell, PERIODIC, RCUT + SKIN) != listed(neighbors)


def test_wrapping_and_a_small_strain_need_no_search(model):
    neighbors, positions, cell = start(model)
    rng = np.random.default_rng(0)
    strain = np.eye(3) + rng.uniform(-0.01, 0.01, (3, 3))
    moved = (((positions + rng.uniform(-0.1, 0.1, positions.shape)) @ np.linalg.inv(cell)) % 1) @ cell @ strain
    followed = update(neighbors, moved, cell @ strain)
    np.testing.assert_array_equal(followed.blocks.index, neighbors.blocks.index)
    assert is_stale(neighbors, moved, cell @ strain) and not is_stale(followed, moved, cell @ strain)
    assert set(listed(followed)) >= set(by_vesin(moved, cell @ strain, PERIODIC, RCUT))


@pytest.mark.parametrize("pbc", [PERIODIC, (True, False, True)])
@settings(max_examples=6)
@given(seed=seeds, jitter=st.sampled_from([0, 0.03]))
def test_no_neighbour_is_lost_while_the_cell_shrinks_and_shears(model, pbc, seed, jitter):
    neighbors, positions, cell = start(model, pbc)
    rng = np.random.default_rng(seed)
    step = 0.985 * np.eye(3) + rng.uniform(-0.01, 0.01, (3, 3))
    for _ in range(30):
        cell, positions = cell @ step, positions @ step + rng.normal(0, jitter, positions.shape)
        positions -= (np.floor(positions @ np.linalg.inv(cell)) * pbc) @ cell
        neighbors = update(neighbors, positions, cell)
        assert set(listed(neighbors)) >= set(by_vesin(positions, cell, pbc, RCUT))
    assert not neighbors.overflow and not is_stale(neighbors, positions, cell)


def test_overflow_is_flagged_exactly_and_stays(model):
    neighbors, positions, cell = start(model, capacity=24)
    flags = []
    for scale in np.linspace(0.9, 0.6, 25):
        moved = (positions + 1) * scale
        pairs = np.array(by_vesin(moved, cell * scale, PERIODIC, RCUT + SKIN))
        most = np.bincount(2 * pairs[:, 0] + np.asarray(neighbors.types)[pairs[:, 1]]).max()
        flags.append(bool(update(neighbors, moved, cell * scale).overflow))
        assert flags[-1] == (most > 24)
    assert not flags[0] and flags[-1]
    back = update(update(neighbors, -0.6 * positions, 0.6 * cell), positions, cell)
    assert listed(back) == listed(neighbors)
    assert back.overflow and quick_jit(model.check)(positions, cell, back)[:2] == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["flat", "zero", "collapsed", "tiny", "far"])
def test_what_cannot_be_searched_is_flagged(model, fault):
    neighbors, positions, cell = start(model)
    cell = {"flat": cell[[0, 1, 0]], "zero": 0 * cell, "collapsed": 1e-6 * cell, "tiny": 0.03 * cell}.get(fault, cell)
    assert update(neighbors, positions + 1e12 * (fault == "far"), cell).overflow


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_leaves_the_list_stale(model, value):
    neighbors, positions, cell = start(model)
    for arguments in (
        (jnp.asarray(positions).at[3, 1].set(value), cell),
        (positions, jnp.asarray(cell).at[0, 0].set(value)),
    ):
        assert_same(update(neighbors, *arguments), neighbors)
        assert is_stale(neighbors, *arguments)


def test_each_part_of_a_hybrid_finds_its_neighbours_or_overflows():
    hybrid = from_tree(model_tree([("se_e2_a", {"sel": [40, 40]}), ("se_r", {"rcut": 1.8})]))
    positions, types, cell = random_structure(ATOMS, edge=6.0)
    neighbors = hybrid.neighbors(positions, types, cell, skin=0.2, capacity=[40, 40, 6, 6])
    moved = random_structure(ATOMS, edge=6.0, seed=1)[0]
    fresh = hybrid.neighbors(moved, types, cell, skin=0.2, capacity=neighbors.capacity)
    assert not fresh.overflow
    assert_same(update(neighbors, moved, cell), fresh)
    crowded = moved.copy()
    crowded[np.flatnonzero(types == 0)[:8]] = 0.9 * np.indices((2, 2, 2)).reshape(3, -1).T
    assert update(neighbors, crowded, cell).overflow


def test_inside_scan_vmap_and_grad(model):
    neighbors, positions, cell = start(model, capacity=24)
    velocities = np.random.default_rng(0).normal(size=positions.shape) * np.array([0.001, 0.1])[:, None, None]

    def last_energy(velocity, cell):
        def step(state, _):
            positions = state[0] + velocity
            return (positions, state[1].update(positions, cell)), None

        (moved, updated), _ = jax.lax.scan(step, (positions, neighbors), length=5)
        return model.energy(moved, cell, updated), updated

    run = quick_jit(jax.vmap(jax.value_and_grad(last_energy, (0, 1), has_aux=True), (0, None)))
    (energies, lists), (by_velocity, by_cell) = run(velocities, cell)
    assert_same(jax.tree.map(lambda leaf: leaf[0], lists), neighbors)
    for lane, velocity in enumerate(velocities):
        moved = positions + 5 * velocity
        want = model.evaluate(moved, neighbors.types, cell)
        np.testing.assert_allclose(energies[lane], want.energy, rtol=1e-14)
        np.testing.assert_allclose(by_velocity[lane], -5 * want.forces, atol=1e-12)
        np.testing.assert_allclose(moved.T @ want.forces - cell.T @ by_cell[lane], want.virial, atol=1e-11)


def test_memory_is_linear_in_atoms(model):
    cell = 43 * np.eye(3)
    positions = np.random.default_rng(0).uniform(size=(8000, 3)) @ cell
    neighbors = model.neighbors(positions, np.arange(8000) % 2, cell, skin=SKIN, capacity=32)
    plan = update.lower(neighbors, positions, cell).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 3 * sum(leaf.nbytes for leaf in jax.tree.leaves(neighbors)) < 8000**2 / 2


def test_a_list_with_a_skin_has_room_to_grow(model):
    edge = (RCUT + SKIN + 0.02) / 5**0.5  # a shell of 24 lies just outside the list
    crystal = edge * np.indices((3, 3, 3)).reshape(3, -1).T
    neighbors = model.neighbors(crystal, np.zeros(27, int), 3 * edge * np.eye(3), skin=SKIN)
    assert neighbors.capacity[0] >= 32 + 24 and neighbors.capacity[1] == 0
    apart = model.neighbors([[0, 0, 0], [9, 0, 0]], ["O", "H"], skin=SKIN)
    together = update(apart, np.eye(2, 3))
    assert listed(together) == [(0, 1, 0, 0, 0), (1, 0, 0, 0, 0)] and not together.overflow


def test_no_slots_and_no_atoms(model):
    apart = model.neighbors([[0, 0, 0], [9, 0, 0]], ["O", "H"])
    assert apart.capacity == (0, 0)
    assert not update(apart, 5 * np.eye(2, 3)).overflow and update(apart, np.eye(2, 3)).overflow
    empty = model.neighbors(np.zeros((0, 3)), [], np.eye(3), skin=SKIN)
    assert not empty.update(np.zeros((0, 3)), 2 * np.eye(3)).is_stale(np.zeros((0, 3)), 2 * np.eye(3))


def test_wrong_arguments_are_refused(model):
    neighbors, positions, cell = start(model)
    with pytest.raises(ValueError, match=r"positions must have shape \(24, 3\)"):
        neighbors.update(positions[1:], cell)
    with pytest.raises(ValueError, match="cell must be given"):
        neighbors.update(positions)
    with pytest.raises(ValueError, match="map over it"):
        dataclasses.replace(neighbors, types=neighbors.types[None]).update(positions, cell)
