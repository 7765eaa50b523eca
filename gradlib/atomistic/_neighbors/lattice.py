"""Arithmetic on cells for traced code, in closed form: no LAPACK call, and the same for any periodicity."""

import jax.numpy as jnp
from jax import Array

from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._neighbors.structure import Periodicity


def times(vectors: Array, matrix: Array) -> Array:
    """`vectors @ matrix` for three components, in full precision and in a form that XLA fuses."""
    return sum((vectors[..., axis, None] * matrix[axis] for axis in (1, 2)), vectors[..., 0, None] * matrix[0])


def outer_sum(first: Array, second: Array) -> Array:
    """The sum of the outer products of two arrays of vectors [..., 3]: [3, 3]."""
    if not hardware.is_accelerator():
        return jnp.einsum("...i,...j->ij", first, second, precision="highest")
    # As a matrix product this is one tile, and so work for one of a GPU's processors.
    return jnp.stack([jnp.stack([(first[..., i] * second[..., j]).sum() for j in range(3)]) for i in range(3)])


def reciprocal(cell: Array, pbc: Periodicity) -> Array:
    """The matrix that makes positions fractional. An open axis is a unit vector at right angles to the others."""
    if not any(pbc):
        return jnp.eye(3, dtype=cell.dtype)
    rows = {axis: cell[axis] for axis in range(3) if pbc[axis]}
    for axis in (axis for axis in range(3) if not pbc[axis]):
        first, *others = rows.values()
        second = others[0] if others else (jnp.arange(3) == jnp.abs(first).argmin()).astype(cell.dtype)
        normal = jnp.cross(first, second)
        rows[axis] = normal / jnp.sqrt((normal**2).sum())
    normals = [jnp.cross(rows[(axis + 1) % 3], rows[(axis + 2) % 3]) for axis in range(3)]
    return jnp.stack(normals, axis=1) / (rows[0] * normals[0]).sum()


def least_stretch(strain: Array) -> Array:
    """A factor below which `1 + strain` shortens no vector. Exact for a rotation and for a scaling along the axes."""
    deformation = jnp.eye(3, dtype=strain.dtype) + strain
    metric = times(deformation, deformation.T)
    gershgorin = (2 * jnp.diagonal(metric) - jnp.abs(metric).sum(1)).min()
    return jnp.sqrt(jnp.maximum(gershgorin, 0))
