"""Narrow tables. A network's outputs span fewer dimensions than it has, so a model can run in a smaller basis.

That shrinks the tables and the first fitting layer. The result serves derivatives in the geometry and nothing else.
"""

import dataclasses
import weakref

import jax
import numpy as np

from gradlib.atomistic._model.descriptors.base import Descriptor, Fold
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._neighbors.slots import spans
from gradlib.tabulate import hermite
from gradlib.tabulate.table import Table

_SHARE_OF_TOLERANCE = 0.25
_VECTOR_BYTES = 32  # widths are multiples of this, so that they fill registers
# Collisions add dimensions and are rare, so narrow tables end a little below the closest pair of the training data.
_SHARE_OF_CLOSEST = 0.8
_SHORTEST = 0.5
_NARROWED: "weakref.WeakKeyDictionary[Model, Model | None]" = weakref.WeakKeyDictionary()


def narrowed(model: Model) -> Model:
    """`model` in the least basis that keeps its tables' tolerance. It may have a larger `min_distance`."""
    if model not in _NARROWED:
        _NARROWED[model] = _narrowed(model)
    return _NARROWED[model] or model


def _narrowed(model: Model) -> Model | None:
    first, *others = model.fitting.networks.layers
    if model.min_distance is None or model.table_tolerance is None or first.skip:
        return None
    distance = max(float(model.min_distance), _SHARE_OF_CLOSEST * float(model.min_nbor_dist), _SHORTEST)
    found = [_narrowed_part(part, distance, _SHARE_OF_TOLERANCE * float(model.table_tolerance)) for part in model.parts]
    if not any(found):
        return None
    sizes, w = [part.size for part in model.parts], np.asarray(first.w, np.float64)
    folded = [each[1](w[:, span]) if each else w[:, span] for each, span in zip(found, spans(sizes))]
    w = jax.device_put(np.concatenate([*folded, w[:, sum(sizes) :]], axis=1).astype(model.dtype))
    fitting = dataclasses.replace(model.fitting, networks=Networks((dataclasses.replace(first, w=w), *others)))
    parts = tuple(each[0] if each else part for each, part in zip(found, model.parts))
    return dataclasses.replace(
        model, parts=parts, fitting=fitting, min_distance=jax.device_put(np.array(distance, model.dtype))
    )


def _narrowed_part(part: Descriptor, distance: float, tolerance: float) -> tuple[Descriptor, Fold] | None:
    if part.table is None or part.settings.mixed:
        return None
    rows = np.asarray(part.table.coefficients, np.float64)
    step = _VECTOR_BYTES // part.table.dtype.itemsize
    if part.width <= step or distance >= part.settings.rcut or not np.isfinite(rows).all():
        return None
    samples = _samples(np.asarray(part.table.knots, np.float64), rows, *jax.device_get(part).table_ranges(distance, np))
    basis = np.linalg.svd(np.linalg.qr(samples, mode="r"))[2]
    coordinates = samples @ basis.T
    widths = range(step, part.width, step)
    width = next((r for r in widths if np.abs(coordinates[:, r:] @ basis[r:]).max() <= tolerance), None)
    if width is None or (changed := part.in_basis(basis[:width])) is None:
        return None
    table = Table(part.table.knots, jax.device_put((rows @ changed[0].T).astype(part.table.dtype)))
    return dataclasses.replace(part, table=table), changed[1]


def _samples(knots: np.ndarray, rows: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """[samples, M]: the matched derivatives along the rows in range, each relative to its table's largest."""
    count = hermite.order_of(rows) + 1
    is_in_range = (knots[:, 1:] >= lower[:, None]) & (knots[:, :-1] <= upper[:, None])
    found = np.moveaxis(hermite.derivatives(rows[:, 1:-1], np.diff(knots)[..., None] * [0, 0.5], count), 3, 1)
    found = found * is_in_range[:, None, :, None, None]
    largest = np.abs(found).max((2, 3, 4), keepdims=True)
    samples = (found / np.where(largest > 0, largest, 1)).reshape(-1, rows.shape[-1])
    return samples[samples.any(1)]
