"""Potentials from users' functions, and neighbour lists for models that are not local."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gradlib.atomistic._api import arguments
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._function_model import probing
from gradlib.atomistic._function_model.model import FunctionModel
from gradlib.atomistic._function_model.site import NUMERIC, Site, SiteFunction
from gradlib.atomistic._model.reading import checked_dtype
from gradlib.atomistic._neighbors.layout import ListSpec
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS
from gradlib.atomistic._runtime.forks import require_jax
from gradlib.tabulate.table import Table

if TYPE_CHECKING:
    import ase


def from_function(
    site_energy: Callable[[Any, Site], Any],
    parameters: Any = None,
    *,
    rcut: float,
    type_map: Sequence[str],
    dtype: DTypeLike | None = None,
) -> Potential:
    """The potential whose energy is the sum of `site_energy(parameters, site)` over all atoms.

    >>> import jax.numpy as jnp
    >>> from gradlib import atomistic
    >>> def springs(stiffness, site):
    ...     return jnp.where(site.mask, stiffness / 4 * (site.distances - 3) ** 2, 0).sum()
    >>> model = atomistic.from_function(springs, 2.0, rcut=3.0, type_map=["Ar"])
    >>> model.evaluate([[0, 0, 0], [2, 0, 0]], ["Ar", "Ar"]).forces[1, 0].item()
    2.0

    Args:
        site_energy: a pure JAX function that gives one atom's energy in eV from its `Site`. Models of the same function
            share their compilations.
        parameters: any pytree of numbers, arrays and tables. It becomes `model.parameters`, with its floats in the
            model's dtype. Integers stay integers.
        rcut: the cutoff, in Å.
        type_map: the name of each type of atom.
        dtype: float32 or float64. The default is the widest among the arrays and tables in `parameters`, or else JAX's
            default float.

    Raises:
        ValueError: if the function does not return a scalar, if masked slots change its value, or if it is not finite
            for a lone atom. Under `jit` values are unknown, so the last two give NaN instead.
    """
    require_jax()
    if not callable(site_energy):
        raise TypeError(f"site_energy must be a function, but was a {type(site_energy).__name__}")
    try:
        hash(site_energy)
    except TypeError:
        raise TypeError(
            f"site_energy must be hashable, as a plain function is, but was a {type(site_energy).__name__}; put its "
            "numbers into parameters, or wrap it in a function"
        ) from None
    rcut, has_x64 = arguments.checked_number("rcut", rcut), jax.dtypes.canonicalize_dtype(float) == np.float64
    function = SiteFunction(site_energy, rcut, arguments.checked_type_map(type_map), has_x64)
    parameters = jax.tree.map_with_path(_as_array, parameters)
    dtype = _widest_float(parameters) if dtype is None else checked_dtype(dtype)
    assert dtype is not None
    parameters = jax.tree.map(lambda leaf: _cast(leaf, dtype), parameters, is_leaf=arguments.is_table)
    zero = jnp.zeros((), dtype)
    model = FunctionModel(parameters, zero, function, probing.scratch_factor(function, parameters, dtype))
    probing.require_finite_lone_atoms(function, parameters, zero)
    return Potential(model.with_parameters(parameters))


def neighbor_list(
    atoms: "ase.Atoms | Iterable[ase.Atoms]",
    rcut: float,
    *,
    skin: float = 0.0,
    capacity: int | Sequence[int] | None = None,
) -> Neighbors:
    """A neighbour list that belongs to no model, for `Neighbors.edges`. It treats all atoms as one type.

    Args:
        atoms: an `ase.Atoms`. Several of one size give one stacked list, for `jax.vmap`.
        rcut: the cutoff, in Å.
        skin: as for `Potential.neighbors`.
        capacity: the slots for each atom, or the `capacity` of another list. The default is as for
            `Potential.neighbors`.
    """
    import ase

    def without_elements(each: Any) -> ase.Atoms:
        if not arguments.is_atoms(each):
            raise TypeError(f"atoms must be an ase.Atoms or several of them, but held a {type(each).__name__}")
        return ase.Atoms(positions=each.positions, cell=each.cell, pbc=each.pbc)

    is_one = arguments.is_atoms(atoms) or not isinstance(atoms, Iterable)
    structures = without_elements(atoms) if is_one else list(map(without_elements, atoms))
    if not is_one and not structures:
        raise ValueError("atoms must be an ase.Atoms or several of them, but was empty")
    model = Potential(_CutoffAlone(arguments.checked_number("rcut", rcut)))
    return model.neighbors(structures, skin=skin, capacity=capacity)


@dataclasses.dataclass(frozen=True)
class _CutoffAlone(LocalModel):
    """As much of a model as a list needs."""

    rcut: float
    type_map = ("X",)  # ASE's symbol for an atom of no element

    @property
    def list_spec(self) -> ListSpec:
        return ListSpec(self.type_map, (self.rcut,), ((MAX_NEIGHBORS,),), False)


def _as_array(path: Any, leaf: Any) -> Array:
    if not isinstance(leaf, NUMERIC):
        raise TypeError(
            f"parameters{jax.tree_util.keystr(path)} must be a number, an array or a table, but was a "
            f"{type(leaf).__name__}; let site_energy close over it"
        )
    return arguments.own_copy(leaf)


def _widest_float(parameters: Any) -> np.dtype:
    """Python numbers do not count, as in JAX's own promotion."""
    typed = [leaf for leaf in jax.tree.leaves(parameters) if not jax.typeof(leaf).weak_type]
    floats = [leaf.dtype for leaf in typed if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.result_type(np.float32, *floats) if floats else jnp.result_type(float)


def _cast(leaf: Array | Table, dtype: Any) -> Array | Table:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf.astype(dtype)
    return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf
