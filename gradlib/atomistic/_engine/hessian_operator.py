"""Products of the Hessian with vectors, on the host: the derivative of the forces along a displacement."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Runner, block_jit, require_finite
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Structure, padded

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def operator(model: LocalModel, structure: Structure) -> "LinearOperator":
    """It keeps the neighbour list, and a copy of the structure as it is now."""
    from scipy.sparse.linalg import LinearOperator, aslinearoperator

    if not (n := len(structure.types)):
        return aslinearoperator(np.zeros((0, 0)))
    run = Runner(model, 2).for_structure(jax.tree.map(lambda x: x.copy() if np.ndim(x) else x, structure))[0]
    length = len(run.source.inputs.positions)

    def product(vector: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(vector):
            return product(vector.real) + 1j * product(vector.imag)
        moves = padded(np.asarray(vector, float).reshape(n, 3), length)
        with jax.enable_x64(True):
            found = run.fold(_add_product, np.arange(n), lambda: np.zeros((length, 3)), jax.device_put(moves))[:n]
        if np.isfinite(moves).all():
            require_finite(model, found)
        return found.flatten()

    return LinearOperator((3 * n, 3 * n), product, product, dtype=float)


@functools.partial(block_jit, donate_argnums=4)
def _add_product(layout: Layout, model: LocalModel, inputs: Inputs, block: Blocks, total: Array, moves: Array) -> Array:
    sites = gather(inputs, block, model.dtype)
    changes = gather(Inputs(moves, jnp.zeros_like(inputs.cell)), block, model.dtype).vectors
    found = jax.jvp(lambda d: model.pair_gradients(layout, sites._replace(vectors=d))[1], (sites.vectors,), (changes,))
    gradients = found[1].astype(total.dtype)
    return total.at[block.index].add(gradients, mode="drop").at[block.atoms].add(-gradients.sum(2), mode="drop")
