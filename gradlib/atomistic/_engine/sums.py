"""Forces and virials as sums of pair gradients. `grad(energy)`, training and the host functions all use this."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradlib.atomistic._engine import diagnostics, many_directions
from gradlib.atomistic._engine.diagnostics import Diagnostics
from gradlib.atomistic._engine.protocol import LocalModel, Sites
from gradlib.atomistic._engine.scanning import fold_blocks
from gradlib.atomistic._engine.sites import Inputs, gather, nan_if_too_close, on_fastest
from gradlib.atomistic._neighbors.lattice import outer_sum
from gradlib.atomistic._neighbors.layout import Blocks, Layout


class Sums(NamedTuple):
    """Running totals, in the dtype of the positions. A field that is None is not computed."""

    values: Any
    """The atomic values [n, ...] without their offsets, or the total energy."""
    by_position: Any
    """[n, 3, ...], the gradient of the total."""
    by_cell: Any = None
    virial: Any = None
    """[3, 3], or each centre's share [n, 3, 3]."""
    atomic_virials: Any = None
    """[n, 3, 3], each neighbour's share of the virial, with the gradient's axis first."""
    diagnostics: Any = None
    """[n, columns]. With these, an atom that needs a retry adds nothing. Without them, it adds NaN."""


def needs_retry(model: LocalModel, layout: Layout, found: Diagnostics) -> Any:
    """Which atoms need a slower variant, or a segment for each type so that neighbours beyond `sel` can be dropped."""
    needs_segments = layout.is_pooled and model.list_spec.has_sel_by_type
    return (found.too_close & (not model.extrapolation_warning)) | (found.exceeds_sel & needs_segments)


def add_blocks(
    layout: Layout, model: LocalModel, inputs: Inputs, blocks: Blocks, sums: Sums, *, for_hessians: bool = False
) -> Sums:
    """`sums` with the atoms of `blocks` added. It takes one pass, which stores nothing and computes nothing twice.

    With `for_hessians`, it takes longer to trace, and its derivative along many directions is quick.
    """
    add = functools.partial(_add_group, layout, model.traced_variants(1), inputs, for_hessians)
    return fold_blocks(add, sums, model, inputs, blocks)


def _add_group(
    layout: Layout, variants: Sequence[LocalModel], inputs: Inputs, for_hessians: bool, sums: Sums, group: Blocks
) -> Sums:
    model, dtype = variants[-1], inputs.positions.dtype
    sites = gather(inputs, group, model.dtype)

    def compute(variant: LocalModel, sites: Sites) -> list[Any]:
        if sums.by_position is None:
            return [variant.atomic_values(layout, sites), None]
        if for_hessians and model.has_quick_site_hessian:
            return many_directions.pair_gradients(layout, model, variant, sites)
        return list(variant.pair_gradients(layout, sites))

    values, gradients = jax.tree.map(lambda array: array.astype(dtype), on_fastest(variants, compute, layout, sites))
    if sums.diagnostics is None:
        values = nan_if_too_close(values, model, layout, sites)
    else:
        columns = diagnostics.of_sites(model, layout, sites)
        sums = sums._replace(diagnostics=sums.diagnostics.at[group.atoms].add(columns.astype(dtype), mode="drop"))
        retry = needs_retry(model, layout, Diagnostics.from_columns(columns))
        values, gradients = jax.tree.map(
            lambda array: jnp.where(jnp.expand_dims(retry, range(2, array.ndim)), 0, array), (values, gradients)
        )

    if np.ndim(sums.values):
        values = sums.values.at[group.atoms].add(values, mode="drop")
    else:
        values = sums.values + jnp.where(group.atoms < len(inputs.positions), values, 0).sum()
    if gradients is None:
        return sums._replace(values=values)
    by_position = sums.by_position.at[group.index].add(gradients, mode="drop")
    sums = sums._replace(values=values, by_position=by_position.at[group.atoms].add(-gradients.sum(2), mode="drop"))
    if sums.by_cell is not None:
        sums = sums._replace(by_cell=sums.by_cell + outer_sum(group.shifts.astype(dtype), gradients))
    if np.ndim(sums.virial) == 3:
        own = jnp.einsum("baki,bakj->baij", sites.vectors.astype(dtype), gradients, precision="highest")
        sums = sums._replace(virial=sums.virial.at[group.atoms].add(-own, mode="drop"))
    elif sums.virial is not None:
        sums = sums._replace(virial=sums.virial - outer_sum(sites.vectors.astype(dtype), gradients))
    if sums.atomic_virials is not None:
        terms = gradients[..., :, None] * sites.vectors.astype(dtype)[..., None, :]
        sums = sums._replace(atomic_virials=sums.atomic_virials.at[group.index].add(-terms, mode="drop"))
    return sums
