"""Products with a matrix that traced code picks from a stack, against NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._model import picked_weights
from gradlib.atomistic._model.picked_weights import Picked, times
from tests.atomistic import oracle
from tests.atomistic.test_prepared import as_atoms
from tests.atomistic.trees import model_tree, random_structure

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X, STACK = RNG.normal(size=(40, 2, 3)), RNG.normal(size=(4, 3, 3))


@pytest.mark.parametrize(
    "way", [picked_weights._one_by_one, picked_weights._with_every_matrix, picked_weights._in_order]
)
def test_each_way_gives_the_products(way):
    both = jax.jit(
        lambda indices: [way(*jax.device_put((X, STACK)), indices, transposed) for transposed in (False, True)]
    )

    @settings(max_examples=10)
    @given(st.lists(st.integers(0, 3), min_size=len(X), max_size=len(X)))
    def check(indices):
        np.testing.assert_allclose(both(np.array(indices)), [X @ STACK[indices], X @ STACK[indices].mT], atol=1e-14)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, None, 0), (0, None, None), (None, None, 0), (0, 0, 0)])
def test_derivatives_through_lanes_are_those_of_plain_indexing(axes):
    whole = X, RNG.normal(size=(len(X), *STACK.shape)), RNG.integers(0, len(STACK), len(X))
    x, stack, index = (array if axis == 0 else array[1] for array, axis in zip(whole, axes))

    def derivatives(product):
        def loss(x, stack, index):
            return jax.numpy.sin(product(x, stack, index)).sum()

        of_sum = jax.grad(lambda x, stack, index: jax.vmap(loss, axes)(x, stack, index).sum(), (0, 1))
        by_lane = jax.vmap(jax.grad(loss, (0, 1)), axes)
        second = lambda x, stack, index: jax.jvp(lambda *both: of_sum(*both, index), (x, stack), (x, stack))  # noqa: E731
        return jax.tree.leaves(jax.jit(lambda *each: (by_lane(*each), second(*each)))(x, stack, index))

    found = derivatives(lambda x, stack, index: times(x, Picked(stack, index)))
    for ours, theirs in zip(found, derivatives(lambda x, stack, index: x @ stack[index]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-11)


@pytest.mark.slow
def test_lanes_with_lists_of_their_own_share_the_fitting_nets():
    tree = model_tree("se_r", types=3, fitting={"neuron": [200, 200]})
    model, molecules = from_tree(tree), [random_structure(3, seed=seed, types=3) for seed in range(64)]
    molecules = [(positions, RNG.integers(0, 3, 3), None) for positions, _, _ in molecules]
    lists, positions = model.neighbors([as_atoms(*each) for each in molecules]), np.array([m[0] for m in molecules])
    in_lanes = jax.vmap(lambda model, x, own: jax.value_and_grad(model.energy)(x, None, own), (None, 0, 0))
    compiled = jax.jit(in_lanes).lower(model, positions, lists).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(molecules) * 200 * 200 * 8 / 4
    direction = RNG.normal(size=(3, 3))
    for molecule, energy, gradient in list(zip(molecules, *compiled(model, positions, lists)))[::8]:
        assert energy == pytest.approx(oracle.atomic_energies(tree, *molecule).sum(), abs=1e-11)
        assert np.vdot(gradient, direction) == pytest.approx(oracle.slope(tree, *molecule, direction), abs=1e-9)
