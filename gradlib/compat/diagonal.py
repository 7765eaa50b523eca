"""MindSpore's diagonal ops, which multiply by an assist tensor that is meant to be a batched identity."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import as_array


@op("mindspore:MatrixDiag")
def matrix_diag(x: ArrayLike, assist: ArrayLike | None = None) -> jax.Array:
    """Square matrices with `x` on the diagonal: `y[..., i, j] = x[..., j] * assist[..., i, j]`.

    Args:
        x: [..., n], or with `assist` anything that broadcasts to that.
        assist: [..., n, n], of the dtype of `x`. It gets a zero gradient. None is an identity that selects rather
            than multiplies, so NaN and infinity stay on the diagonal.

    Raises:
        ValueError: if the shapes do not fit together.
        TypeError: if the dtypes differ.

    >>> from gradlib.compat import matrix_diag
    >>> matrix_diag([1.0, float("inf")]).tolist()
    [[1.0, 0.0], [0.0, inf]]
    """
    (x,), assist = _one_dtype(x=x, assist=assist)
    if assist is None and x.ndim == 0:
        raise ValueError("x must have 1 axis or more, but was a scalar")
    shape = (*x.shape, x.shape[-1]) if assist is None else assist.shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"assist must have shape [..., n, n], but had {shape}")
    if x.ndim >= len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[-2::-1])):
        raise ValueError(f"x must broadcast to {shape[:-1]}, for an assist of shape {shape}, but had shape {x.shape}")

    @jax.custom_vjp
    def body(x: jax.Array, assist: jax.Array | None) -> jax.Array:
        return _embed(x, assist, shape, -2)

    def backward(assist: jax.Array | None, g: jax.Array) -> tuple[jax.Array, None]:
        return _extract(g, assist, -2), None

    return apply(body, x, assist, forward=_save_assist, backward=backward)


@op("mindspore:MatrixDiagPart")
def matrix_diag_part(x: ArrayLike, assist: ArrayLike | None = None) -> jax.Array:
    """The diagonals of a batch of matrices: `x * assist`, summed over the longer axis, or over rows if square.

    Args:
        x: [..., m, n].
        assist: of the shape and dtype of `x`. It gets a zero gradient. None is an identity that selects rather than
            multiplies, so NaN and infinity off the diagonal have no effect.

    Returns:
        [..., min(m, n)].

    Raises:
        ValueError: if the shapes do not fit together.
        TypeError: if the dtypes differ.
    """
    (x,), assist = _one_dtype(x=x, assist=assist)
    shape = _matrix_shape(x, assist)
    axis = -1 if shape[-2] < shape[-1] else -2

    @jax.custom_vjp
    def body(x: jax.Array, assist: jax.Array | None) -> jax.Array:
        return _extract(x, assist, axis)

    def backward(assist: jax.Array | None, g: jax.Array) -> tuple[jax.Array, None]:
        return _embed(g, assist, shape, axis), None

    return apply(body, x, assist, forward=_save_assist, backward=backward)


@op("mindspore:MatrixSetDiag")
def matrix_set_diag(x: ArrayLike, diagonal: ArrayLike, assist: ArrayLike | None = None) -> jax.Array:
    """A batch of matrices with new diagonals: `x * abs(assist - 1) + diagonal * assist`.

    Args:
        x: [..., m, n].
        diagonal: [..., min(m, n)], of the dtype of `x`. It has an entry for each row if m <= n, else for each column.
        assist: of the shape and dtype of `x`. It gets a zero gradient. None is an identity that selects rather than
            multiplies, so NaN and infinity do not spread.

    Raises:
        ValueError: if the shapes do not fit together.
        TypeError: if the dtypes differ.
    """
    (x, diagonal), assist = _one_dtype(x=x, diagonal=diagonal, assist=assist)
    shape = _matrix_shape(x, assist)
    if diagonal.shape != (wanted := (*shape[:-2], min(shape[-2:]))):
        raise ValueError(f"diagonal must have shape {wanted}, for x of shape {shape}, but had {diagonal.shape}")
    axis = -1 if shape[-2] <= shape[-1] else -2

    @jax.custom_vjp
    def body(x: jax.Array, diagonal: jax.Array, assist: jax.Array | None) -> jax.Array:
        return _off_diagonal(x, assist) + _embed(diagonal, assist, shape, axis)

    def backward(assist: jax.Array | None, g: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        return _off_diagonal(g, assist), _extract(g, assist, axis), None

    return apply(body, x, diagonal, assist, forward=_save_assist, backward=backward)


def _save_assist(out: jax.Array, *args: jax.Array | None) -> jax.Array | None:
    return args[-1]


def _embed(vectors: jax.Array, assist: jax.Array | None, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Repeats `vectors` along `axis` of matrices of `shape`, and keeps what the assist lets through."""
    return _on_diagonal(jnp.broadcast_to(jnp.expand_dims(jnp.atleast_1d(vectors), axis), shape), assist)


def _extract(x: jax.Array, assist: jax.Array | None, axis: int) -> jax.Array:
    """The transpose of `_embed`."""
    return jnp.diagonal(x, 0, -2, -1) if assist is None else (x * assist).sum(axis).astype(x.dtype)


def _on_diagonal(x: jax.Array, assist: jax.Array | None) -> jax.Array:
    return jnp.where(_identity(x), x, jnp.zeros((), x.dtype)) if assist is None else x * assist


def _off_diagonal(x: jax.Array, assist: jax.Array | None) -> jax.Array:
    if assist is None:
        return jnp.where(_identity(x), jnp.zeros((), x.dtype), x)
    if jnp.issubdtype(assist.dtype, jnp.unsignedinteger):
        return x * jnp.where(assist == 0, 1, assist - 1)  # 0 - 1 would wrap around
    return x * jnp.abs(assist - 1).astype(x.dtype)


def _identity(x: jax.Array) -> jax.Array:
    return jnp.eye(x.shape[-2], x.shape[-1], dtype=bool)


def _matrix_shape(x: jax.Array, assist: jax.Array | None) -> tuple[int, ...]:
    if x.ndim < 2:
        raise ValueError(f"x must have 2 axes or more, but had shape {x.shape}")
    if assist is not None and assist.shape != x.shape:
        raise ValueError(f"assist must have the shape of x, {x.shape}, but had {assist.shape}")
    return x.shape


def _one_dtype(assist: ArrayLike | None, **operands: ArrayLike) -> tuple[list[jax.Array], jax.Array | None]:
    """The operands and then the assist as arrays of one dtype, the assist cut off from every derivative."""
    arrays = {name: as_array(name, x) for name, x in operands.items()}
    if assist is not None:
        arrays["assist"] = jax.lax.stop_gradient(jnp.asarray(assist))
    dtype = jnp.result_type(*arrays.values())
    if any(x.dtype != dtype and not x.weak_type for x in arrays.values()):
        found = ", ".join(str(x.dtype) for x in arrays.values())
        raise TypeError(f"{', '.join(arrays)} must share one dtype, but were {found}")
    return [arrays[name].astype(dtype) for name in operands], None if assist is None else arrays["assist"].astype(dtype)
