"""Narrow tables. A network's outputs span fewer dimensions than it has, so a model can run in a smaller basis.

That shrinks the tables and the first fitting layer. Derivatives in the geometry stay right, but not those in weights.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core.arguments import is_traced
from gradlib.atomistic._model import table_checks
from gradlib.atomistic._model.descriptors.base import Descriptor, Fold
from gradlib.atomistic._model.model import M, Model, Narrowing
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._neighbors.slots import spans
from gradlib.tabulate import hermite
from gradlib.tabulate.table import Table

_SHARE_OF_TOLERANCE = 0.25
_VECTOR_BYTES = 32  # widths are multiples of this, so that they fill registers
# Collisions add dimensions and are rare, so narrow tables end a little below the closest pair of the training data.
_SHARE_OF_CLOSEST = 0.8
_SHORTEST = 0.5


def applied(model: M) -> M:
    """A prepared `model` on its narrow tables. If its weights have been edited since, the result covers no distance."""
    found = model.narrowing
    assert found is not None
    first, *others = model.fitting.networks.layers
    parts = (
        part if table is None else dataclasses.replace(part, table=table)
        for part, table in zip(model.parts, found.tables)
    )
    networks = Networks((dataclasses.replace(first, w=found.first_weights), *others))
    xp = jnp if is_traced(model) else np
    distance = xp.where(
        table_checks.matches(_edges(xp.asarray(first.w)), xp.asarray(found.fingerprint), xp), found.min_distance, np.nan
    )
    fitting = dataclasses.replace(model.fitting, networks=networks)
    return dataclasses.replace(
        model, parts=tuple(parts), fitting=fitting, min_distance=jax.device_put(distance), narrowing=None
    )


def _edges(weights: Any) -> tuple[Any, Any]:
    """One row and one column of each matrix. Reading all of it would double the time of a call on a small molecule."""
    return weights[:, 0], weights[:, :, 0]


def of_equal_widths(models: Sequence[M]) -> Sequence[M]:
    """`models`, with narrow tables that can be stacked."""
    widths = [[part.width for part in (model if model.narrowing is None else applied(model)).parts] for model in models]
    if all(own == widths[0] for own in widths):
        return models
    return [dataclasses.replace(model, narrowing=narrowing_of(model, np.max(widths, 0).tolist())) for model in models]


def narrowing_of(model: Model, least_widths: Sequence[int] | None = None) -> Narrowing | None:
    """The smallest basis that keeps the tables' tolerance, if there is any to gain. `least_widths` is for each part."""
    first = model.fitting.networks.layers[0]
    if model.min_distance is None or model.table_tolerance is None or first.skip:
        return None
    distance = max(float(model.min_distance), _SHARE_OF_CLOSEST * float(model.min_nbor_dist), _SHORTEST)
    tolerance, widths = _SHARE_OF_TOLERANCE * float(model.table_tolerance), least_widths or [0] * len(model.parts)
    found = [_narrow_table(part, distance, tolerance, least) for part, least in zip(model.parts, widths)]
    if not any(found):
        return None
    sizes, w = [part.size for part in model.parts], np.asarray(first.w, np.float64)
    folded = [each[1](w[:, span]) if each else w[:, span] for each, span in zip(found, spans(sizes))]
    arrays: Any = (
        np.concatenate([*folded, w[:, sum(sizes) :]], axis=1).astype(model.dtype),
        np.array(distance, model.dtype),
        table_checks.fingerprint(_edges(np.asarray(first.w)), np),
    )
    return jax.device_put(Narrowing(tuple(each and each[0] for each in found), *arrays))


def _narrow_table(part: Descriptor, distance: float, tolerance: float, least_width: int) -> tuple[Table, Fold] | None:
    if part.table is None or part.settings.mixed:
        return None
    rows = np.asarray(part.table.coefficients, np.float64)
    step = _VECTOR_BYTES // part.table.dtype.itemsize
    if part.width <= step or distance >= part.settings.rcut or not np.isfinite(rows).all():
        return None
    samples = _samples(np.asarray(part.table.knots, np.float64), rows, *jax.device_get(part).table_ranges(distance, np))
    basis = np.linalg.svd(np.linalg.qr(samples, mode="r"))[2]
    coordinates = samples @ basis.T
    widths = range(max(step, least_width), part.width, step)
    width = next((r for r in widths if np.abs(coordinates[:, r:] @ basis[r:]).max() <= tolerance), None)
    if width is None or (changed := part.in_basis(basis[:width])) is None:
        return None
    return Table(part.table.knots, (rows @ changed[0].T).astype(part.table.dtype)), changed[1]


def _samples(knots: np.ndarray, rows: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """[samples, M]: the matched derivatives along the rows in range, each relative to its table's largest."""
    count = hermite.order_of(rows) + 1
    is_in_range = (knots[:, 1:] >= lower[:, None]) & (knots[:, :-1] <= upper[:, None])
    found = np.moveaxis(hermite.derivatives(rows[:, 1:-1], np.diff(knots)[..., None] * [0, 0.5], count), 3, 1)
    found = found * is_in_range[:, None, :, None, None]
    largest = np.abs(found).max((2, 3, 4), keepdims=True)
    samples = (found / np.where(largest > 0, largest, 1)).reshape(-1, rows.shape[-1])
    return samples[samples.any(1)]
