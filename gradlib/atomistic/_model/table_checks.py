"""Whether a descriptor's tables still stand for its networks.

They do not if the weights or the tables were edited as leaves of a pytree, or if the knots were placed for very
different weights. `is_up_to_date` is cheap enough for every call of compiled code. The other checks measure.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from gradlib.atomistic._model import stored_tables
from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.network import at_scalar
from gradlib.tabulate import hermite
from gradlib.tabulate.record import TableError, with_error

# Errors of the slope beyond this, and beyond four times `tol`, are NaN in compiled code. The error in the forces is
# about a tenth of it. A tighter bound would stop training runs that move the weights between two refits of the knots.
_WORST_TRACED_SLOPE = 2e-4


def fingerprint(arrays: Any, xp: Any) -> Any:
    """All numbers of `arrays` in one vector, through a function that is not linear.

    With a plain copy, scaling or averaging whole models would change the copy in the same way, and go unnoticed.
    """
    flat = xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(arrays)])
    return flat * (1 + abs(flat))


def matches(arrays: Any, stored: Any, xp: Any) -> Any:
    """Whether `stored` is the `fingerprint` of `arrays`. Casting a model to another precision keeps it so."""
    rounding = np.finfo(np.float32)
    return (abs(fingerprint(arrays, xp) - stored) <= 4 * rounding.eps * abs(stored) + rounding.tiny).all()


def with_fingerprint(part: Descriptor, knots_suit: Any = True) -> Descriptor:
    """`part` with a record of the weights that its tables were just built from."""
    return dataclasses.replace(part, fingerprint=_fingerprint_or_nan(jax.lax.stop_gradient(_weights(part)), knots_suit))


@jax.jit
def _fingerprint_or_nan(weights: Any, is_valid: Array) -> Array:
    return jnp.where(is_valid, fingerprint(weights, jnp), jnp.nan)


def _weights(part: Descriptor) -> Descriptor:
    return dataclasses.replace(part, table=None, type_pair_table=None, fingerprint=None)


def is_up_to_date(parts: Sequence[Descriptor], xp: Any) -> Any:
    """False if weights or tables have been edited since the tables were built, or if the knots did not suit them."""
    built = [part for part in parts if part.fingerprint is not None]
    checks = [matches(_weights(part), part.fingerprint, xp) for part in built]
    checks += [_is_continuous(part.table, xp) for part in built if part.table is not None]
    return functools.reduce(operator.and_, checks, True)


def _is_continuous(table: Any, xp: Any) -> Any:
    """Whether each row of the first output ends where the next begins. An optimiser's step on the rows breaks that."""
    rows, widths = xp.asarray(table.coefficients)[:, 1:, :, 0], xp.diff(xp.asarray(table.knots))
    ends = functools.reduce(lambda total, p: total * widths + rows[:, :-1, p], reversed(range(rows.shape[2])), 0)
    return (abs(ends - rows[:, 1:, 0]) <= 64 * np.finfo(np.float32).eps * abs(rows[..., 0]).max()).all()


def knots_suit(curve: Any, knots: Array, rows: Array, tolerance: Any) -> Array:
    """Whether one table's `rows` follow its network `curve`, judged at the middle of each row. It can be traced."""
    curve, knots, rows = jax.lax.stop_gradient((curve, knots, rows))
    widths, inside = jnp.diff(knots)[:, None], rows[1:-1]
    middles = hermite.derivatives(inside, widths / 2, 1)[:, 0, 0]
    errors = abs(middles - at_scalar(curve, knots[:-1] + widths[:, 0] / 2))
    # An error that vanishes at both knots has a slope of about four times its height over the row's width.
    bound = jnp.maximum(_WORST_TRACED_SLOPE, 4 * tolerance) * abs(inside[:, 1]).max() * widths / 4
    return (errors <= bound + 64 * jnp.finfo(rows.dtype).eps * abs(middles).max()).all()


def measured(part: Descriptor) -> Descriptor:
    """`part` with the error of its tables measured against its networks."""
    if part.table is None:
        return part
    if part.embedding is None:
        raise ValueError("tables from a compressed TensorFlow graph have no networks to be measured against")
    members = [stored_tables.member(part.table, i).measure(curve) for i, curve in enumerate(curve_functions(part))]
    errors = TableError(*np.transpose([member.error or [np.nan] * 3 for member in members]))
    return dataclasses.replace(part, table=with_error(part.table, errors))


def worst_error(part: Descriptor) -> float:
    """The largest error of the derivatives that its tables match. They are measured unless that is known already."""
    if part.table is None:
        return 0.0
    errors = part.table.error or measured(part).table.error  # type: ignore[union-attr]
    return math.inf if errors is None else float(np.array(errors)[: part.table.order + 1].max())


def third_order_error(table: Any) -> float:
    """The relative error in the third derivative of stored tables. For a quintic it is half of the jump at a knot."""
    errors = [0.0]
    for index in range(len(table.knots)):
        own = stored_tables.member(table, index)
        offsets = np.diff(own.knots.astype(np.float64))[:, None] * [0, 1]
        ends = hermite.derivatives(own.coefficients[1:-1].astype(np.float64), offsets, 4)[:, :, 3]
        errors += [np.abs(ends[1:, 0] - ends[:-1, 1]).max(initial=0) / 2 / np.abs(ends).max()] if ends.any() else []
    return max(errors)


def curve_functions(part: Descriptor) -> list[Partial]:
    """Each function that a table stands for, in float64."""
    curves = jax.tree.map(lambda weights: np.asarray(weights, np.float64), part.curves)
    return [Partial(at_scalar, curves[index]) for index in range(curves.count)]
