"""A product with one matrix of a stack, where traced code picks the matrix.

Under `vmap`, plain indexing would copy a whole network for each block of each lane. So the product is a primitive.
It collects the blocks of all lanes, and then multiplies them in the cheapest of three ways.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradlib._core.rules import vary_alike
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.atomistic._runtime.tuning import tuning


@dataclasses.dataclass(frozen=True, eq=False)
class Picked:
    """Stands for `stack[index]` in a `Layer`."""

    stack: Array
    index: Array

    def __len__(self) -> int:
        return self.stack.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype


def times(x: Array, w: Array | Picked) -> Array:
    """`x @ w`, in full precision."""
    if not isinstance(w, Picked):
        return jnp.matmul(x, w, precision="highest")
    rows = x.reshape(1, -1, x.shape[-1]).astype(w.dtype)
    return _bind(rows, w.stack, w.index[None], transposed=False).reshape(*x.shape[:-1], w.stack.shape[2])


def _bind(x: Array, stack: Array, indices: Array, *, transposed: bool) -> Array:
    """`x` [blocks, rows, inputs] times `stack[indices]`, or times the transposes of those."""
    return _product_p.bind(*vary_alike((x, stack, indices)), transposed=transposed)


def _products(x: Array, matrices: Array, transposed: bool) -> Array:
    return jnp.einsum("...ri,...oi->...ro" if transposed else "...ri,...io->...ro", x, matrices, precision="highest")


def _one_by_one(x: Array, stack: Array, indices: Array, transposed: bool) -> Array:
    return _products(x, stack[indices], transposed)


def _with_every_matrix(x: Array, stack: Array, indices: Array, transposed: bool) -> Array:
    blocks, rows, inputs = x.shape
    found = _products(jnp.broadcast_to(x.reshape(-1, inputs), (len(stack), blocks * rows, inputs)), stack, transposed)
    return found.reshape(len(stack), blocks, rows, -1)[indices, jnp.arange(blocks)]


def _in_order(x: Array, stack: Array, indices: Array, transposed: bool) -> Array:
    """Sorts the blocks, and takes each matrix through its own in steps. A later matrix overwrites any overshoot."""
    step, order = _blocks_in_step(x, stack), jnp.argsort(indices)
    bounds = jnp.searchsorted(indices[order], jnp.arange(len(stack) + 1, dtype=indices.dtype), method="compare_all")
    in_order = x[jnp.pad(order, (0, step))]

    def with_matrix(index: Array, found: Array) -> Array:
        matrix = stack[index]

        def add_step(number: Array, found: Array) -> Array:
            start = bounds[index] + number * step
            some = jax.lax.dynamic_slice_in_dim(in_order, start, step)
            return jax.lax.dynamic_update_slice_in_dim(found, _products(some, matrix, transposed), start, 0)

        return jax.lax.fori_loop(0, -((bounds[index] - bounds[index + 1]) // step), add_step, found)

    zeros = jnp.zeros_like(in_order, shape=(*in_order.shape[:2], stack.shape[2 - transposed]))
    return jax.lax.fori_loop(0, len(stack), with_matrix, vary_alike((zeros, x))[0])[jnp.argsort(order)]


def _blocks_in_step(x: Array, stack: Array) -> int:
    """Long steps overshoot more, and short ones read the matrix more often."""
    best = math.sqrt(2 * tuning().block_overhead * x.shape[0] * x.shape[1] / len(stack))
    return max(1, 2 ** round(math.log2(best)) // x.shape[1])


@broadcasting
def _cheapest(x: Array, stack: Array, indices: Array, *, transposed: bool, may_loop: bool = False) -> Array:
    """JAX can transpose the result unless it `may_loop`."""
    if any(map(jax.export.is_symbolic_dim, x.shape)) or not x.size:
        return _one_by_one(x, stack, indices, transposed)
    (blocks, rows, _), copy = x.shape, 3 * tuning().block_overhead  # costs are in rows of a product
    costs = {_one_by_one: blocks * (rows + copy), _with_every_matrix: len(stack) * (blocks * rows + copy / 3)}
    if may_loop:
        costs[_in_order] = blocks * rows + len(stack) * (2 * copy + _blocks_in_step(x, stack) * rows)
    return min(costs, key=costs.__getitem__)(x, stack, indices, transposed)


def _transpose(g: Any, x: Any, stack: Any, indices: Array, *, transposed: bool) -> list[Array | None]:
    if type(g) is ad.Zero:
        return [None] * 3
    if ad.is_undefined_primal(x):
        return [_bind(g, stack, indices, transposed=not transposed), None, None]
    by_stack = jax.linear_transpose(lambda stack: _cheapest(x, stack, indices, transposed=transposed), stack.aval)
    return [None, *by_stack(g), None]


def _batched(operands: Sequence[Array], axes: Sequence[int | None], *, transposed: bool) -> tuple[Array, int]:
    if axes[1] is not None or jax.sharding.get_abstract_mesh().explicit_axes:  # such lanes cannot be merged
        return jax.vmap(functools.partial(_cheapest, transposed=transposed), tuple(axes))(*operands), 0
    x, stack, indices = operands
    lanes = next(array.shape[axis] for array, axis in zip(operands, axes) if axis is not None)
    x, axis = batching.bdim_at_front(x, axes[0], lanes), int(axes[2] is None)
    if axes[2] is None:  # the lanes become more rows of the same blocks
        x = x.swapaxes(0, 1)
    else:
        indices = batching.bdim_at_front(indices, axes[2], lanes).reshape(-1)
    found = _bind(jax.lax.collapse(x, axis, axis + 2), stack, indices, transposed=transposed)
    return found.reshape(*x.shape[:3], found.shape[-1]), axis


_product_p = Primitive("product_with_picked_matrix")
_product_p.def_impl(_cheapest)
_product_p.def_abstract_eval(
    lambda x, stack, _, transposed: x.update(shape=(*x.shape[:2], stack.shape[2 - transposed]))
)
ad.defjvp(
    _product_p,
    lambda tangent, _, stack, indices, transposed: _bind(tangent, stack, indices, transposed=transposed),
    lambda tangent, x, _, indices, transposed: _bind(x, tangent, indices, transposed=transposed),
    None,
)
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batched
mlir.register_lowering(_product_p, mlir.lower_fun(functools.partial(_cheapest, may_loop=True), multiple_results=False))
