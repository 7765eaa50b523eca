"""Compiles the public ops for TPUs that are not here, to second order, with libtpu. `.ci/accelerators` runs this."""

import os

# Without these, importing JAX beside libtpu asks the network for a cloud metadata server.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost"
)


import jax
import numpy as np
from jax._src import tpu_custom_call
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradlib.tabulate import Table
from tests.tabulate.kernels import public

XLA_GRADIENT = jax.grad(public.contract_loss("xla"), (0, 1, 2))


def compile_for(devices, function, atoms, slots, components, width, *, rows, gated=False, terms=6):
    """Compiles `function(table, x, weights, gate)`. Several devices share the atoms through `shard_map`."""
    mesh = Mesh(np.array(devices), ("atoms",))

    def array(*shape, split=None):
        return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(split)))

    table = Table(array(rows - 1), array(rows, terms, width))
    x, weights, gate = (array(atoms, slots, *last, split="atoms") for last in ((), (components,), (width,)))
    print(f"{len(devices)} x {devices[0].device_kind}: {atoms=} {slots=} {components=} {width=} {rows=} {gated=}")
    return jax.jit(function).lower(table, x, weights, gate if gated else None).compile().as_text()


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


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    compile_for_tpus()
