"""Compiles the GPU kernels to machine code for cards that are not here. `.ci/accelerators` runs this.

python -m tests.tabulate.kernels.compile_for_cards CAPABILITY

It needs JAX_PLATFORMS=cpu, JAX's CUDA plugin, and ptxas on the PATH, but no driver. Mosaic GPU keeps to the first
card that it compiles for, so each card takes a process of its own.
"""

import contextlib
import functools
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradlib
from gradlib.atomistic import Potential
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._model.descriptors.se_e2_a_gpu import backward, forward
from gradlib.atomistic._model.descriptors.se_e2_a_gpu.shared_memory import Operands
from gradlib.atomistic._model.environment import Settings
from gradlib.atomistic._runtime.tuning import GPU, tuned
from gradlib.tabulate.kernels import cards, gpu, self_check
from gradlib.tabulate.kernels.self_check import Call
from tests.atomistic.trees import model_tree, random_structure
from tests.tabulate.kernels import public

# The name, the multiprocessors and the KiB of shared memory of a block.
CARDS = {
    "8.0": ("A100", 108, 163),
    "8.6": ("RTX A6000", 84, 99),
    "8.9": ("RTX 4090", 128, 99),
    "9.0": ("H100", 132, 227),
    "10.0": ("B200", 148, 227),
    "12.0": ("RTX PRO 6000", 188, 99),
}
# XLA wants the rest too. It uses those numbers only to estimate costs, so an H100's stand in for all cards.
TARGET = """platform_name: "CUDA" device_description_str: "NVIDIA {name}" dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{ cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: {multiprocessors} shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared_in_all}
  fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32 threads_per_block_limit: 1024
  threads_per_core_limit: 2048 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048 }}"""
# With no card to ask, XLA cannot size the scratch memory of its fastest sort, and must be allowed another.
NO_CARD = {"xla_gpu_deviceless_cub_mode": "DEVICELESS_CUB_WITH_FALLBACK"}

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")
ATOMS = 200_000  # with a gate, an array has over 2**31 elements
CALLS = [
    Call("contract", SINGLE, (0,), slots=92, width=128),
    Call("contract", DOUBLE, (0,), slots=92, width=128),
    Call("pull", SINGLE, (0, 1), slots=92, width=128),
    Call("pull", DOUBLE, (0, 1), slots=92, width=128),
    Call("push", SINGLE, (0, 1), slots=92, width=128),
    Call("expand", SINGLE, (0, 1, 2), slots=92, components=9, width=129, lift=0),
    Call("spread", DOUBLE, (0,), slots=92, width=128),
    Call("contract", DOUBLE, (0, 1), slots=1, components=1, width=7),
    Call("expand", DOUBLE, (0, 1), slots=1, components=1, width=7),
]
FUSED = [(DOUBLE, 64, False), (SINGLE, 100, True)]  # the dtype, the width, and whether there is a gate
# To save time, only one card of each of the two rules in `Grid.deal` gets these too.
THOROUGH = "8.0", "9.0"
MORE_CALLS = [
    Call("push", DOUBLE, (0, 1), slots=92, width=128),
    Call("contract", SINGLE, (0,), slots=92, components=9, width=129, lift=0),
    Call("pull", DOUBLE, (0, 1), slots=92, width=128, lift=1),
    Call("pull", DOUBLE, (0, 1), slots=92, width=128, terms=10),
]
MORE_FUSED = [(SINGLE, 100, False), (DOUBLE, 128, True), (DOUBLE, 256, False)]


@functools.cache
def device_of(capability):
    (name, multiprocessors, kib), (major, minor) = CARDS[capability], capability.split(".")
    features = "feature_extension: ACCELERATED_FEATURES" if int(major) >= 9 else ""
    sizes = {"multiprocessors": multiprocessors, "shared": 1024 * kib, "shared_in_all": 1024 * (kib + 1)}
    target = TARGET.format(name=name, major=major, minor=minor, features=features, **sizes)
    return topologies.get_topology_desc(name, "cuda", target_config=target, topology="1x1x1").devices[0]


def compiled_for(capability, function, *arguments):
    """The text of the compiled program, with the GPU kernels named."""
    card = cards.card_of(device := device_of(capability))
    on_card = NamedSharding(Mesh(np.array([device]), ("atoms",)), P())
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=on_card), arguments)
    # Mosaic GPU asks the default device for its capability, and that is the CPU here.
    with (
        mock.patch.object(mosaic_utils, "_infer_arch", return_value=card.capability),
        cards.assuming(card),
        gradlib.use_implementation("pallas_gpu"),
    ):
        return jax.jit(lambda *arguments: function(*arguments)).lower(*shapes).compile(NO_CARD).as_text()


def compile_table_kernel(capability, call):
    def enlarged(array):
        return jax.ShapeDtypeStruct((ATOMS if len(array) == 1 else 1360, *array.shape[1:]), array.dtype)

    kernel = functools.partial(getattr(gpu, call.name), orders=call.orders)
    compiled_for(capability, kernel, *jax.tree.map(enlarged, self_check._operands(call, 1)))


def compile_fused_descriptor(capability, dtype, width, is_gated):
    settings, axes = Settings(2, 6.0, 0.5, (46, 92), 2), 15

    def both_ways(operands, padded):
        features, moments = forward.features(settings, axes, operands, padded)
        return backward.pair_gradients(settings, operands, moments, features)

    shapes = (ATOMS, 112, 3), (ATOMS, 112), (ATOMS,), (2, 5), (4, 289), (1160, 6, width), (ATOMS, 2)
    *operands, padded = map(jax.ShapeDtypeStruct, shapes, [dtype, "int32", "int32", dtype, dtype, dtype, "int32"])
    gates = jax.ShapeDtypeStruct((6, width), dtype) if is_gated else None
    compiled_for(capability, both_ways, Operands(*operands, gates), padded)


def compile_whole_programs(capability):
    """XLA's part is the same for every card, so one card is enough."""
    arguments = public.make_arguments(300, 92, 4, 128, "float32")
    assert "mosaic_gpu" not in compiled_for(capability, jax.grad(public.contract_loss("xla"), (0, 1, 2)), *arguments)
    assert "mosaic_gpu" in compiled_for(capability, jax.grad(public.contract_loss(None), (0, 1, 2)), *arguments)
    positions, types, cell = random_structure()
    model = from_tree(model_tree(neuron=[16])).tabulated(1e-2, 1.0)
    with tuned(GPU):
        neighbors = model.neighbors(positions, types, cell, capacity=40)
        text = compiled_for(capability, jax.grad(Potential.energy, 1), model, positions, cell, neighbors)
    assert text.count('custom_call_target="mosaic_gpu') == 2


@contextlib.contextmanager
def checking_machine_code(capability, what, kernels):
    """The block must compile that many `kernels` for this capability, and none may spill registers."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder):
            yield
        reports = sorted(Path(folder).glob("*.ptxas"))
        assert len(reports) == kernels
        for report in reports:
            patterns = r"for '(sm_\w+)'", r"Used (\d+) registers", r"(\d+) bytes spill stores"
            target, registers, spilled = (re.search(pattern, report.read_text())[1] for pattern in patterns)
            print(f"{target} {report.stem} ({what}): {registers} registers, {spilled} bytes spilled")
            assert target.removesuffix("a") == "sm_" + capability.replace(".", "")
            assert spilled == "0"
            # Warps run different numbers of atoms, so a barrier for the whole block inside a loop would hang.
            _, _, after_first_label = report.with_suffix(".ptx").read_text().partition("\n$L__BB")
            assert not re.search(r"bar(rier)?(\.cta)?\.sync", after_first_label)


def compile_all(capability):
    for call in CALLS + MORE_CALLS * (capability in THOROUGH):
        what = f"{call.dtype}, orders {call.orders}, width {call.width}, degree {call.terms - 1}"
        with checking_machine_code(capability, what + ", gated" * (call.lift is not None), kernels=1):
            compile_table_kernel(capability, call)
    for dtype, width, is_gated in FUSED + MORE_FUSED * (capability in THOROUGH):
        with checking_machine_code(capability, f"{dtype}, width {width}" + ", gated" * is_gated, kernels=2):
            compile_fused_descriptor(capability, dtype, width, is_gated)
    if capability == "9.0":
        with checking_machine_code(capability, "in a whole program", kernels=4):
            compile_whole_programs(capability)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    compile_all(sys.argv[1])
