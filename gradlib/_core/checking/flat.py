"""Any function of pytrees as a function from one real vector to another, whose entries keep their names."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array within a flat vector. A complex one has all its real parts first."""

    name: str
    argument: int | None
    """The position of the argument that it belongs to, or is the gradient of."""
    shape: tuple[int, ...]
    dtype: np.dtype
    is_cotangent: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype.kind == "c" else 1)

    def entry(self, offset: int) -> str:
        """The name of the real number at `offset`."""
        part, position = divmod(offset, math.prod(self.shape))
        index = str([int(i) for i in np.unravel_index(position, self.shape)]) if self.shape else ""
        return self.name + index + ((".real", ".imag")[part] if self.dtype.kind == "c" else "")


class FlatLayout:
    """Leaves laid end to end."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = list(leaves)
        self.starts = np.cumsum([0, *(leaf.size for leaf in leaves)])
        self.size = int(self.starts[-1])
        self.eps = max((_eps(leaf.dtype) for leaf in leaves), default=0.0)

    def spans(self) -> Iterator[tuple[Leaf, slice]]:
        """Each leaf, and where it lies."""
        return zip(self.leaves, map(slice, self.starts, self.starts[1:]))

    def leaf_number(self, index: int) -> int:
        """Which leaf holds the entry `index`."""
        return int(np.searchsorted(self.starts, index, side="right")) - 1

    def leaf(self, index: int) -> Leaf:
        """The leaf that holds the entry `index`."""
        return self.leaves[self.leaf_number(index)]

    def entry(self, index: int) -> str:
        """The name of the entry `index`."""
        return self.leaf(index).entry(index - int(self.starts[self.leaf_number(index)]))

    def rounded(self, values: np.ndarray, index: int | None = None) -> np.ndarray:
        """`values` rounded to the dtype of the entry `index`, or a whole vector rounded leaf by leaf."""
        if index is None:
            return np.concatenate([self.rounded(values[span], span.start) for leaf, span in self.spans() if leaf.size])
        return values.astype(jnp.finfo(self.leaf(index).dtype).dtype).astype(np.float64)


class FlatFunction:
    """A function between real vectors, with its backward pass. Both take and return float64 NumPy arrays.

    Attributes:
        point: where it is to be checked.
        value: its value there.
        magnitude: the largest of `value`, here or at any lower order.
        eps: the relative rounding of the coarsest float that the value passes through.
    """

    def __init__(
        self,
        traceable: Callable[[Any], jax.Array],
        point: np.ndarray,
        inputs: FlatLayout,
        outputs: list[Leaf],
        x64: bool,
    ) -> None:
        def backward(x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
            value, pull = jax.vjp(traceable, x)
            return value, pull(cotangent)[0]

        self.point, self.inputs, self._x64, self._traceable_backward = point, inputs, x64, backward
        self._forward = _Program(traceable, x64, point)
        self.value = self(point)
        self.outputs = FlatLayout(outputs)  # only now, because the first call may be what finds them
        self.magnitude = float(np.abs(self.value).max(initial=0))
        self.eps = max(inputs.eps, self.outputs.eps, self._forward.eps)

    @classmethod
    def of(cls, f: Callable[..., Any], args: Sequence[Any], positions: Sequence[int], *, widened: bool = False) -> Self:
        """`f` as a function of the floats in the arguments at `positions`, in float64 if `widened`."""
        named, structure = jax.tree.flatten_with_path(tuple(args))
        given = {i: jnp.asarray(x) for i, (path, x) in enumerate(named) if path[0].idx in positions and _is_float(x)}
        leaves = []
        for i, x in given.items():
            dtype = np.dtype(complex if x.dtype.kind == "c" else float) if widened else x.dtype
            leaves.append(Leaf("args" + jax.tree_util.keystr(named[i][0]), named[i][0][0].idx, x.shape, dtype))
        inputs, outputs = FlatLayout(leaves), list[Leaf]()
        if not inputs.size:
            raise ValueError("there is nothing to check: the arguments hold no floats (write 1.0 for 1)")

        def traceable(vector: Any) -> jax.Array:
            moved = {
                i: _restored(vector[span], leaf, given[i].weak_type) for i, (leaf, span) in zip(given, inputs.spans())
            }
            result = f(*structure.unflatten([moved.get(i, x) for i, (_, x) in enumerate(named)]))
            floats = [(path, jnp.asarray(y)) for path, y in jax.tree.leaves_with_path(result) if _is_float(y)]
            outputs[:] = [Leaf("f(*args)" + jax.tree_util.keystr(path), None, y.shape, y.dtype) for path, y in floats]
            parts = [part.astype(vector.dtype) for _, y in floats for part in _real_parts(y)]
            return jnp.concatenate(parts) if parts else vector[:0]

        point = np.concatenate([part.astype(float) for x in given.values() for part in _real_parts(np.asarray(x))])
        return cls(traceable, point, inputs, outputs, widened or jax.enable_x64.value)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._forward(x)

    @functools.cached_property
    def backward(self) -> "_Program":
        """`backward(x, cotangent)` gives the value as the forward rules compute it, and the gradient."""
        return _Program(self._traceable_backward, self._x64, self.point, self.value)

    def gradient(self, cotangent: np.ndarray) -> "FlatFunction":
        """The gradient as a function of the inputs and of the cotangent, on which a higher order depends too."""
        size = self.inputs.size
        cotangents = [
            dataclasses.replace(y, name=f"cotangent({y.name})", is_cotangent=True) for y in self.outputs.leaves
        ]
        gradient = FlatFunction(
            lambda joined: self._traceable_backward(joined[:size], joined[size:])[1],
            np.concatenate([self.point, cotangent]),
            FlatLayout(self.inputs.leaves + cotangents),
            [dataclasses.replace(x, name=f"gradient({x.name})") for x in self.inputs.leaves],
            self._x64,
        )
        gradient.magnitude = max(gradient.magnitude, self.magnitude)
        return gradient


class _Program:
    """A function of vectors, compiled if it can be traced. `eps` is that of the coarsest float that it casts to."""

    def __init__(self, function: Callable[..., Any], x64: bool, *examples: np.ndarray) -> None:
        self._x64, self._dtype = x64, np.float64 if x64 else np.float32
        self._run: Callable[..., Any] = jax.jit(function)
        try:
            with jax.enable_x64(x64):
                traced = self._run.trace(*(x.astype(self._dtype) for x in examples))  # type: ignore[attr-defined]
            self.eps = _coarsest_cast(traced.jaxpr.jaxpr)
        except Exception:  # It may branch on values, or use NumPy. Any other error comes again when it is run.
            self._run, self.eps = lambda *vectors: function(*map(jnp.asarray, vectors)), 0.0

    def __call__(self, *vectors: np.ndarray) -> Any:
        with jax.enable_x64(self._x64):
            results = self._run(*(x.astype(self._dtype) for x in vectors))
        return jax.tree.map(lambda y: np.asarray(y).astype(np.float64), results)


def _coarsest_cast(jaxpr: Jaxpr) -> float:
    found = [0.0]
    for equation in jaxpr.eqns:
        found += map(_coarsest_cast, jaxprs_in_params(equation.params))
        if equation.primitive.name == "convert_element_type" and not isinstance(equation.invars[0], Literal):
            source, target = equation.invars[0].aval, equation.outvars[0].aval
            if _is_float(source) and _is_float(target):
                found.append(_eps(target.dtype))  # type: ignore[attr-defined]
    return max(found)


def _restored(flat: jax.Array, leaf: Leaf, weak_type: bool) -> jax.Array:
    array = (jax.lax.complex(*jnp.split(flat, 2)) if leaf.dtype.kind == "c" else flat).reshape(leaf.shape)
    if weak_type and not leaf.shape:  # a Python number must still take the dtype of the arrays that it meets
        return jax.lax.full_like(0j if leaf.dtype.kind == "c" else 0.0, array)
    return array.astype(leaf.dtype)


def _real_parts(x: Any) -> list[Any]:
    return [x.real.ravel(), x.imag.ravel()] if x.dtype.kind == "c" else [x.ravel()]


def _is_float(x: Any) -> bool:
    return isinstance(x, float | complex) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact))


def _eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)
