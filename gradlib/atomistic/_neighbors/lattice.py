"""Arithmetic on cells, in NumPy or in traced code. It is in closed form, and the same for any periodicity."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.rules import vary_alike
from gradlib.atomistic._neighbors.structure import Periodicity


def times(vectors: Any, matrix: Any) -> Any:
    """`vectors @ matrix` for three components, in full precision and in a form that XLA fuses."""
    if isinstance(vectors, np.ndarray) and isinstance(matrix, np.ndarray):
        return vectors @ matrix
    rows = matrix.reshape(3, *[1] * (vectors.ndim - 1), 3)
    return sum((vectors[..., axis, None] * rows[axis] for axis in (1, 2)), vectors[..., 0, None] * rows[0])


def outer_sum(first: Array, second: Array) -> Array:
    """The sum of the outer products of two arrays of vectors [..., 3]: [3, 3]."""
    return _outer_sum_in_one_pass(*vary_alike((first, second)))


@jax.custom_jvp
def _outer_sum_in_one_pass(first: Array, second: Array) -> Array:
    """Nine separate sums take a dozen kernels on a GPU, and a matrix product is four times as slow on a CPU."""
    terms = [a * b for a in jnp.unstack(first, axis=-1) for b in jnp.unstack(second, axis=-1)]
    zeros = [np.zeros((), terms[0].dtype)] * 9
    sums = jax.lax.reduce(terms, zeros, lambda a, b: list(map(jax.lax.add, a, b)), (first.ndim - 2,))
    return jnp.stack(sums).reshape(3, 3, -1).sum(-1)


def _plain_outer_sum(first: Array, second: Array) -> Array:
    return (first[..., :, None] * second[..., None, :]).reshape(-1, 3, 3).sum(0)


_outer_sum_in_one_pass.defjvp(lambda primals, tangents: jax.jvp(_plain_outer_sum, primals, tangents))


def reciprocal(cell: Any, pbc: Periodicity, xp: Any = jnp) -> Any:
    """The matrix that makes positions fractional. An open axis is a unit vector at right angles to the others."""
    if not any(pbc):
        return xp.eye(3, dtype=cell.dtype)
    rows = {axis: cell[axis] for axis in range(3) if pbc[axis]}
    for axis in (axis for axis in range(3) if not pbc[axis]):
        first, *others = rows.values()
        second = others[0] if others else (xp.arange(3) == xp.abs(first).argmin()).astype(cell.dtype)
        normal = xp.cross(first, second)
        rows[axis] = normal / xp.sqrt((normal**2).sum())
    basis = xp.stack([rows[axis] for axis in range(3)])
    normals = xp.cross(xp.roll(basis, -1, 0), xp.roll(basis, -2, 0))
    return normals.T / (basis[0] * normals[0]).sum()


def least_stretch(strain: Any, xp: Any = jnp) -> Any:
    """A lower bound on how `1 + strain` scales a length. It is exact for a rotation or a scaling along the axes."""
    deformation = xp.eye(3, dtype=strain.dtype) + strain
    metric = times(deformation, deformation.T)
    gershgorin = (2 * xp.diagonal(metric) - xp.abs(metric).sum(1)).min()
    return xp.sqrt(xp.maximum(gershgorin, 0))
