"""Arithmetic on an atom's slots, which come in one segment for each type of neighbour."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array


def squared_lengths(vectors: Array) -> Array:
    return vectors[..., 0] ** 2 + vectors[..., 1] ** 2 + vectors[..., 2] ** 2


def spans(widths: Sequence[int]) -> list[slice]:
    """Where each of consecutive segments lies."""
    return [slice(end - width, end) for end, width in zip(itertools.accumulate(widths), widths)]


def count_by_type(flags: Array, widths: Sequence[int]) -> Array:
    """[..., slots] -> [..., types]"""
    return jnp.stack([flags[..., span].sum(-1, dtype=jnp.int32) for span in spans(widths)], axis=-1)
