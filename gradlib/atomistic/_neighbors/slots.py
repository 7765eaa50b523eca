"""An atom's slots. They come in one segment for each type of neighbour, or pooled in one segment for all."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._runtime.fusion_barrier import fusion_barrier

TypePairs = tuple[tuple[int, int], ...]

FEW_TYPES = 3
"""Up to this number, each type gets slots even if it is absent, so that other compositions compile nothing."""


class Slots(NamedTuple):
    """The slots of some atoms."""

    vectors: Array
    """[..., slots, 3], from each atom to its candidates for neighbours."""
    filled: Array
    """[..., slots]"""
    pooled_types: Array | None
    """[..., slots], the candidates' types if they are pooled."""
    widths: tuple[int, ...]
    """The number of slots in each segment."""

    def types(self) -> Any:
        """The candidates' types, in an array that broadcasts to [..., slots]."""
        by_segment = np.repeat(np.arange(len(self.widths), dtype=np.int32), self.widths)
        return by_segment if self.pooled_types is None else self.pooled_types

    def of_pairs(self, by_types: np.ndarray, centres: Array) -> Array:
        """The entry of `by_types` [types, types] for each slot, around atoms of the types `centres`."""
        if self.pooled_types is not None:
            return jnp.asarray(by_types)[centres[..., None], self.pooled_types]
        return jnp.asarray(np.repeat(by_types, self.widths, axis=1))[centres]

    def count_by_type(self, flags: Array, type_count: int) -> Array:
        """[..., slots] -> [..., types]"""
        if self.pooled_types is None:
            return jnp.stack([flags[..., span].sum(-1, dtype=jnp.int32) for span in spans(self.widths)], axis=-1)
        is_of_type = self.pooled_types[..., None, :] == np.arange(type_count, dtype=np.int32)[:, None]
        return (flags[..., None, :] & is_of_type).sum(-1, dtype=jnp.int32)


def squared_lengths(vectors: Any) -> Array:
    x, y, z = jnp.unstack(vectors, axis=-1)
    return x * x + y * y + z * z


def within_cutoff(vectors: Array, filled: Any, rcut: float) -> tuple[Array, Array, Array]:
    """The vectors [..., slots, 3], their lengths, and which slots hold a neighbour that is closer than `rcut`.

    The other slots get constant vectors of length `rcut`. No two are parallel, so their angles have derivatives too.
    """
    [squares] = fusion_barrier(
        jnp.where(filled, _squares(vectors), rcut**2)
    )  # or each use would gather the atoms again
    mask = ~(squares >= rcut**2)  # NaN must not be masked
    vectors = jnp.where(mask[..., None], vectors, (rcut * spread_directions(mask.shape[-1])).astype(vectors.dtype))
    return vectors, jnp.where(mask, jnp.sqrt(squares), rcut), mask


# The transpose of this rule is one product. That of JAX's own rule stacks three arrays, which a CPU does slowly.
_squares = jax.custom_jvp(squared_lengths)
_squares.defjvps(lambda tangent, _, vectors: 2 * (vectors * tangent).sum(-1))


def spread_directions(count: int) -> np.ndarray:
    """[count, 3]: unit vectors along a spiral that covers the sphere evenly."""
    heights, angles = np.linspace(-1, 1, count + 2)[1:-1], np.pi * (3 - 5**0.5) * np.arange(1, count + 1)
    radii = np.sqrt(1 - heights**2)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])


def pair_matrix(pairs: TypePairs, type_count: int) -> np.ndarray:
    """[types, types]: true for each of `pairs`, in both orders."""
    matrix = np.zeros((type_count, type_count), bool)
    for a, b in pairs:
        matrix[a, b] = matrix[b, a] = True
    return matrix


def spans(widths: Sequence[int]) -> list[slice]:
    """Where each of consecutive segments lies."""
    return [slice(end - width, end) for end, width in zip(itertools.accumulate(widths), widths)]
