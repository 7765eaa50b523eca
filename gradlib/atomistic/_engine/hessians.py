"""Second derivatives in the positions, on the host.

The energy is a sum over centres, and a centre feels only its neighbours. So each centre is differentiated only along
the displacements of those, and the cost is linear in atoms where 3n Hessian-vector products would be quadratic.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine import by_block, survey
from gradlib.atomistic._engine.sites import Inputs, gather, site_gradients
from gradlib.atomistic._model import tables
from gradlib.atomistic._model.model import Model, needs_of
from gradlib.atomistic._neighbors import building
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import Blocks, Layout, arrange
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._threads import in_parallel
from gradlib.atomistic._tuning import tuning

Progress = Callable[[int, int], None]

_TOGETHER = 4  # displaced atoms per centre and call, which share the work of order 0 and 1


def force_constants(
    model: Model, structure: Structure, atoms: Any, fparam: Any, aparam: Any, progress: Progress | None
) -> np.ndarray:
    """The rows of the Hessian for `atoms`, or for all if None: [len(atoms), 3, n, 3]."""
    n = len(structure.types)
    wanted, repeats = np.unique(_checked_atoms(atoms, n), return_inverse=True)
    rows = np.zeros((len(wanted), 3, n, 3))
    search = HostSearch(structure, needs_of(model), 0.0)
    if not len(wanted):
        return rows
    survey.warn_if_crowded(model, *survey.crowding(model, search.counts(0.0), structure.types, np))
    neighbors = building.in_loose_blocks(search, 0.0)
    blocks, displaced = _affected_blocks(neighbors, wanted)
    tasks = [
        (block, some[:, first : first + _TOGETHER].T)
        for block, some in zip(by_block.each_alone(blocks), displaced)
        for first in range(0, some.shape[1], _TOGETHER)
    ]
    with jax.enable_x64(True):
        if survey.beyond_tables(model, search.nearest(), structure.types, np).any() or tables.is_worn(model):
            model = model.dense()
        inputs = by_block.inputs_on_device(structure, len(neighbors.types), fparam, aparam)
        respond = by_block.compile_for(_responses, neighbors.layout, model, inputs, *tasks[0])
    for done, ((block, moved), responses) in enumerate(zip(tasks, in_parallel(lambda task: respond(*task), tasks)), 1):
        _accumulate(rows, np.searchsorted(wanted, moved), moved >= 0, block, np.asarray(responses))
        if progress is not None:
            progress(done, len(tasks))
    by_block.require_finite(model, rows)
    return rows if np.array_equal(repeats, np.arange(len(wanted))) else rows[repeats]


def _checked_atoms(atoms: Any, n: int) -> np.ndarray:
    indices = np.arange(n) if atoms is None else np.asarray(atoms)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ValueError(f"atoms must be a list of indices, but was {atoms!r}")
    if (outside := indices[(indices < -n) | (indices >= n)]).size:
        raise ValueError(f"atoms must be indices of the {n} atoms, but held {outside[0]}")
    return indices.astype(np.intp) % max(n, 1)


def _affected_blocks(neighbors: ListRecord, wanted: np.ndarray) -> tuple[Blocks, list[np.ndarray]]:
    """The centres that feel any `wanted` atom, in blocks, and for each block which those are, padded with -1."""
    n, blocks = len(neighbors.types), neighbors.blocks
    atoms, _, index, shifts = (array.reshape(blocks.atoms.size, *array.shape[2:]) for array in blocks)
    felt = np.column_stack([index, atoms])
    felt = np.sort(np.where(np.isin(felt, wanted), felt, -1), axis=1)
    felt[:, 1:][felt[:, 1:] == felt[:, :-1]] = -1  # images move with their atom
    felt = np.pad(np.sort(felt, axis=1)[:, ::-1], [(0, 0), (0, _TOGETHER)], constant_values=-1)
    counts = (felt >= 0).sum(1)

    busiest_first = atoms[np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]]
    centres, types = arrange(neighbors.layout, np.asarray(neighbors.types), busiest_first, tuning().hessian_block)
    place = np.zeros(n + 1, np.intp)
    place[atoms] = np.arange(len(atoms))
    rows, is_atom = place[centres], (centres < n)[..., None]
    most = -(-np.where(is_atom[..., 0], counts[rows], 0).max(1) // _TOGETHER) * _TOGETHER
    displaced = [some[:, :count] for some, count in zip(np.where(is_atom, felt[rows], -1), most)]
    return Blocks(centres, types, np.where(is_atom, index[rows], np.int32(n)), shifts[rows]), displaced


@by_block.block_jit
def _responses(layout: Layout, model: Model, inputs: Inputs, block: Blocks, moved: Array) -> Array:
    """How each dE/d(vector) changes as the atoms `moved` [count, size], one for each centre, move along each axis."""
    sites, moved = gather(inputs, block, model.dtype), moved[..., None]
    signs = (block.index == moved).astype(model.dtype) - (block.atoms[..., None] == moved)
    directions = signs[:, None, :, :, None] * jnp.eye(3, dtype=signs.dtype)[:, None, None, :]

    def response(direction: Array) -> Array:
        def slopes(vectors: Array) -> Array:
            return site_gradients(model, layout, sites._replace(vectors=vectors))[1]

        return jax.jvp(slopes, (sites.vectors,), (direction,))[1]

    return jax.vmap(response)(directions.reshape(3 * len(signs), *sites.vectors.shape)).reshape(directions.shape)


def _accumulate(rows: np.ndarray, row: np.ndarray, real: np.ndarray, block: Blocks, responses: np.ndarray) -> None:
    """Adds `responses` [moved, 3, atoms, slots, 3] to `row` [moved, atoms]: at each neighbour, less at its centre."""
    n = rows.shape[2]
    moved, atom = np.nonzero(real)
    values = responses[moved, :, atom].astype(np.float64, copy=False)
    values = np.concatenate([values, -values.sum(2, keepdims=True)], axis=2)
    columns = np.column_stack([block.index[0], block.atoms[0]])[atom].clip(max=n - 1)  # an empty slot adds zero
    starts = ((3 * row[moved, atom, None] + np.arange(3))[..., None] * n + columns[:, None]) * 3
    np.add.at(rows.reshape(-1), (starts[..., None] + np.arange(3)).ravel(), values.ravel())
