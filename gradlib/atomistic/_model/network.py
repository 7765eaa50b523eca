"""DeePMD's multilayer perceptron."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._model.picked_weights import Picked, times
from gradlib.atomistic._runtime.tracing import STATIC, pytree

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "softplus": jax.nn.softplus,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "none": lambda x: x,
}


class Trainable:
    """A dataclass whose arrays are among a model's parameters."""

    @property
    def weights(self) -> Any:
        """The arrays, by name."""
        fields = (field for field in dataclasses.fields(self) if field.metadata != STATIC)  # type: ignore[arg-type]
        return {field.name: array for field in fields if (array := getattr(self, field.name)) is not None}

    def with_weights(self, weights: Any) -> Self:
        return dataclasses.replace(self, **weights)  # type: ignore[type-var]


class Curves(Protocol):
    """A pytree of stacked functions. Index it to get one that can be called: [..., 1] -> [..., outputs]."""

    def __getitem__(self, index: Any, /) -> "Curves": ...

    def __call__(self, x: Array, /) -> Array: ...

    @property
    def count(self) -> int: ...

    @property
    def outputs(self) -> int: ...


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Layer(Trainable):
    """`activation(x w + b) * idt`, plus a skip connection, which repeats `x` if the layer doubles its width."""

    w: Array
    b: Array | None
    idt: Array | None
    activation: str = dataclasses.field(metadata=STATIC)
    skip: bool = dataclasses.field(metadata=STATIC)

    def __call__(self, x: Array, change: Array | None = None) -> Array:
        """`change` is added to `x w`."""
        y = self._product(x) if change is None else self._product(x) + change
        y = ACTIVATIONS[self.activation](y if self.b is None else y + _beside(y, self.b))
        if self.idt is not None:
            y = y * _beside(y, self.idt)
        if self.skip:
            y = y + (x if y.shape[-1] == x.shape[-1] else jnp.concatenate([x, x], axis=-1))
        return y

    def _product(self, x: Array) -> Array:
        return x * _beside(x, self.w[0]) if len(self.w) == 1 else times(x, self.w)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Networks(Trainable):
    """Networks of one shape, their weights stacked on a leading axis. Index it to get one that can be called."""

    layers: tuple[Layer, ...]

    def __getitem__(self, index: int | Array) -> "Networks":
        return jax.tree.map(lambda weights: weights[0 if len(weights) == 1 else index], self)

    def picked(self, index: Any) -> "Networks":
        """The same as indexing, for calling only. Under `vmap`, the matrices are not copied for each lane."""
        if self.count == 1 or not isinstance(index, jax.core.Tracer):
            return self[index]
        return jax.tree.map(lambda w: Picked(w, index) if w.ndim == 3 and w.shape[1] > 1 else w[index], self)

    def __call__(self, x: Array, first_change: Array | None = None) -> Array:
        x = self.layers[0](x, first_change)
        for layer in self.layers[1:]:
            x = layer(x)
        return x

    @property
    def count(self) -> int:
        return self.layers[0].w.shape[-3]

    @property
    def inputs(self) -> int:
        return self.layers[0].w.shape[-2]

    @property
    def outputs(self) -> int:
        return self.layers[-1].w.shape[-1]

    @property
    def weights(self) -> list[dict[str, Array]]:
        return [layer.weights for layer in self.layers]

    def with_weights(self, weights: list[dict[str, Any]]) -> Self:
        return type(self)(tuple(layer.with_weights(new) for layer, new in zip(self.layers, weights)))


def _beside(x: Array, vector: Array) -> Array:
    return jnp.expand_dims(vector, range(x.ndim - 1))


def at_scalar(network: Curves, x: Array) -> Array:
    """An embedding network as a function of its one input: [...] -> [..., M]."""
    return network(jnp.asarray(x)[..., None])
