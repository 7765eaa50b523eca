"""A strided box inside an array: cutting it out and, as the transpose, laying it into zeros."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from gradlib.array._operands import Shape


@dataclass(frozen=True)
class Window:
    """The positions `ranges` of an array of shape `whole`, seen as an array of `shape`."""

    whole: Shape
    ranges: tuple[range, ...]
    shape: Shape

    @classmethod
    def of(cls, whole: Sequence[int], ranges: Sequence[range]) -> "Window":
        return cls(tuple(whole), tuple(ranges), tuple(map(len, ranges)))

    @classmethod
    def inside(cls, whole: Sequence[int], margins: Sequence[Shape]) -> "Window":
        """What is left of `whole` within one `(before, after)` for each axis."""
        return cls.of(whole, [range(before, n - after) for n, (before, after) in zip(whole, margins, strict=True)])

    def cut(self, array: jax.Array) -> jax.Array:
        spans = self._spans()
        part = lax.slice(array, [s.start for s in spans], [s.stop for s in spans], [s.step for s in spans])
        return self._turned(part).reshape(self.shape)

    def embed(self, part: jax.Array, fill: jax.Array | None = None) -> jax.Array:
        """`part` in its place, and `fill` or 0 elsewhere."""
        widths = [(s.start, n - s.stop, s.step - 1) for s, n in zip(self._spans(), self.whole)]
        return lax.pad(self._as_box(part), part.dtype.type(0) if fill is None else fill, widths)

    def replace(self, array: jax.Array, part: jax.Array) -> jax.Array:
        """`array` with `part`, which may need broadcasting, in its place."""
        part, spans = jnp.broadcast_to(part, self.shape), self._spans()
        if all(s.step == 1 for s in spans):
            return lax.dynamic_update_slice(array, self._as_box(part), [s.start for s in spans])
        return jnp.where(self.embed(jnp.ones(self.shape, bool)), self.embed(part), array)

    def _spans(self) -> list[range]:
        """The same positions in rising order, each range stopping just after its last."""
        rising = (r if r.step > 0 else r[::-1] for r in self.ranges)
        return [range(r[0], r[-1] + 1, r.step if len(r) > 1 else 1) if r else range(0) for r in rising]

    def _as_box(self, part: jax.Array) -> jax.Array:
        return self._turned(part.reshape(tuple(map(len, self.ranges))))

    def _turned(self, box: jax.Array) -> jax.Array:
        falling = [axis for axis, r in enumerate(self.ranges) if r.step < 0]
        return lax.rev(box, falling) if falling else box
