"""Elastic constants, on the host: the stress's derivative along each strain, less what the atoms' motion takes off."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.memory import require_room
from gradlib.atomistic._engine import by_block, hessians, responses
from gradlib.atomistic._engine.forms import forms
from gradlib.atomistic._engine.responses import Centres, Progress
from gradlib.atomistic._engine.sites import Inputs, gather, site_gradients
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.lattice import times
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._runtime.threads import in_parallel
from gradlib.atomistic._runtime.tuning import tuning
from gradlib.atomistic._runtime.warning import warn

_VOIGT = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])
_STRAINS = (np.arange(6)[:, None, None] == _VOIGT) * (1 + np.eye(3)) / 2
"""[6, 3, 3]: one unit of each component in Voigt's order, where a shear counts both of its entries."""
_MOST_FORCE = 0.01  # in eV/Å


def elastic_constants(
    model: Model, structure: Structure, relaxed: bool, fparam: Any, aparam: Any, progress: Progress | None
) -> np.ndarray:
    """The derivatives of Cauchy's stress [6, 6] in a further strain."""
    n, volume = len(structure.types), abs(np.linalg.det(structure.cell))
    if not all(structure.pbc):
        raise ValueError(f"elastic constants need a cell that is periodic along all axes, but pbc was {structure.pbc}")
    if relaxed:
        require_room("the Hessian that relaxes the atoms", (3 * n, 3 * n), 5, "take a smaller cell, or relaxed=False")
    if not n:
        return np.zeros((6, 6))
    with jax.enable_x64(True):
        found = responses.surveyed(forms(model, 2), structure)
    by_strain, by_position = _derivatives(found, structure, fparam, aparam, None if relaxed else progress)
    stiffness, stress = by_strain[1:].T, np.einsum("s,sij->ij", by_strain[0], _STRAINS > 0)
    # The vectors that the slopes act along are strained too, and so is the volume.
    stiffness += np.einsum("sij,tjk,ki->st", _STRAINS, _STRAINS, stress) - np.outer(by_strain[0], np.arange(6) < 3)
    if relaxed and n > 1:
        if (force := np.linalg.norm(by_position[0], axis=1).max()) > _MOST_FORCE:
            warn(
                f"relaxed elastic constants need atoms that are at rest, but a force is {force:.3g} eV/Å; "
                "relax the positions first, or pass relaxed=False"
            )
        hessian = hessians.rows_of(found, structure, np.arange(n), fparam, aparam, progress).reshape(3 * n, 3 * n)
        stiffness -= _relief(hessian, by_position[1:].reshape(6, -1), np.finfo(model.dtype).eps)
    return stiffness / volume


def _derivatives(
    found: responses.Surveyed, structure: Structure, fparam: Any, aparam: Any, progress: Progress | None
) -> tuple[np.ndarray, np.ndarray]:
    """The energy's derivatives in the strain [7, 6] and the positions [7, n, 3]: as they are, and by each strain."""
    (form, neighbors, _), n = found, len(structure.types)
    tasks = Centres(neighbors).tasks(tuning().hessian_block, np.arange(n))
    with jax.enable_x64(True):
        inputs = by_block.inputs_on_device(structure, neighbors, fparam, aparam)
        strain = by_block.Compiled(_strained_slopes, neighbors.layout, form, inputs, *tasks[0])
    by_strain, by_position = np.zeros((7, 6)), np.zeros((len(neighbors.types) + 1, 7, 3))
    for done, ((block,), result) in enumerate(zip(tasks, in_parallel(lambda task: strain(*task), tasks)), 1):
        own, slopes = map(np.asarray, result)
        by_strain += own
        np.add.at(by_position, block.index[0], slopes)
        by_position[block.atoms[0]] -= slopes.sum(1)
        if progress is not None:
            progress(done, len(tasks))
    by_block.require_finite(form, by_strain, by_position)
    return by_strain, by_position[:n].swapaxes(0, 1)


@by_block.block_jit
def _strained_slopes(layout: Layout, model: Model, inputs: Inputs, block: Blocks) -> tuple[Array, Array]:
    """One block's share of the first of `_derivatives`, and its slopes [size, slots, 7, 3] in the same order."""
    sites = gather(inputs, block, model.dtype)
    moves = jax.vmap(times, (None, 0))(sites.vectors, _STRAINS.astype(model.dtype))
    slopes, respond = jax.linearize(
        lambda d: site_gradients(model, layout, sites._replace(vectors=d))[1], sites.vectors
    )
    every = jnp.concatenate([slopes[None], jax.vmap(respond)(moves)]).astype(float)
    by_strain = jnp.einsum("tbakx,sbakx->ts", every, moves.astype(float), precision="highest")
    return by_strain, jnp.moveaxis(every[:, 0], 0, 2)


def _relief(hessian: np.ndarray, couplings: np.ndarray, eps: float) -> np.ndarray:
    """What the atoms take off the stiffness by moving until the forces [6, 3n] that the strains cause are gone."""
    curvatures, modes = np.linalg.eigh(hessian[3:, 3:])  # one atom stays, since a shift of all changes nothing
    noise = 100 * eps * np.abs(curvatures).max()  # a mode with no more, such as a free molecule's turn, feels no strain
    if curvatures[0] < -(eps**0.5) * np.abs(curvatures).max():
        warn(
            f"relaxed elastic constants need atoms at a minimum of the energy, but a mode has the curvature "
            f"{curvatures[0]:.3g} eV/Å²; rattle the atoms and relax them, or pass relaxed=False"
        )
    is_stiff = np.abs(curvatures) > noise
    along_modes = couplings[:, 3:] @ modes[:, is_stiff]
    return along_modes / curvatures[is_stiff] @ along_modes.T
