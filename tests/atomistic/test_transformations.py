"""The pure functions under JAX's transformations."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradlib
from gradlib import atomistic
from gradlib.atomistic._api.loading import from_tree, to_tree
from tests.atomistic import oracle
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import slow_unless

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

TREE = model_tree(exclude_types=[[0, 0]])
POSITIONS, TYPES, CELL = STRUCTURE = random_structure()
FIRST, SECOND = np.random.default_rng(0).normal(size=(2, *POSITIONS.shape))

# One type and one small network, for the tests of high order, which are slow to compile.
TINY = model_tree(types=1, sel=[30], neuron=[2], fitting={"neuron": [3], "numb_fparam": 1})


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE).tabulated()


@pytest.fixture
def in_steps(tune):
    """Treats even a few atoms as a large system, whose blocks go through a loop in groups."""
    tune(largest_block=1, one_step=0, step_on_tables=4, step_on_networks=4)


@pytest.mark.slow
def test_stacked_lists_of_different_elements_with_a_skin_and_shuffled_slots(model):
    moved = POSITIONS + 0.05 * FIRST
    compositions = [TYPES, 1 - TYPES, np.array([1, 0, 1, 1, 1, 0, 1])]
    lists = [model.neighbors(moved, types, CELL, skin=0.8, capacity=48) for types in compositions]
    order = np.concatenate([start + np.random.default_rng(0).permutation(48) for start in (0, 48)])
    blocks = jax.device_get(lists[0].blocks)
    shuffled = blocks._replace(index=blocks.index[:, :, order], shifts=blocks.shifts[:, :, order])
    lists[0] = dataclasses.replace(lists[0], blocks=shuffled)
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *lists)

    @jax.jit
    @jax.vmap
    def run(neighbors):
        return jax.value_and_grad(model.energy, (0, 1))(POSITIONS, CELL, neighbors)

    strain = np.random.default_rng(1).normal(size=(3, 3))
    for types, value, by_position, by_cell in zip(compositions, *jax.tree.leaves(jax.device_get(run(stacked)))):
        assert value == pytest.approx(oracle.atomic_energies(TREE, POSITIONS, types, CELL).sum(), abs=1e-8)
        slope = np.vdot(by_position, SECOND + POSITIONS @ strain) + np.vdot(by_cell, CELL @ strain)
        assert slope == pytest.approx(oracle.slope(TREE, POSITIONS, types, CELL, SECOND, strain), rel=1e-6)


@pytest.mark.slow
def test_descriptor_is_in_the_callers_order_and_nan_is_not_hidden(model):
    neighbors = model.neighbors(*STRUCTURE)
    features = model.descriptor(POSITIONS, CELL, neighbors)
    np.testing.assert_allclose(features, oracle.features(TREE, *STRUCTURE), atol=1e-10)
    assert np.isnan(model.descriptor(np.where(np.eye(7, 3), np.nan, POSITIONS), CELL, neighbors)[0]).all()


@pytest.mark.slow
def test_large_systems_at_orders_one_and_two_in_both_modes(in_steps):
    model, types = from_tree(TINY).tabulated(), 0 * TYPES
    neighbors = model.neighbors(POSITIONS, types, CELL)
    strain = np.random.default_rng(1).normal(size=(3, 3))

    @jax.jit
    def run(model, x):
        def total(x, cell=CELL):
            return model.energy(x, cell, neighbors, fparam=0.3)

        return jax.jvp(total, (x, CELL), (FIRST + x @ strain, CELL @ strain)), gradlib.hvp(total, x, SECOND)

    (value, slope), product = run(model, POSITIONS)
    arguments = TINY, POSITIONS, types, CELL
    assert value == pytest.approx(oracle.atomic_energies(*arguments, fparam=[0.3]).sum(), abs=1e-8)
    assert slope == pytest.approx(oracle.slope(*arguments, FIRST, strain, fparam=[0.3]), rel=1e-6)
    assert np.vdot(product, FIRST) == pytest.approx(oracle.curvature(*arguments, FIRST, SECOND, fparam=[0.3]), rel=1e-5)


def test_a_loss_on_forces_has_the_oracles_gradient_through_tables(in_steps):
    dense, types = from_tree(TINY), 0 * TYPES
    fast, neighbors = dense.tabulated(), dense.neighbors(POSITIONS, types, CELL)

    @jax.jit
    @jax.grad
    def gradient(inputs):
        model = dense.with_parameters(inputs[0]).tabulated(like=fast)

        def total(x):
            return model.energy(x, CELL, neighbors, fparam=inputs[1])

        return total(POSITIONS) + jnp.vdot(jax.grad(total)(POSITIONS), FIRST)

    def loss(inputs):
        arguments = to_tree(dense.with_parameters(inputs[0])), POSITIONS, types, CELL
        return oracle.atomic_energies(*arguments, fparam=inputs[1]).sum() + oracle.slope(
            *arguments, FIRST, fparam=inputs[1]
        )

    leaves, structure = jax.tree.flatten(jax.device_get((dense.parameters, np.array([0.3]))))
    for i, got in enumerate(jax.tree.leaves(gradient(structure.unflatten(leaves)))):
        direction, h = np.random.default_rng(i).normal(size=got.shape), 1e-4
        ends = [loss(structure.unflatten([*leaves[:i], leaves[i] + k * direction, *leaves[i + 1 :]])) for k in (-h, h)]
        assert np.vdot(got, direction) == pytest.approx((ends[1] - ends[0]) / (2 * h), rel=1e-5)


@pytest.mark.slow
def test_an_ensemble_pads_its_tables_and_maps(model):
    trees = [TREE, model_tree(seed=1, exclude_types=[[0, 0]]) | {"model_def_script": {"descriptor": {"seed": 1}}}]
    members = [model, from_tree(trees[1]).tabulated(1e-8, 0.05)]
    assert members[0].core.parts[0].table.rows != members[1].core.parts[0].table.rows
    ensemble = atomistic.stack(members)
    neighbors = ensemble.neighbors(*STRUCTURE)
    energies = jax.vmap(lambda member: member.energy(POSITIONS, CELL, neighbors))(ensemble)
    np.testing.assert_allclose(energies, [oracle.atomic_energies(t, *STRUCTURE).sum() for t in trees], rtol=1e-11)

    with pytest.raises(ValueError, match=r"ensemble; map over it with jax\.vmap"):
        ensemble.energy(POSITIONS, CELL, neighbors)
    with pytest.raises(ValueError, match="ensemble; call it on each member, or vmap `energy`"):
        ensemble.evaluate(*STRUCTURE)
    assert repr(ensemble) == repr(model).replace("tabulated)", "tabulated, ensemble of 2)")
    for other, message in [
        (model.dense(), "being tabulated"),
        (from_tree(model_tree(exclude_types=[[0, 0]], rcut=2.5)).tabulated(), "rcut: 2.5 against 3.0"),
    ]:
        with pytest.raises(ValueError, match=f"model 1 differs from model 0 in {message}"):
            atomistic.stack([model, other])
    with pytest.raises(ValueError, match="layers of its networks"):
        atomistic.stack([from_tree(model_tree()), from_tree(model_tree(fitting={"neuron": [4, 4]}))])


def test_check_flags(model):
    neighbors = model.neighbors(*STRUCTURE, skin=1.0)
    check = jax.jit(model.check)

    def flags(positions, cell=CELL, neighbors=neighbors):
        return {name for name, value in check(positions, cell, neighbors)._asdict().items() if not value.ndim and value}

    counts = [np.bincount(TYPES[atoms], minlength=2) for atoms, _ in oracle.pairs_within(POSITIONS, CELL, None, 3)]
    np.testing.assert_array_equal(check(POSITIONS, CELL, neighbors).needed, np.max(counts, 0))
    nudge = np.eye(7, 3, -6)
    assert flags(POSITIONS + 0.1 * nudge) == {"ok"}
    assert flags(POSITIONS + 0.28) == {"ok"}
    assert flags(POSITIONS + 0.29) == {"stale"}
    assert "stale" in flags(POSITIONS + nudge @ CELL)
    assert flags(POSITIONS, 1.001 * CELL) == {"stale"}
    assert "ok" not in flags(np.where(nudge, np.nan, POSITIONS)) | flags(POSITIONS, np.nan * CELL)
    assert flags(0.6 * POSITIONS, 0.6 * CELL) == {"stale", "overflow"}
    assert flags(0.06 * POSITIONS, 0.06 * CELL) == {"stale", "overflow", "too_close"}
    assert flags(POSITIONS, neighbors=dataclasses.replace(neighbors, overflow=np.True_)) == {"overflow"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_unless(["se_e2_a"], ["se_e2_a", "se_atten_v2"]))
def test_models_and_lists_can_be_arguments_of_an_export_that_is_serialised(kind):
    model = from_tree(tree := model_tree(kind, neuron=[2])).tabulated().prepared()
    arguments = model, POSITIONS, CELL, model.neighbors(*STRUCTURE)
    exported = jax.export.export(jax.jit(lambda m, *rest: (m.energy(*rest), m.check(*rest))))(*arguments)
    energy, check = jax.export.deserialize(exported.serialize()).call(*arguments)
    assert check.ok and energy == pytest.approx(oracle.atomic_energies(tree, *STRUCTURE).sum(), abs=1e-8)


def test_pure_functions_refuse_what_does_not_fit(model):
    neighbors = model.neighbors(*STRUCTURE)
    for arguments, message in [
        ((POSITIONS[1:], CELL, neighbors), r"shape \(7, 3\)"),
        ((POSITIONS, None, neighbors), "cell must be given"),
        ((POSITIONS, CELL[0], neighbors), r"shape \(3, 3\)"),
        ((POSITIONS, CELL, from_tree(model_tree(rcut=2.0)).neighbors(*STRUCTURE)), "another model"),
        ((POSITIONS, CELL, from_tree(model_tree("dpa1")).neighbors(*STRUCTURE)), "sorted by type"),
        ((POSITIONS, CELL, jax.tree.map(lambda a: np.stack([a, a]), neighbors)), "stack of them"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.energy(*arguments)
    with pytest.raises(TypeError, match=r"result of model\.neighbors"):
        model.energy(POSITIONS, CELL, None)


def test_no_atoms_and_atoms_with_no_slots(model):
    nothing = np.zeros((0, 3))
    neighbors = model.neighbors(nothing, [])
    assert model.energy(nothing, None, neighbors) == 0
    assert model.descriptor(nothing, None, neighbors).shape == (0, 8)
    assert model.check(nothing, None, neighbors).ok

    apart = np.array([[0.0, 0, 0], [9, 0, 0]])
    value, slope = jax.jit(jax.value_and_grad(model.energy))(apart, None, model.neighbors(apart, [0, 1]))
    assert value == pytest.approx(oracle.atomic_energies(TREE, apart, [0, 1]).sum(), abs=1e-9)
    np.testing.assert_array_equal(slope, 0)


@pytest.mark.parametrize("kind", ["se_e2_a", "se_r", "se_e3", "se_atten_v2", "se_e3_tebd"])
def test_tabulated_models_hold_no_array_of_atoms_by_slots_by_width(kind):
    dense = from_tree(model_tree(kind, types=1, sel=[40], neuron=[37]))
    neighbors = dense.neighbors(POSITIONS, 0 * TYPES, CELL, capacity=40)

    def largest(jaxpr):
        sizes = [v.aval.size for equation in jaxpr.eqns for v in equation.outvars if 37 in v.aval.shape[2:]]
        inner = [largest(j) for equation in jaxpr.eqns for j in jax.extend.core.jaxprs_in_params(equation.params)]
        return max([0, *sizes, *inner])

    table = gradlib.Table(np.array([[-9.0, 99.0]]), np.zeros((1, 3, 6, 37)))
    fast = atomistic.Potential(
        dataclasses.replace(dense.core, parts=(dataclasses.replace(dense.core.parts[0], table=table),))
    )
    sizes = [largest(jax.make_jaxpr(jax.grad(m.energy))(POSITIONS, CELL, neighbors).jaxpr) for m in (dense, fast)]
    assert sizes[0] >= 7 * 40 * 37 > 4 * sizes[1]


@pytest.mark.parametrize("x64", [False, True])
def test_a_float32_model_computes_in_float32(x64):
    tree = model_tree([(kind, {"neuron": [2]}) for kind in ("se_r", "se_atten_v2", "se_e3_tebd")], types=1)
    with jax.enable_x64(x64):
        model = from_tree(tree, dtype="float32")
        neighbors = model.neighbors(POSITIONS, 0 * TYPES, CELL)
        traced = jax.make_jaxpr(jax.value_and_grad(model.energy))(POSITIONS.astype("float32"), CELL, neighbors)
        assert {aval.dtype.name for aval in traced.out_avals} == {"float32"}
        wide = [np.prod(list(map(int, shape.split(",")))) for shape in re.findall(r"f64\[([\d,]+)\]", str(traced))]
        assert max(wide, default=0) <= POSITIONS.size  # the list's own positions and cell
        assert jax.eval_shape(model.energy, POSITIONS, CELL, neighbors).dtype == ("float64" if x64 else "float32")
