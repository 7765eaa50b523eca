"""The four summary ops. Each checks its arguments while tracing, and writes whenever it is executed."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import as_array, one_of
from gradlib.debug import _records, _writer
from gradlib.debug._host import send_to_host, text


@op("mindspore:ScalarSummary")
def scalar_summary(tag: str, x: ArrayLike, *, step: ArrayLike | None = None) -> jax.Array:
    """Writes the one element of `x` to the open `SummaryWriter`, as a float32 scalar.

    Every execution is written exactly once, whether or not the result is used; MindSpore keeps only the last value of
    each step. With no writer open nothing is written. Under `vmap`, lane `i` is written as `tag/i`.

    Args:
        tag: any text that is not empty.
        x: a real array of one element.
        step: an integer, which may be traced. None means the writer's step. Inside `scan`, pass the loop counter.

    Returns:
        A float32 zero, which gives `x` a zero gradient.

    >>> import gradlib, jax
    >>> def loss(x):
    ...     gradlib.debug.scalar_summary("loss", x**2, step=0)
    ...     return x**2
    >>> jax.grad(loss)(3.0).item()
    6.0
    """
    x = _real(x)
    if x.size != 1:
        raise ValueError(f"x must have one element, but had shape {x.shape}")
    return _summarize(_records.scalar, tag, x, step)


@op("mindspore:TensorSummary")
def tensor_summary(tag: str, x: ArrayLike, *, step: ArrayLike | None = None) -> jax.Array:
    """Writes the dtype, the shape and all values of `x` to the open `SummaryWriter`.

    No dashboard shows a numeric tensor. So up to 32 by 32 entries are also written as `tag/text`, a table for
    TensorBoard's Text dashboard.

    `x` has one axis or more. Dtypes that NumPy lacks, such as bfloat16, are widened. `tag`, `step` and the result, a
    float32 zero that gives `x` a zero gradient, are as for `scalar_summary`.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.debug.tensor_summary("weights", jnp.eye(2)).item()
    0.0
    """
    return _summarize(_records.tensor, tag, _with_axes(as_array("x", x)), step)


@op("mindspore:HistogramSummary")
def histogram_summary(tag: str, x: ArrayLike, *, step: ArrayLike | None = None) -> jax.Array:
    """Writes a histogram of the finite values of `x` to the open `SummaryWriter`.

    `x` is real, with one axis or more. The buckets are MindSpore's: of equal width, about one for ten values and 90 at
    most. TensorBoard's histograms have no place for NaN and infinities, so those that occur are counted in the scalars
    `tag/nan`, `tag/posinf` and `tag/neginf`. `tag`, `step` and the result, a float32 zero that gives `x` a zero
    gradient, are as for `scalar_summary`.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.debug.histogram_summary("activations", jnp.linspace(0, 1, 100)).item()
    0.0
    """
    return _summarize(_records.histogram, tag, _with_axes(_real(x)), step)


@op("mindspore:ImageSummary")
def image_summary(tag: str, x: ArrayLike, *, step: ArrayLike | None = None, layout: str = "NCHW") -> jax.Array:
    """Writes a batch of images to the open `SummaryWriter` as one RGB picture, in rows of at most eight.

    `x` has 1 or 3 channels, in the `layout` `"NCHW"` (MindSpore's only one) or `"NHWC"`. uint8 is written as it is.
    Other values are multiplied by 255 and clipped if all lie within 0.1 of [0, 1], and otherwise become
    `(x - min) * 255 / (max - min + 1)`. NaN and -inf are black and +inf is white. `tag`, `step` and the result, a
    float32 zero that gives `x` a zero gradient, are as for `scalar_summary`.

    >>> import gradlib, jax.numpy as jnp
    >>> gradlib.debug.image_summary("inputs", jnp.zeros((4, 28, 28, 1)), layout="NHWC").item()
    0.0
    """
    x, channel_axis = _real(x), one_of("layout", layout, ("NCHW", "NHWC")).index("C")
    if x.ndim != 4 or x.size == 0 or x.shape[channel_axis] not in (1, 3):
        raise ValueError(f"x must be a non-empty [{', '.join(layout)}] array with C = 1 or 3, but had shape {x.shape}")
    return _summarize(functools.partial(_records.image, channel_axis=channel_axis), tag, x, step)


def _summarize(encode: Callable[[str, np.ndarray], list[Any]], tag: str, x: jax.Array, step: Any) -> jax.Array:
    _check_tag(tag)
    if jnp.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"x must hold numbers, but held {x.dtype}")
    rank, step_is_traced = x.ndim, isinstance(step, jax.core.Tracer)
    if step_is_traced:
        _writer.check_step_type(step)
    # A known step stays in Python, where it has 64 bits even if JAX does not.
    known_step = None if step is None or step_is_traced else _writer.checked_step(step)

    def write(values: np.ndarray, steps: np.ndarray | None = None) -> None:
        with _writer.current() as writer:  # found now, because jit keeps a trace for longer than a writer is open
            if writer is not None:
                for lane in np.ndindex(values.shape[: values.ndim - rank]):
                    records = encode("/".join([tag, *map(str, lane)]), values[(*lane, ...)])
                    writer._write(records, known_step if steps is None else operator.index(steps[lane]))

    send_to_host(write, [x, step] if step_is_traced else [x])

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.zeros((), jnp.float32)

    def backward(_: None, g: jax.Array) -> tuple[None]:
        return (None,)

    return apply(body, jax.lax.stop_gradient(x), backward=backward)


def _check_tag(tag: str) -> None:
    if not text("tag", tag):
        raise ValueError("tag must not be empty")
    try:
        tag.encode()
    except UnicodeEncodeError:
        raise ValueError(f"tag must be text that UTF-8 can hold, but was {tag!r}") from None


def _real(x: ArrayLike) -> jax.Array:
    x = as_array("x", x)
    if jnp.iscomplexobj(x):
        raise TypeError(f"x must be real, but was {x.dtype}; only tensor_summary takes complex numbers")
    return x


def _with_axes(x: jax.Array) -> jax.Array:
    if x.ndim == 0:
        raise ValueError("x must have one axis or more, but had shape (); use scalar_summary")
    return x
