"""Sliding windows over images and volumes."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from gradlib._core import apply, op
from gradlib._core.arguments import one_of
from gradlib.array._operands import Operand, Shape, as_array, per_axis
from gradlib.array._windows import AxisRange, Window

_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_MOST_SHIFTS = 27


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
    batch, *space, channels = x.shape
    counts, margins = zip(*(_positions(*axis, padding) for axis in zip(space, sizes, strides, rates)))
    padded = (batch, *(n + sum(margin) for n, margin in zip(space, margins)), channels)
    image, total = Window.inside(padded, [(0, 0), *margins, (0, 0)]), math.prod(padded)
    is_short = not jax.export.is_symbolic_dim(total) and total < 2**31
    index_type = np.dtype(np.int32) if is_short else jax.dtypes.canonicalize_dtype(np.int64)
    if not jax.export.is_symbolic_dim(total) and total > np.iinfo(index_type).max:
        raise ValueError(
            f"the padded input must have under 2**31 elements unless jax_enable_x64 is on, but had {total}"
        )

    # Each row of a window is one run of the flattened input, or each pixel if the row has gaps. On a CPU, copying
    # such runs is often several times as fast as slicing once for each element of the window.
    runs, length = (sizes, channels) if rates[-1] > 1 else ((*sizes[:-1], 1), sizes[-1] * channels)
    grid = (batch, *counts, *runs)
    pitches = [math.prod(padded[axis + 1 :]) for axis in range(len(padded) - 1)]
    steps = [pitches[0], *(step * pitch for each in (strides, rates) for step, pitch in zip(each, pitches[1:]))]
    window_axis, shape = (len(grid),), (batch, *counts, math.prod(sizes) * channels)

    def starts(grid: Shape, steps: Sequence[int], first: int = 0) -> jax.Array:
        moving = [(axis, jnp.asarray(step, index_type)) for axis, step in enumerate(steps) if grid[axis] not in (0, 1)]
        offsets = (step * lax.broadcasted_iota(index_type, (*grid, 1), axis) for axis, step in moving)
        return sum(offsets, jnp.full((*grid, 1), first, index_type))

    def padded_and_flat(x: jax.Array) -> jax.Array:
        """Writes the rows into zeros. XLA would fuse `lax.pad` into the gather, and redo it for every element."""
        if x.shape == padded:
            return x.ravel()
        rows = x.reshape(*x.shape[:-2], space[-1] * channels)
        first = sum(before * pitch for (before, _), pitch in zip(margins, pitches[1:]))
        numbers = lax.ScatterDimensionNumbers((rows.ndim - 1,), (), (0,))
        places = starts(rows.shape[:-1], pitches[:-1], first)
        return lax.scatter(jnp.zeros(total, x.dtype), places, rows, numbers, unique_indices=True, mode=_IN_BOUNDS)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        numbers = lax.GatherDimensionNumbers(window_axis, (), (0,))
        return lax.gather(padded_and_flat(x), starts(grid, steps), numbers, (length,), mode=_IN_BOUNDS).reshape(shape)

    def backward(_: None, g: jax.Array) -> tuple:
        g = g.astype(jnp.promote_types(g.dtype, jnp.float32))
        if set(strides) == {1} and math.prod(sizes) <= _MOST_SHIFTS:
            return (image.cut(_sum_of_shifts(g, padded, sizes, rates)),)
        parts, numbers = g.reshape(*grid, length), lax.ScatterDimensionNumbers(window_axis, (), (0,))
        flat = lax.scatter_add(jnp.zeros(total, g.dtype), starts(grid, steps), parts, numbers, mode=_IN_BOUNDS)
        return (image.cut(flat.reshape(padded)),)

    return apply(body, x, backward=backward) if 0 not in shape else jnp.zeros_like(x, shape=shape)


def _sum_of_shifts(patches: jax.Array, padded: Shape, sizes: Shape, rates: Shape) -> jax.Array:
    """Adds patches with a stride of 1 back to their pixels. For a small window this is faster than a scatter."""
    parts = jnp.unstack(patches.reshape(*patches.shape[:-1], math.prod(sizes), padded[-1]), axis=-2)
    shifts = itertools.product([0], *(range(0, size * rate, rate) for size, rate in zip(sizes, rates)), [0])
    windows = (Window.of(padded, list(map(AxisRange, shift, parts[0].shape))) for shift in shifts)
    return functools.reduce(jnp.add, map(Window.embed, windows, parts))


def _positions(length: int, size: int, stride: int, rate: int, padding: str) -> tuple[int, Shape]:
    """How many positions the window takes along one axis, and the zeros that it needs before and after."""
    span = (size - 1) * rate + 1
    if padding == "VALID":
        return max_dim((length - span) // stride + 1, 0), (0, 0)
    count = -(-length // stride)
    extra = max_dim((count - 1) * stride + span - length, 0)
    return count, (extra // 2, extra - extra // 2)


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
