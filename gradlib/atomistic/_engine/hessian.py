"""Second derivatives in the positions, on the host.

The energy is a sum over centres, and a centre's energy depends only on its neighbours. So each centre is differentiated
only along their displacements. The cost is linear in atoms, where 3n Hessian-vector products would be quadratic.
"""

from typing import Any

import numpy as np
from jax import Array

from gradlib._core.memory import require_room
from gradlib.atomistic._engine.hessian_blocks import MOVED_TOGETHER, hessian_blocks
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.runner import Progress, Run, Runner, block_jit, require_finite
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._engine.sources import ListSource
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._runtime.tuning import tuning


def force_constants(
    model: LocalModel, structure: Structure, atoms: np.ndarray, progress: Progress | None
) -> np.ndarray:
    """The rows of the Hessian for `atoms`: [len(atoms), 3, n, 3]."""
    n, (wanted, repeats) = len(structure.types), np.unique(atoms, return_inverse=True)
    advice = "ask for the rows of some atoms with force_constants(atoms=), or for products with gradlib.hvp"
    require_room("the Hessian", (3 * len(atoms), 3 * n), 1.25, advice)
    if not len(atoms):
        return np.zeros((0, 3, n, 3))
    rows = rows_of(Runner(model, 2).for_structure(structure)[0], wanted, progress)
    return rows if np.array_equal(atoms, wanted) else rows[repeats]


def rows_of(run: Run[ListSource], wanted: np.ndarray, progress: Progress | None) -> np.ndarray:
    """The same, for one or more `wanted` atoms in rising order."""
    rows, coupled = np.zeros((len(wanted), 3, len(run.source.types), 3)), run.source.coupled_atoms(wanted)
    coupled = np.pad(coupled, [(0, 0), (0, -coupled.shape[1] % MOVED_TOGETHER)], constant_values=-1)
    counts = (coupled >= 0).sum(1)
    centres = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]  # so that those of a block have equal work
    for done in run.map(_kernel, centres, coupled[centres], size=tuning().hessian_block, progress=progress):
        for place, centre in enumerate(centres[done.entries]):
            moved = np.searchsorted(wanted, coupled[centre, : counts[centre]])
            _add_site(rows, moved, centre, done.targets[place], done.result[: len(moved), :, place])
    require_finite(run.model, rows)
    return rows


@block_jit
def _kernel(layout: Layout, model: LocalModel, inputs: Inputs, block: Blocks, moved: Array) -> Array:
    return hessian_blocks(layout, model, gather(inputs, block, model.dtype), block, moved)


def _add_site(rows: np.ndarray, moved: np.ndarray, centre: int, neighbors: np.ndarray, changes: np.ndarray) -> None:
    """Adds `changes` [moved, 3, slots, 3] to the rows `moved`: at each neighbour, and negated at the centre."""
    n = rows.shape[2]
    filled = np.flatnonzero(neighbors < n).max(initial=-1) + 1
    values = changes[:, :, :filled].reshape(3 * len(moved), 3 * filled).astype(np.float64, copy=False)
    starts = 3 * n * _each_axis(moved)[:, None]
    columns = _each_axis(neighbors[:filled].clip(max=n - 1))  # an empty slot adds zero
    np.add.at(rows.reshape(-1), (starts + columns).ravel(), values.ravel())
    rows.reshape(-1)[starts + _each_axis(centre)] -= values @ np.tile(np.eye(3), (filled, 1))


def _each_axis(atoms: Any) -> np.ndarray:
    return (3 * np.asarray(atoms, np.intp)[..., None] + np.arange(3)).ravel()
