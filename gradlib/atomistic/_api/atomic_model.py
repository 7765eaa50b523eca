"""What `Potential` and `TensorModel` share: lists, checks, weights, tables and files."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib._core.arguments import is_traced, one_of, static, static_int
from gradlib.atomistic import formats
from gradlib.atomistic._api import arguments
from gradlib.atomistic._api.arguments import Pbc, Positions, Types, own_precision
from gradlib.atomistic._engine import (
    diagnostics,
    traced,
)
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Progress
from gradlib.atomistic._engine.traced import Check
from gradlib.atomistic._model import graph_rules, table_checks, tables, writing
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._neighbors import building
from gradlib.atomistic._neighbors.completing import completed
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._runtime.tracing import STATIC
from gradlib.atomistic._runtime.warning import warn
from gradlib.tabulate.hermite import ORDERS
from gradlib.tabulate.table import Table

if TYPE_CHECKING:
    import ase


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AtomicModel:
    """A model that gives each atom a value from its neighbours. The value is an energy, a vector or a matrix."""

    core: LocalModel
    is_prepared: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def kind(self) -> str:
        """What the model gives: "energy", "dipole" or "polarizability"."""
        return self.core.kind

    @property
    def type_map(self) -> tuple[str, ...]:
        """The name of each type of atom."""
        return self.core.type_map

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self.core.dtype

    @property
    def rcut(self) -> float:
        """The cutoff; for a hybrid, the largest."""
        return max(self.core.list_spec.cutoffs)

    @property
    def sel(self) -> tuple[int, ...]:
        """The number of neighbour slots, by type or in total, for all parts of a hybrid. 5000 means no limit."""
        return sum(self.core.list_spec.sel, ())

    @property
    def numb_fparam(self) -> int:
        """The number of frame parameters that the model takes."""
        return self.core.input_counts["fparam"]

    @property
    def numb_aparam(self) -> int:
        """The number of parameters that it takes for each atom."""
        return self.core.input_counts["aparam"]

    @property
    def default_fparam(self) -> Array | None:
        """The frame parameters that are used where none are given, if the model has any."""
        return self.core.default_fparam

    @property
    def min_distance(self) -> Array | None:
        """The shortest distance that the tables cover, or None if there are no tables."""
        return self.core.min_distance

    @property
    def is_tabulated(self) -> bool:
        """Whether tables stand in for the embedding networks."""
        return self.min_distance is not None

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
        arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)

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
        structures, are_several = arguments.one_or_several(self.core, positions, types, cell, pbc)
        skin = arguments.checked_number("skin", skin, zero=True)
        lists, searches = building.for_user(structures, spec := self.core.list_spec, skin, capacity)
        counts = np.concatenate([search.counts(0.0) for search in searches])
        all_types = np.concatenate([structure.types for structure in structures])
        diagnostics.warn_about_sel(spec, *diagnostics.compare_with_sel(spec, counts, all_types, np))
        if are_several:
            return jax.device_put(jax.tree.map(lambda *arrays: np.stack(arrays), *lists))
        assumed_open = cell is None and pbc is None and not arguments.is_atoms(positions)
        return jax.device_put(dataclasses.replace(lists[0], assumed_open=np.asarray(assumed_open)))

    def descriptor(self, positions: ArrayLike, cell: ArrayLike | None, neighbors: Neighbors) -> Array:
        """What the fitting net sees of each atom: [n, features], in the order of `positions`.

        It is pure, and NaN for the same reasons as the model's values.
        """
        deepmd("descriptor", self)
        inputs = arguments.geometry(self.core, positions, cell, neighbors)
        return traced.descriptor(traceable(self), inputs, completed(neighbors, *inputs[:2]))

    def check(self, positions: ArrayLike, cell: ArrayLike | None, neighbors: Neighbors) -> Check:
        """What is amiss with these arguments of a pure function, as flags that work under `jit`, `scan` and `vmap`."""
        model, inputs = jax.lax.stop_gradient((self.core, arguments.geometry(self.core, positions, cell, neighbors)))
        return traced.check(model, inputs, completed(neighbors, *inputs[:2]), neighbors.is_stale(positions, cell))

    # The same model in other forms

    def prepared(self, order: int = 1) -> Self:
        """The same model in its fastest form for compiled code. It cannot be trained.

        It is made for derivatives in the positions and the cell up to `order`, where 1 means forces and the virial.
        If the model's tables do not serve that order, it runs on the networks. Host functions need no such call.
        """
        order = static_int("order", order, minimum=0)
        with own_precision(single("prepared", static("the model", self))), jax.core.eval_context():
            return type(self)(self.core.prepared(order), is_prepared=True)

    @property
    def parameters(self) -> Any:
        """The weights and nothing else, or the `parameters` that `from_function` was given.

        Those of a DeePMD model are in plain dicts and lists, and a layer's first axis picks the network.
        """
        return self.core.parameters

    def with_parameters(self, parameters: Any) -> Self:
        """The model with other weights, given like `parameters`. Pure. Tables are rebuilt on the knots they have."""
        if self.is_prepared:
            raise ValueError(arguments.PREPARED_CANNOT_BE_TRAINED)
        arguments.require_traceable(self.core)
        return type(self)(self.core.with_parameters(arguments.weights_like(self.parameters, parameters)))

    # What only a DeePMD model has

    @property
    def descriptor_types(self) -> tuple[str, ...]:
        """The kind of descriptor, such as "se_e2_a", or that of each part of a hybrid."""
        return tuple(part.name for part in deepmd("descriptor_types", self).parts)

    @property
    def min_nbor_dist(self) -> Array:
        """The shortest distance in the training data, or 0 if the file did not say."""
        return deepmd("min_nbor_dist", self).min_nbor_dist

    @property
    def table_order(self) -> int | None:
        """The number of derivatives that the tables match, or None if there are no tables."""
        return deepmd("table_order", self).table_order

    @property
    def has_networks(self) -> bool:
        """False for a model from a compressed TensorFlow graph, which has only tables for its embedding networks."""
        return deepmd("has_networks", self).has_networks

    def dense(self) -> Self:
        """The same model on its networks, without tables. It raises unless the model `has_networks`."""
        return type(self)(deepmd("dense", self).dense())

    def tabulated(
        self,
        tol: float | None = None,
        min_distance: float | None = None,
        *,
        order: int | None = None,
        like: "AtomicModel | None" = None,
        progress: Progress | None = None,
    ) -> Self:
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
        single("tabulated", self)
        model = deepmd("tabulated", self)
        if like is not None:
            if tol is not None or min_distance is not None or order not in (None, getattr(like, "table_order", None)):
                raise ValueError("tol and min_distance must be left out with like, and so must order: it has its own")
            if not isinstance(like, AtomicModel) or not like.is_tabulated or like.core.ensemble_shape:
                raise ValueError(f"like must be a single tabulated model, but was {like!r}")
            arguments.require_traceable(model)
            return type(self)(tables.reusing_knots(model, deepmd("like", like)))
        static("the model, unless like is given,", self)
        tol = None if tol is None else arguments.checked_number("tol", tol)
        distance = None if min_distance is None else arguments.checked_number("min_distance", min_distance)
        order = (self.table_order or 2) if order is None else one_of("order", static_int("order", order), ORDERS)
        with own_precision(model):
            return (
                self
                if (fitted := tables.fitted(model, tol, distance, order, progress)) is model
                else type(self)(fitted)
            )

    @property
    def tables(self) -> dict[str, Table]:
        """Each embedding network's table, by a name such as "se_e2_a O-H", the centre's type first. Empty if dense."""
        with own_precision(single("tables", self)):
            return tables.by_name(deepmd("tables", self))

    def measured(self) -> Self:
        """The same model, with the `error` of its tables measured against its present networks."""
        model = deepmd("measured", self)
        if not self.is_tabulated:
            raise ValueError("the model must be tabulated for its tables to be measured, but was not")
        with own_precision(single("measured", self)):
            measured = dataclasses.replace(model, parts=tuple(map(table_checks.measured, model.parts)))
            return dataclasses.replace(self, core=measured)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, atomically, as a .dp file that DeePMD-kit opens too; as YAML if `path` ends in .yaml.

        For a tabulated model the file also holds the knots, from which `load` rebuilds the tables. Warns if a
        TensorFlow graph converted from the file would give other numbers.
        """
        model = deepmd("save", static("the model", self))
        with own_precision(single("save", self)):
            formats.write_model(path, writing.to_tree(model))
            if differences := graph_rules.differences(model):
                warn(f"a TensorFlow graph converted from {path} would give other numbers: {differences}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.core!r}{', prepared' * self.is_prepared})"


def traceable(model: AtomicModel) -> LocalModel:
    """The core for a pure function."""
    is_guarded = model.is_prepared and is_traced(model)
    return arguments.untrainable(model.core) if is_guarded else model.core


def single(action: str, model: AtomicModel) -> LocalModel:
    """The core for an `action` that an ensemble cannot do."""
    if model.core.ensemble_shape:
        raise ValueError(f"{action} needs a single model, not an ensemble; use it on each member before `stack`")
    return model.core


def deepmd(action: str, model: AtomicModel) -> DeepModel:
    """The core for an `action` that only a DeePMD model can do."""
    if not isinstance(model.core, DeepModel):
        raise ValueError(f"{action} does not apply to a model from from_function, but only to a DeePMD model")
    return model.core
