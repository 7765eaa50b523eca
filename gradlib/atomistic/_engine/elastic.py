"""Elastic constants, on the host: the derivative of the stress in each strain, minus the effect of moving atoms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine import block_pattern, hessian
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
_MOST_ITERATIONS = 20_000
_ADVICE = "take a smaller cell, or pass relaxed=False"


def elastic_constants(model: LocalModel, structure: Structure, relaxed: bool, progress: Progress | None) -> np.ndarray:
    """The derivatives of Cauchy's stress [6, 6] in a further strain."""
    n, volume = len(structure.types), abs(np.linalg.det(structure.cell))
    if not all(structure.pbc):
        raise ValueError(f"elastic constants need a cell that is periodic along all axes, but pbc was {structure.pbc}")
    if relaxed:
        block_pattern.require_room_for(structure, max(model.list_spec.cutoffs), _ADVICE)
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
        matrix = hessian.sparse_of(run, _ADVICE, progress)
        stiffness -= _relaxation(matrix, by_position[1:].reshape(6, -1).T, float(np.finfo(model.dtype).eps))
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


def _relaxation(matrix: Any, couplings: np.ndarray, eps: float) -> np.ndarray:
    """How much the stiffness drops when the atoms move to cancel the forces [3n, 6] that the strains cause.

    All columns are solved as one system, so that an iteration reads the matrix once. A seventh column holds the forces
    of a random displacement. It reaches every mode, so that one of negative curvature shows even if no strain moves it.
    """
    from scipy.sparse.linalg import LinearOperator, cg

    probe = np.random.default_rng(0).normal(size=len(couplings))
    forces, lowest = np.column_stack([couplings, matrix @ probe]), 0.0
    typical = np.linalg.norm(forces[:, -1]) / np.linalg.norm(probe)
    if not typical:
        return np.zeros((6, 6))

    def product(flat: np.ndarray) -> np.ndarray:
        nonlocal lowest
        directions = flat.reshape(forces.shape)
        found = matrix @ directions
        lowest = min(lowest, np.vdot(directions, found) / np.vdot(directions, directions))
        return found.ravel()

    tolerance, most = eps**0.6, min(_MOST_ITERATIONS, 1000 + 10 * len(forces))
    system = LinearOperator((forces.size, forces.size), product, dtype=float)
    moves = cg(system, forces.ravel(), rtol=tolerance, maxiter=most)[0].reshape(forces.shape)
    if lowest < -(eps**0.5) * typical:
        warn(
            f"relaxed elastic constants need atoms at a minimum of the energy, but a displacement has the curvature "
            f"{lowest:.3g} eV/Å²; rattle the atoms and relax them, or pass relaxed=False"
        )
    residuals = forces - matrix @ moves
    if not (left := np.linalg.norm(residuals) / np.linalg.norm(forces)) <= 10 * tolerance:
        raise ValueError(
            f"the relaxation of the atoms under strain did not converge: {left:.1e} of the forces is left after up to "
            f"{most} iterations. The structure is unstable or nearly so; relax it further, or pass relaxed=False"
        )
    drop = (moves.T @ (forces + residuals))[:6, :6]  # in this form the error is of second order in the residuals
    return (drop + drop.T) / 2
