"""A whole tabulated se_e2_a in two GPU kernels: from neighbour vectors to features, and back. It imports Pallas.

A warp forms its atom's environment matrix, finds the rows, sums over the slots and takes the invariants. Of the
arrays by slot, only the vectors and their gradients go through memory. There is one derivative, in the vectors.

se_atten_v2 without attention layers is the same with one table and a gate, so it runs on these kernels too.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._model.descriptors.embedded import Embedded
from gradlib.atomistic._model.descriptors.se_e2_a_gpu import backward, forward
from gradlib.atomistic._model.descriptors.se_e2_a_gpu.shared_memory import Operands
from gradlib.atomistic._model.environment import occupancy
from gradlib.atomistic._neighbors.slots import Slots


def features(part: Embedded, axes: int, slots: Slots, centres: Array, gates: Array | None = None) -> Array:
    """[atoms, axes * M]: axis by axis, so that a warp's lanes write side by side. `gates` are [types, types + 1, M]."""
    assert part.table is not None
    _, live, padded = occupancy(part.settings, slots, centres)
    statistics = jnp.column_stack([part.mean, 1 / part.deviation])
    rows = jax.lax.collapse(part.table.coefficients, 0, 2)
    gates = None if gates is None else jax.lax.collapse(gates, 0, 2)
    fixed = jnp.where(live, slots.types(), -1), centres, statistics, part.table.knots, rows, gates

    def forward_rule(vectors: Array, fixed: Any, padded: Array) -> tuple[Array, Any]:
        operands = Operands(vectors, *fixed)
        found, moments = forward.features(part.settings, axes, operands, padded)
        return jnp.reshape(found, (len(centres), -1)), (operands, moments)

    def backward_rule(saved: Any, g: Array) -> tuple[Array, None, None]:
        operands, moments = saved
        return (
            jnp.asarray(backward.pair_gradients(part.settings, operands, moments, g.reshape(len(g), axes, -1))),
            None,
            None,
        )

    body = jax.custom_vjp(lambda *operands: forward_rule(*operands)[0])
    body.defvjp(forward_rule, backward_rule)
    return body(slots.vectors, fixed, padded)
