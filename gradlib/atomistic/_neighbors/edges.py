"""A neighbour list as the edges of a graph, for models that pass messages."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._neighbors import sharding, staleness
from gradlib.atomistic._neighbors.lattice import times
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.slots import within_cutoff
from gradlib.atomistic._runtime.tracing import broadcasting, exportable, nan_unless


@exportable
class Edges(NamedTuple):
    """The result of `Neighbors.edges`. Each pair has an edge in both directions, and the edges are sorted by centre.

    Attributes:
        centers: [E], the atom that each edge starts from.
        others: [E], its neighbour. For a masked edge it is the centre itself.
        vectors: [E, 3], from the centre to the neighbour, or to its periodic image. For a masked edge it is a constant
            of length `rcut`.
        mask: [E], true for a pair that is closer than `rcut`.
    """

    centers: Array
    others: Array
    vectors: Array
    mask: Array


@jax.jit
@broadcasting
@sharding.with_auto_axes
def edges(neighbors: ListRecord, positions: Array, cell: Array) -> Edges:
    n, blocks = len(positions), sharding.replicated(neighbors.blocks)
    atoms, index, shifts = (jax.lax.collapse(array, 0, 2) for array in (blocks.atoms, blocks.index, blocks.shifts))
    # The spare row serves the padding of a batch. With no slots there would be no vector that could be NaN.
    padding = [(0, 1), (0, int(not index.shape[1])), (0, 0)]
    index, shifts = jnp.pad(index, padding[:2], constant_values=n), jnp.pad(shifts, padding)
    rows = jnp.full(n, len(atoms)).at[atoms].set(jnp.arange(len(atoms)), mode="drop")
    others, shifts = index[rows], shifts[rows].astype(positions.dtype)
    vectors = positions.at[others].get(mode="clip") - positions[:, None] + times(shifts, cell.astype(positions.dtype))
    vectors, _, mask = within_cutoff(vectors, others < n, max(neighbors.layout.cutoffs))

    holds = staleness.is_complete(*jax.lax.stop_gradient((neighbors, positions, cell)))
    centers = jnp.broadcast_to(jnp.arange(n, dtype=others.dtype)[:, None], others.shape)
    found = centers, jnp.where(mask, others, centers), nan_unless(holds, vectors, positions, cell), mask | ~holds
    return Edges(*(jax.lax.collapse(array, 0, 2) for array in found))
