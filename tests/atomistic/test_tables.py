"""`tabulated`, and weights that change under it."""

import jax
import numpy as np
import pytest

from gradlib.atomistic._api.loading import from_tree
from tests.atomistic.trees import model_tree

pytestmark = pytest.mark.usefixtures("quick_compilation")

TREE = model_tree()


@pytest.fixture(scope="module")
def fast():
    return from_tree(TREE).tabulated()


def test_tables_are_named_and_cover_their_own_centres_range(fast):
    assert list(fast.tables) == ["se_e2_a O-O", "se_e2_a H-O", "se_e2_a O-H", "se_e2_a H-H"]
    statistics = TREE["model"]["descriptor"]["@variables"]
    for centre, table in zip([0, 1, 0, 1], fast.tables.values()):
        ends = (np.array([0, 1 / 0.1]) - statistics["davg"][centre, 0, 0]) / statistics["dstd"][centre, 0, 0]
        np.testing.assert_allclose(np.asarray(table.knots)[[0, -1]], ends, rtol=0, atol=2e-4 * np.ptp(ends))
        assert table.covers(ends).all()
        assert (np.diff(table.knots) > 0).all()
        assert 1e-9 < max(table.error) <= 1e-7
    assert fast.dense().tables == {}


def test_min_distance_is_a_tenth_of_an_angstrom_or_that_of_the_present_tables(fast):
    calls = []
    refitted = fast.tabulated(1e-3, 0.3).tabulated(1e-4, progress=lambda *call: calls.append(call))
    assert (float(fast.min_distance), float(refitted.min_distance)) == (0.1, 0.3)
    assert calls == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert float(from_tree(TREE | {"@variables": {}, "min_nbor_dist": 0.9}).min_nbor_dist) == 0.9


def test_parameters_are_the_weights_and_nothing_else():
    model = from_tree(model_tree("se_atten_v2", fitting={"numb_fparam": 1, "resnet_dt": True}))
    assert {path[-1].key for path, _ in jax.tree.leaves_with_path(model.parameters)} == {"w", "b", "idt"}
    assert set(model.parameters["descriptor"][0]) == {"embedding", "type_embedding", "gate"}
    with pytest.raises(ValueError, match=r"structure of model\.parameters"):
        model.with_parameters(model.parameters["fitting"])
    with pytest.raises(ValueError, match=r"parameters\['descriptor'\]\[0\]\['embedding'\]\[0\]\['b'\] must have shape"):
        model.with_parameters(jax.tree.map(lambda w: np.asarray(w)[0], model.parameters))


def test_new_weights_rebuild_the_tables_whose_error_can_be_measured_and_refitted(fast):
    moved = fast.with_parameters(jax.tree.map(lambda w: 3 * np.asarray(w), fast.parameters))
    np.testing.assert_array_equal(moved.core.parts[0].table.knots, fast.core.parts[0].table.knots)
    assert [table.error for table in moved.tables.values()] == [None] * 4
    assert jax.tree.structure(moved) == jax.tree.structure(fast)
    assert 1e-6 < max(max(table.error) for table in moved.measured().tables.values()) < 1e-2
    assert max(max(table.error) for table in moved.tabulated().tables.values()) <= 1e-7


def test_a_model_keeps_its_weights_when_the_arrays_that_it_was_given_change(fast):
    def aligned(leaf):
        """JAX shares the memory of such arrays."""
        room = np.empty(leaf.size + 8)
        view = room[-room.ctypes.data % 64 // 8 :][: leaf.size].reshape(leaf.shape)
        view[...] = leaf
        return view

    weights = jax.tree.map(aligned, fast.parameters)
    model = fast.dense().with_parameters(weights)
    for leaf in jax.tree.leaves(weights):
        leaf *= 2
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, model.parameters, fast.parameters)))


def test_knots_that_do_not_cover_the_model_are_refused_or_flagged(fast):
    other = from_tree(model_tree(seed=3))
    with pytest.raises(ValueError, match="other davg and dstd"):
        other.tabulated(like=fast)
    assert jax.jit(lambda model: model.tabulated(like=fast).min_distance)(other) == np.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tol": 0}, "tol must be a positive number"),
        ({"min_distance": -1}, "min_distance must be a positive number"),
        ({"min_distance": 3.0}, "below rcut"),
        ({"like": "fast"}, "like must be a single tabulated model"),
        ({"like": "fast", "tol": 1e-3}, "must be left out"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        from_tree(TREE).tabulated(**arguments)


def test_relu_cannot_be_tabulated():
    with pytest.raises(ValueError, match=r"cannot tabulate the network se_e2_a \S+, whose activation relu"):
        from_tree(model_tree(activation_function="relu")).tabulated()
