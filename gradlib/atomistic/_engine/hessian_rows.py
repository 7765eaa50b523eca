"""Rows of the Hessian as a pure function. Only the centres near the rows' atoms are visited, a few at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._engine import traced
from gradlib.atomistic._engine.hessian_blocks import along_moves
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._engine.scanning import fold_blocks
from gradlib.atomistic._engine.sites import Inputs, gather, nan_if_too_close
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.sharding import over_blocks
from gradlib.atomistic._runtime.tuning import tuning


@traced.compiled
def hessian_rows(model: LocalModel, inputs: Inputs, neighbors: ListRecord, atoms: Array) -> Array:
    """[len(atoms), n, 3, 3]. An index may count from the end, and one that is out of range gives NaN."""
    n = len(inputs.positions)
    rows = jnp.zeros((n, len(atoms), 3, 3), inputs.positions.dtype)
    if not rows.size:
        return rows.swapaxes(0, 1)
    model = model.traced_variants(2)[-1]
    in_range, atoms = ((-n <= atoms) & (atoms < n)).all(), atoms % n

    def share(blocks: Blocks, model: LocalModel, inputs: Inputs, atoms: Array, rows: Array) -> tuple[None, Array]:
        add = functools.partial(_add_block, neighbors.layout, model, inputs, atoms)
        return None, fold_blocks(add, rows, model, inputs, _affected(blocks, atoms, n), one_by_one=True)

    rows = over_blocks(share, neighbors, model, inputs, atoms, rows)[1].swapaxes(0, 1)
    return traced.or_nan(rows, in_range & traced.is_right(rows, model, neighbors), inputs)


def _affected(blocks: Blocks, atoms: Array, n: int) -> Blocks:
    """The centres whose energy depends on any of `atoms`, in small blocks. Most of the blocks are empty."""
    is_wanted = jnp.zeros(n + 1, bool).at[atoms].set(True)
    is_coupled = is_wanted[blocks.index].any(-1) | is_wanted[blocks.atoms]
    count, size = is_coupled.shape
    small = min(size, tuning().hessian_block)
    places = jnp.arange(size + -size % small)
    order = jnp.argsort(~is_coupled, axis=1)[:, places.clip(max=size - 1)]
    centres, types, index, shifts = (array[jnp.arange(count)[:, None], order] for array in blocks)
    kept = places < is_coupled.sum(1, keepdims=True)
    found = Blocks(jnp.where(kept, centres, n), types, jnp.where(kept[..., None], index, n), shifts)
    return jax.tree.map(lambda array: array.reshape(count * len(places) // small, small, *array.shape[2:]), found)


def _add_block(layout: Layout, model: LocalModel, inputs: Inputs, atoms: Array, rows: Array, block: Blocks) -> Array:
    sites = gather(inputs, block, model.dtype)
    moved = jnp.broadcast_to(atoms[:, None], (len(atoms), block.atoms.size))
    changes = along_moves(model.site_hessian(layout, sites), block, moved, model.dtype)
    changes = changes.transpose(2, 3, 0, 1, 4).astype(rows.dtype)
    at_centres = nan_if_too_close(-changes.sum(1)[None], model, layout, sites)[0]
    return rows.at[block.index[0]].add(changes, mode="drop").at[block.atoms[0]].add(at_centres, mode="drop")
