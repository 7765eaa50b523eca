"""The linear algebra of narrow tables: which few vectors span a table's outputs, to a measured error."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradlib.tabulate import hermite

_LEAST_SIZE = 1e-12  # of the largest. Coordinates are divided by their sizes


class Basis(NamedTuple):
    """Orthonormal vectors, sorted by the size of the samples along them."""

    vectors: np.ndarray
    """[count, M]"""
    sizes: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray) -> "Basis":
        """All M vectors, for `samples` [count, M]."""
        _, sizes, vectors = np.linalg.svd(np.linalg.qr(samples, mode="r"))
        sizes = np.pad(sizes, (0, len(vectors) - len(sizes)))
        return cls(vectors, np.maximum(sizes, _LEAST_SIZE * sizes[0]) if sizes[0] else np.ones_like(sizes))

    def first(self, count: int) -> "Basis":
        return Basis(self.vectors[:count], self.sizes[:count])

    def cut(self, counts: range, samples: np.ndarray, error: float, kept: np.ndarray | None = None) -> "Basis":
        """The `fewest` vectors that give `samples` to that `error`, from what an earlier step has `kept` of them."""
        coordinates = (samples if kept is None else kept) @ self.vectors.T
        return self.first(fewest(counts, samples, coordinates, self.vectors, error))

    def projected(self, samples: np.ndarray) -> np.ndarray:
        return samples @ self.vectors.T @ self.vectors


class BasisChange(NamedTuple):
    """How a descriptor comes to sum coordinates in place of its networks' outputs."""

    vectors: np.ndarray
    """[count, M], the largest terms first."""
    coordinates: Callable[[np.ndarray], np.ndarray]
    """From outputs [..., M] to their coordinates [..., count] along those vectors."""
    fold: Callable[[np.ndarray], np.ndarray]
    """From the first fitting layer's weights [networks, features, outputs] to those for the new features."""
    symmetric: int = 0
    """The first features are a symmetric matrix of this size. Their weights are zero above its diagonal."""


def plain_change(basis: Basis) -> BasisChange:
    """For features that are linear in the outputs, and come output by output."""

    def fold(w: np.ndarray) -> np.ndarray:
        return (basis.vectors @ w.reshape(len(w), basis.vectors.shape[1], -1)).reshape(len(w), -1, w.shape[2])

    return BasisChange(basis.vectors, lambda outputs: outputs @ basis.vectors.T, fold)


def change_keeping_axes(basis: Basis, axes: int) -> BasisChange:
    """For features that are products of each output with the first `axes`. The new features have that form too.

    So the first `axes` outputs must need only the first `axes` coordinates. We turn the basis until they do. Before
    that, all coordinates are scaled to one size, so that no large term is mixed into the small ones.
    """
    scaled = basis.sizes[:, None] * basis.vectors
    groups = np.split(np.linalg.qr(scaled[:, :axes], mode="complete")[0], [axes], axis=1)
    rotation = np.hstack([group @ np.linalg.svd(group.T @ scaled)[0] for group in groups])  # each sorted by size
    vectors = rotation.T @ scaled

    def fold(w: np.ndarray) -> np.ndarray:
        by_axis = plain_change(Basis(vectors, basis.sizes)).fold(w).reshape(len(w), len(vectors), axes, -1)
        folded, (i, j) = vectors[:axes, :axes] @ by_axis, np.triu_indices(axes, 1)
        folded[:, j, i] += folded[:, i, j]
        folded[:, i, j] = 0
        return folded.reshape(len(w), len(vectors) * axes, -1)

    return BasisChange(vectors, lambda outputs: (outputs @ basis.vectors.T / basis.sizes) @ rotation, fold, axes)


def samples_of(knots: np.ndarray, rows: np.ndarray, lower: float, upper: float) -> np.ndarray:
    """[samples, M]: one table's values and matched derivatives in that range, each relative to its largest."""
    is_in_range = (knots[1:] >= lower) & (knots[:-1] <= upper)
    offsets = np.diff(knots)[is_in_range, None] * [0, 0.5]
    found = np.moveaxis(hermite.derivatives(rows[1:-1][is_in_range], offsets, hermite.order_of(rows) + 1), 2, 0)
    largest = np.abs(found).max((1, 2, 3), keepdims=True, initial=0)
    samples = (found / np.where(largest > 0, largest, 1)).reshape(-1, rows.shape[-1])
    return np.concatenate([samples, np.zeros_like(rows[0, :1])])  # so that there is at least one


def fewest(counts: range, samples: np.ndarray, coordinates: np.ndarray, vectors: np.ndarray, error: float) -> int:
    """The least of `counts` that keeps `coordinates @ vectors` within `error` of the `samples`, or else all."""

    def is_enough(count: int) -> bool:
        return np.abs(coordinates[:, :count] @ vectors[:count] - samples).max() <= error

    return [*counts, len(vectors)][bisect.bisect_left(counts, True, key=is_enough)]
