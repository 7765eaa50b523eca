"""Ops that give the same elements another shape or another order."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradlib._core import apply, op
from gradlib._core.arguments import static_axis, static_ints
from gradlib.array import _indexing
from gradlib.array._operands import (
    Integers,
    Operand,
    as_array,
    as_lengths,
    distinct_axes,
    per_axis,
    spoiled,
    static_flag,
)


@op("tensorflow:Reshape")
def reshape(tensor: Operand, shape: Sequence[int]) -> jax.Array:
    """The elements of `tensor`, in row-major order, in a new shape. One length may be -1, for what is left.

    The gradient reshapes `g` back.

    >>> from gradlib import array
    >>> array.reshape([1, 2, 3, 4], [-1, 2]).tolist()
    [[1, 2], [3, 4]]
    """
    x, given = as_array("tensor", tensor), static_ints("shape", shape, minimum=-1)
    # Beside a 0 any length would fit. Like TensorFlow, leave the zeros out on both sides then.
    total = math.prod(n for n in x.shape if n or 0 not in given)
    rest = total // math.prod(n for n in given if n > 0)
    target = [rest if n < 0 else n for n in given]
    if given.count(-1) > 1 or math.prod(target) != x.size:
        raise ValueError(f"shape must hold the {x.size} elements of {x.shape}, with at most one -1, but was {shape}")
    return _reshape(x, target)


@op("tensorflow:ExpandDims")
def expand_dims(input: Operand, axis: int) -> jax.Array:
    """Inserts an axis of length 1, which is axis `axis` of the result.

    The gradient reshapes `g` back.

    >>> from gradlib import array
    >>> array.expand_dims([1, 2], -1).tolist()
    [[1], [2]]
    """
    x = as_array("input", input)
    axis = static_axis("axis", axis, x.ndim + 1)
    return _reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@op("tensorflow:Squeeze")
def squeeze(input: Operand, axis: int | Sequence[int] | None = None) -> jax.Array:
    """Removes the given axes of length 1, or all of them if `axis` is None or empty.

    The gradient reshapes `g` back. An empty list acts as in TensorFlow; in `jnp.squeeze` it removes nothing.

    >>> from gradlib import array
    >>> array.squeeze([[1], [2]]).tolist()
    [1, 2]
    """
    x = as_array("input", input)
    axes = () if axis is None else distinct_axes("axis", axis, x.ndim)
    if any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"axis must name only axes of length 1 in shape {x.shape}, but was {axis}")
    return _reshape(x, [n for i, n in enumerate(x.shape) if (i not in axes if axes else n != 1)])


@op("tensorflow:Transpose", "tensorflow:ConjugateTranspose")
def transpose(a: Operand, perm: Sequence[int] | None = None, conjugate: bool = False) -> jax.Array:
    """Makes axis `perm[i]` of `a` axis `i`, and conjugates if asked. None reverses the axes.

    The gradient is the inverse permutation of `g`, conjugated likewise. TensorFlow's raises for negative entries.

    >>> from gradlib import array
    >>> array.transpose([[1, 2], [3, 4]]).tolist()
    [[1, 3], [2, 4]]
    """
    x = as_array("a", a)
    order = range(x.ndim)[::-1] if perm is None else distinct_axes("perm", per_axis("perm", perm, x.ndim), x.ndim)
    conjugate = static_flag("conjugate", conjugate)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return lax.transpose(jnp.conj(x) if conjugate else x, order)

    def backward(_: None, g: jax.Array) -> tuple:
        return (lax.transpose(jnp.conj(g) if conjugate else g, np.argsort(order).tolist()),)

    return apply(body, x, backward=backward)


@op("tensorflow:ReverseV2", "tensorflow:Reverse")
def reverse(tensor: Operand, axis: int | Sequence[int]) -> jax.Array:
    """Reverses the axes listed in `axis`. An empty list changes nothing.

    The gradient reverses `g`. The boolean mask of TensorFlow's older op is refused.

    >>> from gradlib import array
    >>> array.reverse([[1, 2], [3, 4]], [-1]).tolist()
    [[2, 1], [4, 3]]
    """
    x = as_array("tensor", tensor)
    if any(isinstance(entry, bool) for entry in jax.tree.leaves(axis)):  # Python would read them as axes 0 and 1
        raise ValueError(f"axis must list the numbers of axes, not a boolean mask, but was {axis}")
    axes = distinct_axes("axis", axis, x.ndim)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return lax.rev(x, axes)

    def backward(_: None, g: jax.Array) -> tuple:
        return (lax.rev(g, axes),)

    return apply(body, x, backward=backward)


@op("tensorflow:ReverseSequence")
def reverse_sequence(
    input: Operand, seq_lengths: Integers, seq_axis: int | None = None, batch_axis: int | None = None
) -> jax.Array:
    """Reverses the first `seq_lengths[i]` steps of each sequence `i`, and leaves the rest in place.

    The gradient is the same op on `g`.

    Args:
        input: the sequences.
        seq_lengths: one integer for each sequence, from 0 to the length of `seq_axis`. Outside that range a concrete
            one is a `ValueError`, and a traced one fills its sequence as a bad index does in `gather_nd`.
        seq_axis: the axis of the steps. It must be given.
        batch_axis: the axis of the sequences. None means 0.

    >>> from gradlib import array
    >>> array.reverse_sequence([[1, 2, 3], [4, 5, 6]], [2, 3], seq_axis=1).tolist()
    [[2, 1, 3], [6, 5, 4]]
    """
    x = as_array("input", input, min_rank=2)
    along = static_axis("seq_axis", seq_axis, x.ndim)
    batch = static_axis("batch_axis", 0 if batch_axis is None else batch_axis, x.ndim)
    if along == batch:
        raise ValueError(f"seq_axis and batch_axis must differ, but both were axis {along}")
    lengths, is_bad = as_lengths("seq_lengths", seq_lengths, (x.shape[batch],), x.shape[along])

    def turned(x: jax.Array, lengths: jax.Array) -> jax.Array:
        step, end = jnp.arange(x.shape[along], dtype=jnp.int32)[None, :], lengths[:, None]
        source = jnp.where(step < end, end - 1 - step, step)[..., None]
        batch_first = _indexing.read(jnp.moveaxis(x, batch, 0), source, along + (along < batch), batch_dims=1)
        return jnp.moveaxis(batch_first, 0, batch)

    @jax.custom_vjp
    def body(x: jax.Array, lengths: jax.Array) -> jax.Array:
        return turned(x, lengths)

    def forward(out: jax.Array, x: jax.Array, lengths: jax.Array) -> jax.Array:
        return lengths

    def backward(lengths: jax.Array, g: jax.Array) -> tuple:
        return turned(g, lengths), None

    out = apply(body, x, lengths, forward=forward, backward=backward)
    return out if is_bad is None else spoiled(out, jnp.expand_dims(is_bad, [i for i in range(x.ndim) if i != batch]))


def _reshape(x: jax.Array, target: Sequence[int]) -> jax.Array:
    original = x.shape

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return x.reshape(target)

    def backward(_: None, g: jax.Array) -> tuple:
        return (g.reshape(original),)

    return apply(body, x, backward=backward)
