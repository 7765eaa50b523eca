"""The energy as a pure function: of one block of atoms, and of all blocks, a few at a time."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._neighbors.lattice import outer_sum
from gradlib.atomistic._neighbors.neighbor_list import Blocks, Layout

if TYPE_CHECKING:
    from gradlib.atomistic._potential import Potential


class Sites(NamedTuple):
    """All that the energies of one block of atoms depend on, apart from the model."""

    vectors: Any
    """[atoms, slots, 3], from each atom to its neighbours, in the model's dtype."""
    filled: Any
    """[atoms, slots]"""
    types: Any
    fparam: Any
    aparam: Any


class Inputs(NamedTuple):
    """The real-valued inputs of the energy, checked."""

    positions: Array
    cell: Array
    fparam: Array | None
    aparam: Array | None


class Gradients(NamedTuple):
    """The atomic energies [blocks, size], less their offsets, and the derivatives of their sum."""

    energies: Array
    positions: Array
    cell: Array


def site_features(model: "Potential", layout: Layout, sites: Sites) -> Array:
    """The descriptor of one block: [atoms, features]."""
    features = [
        part(layout.slots_of(i, sites.vectors), layout.slots_of(i, sites.filled), sites.types, layout.widths[i])
        for i, part in enumerate(model.parts)
    ]
    return jnp.concatenate(features, axis=-1)


def site_energies(model: "Potential", layout: Layout, sites: Sites) -> Array:
    """The atomic energies of one block, less their offsets."""
    return model.fitting(site_features(model, layout, sites), sites.types, sites.fparam, sites.aparam)


def site_gradients(model: "Potential", layout: Layout, sites: Sites) -> tuple[Array, Array]:
    """`site_energies`, and the derivative of each in the vectors of its own atom."""
    energies, pull = jax.vjp(lambda d: site_energies(model, layout, sites._replace(vectors=d)), sites.vectors)
    return energies, pull(jnp.ones_like(energies))[0]


def gather(inputs: Inputs, block: Blocks, dtype: Any) -> Sites:
    """The sites of one block. The vectors are formed in the precision of the positions, and then cast to `dtype`."""
    positions, cell, fparam, aparam = inputs
    # The transpose of "clip" adds every empty slot's zero to the last atom, and a GPU does those one after the other.
    others = positions.at[block.index].get(mode="fill" if hardware.is_accelerator() else "clip", fill_value=0)
    vectors = others - positions.at[block.atoms].get(mode="clip")[:, None]
    vectors += sum(block.shifts[..., axis, None].astype(cell.dtype) * cell[axis] for axis in range(3))
    aparam = None if aparam is None else aparam.at[block.atoms].get(mode="clip")
    return Sites(vectors.astype(dtype), block.index < len(positions), block.types, fparam, aparam)


def map_blocks(model: "Potential", function: Callable[[Sites], Any], inputs: Inputs, blocks: Blocks) -> Any:
    """`function` of each block's sites, stacked. Under `grad`, a large system keeps no intermediate values."""

    def visit(_: None, group: Blocks) -> tuple[None, Any]:
        return None, each_block(lambda block: function(gather(inputs, block, model.dtype)), group)

    return scan_blocks(model, visit, None, blocks, len(inputs.positions))[1]


def gradients(model: "Potential", layout: Layout, inputs: Inputs, blocks: Blocks) -> Gradients:
    """Energies and their derivatives in one pass over the blocks, with nothing stored and nothing computed twice."""
    positions, cell = inputs.positions, inputs.cell

    def visit(totals: tuple[Array, Array], group: Blocks) -> tuple[tuple[Array, Array], Array]:
        energies, slopes = each_block(lambda b: site_gradients(model, layout, gather(inputs, b, model.dtype)), group)
        slopes = slopes.astype(positions.dtype)
        by_cell = outer_sum(group.shifts.astype(cell.dtype), slopes)
        return (add_slopes(totals[0], group, slopes), totals[1] + by_cell), energies

    zeros = jnp.zeros_like(positions), jnp.zeros_like(cell)
    totals, energies = scan_blocks(model, visit, zeros, blocks, len(positions))
    return Gradients(energies, *totals)


def add_slopes(by_position: Array, blocks: Blocks, slopes: Array) -> Array:
    """`by_position` [n, 3], plus what the derivatives in the vectors of `blocks` mean for the atoms at their ends."""
    return by_position.at[blocks.index].add(slopes, mode="drop").at[blocks.atoms].add(-slopes.sum(2), mode="drop")


def total_energy(model: "Potential", layout: Layout, inputs: Inputs, blocks: Blocks) -> Array:
    """The energy of the atoms in `blocks`, less their offsets, in the dtype of the positions."""
    one_step = _steps(model, *blocks.atoms.shape) == 1
    return (_summed if one_step else _summed_with_forces)(layout, model, inputs, blocks)


def _summed(layout: Layout, model: "Potential", inputs: Inputs, blocks: Blocks) -> Array:
    return _sum(map_blocks(model, functools.partial(site_energies, model, layout), inputs, blocks), inputs, blocks)


def _sum(energies: Array, inputs: Inputs, blocks: Blocks) -> Array:
    return jnp.where(blocks.atoms < len(inputs.positions), energies, 0).sum(dtype=inputs.positions.dtype)


def _summed_jvp(layout: Layout, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Where only the geometry varies, the forces are the derivative: `grad` need not run the blocks a second time."""
    model, inputs, blocks = primals
    others = jax.tree.leaves((tangents[0], tangents[1].fparam, tangents[1].aparam))
    if all(isinstance(tangent, SymbolicZero) for tangent in others):
        found = gradients(model, layout, inputs, blocks)
        energy = _sum(found.energies, inputs, blocks)
        pairs = (found.positions, tangents[1].positions), (found.cell, tangents[1].cell)
        terms = [(slope * tangent).sum() for slope, tangent in pairs if not isinstance(tangent, SymbolicZero)]
        return energy, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(energy)

    leaves, structure = jax.tree.flatten((model, inputs))
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents[:2])) if not isinstance(t, SymbolicZero)}

    def of_moving(values: dict[int, Array]) -> Array:
        model, inputs = jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)])
        return _summed(layout, model, inputs, blocks)

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


_summed_with_forces = jax.custom_jvp(_summed, nondiff_argnums=(0,))
_summed_with_forces.defjvp(_summed_jvp, symbolic_zeros=True)


def _steps(model: "Potential", count: int, size: int) -> int:
    """In how many steps to go through `count` blocks. A CPU wants a step in its cache, an accelerator a large one."""
    if not hardware.is_accelerator():
        return 1 if count * size <= 320 else count
    return -(-count // max(1, (65536 if model.is_tabulated else 4096) // size))


def scan_blocks(model: "Potential", visit: Callable[[Any, Blocks], Any], carry: Any, blocks: Blocks, n: int) -> Any:
    """`lax.scan` over groups of blocks. `visit` returns a result for each block of its group."""
    count, size = blocks.atoms.shape
    steps = _steps(model, count, size)
    if steps == 1:
        return visit(carry, blocks)
    together = -(-count // steps)
    if steps * together == count:
        groups = jax.tree.map(lambda array: array.reshape(steps, together, *array.shape[1:]), blocks)
        carry, results = jax.lax.scan(jax.checkpoint(visit, prevent_cse=False), carry, groups)
        return carry, jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), results)

    # Padding would copy the whole list. So the last group starts early, and the blocks that it repeats are emptied.
    def visit_from(carry: Any, first: Array) -> tuple[Any, Any]:
        start = jnp.minimum(first, count - together)
        group = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, together), blocks)
        is_new = (start + jnp.arange(together) >= first)[:, None]
        atoms, index = jnp.where(is_new, group.atoms, n), jnp.where(is_new[..., None], group.index, n)
        return visit(carry, group._replace(atoms=atoms, index=index))

    def joined(array: Array) -> Array:
        return jnp.concatenate([jax.lax.collapse(array[:-1], 0, 2), array[-1, -count % together :]])

    carry, results = jax.lax.scan(jax.checkpoint(visit_from, prevent_cse=False), carry, jnp.arange(0, count, together))
    return carry, jax.tree.map(joined, results)


def each_block(function: Callable[[Blocks], Any], group: Blocks) -> Any:
    """`function` of each block of a group, stacked."""
    if len(group.atoms) > 1:
        return jax.vmap(function)(group)
    return jax.tree.map(lambda array: array[None], function(jax.tree.map(lambda array: array[0], group)))
