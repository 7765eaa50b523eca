"""Every array and math op, beside the same function in `jax.numpy`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import gradlib
from gradlib import array, math

SAFE: dict[str, Any] = {"mode": "fill", "wrap_negative_indices": False}  # the nearest to gradlib's rule for bad indices
ONES = [1, 1, 1, 1]


class Twins(NamedTuple):
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: tuple[jax.Array, ...]


def patches(x: jax.Array) -> jax.Array:
    """A window of 3 x 3, by slices. On a CPU that is far faster than `lax.conv_general_dilated_patches`."""
    padded, (_, rows, columns, _) = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), x.shape
    return jnp.concatenate([padded[:, i : i + rows, j : j + columns] for i in range(3) for j in range(3)], -1)


def twins(n: int) -> dict[str, Twins]:
    """For arrays of `n` x `n`, where 8 divides `n`. Each name starts with that of its op."""
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> jax.Array:
        return jnp.asarray(rng.uniform(0.5, 1.5, shape))

    x, y, row, images = floats(n, n), floats(n, n), floats(n), floats(4, n // 4, n // 4, 4)
    order, lengths = jnp.asarray(rng.permutation(n)), jnp.asarray(rng.integers(n, size=n))
    rows, places, updates = order[: n // 2], order[: n // 2, None], floats(n // 2, n)
    tokens = jnp.asarray(rng.integers(4, size=(2, n, 8)))
    low, high, margins = jnp.asarray(0.0), jnp.asarray(255 / 256), [[2, 2], [2, 2]]
    found: dict[str, Twins] = {}

    def add(name: str, ours: Callable[..., Any] | None, plain: Callable[..., Any], *arguments: jax.Array) -> None:
        found[name] = Twins(ours or getattr(array, name, None) or getattr(math, name), plain, arguments or (x,))

    def with_statics(name: str, statics: tuple[Any, ...], plain: Callable[..., Any], *arguments: jax.Array) -> None:
        function = getattr(array, name.partition(",")[0], None) or getattr(math, name.partition(",")[0])
        add(name, lambda *arrays: function(*arrays, *statics), plain, *arguments)

    for name in "abs", "square", "exp", "log", "sqrt", "sin", "cos", "tan", "tanh", "transpose":
        add(name, None, getattr(jnp, name))
    for name, same in {"negate": "negative", "reduce_sum": "sum", "reduce_mean": "mean", "identity": "array"}.items():
        add(name, None, getattr(jnp, same))
    for name, same in {"sub": "subtract", "mul": "multiply", "div": "divide"}.items():
        add(name, None, getattr(jnp, same), x, y)
    for name in "add", "pow", "maximum", "matmul":
        add(name, None, getattr(jnp, name), x, y)
    with_statics("mul, by a float", (2.0,), lambda x: jnp.multiply(x, 2.0))
    with_statics("mul, by an integer", (2,), lambda x: jnp.multiply(x, 2))
    add("add, integers", math.add, jnp.add, order, lengths)
    add("pow, integers", math.pow, jnp.pow, order, lengths % 3)
    add("where", None, jnp.where, x > y, x, y)
    add("cond", None, jnp.where, jnp.asarray(True), x, y)

    add("stop_gradient", None, lambda x: lax.stop_gradient(jnp.array(x)))
    add("identity_n", lambda *xs: array.identity_n(xs), lambda *xs: list(map(jnp.array, xs)), x, y)
    for name in "zeros_like", "ones_like":
        add(name, None, getattr(jnp, name))
    for name, same in {"shape": "shape", "rank": "ndim", "size": "size"}.items():
        add(name, None, lambda x, same=same: jnp.array(getattr(x, same), "int32"))
    add("shape_n", lambda *xs: array.shape_n(xs), lambda *xs: [jnp.array(x.shape, "int32") for x in xs], x, row)
    add("constant", lambda _: array.constant([1, 2], "int32"), lambda _: jnp.array([1, 2], "int32"), order)
    add(
        "concat_offset",
        lambda _: array.concat_offset(0, [[2, 3], [4, 3]]),
        lambda _: [jnp.array([start, 0], "int32") for start in (0, 2)],
        order,
    )
    add(
        "broadcast_gradient_args",
        lambda _: array.broadcast_gradient_args([2, 1], [3]),
        lambda _: [jnp.array([axis], "int32") for axis in (1, 0)],
        order,
    )

    add("stack", lambda *xs: array.stack(xs), lambda *xs: jnp.stack(xs), x, y)
    add("concat", lambda *xs: array.concat(xs, 0), lambda *xs: jnp.concatenate(xs), x, y)
    add("unstack", None, jnp.unstack, images)
    with_statics("split", (2,), lambda x: jnp.split(x, 2))
    with_statics("reshape", ([-1],), lambda x: x.reshape(-1))
    with_statics("expand_dims", (0,), lambda x: jnp.expand_dims(x, 0))
    add("squeeze", None, jnp.squeeze, x[None])
    with_statics("reverse", ([0],), lambda x: jnp.flip(x, 0))
    with_statics("tile", ([2, 2],), lambda x: jnp.tile(x, (2, 2)))
    with_statics("broadcast_to", ([n, n],), lambda x: jnp.broadcast_to(x, (n, n)), row)
    add("fill", lambda value: array.fill([n, n], value), lambda value: jnp.full((n, n), value), high)
    with_statics("pad", (margins,), lambda x: jnp.pad(x, 2))
    with_statics("pad, with an integer", (margins, "CONSTANT", 1), lambda x: jnp.pad(x, 2, constant_values=1))
    with_statics("pad, reflect", (margins, "REFLECT"), lambda x: jnp.pad(x, 2, "reflect"))
    with_statics("mirror_pad_grad", ([[1, 0], [0, 0]], "SYMMETRIC"), lambda x: jnp.concatenate([x[:1] + x[1:2], x[2:]]))

    with_statics("slice", ([1, 2], [n // 2, -1]), lambda x: x[1 : 1 + n // 2, 2:])
    with_statics("strided_slice", ([0], [n], [2]), lambda x: x[::2])
    add(
        "strided_slice_grad",
        lambda u: array.strided_slice_grad([n, n], [0], [n], [2], u),
        lambda u: jnp.zeros((n, n), u.dtype).at[::2].set(u),
        updates,
    )
    add(
        "tensor_strided_slice_update",
        lambda x, u: array.tensor_strided_slice_update(x, [0], [n], [2], u),
        lambda x, u: x.at[::2].set(u),
        x,
        updates,
    )

    for name in "diag", "matrix_diag":
        add(name, None, jnp.diag, row)
    for name in "diag_part", "matrix_diag_part":
        add(name, None, jnp.diagonal)
    add("matrix_set_diag", None, lambda x, row: jnp.fill_diagonal(x, row, inplace=False), x, row)
    with_statics("matrix_band_part", (-1, 0), jnp.tril)

    host_rows = np.asarray(rows)
    add("gather", None, lambda x, i: jnp.take(x, i, 0), x, rows)
    with_statics("gather, NumPy indices", (host_rows,), lambda x: jnp.take(x, host_rows, 0))
    with_statics("gather, a list", ([3, 1, 4],), lambda x: jnp.take(x, np.array([3, 1, 4]), 0))
    add("gather_nd", None, lambda x, i: x.at[i[:, 0]].get(**SAFE), x, places)
    with_statics("one_hot", (n,), lambda i: jax.nn.one_hot(i, n), order)
    with_statics("scatter_nd", ([n, n],), lambda i, u: jnp.zeros_like(x).at[i[:, 0]].add(u, **SAFE), places, updates)
    for name, method in {"update": "set", "add": "add", "sub": "subtract", "max": "max", "min": "min"}.items():
        add(
            f"tensor_scatter_{name}",
            None,
            lambda x, i, u, method=method: getattr(x.at[i[:, 0]], method)(u, **SAFE),
            *(x, places, updates),
        )
    add("invert_permutation", None, jnp.argsort, order)
    with_statics("reverse_sequence", (1,), _reverse_rows, x, lengths)
    with_statics("edit_distance", (False,), _edit_distance, *tokens)

    side, blocks = n // 8, (4, n // 8, 2, n // 8, 2, 4)
    by_batch, by_depth, uncropped = floats(16, side, side, 4), floats(4, side, side, 16), ([2, 2], [[0, 0]] * 2)
    with_statics("space_to_batch", uncropped, _shuffle(blocks, (2, 4, 0, 1, 3, 5), by_batch.shape), images)
    with_statics("space_to_depth", (2,), _shuffle(blocks, (0, 1, 3, 2, 4, 5), by_depth.shape), images)
    with_statics(
        "batch_to_space", uncropped, _shuffle((2, 2, 4, side, side, 4), (2, 3, 0, 4, 1, 5), images.shape), by_batch
    )
    with_statics("depth_to_space", (2,), _shuffle((4, side, side, 2, 2, 4), (0, 1, 3, 2, 4, 5), images.shape), by_depth)
    with_statics("extract_image_patches", ([1, 3, 3, 1], ONES, ONES, "SAME"), patches, images)
    with_statics(
        "extract_volume_patches",
        ([1, 2, 1, 1, 1], [1, *ONES], "VALID"),
        lambda x: jnp.concatenate([x[:, :-1], x[:, 1:]], -1),
        images[None],
    )

    with_statics("quantize_and_dequantize", (0.0, 255 / 256, False, 8, True), _quantize)
    with_statics(
        "fake_quant_with_min_max_args_gradient", (0.0, 255 / 256), lambda g, x: _by_range(g, x, low, high)[0], y, x
    )
    add("fake_quant_with_min_max_vars_gradient", None, _by_range, y, x, low, high)
    add("fake_quant_with_min_max_vars_per_channel_gradient", None, _by_range, y, x, low * row, jnp.full(n, high))

    ops = {name.partition(".")[2] for name in gradlib.catalogue() if name.startswith(("array.", "math."))}
    if missing := ops - found.keys():
        raise SystemExit(f"these ops have no twin in jax.numpy yet: {sorted(missing)}")
    return found


def _shuffle(factors: tuple[int, ...], order: tuple[int, ...], shape: tuple[int, ...]) -> Callable[..., jax.Array]:
    return lambda x: x.reshape(factors).transpose(order).reshape(shape)


def _reverse_rows(x: jax.Array, lengths: jax.Array) -> jax.Array:
    step, end = jnp.arange(x.shape[1]), lengths[:, None]
    return jnp.take_along_axis(x, jnp.where(step < end, end - 1 - step, step), 1)


@jax.jit  # called as it is, its scan would compile each time
def _edit_distance(said: jax.Array, meant: jax.Array) -> jax.Array:
    steps = jnp.arange(meant.shape[1] + 1)

    def next_row(row: jax.Array, token: jax.Array) -> tuple[jax.Array, None]:
        best = (row + 1).at[:, 1:].min(row[:, :-1] + (token[:, None] != meant))
        return lax.cummin(best - steps, 1) + steps, None

    return lax.scan(next_row, jnp.tile(steps, (len(said), 1)), said.T)[0][:, -1].astype("float32")


def _quantize(x: jax.Array) -> jax.Array:
    return x + lax.stop_gradient(jnp.round(jnp.clip(x * 256, 0, 255)) / 256 - x)


def _by_range(g: jax.Array, x: jax.Array, low: jax.Array, high: jax.Array) -> list[jax.Array]:
    below, above = (jnp.where(mask, g, 0).sum(tuple(range(x.ndim - low.ndim))) for mask in (x < low, x > high))
    return [jnp.where((low <= x) & (x <= high), g, 0), below, above]
