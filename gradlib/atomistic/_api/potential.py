"""The public `Potential`. It checks its arguments, and calls what is below."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib._core.arguments import one_of, static, static_int
from gradlib.atomistic import formats
from gradlib.atomistic._api import arguments, offsets
from gradlib.atomistic._api.arguments import Pbc, Positions, Types
from gradlib.atomistic._api.derivatives import Derivatives
from gradlib.atomistic._api.frame import Frame
from gradlib.atomistic._engine import packing, pure, survey
from gradlib.atomistic._engine.evaluation import Evaluation, Evaluator
from gradlib.atomistic._engine.pure import Check
from gradlib.atomistic._engine.responses import Progress
from gradlib.atomistic._model import graph_rules, tables, writing
from gradlib.atomistic._model.model import is_ensemble, needs_of, own_precision
from gradlib.atomistic._neighbors import building
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._runtime.forks import jax_can_run
from gradlib.atomistic._runtime.warning import warn
from gradlib.tabulate.hermite import ORDERS
from gradlib.tabulate.table import Table

if TYPE_CHECKING:
    import ase


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Potential(Derivatives):
    """A DeePMD energy model. A pytree: pass it to compiled functions as an argument. Units are Å and eV.

    Methods that take a structure, such as `evaluate` and `hessian`, return NumPy values. Those that take a list from
    `neighbors`, such as `energy` and `hessian_rows`, are pure, and work under all of JAX's transformations.

    Attributes:
        type_map: the name of each type of atom.
        min_nbor_dist: the shortest distance in the training data, or 0 if the file did not say.
        min_distance: the shortest distance that the tables cover, or None if there are no tables.
    """

    @property
    def descriptor_types(self) -> tuple[str, ...]:
        """The kind of descriptor, such as "se_e2_a", or that of each part of a hybrid."""
        return tuple(part.name for part in self.parts)

    @property
    def numb_fparam(self) -> int:
        """The number of frame parameters that the model takes."""
        return self.fitting.input_counts["fparam"]

    @property
    def numb_aparam(self) -> int:
        """The number of parameters that it takes for each atom."""
        return self.fitting.input_counts["aparam"]

    @property
    def default_fparam(self) -> Array | None:
        """The frame parameters that hold where none are given, if it has any."""
        return self.fitting.default_fparam

    def evaluate(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> Evaluation:
        """The energy, atomic energies, forces and virial of a structure.

        Warns if an atom has more neighbours than `sel`. If the tables do not cover it, the networks are used.

        Args:
            positions: [n, 3]; atoms may lie outside the cell. Or an `ase.Atoms`, which brings its types and cell, and
                its `pbc`, `fparam` and `aparam` unless those are given.
            types: n element symbols, or indices into `type_map`, in any order.
            cell: [3, 3], with a lattice vector in each row. Those of open axes are ignored.
            pbc: one bool or three. The default is periodic if a cell is given.
            fparam: the frame parameters, if the model takes any.
            aparam: [n, aparams], the atom parameters, if the model takes any.

        Raises:
            ValueError: for NaN, coincident atoms, dependent cell vectors, an unknown type, a missing parameter, or
                more than 5000 neighbours of one atom.
        """
        return Evaluator(self, 0.0)(*arguments.for_host(self, positions, types, cell, pbc, fparam, aparam))

    def evaluate_many(self, structures: "Iterable[ase.Atoms | tuple[Any, ...]]") -> list[Evaluation]:
        """`evaluate` of each structure, in order. They are packed together, so small ones cost no more for each atom.

        Args:
            structures: `ase.Atoms` of any sizes and cells, each with its own `pbc`, `fparam` and `aparam`; or tuples
                `(positions, types, cell)`.

        Raises:
            ValueError: like `evaluate`, with the number of the structure, counted from 0.
        """
        return packing.evaluate_many(self, arguments.many_for_host(self, structures))

    def validate(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> None:
        """Raises what `evaluate` would for these arguments, short of finding neighbours. It is quick."""
        arguments.for_host(self, positions, types, cell, pbc, fparam, aparam)

    def neighbors(
        self,
        positions: "Positions | Iterable[ase.Atoms]",
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        skin: float = 0.0,
        capacity: int | Sequence[int] | None = None,
    ) -> Neighbors:
        """A neighbour list of fixed shape, from concrete values. It checks and warns like `evaluate`.

        Args:
            positions: as for `evaluate`, and so are `types`, `cell` and `pbc`. Several `ase.Atoms` of one size give
                one stacked list, for `jax.vmap`.
            skin: the list stays good until an atom has moved by half of this. It changes no value.
            capacity: the slots for each type of neighbour, the skin included: one number, one for each type, or the
                `capacity` of another list. Lists of one capacity and number of atoms stack, whatever the elements.
                The default is what the structure needs, with some room to spare if there is a skin. If it is too
                small, a warning says what is needed and the list has `overflow` set.
        """
        structures, are_several = arguments.one_or_several(self, positions, types, cell, pbc)
        skin = arguments.checked_number("skin", skin, zero=True)
        lists, searches = building.for_user(structures, needs_of(self), skin, capacity)
        counts = np.concatenate([search.counts(0.0) for search in searches])
        survey.warn_if_crowded(self, *survey.crowding(self, counts, np.concatenate([s.types for s in structures])))
        if are_several:
            return jax.device_put(jax.tree.map(lambda *arrays: np.stack(arrays), *lists))
        assumed_open = cell is None and pbc is None and not arguments.is_atoms(positions)
        return jax.device_put(dataclasses.replace(lists[0], assumed_open=np.asarray(assumed_open)))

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

        It is float64 if the model or the positions are. If the list may lack a neighbour, or atoms are closer than the
        tables cover, it and its derivatives are NaN, and `check` says why.
        """
        inputs = arguments.geometry(self, positions, cell, neighbors)
        return pure.energy(self, arguments.with_parameters(self, inputs, fparam, aparam), neighbors)

    def atomic_energies(
        self,
        positions: ArrayLike,
        cell: ArrayLike | None,
        neighbors: Neighbors,
        *,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> Array:
        """The terms of `energy`: [n], in the order of `positions`. All are NaN where it is."""
        inputs = arguments.geometry(self, positions, cell, neighbors)
        return pure.atomic_energies(self, arguments.with_parameters(self, inputs, fparam, aparam), neighbors)

    def descriptor(self, positions: ArrayLike, cell: ArrayLike | None, neighbors: Neighbors) -> Array:
        """What the fitting net sees of each atom: [n, features], in the order of `positions`. NaN where `energy` is."""
        return pure.descriptor(self, arguments.geometry(self, positions, cell, neighbors), neighbors)

    def check(self, positions: ArrayLike, cell: ArrayLike | None, neighbors: Neighbors) -> Check:
        """What is amiss with these arguments of `energy`, as flags that work under `jit`, `scan` and `vmap`."""
        model, inputs = jax.lax.stop_gradient((self, arguments.geometry(self, positions, cell, neighbors)))
        return pure.check(model, inputs, neighbors, neighbors.is_stale(positions, cell))

    def tabulated(
        self,
        tol: float | None = None,
        min_distance: float | None = None,
        *,
        order: int | None = None,
        like: "Potential | None" = None,
        progress: Progress | None = None,
    ) -> "Potential":
        """The same model, with a table standing in for each embedding network. It keeps the networks.

        A model from a compressed graph has none, so it is returned as it is, and any argument is refused.

        Args:
            tol: bounds the relative error of each table's value and `order` derivatives. The default is 1e-7 in
                float64 and 1e-5 in float32.
            min_distance: the shortest distance to cover. The default is 0.1 Å, or that of the present tables.
            order: from 1 to 4, as for `Table.fit`. The default is 2, or that of the present tables.
            like: a tabulated model whose knots and order to reuse, in place of those three. The call is then pure,
                so that a loss can be differentiated through the tables.
            progress: called with the number of networks done and their total.

        Raises:
            ValueError: if a network cannot meet `tol`, as with relu.
        """
        self._require_single("tabulated")
        if like is not None:
            if tol is not None or min_distance is not None or order not in (None, getattr(like, "table_order", None)):
                raise ValueError("tol and min_distance must be left out with like, and so must order: it has its own")
            arguments.require_traceable(self)
            return tables.reusing_knots(self, like)
        static("the model, unless like is given,", self)
        tol = None if tol is None else arguments.checked_number("tol", tol)
        distance = None if min_distance is None else arguments.checked_number("min_distance", min_distance)
        order = (self.table_order or 2) if order is None else one_of("order", static_int("order", order), ORDERS)
        with own_precision(self):
            return tables.fitted(self, tol, distance, order, progress)

    @property
    def tables(self) -> dict[str, Table]:
        """Each embedding network's table, by a name such as "se_e2_a O-H", the centre's type first. Empty if dense."""
        self._require_single("tables")
        with own_precision(self):
            return tables.by_name(self)

    def measured(self) -> "Potential":
        """The same model, with the `error` of its tables measured against its present networks."""
        self._require_single("measured")
        if not self.is_tabulated:
            raise ValueError("the model must be tabulated for its tables to be measured, but was not")
        with own_precision(self):
            return dataclasses.replace(self, parts=tuple(map(tables.measured, self.parts)))

    @property
    def parameters(self) -> dict[str, Any]:
        """The weights and nothing else, in plain dicts and lists. A layer's first axis picks the network."""
        parts = [{name: networks.weights for name, networks in part.networks.items()} for part in self.parts]
        return {"descriptor": parts, "fitting": self.fitting.networks.weights}

    def with_parameters(self, parameters: dict[str, Any]) -> "Potential":
        """The model with other weights, given like `parameters`. Pure. Tables are rebuilt on the knots they have."""
        arguments.require_traceable(self)
        parameters = arguments.weights_like(self.parameters, parameters)
        parts = tuple(part.with_weights(weights) for part, weights in zip(self.parts, parameters["descriptor"]))
        fitting = dataclasses.replace(self.fitting, networks=self.fitting.networks.with_weights(parameters["fitting"]))
        model = dataclasses.replace(self, parts=parts, fitting=fitting)
        return model.tabulated(like=self) if self.is_tabulated else model

    def with_offsets(self, frames: Iterable[Frame]) -> "Potential":
        """The model with its energy offsets refitted to `frames`, from `read_frames`. Forces do not change.

        Each element's offset moves by the least that fits the energies best, so one that the frames lack stays.
        """
        self._require_single("with_offsets")
        return offsets.refitted(static("the model", self), frames)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, atomically, as a .dp file that DeePMD-kit opens too; as YAML if `path` ends in .yaml.

        For a tabulated model the file also holds the knots, from which `load` rebuilds the tables. Warns if a
        TensorFlow graph converted from the file would give other numbers.
        """
        self._require_single("save")
        with own_precision(static("the model", self)):
            formats.write_model(path, writing.to_tree(self))
            if differences := graph_rules.differences(self):
                warn(f"a TensorFlow graph converted from {path} would give other numbers: {differences}")

    def __repr__(self) -> str:
        kinds = " + ".join(self.descriptor_types)
        facts = f"type_map={list(self.type_map)}, rcut={self.rcut:g}, sel={list(self.sel)}"
        dtype, shape = (
            getattr(self.min_nbor_dist, name, None) for name in ("dtype", "shape")
        )  # or it is a tree of axes
        form = ("tabulated" if self.is_tabulated else "dense") + (f", ensemble of {shape[0]}" if shape else "")
        return f"Potential({kinds}, {facts}, dtype={dtype}, {form})"

    def __getstate__(self) -> dict[str, Any]:
        """In NumPy arrays, since JAX's own would be unpickled as float32 wherever `jax_enable_x64` is off."""
        return jax.device_get(vars(self)) | {"source": self.source}

    def __setstate__(self, state: dict[str, Any]) -> None:
        def placed(leaf: Any) -> Any:  # a pool's worker that raised here would leave its caller waiting
            return jax.device_put(leaf) if isinstance(leaf, np.ndarray) and jax_can_run() else leaf

        with jax.enable_x64(True):
            vars(self).update(jax.tree.map(placed, state), source=state["source"])

    def _require_single(self, action: str) -> None:
        if is_ensemble(self):
            raise ValueError(f"{action} needs a single model, not an ensemble; use it on each member before `stack`")
