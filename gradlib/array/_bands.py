"""A band of diagonals of a batch of matrices, and its packed form `[..., diagonals, longest]`."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import min_dim

from gradlib._core.arguments import one_of, static_int, static_ints
from gradlib.array import _indexing
from gradlib.array._operands import Shape, is_single


@dataclass(frozen=True)
class Band:
    """Diagonals `low` to `high` of the matrices in an array of shape `whole`. Positive ones lie above the main one."""

    whole: Shape
    low: int
    high: int
    align: str

    def __post_init__(self) -> None:
        one_of("align", self.align, ("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"))

    @classmethod
    def within(cls, whole: Shape, k: int | Sequence[int], align: str) -> "Band":
        """The band `k` of existing matrices, each of whose diagonals must meet them."""
        rows, columns = whole[-2:]
        low, high = band_limits(k)
        if not all(-rows < d < columns or d == 0 for d in (low, high)):
            raise ValueError(f"k must lie in ({-rows}, {columns}) for matrices of shape {whole[-2:]}, but was {k}")
        return cls(whole, low, high, align)

    @property
    def packed_shape(self) -> Shape:
        rows, columns = self.whole[-2:]
        longest = min_dim(rows + min(self.high, 0), columns - max(self.low, 0))
        return (*self.whole[:-2], *([self.high - self.low + 1] if self.low < self.high else []), longest)

    def pack(self, matrices: jax.Array) -> jax.Array:
        """The band of `matrices`, with 0 in the slots that short diagonals leave unused."""
        return _indexing.read(matrices, self._places(), matrices.ndim - 2)

    def replace(self, matrices: jax.Array, packed: jax.Array) -> jax.Array:
        return _indexing.write(lax.scatter, matrices, self._places(), packed, matrices.ndim - 2)

    def used_slots(self) -> jax.Array:
        row, column = jnp.unstack(self._places(), axis=-1)
        return (row >= 0) & (column >= 0) & (row < self.whole[-2]) & (column < self.whole[-1])

    def mask(self) -> jax.Array:
        """Which entries of one matrix lie on the band."""
        rows, columns = self.whole[-2:]
        diagonal = jnp.arange(columns, dtype=jnp.int32)[None, :] - jnp.arange(rows, dtype=jnp.int32)[:, None]
        return (self.low <= diagonal) & (diagonal <= self.high)

    def _places(self) -> jax.Array:
        """The row and column of each slot. Those of an unused slot fall outside the matrix."""
        rows, columns = self.whole[-2:]
        longest = self.packed_shape[-1]
        above, below = self.align.split("_")
        starts = []
        for d in range(self.high, self.low - 1, -1):
            length = min_dim(rows + min(d, 0), columns - max(d, 0))
            shift = longest - length if (above if d >= 0 else below) == "RIGHT" else 0
            starts.append((max(-d, 0) - shift, max(d, 0) - shift))
        places = jnp.asarray(starts, jnp.int32)[:, None, :] + jnp.arange(longest, dtype=jnp.int32)[None, :, None]
        return places if self.low < self.high else places[0]


def band_limits(k: int | Sequence[int]) -> tuple[int, int]:
    """The lowest and the highest diagonal."""
    limits = (static_int("k", k),) if is_single("k", k) else static_ints("k", k)
    if len(limits) not in (1, 2) or limits[0] > limits[-1]:
        raise ValueError(f"k must be an integer or a pair (low, high) with low <= high, but was {k}")
    return limits[0], limits[-1]
