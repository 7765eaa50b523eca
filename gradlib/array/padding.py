"""Padding with a constant or with a mirror image."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradlib._core import apply, op
from gradlib._core.arguments import one_of
from gradlib.array._operands import Operand, Shape, alike, as_array, pairs_per_axis, require_scalar
from gradlib.array._windows import Window

# How many elements at the edge a mirror image leaves out.
_SKIPPED = {"REFLECT": 1, "SYMMETRIC": 0}


@op("tensorflow:Pad", "tensorflow:PadV2", "tensorflow:MirrorPad", "tensor_stream:pad")
def pad(
    tensor: Operand, paddings: Sequence[Sequence[int]], mode: str = "CONSTANT", constant_values: Operand = 0
) -> jax.Array:
    """Pads `tensor` with a constant or with its mirror image.

    With a constant, `tensor` gets the interior of `g` and `constant_values` the sum of its border, where TensorFlow
    gives nothing. With a mirror image the gradient is `mirror_pad_grad(g)`. tensor_stream passes `g` on uncut.

    Args:
        tensor: the array to pad.
        paddings: one `[before, after]` for each axis, none negative.
        mode: `"CONSTANT"`; `"REFLECT"`, which skips the edge element and pads an axis of `n` by at most `n - 1`; or
            `"SYMMETRIC"`, which repeats it and pads by at most `n`. Case is ignored.
        constant_values: a scalar, used by `"CONSTANT"` alone.

    >>> from gradlib import array
    >>> array.pad([1, 2, 3], [[2, 1]], "REFLECT").tolist()
    [3, 2, 1, 2, 3, 2]
    """
    x, constant = alike(tensor=tensor, constant_values=constant_values)
    require_scalar("constant_values", constant)
    margins, mode = pairs_per_axis("paddings", paddings, x.ndim), _mode(mode, ("CONSTANT", *_SKIPPED))
    if mode != "CONSTANT":
        return _mirror_pad(x, margins, mode)
    interior = Window.inside([n + sum(margin) for n, margin in zip(x.shape, margins)], margins)
    constant_moves = isinstance(constant_values, jax.core.Tracer)

    @jax.custom_vjp
    def body(x: jax.Array, constant: jax.Array) -> jax.Array:
        return interior.embed(x, constant)

    def backward(_: None, g: jax.Array) -> tuple:
        return interior.cut(g), _border_sum(g, margins) if constant_moves and margins else None

    return apply(body, x, constant, backward=backward)


@op("tensorflow:MirrorPadGrad")
def mirror_pad_grad(input: Operand, paddings: Sequence[Sequence[int]], mode: str) -> jax.Array:
    """Cuts the border `paddings` off `input`, and adds each of its elements onto the one that it mirrors.

    This is the transpose of `pad` in the modes `"REFLECT"` and `"SYMMETRIC"`, so the gradient mirror-pads `g`.

    >>> from gradlib import array
    >>> array.mirror_pad_grad([10, 1, 2, 3], [[1, 0]], "REFLECT").tolist()
    [1, 12, 3]
    """
    x = as_array("input", input)
    margins, mode = pairs_per_axis("paddings", paddings, x.ndim), _mode(mode, tuple(_SKIPPED))
    if any(sum(margin) > n for n, margin in zip(x.shape, margins)):
        raise ValueError(f"paddings must fit inside the padded shape {x.shape}, but were {paddings}")
    skipped = _mirror_skip(Window.inside(x.shape, margins).shape, margins, mode)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return _fold(x, margins, skipped)

    def backward(_: None, g: jax.Array) -> tuple:
        return (_unfold(g, margins, skipped),)

    return apply(body, x, backward=backward)


def _mirror_pad(x: jax.Array, margins: Sequence[Shape], mode: str) -> jax.Array:
    skipped = _mirror_skip(x.shape, margins, mode)

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return _unfold(x, margins, skipped)

    def backward(_: None, g: jax.Array) -> tuple:
        return (_fold(g, margins, skipped),)

    return apply(body, x, backward=backward)


def _unfold(x: jax.Array, margins: Sequence[Shape], skipped: int) -> jax.Array:
    for axis, (before, after) in enumerate(margins):
        if before or after:
            end = x.shape[axis] - skipped
            head = lax.slice_in_dim(x, skipped, skipped + before, axis=axis)
            tail = lax.slice_in_dim(x, end - after, end, axis=axis)
            x = lax.concatenate([lax.rev(head, [axis]), x, lax.rev(tail, [axis])], axis)
    return x


def _fold(x: jax.Array, margins: Sequence[Shape], skipped: int) -> jax.Array:
    for axis, (before, after) in enumerate(margins):
        if before or after:
            n = x.shape[axis] - before - after
            head, x, tail = lax.split(x, [before, n, after], axis)
            for border, start in ((head, skipped), (tail, n - skipped - after)):
                widths = [(0, 0)] * x.ndim
                widths[axis] = start, n - start - border.shape[axis]
                x = x + jnp.pad(lax.rev(border, [axis]), widths)
    return x


def _border_sum(g: jax.Array, margins: Sequence[Shape]) -> jax.Array:
    """Adds up the border slab by slab: the total less the interior would cancel, and turn inf into NaN."""
    sums = []
    for axis, (before, after) in enumerate(margins):
        head, g, tail = lax.split(g, [before, g.shape[axis] - before - after, after], axis)
        sums += [head.sum(), tail.sum()]
    return jnp.stack(sums).sum()


def _mirror_skip(shape: Shape, margins: Sequence[Shape], mode: str) -> int:
    limits = [max(n - _SKIPPED[mode], 0) for n in shape]
    if any(max(margin) > limit for margin, limit in zip(margins, limits)):
        raise ValueError(
            f"paddings must be at most {limits} to mirror shape {shape} in mode {mode}, but were {margins}"
        )
    return _SKIPPED[mode]


def _mode(mode: str, choices: Sequence[str]) -> str:
    return one_of("mode", mode.upper() if isinstance(mode, str) else mode, choices)
