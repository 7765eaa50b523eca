"""A whole tabulated se_e2_a in two GPU kernels: from neighbour vectors to features, and back. It imports Pallas.

A warp forms its atom's environment matrix, finds the rows, sums over the slots and takes the invariants. Of all that is
per slot, only the vectors and their slopes go through memory. It has a first derivative in the vectors and no other.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._model.descriptors.embedded import Embedded
from gradlib.atomistic._model.descriptors.se_e2_a_gpu import describing, pulling
from gradlib.atomistic._model.descriptors.se_e2_a_gpu.staging import Operands
from gradlib.atomistic._model.environment import occupancy
from gradlib.atomistic._neighbors.slots import Slots


def features(part: Embedded, axes: int, slots: Slots, centres: Array) -> Array:
    """[atoms, axes * M]: axis by axis, so that a warp's lanes write side by side."""
    assert part.table is not None
    _, live, padded = occupancy(part.settings, slots, centres)
    statistics = jnp.column_stack([part.mean, 1 / part.deviation])
    rows = jax.lax.collapse(part.table.coefficients, 0, 2)
    fixed = jnp.where(live, slots.types(), -1), centres, statistics, part.table.knots, rows

    def forward(vectors: Array, fixed: Any, padded: Array) -> tuple[Array, Any]:
        operands = Operands(vectors, *fixed)
        found, moments = describing.describe(part.settings, axes, operands, padded)
        return jnp.reshape(found, (len(centres), -1)), (operands, moments)

    def backward(saved: Any, g: Array) -> tuple[Array, None, None]:
        operands, moments = saved
        return jnp.asarray(pulling.pull(part.settings, operands, moments, g.reshape(len(g), axes, -1))), None, None

    body = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    body.defvjp(forward, backward)
    return body(slots.vectors, fixed, padded)
