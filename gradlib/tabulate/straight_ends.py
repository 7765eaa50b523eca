"""Denies a table's two end rows a derivative in their zero terms, which would bend them and can overflow.

Tangents are masked before the kernels read them. Gradients are masked by `deposit` itself, because a mask on the whole
table would make each step of a long `scan` cost as much as the table has rows.

Tables here are `[..., rows, T, M]`, with members laid end to end that have `period` rows each.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradlib.tabulate.kernels.dispatch import lower_plainly
from gradlib.tabulate.kernels.xla_flat import IN_BOUNDS


def straightened(table: Array, period: int | None) -> Array:
    """The tangent `table` without those terms. Only a primitive with this `period` may read it."""
    return table if period is None else _straighten_p.bind(table, period=period)


def masked_deposit(
    kernel: Callable[..., Array], period: int, row: Array, *others: Any, rows: int, **params: Any
) -> Array:
    """The gradient that a `deposit` kernel gives, without those terms."""
    if any(map(jax.export.is_symbolic_dim, (rows, row.size))) or rows != period or 2 * row.size > rows:
        return masked(kernel(row, *others, rows=rows, **params), period=period)
    # Each of a few slots gets a row of its own. XLA then adds those into a running total, in place. It cannot do so
    # for a stack, whose gradient is reshaped first.
    own = kernel(jnp.arange(row.size, dtype="int32").reshape(row.shape), *others, rows=row.size, **params)
    total = jnp.zeros((rows, *own.shape[1:]), own.dtype)
    return total.at[row.ravel()].add(masked(own, row.ravel(), period=period), **IN_BOUNDS)


def masked(terms: Array, row: Array | None = None, *, period: int) -> Array:
    """`terms` with zeros for those terms. It holds the rows numbered `row`, or else all of them."""
    xp: Any = jnp if jax.export.is_symbolic_dim(terms.shape[-3]) else np
    place = (xp.arange(terms.shape[-3]) if row is None else row)[:, None, None] % period
    is_free = ((place > 0) & (place < period - 1)) | (np.arange(terms.shape[-2]) < 2)[None, :, None]
    return jnp.where(jnp.broadcast_to(is_free, terms.shape), terms, 0)


def _batch(tables: tuple[Array], axes: tuple[int], *, period: int) -> tuple[Array, int]:
    return straightened(jnp.moveaxis(tables[0], axes[0], 0), period), 0


_straighten_p = Primitive("table_straighten")
_straighten_p.def_impl(masked)
_straighten_p.def_abstract_eval(lambda table, period: table)
ad.deflinear2(_straighten_p, lambda gradient, _, period: [gradient])  # `deposit` has masked it already
batching.primitive_batchers[_straighten_p] = _batch
mlir.register_lowering(
    _straighten_p,
    lambda ctx, table, period: lower_plainly(lambda table: [masked(table, period=period)], ctx, [table]),
)
