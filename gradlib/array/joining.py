"""Joining arrays along an axis, and cutting them apart again."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradlib._core import apply, op
from gradlib._core.arguments import static, static_axis, static_int, static_ints
from gradlib.array._operands import Operand, Shape, as_array, is_single, named_items, promoted


@op("tensorflow:Pack")
def stack(values: Sequence[Operand], axis: int = 0) -> jax.Array:
    """Stacks a list of arrays of one shape along a new axis.

    The gradient unstacks `g`. Mixed dtypes are promoted, where TensorFlow refuses them.

    >>> from gradlib import array
    >>> array.stack([[1, 2], [3, 4]], axis=-1).tolist()
    [[1, 3], [2, 4]]
    """
    arrays = promoted("values", values)
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(f"values must all have one shape, but had {[x.shape for x in arrays]}")
    axis = static_axis("axis", axis, arrays[0].ndim + 1)

    @jax.custom_vjp
    def body(arrays: list[jax.Array]) -> jax.Array:
        return jnp.stack(arrays, axis)

    def backward(_: None, g: jax.Array) -> tuple:
        return (list(jnp.unstack(g, axis=axis)),)

    return apply(body, arrays, backward=backward)


@op("tensorflow:Unpack")
def unstack(value: Operand, num: int | None = None, axis: int = 0) -> list[jax.Array]:
    """The list of the slices of `value` along `axis`, whose length must be `num` if that is given.

    The gradient stacks the cotangents.

    >>> from gradlib import array
    >>> [column.tolist() for column in array.unstack([[1, 2], [3, 4]], axis=1)]
    [[1, 3], [2, 4]]
    """
    x = as_array("value", value, min_rank=1)
    axis = static_axis("axis", axis, x.ndim)
    if num is not None and static_int("num", num) != x.shape[axis]:
        raise ValueError(f"num must be the length of axis {axis}, {x.shape[axis]}, but was {num}")

    @jax.custom_vjp
    def body(x: jax.Array) -> list[jax.Array]:
        return list(jnp.unstack(x, axis=axis))

    def backward(_: None, g: list[jax.Array]) -> tuple:
        return (jnp.stack(g, axis),)

    return apply(body, x, backward=backward) if x.shape[axis] else []


@op("tensorflow:ConcatV2", "tensorflow:Concat")
def concat(values: Sequence[Operand], axis: int) -> jax.Array:
    """Joins a list of arrays along an axis that they already have. Pieces may be empty.

    The gradient cuts `g` at the same places. Mixed dtypes are promoted, where TensorFlow refuses them.

    >>> from gradlib import array
    >>> array.concat([[1, 2], [3]], 0).tolist()
    [1, 2, 3]
    """
    arrays = promoted("values", values)
    axis, sizes = _pieces("values", [x.shape for x in arrays], "axis", axis)

    @jax.custom_vjp
    def body(arrays: list[jax.Array]) -> jax.Array:
        return jnp.concatenate(arrays, axis)

    def backward(_: None, g: jax.Array) -> tuple:
        return (list(lax.split(g, sizes, axis)),)

    return apply(body, arrays, backward=backward)


@op("tensorflow:ConcatOffset")
def concat_offset(concat_dim: int, shape: Sequence[Sequence[int]]) -> list[jax.Array]:
    """Where each piece starts when pieces of the shapes listed in `shape` are joined along `concat_dim`.

    Returns one int32 vector for each piece. All arguments are static, so there is no gradient.

    >>> from gradlib import array
    >>> [start.tolist() for start in array.concat_offset(1, [[2, 3], [2, 4]])]
    [[0, 0], [0, 3]]
    """
    shapes = [static_ints(name, item, minimum=0) for name, item in named_items("shape", static("shape", shape)).items()]
    axis, sizes = _pieces("shape", shapes, "concat_dim", concat_dim)
    starts = ([sum(sizes[:i]) if a == axis else 0 for a in range(len(s))] for i, s in enumerate(shapes))
    return [jnp.asarray(start, jnp.int32) for start in starts]


@op("tensorflow:Split", "tensorflow:SplitV")
def split(
    value: Operand, num_or_size_splits: int | Sequence[int], axis: int = 0, num: int | None = None
) -> list[jax.Array]:
    """Cuts `value` into a list of pieces along `axis`.

    The gradient joins the cotangents.

    Args:
        value: the array to cut.
        num_or_size_splits: a number of equal pieces, or a list of sizes (not NumPy's cut points), of which one may
            be -1 for the rest.
        axis: the axis to cut.
        num: the number of pieces, checked if given.

    >>> from gradlib import array
    >>> [piece.tolist() for piece in array.split([1, 2, 3], [1, -1])]
    [[1], [2, 3]]
    """
    x = as_array("value", value, min_rank=1)
    axis = static_axis("axis", axis, x.ndim)
    sizes = _split_sizes(num_or_size_splits, x.shape[axis])
    if num is not None and static_int("num", num) != len(sizes):
        raise ValueError(f"num must be the number of pieces, {len(sizes)}, but was {num}")

    @jax.custom_vjp
    def body(x: jax.Array) -> list[jax.Array]:
        return list(lax.split(x, sizes, axis))

    def backward(_: None, g: list[jax.Array]) -> tuple:
        return (jnp.concatenate(g, axis),)

    return apply(body, x, backward=backward)


def _pieces(name: str, shapes: Sequence[Shape], axis_name: str, axis: int) -> tuple[int, list[int]]:
    """The axis along which `shapes` are joined, and their lengths along it."""
    if len({len(shape) for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"{name} must be one or more pieces of the same rank, 1 or more, but had shapes {shapes}")
    axis = static_axis(axis_name, axis, len(shapes[0]))
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        raise ValueError(f"{name} must agree in shape except along axis {axis}, but had shapes {shapes}")
    return axis, [shape[axis] for shape in shapes]


def _split_sizes(splits: int | Sequence[int], length: int) -> list[int]:
    name = "num_or_size_splits"
    if is_single(name, splits):
        count = static_int(name, splits, minimum=1)
        if length % count:
            raise ValueError(f"{name} must divide the axis length {length}, but was {count}")
        return [length // count] * count
    given = static_ints(name, splits, minimum=-1)
    rest = length - sum(size for size in given if size >= 0)
    if not given or given.count(-1) > 1 or rest < 0 or (rest and -1 not in given):
        raise ValueError(f"{name} must add up to the axis length {length}, with at most one -1, but was {list(given)}")
    return [rest if size < 0 else size for size in given]
