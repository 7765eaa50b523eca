"""Atoms and frames on several devices give the numbers of one device."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from gradlib._core import versions
from gradlib.atomistic import Potential
from tests.atomistic.sharded_work import derivatives, shaken_crystal, small_model
from tests.quick import quick_jit

pytestmark = pytest.mark.usefixtures("quick_compilation")

either_axis_type = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)


def mesh_of(kind, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=jax.devices("cpu"))


def assert_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.abs(b).max() > 0
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-11 * np.abs(b).max())


@pytest.fixture(scope="module")
def tabulated():
    return small_model().tabulated(1e-4)


@pytest.fixture(scope="module")
def frames():
    """Four small frames, stacked, and what one device makes of each."""
    model, structures = small_model(), [shaken_crystal((3, 3, 4), seed) for seed in range(4)]
    each = [(x, cell, model.neighbors(x, types, cell, capacity=20)) for x, types, cell in structures]
    alone = quick_jit(derivatives)
    return [
        jax.tree.map(lambda *leaves: np.stack(leaves), *items) for items in (each, [alone(model, *e) for e in each])
    ]


def first(tree):
    return jax.tree.map(lambda leaf: leaf[0], tree)


@pytest.mark.slow
@either_axis_type
def test_a_large_structure_is_split_and_only_forces_and_energy_are_communicated(tabulated, kind):
    positions, types, cell = shaken_crystal((11, 11, 12))  # so many atoms that each device loops over its blocks
    neighbors = tabulated.neighbors(positions, types, cell)
    sharded = neighbors.sharded(mesh_of(kind, atoms=4))
    assert sharded.blocks.index.addressable_shards[0].data.size < 0.3 * neighbors.blocks.index.size
    step = quick_jit(jax.value_and_grad(Potential.energy, 1)).lower(tabulated, positions, cell, sharded).compile()
    want = tabulated.evaluate(positions, types, cell)
    assert_close(step(tabulated, positions, cell, sharded), (want.energy, -want.forces))
    collectives = re.findall(r"= (.*) (all-[a-z-]+|collective-permute|reduce-scatter)\(", step.as_text())
    assert {name for _, name in collectives} == {"all-reduce"}
    # The integer says whether the neighbors fit on every device.
    assert sorted(re.findall(r"\w+\[[\d,]*\]", str(collectives))) == ["f64[1452,3]", "f64[]", "s32[]"]


@pytest.mark.slow
def test_second_derivatives_through_networks(frames):
    (positions, cell, neighbors), want = first(frames)
    sharded = neighbors.sharded(mesh_of(AxisType.Auto, atoms=4))
    assert_close(quick_jit(derivatives)(small_model(), positions, cell, sharded), want)


@pytest.mark.slow
def test_second_derivatives_through_tables(frames, tabulated):
    (positions, cell, neighbors), mesh = first(frames[0]), mesh_of(AxisType.Explicit, atoms=4)
    spread = jax.device_put(positions, NamedSharding(mesh, P("atoms")))
    got = quick_jit(derivatives)(tabulated, spread, cell, neighbors.sharded(mesh))
    assert_close(got, quick_jit(derivatives)(tabulated, positions, cell, neighbors))


@pytest.mark.slow
def test_update_check_and_descriptor_on_one_axis_of_two():
    model, (positions, types, cell) = small_model(), shaken_crystal((3, 3, 4))
    mesh = mesh_of(AxisType.Auto, other=2, atoms=2)
    neighbors = model.neighbors(-positions, types, 1.1 * cell, capacity=16).sharded(mesh, "atoms")

    @quick_jit
    def work(neighbors, positions):
        neighbors = neighbors.update(positions, cell)
        return neighbors, model.check(positions, cell, neighbors), model.descriptor(positions, cell, neighbors)

    with jax.set_mesh(mesh):
        updated, check, features = work(neighbors, positions)
        crowded = positions.copy()
        crowded[np.flatnonzero(types == 0)[:18]] = 0.6 * np.indices((2, 3, 3)).reshape(3, -1).T
        overflowed = work(neighbors, crowded)
    assert updated.blocks.index.sharding.is_equivalent_to(neighbors.blocks.index.sharding, 3)
    assert check.ok and overflowed[0].overflow and not overflowed[1].ok
    plain = model.neighbors(positions, types, cell)
    want = quick_jit(lambda *args: (model.check(*args).needed, model.descriptor(*args)))(positions, cell, plain)
    assert_close((check.needed, features), want)


@either_axis_type
@pytest.mark.slow
def test_sharded_positions_with_a_plain_list(frames, tabulated, kind):
    positions, cell, neighbors = first(frames[0])
    want = tabulated.evaluate(positions, neighbors.types, cell)
    positions = jax.device_put(positions, NamedSharding(mesh_of(kind, atoms=4), P("atoms")))
    got = quick_jit(jax.value_and_grad(tabulated.energy))(positions, cell, neighbors)
    assert_close(got, (want.energy, -want.forces))


@either_axis_type
@pytest.mark.slow
def test_sharded_frames_under_plain_jit(frames, kind):
    batch, want = frames
    batch = jax.device_put(batch, NamedSharding(mesh_of(kind, frames=4), P("frames")))
    assert_close(quick_jit(jax.vmap(derivatives, (None, 0, 0, 0)))(small_model(), *batch), want)


@pytest.mark.slow
def test_frames_under_shard_map_with_updates_and_one_gradient(frames):
    (positions, cells, lists), ((by_frame, _), _) = frames
    model, mesh = small_model(), mesh_of(AxisType.Explicit, frames=4)

    def loss(parameters, positions, cells, lists):
        def of_frame(positions, cell, neighbors):
            at = jax.value_and_grad(model.with_parameters(parameters).energy)
            energy, slopes = at(positions + 1, cell, neighbors.update(positions + 1, cell))
            return (slopes**2).sum() + energy

        return jax.lax.psum(jax.vmap(of_frame)(positions, cells, lists).sum(), "frames")

    mapped = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("frames"), P("frames"), P("frames")), out_specs=P())
    batch = jax.device_put((positions, cells, lists), NamedSharding(mesh, P("frames")))
    assert_close(quick_jit(jax.grad(mapped))(model.parameters, *batch), jax.tree.map(lambda g: g.sum(0), by_frame))


@pytest.mark.slow
def test_fewer_atoms_than_devices():
    model, positions = small_model(), jnp.array([[0, 0, 0], [1.0, 0.3, 0]])
    neighbors = model.neighbors(positions, [0, 1]).sharded(mesh_of(AxisType.Auto, atoms=4))
    want = model.evaluate(positions, [0, 1])
    assert_close(jax.value_and_grad(model.energy)(positions, None, neighbors), (want.energy, -want.forces))


@pytest.mark.slow
def test_two_processes(frames, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    commands = [
        [sys.executable, "-m", "tests.atomistic.sharded_work", address, f"{i}", tmp_path / f"{i}"] for i in (0, 1)
    ]
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) for command in commands]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for rank in 0, 1:
        with np.load(tmp_path / f"{rank}.npz") as results:
            assert_close(list(results.values()), first(frames[1]))


def test_processes_that_could_hang_in_cached_code_are_refused(monkeypatch):
    neighbors, mesh = small_model().neighbors([[0, 0, 0], [1, 0, 0]], [0, 1]), mesh_of(AxisType.Auto, atoms=4)
    monkeypatch.setattr(versions, "CACHED_CODE_HANGS_CPU_PROCESSES", True)
    monkeypatch.setattr(type(jax.config), "values", {**jax.config.values, "jax_compilation_cache_dir": "cache"})
    assert neighbors.sharded(mesh).sharding is not None
    monkeypatch.setattr(type(mesh), "is_multi_process", property(lambda _: True))
    with pytest.raises(ValueError, match="JAX_ENABLE_COMPILATION_CACHE=false"):
        neighbors.sharded(mesh)
    jax.config.values["jax_enable_compilation_cache"] = False
    assert neighbors.sharded(mesh).sharding is not None


def test_wrong_arguments_are_refused():
    neighbors, mesh = small_model().neighbors([[0, 0, 0], [1, 0, 0]], [0, 1]), mesh_of(AxisType.Auto, atoms=4)
    with pytest.raises(TypeError, match="mesh must be"):
        neighbors.sharded(jax.devices())
    with pytest.raises(ValueError, match=r"among the mesh's axes \('atoms',\), but was 'x'"):
        neighbors.sharded(mesh, "x")
    with pytest.raises(ValueError, match="sharded already"):
        neighbors.sharded(mesh).sharded(mesh)
