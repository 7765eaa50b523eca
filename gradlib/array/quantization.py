"""Simulated quantization, and the masks that fake quantization puts on a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradlib._core import apply, op
from gradlib._core.arguments import is_traced, one_of, static, static_axis, static_int
from gradlib._core.compiling import report_fault
from gradlib.array._operands import Operand, Shape, as_dtype, as_floats, spoiled, static_flag


@op(
    "tensorflow:QuantizeAndDequantizeV2",
    "tensorflow:QuantizeAndDequantizeV3",
    "tensorflow:QuantizeAndDequantize",
    checks_values=True,
)
def quantize_and_dequantize(
    input: Operand,
    input_min: Operand,
    input_max: Operand,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int | None = None,
) -> jax.Array:
    """Rounds `input` to `2**num_bits` even levels, one of them 0, at the largest scale that keeps the range inside.

    The gradient is straight-through by convention: `g`, even where the input was clipped, though the true slope is 0.
    The range gets zeros. TensorFlow's V4 op, which masks clipped elements, is a different op.

    Args:
        input: real floats.
        input_min: the low end of the range: a scalar, or with `axis` a vector along it.
        input_max: the high end, likewise. If a range that is given and traced is upside down, the result is NaN.
        signed_input: whether the levels start at `-2**(num_bits - 1)` or at 0.
        num_bits: the width of the integer type that is simulated.
        range_given: if true, `input` is clipped to the levels. If false, the range is that of the data.
        round_mode: `"HALF_TO_EVEN"`, or `"HALF_UP"`, which makes -2 of -2.5.
        narrow_range: leaves out the lowest signed level.
        axis: gives each slice along it a range of its own. -1 is the last axis, where TensorFlow's raw ops mean none.

    >>> from gradlib import array
    >>> array.quantize_and_dequantize([0.3, 2.0], -1, 0.75, num_bits=3, range_given=True).tolist()
    [0.25, 0.75]
    """
    x = as_floats("input", input)
    signed, narrow = static_flag("signed_input", signed_input), static_flag("narrow_range", narrow_range)
    range_given = static_flag("range_given", range_given)
    one_of("round_mode", round_mode, ("HALF_TO_EVEN", "HALF_UP"))
    bits = _num_bits(num_bits, 1, 61 if signed else 62)
    bottom, top = (-(2.0 ** (bits - 1)) + narrow, 2.0 ** (bits - 1) - 1) if signed else (0.0, 2.0**bits - 1)
    axis = None if axis is None else static_axis("axis", axis, x.ndim)
    others = tuple(i for i in range(x.ndim) if i != axis)
    shapes: list[Shape] = [()] if axis is None else [(), (x.shape[axis],)]
    low, high, is_bad = _range("input_min", input_min, "input_max", input_max, shapes, x, ordered=range_given)

    @jax.custom_vjp
    def body(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        wide = x.astype(low.dtype)
        if not range_given:
            low, high = wide.min(others, initial=np.inf), wide.max(others, initial=-np.inf)
        largest = jnp.finfo(wide.dtype).max
        low_fit, high_fit = (jnp.where(fit > 0, fit, largest) for fit in (bottom / low, top / high))
        scale = jnp.minimum(jnp.minimum(low_fit, high_fit), largest)
        scale = jnp.expand_dims(scale, others) if scale.ndim else scale
        scaled = jnp.clip(wide * scale, bottom, top) if range_given else wide * scale
        level = jnp.round(scaled) if round_mode == "HALF_TO_EVEN" else jnp.floor(scaled + 0.5)
        # Levels too fine for the float type change nothing, but the arithmetic would overflow.
        too_fine = jnp.isinf(scaled) | ((scale == largest) & (not range_given))
        return jnp.where(too_fine, wide, level / scale).astype(x.dtype)

    def backward(_: None, g: jax.Array) -> tuple:
        return g, None, None

    return spoiled(apply(body, x, low, high, backward=backward, overrules_body=True), is_bad)


@op("tensorflow:FakeQuantWithMinMaxArgsGradient")
def fake_quant_with_min_max_args_gradient(
    gradients: Operand,
    inputs: Operand,
    min: float = -6,
    max: float = 6,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> jax.Array:
    """`gradients` where `inputs` lies in the static range from `min` to `max`, ends included, and 0 elsewhere.

    The range is first shifted so that one of its `2**num_bits` even levels (one fewer with `narrow_range`) is 0.
    `gradients` gets `g` under the same mask, and `inputs` gets zeros. TensorFlow gives no gradient, and takes only
    float32.

    >>> from gradlib import array
    >>> array.fake_quant_with_min_max_args_gradient([1.0, 2.0], [0.0, 7.0]).tolist()
    [1.0, 0.0]
    """
    values, x = _gradients_and_inputs(gradients, inputs)
    low, high, _ = _range("min", static("min", min), "max", static("max", max), [()], x)
    if not min < max:
        raise ValueError(f"min must be below max, but they were {min} and {max}")
    low, high = _nudged(low, high, num_bits, narrow_range)

    @jax.custom_vjp
    def body(values: jax.Array, inside: jax.Array) -> jax.Array:
        return jnp.where(inside, values, 0)

    def forward(out: jax.Array, values: jax.Array, inside: jax.Array) -> jax.Array:
        return inside

    def backward(inside: jax.Array, g: jax.Array) -> tuple:
        return jnp.where(inside, g, 0), None

    return apply(body, values, (low <= x) & (x <= high), forward=forward, backward=backward)


@op("tensorflow:FakeQuantWithMinMaxVarsGradient", checks_values=True)
def fake_quant_with_min_max_vars_gradient(
    gradients: Operand, inputs: Operand, min: Operand, max: Operand, num_bits: int = 8, narrow_range: bool = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`fake_quant_with_min_max_args_gradient` for a scalar `min` and `max` that may be traced.

    If both are 0, everything passes. A traced `min` above `max` gives NaN. Each element of `gradients` gets the
    cotangent of the result that it went into, and the other arguments get zeros. TensorFlow gives no gradient, and
    takes only float32.

    Returns:
        The masked `gradients`, their sum where `inputs` is below the range, and their sum where it is above.

    >>> from gradlib import array
    >>> [y.tolist() for y in array.fake_quant_with_min_max_vars_gradient([1.0, 2.0], [0.0, 7.0], -6, 6)]
    [[1.0, 0.0], 0.0, 2.0]
    """
    values, x = _gradients_and_inputs(gradients, inputs)
    return _sort_by_range(values, x, *_range("min", min, "max", max, [()], x), num_bits, narrow_range)


@op("tensorflow:FakeQuantWithMinMaxVarsPerChannelGradient", checks_values=True)
def fake_quant_with_min_max_vars_per_channel_gradient(
    gradients: Operand, inputs: Operand, min: Operand, max: Operand, num_bits: int = 8, narrow_range: bool = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`fake_quant_with_min_max_vars_gradient` with `min`, `max` and both sums as vectors over the last axis.

    Each element of `gradients` gets the cotangent of the result that it went into, and the other arguments get zeros.
    TensorFlow gives no gradient, and takes only float32.

    >>> from gradlib import array
    >>> results = array.fake_quant_with_min_max_vars_per_channel_gradient([1.0, 2.0], [7.0, 7.0], [0, 0], [9, 6])
    >>> [y.tolist() for y in results]
    [[1.0, 0.0], [0.0, 0.0], [0.0, 2.0]]
    """
    values, x = _gradients_and_inputs(gradients, inputs)
    if x.ndim == 0:
        raise ValueError("inputs must have a last axis of channels, but was a scalar")
    return _sort_by_range(values, x, *_range("min", min, "max", max, [x.shape[-1:]], x), num_bits, narrow_range)


def _sort_by_range(
    values: jax.Array,
    x: jax.Array,
    low: jax.Array,
    high: jax.Array,
    is_bad: jax.Array | None,
    num_bits: int,
    narrow_range: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    summed = tuple(range(x.ndim - low.ndim))
    unset = (low == 0) & (high == 0)
    unset, low, high = (jnp.expand_dims(a, summed) for a in (unset, *_nudged(low, high, num_bits, narrow_range)))
    masks = unset | ((low <= x) & (x <= high)), ~unset & (x < low), ~unset & (x > high)

    @jax.custom_vjp
    def body(values: jax.Array, masks: tuple) -> tuple:
        inside, below, above = (jnp.where(mask, values, 0) for mask in masks)
        return inside, below.sum(summed), above.sum(summed)

    def forward(out: tuple, values: jax.Array, masks: tuple) -> tuple:
        return masks

    def backward(masks: tuple, g: tuple) -> tuple:
        inside, below, above = (jnp.where(mask, part, 0) for mask, part in zip(masks, g))
        return inside + below + above, None

    return jax.tree.map(lambda y: spoiled(y, is_bad), apply(body, values, masks, forward=forward, backward=backward))


def _nudged(low: jax.Array, high: jax.Array, num_bits: int, narrow_range: bool) -> tuple[jax.Array, jax.Array]:
    """The range, shifted so that 0 is one of its levels."""
    bottom, top = int(static_flag("narrow_range", narrow_range)), 2 ** _num_bits(num_bits, 2, 16) - 1
    # A symmetric range puts 0 halfway between two levels, so the last bit of `step` decides which it gets. The
    # barrier keeps XLA from multiplying by the reciprocal under `jit`, which would sometimes decide otherwise.
    step = (high - low) / lax.optimization_barrier(jnp.full(low.shape, top - bottom, low.dtype))
    zero = jnp.floor(jnp.clip(bottom - low / lax.optimization_barrier(step), bottom, top) + 0.5)
    return (bottom - zero) * step, (top - zero) * step


def _gradients_and_inputs(gradients: Operand, inputs: Operand) -> tuple[jax.Array, jax.Array]:
    values, x = as_floats("gradients", gradients), as_floats("inputs", inputs)
    if values.shape != x.shape:
        raise ValueError(f"gradients must have the shape of inputs, {x.shape}, but had {values.shape}")
    return values, x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _range(
    low_name: str, low: Operand, high_name: str, high: Operand, shapes: list[Shape], x: jax.Array, ordered: bool = True
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The two ends of a range as constants, in the precision of `x` but at least float32.

    Traced ends cannot be refused, so for those it also says whether they are out of order.
    """
    ends = []
    for name, value in ((low_name, low), (high_name, high)):
        end = as_dtype(name, value, jnp.promote_types(x.dtype, jnp.float32))
        if end.shape not in shapes:
            raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, but had {end.shape}")
        ends.append(lax.stop_gradient(end))
    known = not is_traced((low, high))
    if ordered:  # ends that are equal after their cast may have been in the wrong order
        report_fault(lambda: ends[0] == ends[1])
    if ordered and known and not np.all(np.asarray(low) <= np.asarray(high)):
        raise ValueError(f"{low_name} must not be above {high_name}, but they were {low} and {high}")
    return ends[0], ends[1], ~jnp.all(ends[0] <= ends[1]) if ordered and not known else None


def _num_bits(value: int, fewest: int, most: int) -> int:
    bits = static_int("num_bits", value)
    if not fewest <= bits <= most:
        raise ValueError(f"num_bits must lie in [{fewest}, {most}], but was {bits}")
    return bits
