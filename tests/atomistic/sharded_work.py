"""What the tests of many devices compute. Run as a program, it is one of two processes that compute it together."""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax

from gradlib.atomistic._api.loading import from_tree
from tests.atomistic.trees import model_tree
from tests.quick import quick_jit


@functools.cache
def small_model():
    return from_tree(model_tree(type_one_side=True, sel=[12, 12], neuron=[2], fitting={"neuron": [3]}))


def shaken_crystal(shape, seed=0):
    """`(positions, types, cell)`, with twice as many atoms of one type as of the other."""
    rng = np.random.default_rng(seed)
    unit = 2.3 * (np.eye(3) + rng.uniform(-0.05, 0.05, (3, 3)))
    positions = np.indices(shape).reshape(3, -1).T @ unit
    types = rng.permutation(np.arange(len(positions)) % 3 // 2)
    return positions + rng.uniform(-0.4, 0.4, positions.shape), types, unit * np.array(shape)[:, None]


def derivatives(model, positions, cell, neighbors):
    """For a loss on energy and forces: its gradients in the parameters and, a Hessian-vector product, in the
    positions; then the energy and its own gradients."""

    def loss(parameters, positions):
        of_geometry = jax.value_and_grad(model.with_parameters(parameters).energy, (0, 1))
        energy, slopes = of_geometry(positions, cell, neighbors)
        return (slopes[0] ** 2).sum() + energy, (energy, slopes)

    return jax.grad(loss, (0, 1), has_aux=True)(model.parameters, positions)


def on_two_processes(address, rank, path):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_compilation_cache", False)  # some versions of JAX would be refused
    # Gloo would listen on whatever address the machine's name has, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
        shutdown_timeout_seconds=120,
    )
    assert (jax.device_count(), jax.local_device_count()) == (4, 2)
    positions, types, cell = shaken_crystal((3, 3, 4))
    neighbors = small_model().neighbors(-positions, types, 1.1 * cell, capacity=20)
    neighbors = neighbors.sharded(jax.make_mesh((4,), ("atoms",), (jax.sharding.AxisType.Explicit,)))

    def work(model, positions, cell, neighbors):
        return derivatives(model, positions, cell, neighbors.update(positions, cell))

    np.savez(path, *jax.tree.leaves(quick_jit(work)(small_model(), positions, cell, neighbors)))
    jax.distributed.shutdown()


if __name__ == "__main__":
    on_two_processes(sys.argv[1], int(sys.argv[2]), sys.argv[3])
