"""Second derivatives in the positions, on the host.

The energy is a sum over centres, and a centre feels only its neighbours. So each centre is differentiated only along
the displacements of those, and the cost is linear in atoms where 3n Hessian-vector products would be quadratic.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from gradlib._core.memory import require_room
from gradlib.atomistic._engine import by_block, responses
from gradlib.atomistic._engine.forms import forms
from gradlib.atomistic._engine.responses import Centres, Progress, Surveyed
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._runtime.threads import in_parallel
from gradlib.atomistic._runtime.tuning import tuning

_TOGETHER = 16  # displaced atoms for each centre, whose directions fill the matrix products


def force_constants(
    model: Model, structure: Structure, atoms: Any, fparam: Any, aparam: Any, progress: Progress | None
) -> np.ndarray:
    """The rows of the Hessian for `atoms`, or for all if None: [len(atoms), 3, n, 3]."""
    n = len(structure.types)
    wanted, repeats = np.unique(responses.checked_atoms(atoms, n), return_inverse=True)
    advice = "ask for the rows of some atoms with force_constants(atoms=), or for products with gradlib.hvp"
    require_room("the Hessian", (3 * len(repeats), 3 * n), 1.25, advice)
    with jax.enable_x64(True):
        found = responses.surveyed(forms(model, 2), structure) if len(wanted) else None
    rows = np.zeros((0, 3, n, 3)) if found is None else rows_of(found, structure, wanted, fparam, aparam, progress)
    return rows if np.array_equal(repeats, np.arange(len(wanted))) else rows[repeats]


def rows_of(
    found: Surveyed, structure: Structure, wanted: np.ndarray, fparam: Any, aparam: Any, progress: Progress | None
) -> np.ndarray:
    """The same, for one or more `wanted` atoms in rising order."""
    (form, neighbors, _), n = found, len(structure.types)
    rows, centres = np.zeros((len(wanted), 3, n, 3)), Centres(neighbors)
    felt = centres.felt(np.arange(n), wanted)
    felt = np.pad(felt, [(0, 0), (0, -felt.shape[1] % _TOGETHER)], constant_values=-1)
    counts = (felt >= 0).sum(1)
    busiest_first = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    tasks = centres.tasks(tuning().hessian_block, busiest_first, felt[busiest_first])
    with jax.enable_x64(True):
        inputs = by_block.inputs_on_device(structure, neighbors, fparam, aparam)
        respond = by_block.Compiled(_responses, neighbors.layout, form, inputs, *tasks[0])
    for done, ((block, moved), changes) in enumerate(zip(tasks, in_parallel(lambda task: respond(*task), tasks)), 1):
        _accumulate(rows, np.searchsorted(wanted, moved), moved >= 0, block, np.asarray(changes))
        if progress is not None:
            progress(done, len(tasks))
    by_block.require_finite(form, rows)
    return rows


@by_block.block_jit
def _responses(layout: Layout, model: Model, inputs: Inputs, block: Blocks, moved: Array) -> Array:
    return responses.responses(layout, model, gather(inputs, block, model.dtype), block, moved, _TOGETHER)


def _accumulate(rows: np.ndarray, row: np.ndarray, real: np.ndarray, block: Blocks, changes: np.ndarray) -> None:
    """Adds `changes` [moved, 3, atoms, slots, 3] to `row` [moved, atoms]: at each neighbour, less at its centre."""
    n = rows.shape[2]
    for atom, (centre, neighbors) in enumerate(zip(block.atoms[0], block.index[0])):
        count, filled = real[:, atom].sum(), np.flatnonzero(neighbors < n).max(initial=-1) + 1
        values = changes[:count, :, atom, :filled].reshape(3 * count, 3 * filled).astype(np.float64, copy=False)
        starts = 3 * n * _each_axis(row[:count, atom])[:, None]
        columns = _each_axis(neighbors[:filled].clip(max=n - 1))  # an empty slot adds zero
        np.add.at(rows.reshape(-1), (starts + columns).ravel(), values.ravel())
        rows.reshape(-1)[starts + _each_axis(centre)] -= values @ np.tile(np.eye(3), (filled, 1))


def _each_axis(atoms: Any) -> np.ndarray:
    return (3 * np.asarray(atoms, np.intp)[..., None] + np.arange(3)).ravel()
