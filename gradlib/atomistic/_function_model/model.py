"""A user's function as the engine sees it."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine.protocol import LocalModel, Sites
from gradlib.atomistic._function_model import probing
from gradlib.atomistic._function_model.site import SiteFunction
from gradlib.atomistic._neighbors.layout import Layout, ListSpec
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS
from gradlib.atomistic._neighbors.slots import spread_directions
from gradlib.atomistic._runtime.tracing import STATIC, pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FunctionModel(LocalModel):
    """`LocalModel` describes the methods."""

    weights: Any
    zero: Array
    """It carries the dtype and the axis of an ensemble, as there may be no weights. It is NaN if the function was found
    to forget its mask under `jit`, where that could not be raised."""
    function: SiteFunction = dataclasses.field(metadata=STATIC)
    scratch_factor: float = dataclasses.field(metadata=STATIC)

    takes_pooled_slots = True
    runs_on_tables = True  # `scratch_factor` alone says how much memory an atom takes
    causes_of_nan = (
        "site_energy or its derivative is not finite for some atom. The usual causes are a distance or a density "
        "beyond a table whose outside is 'nan', a root, norm or arccos at the end of its range, and NaN in the "
        "parameters"
    )

    def __repr__(self) -> str:
        dtype, shape = (getattr(self.zero, name, None) for name in ("dtype", "shape"))  # or it is a tree of axes
        facts = f"function {self.function.name}, type_map={list(self.type_map)}, rcut={self.function.rcut:g}"
        return f"{facts}, dtype={dtype}" + (f", ensemble of {shape[0]}" if shape else "")

    @property
    def type_map(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.function.type_map

    @property
    def dtype(self) -> np.dtype:
        return self.zero.dtype

    @property
    def list_spec(self) -> ListSpec:
        return ListSpec(self.type_map, (self.function.rcut,), ((MAX_NEIGHBORS,),), False, self.scratch_factor)

    def atomic_values(self, layout: Layout, sites: Sites) -> Array:
        types = jnp.broadcast_to(sites.slots(layout).types(), sites.filled.shape)
        arrays = sites.vectors, sites.filled, types, sites.types, sites.is_atom
        *slots, center_types, is_atom = (jax.lax.collapse(jnp.asarray(array), 0, 2) for array in arrays)
        if not types.shape[-1]:  # a maximum over the neighbours, for one, needs a slot
            slots = [jnp.pad(array, [(0, 0), (0, 1), (0, 0)][: array.ndim]) for array in slots]
        energies = self.function(self.weights, *_without_padding([*slots, center_types], is_atom, self.function.rcut))
        return energies.reshape(sites.types.shape) + 0 * jax.lax.stop_gradient(self.zero)

    @property
    def ensemble_shape(self) -> tuple[int, ...]:
        return np.shape(self.zero)

    @property
    def parameters(self) -> Any:
        return self.weights

    @property
    def functional_form(self) -> Hashable:
        return self.function

    def with_parameters(self, parameters: Any) -> Self:
        """It checks the mask again, since the old parameters may have hidden its absence, as zeros do."""
        zero = probing.zero_if_masked(self.function, parameters, self.zero)
        return dataclasses.replace(self, weights=parameters, zero=zero)


def _without_padding(arrays: list[Array], is_atom: Array, rcut: float) -> list[Array]:
    """The arguments of a `SiteFunction`, with a copy of a real atom in each empty place of the blocks.

    Those places would look like lone atoms. The energy may have an infinite slope there, as the root of a density does,
    and that would put NaN into the gradient of the parameters. With no atom to copy, three neighbours are made up.
    """
    slots = arrays[1].shape[1]
    made_up = 0.75 * rcut * spread_directions(slots), np.arange(slots) < 3, 0, 0
    first, found = is_atom.argmax(), []
    for array, default in zip(arrays, made_up):
        copy = jnp.where(is_atom.any(), jax.lax.stop_gradient(array)[first], np.asarray(default, array.dtype))
        found.append(jnp.where(jnp.expand_dims(is_atom, range(1, array.ndim)), array, copy))
    return found
