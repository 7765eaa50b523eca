"""The matrix product."""

import string

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradlib._core import apply, op
from gradlib._core.arguments import static
from gradlib._core.meshes import is_sharded
from gradlib.math._operands import promoted

Pair = tuple[jax.Array, jax.Array]


@op("tensor_stream:matmul")
def matmul(a: ArrayLike, b: ArrayLike, transpose_a: bool = False, transpose_b: bool = False) -> jax.Array:
    """The product of the matrices in the last two axes of `a` and `b`, at full precision. Batch axes broadcast.

    With `A` and `B` for the matrices after the flags, `a` gets `g @ B.T` and `b` gets `A.T @ g`, each transposed back
    if flagged and summed over the batch axes along which it was broadcast. tensor_stream uses ones in place of `g`,
    ignores both flags, and zeroes any gradient whose entries sum to 0.

    Args:
        a: `[..., m, k]`, or `[..., k, m]` with `transpose_a`.
        b: `[..., k, n]`, or `[..., n, k]` with `transpose_b`.
        transpose_a: whether to transpose the matrices of `a` first. Nothing is conjugated.
        transpose_b: likewise for `b`.

    Returns:
        `[..., m, n]`.

    >>> import gradlib, jax.numpy as jnp
    >>> a, b = jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]])
    >>> gradlib.math.matmul(a, b, transpose_b=True).tolist()
    [[11.0]]
    >>> gradlib.derivative(gradlib.math.matmul)(a, b, transpose_b=True).tolist()
    [[3.0, 4.0]]
    """
    a, b = promoted(a=a, b=b)
    a_axes = "KM" if static("transpose_a", transpose_a) else "MK"
    b_axes = "NK" if static("transpose_b", transpose_b) else "KN"
    a_shape, b_shape = a.shape, b.shape
    batch = _batch_shape(a_shape, b_shape, a_axes, b_axes)
    (a_axes, a_squeezed), (b_axes, b_squeezed) = _label(a_shape, a_axes, batch), _label(b_shape, b_axes, batch)
    out_axes = string.ascii_lowercase[: len(batch)] + "MN"

    @jax.custom_vjp
    def body(a: jax.Array, b: jax.Array) -> jax.Array:
        return _contract(f"{a_axes},{b_axes}->{out_axes}", a.reshape(a_squeezed), b.reshape(b_squeezed))

    def forward(out: jax.Array, a: jax.Array, b: jax.Array) -> Pair:
        return a, b

    def backward(saved: Pair, g: jax.Array) -> Pair:
        # A stretched batch axis is contracted with the rest, so a shared matrix never gets one gradient per batch.
        a, b = saved[0].reshape(a_squeezed), saved[1].reshape(b_squeezed)
        da = _contract(f"{out_axes},{b_axes}->{a_axes}", g, b, like=a).reshape(a_shape)
        db = _contract(f"{a_axes},{out_axes}->{b_axes}", a, g, like=b).reshape(b_shape)
        return da, db

    return apply(body, a, b, forward=forward, backward=backward)


def _batch_shape(a: tuple[int, ...], b: tuple[int, ...], a_axes: str, b_axes: str) -> tuple[int, ...]:
    if min(len(a), len(b)) < 2:
        raise ValueError(f"a and b must have 2 axes or more, but had shapes {a} and {b}")
    columns, rows = a[a_axes.index("K") - 2], b[b_axes.index("K") - 2]
    if columns != rows:
        raise ValueError(
            f"a must have as many columns as b has rows, after any transposes, but had {columns} and b had {rows} "
            f"(shapes {a} and {b})"
        )
    try:
        return jnp.broadcast_shapes(a[:-2], b[:-2])
    except (TypeError, ValueError):
        raise ValueError(f"the batch axes of a and b must broadcast, but were {a[:-2]} and {b[:-2]}") from None


def _label(shape: tuple[int, ...], matrix_axes: str, batch: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """An operand's einsum letters and shape, without the batch axes along which it is stretched."""
    first = len(batch) + 2 - len(shape)
    kept = [i for i, length in enumerate(shape[:-2], first) if length == batch[i]]
    return "".join(string.ascii_lowercase[i] for i in kept) + matrix_axes, (*(batch[i] for i in kept), *shape[-2:])


def _contract(subscripts: str, x: jax.Array, y: jax.Array, like: jax.Array | None = None) -> jax.Array:
    """JAX cannot tell how to shard a sum over a sharded axis. A gradient is sharded `like` its argument."""
    sharding = jax.typeof(like).sharding if like is not None and (is_sharded(x) or is_sharded(y)) else None
    return jnp.einsum(subscripts, x, y, precision=jax.lax.Precision.HIGHEST, out_sharding=sharding)
