"""Ops on sequences of integers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradlib._core import op
from gradlib._core.rules import vary_alike
from gradlib.array import _indexing
from gradlib.array._operands import Integers, Operand, as_array, as_integers, as_lengths, spoiled, static_flag


@op("tensorflow:InvertPermutation", checks_values=True)
def invert_permutation(x: Integers) -> jax.Array:
    """The vector `y` with `y[x[i]] == i`, in the dtype of `x`. Integers have no gradient.

    A concrete `x` that is no permutation is a `ValueError`. For a traced one, the whole result is the most negative
    integer of its dtype, or the largest unsigned one.

    >>> from gradlib import array
    >>> array.invert_permutation([2, 0, 1]).tolist()
    [1, 2, 0]
    """
    given = as_integers("x", x)
    if given.ndim != 1:
        raise ValueError(f"x must be a vector, but had shape {given.shape}")
    if isinstance(given, np.ndarray) and (missing := np.setdiff1d(np.arange(given.size), given)).size:
        raise ValueError(f"x must be a permutation of range({given.size}), but lacked {missing[0]}")
    positions = jnp.arange(given.size, dtype=jax.dtypes.canonicalize_dtype(given.dtype))
    places = _indexing.checked(given, given.size)[:, None]
    inverse = _indexing.write(lax.scatter_max, jnp.zeros_like(positions), places, positions)
    if isinstance(given, np.ndarray):
        return inverse
    times_named = _indexing.accumulate(given.shape, places, jnp.ones(given.shape, jnp.int32))
    return spoiled(inverse, (times_named != 1).any())


@op("tensorflow:EditDistance")
def edit_distance(
    hypothesis: Integers,
    truth: Integers,
    normalize: bool = True,
    hypothesis_lengths: Integers | None = None,
    truth_lengths: Integers | None = None,
) -> jax.Array:
    """The Levenshtein distance between sequences along the last axis, in float32. Integers have no gradient.

    Padded arrays and their lengths take the place of TensorFlow's sparse tensors.

    Args:
        hypothesis: integers of shape `[..., n]`.
        truth: integers of shape `[..., m]`.
        normalize: divides by the length of the truth. 0 / 0 is 0, and any other distance over 0 is inf.
        hypothesis_lengths: integers of shape `[...]`, from 0 to `n`. None means `n`. Outside that range a concrete
            length is a `ValueError`, and a traced one makes its distance NaN.
        truth_lengths: the same for `truth`.

    >>> from gradlib import array
    >>> array.edit_distance([1, 2, 3], [1, 3, 4, 5]).item()
    0.75
    """
    normalize = static_flag("normalize", normalize)
    said, said_lengths, bad_said = _sequences("hypothesis", hypothesis, hypothesis_lengths)
    meant, meant_lengths, bad_meant = _sequences("truth", truth, truth_lengths)
    if said.shape[:-1] != meant.shape[:-1]:
        raise ValueError(
            f"hypothesis and truth must agree in all axes but the last, but had shapes {said.shape} and {meant.shape}"
        )
    prefix = lax.broadcasted_iota(jnp.int32, (*meant.shape[:-1], meant.shape[-1] + 1), meant.ndim - 1)
    prefix, said, said_lengths, meant = vary_alike((prefix, said, said_lengths, meant))

    def next_row(row: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        """From the distances to each prefix of the truth, those with one more token of the hypothesis."""
        position, token = step
        substituted = row[..., :-1] + (token[..., None] != meant)
        best = jnp.concatenate([row[..., :1] + 1, jnp.minimum(row[..., 1:] + 1, substituted)], -1)
        # An insertion costs 1 for each step along the row, so a running minimum takes in all of them at once.
        best = lax.cummin(best - prefix, row.ndim - 1) + prefix
        return jnp.where((position < said_lengths)[..., None], best, row), None

    row, _ = lax.scan(next_row, prefix, (jnp.arange(said.shape[-1], dtype=jnp.int32), jnp.moveaxis(said, -1, 0)))
    distance = jnp.where(prefix == meant_lengths[..., None], row, 0).max(-1).astype(jnp.float32)
    distance = spoiled(spoiled(distance, bad_said), bad_meant)
    return distance / jnp.where(distance == 0, 1, meant_lengths) if normalize else distance


def _sequences(name: str, tokens: Operand, lengths: Operand | None) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    x = as_array(name, as_integers(name, tokens), min_rank=1)
    if lengths is None:
        return x, jnp.full(x.shape[:-1], x.shape[-1], jnp.int32), None
    return x, *as_lengths(f"{name}_lengths", lengths, x.shape[:-1], x.shape[-1])
