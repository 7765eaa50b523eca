"""Sliding windows over images and volumes."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradlib._core import apply, op
from gradlib._core.arguments import one_of
from gradlib.array import _indexing
from gradlib.array._operands import Operand, Shape, as_array, per_axis


@op("tensorflow:ExtractImagePatches")
def extract_image_patches(
    images: Operand, sizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str
) -> jax.Array:
    """The contents of a window at each of its positions in a batch of images.

    The gradient adds each element of `g` back to its pixel. TensorFlow's is wrong beyond 2^24 pixels, and can raise
    on an empty batch.

    Args:
        images: of shape `[batch, rows, columns, channels]`.
        sizes: the window, as `[1, rows, columns, 1]`.
        strides: the steps between its positions, likewise.
        rates: the steps between its elements, likewise. It spans `(size - 1) * rate + 1` pixels.
        padding: `"VALID"` for the positions that fit, which may be none. `"SAME"` for `ceil(n / stride)` positions,
            padding with zeros, the odd one at the end.

    Returns:
        An array `[batch, *positions, depth]`. Its last axis runs over the window in row-major order, then over the
        channels, which `lax.conv_general_dilated_patches` puts first.

    >>> from gradlib import array
    >>> ones = [1, 1, 1, 1]
    >>> array.extract_image_patches([[[[1], [2], [3]]]], [1, 1, 2, 1], ones, ones, "SAME").tolist()
    [[[[1, 2], [2, 3], [3, 0]]]]
    """
    x = _with_rank("images", images, 4)
    return _patches(
        x, _spatial("sizes", sizes, 4), _spatial("strides", strides, 4), _spatial("rates", rates, 4), padding
    )


@op("tensorflow:ExtractVolumePatches")
def extract_volume_patches(input: Operand, ksizes: Sequence[int], strides: Sequence[int], padding: str) -> jax.Array:
    """`extract_image_patches` for volumes `[batch, planes, rows, columns, channels]`, without rates.

    The gradient adds each element of `g` back to its voxel.

    >>> from gradlib import array
    >>> array.extract_volume_patches([[[[[1]]], [[[2]]]]], [1, 2, 1, 1, 1], [1, 1, 1, 1, 1], "VALID").tolist()
    [[[[[1, 2]]]]]
    """
    x = _with_rank("input", input, 5)
    return _patches(x, _spatial("ksizes", ksizes, 5), _spatial("strides", strides, 5), (1, 1, 1), padding)


def _patches(x: jax.Array, sizes: Shape, strides: Shape, rates: Shape, padding: str) -> jax.Array:
    one_of("padding", padding, ("SAME", "VALID"))
    shape = x.shape
    counts, starts = zip(*(_positions(*axis, padding) for axis in zip(shape[1:], sizes, strides, rates)))

    def pixels() -> jax.Array:
        """The coordinates of each element of each window. Those in the padding are out of range, so they read 0."""
        grid = jnp.indices((*counts, *sizes), jnp.int32)
        axes = enumerate(zip(starts, strides, rates))
        return jnp.stack(
            [start + stride * grid[i] + rate * grid[len(sizes) + i] for i, (start, stride, rate) in axes], -1
        )

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return _indexing.read(x, pixels(), axis=1).reshape(shape[0], *counts, math.prod(sizes) * shape[-1])

    def backward(_: None, g: jax.Array) -> tuple:
        return (_indexing.accumulate(shape, pixels(), g.reshape(shape[0], *counts, *sizes, shape[-1]), axis=1),)

    return apply(body, x, backward=backward)


def _positions(length: int, size: int, stride: int, rate: int, padding: str) -> tuple[int, int]:
    """How many positions the window takes along one axis, and where the first starts."""
    span = (size - 1) * rate + 1
    if padding == "VALID":
        return max((length - span) // stride + 1, 0), 0
    count = -(-length // stride)
    return count, -(max((count - 1) * stride + span - length, 0) // 2)


def _with_rank(name: str, value: Operand, rank: int) -> jax.Array:
    x = as_array(name, value)
    if x.ndim != rank:
        raise ValueError(
            f"{name} must have rank {rank}, with the batch first and channels last, but had shape {x.shape}"
        )
    return x


def _spatial(name: str, values: Sequence[int], rank: int) -> Shape:
    numbers = per_axis(name, values, rank, minimum=1)
    if numbers[0] != 1 or numbers[-1] != 1:
        raise ValueError(f"{name} must start and end with 1, but was {list(numbers)}")
    return numbers[1:-1]
