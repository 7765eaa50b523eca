"""Moving blocks of space into the batch or the channels, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from gradlib._core import apply, op
from gradlib._core.arguments import one_of, static_int, static_ints
from gradlib.array._operands import Operand, Shape, as_array, is_single, pairs_per_axis
from gradlib.array._windows import Window


@op("tensorflow:SpaceToBatchND", "tensorflow:SpaceToBatch")
def space_to_batch(input: Operand, block_shape: int | Sequence[int], paddings: Sequence[Sequence[int]]) -> jax.Array:
    """Pads the spatial axes with zeros, cuts them into blocks, and makes a batch entry of each offset in a block.

    In the new batch axis the offset varies slowest and the old batch fastest. The gradient is `batch_to_space(g)`.

    Args:
        input: of shape `[batch, *spatial, *rest]`.
        block_shape: one length for each spatial axis, which must divide it once padded. An integer `b` means `[b, b]`.
        paddings: one `[before, after]` for each spatial axis.

    >>> from gradlib import array
    >>> array.space_to_batch([[1, 2, 3]], [2], [[0, 1]]).tolist()
    [[1, 3], [2, 0]]
    """
    x = as_array("input", input)
    block, margins = _block_and_margins(x.shape, block_shape, "paddings", paddings)
    padded = tuple(n + sum(margin) for n, margin in zip(x.shape, margins))
    if any(n % b for n, b in zip(padded[1:], block)):
        raise ValueError(
            f"block_shape must divide the spatial axes of the padded shape {padded}, but was {block_shape}"
        )
    interior, shuffle = Window.inside(padded, margins), _batch_shuffle(padded, block)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return shuffle.from_space(interior.embed(x))

    def backward(_: None, g: jax.Array) -> tuple:
        return (interior.cut(shuffle.to_space(g)),)

    return apply(body, x, backward=backward)


@op("tensorflow:BatchToSpaceND", "tensorflow:BatchToSpace")
def batch_to_space(input: Operand, block_shape: int | Sequence[int], crops: Sequence[Sequence[int]]) -> jax.Array:
    """The inverse of `space_to_batch`: interleaves batch entries into blocks, then cuts off `crops`.

    The gradient is `space_to_batch(g)`, so cropped elements get 0.

    >>> from gradlib import array
    >>> array.batch_to_space([[1, 3], [2, 0]], [2], [[0, 1]]).tolist()
    [[1, 2, 3]]
    """
    x = as_array("input", input)
    block, margins = _block_and_margins(x.shape, block_shape, "crops", crops)
    batch, left_over = divmod(x.shape[0], math.prod(block))
    if left_over:
        raise ValueError(f"the product of block_shape must divide the batch, {x.shape[0]}, but it was {block_shape}")
    whole = (batch, *(n * b for n, b in zip(x.shape[1:], block)), *x.shape[1 + len(block) :])
    if any(sum(margin) > n for n, margin in zip(whole, margins)):
        raise ValueError(f"crops must fit inside the uncropped shape {whole}, but were {crops}")
    interior, shuffle = Window.inside(whole, margins), _batch_shuffle(whole, block)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return interior.cut(shuffle.to_space(x))

    def backward(_: None, g: jax.Array) -> tuple:
        return (shuffle.from_space(interior.embed(g)),)

    return apply(body, x, backward=backward)


@op("tensorflow:SpaceToDepth")
def space_to_depth(input: Operand, block_size: int, data_format: str = "NHWC") -> jax.Array:
    """Turns each square block of pixels into the channels of one pixel.

    The new channels run over (block row, block column, old channel) in both formats, unlike PyTorch's pixel shuffle.
    The gradient is `depth_to_space(g)`.

    Args:
        input: a batch of images, whose height and width are multiples of `block_size`.
        block_size: 2 or more.
        data_format: `"NHWC"` or `"NCHW"`. TensorFlow's `"NCHW_VECT_C"` is refused.

    >>> from gradlib import array
    >>> array.space_to_depth([[[[1], [2]], [[3], [4]]]], 2).tolist()
    [[[[1, 2, 3, 4]]]]
    """
    x, size = as_array("input", input), static_int("block_size", block_size, minimum=2)
    batch, height, width, channels = _image_sizes(x.shape, data_format)
    if height % size or width % size:
        raise ValueError(f"block_size must divide the height {height} and the width {width}, but was {size}")
    shuffle = _depth_shuffle(batch, height // size, width // size, channels, size, data_format)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return shuffle.from_space(x)

    def backward(_: None, g: jax.Array) -> tuple:
        return (shuffle.to_space(g),)

    return apply(body, x, backward=backward)


@op("tensorflow:DepthToSpace")
def depth_to_space(input: Operand, block_size: int, data_format: str = "NHWC") -> jax.Array:
    """The inverse of `space_to_depth`: spreads the channels of each pixel over a square block of pixels.

    The gradient is `space_to_depth(g)`. `"NCHW"` works on every device, where TensorFlow has no CPU kernel for it.

    >>> from gradlib import array
    >>> array.depth_to_space([[[[1, 2, 3, 4]]]], 2).tolist()
    [[[[1], [2]], [[3], [4]]]]
    """
    x, size = as_array("input", input), static_int("block_size", block_size, minimum=2)
    batch, height, width, channels = _image_sizes(x.shape, data_format)
    if channels % size**2:
        raise ValueError(f"the square of block_size must divide the {channels} channels, but block_size was {size}")
    shuffle = _depth_shuffle(batch, height, width, channels // size**2, size, data_format)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return shuffle.to_space(x)

    def backward(_: None, g: jax.Array) -> tuple:
        return (shuffle.from_space(g),)

    return apply(body, x, backward=backward)


@dataclass(frozen=True)
class _Shuffle:
    """Splits the axes of `space` into `factors`, puts those in `order`, and merges them into the shape `moved`."""

    space: Shape
    factors: Shape
    order: Shape
    moved: Shape

    def from_space(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.factors).transpose(self.order).reshape(self.moved)

    def to_space(self, x: jax.Array) -> jax.Array:
        factored = x.reshape([self.factors[axis] for axis in self.order])
        return factored.transpose(np.argsort(self.order).tolist()).reshape(self.space)


def _batch_shuffle(space: Shape, block: Shape) -> _Shuffle:
    counts, rest = [n // b for n, b in zip(space[1:], block)], space[1 + len(block) :]
    factors = (space[0], *(n for pair in zip(counts, block) for n in pair), *rest)
    end = 1 + 2 * len(block)
    order = (*range(2, end, 2), 0, *range(1, end, 2), *range(end, len(factors)))
    return _Shuffle(space, factors, order, (space[0] * math.prod(block), *counts, *rest))


def _depth_shuffle(batch: int, rows: int, columns: int, channels: int, size: int, data_format: str) -> _Shuffle:
    pixels, blocks, depth = (rows * size, columns * size), (rows, size, columns, size), channels * size**2
    if data_format == "NHWC":
        order = (0, 1, 3, 2, 4, 5)
        return _Shuffle((batch, *pixels, channels), (batch, *blocks, channels), order, (batch, rows, columns, depth))
    order = (0, 3, 5, 1, 2, 4)
    return _Shuffle((batch, channels, *pixels), (batch, channels, *blocks), order, (batch, depth, rows, columns))


def _block_and_margins(
    shape: Shape, block_shape: int | Sequence[int], name: str, margins: Sequence[Sequence[int]]
) -> tuple[Shape, list[Shape]]:
    """The block, and one margin for every axis of `shape`."""
    lengths = [block_shape] * 2 if is_single("block_shape", block_shape) else block_shape
    block = static_ints("block_shape", lengths, minimum=1)
    if len(shape) <= len(block):
        raise ValueError(f"input must have a batch axis and {len(block)} spatial axes, but had shape {shape}")
    return block, [(0, 0), *pairs_per_axis(name, margins, len(block)), *[(0, 0)] * (len(shape) - len(block) - 1)]


def _image_sizes(shape: Shape, data_format: str) -> Shape:
    """The batch, height, width and channels."""
    one_of("data_format", data_format, ("NHWC", "NCHW"))
    if len(shape) != 4:
        raise ValueError(f"input must have the 4 axes {data_format}, but had shape {shape}")
    return tuple(shape[data_format.index(letter)] for letter in "NHWC")
