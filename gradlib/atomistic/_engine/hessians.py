"""Second derivatives in the positions, on the host.

The energy is a sum over centres, and a centre feels only its neighbours. So each centre is differentiated only along
the displacements of those, and the cost is linear in atoms where 3n Hessian-vector products would be quadratic.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._engine import evaluation
from gradlib.atomistic._engine.diagnostics import Survey, survey
from gradlib.atomistic._engine.energy import Sites, site_gradients
from gradlib.atomistic._neighbors.neighbor_list import Blocks, Layout, arrange
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._threads import in_parallel

if TYPE_CHECKING:
    from gradlib.atomistic._potential import Potential

Progress = Callable[[int, int], None]

_TOGETHER = 4  # displaced atoms per centre and call, which share the work of order 0 and 1


def force_constants(
    model: "Potential", structure: Structure, atoms: Any, fparam: Any, aparam: Any, progress: Progress | None
) -> np.ndarray:
    """The rows of the Hessian for `atoms`, or for all if None: [len(atoms), 3, n, 3]."""
    n = len(structure.types)
    fparam, aparam = model.fitting.checked_inputs(fparam, aparam, n, np)
    wanted, repeats = np.unique(_checked_atoms(atoms, n), return_inverse=True)
    rows = np.zeros((len(wanted), 3, n, 3))
    neighbors = evaluation.host_neighbors(model, structure)
    if not len(wanted):
        return rows
    blocks, displaced = _affected_blocks(structure, neighbors.blocks, neighbors.layout, wanted)
    tasks = [(i, first) for i, some in enumerate(displaced) for first in range(0, some.shape[1], _TOGETHER)]

    def arguments(task: tuple[int, int]) -> tuple[Sites, np.ndarray]:
        i, first = task
        block, moved = Blocks(*(array[i] for array in blocks)), displaced[i][:, first : first + _TOGETHER].T[..., None]
        signs = (block.index == moved).astype(model.dtype) - (block.atoms[:, None] == moved)
        return evaluation.host_sites(model, structure, block, fparam, aparam), signs

    compiled = evaluation.compile_for(_responses, model, neighbors.layout, *arguments(tasks[0]))
    results = in_parallel(lambda task: jax.tree.map(np.asarray, compiled(*arguments(task))), tasks)
    surveys = []
    for done, ((i, first), (responses, found)) in enumerate(zip(tasks, results), start=1):
        moved = displaced[i][:, first : first + _TOGETHER].T
        _accumulate(rows, np.searchsorted(wanted, moved), moved >= 0, blocks.atoms[i], blocks.index[i], responses)
        if first == 0:
            surveys.append(found)
        if progress is not None:
            progress(done, len(tasks))
    evaluation.report_blocks(model, blocks, surveys, n)
    evaluation.require_finite(model, rows)
    return rows if np.array_equal(repeats, np.arange(len(wanted))) else rows[repeats]


def _checked_atoms(atoms: Any, n: int) -> np.ndarray:
    indices = np.arange(n) if atoms is None else np.asarray(atoms)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ValueError(f"atoms must be a list of indices, but was {atoms!r}")
    if (outside := indices[(indices < -n) | (indices >= n)]).size:
        raise ValueError(f"atoms must be indices of the {n} atoms, but held {outside[0]}")
    return indices.astype(np.intp) % max(n, 1)


def _affected_blocks(
    structure: Structure, blocks: Blocks, layout: Layout, wanted: np.ndarray
) -> tuple[Blocks, list[np.ndarray]]:
    """The centres that feel any `wanted` atom, in blocks, and for each block which those are, padded with -1."""
    n = len(structure.types)
    atoms, _, index, shifts = (array.reshape(blocks.atoms.size, *array.shape[2:]) for array in blocks)
    index, shifts = np.concatenate([index, np.full_like(index[:1], n)]), np.concatenate([shifts, shifts[:1]])
    place = np.full(n + 1, len(atoms))
    place[atoms[atoms < n]] = np.flatnonzero(atoms < n)

    felt = np.column_stack([index[place], np.arange(n + 1)])
    felt = np.sort(np.where(np.isin(felt, wanted), felt, -1), axis=1)
    felt[:, 1:][felt[:, 1:] == felt[:, :-1]] = -1  # images move with their atom
    felt = np.pad(np.sort(felt, axis=1)[:, ::-1], [(0, 0), (0, _TOGETHER)], constant_values=-1)
    counts = (felt >= 0).sum(1)

    busiest_first = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    size = 128 if hardware.is_accelerator() else 8
    centres, types = arrange(structure.types, busiest_first, layout.one_type_per_block, size)
    displaced = [felt[block, : -(-counts[block].max() // _TOGETHER) * _TOGETHER] for block in centres]
    return Blocks(centres, types, index[place[centres]], shifts[place[centres]]), displaced


@evaluation.block_jit
def _responses(layout: Layout, model: "Potential", sites: Sites, signs: Array) -> tuple[Array, Survey]:
    """How each dE/d(vector) changes as the vectors move by `signs` [moved, atoms, slots] along each axis."""
    directions = signs[:, None, :, :, None] * jnp.eye(3, dtype=signs.dtype)[:, None, None, :]

    def response(direction: Array) -> Array:
        def slopes(vectors: Array) -> Array:
            return site_gradients(model, layout, sites._replace(vectors=vectors))[1]

        return jax.jvp(slopes, (sites.vectors,), (direction,))[1]

    responses = jax.vmap(response)(directions.reshape(3 * len(signs), *sites.vectors.shape))
    return responses.reshape(directions.shape), survey(model, layout, sites)


def _accumulate(
    rows: np.ndarray, row: np.ndarray, real: np.ndarray, centres: np.ndarray, index: np.ndarray, responses: np.ndarray
) -> None:
    """Adds `responses` [moved, 3, atoms, slots, 3] to `row` [moved, atoms]: at each neighbour, less at its centre."""
    n = rows.shape[2]
    moved, atom = np.nonzero(real)
    values = responses[moved, :, atom].astype(np.float64, copy=False)
    values = np.concatenate([values, -values.sum(2, keepdims=True)], axis=2)
    columns = np.column_stack([index, centres])[atom].clip(max=n - 1)  # an empty slot adds zero
    starts = ((3 * row[moved, atom, None] + np.arange(3))[..., None] * n + columns[:, None]) * 3
    np.add.at(rows.reshape(-1), (starts[..., None] + np.arange(3)).ravel(), values.ravel())
