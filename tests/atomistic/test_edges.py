"""Lists with no model, and their edges, against ASE's neighbour list."""

import ase
import ase.neighborlist
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import atomistic

pytestmark = pytest.mark.usefixtures("quick_compilation")
RCUT = 3.0


def random_atoms(seed, pbc=True):
    rng = np.random.default_rng(seed)
    cell = np.diag([2.5, 4, 5]) + rng.uniform(-0.4, 0.4, (3, 3))
    return ase.Atoms(rng.choice(["Cu", "O"], 6), rng.uniform(-1, 2, (6, 3)) @ cell, cell=cell, pbc=pbc)


def assert_like_ase(edges, atoms, rcut=RCUT):
    centers, others, vectors, mask = map(np.asarray, edges)
    found, want = np.column_stack([centers, others, vectors])[mask], ase.neighborlist.neighbor_list("ijD", atoms, rcut)
    found, want = (rows[np.lexsort(rows.round(6).T)] for rows in (found, np.column_stack(want)))
    np.testing.assert_allclose(found, want, atol=1e-10)
    np.testing.assert_allclose(np.linalg.norm(vectors[~mask], axis=1), rcut)
    assert (np.diff(centers) >= 0).all() and (others[~mask] == centers[~mask]).all()


@pytest.mark.parametrize("pbc", [True, pytest.param((True, False, True), marks=pytest.mark.slow)])
def test_the_edges_are_those_of_ase(pbc):
    for atoms in (random_atoms(seed, pbc) for seed in range(5)):
        neighbors = atomistic.neighbor_list(atoms, RCUT, skin=0.4, capacity=40)
        atoms.positions[0] += 0.1
        assert_like_ase(neighbors.edges(atoms.positions, atoms.cell.array), atoms)


def test_a_list_that_may_lack_a_pair_gives_nan_at_every_order_even_with_no_slots():
    def energy(positions, neighbors):
        edges = neighbors.edges(positions)
        return jnp.where(edges.mask, (edges.vectors**2).sum(1), 0).sum()

    both, near = jax.jit(jax.value_and_grad(energy)), ase.Atoms("H2", [[0, 0, 0], [2, 0, 0]])
    value, gradient = both(near.positions, atomistic.neighbor_list(near, RCUT))
    assert (value, gradient[1, 0]) == (8, 8)
    with pytest.warns(UserWarning, match="left out"):
        overflowed = atomistic.neighbor_list(near, RCUT, capacity=0)
    for neighbors in overflowed, atomistic.neighbor_list(ase.Atoms("H2", 5 * near.positions), RCUT):
        assert all(np.isnan(each).all() for each in both(near.positions, neighbors))


@pytest.mark.slow
def test_stacked_lists_are_updated_under_jit():
    before, after = [random_atoms(0), random_atoms(1)], [random_atoms(2), random_atoms(3)]
    follow = jax.jit(jax.vmap(lambda neighbors, *geometry: neighbors.update(*geometry).edges(*geometry)))
    geometry = np.array([atoms.positions for atoms in after]), np.array([atoms.cell.array for atoms in after])
    edges = follow(atomistic.neighbor_list(before, RCUT, skin=0.4, capacity=40), *geometry)
    for i, atoms in enumerate(after):
        assert_like_ase([array[i] for array in edges], atoms)


@pytest.mark.slow
def test_a_models_list_has_edges_too_even_if_it_is_sharded():
    atoms = random_atoms(0)
    neighbors = atomistic.from_function(lambda *_: 0.0, rcut=RCUT, type_map=["O", "Cu"]).neighbors(atoms)
    for each in neighbors, neighbors.sharded(jax.make_mesh((4,), ("atoms",))):
        assert_like_ase(each.edges(atoms.positions, atoms.cell.array), atoms)


@pytest.mark.parametrize(
    ("atoms", "rcut", "message"),
    [(np.zeros((2, 3)), 3.0, "must be an ase.Atoms"), ([], 3.0, "was empty"), (ase.Atoms("H"), 0, "rcut must be")],
)
def test_bad_arguments_are_named(atoms, rcut, message):
    with pytest.raises((ValueError, TypeError), match=message):
        atomistic.neighbor_list(atoms, rcut)
