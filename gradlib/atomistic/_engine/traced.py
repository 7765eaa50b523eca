"""The pure functions of a model and a list. They cannot raise, so a wrong result is NaN at every order.

The list must come from `completed` or `verified`, for the same positions and cell.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gradlib._core.implementations import keeping_implementation
from gradlib._core.tangents import jvp_of_moving, moving_leaves
from gradlib.atomistic._engine import diagnostics
from gradlib.atomistic._engine.diagnostics import Diagnostics
from gradlib.atomistic._engine.protocol import LocalModel, Sites
from gradlib.atomistic._engine.scanning import fold_blocks
from gradlib.atomistic._engine.sites import Inputs, gather, nan_if_too_close, on_fastest
from gradlib.atomistic._engine.sums import Sums, add_blocks
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._neighbors.sharding import over_blocks, with_auto_axes
from gradlib.atomistic._runtime.tracing import broadcasting, exportable, nan_unless

T = TypeVar("T")


@exportable
class Check(NamedTuple):
    """The result of `Potential.check`.

    Attributes:
        ok: none of the flags is set, positions and cell are finite, and the tables are not outdated.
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

    @property
    def tables_outdated(self) -> Array:
        """Whether the only fault is that the tables no longer follow their networks. `model.tabulated()` mends it."""
        return ~(self.ok | self.overflow | self.too_close | self.stale)


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    return jax.jit(broadcasting(with_auto_axes(function)))


@compiled
def energy(model: LocalModel, inputs: Inputs, neighbors: ListRecord) -> Array:
    dtype = inputs.positions.dtype
    if not len(inputs.positions):
        return jnp.zeros((), dtype)

    def share(blocks: Blocks, model: LocalModel, inputs: Inputs) -> tuple[None, Array]:
        return None, _summed_with_forces(neighbors.layout, model, inputs, blocks)

    counts = (neighbors.types == jnp.arange(len(model.type_map), dtype=jnp.int32)[:, None]).sum(1).astype(dtype)
    total = over_blocks(share, neighbors, model, inputs)[1] + (counts * model.offsets(dtype, jnp)).sum()
    return or_nan(total, is_right(total, model, neighbors), inputs)


@compiled
def atomic_values(model: LocalModel, inputs: Inputs, neighbors: ListRecord) -> Array:
    dtype = inputs.positions.dtype
    if any(model.valueless_types):
        neighbors = _without_centres(neighbors, model.valueless_types)
    values = _by_atom(_site_values, (dtype, model.value_shape), model, inputs, neighbors)
    values += model.offsets(dtype, jnp).at[neighbors.types].get(mode="fill", fill_value=0)
    return or_nan(values, is_right(values, model, neighbors), inputs)


@compiled
def descriptor(model: LocalModel, inputs: Inputs, neighbors: ListRecord) -> Array:
    def of_sites(model: LocalModel, layout: Layout, sites: Sites) -> Array:
        return nan_if_too_close(model.features(layout, sites), model, layout, sites)

    features = _by_atom(of_sites, (model.dtype, (model.feature_count,)), model, inputs, neighbors)
    return or_nan(features, is_right(features, model, neighbors), inputs)


def _without_centres(neighbors: ListRecord, by_type: tuple[bool, ...]) -> ListRecord:
    """The list with empty places for the atoms of some types. Empty blocks and slots cost almost nothing."""
    blocks, n = neighbors.blocks, len(neighbors.types)
    is_left_out = functools.reduce(operator.or_, (blocks.types == t for t, flag in enumerate(by_type) if flag))
    atoms, index = jnp.where(is_left_out, n, blocks.atoms), jnp.where(is_left_out[..., None], n, blocks.index)
    return dataclasses.replace(neighbors, blocks=blocks._replace(atoms=atoms, index=index))


def _site_values(model: LocalModel, layout: Layout, sites: Sites) -> Array:
    variants = model.traced_variants(1)
    values = on_fastest(variants, lambda variant, sites: variant.atomic_values(layout, sites), layout, sites)
    return nan_if_too_close(values, variants[-1], layout, sites)


def _by_atom(
    of_sites: Callable[..., Array],
    kind: tuple[Any, tuple[int, ...]],
    model: LocalModel,
    inputs: Inputs,
    neighbors: ListRecord,
) -> Array:
    """`of_sites(model, layout, sites)` in the order of the positions. `kind` is the dtype and shape for one atom."""

    def share(blocks: Blocks, model: LocalModel, inputs: Inputs, result: Array) -> tuple[None, Array]:
        def add(result: Array, group: Blocks) -> Array:
            found = of_sites(model, neighbors.layout, gather(inputs, group, model.dtype))
            return result.at[group.atoms].add(found.astype(result.dtype), mode="drop")

        return None, fold_blocks(add, result, model, inputs, blocks)

    zeros = jnp.zeros((len(inputs.positions), *kind[1]), kind[0])
    return over_blocks(share, neighbors, model, inputs, zeros)[1] if len(zeros) else zeros


@broadcasting
def energy_forces_virial(model: LocalModel, inputs: Inputs, neighbors: ListRecord) -> tuple[Array, Array, Array]:
    """The energy is without the offsets. The list must not be sharded."""
    start = _no_sums(inputs)._replace(virial=jnp.zeros_like(inputs.cell))
    sums = add_blocks(neighbors.layout, model, inputs, neighbors.blocks, start)
    holds = is_right(sums.values, model, neighbors)
    total, forces, virial = (or_nan(x, holds, inputs) for x in (sums.values, -sums.by_position, sums.virial))
    return total, forces, virial


@compiled
def check(model: LocalModel, inputs: Inputs, neighbors: ListRecord, stale: Array) -> Check:
    kind = model.dtype, (diagnostics.column_count(model.list_spec),)
    found = Diagnostics.from_columns(_by_atom(diagnostics.of_sites, kind, model, inputs, neighbors))
    overflow, too_close = found.exceeds_sel.any() | neighbors.overflow, (found.too_close | found.overlaps).any()
    ok = ~(overflow | too_close | stale) & model.is_consistent()  # NaN in the geometry makes a list stale
    return Check(ok, overflow, found.needed.max(0, initial=0).astype(jnp.int32), too_close, stale)


def or_nan(value: Array, holds: Array, inputs: Inputs) -> Array:
    return nan_unless(holds, value, inputs.positions, inputs.cell)


def is_right(value: Array, model: LocalModel, neighbors: ListRecord) -> Array:
    value, model = jax.lax.stop_gradient((value, model))
    return (neighbors.margins >= 0).all() & ~jnp.isnan(value).any() & model.is_consistent()


def _no_sums(inputs: Inputs) -> Sums:
    return Sums(jnp.zeros((), inputs.positions.dtype), jnp.zeros_like(inputs.positions))


@broadcasting
def _summed(layout: Layout, model: LocalModel, inputs: Inputs, blocks: Blocks) -> Array:
    """The energy of the atoms in `blocks`, without their offsets, in the dtype of the positions."""

    def add(total: Array, group: Blocks) -> Array:
        energies = _site_values(model, layout, gather(inputs, group, model.dtype))
        return total + jnp.where(group.atoms < len(inputs.positions), energies, 0).sum(dtype=total.dtype)

    return fold_blocks(add, jnp.zeros((), inputs.positions.dtype), model, inputs, blocks)


@broadcasting
def _summed_jvp(layout: Layout, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Where only the geometry varies, the forces are the derivative: `grad` need not run the blocks a second time."""
    model, inputs, blocks = primals
    if moving_leaves((model, inputs.fparam, inputs.aparam), (tangents[0], tangents[1].fparam, tangents[1].aparam)):
        leaves, structure = jax.tree.flatten((model, inputs))
        moving = moving_leaves((model, inputs), tangents[:2])
        return jvp_of_moving(lambda *leaves: _summed(layout, *structure.unflatten(leaves), blocks), leaves, moving)
    start = _no_sums(inputs)._replace(by_cell=jnp.zeros_like(inputs.cell))
    sums = add_blocks(layout, model, inputs, blocks, start, for_hessians=True)
    pairs = (sums.by_position, tangents[1].positions), (sums.by_cell, tangents[1].cell)
    terms = [(gradient * tangent).sum() for gradient, tangent in pairs if not isinstance(tangent, SymbolicZero)]
    return sums.values, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(sums.values)


def _summed_with_forces(layout: Layout, model: LocalModel, inputs: Inputs, blocks: Blocks) -> Array:
    summed = jax.custom_jvp(_summed, nondiff_argnums=(0,))
    summed.defjvp(keeping_implementation(_summed_jvp), symbolic_zeros=True)
    return summed(layout, model, inputs, blocks)
