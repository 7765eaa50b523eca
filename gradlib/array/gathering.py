"""Reading an array at integer indices."""

import jax

from gradlib._core import apply, op
from gradlib._core.arguments import static_axis, static_int
from gradlib._core.compiling import report_fault
from gradlib.array import _indexing
from gradlib.array._operands import Integers, Operand, Shape, as_array, as_integers


@op("tensorflow:GatherV2", "tensorflow:Gather")
def gather(
    params: Operand, indices: Integers, axis: int | None = None, batch_dims: int = 0, bad_indices_policy: str = ""
) -> jax.Array:
    """The slices `indices` of `params` along `axis`.

    The gradient adds `g` back to the places read, so repeated indices accumulate. TensorFlow silently misreads an
    `axis` below `batch_dims`, and a negative `batch_dims` without an `axis`; here both are a `ValueError`.

    Args:
        params: the array to read.
        indices: integers. Negative ones never wrap.
        axis: the axis to index. None means `batch_dims`.
        batch_dims: how many leading axes `params` and `indices` share. If negative, it counts from the rank of
            `indices`.
        bad_indices_policy: as for `gather_nd`.

    Returns:
        An array of shape `params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1:]`.

    Raises:
        IndexError: if a concrete index is out of range.

    >>> from gradlib import array
    >>> array.gather([10, 20, 30], [2, 0, 2]).tolist()
    [30, 10, 30]
    """
    x, given = as_array("params", params, min_rank=1), as_integers("indices", indices)
    batch = static_int("batch_dims", batch_dims)
    if not -given.ndim <= batch <= given.ndim:
        raise ValueError(f"batch_dims must lie in [{-given.ndim}, {given.ndim}], the rank of indices, but was {batch}")
    if batch < 0 and axis is None:
        raise ValueError(f"axis must be given when batch_dims is negative, as it was: {batch}")
    batch = batch + given.ndim if batch < 0 else batch
    axis = static_axis("batch_dims", batch, x.ndim) if axis is None else static_axis("axis", axis, x.ndim)
    if axis < batch:
        raise ValueError(f"axis must not come before the {batch} axes of batch_dims, but was {axis}")
    _require_same_batch(x.shape, given.shape, batch)
    places = _indexing.checked(given, x.shape[axis], bad_indices_policy)[..., None]
    return _read(x, places, axis, batch, _indexing.can_be_bad(given, bad_indices_policy))


@op("tensorflow:GatherNd", "tensorflow:ResourceGatherNd")
def gather_nd(params: Operand, indices: Integers, batch_dims: int = 0, bad_indices_policy: str = "") -> jax.Array:
    """The elements or slices of `params` at the coordinates in the last axis of `indices`.

    The gradient is `scatter_nd` of `g`. TensorFlow's raises for `indices` of rank 1, for a depth of 0, and in part
    under `"IGNORE"`.

    Args:
        params: the array to read.
        indices: integers of shape `[..., depth]`. Negative ones never wrap. A depth of 0 copies all of `params`.
        batch_dims: how many leading axes `params` and `indices` share.
        bad_indices_policy: with `"IGNORE"`, an index out of range reads 0. With `""`, `"DEFAULT"` or `"ERROR"` it
            raises `IndexError`, or if it is traced reads NaN. Integers have no NaN, so as with `jnp.take` it reads
            the most negative one, the largest unsigned one, or True.

    Returns:
        An array of shape `indices.shape[:-1] + params.shape[batch_dims + depth:]`.

    >>> from gradlib import array
    >>> array.gather_nd([[1, 2], [3, 4]], [[1, 0], [0, -1]], bad_indices_policy="IGNORE").tolist()
    [3, 0]
    """
    x, given = as_array("params", params, min_rank=1), as_integers("indices", indices)
    batch = static_int("batch_dims", batch_dims, minimum=0)
    if batch >= given.ndim or batch + given.shape[-1] > x.ndim:
        raise ValueError(
            f"indices must have shape [..., depth] after the {batch} axes of batch_dims, with depth at most"
            f" {x.ndim - batch} for params of shape {x.shape}, but had {given.shape}"
        )
    _require_same_batch(x.shape, given.shape, batch)
    places = _indexing.checked(given, x.shape[batch : batch + given.shape[-1]], bad_indices_policy)
    return _read(x, places, batch, batch, _indexing.can_be_bad(given, bad_indices_policy))


def _read(x: jax.Array, places: jax.Array, axis: int, batch_dims: int, mark: bool) -> jax.Array:
    shape = x.shape
    if mark:
        report_fault(lambda: _indexing.any_out_of_range(places, shape[axis : axis + places.shape[-1]]))

    @jax.custom_vjp
    def body(x: jax.Array, places: jax.Array) -> jax.Array:
        return _indexing.read(x, places, axis, batch_dims, mark=mark)

    def forward(out: jax.Array, x: jax.Array, places: jax.Array) -> jax.Array:
        return places

    def backward(places: jax.Array, g: jax.Array) -> tuple:
        return _indexing.accumulate(shape, places, g, axis, batch_dims), None

    return apply(body, x, places, forward=forward, backward=backward)


def _require_same_batch(params: Shape, indices: Shape, batch_dims: int) -> None:
    if params[:batch_dims] != indices[:batch_dims]:
        raise ValueError(
            f"params and indices must share batch_dims={batch_dims} axes, but had shapes {params} and {indices}"
        )
