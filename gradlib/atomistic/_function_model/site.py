"""What a user's function is given, and how it is called."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._neighbors.slots import within_cutoff

NUMERIC = Array, np.ndarray, np.number, np.bool_, int, float, complex


class Site(NamedTuple):
    """One atom and its neighbours, as the function of `from_function` sees them.

    The neighbours are in K slots, in no particular order. K changes from one structure to another, and some slots are
    masked. A masked slot has type 0 and a vector of length `rcut`, so that a formula stays finite there.

    Attributes:
        vectors: [K, 3], from the atom to each neighbour, periodic images included, in Å.
        distances: [K], the lengths of the vectors.
        types: [K], the neighbours' indices into `type_map`.
        center_type: [], the atom's own index.
        mask: [K], true for a neighbour that is closer than `rcut`.
    """

    vectors: Array
    distances: Array
    types: Array
    center_type: Array
    mask: Array


@dataclasses.dataclass(frozen=True)
class SiteFunction:
    """The user's function, with all that is fixed about it. Models with equal records share their compilations."""

    function: Callable[[Any, Site], Any]
    rcut: float
    type_map: tuple[str, ...]
    had_x64: bool
    """Whether `jax_enable_x64` was on when the model was made."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, parameters: Any, vectors: Array, filled: Any, types: Any, center_types: Any) -> Array:
        """The energies [atoms], from the slots [atoms, K, ...]."""
        vectors, distances, mask = within_cutoff(vectors, filled, self.rcut)
        sites = Site(vectors, distances, jnp.where(mask, types, 0), jnp.asarray(center_types), mask)
        # The host functions turn x64 on. That must not turn the constants in a float32 function into float64.
        keeps_setting = self.had_x64 or vectors.dtype == jnp.float64
        with contextlib.nullcontext() if keeps_setting else jax.enable_x64(False):
            return jax.vmap(lambda site: _checked_energy(self.function(parameters, site)))(sites).astype(vectors.dtype)


def _checked_energy(result: Any) -> Array:
    wanted = "site_energy must return a scalar, the energy of one atom"
    if not isinstance(result, NUMERIC):
        raise ValueError(f"{wanted}, but returned {'None' if result is None else f'a {type(result).__name__}'}")
    if shape := jnp.shape(result):
        advice = "sum it over the neighbours, and over the last axis of a table's result"
        raise ValueError(f"{wanted}, but returned an array of shape {shape}; {advice}")
    if jnp.iscomplexobj(result):
        raise TypeError(f"site_energy must return a real number, but returned {jnp.result_type(result)}")
    return jnp.asarray(result)
