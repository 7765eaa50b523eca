"""Diagonals and bands."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradlib._core import apply, op
from gradlib._core.arguments import static_int
from gradlib.array._bands import Band, band_limits
from gradlib.array._operands import Operand, alike, as_array, require_scalar


@op("tensorflow:Diag")
def diag(diagonal: Operand) -> jax.Array:
    """Turns an array of shape `S` into one of shape `S + S` that is zero off its diagonal.

    The gradient is `diag_part(g)`. This is neither batched, as `matrix_diag` is, nor `jnp.diag`.

    >>> from gradlib import array
    >>> array.diag([1, 2]).tolist()
    [[1, 0], [0, 2]]
    """

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return _onto_diagonal(x)

    def backward(_: None, g: jax.Array) -> tuple:
        return (_from_diagonal(g),)

    return apply(body, as_array("diagonal", diagonal, min_rank=1), backward=backward)


@op("tensorflow:DiagPart")
def diag_part(input: Operand) -> jax.Array:
    """The diagonal, of shape `S`, of an array of shape `S + S`.

    The gradient is `diag(g)`.

    >>> from gradlib import array
    >>> array.diag_part([[1, 2], [3, 4]]).tolist()
    [1, 4]
    """
    x = as_array("input", input, min_rank=2)
    if x.shape != 2 * x.shape[: x.ndim // 2]:
        raise ValueError(f"input must have a shape whose two halves are equal, but had {x.shape}")

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return _from_diagonal(x)

    def backward(_: None, g: jax.Array) -> tuple:
        return (_onto_diagonal(g),)

    return apply(body, x, backward=backward)


@op("tensorflow:MatrixDiagV3", "tensorflow:MatrixDiagV2", "tensorflow:MatrixDiag")
def matrix_diag(
    diagonal: Operand,
    k: int | Sequence[int] = 0,
    num_rows: int = -1,
    num_cols: int = -1,
    padding_value: Operand = 0,
    align: str = "RIGHT_LEFT",
) -> jax.Array:
    """Matrices with the given diagonals, and `padding_value` elsewhere.

    `diagonal` gets the band of `g`, with 0 in unused slots. `padding_value` gets the sum of `g` off the band, where
    TensorFlow gives it nothing. TensorFlow's V2 op is `align="LEFT_LEFT"`, though its gradient aligns otherwise.

    Args:
        diagonal: `[..., L]` for one diagonal, or `[..., high - low + 1, L]` for a band, with the highest diagonal
            first. `L` is the length of the longest.
        k: one diagonal, or a band `(low, high)`. Positive ones lie above the main diagonal.
        num_rows: at least `L - min(high, 0)`, which is also what -1 means.
        num_cols: at least `L + max(low, 0)`, likewise. One of the two sizes must be its minimum. If both are -1, the
            matrices are square.
        padding_value: a scalar.
        align: the side to which short superdiagonals are pushed in `diagonal`, then the same for subdiagonals.

    >>> from gradlib import array
    >>> array.matrix_diag([[0, 5], [1, 2]], k=(0, 1), padding_value=9).tolist()
    [[1, 5], [9, 2]]
    """
    packed, padding = alike(diagonal=diagonal, padding_value=padding_value)
    require_scalar("padding_value", padding)
    low, high = band_limits(k)
    band_axes = 1 if low == high else 2
    if packed.ndim < band_axes or (low < high and packed.shape[-2] != high - low + 1):
        wanted = "[..., L]" if low == high else f"[..., {high - low + 1}, L]"
        raise ValueError(f"diagonal must have shape {wanted} for k={k}, but had {packed.shape}")
    sizes = _matrix_sizes(packed.shape[-1] - min(high, 0), packed.shape[-1] + max(low, 0), num_rows, num_cols)
    band = Band((*packed.shape[:-band_axes], *sizes), low, high, align)
    padding_moves = isinstance(padding_value, jax.core.Tracer)

    @jax.custom_vjp
    def body(packed: jax.Array, padding: jax.Array) -> jax.Array:
        return band.replace(jnp.broadcast_to(padding, band.whole), packed)

    def backward(_: None, g: jax.Array) -> tuple:
        return band.pack(g), jnp.where(band.mask(), 0, g) if padding_moves else None

    return apply(body, packed, padding, backward=backward)


@op("tensorflow:MatrixDiagPartV3", "tensorflow:MatrixDiagPartV2", "tensorflow:MatrixDiagPart")
def matrix_diag_part(
    input: Operand, k: int | Sequence[int] = 0, padding_value: Operand = 0, align: str = "RIGHT_LEFT"
) -> jax.Array:
    """The diagonals `k` of each matrix, packed as `matrix_diag` takes them, with `padding_value` in unused slots.

    `input` gets `g` laid on the band. `padding_value` gets the sum of `g` in the unused slots, where TensorFlow gives
    it nothing. TensorFlow's V2 op is `align="LEFT_LEFT"`, though its gradient aligns otherwise.

    >>> from gradlib import array
    >>> array.matrix_diag_part([[1, 2], [3, 4]], k=(0, 1), padding_value=9).tolist()
    [[9, 2], [1, 4]]
    """
    x, padding = alike(input=input, padding_value=padding_value)
    require_scalar("padding_value", padding)
    band = Band.within(as_array("input", x, min_rank=2).shape, k, align)
    padding_moves = isinstance(padding_value, jax.core.Tracer)

    @jax.custom_vjp
    def body(x: jax.Array, padding: jax.Array) -> jax.Array:
        return jnp.where(band.used_slots(), band.pack(x), padding)

    def backward(_: None, g: jax.Array) -> tuple:
        on_band = band.replace(jnp.zeros(band.whole, g.dtype), g)
        return on_band, jnp.where(band.used_slots(), 0, g) if padding_moves else None

    return apply(body, x, padding, backward=backward)


@op("tensorflow:MatrixSetDiagV3", "tensorflow:MatrixSetDiagV2", "tensorflow:MatrixSetDiag")
def matrix_set_diag(
    input: Operand, diagonal: Operand, k: int | Sequence[int] = 0, align: str = "RIGHT_LEFT"
) -> jax.Array:
    """`input`, with the diagonals `k` of each matrix replaced by `diagonal`, packed as `matrix_diag` takes it.

    `input` gets `g` with the band zeroed, and `diagonal` the band of `g`, with 0 in unused slots. TensorFlow's V2 op
    is `align="LEFT_LEFT"`, though its gradient aligns otherwise.

    >>> from gradlib import array
    >>> array.matrix_set_diag([[1, 2], [3, 4]], [7, 8]).tolist()
    [[7, 2], [3, 8]]
    """
    x, packed = alike(input=input, diagonal=diagonal)
    band = Band.within(as_array("input", x, min_rank=2).shape, k, align)
    if packed.shape != band.packed_shape:
        raise ValueError(f"diagonal must have shape {band.packed_shape} for k={k}, but had {packed.shape}")

    @jax.custom_vjp
    def body(x: jax.Array, packed: jax.Array) -> jax.Array:
        return band.replace(x, packed)

    def backward(_: None, g: jax.Array) -> tuple:
        return jnp.where(band.mask(), 0, g), band.pack(g)

    return apply(body, x, packed, backward=backward)


@op("tensorflow:MatrixBandPart")
def matrix_band_part(input: Operand, num_lower: int, num_upper: int) -> jax.Array:
    """Zeroes each matrix beyond `num_lower` subdiagonals and `num_upper` superdiagonals.

    A negative count keeps that whole triangle. The gradient is the same band of `g`.

    >>> from gradlib import array
    >>> array.matrix_band_part([[1, 2], [3, 4]], -1, 0).tolist()
    [[1, 0], [3, 4]]
    """
    x = as_array("input", input, min_rank=2)
    lower, upper = _reach("num_lower", num_lower, x.shape[-2]), _reach("num_upper", num_upper, x.shape[-1])
    band = Band(x.shape, -lower, upper, "RIGHT_LEFT")

    @jax.custom_vjp
    def body(x: jax.Array) -> jax.Array:
        return jnp.where(band.mask(), x, x.dtype.type(0))

    def backward(_: None, g: jax.Array) -> tuple:
        return (jnp.where(band.mask(), g, 0),)

    return apply(body, x, backward=backward)


def _onto_diagonal(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(x.size, dtype=bool), x.reshape(1, x.size), x.dtype.type(0)).reshape(2 * x.shape)


def _from_diagonal(x: jax.Array) -> jax.Array:
    half = x.shape[: x.ndim // 2]
    return lax.slice(x.ravel(), [0], [x.size], [math.prod(half) + 1]).reshape(half)


def _matrix_sizes(min_rows: int, min_columns: int, num_rows: int, num_cols: int) -> tuple[int, int]:
    rows, columns = static_int("num_rows", num_rows, minimum=-1), static_int("num_cols", num_cols, minimum=-1)
    if rows == columns == -1:
        rows = columns = max(min_rows, min_columns)
    rows, columns = min_rows if rows < 0 else rows, min_columns if columns < 0 else columns
    if min(rows - min_rows, columns - min_columns) != 0:
        raise ValueError(
            f"num_rows and num_cols must be at least {min_rows} and {min_columns} for these diagonals, one of them"
            f" exactly, but were {num_rows} and {num_cols}"
        )
    return rows, columns


def _reach(name: str, count: int, limit: int) -> int:
    count = static_int(name, count)
    if count > limit:
        raise ValueError(f"{name} must be negative or at most {limit}, but was {count}")
    return limit if count < 0 else count
