"""The arguments of the public functions, checked and in standard form. An `ase.Atoms` may stand for a structure."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib._core.advice import spelled
from gradlib._core.arguments import is_traced, static
from gradlib._core.tangents import moving_leaves
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.sites import Inputs
from gradlib.atomistic._neighbors.neighbor_list import Neighbors, checked_geometry, require_fit
from gradlib.atomistic._neighbors.structure import Structure, blaming, checked_structure, floats
from gradlib.atomistic._runtime.forks import require_jax
from gradlib.atomistic.formats.datasets import ase_data
from gradlib.atomistic.formats.structures import type_names
from gradlib.tabulate.table import Table

if TYPE_CHECKING:
    import ase

Positions: TypeAlias = "ArrayLike | ase.Atoms"
Types = ArrayLike | Sequence[int] | Sequence[str]
Pbc = bool | Sequence[bool] | np.ndarray | None

_ROUNDING_OF_Q = 1e-12

PREPARED_CANNOT_BE_TRAINED = (
    "a prepared model cannot be trained, or differentiated in its weights; use the model from before `prepared`, and "
    "change its weights through with_parameters"
)


def is_atoms(value: Any) -> bool:
    """Without importing ASE: whoever holds an `Atoms` has done that."""
    return "ase" in sys.modules and isinstance(value, sys.modules["ase"].Atoms)


def structure_of(model: LocalModel, positions: Any, types: Any, cell: Any, pbc: Any) -> Structure:
    require_jax()
    if is_atoms(atoms := positions):
        if types is not None or cell is not None:
            raise ValueError("types and cell must be left out beside an ase.Atoms, which has its own, but were given")
        positions, types, cell = atoms.positions, type_names.names_of(atoms), atoms.cell.array
        pbc = atoms.pbc if pbc is None else pbc
    elif types is None:
        raise TypeError(f"types must be given unless positions is one ase.Atoms, but that was a {type(atoms).__name__}")
    return checked_structure(model.type_map, positions, types, cell, pbc)


def one_or_several(model: LocalModel, positions: Any, types: Any, cell: Any, pbc: Any) -> tuple[list[Structure], bool]:
    """One structure, or several `ase.Atoms` whose lists can stack; and whether it is the latter."""
    may_be_several = types is None and isinstance(positions, Iterable) and not hasattr(positions, "shape")
    several = list(positions) if may_be_several and not is_atoms(positions) else []
    if not any(map(is_atoms, several)):
        return [structure_of(model, positions, types, cell, pbc)], False
    structures = []
    for number, atoms in enumerate(several):
        if not is_atoms(atoms):
            raise TypeError(f"structures must all be ase.Atoms, but structure {number} was a {type(atoms).__name__}")
        with blaming(f"structure {number}"):
            structures.append(structure_of(model, atoms, None, cell, pbc))
        first, own = (f"{len(each.types)} atoms and pbc {each.pbc}" for each in (structures[0], structures[-1]))
        if own != first:
            raise ValueError(
                f"structures must have one size and one pbc to share a list, but structure 0 has {first}, and "
                f"structure {number} has {own}; Batches pads structures of any sizes"
            )
    return structures, True


def parameters_of(model: LocalModel, positions: Any, fparam: Any, aparam: Any) -> dict[str, Any]:
    """Those that are given, or else those of an `ase.Atoms`. These may be for another model, so this one must ask."""
    given = {"fparam": fparam, "aparam": aparam}
    asked = [name for name, count in model.input_counts.items() if count and given[name] is None]
    return given | {name: ase_data.label(positions, name) for name in asked if is_atoms(positions)}


def for_host(model: LocalModel, positions: Any, types: Any, cell: Any, pbc: Any, fparam: Any, aparam: Any) -> Structure:
    """The structure that a host function was given, with its `fparam` and `aparam`."""
    if model.ensemble_shape:
        raise ValueError("this needs a single model, not an ensemble; call it on each member, or vmap `energy`")
    if is_traced((model, fparam, aparam)):
        raise TypeError(
            "the model, fparam and aparam must be concrete here, but were traced; "
            "inside of JAX's transformations use `energy`, with jax.grad or jax.hessian for its derivatives"
        )
    structure, given = structure_of(model, positions, types, cell, pbc), parameters_of(model, positions, fparam, aparam)
    return structure._replace(**checked_inputs(model, given["fparam"], given["aparam"], len(structure.types), np))


def checked_inputs(model: LocalModel, fparam: Any, aparam: Any, atoms: int, xp: Any = jnp) -> dict[str, Any]:
    """`fparam` as [fparams] and `aparam` as [atoms, aparams], each None if the model has no such input."""
    given = {"fparam": (model.default_fparam if fparam is None else fparam, ()), "aparam": (aparam, (atoms,))}
    return {name: _checked_input(name, *given[name], count, xp) for name, count in model.input_counts.items()}


def _checked_input(name: str, values: Any, leading: tuple[int, ...], count: int, xp: Any) -> Any:
    if not count:
        if values is not None and np.size(values):
            raise ValueError(f"{name} must be None, since this model takes none, but had shape {np.shape(values)}")
        return None
    shape = (*leading, count)
    if values is None:
        advice = f"; give {option}" if (option := spelled(name, ["X"] * count)) else ""
        raise ValueError(f"this model needs {name}, of shape {shape}, but none was given{advice}")
    try:
        values = xp.array(values, float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers of shape {shape}, but was {values!r}") from None
    if values.shape in (shape, (1, *shape), (math.prod(shape),)) or (count == 1 and values.shape == leading):
        values = values.reshape(shape)
    elif values.shape not in ((count,), ()) or values.size != count:
        raise ValueError(f"{name} must have shape {shape}, but had {values.shape}")
    if xp is np and not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, but held {values[~np.isfinite(values)][0]}")
    return xp.broadcast_to(values, shape)


def many_for_host(model: LocalModel, structures: Any) -> list[Structure]:
    """`for_host` of each `ase.Atoms`, or tuple of `positions, types` and perhaps `cell`."""
    if is_atoms(structures):
        raise TypeError("structures must be several, but was one ase.Atoms; put it in a list, or call evaluate")
    found = []
    for number, each in enumerate(structures):
        if not is_atoms(each) and not (isinstance(each, tuple | list) and len(each) in (2, 3)):
            kinds = "ase.Atoms or tuples (positions, types, cell)"
            raise TypeError(f"structures must be {kinds}, but structure {number} was a {type(each).__name__}")
        positions, types, cell = (each, None, None) if is_atoms(each) else (*each, None)[:3]
        with blaming(f"structure {number}"):
            found.append(for_host(model, positions, types, cell, None, None, None))
    return found


def motion_of(positions: Any, velocities: Any, masses: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The velocities and masses that are given, or else those of an `ase.Atoms`."""
    if is_atoms(positions):
        velocities = positions.get_velocities() if velocities is None else velocities
        masses = positions.get_masses() if masses is None else masses

    def checked(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
        if values is None:
            raise TypeError(f"{name} must be given unless positions is an ase.Atoms, but was None")
        if (array := floats(name, values)).shape != shape:
            raise ValueError(f"{name} must have shape {shape}, but had {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite, but held {array[~np.isfinite(array)][0]}")
        return array

    return checked("velocities", velocities, (n, 3)), checked("masses", masses, (n,))


def with_masses(model: LocalModel, atoms: Any, fparam: Any, aparam: Any) -> tuple[Structure, np.ndarray]:
    """`for_host` of an `ase.Atoms`, and its masses."""
    if not is_atoms(atoms):
        raise TypeError(f"atoms must be an ase.Atoms, which has the masses, but was a {type(atoms).__name__}")
    structure, masses = for_host(model, atoms, None, None, None, fparam, aparam), atoms.get_masses()
    if not atoms.numbers.all() and "masses" not in atoms.arrays:  # ASE would give them a mass of 1
        raise ValueError("atoms that are not elements must be given their masses, with atoms.set_masses")
    if len(wrong := masses[~(np.isfinite(masses) & (masses > 0))]):
        raise ValueError(f"masses must be positive and finite, but held {wrong[0]}")
    return structure, masses


def checked_qpoints(qpoints: Any, pbc: Sequence[bool]) -> np.ndarray:
    """[count, 3]"""
    array = floats("qpoints", qpoints)
    if (array := array.reshape(0, 3) if array.shape == (0,) else array).shape[1:] != (3,):
        raise ValueError(f"qpoints must have shape (count, 3), but had {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"qpoints must be finite, but held {array[~np.isfinite(array)][0]}")
    if len(wrong := array[(np.abs(array) > _ROUNDING_OF_Q) @ ~np.array(pbc)]):
        raise ValueError(f"qpoints must be 0 along an open axis, but one was {wrong[0].tolist()} and pbc was {pbc}")
    return array


def checked_atoms(atoms: Any, n: int, name: str = "atoms") -> np.ndarray:
    """Indices from 0 to n - 1. None stands for all."""
    indices = np.arange(n) if atoms is None else np.asarray(atoms)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of indices, but was {atoms!r}")
    if (outside := indices[(indices < -n) | (indices >= n)]).size:
        raise ValueError(f"{name} must be indices of the {n} atoms, but held {outside[0]}")
    return indices.astype(np.intp) % max(n, 1)


def traced_atoms(atoms: Any, n: int) -> Any:
    """`checked_atoms` for a pure function, where the range of traced indices cannot be checked."""
    if not is_traced(atoms):
        return checked_atoms(atoms, n).astype(np.int32)
    if (array := jnp.asarray(atoms)).ndim != 1 or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"atoms must be a list of indices, but had shape {array.shape} and dtype {array.dtype}")
    return array.astype(int)


def geometry(model: LocalModel, positions: Any, cell: Any, neighbors: Neighbors) -> Inputs:
    """The positions and the cell of a pure function, in the wider of their own dtype and the model's."""
    if model.ensemble_shape:
        raise ValueError("this needs a single model, not an ensemble; map over it with jax.vmap")
    require_traceable(model)
    require_fit(model.list_spec, neighbors)
    positions, cell = checked_geometry(neighbors, positions, cell)
    dtype = jnp.promote_types(positions.dtype, model.dtype)
    return Inputs(positions.astype(dtype), cell.astype(dtype))


def for_traced(model: LocalModel, positions: Any, cell: Any, neighbors: Neighbors, fparam: Any, aparam: Any) -> Inputs:
    inputs = geometry(model, positions, cell, neighbors)
    return inputs._replace(**checked_inputs(model, fparam, aparam, len(inputs.positions)))


@jax.custom_jvp
def untrainable(model: LocalModel) -> LocalModel:
    """`model`, refusing a derivative in its arrays. Some are derived from others, so such a derivative is wrong."""
    return model


def _refuse_tangents(primals: tuple[LocalModel], tangents: tuple[Any]) -> tuple[LocalModel, Any]:
    if moving_leaves(primals, tangents):
        raise ValueError(PREPARED_CANNOT_BE_TRAINED)
    return primals[0], tangents[0]


untrainable.defjvp(_refuse_tangents, symbolic_zeros=True)


def own_precision(model: LocalModel) -> Any:
    """A context in which a float64 model stays float64, whatever `jax_enable_x64` is."""
    require_jax()
    return jax.enable_x64(model.dtype == np.float64 or jax.dtypes.canonicalize_dtype(float) == np.float64)


def require_traceable(model: LocalModel) -> None:
    require_jax()
    if jax.dtypes.canonicalize_dtype(model.dtype) != model.dtype:
        raise ValueError("this model is float64, which needs jax_enable_x64; turn it on, or load or make it as float32")


def checked_type_map(type_map: Any) -> tuple[str, ...]:
    names = () if isinstance(type_map, str | set) or not isinstance(type_map, Iterable) else tuple(type_map)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"type_map must be a list of different symbols, such as ['O', 'H'], but was {type_map!r}")
    return tuple(map(str, names))


def checked_number(name: str, value: Any, *, zero: bool = False) -> float:
    number = np.asarray(static(name, value))
    if number.shape or number.dtype.kind not in "iuf" or not 0 <= number < np.inf or (number == 0 and not zero):
        raise ValueError(f"{name} must be a {'number, 0 or more' if zero else 'positive number'}, but was {value!r}")
    return float(number)


def weights_like(present: Any, parameters: Any) -> Any:
    """`parameters`, which must have the structure and shapes of `present`, in its dtypes. Tables may change length."""
    wanted: object = jax.tree.structure(present)
    if wanted != (given := jax.tree.structure(parameters)):
        raise ValueError(f"parameters must have the structure of model.parameters, {wanted}, but had {given}")

    def checked(path: Any, old: Any, new: Any) -> Array | Table:
        name = f"parameters{jax.tree_util.keystr(path)}"
        if is_table(old):
            if (new.knots.shape[:-1], new.width) != (old.knots.shape[:-1], old.width):
                raise ValueError(f"{name} must have the width and the stack of {old}, but was {new}")
            return jax.tree.map(own_copy, new if new.dtype == old.dtype else new.astype(old.dtype))
        if jnp.shape(new) != old.shape:
            raise ValueError(f"{name} must have shape {old.shape}, but had {jnp.shape(new)}")
        if not jnp.issubdtype(old.dtype, jnp.inexact) and jnp.issubdtype(jnp.result_type(new), jnp.inexact):
            raise TypeError(
                f"{name} must hold {old.dtype} as before, but held floats; make the model with floats there"
            )
        return own_copy(new, old.dtype)

    return jax.tree.map_with_path(checked, present, parameters, is_leaf=is_table)


def own_copy(values: Any, dtype: Any = None) -> Array:
    """JAX may share memory with a NumPy array, and the caller may go on to change that in place."""
    return jnp.asarray(np.array(values) if isinstance(values, np.ndarray) else values, dtype)


def is_table(node: Any) -> bool:
    return isinstance(node, Table)
