"""The pure functions of a model and a list. They cannot raise, so what would be wrong is NaN at every order."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gradlib.atomistic._engine import survey
from gradlib.atomistic._engine.scanning import fold_blocks
from gradlib.atomistic._engine.sites import Inputs, gather, site_energies, site_features, site_findings
from gradlib.atomistic._engine.sums import Sums, add_blocks
from gradlib.atomistic._model.model import Model, bulk
from gradlib.atomistic._neighbors import staleness
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.sharding import over_blocks, with_auto_axes
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.atomistic._runtime.tuning import tuning

T = TypeVar("T")


class Check(NamedTuple):
    """The result of `Potential.check`.

    Attributes:
        ok: none of the flags is set, and positions and cell are finite.
        overflow: neighbours were left out, because there are more than `sel` or than the list's `capacity`.
        needed: the most neighbours within the cutoff that an atom has in the list, laid out like `sel`.
        too_close: two atoms are closer than the tables cover, or coincide.
        stale: the list was built for another cell, or for positions more than half its skin away.
    """

    ok: Array
    overflow: Array
    needed: Array
    too_close: Array
    stale: Array


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    return jax.jit(broadcasting(with_auto_axes(function)))


@compiled
def energy(model: Model, inputs: Inputs, neighbors: ListRecord) -> Array:
    dtype = inputs.positions.dtype
    if not len(inputs.positions):
        return jnp.zeros((), dtype)

    def share(blocks: Blocks, model: Model, inputs: Inputs) -> tuple[None, Array]:
        is_small = blocks.atoms.size * bulk(model) <= tuning().one_step
        return None, (_summed if is_small else _summed_with_forces)(neighbors.layout, model, inputs, blocks)

    counts = (neighbors.types == jnp.arange(len(model.type_map), dtype=jnp.int32)[:, None]).sum(1).astype(dtype)
    total = over_blocks(share, neighbors, model, inputs)[1] + (counts * model.fitting.offsets(dtype)).sum()
    return or_nan(total, is_right(total, inputs, neighbors), inputs)


@compiled
def atomic_energies(model: Model, inputs: Inputs, neighbors: ListRecord) -> Array:
    dtype = inputs.positions.dtype
    energies = _by_atom(site_energies, jnp.zeros(len(inputs.positions), dtype), model, inputs, neighbors)
    energies += model.fitting.offsets(dtype).at[neighbors.types].get(mode="fill", fill_value=0)
    return or_nan(energies, is_right(energies, inputs, neighbors), inputs)


@compiled
def descriptor(model: Model, inputs: Inputs, neighbors: ListRecord) -> Array:
    nothing = jnp.zeros((len(inputs.positions), sum(part.size for part in model.parts)), model.dtype)
    features = _by_atom(site_features, nothing, model, inputs, neighbors)
    return or_nan(features, is_right(features, inputs, neighbors), inputs)


def _by_atom(
    of_sites: Callable[..., Array], nothing: Array, model: Model, inputs: Inputs, neighbors: ListRecord
) -> Array:
    """`of_sites(model, layout, sites)` in the order of the positions, added to `nothing`."""

    def share(blocks: Blocks, model: Model, inputs: Inputs, result: Array) -> tuple[None, Array]:
        def add(result: Array, group: Blocks) -> Array:
            found = of_sites(model, neighbors.layout, gather(inputs, group, model.dtype))
            return result.at[group.atoms].add(found.astype(result.dtype), mode="drop")

        return None, fold_blocks(add, result, model, inputs, blocks)

    return over_blocks(share, neighbors, model, inputs, nothing)[1] if len(nothing) else nothing


@broadcasting
def energy_forces_virial(model: Model, inputs: Inputs, neighbors: ListRecord) -> tuple[Array, Array, Array]:
    """The energy is less the offsets. The list may not be sharded."""
    start = _no_sums(inputs)._replace(virial=jnp.zeros_like(inputs.cell))
    sums = add_blocks(neighbors.layout, model, inputs, neighbors.blocks, start)
    holds = is_right(sums.energies, inputs, neighbors)
    total, forces, virial = (or_nan(x, holds, inputs) for x in (sums.energies, -sums.by_position, sums.virial))
    return total, forces, virial


@compiled
def check(model: Model, inputs: Inputs, neighbors: ListRecord, stale: Array) -> Check:
    def share(blocks: Blocks, model: Model, inputs: Inputs) -> tuple[None, Array]:
        def add(found: Array, group: Blocks) -> Array:
            sites = gather(inputs, group, model.dtype)
            return jnp.maximum(found, site_findings(model, neighbors.layout, group, sites))

        return None, fold_blocks(add, nothing, model, inputs, blocks)

    found = nothing = jnp.asarray(survey.no_findings(model))
    if len(inputs.positions):
        found = over_blocks(share, neighbors, model, inputs, combine=jax.lax.pmax)[1]
    needed, crowded, beyond_tables, coincident = survey.Findings.of(found)
    overflow, too_close = crowded | neighbors.overflow, beyond_tables | (coincident > 0)
    return Check(~(overflow | too_close | stale), overflow, needed, too_close, stale)  # NaN makes a list stale


def or_nan(value: Array, holds: Array, inputs: Inputs) -> Array:
    """`value` if it `holds`. If not, it and all its derivatives are NaN, even for an atom with no neighbours."""
    taint = jnp.where(holds, 0, jnp.nan).astype(value.dtype)
    everything = (inputs.positions.sum() + inputs.cell.sum()).astype(value.dtype)
    return value * (1 + taint) + jnp.expm1(taint * everything)


def is_right(value: Array, inputs: Inputs, neighbors: ListRecord) -> Array:
    value, inputs, neighbors = jax.lax.stop_gradient((value, inputs, neighbors))
    return staleness.holds(neighbors, inputs.positions, inputs.cell) & ~jnp.isnan(value).any()


def _no_sums(inputs: Inputs) -> Sums:
    return Sums(jnp.zeros((), inputs.positions.dtype), jnp.zeros_like(inputs.positions))


@broadcasting
def _summed(layout: Layout, model: Model, inputs: Inputs, blocks: Blocks) -> Array:
    """The energy of the atoms in `blocks`, less their offsets, in the dtype of the positions."""

    def add(total: Array, group: Blocks) -> Array:
        energies = site_energies(model, layout, gather(inputs, group, model.dtype))
        return total + jnp.where(group.atoms < len(inputs.positions), energies, 0).sum(dtype=total.dtype)

    return fold_blocks(add, jnp.zeros((), inputs.positions.dtype), model, inputs, blocks)


@broadcasting
def _summed_jvp(layout: Layout, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Where only the geometry varies, the forces are the derivative: `grad` need not run the blocks a second time."""
    model, inputs, blocks = primals
    others = jax.tree.leaves((tangents[0], tangents[1].fparam, tangents[1].aparam))
    if all(isinstance(tangent, SymbolicZero) for tangent in others):
        sums = add_blocks(layout, model, inputs, blocks, _no_sums(inputs)._replace(by_cell=jnp.zeros_like(inputs.cell)))
        total = sums.energies
        pairs = (sums.by_position, tangents[1].positions), (sums.by_cell, tangents[1].cell)
        terms = [(slope * tangent).sum() for slope, tangent in pairs if not isinstance(tangent, SymbolicZero)]
        return total, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(total)

    leaves, structure = jax.tree.flatten((model, inputs))
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents[:2])) if not isinstance(t, SymbolicZero)}

    def of_moving(values: dict[int, Array]) -> Array:
        model, inputs = jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)])
        return _summed(layout, model, inputs, blocks)

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


_summed_with_forces = jax.custom_jvp(_summed, nondiff_argnums=(0,))
_summed_with_forces.defjvp(_summed_jvp, symbolic_zeros=True)
