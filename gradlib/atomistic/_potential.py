"""The `Potential`: a DeePMD energy model, on its networks or on tables."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib._core.arguments import static
from gradlib.atomistic import formats
from gradlib.atomistic._engine import diagnostics, energy, evaluation, hessians, on_device
from gradlib.atomistic._engine.diagnostics import Check
from gradlib.atomistic._engine.energy import Inputs
from gradlib.atomistic._engine.evaluation import Evaluation
from gradlib.atomistic._engine.hessians import Progress
from gradlib.atomistic._model import tables, writing
from gradlib.atomistic._model.descriptors import Descriptor
from gradlib.atomistic._model.fitting import Fitting
from gradlib.atomistic._model.network import STATIC
from gradlib.atomistic._model.source import Source
from gradlib.atomistic._neighbors import neighbor_list
from gradlib.atomistic._neighbors.host_search import find_pairs
from gradlib.atomistic._neighbors.neighbor_list import Blocks, Neighbors
from gradlib.atomistic._neighbors.sharding import over_blocks, with_auto_axes
from gradlib.atomistic._neighbors.structure import Structure, checked_structure
from gradlib.tabulate.table import Table

Types = ArrayLike | Sequence[int] | Sequence[str]
Pbc = bool | Sequence[bool] | np.ndarray | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Potential:
    """A DeePMD energy model. A pytree: pass it to compiled functions as an argument. Units are Å and eV.

    `evaluate`, `hessian` and `force_constants` take a structure and return NumPy values. `energy`, `descriptor` and
    `check` are pure functions of a list from `neighbors`, and work under all of JAX's transformations.

    Attributes:
        type_map: the name of each type of atom.
        min_nbor_dist: the shortest distance in the training data, or 0 if the file did not say.
        min_distance: the shortest distance that the tables cover, or None if there are no tables.
    """

    parts: tuple[Descriptor, ...]
    fitting: Fitting
    min_nbor_dist: Array
    min_distance: Array | None
    type_map: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    source: Source = dataclasses.field(metadata=STATIC)

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self.min_nbor_dist.dtype

    @property
    def rcut(self) -> float:
        """The cutoff; for a hybrid, the largest."""
        return max(part.settings.rcut for part in self.parts)

    @property
    def sel(self) -> tuple[int, ...]:
        """The number of neighbour slots, by type or in all, a hybrid's parts joined."""
        return sum((part.settings.sel for part in self.parts), ())

    @property
    def is_tabulated(self) -> bool:
        """Whether tables stand in for the embedding networks."""
        return self.min_distance is not None

    @property
    def _needs_one_type(self) -> bool:
        """Whether the type of an atom chooses among networks."""
        return self.fitting.networks.count > 1 or any(part.needs_one_type for part in self.parts)

    def evaluate(
        self,
        positions: ArrayLike,
        types: Types,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> Evaluation:
        """The energy, atomic energies, forces and virial of a structure.

        Warns if an atom has more neighbours than `sel`, or if atoms are closer than the tables cover.

        Args:
            positions: [n, 3]. Atoms may lie outside the cell.
            types: n element symbols, or indices into `type_map`, in any order.
            cell: [3, 3], with a lattice vector in each row. Those of open axes are ignored.
            pbc: one bool or three. The default is periodic if a cell is given.
            fparam: the frame parameters, if the model takes any.
            aparam: [n, aparams], the atom parameters, if the model takes any.

        Raises:
            ValueError: for NaN, coincident atoms, dependent cell vectors, an unknown type, a missing parameter, or
                more than 5000 neighbours of one atom.
        """
        structure = self._structure(positions, types, cell, pbc)
        return evaluation.evaluate(self, structure, evaluation.neighbors_for(self, structure), fparam, aparam)

    def hessian(
        self,
        positions: ArrayLike,
        types: Types,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """The second derivatives of the energy in the positions: [3n, 3n], atom by atom, in eV/Å².

        Periodic images move with their atom. The arguments are those of `evaluate`, and `progress(done, total)` is
        called as the work goes on.
        """
        structure = self._structure(positions, types, cell, pbc)
        rows = hessians.force_constants(self, structure, None, fparam, aparam, progress)
        return rows.reshape(structure.positions.size, structure.positions.size)

    def force_constants(
        self,
        positions: ArrayLike,
        types: Types,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        atoms: ArrayLike | Sequence[int] | None = None,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """The Hessian's rows for `atoms` (by default all), as phonopy wants them: [len(atoms), n, 3, 3].

        Only the surroundings of `atoms` are differentiated. The other arguments are those of `hessian`.
        """
        structure = self._structure(positions, types, cell, pbc)
        rows = hessians.force_constants(self, structure, atoms, fparam, aparam, progress)
        return np.ascontiguousarray(rows.swapaxes(1, 2))

    def neighbors(
        self,
        positions: ArrayLike,
        types: Types,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        skin: float = 0.0,
        capacity: int | Sequence[int] | None = None,
    ) -> Neighbors:
        """A neighbour list of fixed shape, from concrete values. It checks and warns like `evaluate`.

        Args:
            positions: as for `evaluate`, and so are `types`, `cell` and `pbc`.
            skin: the list stays good until an atom has moved by half of this. It changes no value.
            capacity: the slots for each type of neighbour, the skin included: one number, one for each type, or the
                `capacity` of another list. Lists of one capacity and number of atoms stack, whatever the elements.
                The default is what this structure needs, with some room to spare if there is a skin. If it is too
                small, a warning says what is needed and the list has `overflow` set.
        """
        structure = checked_structure(self.type_map, positions, types, cell, pbc)
        skin = checked_number("skin", skin, zero=True)
        neighbors = on_device.stackable_neighbors(self, structure, skin, capacity)
        if neighbors is None:
            pairs = find_pairs(structure, self.rcut + skin)
            neighbors = neighbor_list.stackable(self, structure, pairs, skin, capacity)
            diagnostics.report_list(self, structure, pairs, neighbors)
        return jax.device_put(neighbors)

    def energy(
        self,
        positions: ArrayLike,
        cell: ArrayLike | None,
        neighbors: Neighbors,
        *,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> Array:
        """The total energy, differentiable to any order in the arguments and in the model.

        It trusts the list; `check` says whether it may. The result is float64 if the model or the positions are.
        """
        inputs = self._inputs(positions, cell, neighbors)
        fparam, aparam = self.fitting.checked_inputs(fparam, aparam, len(inputs.positions))
        return _energy(self, inputs._replace(fparam=fparam, aparam=aparam), neighbors)

    def descriptor(self, positions: ArrayLike, cell: ArrayLike | None, neighbors: Neighbors) -> Array:
        """What the fitting net sees of each atom: [n, features], in the order of `positions`."""
        return _descriptor(self, self._inputs(positions, cell, neighbors), neighbors)

    def check(self, positions: ArrayLike, cell: ArrayLike | None, neighbors: Neighbors) -> Check:
        """Whether `energy` can be trusted for these arguments, as flags that work under `jit`, `scan` and `vmap`."""
        inputs = jax.lax.stop_gradient(self._inputs(positions, cell, neighbors))
        return _check(jax.lax.stop_gradient(self), inputs, neighbors, neighbors.is_stale(positions, cell))

    def tabulated(
        self,
        tol: float | None = None,
        min_distance: float | None = None,
        *,
        like: "Potential | None" = None,
        progress: Progress | None = None,
    ) -> "Potential":
        """The same model, with a table standing in for each embedding network. It keeps the networks.

        Args:
            tol: bounds the relative error of each table's value, slope and curvature. The default is 1e-7 in float64
                and 1e-5 in float32.
            min_distance: the shortest distance to cover. The default is `min_nbor_dist`, or else 0.5 Å.
            like: a tabulated model whose knots to reuse, in place of `tol` and `min_distance`. The call is then pure,
                so that a loss can be differentiated through the tables.
            progress: called with the number of networks done and their total.

        Raises:
            ValueError: if a network cannot meet `tol`, as with relu.
        """
        self._require_single("tabulated")
        if like is not None:
            if tol is not None or min_distance is not None:
                raise ValueError("tol and min_distance must be left out with like, whose knots are used as they are")
            return tables.reusing_knots(self, like)
        static("the model, unless like is given,", self)
        tol = tables.DEFAULT_TOLERANCE[self.dtype.name] if tol is None else checked_number("tol", tol)
        distance = None if min_distance is None else checked_number("min_distance", min_distance)
        return tables.fitted(self, tol, distance, progress)

    def dense(self) -> "Potential":
        """The same model on its networks, without tables."""
        parts = tuple(dataclasses.replace(part, table=None) for part in self.parts)
        return dataclasses.replace(self, parts=parts, min_distance=None)

    @property
    def tables(self) -> dict[str, Table]:
        """Each embedding network's table, by a name such as "se_e2_a O-H", the centre's type first. Empty if dense."""
        self._require_single("tables")
        return tables.by_name(self)

    def measured(self) -> "Potential":
        """The same model, with the `error` of its tables measured against its present networks."""
        self._require_single("measured")
        if not self.is_tabulated:
            raise ValueError("the model must be tabulated for its tables to be measured, but was not")
        return dataclasses.replace(self, parts=tuple(map(tables.measured, self.parts)))

    @property
    def parameters(self) -> dict[str, Any]:
        """The networks' weights and nothing else, in plain dicts and lists. An array's first axis picks the network."""
        parts = [{name: networks.weights for name, networks in part.networks.items()} for part in self.parts]
        return {"descriptor": parts, "fitting": self.fitting.networks.weights}

    def with_parameters(self, parameters: dict[str, Any]) -> "Potential":
        """The model with other weights, given like `parameters`. Pure. Tables are rebuilt on the knots they have."""
        parameters = _like(self.parameters, parameters)
        parts = tuple(map(Descriptor.with_weights, self.parts, parameters["descriptor"]))
        fitting = dataclasses.replace(self.fitting, networks=self.fitting.networks.with_weights(parameters["fitting"]))
        model = dataclasses.replace(self, parts=parts, fitting=fitting)
        return model.tabulated(like=self) if self.is_tabulated else model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, atomically, as a .dp file that DeePMD-kit opens too; as YAML if `path` ends in .yaml.

        For a tabulated model the file also holds the knots, from which `load` rebuilds the tables. Warns if a
        TensorFlow graph converted from the file would give other numbers.
        """
        self._require_single("save")
        formats.write_model(path, writing.to_tree(static("the model", self)))
        if differences := writing.tensorflow_differences(self):
            diagnostics.warn(f"a TensorFlow graph converted from {path} would give other numbers: {differences}")

    def _structure(self, positions: Any, types: Any, cell: Any, pbc: Any) -> Structure:
        """The arguments of a host function, checked."""
        self._require_single("evaluating a structure")
        return checked_structure(static("the model", self).type_map, positions, types, cell, pbc)

    def _inputs(self, positions: Any, cell: Any, neighbors: Neighbors) -> Inputs:
        """The arguments of a pure function, checked, in the wider of their own dtype and the model's."""
        self._require_single("evaluating a structure")
        neighbor_list.require_fit(self, neighbors)
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise ValueError("this model is float64, which needs jax_enable_x64; turn it on, or load it as float32")
        positions, cell = neighbors._checked(positions, cell)
        dtype = jnp.promote_types(positions.dtype, self.dtype)
        return Inputs(positions.astype(dtype), cell.astype(dtype), None, None)

    def __repr__(self) -> str:
        kinds = " + ".join(part.settings.kind for part in self.parts)
        facts = f"type_map={list(self.type_map)}, rcut={self.rcut:g}, sel={list(self.sel)}"
        dtype = getattr(self.min_nbor_dist, "dtype", None)  # a tree of axes or the like has none
        return f"Potential({kinds}, {facts}, dtype={dtype}, {'tabulated' if self.is_tabulated else 'dense'})"

    def _require_single(self, action: str) -> None:
        if self.min_nbor_dist.ndim:
            raise ValueError(f"{action} needs a single model, but this is an ensemble; map over it with jax.vmap")


@jax.jit
@with_auto_axes
def _energy(model: Potential, inputs: Inputs, neighbors: Neighbors) -> Array:
    if not len(inputs.positions):
        return jnp.zeros((), inputs.positions.dtype)
    counts = jnp.bincount(neighbors.types, length=len(model.type_map)).astype(inputs.positions.dtype)
    offset = (counts * model.fitting.offsets(inputs.positions.dtype)).sum()

    def share(blocks: Blocks, model: Potential, inputs: Inputs) -> tuple[None, Array]:
        return None, energy.total_energy(model, neighbors.layout, inputs, blocks)

    return over_blocks(share, neighbors, model, inputs)[1] + offset


@jax.jit
@with_auto_axes
def _descriptor(model: Potential, inputs: Inputs, neighbors: Neighbors) -> Array:
    result = jnp.zeros((len(inputs.positions), sum(part.size for part in model.parts)), model.dtype)
    if not len(result):
        return result

    def share(blocks: Blocks, model: Potential, inputs: Inputs, result: Array) -> tuple[None, Array]:
        features = energy.map_blocks(model, lambda s: energy.site_features(model, neighbors.layout, s), inputs, blocks)
        return None, result.at[blocks.atoms].add(features, mode="drop")

    return over_blocks(share, neighbors, model, inputs, result)[1]


_check = jax.jit(with_auto_axes(diagnostics.check))


def checked_number(name: str, value: Any, *, zero: bool = False) -> float:
    number = np.asarray(static(name, value))
    if number.shape or number.dtype.kind not in "iuf" or not 0 <= number < np.inf or (number == 0 and not zero):
        raise ValueError(f"{name} must be a {'number, 0 or more' if zero else 'positive number'}, but was {value!r}")
    return float(number)


def _like(present: Any, parameters: Any) -> Any:
    """`parameters`, which must have the structure and shapes of `present`, in its dtype."""
    wanted: object = jax.tree.structure(present)
    if wanted != (given := jax.tree.structure(parameters)):
        raise ValueError(f"parameters must have the structure of model.parameters, {wanted}, but had {given}")

    def checked(path: Any, old: Array, new: Any) -> Array:
        if jnp.shape(new) != old.shape:
            name = jax.tree_util.keystr(path)
            raise ValueError(f"parameters{name} must have shape {old.shape}, but had {jnp.shape(new)}")
        return jnp.asarray(new, old.dtype)

    return jax.tree.map_with_path(checked, present, parameters)
