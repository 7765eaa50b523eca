"""The methods of `Potential` that go beyond energies and forces. They check their arguments, and call what is below."""

from collections.abc import Sequence

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib._core.arguments import one_of, static_int
from gradlib.atomistic._api import arguments
from gradlib.atomistic._api.arguments import Pbc, Positions, Types
from gradlib.atomistic._engine import elasticity, hessians, rows, third_order
from gradlib.atomistic._engine.evaluation import Evaluator, heat_flux
from gradlib.atomistic._engine.responses import Progress
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.neighbor_list import Neighbors


class Derivatives(Model):
    """A base of `Potential`, with no fields of its own."""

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
        structure, fparam, aparam = arguments.for_host(self, positions, types, cell, pbc, fparam, aparam)
        found = hessians.force_constants(self, structure, None, fparam, aparam, progress)
        return found.reshape(structure.positions.size, structure.positions.size)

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
        structure, fparam, aparam = arguments.for_host(self, positions, types, cell, pbc, fparam, aparam)
        if order == 3:
            return third_order.force_constants(self, structure, atoms, fparam, aparam, progress)
        found = hessians.force_constants(self, structure, atoms, fparam, aparam, progress)
        by_atom = found.reshape(len(found), len(structure.types), 3, 3)
        for row, same_memory in zip(found, by_atom):  # in place, since a copy of the whole might not fit
            same_memory[:] = row.swapaxes(0, 1).copy()
        return by_atom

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

        It is differentiable in the weights, the positions and the cell, and its memory follows the rows asked for. If
        the list may lack a neighbour, atoms that matter are closer than the tables cover, or a traced index is out of
        range, it and its derivatives are NaN.
        """
        inputs = arguments.with_parameters(self, arguments.geometry(self, positions, cell, neighbors), fparam, aparam)
        return rows.hessian_rows(self, inputs, neighbors, arguments.indices(atoms, len(inputs.positions)))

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
        or the atoms are not at a minimum. If not, they are clamped to the cell. The other arguments are those of
        `hessian`, and all axes must be periodic.
        """
        relaxed = one_of("relaxed", relaxed, (True, False))
        structure, fparam, aparam = arguments.for_host(self, positions, types, cell, pbc, fparam, aparam)
        return elasticity.elastic_constants(self, structure, relaxed, fparam, aparam, progress)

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
        job = arguments.for_host(self, positions, types, cell, pbc, fparam, aparam)
        return Evaluator(self, 0.0).with_atomic_virials(*job)[1]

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
        job = arguments.for_host(self, positions, types, cell, pbc, fparam, aparam)
        motion = arguments.motion_of(positions, velocities, masses, len(job[0].types))
        found, virials = Evaluator(self, 0.0).with_atomic_virials(*job)
        return heat_flux(found.atomic_energy, virials, *motion)
