"""The GPU's fused descriptor: its arithmetic in an emulated warp, its rules, and when it is chosen."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gradlib
from gradlib.atomistic import Potential
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._model import fused_check, fused_gradients
from gradlib.atomistic._model.descriptors.se_e2_a_gpu import backward, forward, shared_memory
from gradlib.atomistic._runtime.tuning import GPU
from gradlib.tabulate.kernels import self_check
from gradlib.tabulate.kernels.gpu.warps import Grid
from tests.atomistic import oracle
from tests.atomistic.test_prepared import FEW, ONE_TYPE
from tests.atomistic.trees import model_tree, random_structure
from tests.quick import quick_jit
from tests.tabulate.kernels.emulator import emulated
from tests.tabulate.kernels.public import lowered_for

pytestmark = pytest.mark.usefixtures("quick_compilation")

STRUCTURE = POSITIONS, TYPES, CELL = random_structure(4, edge=2.7)
TREE = model_tree(neuron=[3], type_one_side=True, fitting={"neuron": [2]})


@pytest.fixture(scope="module")
def model():
    return from_tree(TREE).tabulated(min_distance=0.8)


def in_an_emulated_warp():
    return emulated(forward, backward, shared_memory)


AS_A_GRAPH = {"gradlib": {"format_version": 1, "rules": "tensorflow"}}
OPTIONS = {
    "exclusions": model_tree(exclude_types=[[0, 1]], model={"pair_exclude_types": [[1, 1]]}, env_protection=0.1),
    "a graph's exclusions": model_tree(exclude_types=[[0, 1]], sel=[3, 30]) | AS_A_GRAPH,
    "a crowded hybrid": model_tree([("se_r", {}), ("se_e2_a", {"rcut": 2.8, "sel": [5, 4], "axis_neuron": 3})]),
    "se_atten_v2": model_tree("se_atten_v2", attn_layer=0, exclude_types=[[1, 1]], env_protection=0.1),
}


@pytest.mark.filterwarnings("ignore:more neighbours")
@pytest.mark.parametrize("name", OPTIONS)
def test_the_kernels_give_the_oracles_energies_and_forces(name):
    model = from_tree(tree := OPTIONS[name]).tabulated(min_distance=0.8)
    neighbors = model.neighbors(*STRUCTURE, skin=0.5)
    layout, blocks = neighbors.layout, neighbors.blocks
    fused = fused_gradients.fusable(model.core, layout)
    assert sum(layout.segments) > 32 and fused == [len(model.core.parts) - 1]

    def run(model, positions):
        sites = gather(Inputs(positions, jnp.asarray(CELL)), blocks, model.dtype)
        return fused_gradients.fused_gradients(model.core, layout, sites, fused)

    with in_an_emulated_warp():
        energies, slopes = jax.device_get(jax.jit(run)(model, POSITIONS))
    want = oracle.atomic_energies(tree, *STRUCTURE) - model.core.offsets()[TYPES]
    is_atom = np.asarray(blocks.atoms) < len(TYPES)
    np.testing.assert_allclose(energies[is_atom], want[blocks.atoms[is_atom]], rtol=0, atol=1e-8)
    direction = np.random.default_rng(0).normal(size=(len(TYPES) + 1, 3))
    slope = np.vdot(slopes, direction[blocks.index] - direction[blocks.atoms][:, :, None])
    assert slope == pytest.approx(oracle.slope(tree, *STRUCTURE, direction[:-1]), abs=1e-6)


def part_of(model, width, axes, dtype):
    part = model.core.parts[0]
    table = gradlib.Table(part.table.knots, jnp.zeros((2, 1, 4 + 2 * (width % 4), width)))
    return jax.tree.map(lambda array: array.astype(dtype), dataclasses.replace(part, table=table, axis_neuron=axes))


@pytest.mark.slow
def test_any_width_and_number_of_axes_pass_the_self_check(model):
    @settings(max_examples=2)
    @given(st.integers(1, 256), st.integers(1, 32), st.sampled_from(["float32", "float64"]))
    @example(256, 32, "float64")
    @example(131, 31, "float32")
    @example(100, 16, "float32")
    def check(width, axes, dtype):
        with in_an_emulated_warp():
            fused_check.compare(part_of(model, width, min(axes, width), dtype), atoms=4)

    check()


@pytest.mark.slow
def test_the_self_check_passes_the_gated_kernels_and_finds_a_wrong_gate(pretend_card, monkeypatch):
    pretend_card(is_checked=True)
    tree = model_tree("se_atten_v2", attn_layer=0, types=4, neuron=[35], dtype="float32")
    part = from_tree(tree).tabulated(1e-2, 0.8).core.parts[0]
    with in_an_emulated_warp():
        assert fused_check.kernels_work(part)
        gated = shared_memory._gated
        monkeypatch.setattr(shared_memory, "_gated", lambda *arguments: [gated(*arguments)[0], *arguments[-1][1:]])
        with pytest.raises(ArithmeticError, match="a slope differs"):
            fused_check.compare(part, atoms=4)


@pytest.mark.slow
def test_the_self_check_finds_a_fault_in_a_warps_second_atom(model, pretend_card, monkeypatch):
    pretend_card(is_checked=True)
    for_each_atom, read_centre, turns = Grid.for_each_atom, shared_memory.read_centre, []
    monkeypatch.setattr(Grid, "for_each_atom", lambda *arguments: turns.clear() or for_each_atom(*arguments))

    def first_centre(refs, atom):
        turns.append(read_centre(refs, atom))
        return turns[0]

    monkeypatch.setattr(shared_memory, "read_centre", first_centre)
    with in_an_emulated_warp(), pytest.warns(UserWarning, match="a feature differs"):
        assert not fused_check.kernels_work(model.core.parts[0])


def kernels_in(text):
    calls = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    return {re.search(r"(forward|backward)_se_e2_a|table_(contract|expand|lookup)", call)[0] for call in calls}


def test_forces_alone_are_fused_unless_they_are_exported_or_turned_off(model, tune, pretend_card):
    tune(GPU)
    pretend_card()
    neighbors = model.neighbors(*STRUCTURE)

    def forces(x):
        return jax.grad(model.energy)(x, CELL, neighbors)

    assert kernels_in(lowered_for("cuda", forces, POSITIONS)) == {"forward_se_e2_a", "backward_se_e2_a"}
    assert not kernels_in(jax.export.export(jax.jit(forces), platforms=["cuda"])(POSITIONS).mlir_module())
    with gradlib.use_implementation("xla"):
        assert not kernels_in(lowered_for("cuda", forces, POSITIONS))
    assert " pair_gradients" in str(jax.make_jaxpr(forces)(POSITIONS))
    assert " pair_gradients" not in str(jax.make_jaxpr(lambda x: jax.jvp(forces, [x], [x]))(POSITIONS))


def test_a_prepared_model_runs_the_kernels_on_its_narrow_tables_under_jit(tune, monkeypatch):
    widths = []
    monkeypatch.setattr(fused_gradients, "kernels_work", lambda part: widths.append(part.width) or True)
    tune(GPU)
    model, (positions, types, cell) = from_tree(ONE_TYPE).tabulated().prepared(), FEW
    arguments = model, positions, cell, model.neighbors(positions, types, cell)
    with gradlib.use_implementation("pallas_gpu"):
        text = lowered_for("cuda", jax.grad(Potential.energy, 1), *arguments)
    assert min(widths) < max(widths) == model.core.parts[0].width and text.count("custom_call @mosaic_gpu") == 4


def test_kernels_that_fail_the_self_check_warn_once_and_are_not_used(model, tune, pretend_card, monkeypatch):
    tune(GPU)
    pretend_card()
    verdicts = {"fused se_e2_a kernels": "fused se_e2_a kernels failed", "GPU kernels": None}
    monkeypatch.setattr(self_check, "run", lambda *arguments: verdicts[arguments[-1]])
    arguments = model, POSITIONS, CELL, model.neighbors(*STRUCTURE)
    with pytest.warns(UserWarning, match="fused se_e2_a kernels failed") as caught:
        found = kernels_in(lowered_for("cuda", jax.grad(Potential.energy, 1), *arguments))
        assert found == {"table_contract", "table_expand", "table_lookup"}
        assert not fused_check.kernels_work(model.core.parts[0])
    assert len(caught) == 1


@pytest.mark.slow
def test_higher_orders_vmap_and_sharding_go_the_long_way(model, tune):
    tune(GPU, largest_block=1)
    mesh = jax.make_mesh((2,), ("atoms",), devices=jax.devices("cpu")[:2])
    neighbors, directions = model.neighbors(*STRUCTURE), np.random.default_rng(0).normal(size=(2, 4, 3))

    def products(model, neighbors):
        return jax.vmap(lambda v: gradlib.hvp(lambda x: model.energy(x, CELL, neighbors), POSITIONS, v))(directions)

    found = np.vdot(quick_jit(products)(model, neighbors)[0], directions[1])
    assert found == pytest.approx(oracle.curvature(TREE, *STRUCTURE, *directions), abs=1e-5)
    slopes = jax.grad(model.energy)
    want = pytest.approx(oracle.slope(TREE, *STRUCTURE, directions[0]), abs=1e-7)
    assert np.vdot(quick_jit(slopes)(POSITIONS, CELL, neighbors.sharded(mesh)), directions[0]) == want
    mapped = quick_jit(jax.vmap(slopes, (0, None, None)))(np.stack([POSITIONS] * 2), CELL, neighbors)
    assert np.vdot(mapped[1], directions[0]) == want
