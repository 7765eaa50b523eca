"""Second derivatives in the positions, on the host: the centres' terms, added up in a dense or a sparse array."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from gradlib._core.advice import spelled
from gradlib._core.memory import require_room
from gradlib.atomistic._engine import block_pattern, site_terms
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Progress, Run, Runner, require_finite
from gradlib.atomistic._engine.sources import ListSource
from gradlib.atomistic._neighbors.structure import Structure

if TYPE_CHECKING:
    from scipy.sparse import bsr_array

_WITHOUT_MATRIX = "hessian_operator gives its products with vectors, and stores no matrix"


def force_constants(
    model: LocalModel, structure: Structure, atoms: np.ndarray, progress: Progress | None
) -> np.ndarray:
    """The rows of the Hessian for `atoms`: [len(atoms), n, 3, 3]."""
    n, (wanted, repeats) = len(structure.types), np.unique(atoms, return_inverse=True)
    advice = "use sparse_hessian or hessian_operator, or ask for the rows of some atoms with force_constants(atoms=)"
    if option := spelled("hessian", True) or spelled("hessians", True):
        advice = f"take a smaller structure, or leave out {option}"
    require_room("the Hessian", (3 * len(atoms), 3 * n), 1.25, advice)
    rows = np.zeros((len(wanted), n, 3, 3))
    if len(wanted):
        run = Runner(model, 2).for_structure(structure)[0]
        _add_up(run, wanted, rows, lambda i, j: n * np.searchsorted(wanted, i)[:, None] + j, progress)
    return rows if np.array_equal(atoms, wanted) else rows[repeats]


def dense(model: LocalModel, structure: Structure, progress: Progress | None) -> np.ndarray:
    """[3n, 3n]"""
    n = len(structure.types)
    blocks = force_constants(model, structure, np.arange(n), progress)
    for row, same_memory in zip(blocks, blocks.reshape(n, 3, n, 3)):  # in place, since a copy might not fit
        same_memory[:] = row.swapaxes(0, 1).copy()
    return blocks.reshape(3 * n, 3 * n)


def sparse(model: LocalModel, structure: Structure, progress: Progress | None) -> "bsr_array":
    from scipy.sparse import bsr_array

    if not len(structure.types):
        return bsr_array((0, 0), blocksize=(3, 3))
    block_pattern.require_room_for(structure, max(model.list_spec.cutoffs), _WITHOUT_MATRIX)
    return sparse_of(Runner(model, 2).for_structure(structure)[0], _WITHOUT_MATRIX, progress)


def sparse_of(run: Run[ListSource], advice: str, progress: Progress | None) -> "bsr_array":
    """The sparse Hessian of the structure in `run`. `advice` is for the case that it cannot fit."""
    from scipy.sparse import bsr_array

    pattern, n = block_pattern.BlockPattern(run.source.site_atoms(), advice), len(run.source.types)
    blocks = np.zeros((len(pattern.columns), 3, 3))
    _add_up(run, np.arange(n), blocks, pattern.places, progress)
    return bsr_array((blocks, pattern.columns, pattern.bounds), shape=(3 * n, 3 * n))


def _add_up(
    run: Run[ListSource],
    wanted: np.ndarray,
    total: np.ndarray,
    places_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
    progress: Progress | None,
) -> None:
    """Adds the rows `wanted` to the blocks of `total`, which `places_of(rows, columns)` numbers."""
    for rows, columns, blocks in site_terms.by_atoms(run, wanted, progress):
        has_images = len(set(columns.tolist())) < len(columns)
        site_terms.add_blocks(total.reshape(-1, 3, 3), places_of(rows, columns), blocks, may_repeat=has_images)
    require_finite(run.model, total.sum())
