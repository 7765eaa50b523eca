"""The host functions for a large structure on a GPU: only positions go up, and only results come down.

A first compiled call counts the neighbours, so that the list of the second has the slots that they need. A third
evaluates. Whatever is unusual is left to the host's search, which copes with it or names the fault.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._engine import energy
from gradlib.atomistic._engine.diagnostics import Findings, report, summary_of_blocks, survey
from gradlib.atomistic._engine.energy import Inputs
from gradlib.atomistic._neighbors import cell_list, neighbor_list
from gradlib.atomistic._neighbors.cell_list import Grid
from gradlib.atomistic._neighbors.host_search import COINCIDENT, MAX_NEIGHBORS, find_pairs, is_plain
from gradlib.atomistic._neighbors.lattice import outer_sum
from gradlib.atomistic._neighbors.neighbor_list import Blocks, Layout, Neighbors
from gradlib.atomistic._neighbors.structure import Periodicity, Structure

if TYPE_CHECKING:
    from gradlib.atomistic._potential import Potential

_FEWEST_TO_EVALUATE = 1025  # below this, the host's one compilation for all sizes is worth more
_FEWEST_TO_LIST = 2**18  # a user's list is not padded, so its search compiles for each number of atoms
_MARGIN = 1 + 1e-9  # on the reach of the count, so that the search cannot find more by rounding


class _Counted(NamedTuple):
    """A structure on the device, ready to be searched."""

    grid: Grid
    atoms: Array
    types: Array
    """Like `atoms`, as in `Blocks`."""
    needed: np.ndarray
    """The slots [parts, types] that would just do."""


def padded_neighbors(model: "Potential", structure: Structure, skin: float) -> Neighbors | None:
    """A list for `evaluate`, or None if the host should search. Only its blocks are on the device, and padded."""
    n = len(structure.types)
    if n < _FEWEST_TO_EVALUATE or (counted := _counted(model, structure, skin, _rung(n))) is None:
        return None
    return _listed(structure, counted, neighbor_list.shared_layout(model, counted.needed, n), skin)


def stackable_neighbors(model: "Potential", structure: Structure, skin: float, capacity: Any) -> Neighbors | None:
    """The list of `Potential.neighbors`, with its warnings, or None if the host should search."""
    n = len(structure.types)
    if n < _FEWEST_TO_LIST or (counted := _counted(model, structure, skin, n)) is None:
        return None

    def needed_with(wider: float) -> np.ndarray:
        if (again := _counted(model, structure, wider, n)) is None:
            return neighbor_list.needed_slots(model, structure, find_pairs(structure, model.rcut + wider), wider)
        return again.needed

    layout = neighbor_list.chosen_layout(model, structure, skin, capacity, counted.needed, needed_with)
    if (counted.needed > np.array(layout.widths)).any():
        return None  # the host keeps the nearest neighbours, and says what is needed
    neighbors = _listed(structure, counted, layout, skin)
    if neighbors is not None:
        with _in_float64():
            findings = _survey(layout, model, Inputs(*_geometry(structure, n), None, None), neighbors.blocks)
        report(model, jax.device_get(findings))
    return neighbors


def evaluate(
    model: "Potential", structure: Structure, neighbors: Neighbors, fparam: Any, aparam: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The atomic energies less their offsets, the forces and the virial, with a list from `padded_neighbors`."""
    n, padded = len(structure.types), _rung(len(structure.types))
    aparam = None if aparam is None else _padded(aparam, padded)
    with _in_float64():
        inputs = Inputs(*_geometry(structure, padded), fparam, aparam)
        energies, forces, virial, findings = jax.device_get(
            _evaluate(neighbors.layout, model, inputs, neighbors.blocks)
        )
    report(model, findings)
    return energies[:n], forces[:n].copy(), virial  # what comes from a device is read-only


def _counted(model: "Potential", structure: Structure, skin: float, padded: int) -> _Counted | None:
    """`structure` as one of `padded` atoms, unless it is one for the host."""
    if not hardware.is_accelerator_with_float64() or not is_plain(structure, model.rcut + skin):
        return None
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model)):
        return None
    type_count, by_type = len(model.type_map), model._needs_one_type
    types = _padded(structure.types, padded, type_count)
    count, size = neighbor_list.block_shape(padded, type_count if by_type else 1)
    blocks = neighbor_list.arrange(types, np.arange(len(structure.types)), by_type, size, count)
    reaches = np.array([(part.settings.rcut + skin) * _MARGIN for part in model.parts])
    with _in_float64():
        atoms, block_types = jax.device_put(blocks)
        grid, counts = _count(reaches, structure.pbc, type_count, types, *_geometry(structure, padded), atoms)
        needed, is_ordinary = jax.device_get(counts)
    return _Counted(grid, atoms, block_types, needed) if is_ordinary else None


def _listed(structure: Structure, counted: _Counted, layout: Layout, skin: float) -> Neighbors | None:
    """The list, or None should the search find more than was counted."""
    with _in_float64():
        index, shifts, overflow = _fill(counted.grid, layout, skin, structure.pbc, counted.atoms)
    if overflow:
        return None
    fields: Any = structure.types, structure.positions, structure.cell, np.ones(()), np.asarray(False)
    blocks = Blocks(counted.atoms, counted.types, index, shifts)
    return Neighbors(blocks, *fields, layout=layout, skin=skin, pbc=structure.pbc)  # type: ignore[misc]


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """With x64 on, and with concrete results even if the caller is being traced."""
    with jax.enable_x64(True), jax.core.eval_context():
        yield


def _rung(atoms: int) -> int:
    """`atoms` rounded up onto a ladder with two rungs to each doubling, or four where padding costs more."""
    step = 2 ** max(0, (atoms - 1).bit_length() - (2 if atoms <= 2**16 else 3))
    return -(-atoms // step) * step


def _padded(array: np.ndarray, length: int, value: int = 0) -> np.ndarray:
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), value, array.dtype)])


def _geometry(structure: Structure, padded: int) -> tuple[Array, Array]:
    return jax.device_put((_padded(structure.positions, padded), structure.cell))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _count(
    reaches: Array, pbc: Periodicity, type_count: int, types: Array, positions: Array, cell: Array, atoms: Array
) -> tuple[Grid, tuple[Array, Array]]:
    grid = cell_list.binned(types, type_count, positions, cell, pbc, reaches.max())
    needed, most, nearest = cell_list.census(grid, pbc, reaches, type_count, atoms)
    return grid, (needed, (grid.visits > 0) & (most <= MAX_NEIGHBORS) & (nearest > 2 * COINCIDENT))


_fill = jax.jit(cell_list.fill, static_argnums=(1, 3))


@functools.partial(jax.jit, static_argnums=0)
def _survey(layout: Layout, model: "Potential", inputs: Inputs, blocks: Blocks) -> Findings:
    found = energy.map_blocks(model, functools.partial(survey, model, layout), inputs, blocks)
    return summary_of_blocks(model, found, blocks)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(layout: Layout, model: "Potential", inputs: Inputs, blocks: Blocks) -> tuple[Array, Array, Array, Any]:
    def of_block(block: Blocks) -> Any:
        sites = energy.gather(inputs, block, model.dtype)
        return *energy.site_gradients(model, layout, sites), sites.vectors, survey(model, layout, sites)

    def visit(totals: tuple[Array, Array], group: Blocks) -> tuple[tuple[Array, Array], Any]:
        energies, slopes, vectors, found = energy.each_block(of_block, group)
        slopes, vectors = slopes.astype(jnp.float64), vectors.astype(jnp.float64)
        return (energy.add_slopes(totals[0], group, slopes), totals[1] - outer_sum(vectors, slopes)), (energies, found)

    n, zeros = len(inputs.positions), (jnp.zeros_like(inputs.positions), jnp.zeros_like(inputs.cell))
    (by_position, virial), (energies, found) = energy.scan_blocks(model, visit, zeros, blocks, n)
    by_atom = jnp.zeros(n, energies.dtype).at[blocks.atoms].set(energies, mode="drop")
    return by_atom, -by_position, virial, summary_of_blocks(model, found, blocks)
