"""The engine's core: from positions to a block's neighbour vectors, and from those through the fastest variant."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.rules import vary_alike
from gradlib.atomistic._engine import diagnostics
from gradlib.atomistic._engine.protocol import LocalModel, Sites
from gradlib.atomistic._neighbors.lattice import times
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._runtime.fusion_barrier import fusion_barrier
from gradlib.atomistic._runtime.tracing import in_any_lane
from gradlib.atomistic._runtime.tuning import tuning

T = TypeVar("T")


class Inputs(NamedTuple):
    """The arrays that the energy depends on. If several structures are packed into one, `fparam` has a row per atom."""

    positions: Any
    cell: Any
    fparam: Any = None
    aparam: Any = None
    pooled_types: Any = None
    """[n], the atoms' types, if the list's slots are pooled."""


def gather(inputs: Inputs, group: Blocks, dtype: Any) -> Sites:
    """The vectors are formed in the precision of the positions, so a large box costs a float32 model no accuracy."""
    positions, cell, fparam, aparam, types = inputs
    # The transpose of "clip" adds every empty slot's zero to the last atom, which is slow on a GPU.
    others = positions.at[group.index].get(mode="clip" if tuning().serial_scatters else "fill", fill_value=0)
    vectors = others - positions.at[group.atoms].get(mode="clip")[:, :, None]
    vectors += times(group.shifts.astype(cell.dtype), cell)
    fparam, aparam = (x if np.ndim(x) < 2 else x.at[group.atoms].get(mode="clip") for x in (fparam, aparam))
    types = None if types is None else types.at[group.index].get(mode="clip")
    filled, is_atom = group.index < len(positions), group.atoms < len(positions)
    # XLA takes the components from here wherever they are needed apart, and those loops are then vectorised.
    vectors = jnp.stack(fusion_barrier(*jnp.unstack(vectors.astype(dtype), axis=-1)), axis=-1)
    return Sites(vectors, filled, types, group.types, fparam, aparam, is_atom)


def on_fastest(
    variants: Sequence[LocalModel], function: Callable[[LocalModel, Sites], T], layout: Layout, sites: Sites
) -> T:
    """`function(variant, sites)`, for the first of the variants that covers all of `sites`, or else for the last."""
    fastest, *slower = variants
    if not slower:
        return function(fastest, sites)
    fastest, slower, sites = vary_alike((fastest, slower, sites))
    needs_slower = in_any_lane(diagnostics.too_close(fastest, layout, sites).any())
    return jax.lax.cond(
        needs_slower, lambda: on_fastest(slower, function, layout, sites), lambda: function(fastest, sites)
    )


def nan_if_too_close(values: Array, model: LocalModel, layout: Layout, sites: Sites) -> Array:
    """`values` [blocks, size, ...], with NaN for each atom that `model` does not cover."""
    if model.min_distance is None or model.extrapolation_warning:
        return values
    nans = jnp.where(diagnostics.too_close(model, layout, sites), jnp.nan, 0).astype(values.dtype)
    return values + jnp.expand_dims(nans, range(2, values.ndim))
