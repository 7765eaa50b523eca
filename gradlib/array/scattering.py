"""Writing into an array at integer coordinates."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradlib._core import apply, op
from gradlib._core.arguments import static_ints
from gradlib.array._indexing import accumulate, any_out_of_range, can_be_bad, checked, read, write
from gradlib.array._operands import Integers, Operand, Shape, alike, as_array, as_integers, spoiled


@op("tensorflow:ScatterNd")
def scatter_nd(indices: Integers, updates: Operand, shape: Sequence[int], bad_indices_policy: str = "") -> jax.Array:
    """Zeros of `shape`, with `updates` added at `indices`. Duplicates add up.

    The gradient is `gather_nd` of `g`. TensorFlow's raises under `"IGNORE"`.

    Args:
        indices: integer coordinates of shape `[..., depth]`, along the first `depth` axes. Negative ones never wrap.
        updates: of shape `indices.shape[:-1] + shape[depth:]`.
        shape: of the result.
        bad_indices_policy: with `"IGNORE"`, an update at an index out of range is dropped. With `""`, `"DEFAULT"` or
            `"ERROR"` it raises `IndexError`. If it is traced, the whole result is NaN, or for integers the
            value that `gather_nd` reads in its place.

    >>> from gradlib import array
    >>> array.scatter_nd([[2], [0], [2]], [1, 2, 3], [4]).tolist()
    [2, 0, 4, 0]
    """
    whole, values = static_ints("shape", shape, minimum=0), as_array("updates", updates)
    places, finish = _places(whole, indices, values, bad_indices_policy)

    @jax.custom_vjp
    def body(places: jax.Array, values: jax.Array) -> jax.Array:
        return accumulate(whole, places, values)

    def forward(out: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
        return places

    def backward(places: jax.Array, g: jax.Array) -> tuple:
        return None, read(g, places)

    return finish(apply(body, places, values, forward=forward, backward=backward))


@op("tensorflow:TensorScatterUpdate")
def tensor_scatter_update(
    tensor: Operand, indices: Integers, updates: Operand, bad_indices_policy: str = ""
) -> jax.Array:
    """`tensor`, with `updates` written at `indices`. The arguments are as for `scatter_nd`.

    Among duplicates the last in row-major order wins, on every device. `tensor` gets `g` with the written places
    zeroed, and each winning update gets `g` at its place. An overwritten update gets 0, where TensorFlow gives it `g`.

    >>> from gradlib import array
    >>> array.tensor_scatter_update([1, 2, 3], [[0], [0]], [8, 9]).tolist()
    [9, 2, 3]
    """
    x, values = alike(tensor=tensor, updates=updates)
    places, finish = _places(x.shape, indices, values, bad_indices_policy)
    if places.shape[-1] == 0:  # with no coordinate, a loser could not be sent out of range
        places = jnp.zeros((*places.shape[:-1], 1), places.dtype)
        return finish(_overwrite(x[None], places, values)[0])
    return finish(_overwrite(x, places, values))


@op("tensorflow:TensorScatterAdd", "tensorflow:ScatterNdNonAliasingAdd")
def tensor_scatter_add(tensor: Operand, indices: Integers, updates: Operand, bad_indices_policy: str = "") -> jax.Array:
    """`tensor`, with `updates` added at `indices`. The arguments are as for `scatter_nd`.

    `tensor` gets `g`, and `updates` gets `gather_nd` of `g`. TensorFlow's gradient raises under `"IGNORE"`.

    >>> from gradlib import array
    >>> array.tensor_scatter_add([1, 2, 3], [[0], [0]], [8, 9]).tolist()
    [18, 2, 3]
    """
    x, values = alike(tensor=tensor, updates=updates)
    places, finish = _places(x.shape, indices, values, bad_indices_policy)

    @jax.custom_vjp
    def body(x: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
        return write(lax.scatter_add, x, places, values)

    def backward(places: jax.Array, g: jax.Array) -> tuple:
        return g, None, read(g, places)

    return finish(apply(body, x, places, values, forward=_save_places, backward=backward))


@op("tensorflow:TensorScatterSub")
def tensor_scatter_sub(tensor: Operand, indices: Integers, updates: Operand, bad_indices_policy: str = "") -> jax.Array:
    """`tensor`, with `updates` subtracted at `indices`. The arguments are as for `scatter_nd`.

    `tensor` gets `g`, and `updates` gets minus `gather_nd` of `g`. TensorFlow's gradient raises under `"IGNORE"`.

    >>> from gradlib import array
    >>> array.tensor_scatter_sub([1, 2, 3], [[0], [0]], [8, 9]).tolist()
    [-16, 2, 3]
    """
    x, values = alike(tensor=tensor, updates=updates)
    if x.dtype == bool:
        raise TypeError("tensor must hold numbers that can be subtracted, but was bool")
    places, finish = _places(x.shape, indices, values, bad_indices_policy)

    @jax.custom_vjp
    def body(x: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
        return write(lax.scatter_sub, x, places, values)

    def backward(places: jax.Array, g: jax.Array) -> tuple:
        return g, None, -read(g, places)

    return finish(apply(body, x, places, values, forward=_save_places, backward=backward))


@op("tensorflow:TensorScatterMax")
def tensor_scatter_max(tensor: Operand, indices: Integers, updates: Operand, bad_indices_policy: str = "") -> jax.Array:
    """The largest of each element of `tensor` and the `updates` aimed at it. The arguments are as for `scatter_nd`.

    `g` goes to the winner. At a tie, the old value and every update that equals the result take equal shares, as in
    TensorFlow and unlike `math.maximum`. The gradient at NaN is unspecified.

    >>> from gradlib import array
    >>> array.tensor_scatter_max([1, 2, 3], [[0], [0]], [9, 8]).tolist()
    [9, 2, 3]
    """
    return _extreme(lax.scatter_max, tensor, indices, updates, bad_indices_policy)


@op("tensorflow:TensorScatterMin")
def tensor_scatter_min(tensor: Operand, indices: Integers, updates: Operand, bad_indices_policy: str = "") -> jax.Array:
    """The smallest of each element of `tensor` and the `updates` aimed at it. The arguments are as for `scatter_nd`.

    `g` goes to the winner. At a tie, the old value and every update that equals the result take equal shares, as in
    TensorFlow. The gradient at NaN is unspecified.

    >>> from gradlib import array
    >>> array.tensor_scatter_min([1, 2, 3], [[2], [2]], [0, 8]).tolist()
    [1, 2, 0]
    """
    return _extreme(lax.scatter_min, tensor, indices, updates, bad_indices_policy)


def _overwrite(x: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    # XLA writes duplicates in no fixed order, so all but the last are sent out of range beforehand.
    turn = jnp.arange(math.prod(places.shape[:-1]), dtype=jnp.int32).reshape(places.shape[:-1])
    last_turn = write(lax.scatter_max, jnp.zeros(x.shape[: places.shape[-1]], jnp.int32), places, turn)
    winners = jnp.where((read(last_turn, places) == turn)[..., None], places, -1)
    shape = values.shape

    @jax.custom_vjp
    def body(x: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
        return write(lax.scatter, x, places, values)

    def backward(places: jax.Array, g: jax.Array) -> tuple:
        return write(lax.scatter, g, places, jnp.zeros(shape, g.dtype)), None, read(g, places)

    return apply(body, x, winners, values, forward=_save_places, backward=backward)


def _extreme(
    scatter: Callable[..., jax.Array], tensor: Operand, indices: Integers, updates: Operand, policy: str
) -> jax.Array:
    x, values = alike(tensor=tensor, updates=updates)
    if jnp.iscomplexobj(x):
        raise TypeError(f"tensor must hold real numbers, which have an order, but was {x.dtype}")
    places, finish = _places(x.shape, indices, values, policy)

    @jax.custom_vjp
    def body(x: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
        return write(scatter, x, places, values)

    def forward(out: jax.Array, x: jax.Array, places: jax.Array, values: jax.Array) -> tuple:
        return places, x == out, values == read(out, places)

    def backward(saved: tuple, g: jax.Array) -> tuple:
        places, old_won, update_won = saved
        wide = jnp.promote_types(g.dtype, jnp.float32)  # bfloat16 cannot count beyond 256
        winners = write(lax.scatter_add, old_won.astype(wide), places, update_won.astype(wide))
        share = g / jnp.maximum(winners, 1)
        return jnp.where(old_won, share, 0), None, jnp.where(update_won, read(share, places), 0)

    return finish(apply(body, x, places, values, forward=forward, backward=backward, overrules_body=True))


def _save_places(out: jax.Array, x: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    return places


def _places(
    shape: Shape, indices: Integers, updates: jax.Array, policy: str
) -> tuple[jax.Array, Callable[..., jax.Array]]:
    """`indices`, checked against the shapes; and what spoils the result if one of them was traced and bad."""
    given = as_integers("indices", indices)
    if given.ndim == 0 or given.shape[-1] > len(shape):
        raise ValueError(
            f"indices must have shape [..., depth], with depth at most the rank of {shape}, but had {given.shape}"
        )
    depth = given.shape[-1]
    if updates.shape != (wanted := given.shape[:-1] + shape[depth:]):
        raise ValueError(
            f"updates must have shape {wanted} for indices of shape {given.shape} into {shape}, but had {updates.shape}"
        )
    places = checked(given, shape[:depth], policy)
    if not can_be_bad(given, policy):
        return places, lambda result: result
    return places, functools.partial(spoiled, is_bad=any_out_of_range(places, shape[:depth]))
