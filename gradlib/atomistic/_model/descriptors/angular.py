"""Helpers for descriptors whose networks take q, the dot product of two neighbours' directions."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.environment import Environment, Segment, Settings
from gradlib.atomistic._runtime.tuning import tuning


def angles(settings: Settings, slots: Environment) -> Iterator[tuple[Any, Any, Array, Array, Array]]:
    """For each pair of segments, over its pairs of slots: the types, q, the weight [..., 1] of q's term, a switch."""
    limits = (sum(settings.sel) if np.ndim(each.type) else settings.slots_by_type[each.type] for each in slots.segments)
    segments = list(map(Segment.compacted, slots.segments, limits))
    for first, second in itertools.combinations_with_replacement(segments, 2):
        q = _dot_products(first.rows[..., 1:], second.rows[..., 1:])
        switches = first.switch[:, :, None] * second.switch[:, None, :]
        q, switches = (jnp.reshape(pairs, (len(first.s), -1)) for pairs in (q, switches))
        weights, a, b = q, first.type, second.type
        if first is second:  # q is symmetric, and the lower triangle has its padding at the end
            j, k = np.tril_indices(first.s.shape[1])
            q, switches = (_lower_triangle(pairs, first.s.shape[1]) for pairs in (q, switches))
            weights = q * np.where(j == k, 1, 2).astype(q.dtype)
            a, b = (a[:, j], b[:, k]) if np.ndim(a) else (a, b)
        yield a, b, q, weights[..., None], switches


def _dot_products(first: Array, second: Array) -> Array:
    """[atoms, j, 3] and [atoms, k, 3] give [atoms, j, k]."""
    if tuning().small_matrix_products:
        return jnp.einsum("ajc,akc->ajk", first, second, precision="highest")
    return sum(
        (first[:, :, None, c] * second[:, None, :, c] for c in (1, 2)), first[:, :, None, 0] * second[:, None, :, 0]
    )


def _lower_triangle(pairs: Array, slots: int) -> Array:
    """Of [atoms, slots²]. Its rows are copied whole, since a CPU takes ten times as long to gather and scatter them."""
    starts = slots * np.arange(slots)
    bounds = np.column_stack([starts, starts + 1 + np.arange(slots)]).ravel()[1:]
    return jnp.concatenate(jnp.split(pairs, bounds, axis=1)[::2], axis=1)


def ranges(peak: Any, deviation: Any) -> tuple[Any, Any]:
    """`Descriptor.input_ranges` of q."""
    upper = (peak / deviation[:, 1:].min(1)) ** 2
    return -upper, upper
