"""Facts about shapes, as integer arrays."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gradlib._core import op
from gradlib._core.arguments import one_of, static_ints
from gradlib.array._operands import Operand, as_array, as_dtype, named_items, static_dtype


@op("tensorflow:Shape")
def shape(input: Operand, out_type: DTypeLike = "int32") -> jax.Array:
    """The shape of `input`, as an int32 or int64 vector.

    The gradient is zeros. Under `jit` the result is traced, so it is no static argument: use `input.shape` for that.

    >>> from gradlib import array
    >>> array.shape([[1, 2, 3]]).tolist()
    [1, 3]
    """
    return _integers("the shape", as_array("input", input).shape, out_type)


@op("tensorflow:ShapeN")
def shape_n(input: Sequence[Operand], out_type: DTypeLike = "int32") -> list[jax.Array]:
    """The list of the shapes of a list of arrays, each as an int32 or int64 vector.

    The gradient is zeros.

    >>> from gradlib import array
    >>> [s.tolist() for s in array.shape_n([[1, 2], 3])]
    [[2], []]
    """
    return [shape(as_array(name, x), out_type) for name, x in named_items("input", input).items()]


@op("tensorflow:Rank")
def rank(input: Operand) -> jax.Array:
    """The number of axes of `input`, as an int32 scalar.

    The gradient is zeros.

    >>> from gradlib import array
    >>> array.rank([[1, 2, 3]]).item()
    2
    """
    return _integers("the rank", as_array("input", input).ndim)


@op("tensorflow:Size")
def size(input: Operand, out_type: DTypeLike = "int32") -> jax.Array:
    """The number of elements of `input`, as an int32 or int64 scalar.

    The gradient is zeros.

    >>> from gradlib import array
    >>> array.size([[1, 2, 3]]).item()
    3
    """
    return _integers("the size", as_array("input", input).size, out_type)


@op("tensorflow:BroadcastGradientArgs")
def broadcast_gradient_args(s0: Sequence[int], s1: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """For two shapes that broadcast together, the axes over which the gradient of each must be summed.

    Equal shapes give two empty int32 vectors. Otherwise the shapes are padded with 1s on the left, and each vector
    lists all axes where its shape is 1, even if the other is 1 too. Both arguments are static, so there is no gradient.

    >>> from gradlib import array
    >>> [axes.tolist() for axes in array.broadcast_gradient_args([2, 3, 5], [3, 1])]
    [[], [0, 2]]
    """
    shapes = static_ints("s0", s0, minimum=0), static_ints("s1", s1, minimum=0)
    padded = [(1,) * (max(map(len, shapes)) - len(s)) + s for s in shapes]
    if any(n != m and 1 not in (n, m) for n, m in zip(*padded)):
        raise ValueError(f"s0 and s1 must broadcast together, but were {shapes[0]} and {shapes[1]}")
    first, second = ([i for i, n in enumerate(s) if n == 1 and shapes[0] != shapes[1]] for s in padded)
    return _integers("the axes", first), _integers("the axes", second)


def _integers(name: str, values: int | Sequence[int], out_type: DTypeLike = jnp.int32) -> jax.Array:
    dtype = one_of("out_type", static_dtype("out_type", out_type).name, ("int32", "int64"))
    is_symbolic = any(map(jax.export.is_symbolic_dim, jax.tree.leaves(values)))
    return jnp.array(values, dtype) if is_symbolic else as_dtype(name, values, dtype)
