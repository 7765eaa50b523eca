"""The one driver of forces: sums of the core's slopes. `grad(energy)`, training and the host functions all use it."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gradlib.atomistic._engine import fusing
from gradlib.atomistic._engine.scanning import fold_blocks
from gradlib.atomistic._engine.sites import Inputs, gather, site_findings
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._neighbors.lattice import outer_sum
from gradlib.atomistic._neighbors.layout import Blocks, Layout


class Sums(NamedTuple):
    """Running totals, in the dtype of the positions. Those that are None are not wanted."""

    energies: Any
    """[n], or their sum, less their offsets."""
    by_position: Any
    """[n, 3], the derivative of their sum."""
    by_cell: Any = None
    virial: Any = None
    """[3, 3], or each centre's share [n, 3, 3]."""
    findings: Any = None
    atomic_virials: Any = None
    """[n, 3, 3], each neighbour's share of the virial, with the slope's axis first."""


def add_blocks(layout: Layout, model: Model, inputs: Inputs, blocks: Blocks, sums: Sums) -> Sums:
    """`sums` with the atoms of `blocks`, in one pass, with nothing stored and nothing computed twice."""
    return fold_blocks(functools.partial(_add_group, layout, model, inputs), sums, model, inputs, blocks)


def _add_group(layout: Layout, model: Model, inputs: Inputs, sums: Sums, group: Blocks) -> Sums:
    sites, dtype = gather(inputs, group, model.dtype), inputs.positions.dtype
    energies, slopes = (array.astype(dtype) for array in fusing.gradients(model, layout, sites))
    if np.ndim(sums.energies):
        energies = sums.energies.at[group.atoms].add(energies, mode="drop")
    else:
        energies = sums.energies + jnp.where(group.atoms < len(inputs.positions), energies, 0).sum()
    by_position = sums.by_position.at[group.index].add(slopes, mode="drop")
    sums = sums._replace(energies=energies, by_position=by_position.at[group.atoms].add(-slopes.sum(2), mode="drop"))
    if sums.by_cell is not None:
        sums = sums._replace(by_cell=sums.by_cell + outer_sum(group.shifts.astype(dtype), slopes))
    if np.ndim(sums.virial) == 3:
        own = jnp.einsum("baki,bakj->baij", sites.vectors.astype(dtype), slopes, precision="highest")
        sums = sums._replace(virial=sums.virial.at[group.atoms].add(-own, mode="drop"))
    elif sums.virial is not None:
        sums = sums._replace(virial=sums.virial - outer_sum(sites.vectors.astype(dtype), slopes))
    if sums.atomic_virials is not None:
        terms = slopes[..., :, None] * sites.vectors.astype(dtype)[..., None, :]
        sums = sums._replace(atomic_virials=sums.atomic_virials.at[group.index].add(-terms, mode="drop"))
    if sums.findings is not None:
        sums = sums._replace(findings=jnp.maximum(sums.findings, site_findings(model, layout, group, sites)))
    return sums
