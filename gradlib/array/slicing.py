"""Reading and writing slices with static bounds."""

import builtins
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradlib._core import apply, op
from gradlib._core.arguments import static_int, static_ints
from gradlib.array._operands import Operand, Shape, alike, as_array, per_axis, require_broadcast
from gradlib.array._windows import AxisRange, Window

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@op("tensorflow:Slice")
def slice(input_: Operand, begin: Sequence[int], size: Sequence[int]) -> jax.Array:
    """The box of `size` that starts at `begin`. A size of -1 runs to the end of its axis.

    The gradient pads `g` with zeros. A box that does not fit is an error; `lax.dynamic_slice` would shift it.

    >>> from gradlib import array
    >>> array.slice([[1, 2, 3], [4, 5, 6]], [1, 1], [1, -1]).tolist()
    [[5, 6]]
    """
    x = as_array("input_", input_)
    starts, sizes = per_axis("begin", begin, x.ndim, minimum=0), per_axis("size", size, x.ndim, minimum=-1)
    runs = [AxisRange(start, n - start if length == -1 else length) for start, length, n in zip(starts, sizes, x.shape)]
    if any(run.first > n or run.first + run.length > n for run, n in zip(runs, x.shape)):
        raise ValueError(f"begin and size must stay inside shape {x.shape}, but were {list(starts)} and {list(sizes)}")
    return _cut(x, Window.of(x.shape, runs))


@op("tensorflow:StridedSlice")
def strided_slice(
    input_: Operand,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> jax.Array:
    """A NumPy basic index, spelled as three lists and five bit masks.

    Entry `i` of the lists and bit `i` of the masks make one item of the index. The first that applies wins: `...`,
    `None`, the integer `begin[i]`, and else the slice `begin[i]:end[i]:strides[i]`, which clamps as in Python. The
    gradient writes `g` into zeros.

    Args:
        input_: the array to index.
        begin: where each slice starts.
        end: where each slice stops.
        strides: each slice's step, never 0. None means steps of 1.
        begin_mask: the slices whose start is left open.
        end_mask: the slices whose end is left open.
        ellipsis_mask: the item, at most one, that is `...`.
        new_axis_mask: the items that are `None`.
        shrink_axis_mask: the items that are integers. They may be negative, but must be in range and have a positive
            stride.

    >>> from gradlib import array
    >>> x = [[1, 2, 3], [4, 5, 6]]
    >>> array.strided_slice(x, [1, -1], [0, 0], [1, -2], end_mask=0b10, shrink_axis_mask=0b01).tolist()  # x[1, -1::-2]
    [6, 4]
    """
    x = as_array("input_", input_)
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return _cut(x, _strided_window(x.shape, begin, end, strides, masks))


@op("tensorflow:StridedSliceGrad")
def strided_slice_grad(
    shape: Sequence[int],
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None,
    dy: Operand,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> jax.Array:
    """Zeros of `shape`, with `dy` written into the slice that `strided_slice` would read.

    The gradient is that slice of `g`.

    >>> from gradlib import array
    >>> array.strided_slice_grad([5], [1], [5], [2], [7, 8]).tolist()
    [0, 7, 0, 8, 0]
    """
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    window = _strided_window(static_ints("shape", shape, minimum=0), begin, end, strides, masks)
    part = as_array("dy", dy)
    if part.shape != window.shape:
        raise ValueError(f"dy must have the shape of the slice, {window.shape}, but had {part.shape}")

    @jax.custom_vjp
    def body(part: jax.Array) -> jax.Array:
        return window.embed(part)

    def backward(_: None, g: jax.Array) -> tuple:
        return (window.cut(g),)

    return apply(body, part, backward=backward)


@op("tensorflow:TensorStridedSliceUpdate")
def tensor_strided_slice_update(
    input: Operand,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None,
    value: Operand,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> jax.Array:
    """`input`, with `value` broadcast into the slice that `strided_slice` would read.

    `input` gets `g` with the slice zeroed. `value` gets the slice of `g`, summed back to its own shape.

    >>> from gradlib import array
    >>> array.tensor_strided_slice_update([1, 2, 3, 4], [0], [4], [2], 9).tolist()
    [9, 2, 9, 4]
    """
    x, part = alike(input=input, value=value)
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    window = _strided_window(x.shape, begin, end, strides, masks)
    require_broadcast("value", part.shape, window.shape)

    @jax.custom_vjp
    def body(x: jax.Array, part: jax.Array) -> jax.Array:
        return window.replace(x, part)

    def backward(_: None, g: jax.Array) -> tuple:
        return window.replace(g, jnp.zeros((), g.dtype)), window.cut(g)

    return apply(body, x, part, backward=backward)


def _cut(x: jax.Array, window: Window) -> jax.Array:
    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return window.cut(x)

    def backward(_: None, g: jax.Array) -> tuple:
        return (window.embed(g),)

    return apply(body, x, backward=backward)


def _strided_window(
    whole: Shape, begin: Sequence[int], end: Sequence[int], strides: Sequence[int] | None, masks: Sequence[int]
) -> Window:
    items = _index_items(begin, end, strides, masks)
    used = sum(item is not None and item is not ... for item in items)
    if used > len(whole):
        raise ValueError(f"begin and end must index at most the {len(whole)} axes of shape {whole}, but indexed {used}")
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [builtins.slice(None)] * (len(whole) - used)

    runs: list[AxisRange] = []
    shape = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        n = whole[len(runs)]
        if isinstance(item, builtins.slice):
            runs.append(AxisRange.of(item, n))
            shape.append(runs[-1].length)
        elif -n <= item < n:
            runs.append(AxisRange(item + n if item < 0 else item, 1))
        else:
            raise ValueError(f"begin must lie in [{-n}, {n}) where it shrinks axis {len(runs)}, but was {item}")
    return Window(whole, tuple(runs), tuple(shape))


def _index_items(begin: Sequence[int], end: Sequence[int], strides: Sequence[int] | None, masks: Sequence[int]) -> list:
    """The NumPy index that the lists and masks spell."""
    starts, stops = static_ints("begin", begin), static_ints("end", end)
    steps = (1,) * len(starts) if strides is None else static_ints("strides", strides)
    if not len(starts) == len(stops) == len(steps):
        raise ValueError(f"begin, end and strides must be equally long, but were {begin}, {end} and {strides}")
    if 0 in steps:
        raise ValueError(f"strides must not hold 0, but was {list(steps)}")
    bits = [static_int(name, mask) for name, mask in zip(_MASKS, masks, strict=True)]
    if bits[2] & (bits[2] - 1):
        raise ValueError(f"ellipsis_mask must have at most one bit set, but was {bits[2]:#b}")

    items: list = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps)):
        open_start, open_stop, ellipsis, new_axis, shrink = (mask >> i & 1 for mask in bits)
        if ellipsis or new_axis:
            items.append(... if ellipsis else None)
        elif not shrink:
            items.append(builtins.slice(None if open_start else start, None if open_stop else stop, step))
        elif step > 0:
            items.append(start)
        else:
            raise ValueError(f"strides[{i}] must be positive where an axis shrinks, but was {step}")
    return items
