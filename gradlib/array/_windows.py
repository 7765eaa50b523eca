"""A strided box inside an array: cutting it out and, as the transpose, laying it into zeros."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim, min_dim

from gradlib.array._operands import Shape


class AxisRange(NamedTuple):
    """Positions along one axis, like a `range` whose numbers may be the symbolic sizes of `jax.export`."""

    first: int
    length: int
    step: int = 1

    @classmethod
    def of(cls, item: slice, n: int) -> "AxisRange":
        """The positions that `item` takes of `n`."""
        step = item.step or 1
        lowest, highest = (0, n) if step > 0 else (-1, n - 1)

        def clamped(bound: int | None, default: int) -> int:
            return default if bound is None else min_dim(max_dim(bound + n if bound < 0 else bound, lowest), highest)

        start, stop = map(clamped, (item.start, item.stop), (lowest, highest) if step > 0 else (highest, lowest))
        distance = max_dim(0, stop - start if step > 0 else start - stop)
        return cls(start, (distance + abs(step) - 1) // abs(step), step)

    def rising(self) -> tuple[int, int, int]:
        """The start, stop and step of the same positions in rising order. The stop is just after the last."""
        if self.length == 0:
            return 0, 0, 1
        reach = (self.length - 1) * abs(self.step)
        start = self.first if self.step > 0 else self.first - reach
        return start, start + reach + 1, 1 if self.length == 1 else abs(self.step)


@dataclass(frozen=True)
class Window:
    """The positions `runs` of an array of shape `whole`, seen as an array of `shape`."""

    whole: Shape
    runs: tuple[AxisRange, ...]
    shape: Shape

    @classmethod
    def of(cls, whole: Sequence[int], runs: Sequence[AxisRange]) -> "Window":
        return cls(tuple(whole), tuple(runs), tuple(run.length for run in runs))

    @classmethod
    def inside(cls, whole: Sequence[int], margins: Sequence[Shape]) -> "Window":
        """What is left of `whole` within one `(before, after)` for each axis."""
        return cls.of(whole, [AxisRange(a, max_dim(0, n - a - b)) for n, (a, b) in zip(whole, margins, strict=True)])

    def cut(self, array: jax.Array) -> jax.Array:
        starts, stops, steps = ([run.rising()[i] for run in self.runs] for i in range(3))
        return self._turned(lax.slice(array, starts, stops, steps)).reshape(self.shape)

    def embed(self, part: jax.Array, fill: jax.Array | None = None) -> jax.Array:
        """`part` in its place, and `fill` or 0 elsewhere."""
        widths = [
            (start, n - stop, step - 1) for (start, stop, step), n in zip(map(AxisRange.rising, self.runs), self.whole)
        ]
        return lax.pad(self._as_box(part), part.dtype.type(0) if fill is None else fill, widths)

    def replace(self, array: jax.Array, part: jax.Array) -> jax.Array:
        """`array` with `part`, which may need broadcasting, in its place."""
        part, spans = jnp.broadcast_to(part, self.shape), list(map(AxisRange.rising, self.runs))
        if all(step == 1 for _, _, step in spans):
            return lax.dynamic_update_slice(array, self._as_box(part), [start for start, _, _ in spans])
        return jnp.where(self.embed(jnp.ones(self.shape, bool)), self.embed(part), array)

    def _as_box(self, part: jax.Array) -> jax.Array:
        return self._turned(part.reshape([run.length for run in self.runs]))

    def _turned(self, box: jax.Array) -> jax.Array:
        falling = [axis for axis, run in enumerate(self.runs) if run.step < 0]
        return lax.rev(box, falling) if falling else box
