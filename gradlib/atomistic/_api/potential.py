"""The public `Potential`. It checks its arguments, and calls what is below."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib._core.arguments import is_traced, one_of, static, static_int
from gradlib.atomistic import formats
from gradlib.atomistic._api import arguments, offsets
from gradlib.atomistic._api.arguments import Pbc, Positions, Types, own_precision
from gradlib.atomistic._api.frame import Frame
from gradlib.atomistic._engine import (
    diagnostics,
    dynamical,
    elastic,
    hessian,
    hessian_operator,
    packing,
    third_order,
    traced,
)
from gradlib.atomistic._engine.forces import Evaluation, Evaluator, heat_flux
from gradlib.atomistic._engine.hessian_rows import hessian_rows
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Progress
from gradlib.atomistic._engine.traced import Check
from gradlib.atomistic._model import graph_rules, table_checks, tables, writing
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._neighbors import building
from gradlib.atomistic._neighbors.completing import completed
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._runtime.tracing import STATIC, pytree
from gradlib.atomistic._runtime.warning import warn
from gradlib.tabulate.hermite import ORDERS
from gradlib.tabulate.table import Table

if TYPE_CHECKING:
    import ase
    from scipy.sparse import bsr_array
    from scipy.sparse.linalg import LinearOperator


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Potential:
    """An energy model, from `load`, `create` or `from_function`. Units are Å and eV.

    It is a pytree: pass it to compiled functions as an argument.

    Methods that take a structure, such as `evaluate` and `hessian`, return NumPy values. Those that take a list from
    `neighbors`, such as `energy` and `hessian_rows`, are pure, and work under all of JAX's transformations.
    """

    core: LocalModel
    is_prepared: bool = dataclasses.field(default=False, metadata=STATIC)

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

    # Host functions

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
        return Evaluator(self.core)(arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam))

    def evaluate_many(self, structures: "Iterable[ase.Atoms | tuple[Any, ...]]") -> list[Evaluation]:
        """`evaluate` of each structure, in order. They are packed together, so small ones cost no more for each atom.

        Args:
            structures: `ase.Atoms` of any sizes and cells, each with its own `pbc`, `fparam` and `aparam`; or tuples
                `(positions, types, cell)`.

        Raises:
            ValueError: like `evaluate`, with the number of the structure, counted from 0.
        """
        return packing.evaluate_many(self.core, arguments.many_for_host(self.core, structures))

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

    def hessian(
        self,
        positions: Positions,
        types: Types | None = None,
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
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        return hessian.dense(self.core, structure, progress)

    def sparse_hessian(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        progress: Progress | None = None,
    ) -> "bsr_array":
        """`hessian` as a SciPy sparse array of 3 x 3 blocks. Its time and memory are linear in the number of atoms."""
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        return hessian.sparse(self.core, structure, progress)

    def hessian_operator(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> "LinearOperator":
        """`hessian` as a SciPy operator, which stores no matrix. A product costs about two evaluations of forces."""
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        return hessian_operator.operator(self.core, structure)

    def force_constants(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        atoms: ArrayLike | Sequence[int] | None = None,
        order: int = 2,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """The energy's derivatives of `order` 2 or 3 in the positions, the first of them in those of `atoms`.

        They are [len(atoms), n, 3, 3] in eV/Å², as phonopy wants them, or [len(atoms), n, n, 3, 3, 3] in eV/Å³, as
        phono3py does. Only the surroundings of `atoms`, by default all, are differentiated. Tables serve the third
        order if they are of order 3 and accurate; if not, the networks do. The other arguments are those of `hessian`.

        Raises:
            ValueError: like `evaluate`; and at once if the result would not fit in memory.
        """
        order = one_of("order", static_int("order", order), (2, 3))
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        wanted = arguments.checked_atoms(atoms, len(structure.types))
        return (hessian if order == 2 else third_order).force_constants(self.core, structure, wanted, progress)

    def dynamical_matrix(
        self,
        atoms: "ase.Atoms",
        qpoints: ArrayLike,
        *,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """[len(qpoints), 3n, 3n], complex, in eV/Å²/amu. It is exact at every wave vector, and needs no supercell.

        `qpoints` [count, 3] are in the reciprocal vectors of `atoms.cell`, and must be 0 along an open axis. The masses
        are those of `atoms`. As in phonopy, the phases are those of the vectors between atoms, not between cells.
        """
        structure, masses = arguments.with_masses(self.core, atoms, fparam, aparam)
        qpoints = arguments.checked_qpoints(qpoints, structure.pbc)
        return dynamical.matrices(self.core, structure, atoms.cell.array, masses, qpoints, progress)

    def elastic_constants(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        relaxed: bool = True,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """The derivatives of a crystal's stress in its strain: [6, 6] in eV/Å³, in the order xx, yy, zz, yz, xz, xy.

        Entry [i, j] is that of stress i in strain j, and shears are engineering strains. Under stress these are
        Birch's stress-strain coefficients, which are symmetric only if the stress is a pressure.

        If `relaxed`, the atoms move so that the forces stay as they are, with a warning if those are above 0.01 eV/Å
        or the atoms are not at a minimum, and an error if the iteration for their moves does not converge. If not,
        they are clamped to the cell. The other arguments are those of `hessian`, and all axes must be periodic.
        """
        relaxed = one_of("relaxed", relaxed, (True, False))
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        return elastic.elastic_constants(self.core, structure, relaxed, progress)

    def atomic_virials(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> np.ndarray:
        """Each atom's share of the virial, as DeePMD-kit defines it: [n, 3, 3] in eV, not symmetric.

        Atom j has `-outer(dE_i / dd, d)` for each vector `d` from a centre i to it. The arguments are those of
        `evaluate`.
        """
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        return Evaluator(self.core).with_atomic_virials(structure)[1]

    def heat_flux(
        self,
        positions: Positions,
        types: Types | None = None,
        cell: ArrayLike | None = None,
        *,
        velocities: ArrayLike | None = None,
        masses: ArrayLike | None = None,
        pbc: Pbc = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> np.ndarray:
        """The many-body heat flux times the volume: [3], in eV times the unit of `velocities`.

        It is the sum over atoms of `(E + m v² / 2) v + v @ W`, with the atomic energies E and the `atomic_virials` W.
        `velocities` [n, 3] and `masses` [n] are in ASE's units, and default to those of an `ase.Atoms`. The other
        arguments are those of `evaluate`.
        """
        structure = arguments.for_host(self.core, positions, types, cell, pbc, fparam, aparam)
        motion = arguments.motion_of(positions, velocities, masses, len(structure.types))
        found, virials = Evaluator(self.core).with_atomic_virials(structure)
        return heat_flux(found.atomic_energy, virials, *motion)

    # Pure functions, and the list that they take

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

        It is float64 if the model or the positions are. If the atoms have moved too far for the list, it searches again
        for this call. It and its derivatives are NaN if the neighbours then do not fit the list, if atoms are closer
        than the tables cover, or if the tables are outdated. `check` says which.
        """
        inputs = arguments.for_traced(self.core, positions, cell, neighbors, fparam, aparam)
        return traced.energy(traceable(self), inputs, completed(neighbors, *inputs[:2]))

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
        inputs = arguments.for_traced(self.core, positions, cell, neighbors, fparam, aparam)
        return traced.atomic_values(traceable(self), inputs, completed(neighbors, *inputs[:2]))

    def hessian_rows(
        self,
        positions: ArrayLike,
        cell: ArrayLike | None,
        neighbors: Neighbors,
        atoms: ArrayLike | Sequence[int],
        *,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> Array:
        """The `force_constants` of `atoms`, [len(atoms), n, 3, 3], as a pure function like `energy`.

        It is differentiable in the weights, the positions and the cell, and its memory follows the rows asked for. It
        and its derivatives are NaN for the same reasons as `energy`, and if a traced index is out of range.
        """
        inputs = arguments.for_traced(self.core, positions, cell, neighbors, fparam, aparam)
        wanted = arguments.traced_atoms(atoms, len(inputs.positions))
        return hessian_rows(traceable(self), inputs, completed(neighbors, *inputs[:2]), wanted)

    def descriptor(self, positions: ArrayLike, cell: ArrayLike | None, neighbors: Neighbors) -> Array:
        """What the fitting net sees of each atom: [n, features], in the order of `positions`. NaN where `energy` is."""
        deepmd("descriptor", self)
        inputs = arguments.geometry(self.core, positions, cell, neighbors)
        return traced.descriptor(traceable(self), inputs, completed(neighbors, *inputs[:2]))

    def check(self, positions: ArrayLike, cell: ArrayLike | None, neighbors: Neighbors) -> Check:
        """What is amiss with these arguments of `energy`, as flags that work under `jit`, `scan` and `vmap`."""
        model, inputs = jax.lax.stop_gradient((self.core, arguments.geometry(self.core, positions, cell, neighbors)))
        return traced.check(model, inputs, completed(neighbors, *inputs[:2]), neighbors.is_stale(positions, cell))

    # The same potential in other forms

    def prepared(self, order: int = 1) -> "Potential":
        """The same potential in its fastest form for compiled code. It cannot be trained.

        It is made for derivatives in the positions and the cell up to `order`, where 1 means forces and the virial.
        If the model's tables do not serve that order, it runs on the networks. Host functions need no such call.
        """
        order = static_int("order", order, minimum=0)
        with own_precision(single("prepared", static("the model", self))), jax.core.eval_context():
            return Potential(self.core.prepared(order), is_prepared=True)

    @property
    def parameters(self) -> Any:
        """The weights and nothing else, or the `parameters` that `from_function` was given.

        Those of a DeePMD model are in plain dicts and lists, and a layer's first axis picks the network.
        """
        return self.core.parameters

    def with_parameters(self, parameters: Any) -> "Potential":
        """The model with other weights, given like `parameters`. Pure. Tables are rebuilt on the knots they have."""
        if self.is_prepared:
            raise ValueError(arguments.PREPARED_CANNOT_BE_TRAINED)
        arguments.require_traceable(self.core)
        return Potential(self.core.with_parameters(arguments.weights_like(self.parameters, parameters)))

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

    def dense(self) -> "Potential":
        """The same model on its networks, without tables. It raises unless the model `has_networks`."""
        return Potential(deepmd("dense", self).dense())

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
        single("tabulated", self)
        model = deepmd("tabulated", self)
        if like is not None:
            if tol is not None or min_distance is not None or order not in (None, getattr(like, "table_order", None)):
                raise ValueError("tol and min_distance must be left out with like, and so must order: it has its own")
            if not isinstance(like, Potential) or not like.is_tabulated or like.core.ensemble_shape:
                raise ValueError(f"like must be a single tabulated model, but was {like!r}")
            arguments.require_traceable(model)
            return Potential(tables.reusing_knots(model, deepmd("like", like)))
        static("the model, unless like is given,", self)
        tol = None if tol is None else arguments.checked_number("tol", tol)
        distance = None if min_distance is None else arguments.checked_number("min_distance", min_distance)
        order = (self.table_order or 2) if order is None else one_of("order", static_int("order", order), ORDERS)
        with own_precision(model):
            return (
                self if (fitted := tables.fitted(model, tol, distance, order, progress)) is model else Potential(fitted)
            )

    @property
    def tables(self) -> dict[str, Table]:
        """Each embedding network's table, by a name such as "se_e2_a O-H", the centre's type first. Empty if dense."""
        with own_precision(single("tables", self)):
            return tables.by_name(deepmd("tables", self))

    def measured(self) -> "Potential":
        """The same model, with the `error` of its tables measured against its present networks."""
        model = deepmd("measured", self)
        if not self.is_tabulated:
            raise ValueError("the model must be tabulated for its tables to be measured, but was not")
        with own_precision(single("measured", self)):
            measured = dataclasses.replace(model, parts=tuple(map(table_checks.measured, model.parts)))
            return dataclasses.replace(self, core=measured)

    def with_offsets(self, frames: Iterable[Frame]) -> "Potential":
        """The model with its energy offsets refitted to `frames`, from `read_frames`. Forces do not change.

        Each element's offset moves by the least that fits the energies best, so one that the frames lack stays.
        """
        single("with_offsets", static("the model", self))
        return dataclasses.replace(self, core=offsets.refitted(deepmd("with_offsets", self), frames))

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
        return f"Potential({self.core!r}{', prepared' * self.is_prepared})"


def traceable(potential: Potential) -> LocalModel:
    """The model for a pure function."""
    is_guarded = potential.is_prepared and is_traced(potential)
    return arguments.untrainable(potential.core) if is_guarded else potential.core


def single(action: str, potential: Potential) -> LocalModel:
    """The model for an `action` that an ensemble cannot do."""
    if potential.core.ensemble_shape:
        raise ValueError(f"{action} needs a single model, not an ensemble; use it on each member before `stack`")
    return potential.core


def deepmd(action: str, potential: Potential) -> DeepModel:
    """The model for an `action` that only a DeePMD model can do."""
    if not isinstance(potential.core, DeepModel):
        raise ValueError(f"{action} does not apply to a model from from_function, but only to a DeePMD model")
    return potential.core
