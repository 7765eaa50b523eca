"""`push`, `pull` and `spread` from a backend's `contract` and `expand`, for where it has no kernel of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradlib.tabulate.kernels.gating import Gate
from gradlib.tabulate.kernels.xla_flat import are_few, mixed, total_of

_MOST_UNROLLED = 8  # a CPU's reduction over so short an axis is several times slower than additions


def kernel_of(backend: Any, name: str) -> Callable[..., Any]:
    """The backend's own kernel of that name, or else one from here."""
    if hasattr(backend, name):
        return getattr(backend, name)
    if name == "pull":
        return functools.partial(pull, backend.expand)
    if name == "push":
        return functools.partial(push, backend.contract)
    return functools.partial(spread, backend.contract)


def push(
    contract: Callable[..., Array],
    row: Array,
    offset: Array,
    gate: Gate | None,
    table: Array,
    weights: Array,
    weights_dot: Array,
    offset_dot: Array,
    *,
    orders: tuple[int, int],
) -> Array:
    return contract(row, offset, gate, table, (weights_dot, weights * offset_dot[..., None]), orders=orders)


def pull(
    expand: Callable[..., list[Array]],
    row: Array,
    offset: Array,
    gate: Gate | None,
    table: Array,
    weights: Array,
    y: Array,
    *,
    orders: tuple[int, int],
) -> list[Array]:
    values, slopes = expand(row, offset, gate, table, y, orders=orders)
    terms = slopes * weights
    return [
        values,
        total_of(jnp.unstack(terms, axis=-1)) if are_few(terms.shape[-1], _MOST_UNROLLED) else terms.sum(-1),
    ]


def spread(
    contract: Callable[..., Array],
    row: Array,
    offset: Array,
    table: Array,
    y: Array,
    weights: Sequence[Array],
    *,
    orders: tuple[int, ...],
) -> Array:
    alone, ones = (row.reshape(-1, 1), offset.reshape(-1, 1), None), jnp.ones((row.size, 1, 1), table.dtype)
    return total_of(
        contract(*alone, table, [ones], orders=(order,)).reshape(*row.shape, -1) * mixed(part, y)
        for order, part in zip(orders, weights)
    )
