"""Turns NumPy arrays into TensorBoard's `Summary.Value` records, each given as a dict of its fields."""

import io
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

Record = dict[str, Any]

IMAGES_PER_ROW = 8
OVERSHOOT = 0.1  # of an image in [0, 1], as rounding and resampling leave it
MAX_BUCKETS = 90
MOST_SHOWN = 32
STRING_CODE = 7
# The file format's numbers for dtypes. tensorboardX has no names for the last two.
DTYPE_CODES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "complex64": 8, "int64": 9, "bool": 10,
    "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22, "uint64": 23,
}  # fmt: skip


def scalar(tag: str, x: np.ndarray) -> list[Record]:
    """The one element of `x`."""
    return [{"tag": tag, "simple_value": float(x.item())}]


def tensor(tag: str, x: np.ndarray) -> list[Record]:
    """All of `x` as numbers, and a corner of it as text, which a dashboard can show."""
    x = _widened(x)
    shown = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])[:MOST_SHOWN, :MOST_SHOWN]
    text = {"dtype": STRING_CODE, "tensor_shape": _shape(shown), "string_val": [str(v).encode() for v in shown.ravel()]}
    fields = {
        "dtype": DTYPE_CODES[x.dtype.name],
        "tensor_shape": _shape(x),
        "tensor_content": x.astype(x.dtype.newbyteorder("<"), copy=False).tobytes(),
    }
    # TensorBoard drops a record that names no plugin.
    as_numbers = {"plugin_data": {"plugin_name": "tensors"}}
    as_text = {"plugin_data": {"plugin_name": "text"}}
    return [
        {"tag": tag, "tensor": fields, "metadata": as_numbers},
        {"tag": f"{tag}/text", "tensor": text, "metadata": as_text},
    ]


def histogram(tag: str, x: np.ndarray) -> list[Record]:
    """Equal buckets of the finite values of `x`, and a scalar that counts each other kind of value in it."""
    x = x.astype(np.float64).ravel()
    finite = x[np.isfinite(x)]
    low, high = _range(finite)
    left, right = (low - 0.5, high + 0.5) if low == high else (low, high)
    count = _bucket_count(finite.size)
    # Not np.histogram, which refuses a range too narrow or too wide for float64. Halves keep the width finite.
    limits = np.minimum(2 * np.linspace(left / 2, right / 2, count + 1)[1:], right)
    with np.errstate(over="ignore", invalid="ignore"):
        fields = {"min": low, "max": high, "num": finite.size, "sum": finite.sum(), "sum_squares": (finite**2).sum()}
    fields["bucket_limit"] = limits.tolist()
    fields["bucket"] = np.bincount(np.searchsorted(limits[:-1], finite, side="right"), minlength=count).tolist()
    others = {"nan": np.isnan(x).sum(), "posinf": np.isposinf(x).sum(), "neginf": np.isneginf(x).sum()}
    counts = [{"tag": f"{tag}/{kind}", "simple_value": float(n)} for kind, n in others.items() if n]
    return [{"tag": tag, "histo": fields}, *counts]


def image(tag: str, x: np.ndarray, channel_axis: int) -> list[Record]:
    """One RGB PNG of the batch `x`. What the last row lacks is black."""
    from PIL import Image

    pixels = _pixels(np.moveaxis(x, channel_axis, -1))
    count, height, width, _ = pixels.shape
    columns = min(count, IMAGES_PER_ROW)
    rows = -(-count // columns)
    cells = np.zeros((rows * columns, height, width, 3), np.uint8)
    cells[:count] = pixels
    canvas = cells.reshape(rows, columns, height, width, 3).swapaxes(1, 2).reshape(rows * height, columns * width, 3)
    png = io.BytesIO()
    Image.fromarray(canvas).save(png, format="PNG")
    fields = {"height": len(canvas), "width": canvas.shape[1], "colorspace": 3, "encoded_image_string": png.getvalue()}
    return [{"tag": tag, "image": fields}]


def _shape(x: np.ndarray) -> Record:
    return {"dim": [{"size": length} for length in x.shape]}


def _bucket_count(values: int) -> int:
    if values <= 10:
        return 1 if values == 0 else 2 if values <= 5 else 3
    return values // 10 + 1 if values <= 880 else MAX_BUCKETS


def _pixels(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.uint8:
        return x
    x = _widened(x)
    low, high = _range(x[np.isfinite(x)])
    if low >= -OVERSHOOT and high <= 1 + OVERSHOOT:
        # In float32, 255 * (k / 255) comes back to k. Widened first, it can fall short and be truncated to k - 1.
        levels = 255 * x.astype(np.promote_types(x.dtype, np.float32)).clip(0, 1)
    else:
        shrink = 2.0**-10  # exact, and keeps the widest range from overflowing
        levels = (x.astype(np.float64) * shrink - low * shrink) * 255 / (high * shrink - low * shrink + shrink)
    return np.nan_to_num(levels, nan=0, posinf=255, neginf=0).astype(np.uint8)


def _range(finite: np.ndarray) -> tuple[float, float]:
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _widened(x: np.ndarray) -> np.ndarray:
    """`x` in a dtype that NumPy and the file format both have."""
    if x.dtype.name in DTYPE_CODES:
        return x
    return x.astype(np.int8 if jnp.issubdtype(x.dtype, jnp.integer) else np.float32)
