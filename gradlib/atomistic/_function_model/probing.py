"""Tries a user's function on made-up sites: to find the usual mistakes, and to learn how much memory it takes."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from gradlib._core.arguments import is_traced
from gradlib.atomistic._function_model.site import SiteFunction
from gradlib.atomistic._neighbors.slots import spread_directions
from gradlib.atomistic._runtime.tracing import broadcasting

_DISTANCES = np.array(
    [[2, 2, 2, 2, 2, 2], [0.6, 2, 2, 2, 2, 2], [0.9, 0.8, 0.95, 2, 2, 2], [0.5, 0.7, 0.45, 0.9, 0.6, 2]]
)
"""In units of the cutoff, with a row for each made-up site. The first is a lone atom."""
_ADDED_SLOTS = 13, 17  # before and after those

_MANY_ATOMS, _USUAL_SLOTS = 2**16, 64  # so many atoms that the parameters are small beside any array for each atom
_SE_E2_A_NUMBERS = 1024  # in its largest array, for each atom
_LEAST_SCRATCH_FACTOR = 1 / 4


def scratch_factor(function: SiteFunction, parameters: Any, dtype: np.dtype) -> float:
    """`ListSpec.scratch_factor`, judged by the largest array that the function makes, as a power of two."""
    largest = max(math.prod(array.shape) for array in _arrays(_traced(function, parameters, dtype))) // _MANY_ATOMS
    return max(_LEAST_SCRATCH_FACTOR, 2 ** math.ceil(math.log2(largest / _SE_E2_A_NUMBERS)))


def require_finite_lone_atoms(function: SiteFunction, parameters: Any, zero: Array) -> None:
    """It checks nothing under `jit`, where a lone atom then simply gives NaN."""
    energies = _tried(function, *jax.lax.stop_gradient((parameters, zero)))[0][..., 0]
    if not is_traced(energies) and not (is_finite := np.isfinite(energies).all(0)).all():
        name = function.type_map[is_finite.argmin()]
        raise ValueError(
            f"site_energy must be finite for a lone atom, whose slots are all masked, but was not for one of type "
            f"{name}. The usual causes are a division by a sum over the neighbours, the logarithm of such a sum, and "
            "a table that gives NaN at rcut or at a density of 0"
        )


def zero_if_masked(function: SiteFunction, parameters: Any, zero: Array) -> Array:
    """`zero`, if masked slots leave the energy alone. If they do not, it raises, or gives NaN under `jit`."""
    tried = functools.partial(_tried, function)
    energies, differs = (jax.vmap(tried) if zero.ndim else tried)(*jax.lax.stop_gradient((parameters, zero)))
    if not is_traced(differs) and np.any(differs):
        few, many = np.moveaxis(np.asarray(energies), -3, -1)[np.asarray(differs)][0]
        raise ValueError(
            f"site_energy must ignore masked slots, but its value went from {few:.9g} to {many:.9g} when more of them "
            "were added. Apply site.mask in every sum over the neighbours, as in "
            "jnp.where(site.mask, terms, 0).sum(), and rely on neither the number nor the order of the slots"
        )
    return jnp.where(differs.any((-2, -1)), jnp.nan, 0).astype(zero.dtype)


@functools.partial(jax.jit, static_argnums=0)
@broadcasting
def _tried(function: SiteFunction, parameters: Any, zero: Array) -> tuple[Array, Array]:
    """The energies [2, types, sites] with few and with many masked slots, and where the two differ."""
    type_count, (site_count, slots) = len(function.type_map), _DISTANCES.shape
    center_types = np.arange(type_count, dtype=np.int32).repeat(site_count)
    distances = np.tile(_DISTANCES, (type_count, 1))
    vectors = (function.rcut * distances[..., None] * spread_directions(slots)).astype(zero.dtype)
    types = (center_types[:, None] + np.arange(slots, dtype=np.int32)) % type_count
    few: Any = vectors, np.ones(types.shape, bool), types, center_types
    many: Any = [np.pad(array, [(0, 0), _ADDED_SLOTS, (0, 0)][: array.ndim]) for array in few]
    with jax.default_matmul_precision("highest"):
        a, b = (function(parameters, *each).reshape(type_count, -1) for each in (few, many))

    # The order of the sums differs. Terms may cancel, so the rounding is judged against at least 1 eV.
    dtypes = {array.dtype for array in _arrays(_traced(function, parameters, zero.dtype)) if not array.weak_type}
    eps = max(float(jnp.finfo(dtype).eps) for dtype in (zero.dtype, *dtypes) if jnp.issubdtype(dtype, jnp.floating))
    agree = jnp.abs(a - b) <= eps ** (2 / 3) * jnp.maximum(jnp.abs(a), 1)
    return jnp.stack([a, b]), ~agree & (jnp.isfinite(a) | jnp.isfinite(b))  # a made-up site may lie beyond a table


def _traced(function: SiteFunction, parameters: Any, dtype: np.dtype) -> Jaxpr:
    slots = _MANY_ATOMS, _USUAL_SLOTS
    kinds = ((*slots, 3), dtype), (slots, bool), (slots, np.int32), (slots[:1], np.int32)
    traced = jax.make_jaxpr(broadcasting(function.__call__))(
        parameters, *(jax.ShapeDtypeStruct(*kind) for kind in kinds)
    )
    if is_traced(traced.consts):
        raise TypeError("site_energy must not close over a traced value; pass that value in parameters instead")
    return traced.jaxpr


def _arrays(jaxpr: Jaxpr) -> Iterator[Any]:
    """The type of every array that `jaxpr` computes and uses. A table under `vmap` leaves large unused ones."""
    used = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if used.isdisjoint(map(id, equation.outvars)):
            continue
        used.update(map(id, equation.invars))
        yield from (result.aval for result in equation.outvars if hasattr(result.aval, "shape"))
        for inner in jaxprs_in_params(equation.params):
            yield from _arrays(inner)
