"""The first fitting layer for narrow tables. It skips some of its inputs, and multiplies the small ones in float32."""

import dataclasses
import enum

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.network import Layer
from gradlib.atomistic._model.picked_weights import times
from gradlib.atomistic._runtime.tracing import STATIC, pytree


class Use(enum.IntEnum):
    """What the layer does with an input."""

    FULL = 0
    FLOAT32 = 1
    SKIP = 2


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ReducedLayer(Layer):
    """`w` has only the rows of the inputs that keep their precision."""

    small_w: Array
    starts: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    """Where each run of inputs with one use starts."""
    uses: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, layer: Layer, uses: np.ndarray) -> "ReducedLayer":
        """`layer` is a stack in NumPy arrays, and `uses` has the `Use` of each input."""
        starts = np.flatnonzero(np.diff(uses, prepend=-1))
        w, small_w = layer.w[:, uses == Use.FULL], layer.w[:, uses == Use.FLOAT32].astype(np.float32)
        others = layer.b, layer.idt, layer.activation, layer.skip
        return cls(w, *others, small_w, tuple(starts.tolist()), tuple(uses[starts].tolist()))

    def _product(self, x: Array) -> Array:
        runs, terms = jnp.split(x, self.starts[1:], axis=-1), []
        for use, w in (Use.FULL, self.w), (Use.FLOAT32, self.small_w):
            if len(w):
                inputs = jnp.concatenate([run for run, own in zip(runs, self.uses) if own == use], axis=-1)
                terms.append(times(inputs.astype(w.dtype), w).astype(x.dtype))
        return sum(terms[1:], terms[0])
