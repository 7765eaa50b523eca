"""Elastic constants, on the host: the derivative of the stress in each strain, minus the effect of moving atoms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.memory import require_room
from gradlib.atomistic._engine import hessian
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Progress, Run, Runner, block_jit, require_finite
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._engine.sources import ListSource
from gradlib.atomistic._neighbors.lattice import times
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._runtime.tuning import tuning
from gradlib.atomistic._runtime.warning import warn

_VOIGT = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])
_STRAINS = (np.arange(6)[:, None, None] == _VOIGT) * (1 + np.eye(3)) / 2
"""[6, 3, 3]: one unit of each component in Voigt's order, where a shear counts both of its entries."""
_MOST_FORCE = 0.01  # in eV/Å


def elastic_constants(model: LocalModel, structure: Structure, relaxed: bool, progress: Progress | None) -> np.ndarray:
    """The derivatives of Cauchy's stress [6, 6] in a further strain."""
    n, volume = len(structure.types), abs(np.linalg.det(structure.cell))
    if not all(structure.pbc):
        raise ValueError(f"elastic constants need a cell that is periodic along all axes, but pbc was {structure.pbc}")
    if relaxed:
        require_room("the Hessian that relaxes the atoms", (3 * n, 3 * n), 5, "take a smaller cell, or relaxed=False")
    if not n:
        return np.zeros((6, 6))
    run = Runner(model, 2).for_structure(structure)[0]
    by_strain, by_position = _derivatives(run, None if relaxed else progress)
    stiffness, stress = by_strain[1:].T, np.einsum("s,sij->ij", by_strain[0], _STRAINS > 0)
    # The strain also changes the vectors in the virial, and the volume.
    stiffness += np.einsum("sij,tjk,ki->st", _STRAINS, _STRAINS, stress) - np.outer(by_strain[0], np.arange(6) < 3)
    if relaxed and n > 1:
        if (force := np.linalg.norm(by_position[0], axis=1).max()) > _MOST_FORCE:
            warn(
                f"relaxed elastic constants need atoms that are at rest, but a force is {force:.3g} eV/Å; "
                "relax the positions first, or pass relaxed=False"
            )
        matrix = hessian.rows_of(run, np.arange(n), progress).reshape(3 * n, 3 * n)
        stiffness -= _relaxation(matrix, by_position[1:].reshape(6, -1), float(np.finfo(model.dtype).eps))
    return stiffness / volume


def _derivatives(run: Run[ListSource], progress: Progress | None) -> tuple[np.ndarray, np.ndarray]:
    """The energy's gradient in the strain [7, 6] and in the positions [7, n, 3]: itself, then its six derivatives."""
    n = len(run.source.types)
    by_strain, by_position = np.zeros((7, 6)), np.zeros((len(run.source.inputs.positions) + 1, 7, 3))
    for atoms, neighbors, (own, gradients) in run.map(
        _kernel, np.arange(n), size=tuning().hessian_block, progress=progress
    ):
        by_strain += own
        np.add.at(by_position, neighbors, gradients)
        by_position[atoms] -= gradients[: len(atoms)].sum(1)
    require_finite(run.model, by_strain, by_position)
    return by_strain, by_position[:n].swapaxes(0, 1)


@block_jit
def _kernel(layout: Layout, model: LocalModel, inputs: Inputs, block: Blocks) -> tuple[Array, Array]:
    """One block's share of the gradient in the strain [7, 6], and its pair gradients [size, slots, 7, 3]."""
    sites = gather(inputs, block, model.dtype)
    moves = jax.vmap(times, (None, 0))(sites.vectors, _STRAINS.astype(model.dtype))
    gradients, derivative = jax.linearize(
        lambda d: model.pair_gradients(layout, sites._replace(vectors=d))[1], sites.vectors
    )
    every = jnp.concatenate([gradients[None], jax.vmap(derivative)(moves)]).astype(float)
    by_strain = jnp.einsum("tbakx,sbakx->ts", every, moves.astype(float), precision="highest")
    return by_strain, jnp.moveaxis(every[:, 0], 0, 2)


def _relaxation(matrix: np.ndarray, couplings: np.ndarray, eps: float) -> np.ndarray:
    """How much the stiffness drops when the atoms move to cancel the forces [6, 3n] that the strains cause."""
    curvatures, modes = np.linalg.eigh(matrix[3:, 3:])  # one atom is fixed, since a rigid shift changes nothing
    noise = 100 * eps * np.abs(curvatures).max()  # softer modes, such as a free rotation, do not couple to strain
    if curvatures[0] < -(eps**0.5) * np.abs(curvatures).max():
        warn(
            f"relaxed elastic constants need atoms at a minimum of the energy, but a mode has the curvature "
            f"{curvatures[0]:.3g} eV/Å²; rattle the atoms and relax them, or pass relaxed=False"
        )
    is_stiff = np.abs(curvatures) > noise
    along_modes = couplings[:, 3:] @ modes[:, is_stiff]
    return along_modes / curvatures[is_stiff] @ along_modes.T
