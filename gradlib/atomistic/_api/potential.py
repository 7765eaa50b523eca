"""The public `Potential`. It checks its arguments, and calls what is below."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib._core.arguments import one_of, static, static_int
from gradlib.atomistic._api import arguments, offsets
from gradlib.atomistic._api.arguments import Pbc, Positions, Types
from gradlib.atomistic._api.atomic_model import AtomicModel, deepmd, single, traceable
from gradlib.atomistic._api.frame import Frame
from gradlib.atomistic._engine import (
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
from gradlib.atomistic._neighbors.completing import completed
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._runtime.tracing import pytree

if TYPE_CHECKING:
    import ase
    from scipy.sparse import bsr_array
    from scipy.sparse.linalg import LinearOperator


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Potential(AtomicModel):
    """An energy model, from `load`, `create` or `from_function`. Units are Å and eV.

    It is a pytree: pass it to compiled functions as an argument.

    Methods that take a structure, such as `evaluate` and `hessian`, return NumPy values. Those that take a list from
    `neighbors`, such as `energy` and `hessian_rows`, are pure, and work under all of JAX's transformations.
    """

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
        return Evaluator(self.core)(arguments.for_host(_with_energy(self), positions, types, cell, pbc, fparam, aparam))

    def evaluate_many(self, structures: "Iterable[ase.Atoms | tuple[Any, ...]]") -> list[Evaluation]:
        """`evaluate` of each structure, in order. They are packed together, so small ones cost no more for each atom.

        Args:
            structures: `ase.Atoms` of any sizes and cells, each with its own `pbc`, `fparam` and `aparam`; or tuples
                `(positions, types, cell)`.

        Raises:
            ValueError: like `evaluate`, with the number of the structure, counted from 0.
        """
        return packing.evaluate_many(self.core, arguments.many_for_host(_with_energy(self), structures))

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
        structure = arguments.for_host(_with_energy(self), positions, types, cell, pbc, fparam, aparam)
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
        structure = arguments.for_host(_with_energy(self), positions, types, cell, pbc, fparam, aparam)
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
        structure = arguments.for_host(_with_energy(self), positions, types, cell, pbc, fparam, aparam)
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
        structure = arguments.for_host(_with_energy(self), positions, types, cell, pbc, fparam, aparam)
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
        structure, masses = arguments.with_masses(_with_energy(self), atoms, fparam, aparam)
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
        structure = arguments.for_host(_with_energy(self), positions, types, cell, pbc, fparam, aparam)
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
        structure = arguments.for_host(_with_energy(self), positions, types, cell, pbc, fparam, aparam)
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
        structure = arguments.for_host(_with_energy(self), positions, types, cell, pbc, fparam, aparam)
        motion = arguments.motion_of(positions, velocities, masses, len(structure.types))
        found, virials = Evaluator(self.core).with_atomic_virials(structure)
        return heat_flux(found.atomic_energy, virials, *motion)

    # Pure functions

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
        inputs = arguments.for_traced(_with_energy(self), positions, cell, neighbors, fparam, aparam)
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
        inputs = arguments.for_traced(_with_energy(self), positions, cell, neighbors, fparam, aparam)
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
        inputs = arguments.for_traced(_with_energy(self), positions, cell, neighbors, fparam, aparam)
        wanted = arguments.traced_atoms(atoms, len(inputs.positions))
        return hessian_rows(traceable(self), inputs, completed(neighbors, *inputs[:2]), wanted)

    def with_offsets(self, frames: Iterable[Frame]) -> "Potential":
        """The model with its energy offsets refitted to `frames`, from `read_frames`. Forces do not change.

        Each element's offset moves by the least that fits the energies best, so one that the frames lack stays.
        """
        single("with_offsets", static("the model", self))
        return dataclasses.replace(self, core=offsets.refitted(deepmd("with_offsets", self), frames))


def needs_energy(action: str, model: AtomicModel) -> str:
    """The error for a `TensorModel` in the place of a `Potential`."""
    return f"{action} needs an energy model, but this is a {model.kind} model, which has `evaluate` and `jacobian`"


def _with_energy(model: AtomicModel) -> LocalModel:
    """A method may be called as a function, as in `jax.grad(Potential.energy)`, and so may be given any model."""
    if model.kind != "energy":
        raise ValueError(needs_energy("a method of Potential", model))
    return model.core
