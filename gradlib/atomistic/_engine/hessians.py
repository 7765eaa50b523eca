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
from gradlib.atomistic._engine.curvature import curvature
from gradlib.atomistic._engine.forms import can_pool, forms
from gradlib.atomistic._engine.sites import Inputs, gather
from gradlib.atomistic._model.model import Model, needs_of
from gradlib.atomistic._neighbors import building
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import Blocks, Layout, arrange
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._threads import in_parallel
from gradlib.atomistic._tuning import tuning

Progress = Callable[[int, int], None]

_TOGETHER = 16  # displaced atoms for each centre, whose directions fill the matrix products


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
    needed, crowded = survey.crowding(model, search.counts(0.0), structure.types)
    survey.warn_if_crowded(model, needed, crowded)
    closest = search.closest(survey.ignored_pairs(model))
    with jax.enable_x64(True):
        model = next(form for form in forms(model, 2) if not survey.beyond_tables(form, closest, np))
    neighbors = building.for_host(search, 0.0, pooled=can_pool(model, crowded))
    blocks, displaced = _affected_blocks(neighbors, wanted)
    tasks = list(zip(by_block.each_alone(blocks, tuning().hessian_block), displaced))
    with jax.enable_x64(True):
        inputs = by_block.inputs_on_device(structure, neighbors, fparam, aparam)
        respond = by_block.Compiled(_responses, neighbors.layout, model, inputs, *tasks[0])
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


def _affected_blocks(neighbors: ListRecord, wanted: np.ndarray) -> tuple[Blocks, np.ndarray]:
    """The centres that feel any `wanted` atom, in blocks, and which those are [blocks, most, size], padded with -1."""
    n, blocks = len(neighbors.types), neighbors.blocks
    atoms, _, index, shifts = (array.reshape(blocks.atoms.size, *array.shape[2:]) for array in blocks)
    felt = np.column_stack([index, atoms])
    felt = np.sort(np.where(np.isin(felt, wanted), felt, -1), axis=1)
    felt[:, 1:][felt[:, 1:] == felt[:, :-1]] = -1  # images move with their atom
    felt = np.pad(np.sort(felt, axis=1)[:, ::-1], [(0, 0), (0, -felt.shape[1] % _TOGETHER)], constant_values=-1)
    counts = (felt >= 0).sum(1)

    busiest_first = atoms[np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]]
    centres, types = arrange(neighbors.layout, np.asarray(neighbors.types), busiest_first, tuning().hessian_block)
    place = np.zeros(n + 1, np.intp)
    place[atoms] = np.arange(len(atoms))
    rows, is_atom = place[centres], (centres < n)[..., None]
    displaced = np.where(is_atom, felt[rows], np.int32(-1)).swapaxes(1, 2)
    return Blocks(centres, types, np.where(is_atom, index[rows], np.int32(n)), shifts[rows]), displaced


@by_block.block_jit
def _responses(layout: Layout, model: Model, inputs: Inputs, block: Blocks, moved: Array) -> Array:
    """How each dE/d(vector) changes as the atoms `moved` [count, size], one for each centre, move along each axis."""
    respond = curvature(model, layout, gather(inputs, block, model.dtype))
    atoms, index = block.atoms[0], block.index[0]

    def add(step: Array, responses: Array) -> Array:
        some = jax.lax.dynamic_slice_in_dim(moved, step * _TOGETHER, _TOGETHER)[..., None]
        signs = (index == some).astype(model.dtype) - (atoms[:, None] == some)
        directions = signs[:, None, ..., None] * jnp.eye(3, dtype=signs.dtype)[:, None, None, :]
        found = jax.vmap(respond)(jax.lax.collapse(directions, 0, 2)).reshape(directions.shape)
        return jax.lax.dynamic_update_slice_in_dim(responses, found, step * _TOGETHER, 0)

    steps = (moved[::_TOGETHER] >= 0).any(1).sum()
    return jax.lax.fori_loop(0, steps, add, jnp.zeros((len(moved), 3, *index.shape, 3), model.dtype))


def _accumulate(rows: np.ndarray, row: np.ndarray, real: np.ndarray, block: Blocks, responses: np.ndarray) -> None:
    """Adds `responses` [moved, 3, atoms, slots, 3] to `row` [moved, atoms]: at each neighbour, less at its centre."""
    n = rows.shape[2]
    for atom, (centre, neighbors) in enumerate(zip(block.atoms[0], block.index[0])):
        count, filled = real[:, atom].sum(), np.flatnonzero(neighbors < n).max(initial=-1) + 1
        values = responses[:count, :, atom, :filled].reshape(3 * count, 3 * filled).astype(np.float64, copy=False)
        starts = 3 * n * _each_axis(row[:count, atom])[:, None]
        columns = _each_axis(neighbors[:filled].clip(max=n - 1))  # an empty slot adds zero
        np.add.at(rows.reshape(-1), (starts + columns).ravel(), values.ravel())
        rows.reshape(-1)[starts + _each_axis(centre)] -= values @ np.tile(np.eye(3), (filled, 1))


def _each_axis(atoms: Any) -> np.ndarray:
    return (3 * np.asarray(atoms, np.intp)[..., None] + np.arange(3)).ravel()
