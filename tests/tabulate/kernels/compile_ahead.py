"""Compiles the public ops for accelerators that are not here, to second order. `.ci/accelerators` runs this.

python -m tests.tabulate.kernels.compile_ahead tpu     needs libtpu
python -m tests.tabulate.kernels.compile_ahead gpu     needs JAX's CUDA plugin, and ptxas on the PATH, but no driver
"""

import os

# Without these, importing JAX beside libtpu asks the network for a cloud metadata server.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost"
)

import contextlib
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax._src import tpu_custom_call
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradlib.atomistic import Potential
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._model import fused_gradients
from gradlib.atomistic._runtime.tuning import GPU, tuned
from gradlib.tabulate import Table
from gradlib.tabulate.kernels import dispatch
from tests.atomistic.trees import model_tree, random_structure
from tests.tabulate.kernels import public

H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 12 }
gpu_device_info { cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048 }"""
# With no card to ask, XLA cannot size the scratch memory of its fastest sort, and must be allowed another.
NO_CARD = {"xla_gpu_deviceless_cub_mode": "DEVICELESS_CUB_WITH_FALLBACK"}
XLA_GRADIENT = jax.grad(public.contract_loss("xla"), (0, 1, 2))


def h100():
    return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]


@contextlib.contextmanager
def as_on_an_h100():
    """With no card to run them, the self-checks are taken to pass."""
    with (
        tuned(GPU),
        mock.patch.object(dispatch, "default_implementation", return_value="pallas_gpu"),
        mock.patch.object(fused_gradients, "kernels_work", return_value=True),
    ):
        yield


def compiled_for_h100(function, *arguments):
    on_card = NamedSharding(Mesh(np.array([h100()]), ("atoms",)), P())
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=on_card), arguments)
    return jax.jit(function).lower(*shapes).compile(NO_CARD).as_text()


def compile_potentials():
    """Each width takes other registers."""
    positions, types, cell = random_structure()
    for dtype, width in ("float64", 64), ("float64", 100), ("float64", 256), ("float32", 100), ("float32", 131):
        print(f"the forces of an se_e2_a: {dtype} {width=}")
        model = from_tree(model_tree(neuron=[width], axis_neuron=15, dtype=dtype)).tabulated(1e-2, 1.0)
        with as_on_an_h100():
            neighbors = model.neighbors(positions, types, cell, capacity=40)
            text = compiled_for_h100(jax.grad(Potential.energy, 1), model, positions, cell, neighbors)
        assert text.count('custom_call_target="mosaic_gpu') == 2


def compile_for(devices, function, atoms, slots, components, width, *, rows, dtype="float32", gated=False, terms=6):
    """Compiles `function(table, x, weights, gate)`. Several devices share the atoms through `shard_map`."""
    mesh = Mesh(np.array(devices), ("atoms",))

    def array(*shape, split=None):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(split)))

    table = Table(array(rows - 1), array(rows, terms, width))
    x, weights, gate = (array(atoms, slots, *last, split="atoms") for last in ((), (components,), (width,)))
    print(
        f"{len(devices)} x {devices[0].device_kind}: {dtype} {atoms=} {slots=} {components=} {width=} {rows=} {gated=}"
    )
    options = NO_CARD if devices[0].platform != "tpu" else None
    return jax.jit(function).lower(table, x, weights, gate if gated else None).compile(options).as_text()


def on_each_shard(loss, devices):
    return jax.shard_map(
        lambda *arguments: jax.lax.psum(loss(*arguments), "atoms"),
        mesh=Mesh(np.array(devices), ("atoms",)),
        in_specs=(P(), P("atoms"), P("atoms"), None),
        out_specs=P(),
    )


def compile_for_tpus():
    # Away from a TPU, JAX does not ask which format the installed libtpu reads. That of exported kernels always works.
    tpu_custom_call.ir_version_override = lambda: tpu_custom_call._FWD_COMPAT_VERSION
    loss = public.contract_loss("pallas_tpu")
    second, second_of_lookup = map(public.to_second_order, (loss, public.lookup_loss("pallas_tpu")))
    for topology in "v5e:2x2", "v6e:2x2":
        devices = topologies.get_topology_desc(topology, "tpu").devices
        one = devices[:1]
        programs = [
            compile_for(one, second, 24, 92, 4, 128, rows=2048),  # the largest table that stays in VMEM
            compile_for(one, jax.grad(loss, (1, 2)), 9, 130, 33, 129, rows=1024, gated=True),  # and the largest blocks
            compile_for(one, jax.grad(loss, (1, 2)), 3, 7, 1, 1030, rows=8192),  # 288 MiB when packed
            compile_for(one, jax.grad(loss, (1, 2)), 9, 130, 4, 128, rows=1024, terms=10),  # two registers for a row
            compile_for(one, second_of_lookup, 5, 33, 1, 7, rows=2048),
            compile_for(devices, jax.grad(on_each_shard(loss, devices), (0, 1)), 8, 9, 4, 16, rows=5),
        ]
        assert all("tpu_custom_call" in text for text in programs)
    assert "tpu_custom_call" not in compile_for(one, XLA_GRADIENT, 24, 92, 4, 128, rows=500)


def compile_for_h100():
    loss = public.contract_loss("pallas_gpu")
    second, second_of_lookup = map(public.to_second_order, (loss, public.lookup_loss("pallas_gpu")))

    def tangent(table, x, weights, gate):
        return jax.jvp(lambda *moved: loss(table, *moved, gate), (x, weights), (x, weights))

    one = [h100()]
    assert one[0].compute_capability == dispatch._TRUSTED_COMPUTE_CAPABILITY
    assert "mosaic_gpu" not in compile_for(one, XLA_GRADIENT, 61440, 92, 4, 128, rows=1360)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder)
        compile_for(one, second, 61440, 92, 4, 128, rows=1360)
        compile_for(one, jax.grad(loss, (0, 1, 2)), 61440, 92, 4, 128, rows=1360, dtype="float64")
        compile_for(one, jax.grad(loss, (1, 2)), 200_000, 92, 9, 129, rows=500, gated=True)  # over 2**31 elements
        compile_for(one, jax.grad(loss, (1, 2, 3)), 61440, 92, 4, 128, rows=1360, dtype="float64", gated=True)
        compile_for(one, jax.grad(loss, (1, 2)), 61440, 92, 4, 128, rows=300, dtype="float64", terms=10)
        compile_for(one, tangent, 61440, 92, 4, 128, rows=1360, dtype="float64")
        compile_for(one, second_of_lookup, 100, 33, 1, 7, rows=500, dtype="float64")
        compile_potentials()
        reports = sorted(Path(folder).glob("*.ptxas"))
        assert len(reports) >= 18
        for report in reports:
            text = report.read_text()
            registers, spilled = (re.search(p, text)[1] for p in (r"Used (\d+) registers", r"(\d+) bytes spill stores"))
            print(f"{report.stem}: {registers} registers, {spilled} bytes spilled")
            assert spilled == "0"
            # Warps run different numbers of atoms, so a barrier for the whole block inside a loop would hang.
            _, _, after_first_label = report.with_suffix(".ptx").read_text().partition("\n$L__BB")
            assert not re.search(r"bar(rier)?(\.cta)?\.sync", after_first_label)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    {"tpu": compile_for_tpus, "gpu": compile_for_h100}[sys.argv[1]]()
