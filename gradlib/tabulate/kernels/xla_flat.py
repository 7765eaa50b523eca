"""XLA kernels with no loop over atoms, so that they stay sharded and fill an accelerator."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from gradlib.tabulate import quintic


def contract(
    row: Array, offset: Array, gate: Array | None, table: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    parts = [
        jnp.einsum("nkc,nkm->ncm", part, _values(row, offset, gate, table, order), precision="highest")
        for order, part in zip(orders, weights)
    ]
    return sum(parts[1:], parts[0])


def expand(
    row: Array, offset: Array, gate: Array | None, table: Array, y: Array, *, orders: tuple[int, ...]
) -> list[Array]:
    return [jnp.einsum("ncm,nkm->nkc", y, _values(row, offset, gate, table, d), precision="highest") for d in orders]


def deposit(
    row: Array,
    offset: Array,
    gate: Array | None,
    y: Array,
    weights: Sequence[Array],
    *,
    orders: tuple[int, ...],
    rows: int,
) -> Array:
    basis = jnp.stack([jnp.stack(quintic.powers(offset, order), -1) for order in orders])
    moments = jnp.einsum("dnkp,dnkc->nkpc", basis, jnp.stack(weights), precision="highest")
    updates = jnp.einsum("nkpc,ncm->nkpm", moments, y, precision="highest")
    if gate is not None:
        updates *= gate[:, :, None]
    return jnp.zeros((rows, *updates.shape[2:]), y.dtype).at[row].add(updates, mode="promise_in_bounds")


def _values(row: Array, offset: Array, gate: Array | None, table: Array, order: int) -> Array:
    basis = quintic.powers(offset, order)
    terms = [
        basis[p][..., None] * table[:, p].at[row].get(mode="promise_in_bounds") for p in range(order, quintic.TERMS)
    ]
    values = sum(terms[1:], terms[0])
    return values if gate is None else values * gate
