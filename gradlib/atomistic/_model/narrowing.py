"""Narrow tables. A network's outputs span fewer dimensions than it has, so a model can run in smaller bases.

There are three steps, each as far as the tables' tolerance allows:

1. Each table keeps only its coordinates in a basis of its own.
2. The sums over slots go into a basis that all tables of the descriptor share. That shrinks the first fitting layer.
3. Only the first few of those coordinates are large. The features of the others meet that layer in float32. Features
   that come twice meet it once.

Derivatives in the geometry stay right, but not those in the weights.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core.arguments import is_traced
from gradlib.atomistic._model import table_checks
from gradlib.atomistic._model.bases import Basis, BasisChange, fewest, samples_of
from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.model import M, Model, Narrowing
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._model.reduced_layer import ReducedLayer, Use
from gradlib.atomistic._model.tables import DEFAULT_TOLERANCE
from gradlib.atomistic._model.tensor_fitting import TensorFitting
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._runtime.tuning import tuning
from gradlib.tabulate.table import Table

_SHARE_OF_TOLERANCE = 0.25
_SHARE_FOR_ROUNDING = 0.06  # smaller, because rounding is not smooth, and finite differences magnify it
_FLOAT32_ROUNDING = 2.0**-24
_MOST_SHARE_FOR_OWN_BASES = 0.75  # of the width. They cost one more product, and rule out pooled slots
_VECTOR_BYTES = 32  # widths are multiples of this, so that they fill registers
# Collisions add dimensions and are rare, so narrow tables end a little below the closest pair of the training data.
_SHARE_OF_CLOSEST = 0.8
_SHORTEST = 0.5


class Widths(NamedTuple):
    """How many coordinates each of the three steps keeps, for one part of the descriptor."""

    own: int
    shared: int
    large: int


class _Limits(NamedTuple):
    distance: float
    """The shortest that the narrow tables cover."""
    error: float
    """For leaving out coordinates, relative to a table's largest value, slope or curvature."""
    rounding: float
    """The same for float32. It is 0 if the third step is not to be taken."""
    may_have_own_bases: bool


class _NarrowPart(NamedTuple):
    widths: Widths
    changes: dict[str, Any]
    """The descriptor's new fields."""
    weights: np.ndarray
    """Its rows of the first fitting layer."""
    uses: np.ndarray
    """The `Use` of each of those rows."""


def applied(model: M) -> M:
    """A prepared `model` on its narrow tables. If its weights have been edited since, the result covers no distance."""
    found = model.narrowing
    assert found is not None
    first, *others = model.fitting.networks.layers
    parts = tuple(dataclasses.replace(part, **changes) for part, changes in zip(model.parts, found.changes))
    networks = Networks((dataclasses.replace(found.first_layer, b=first.b, idt=first.idt), *others))
    xp = jnp if is_traced(model) else np
    distance = xp.where(
        table_checks.matches(_edges(xp.asarray(first.w)), xp.asarray(found.fingerprint), xp), found.min_distance, np.nan
    )
    fitting = dataclasses.replace(model.fitting, networks=networks)
    return dataclasses.replace(
        model, parts=parts, fitting=fitting, min_distance=jax.device_put(distance), narrowing=None
    )


def _edges(weights: Any) -> tuple[Any, Any]:
    """One row and one column of each matrix. Reading all of it would double the time of a call on a small molecule."""
    return weights[:, 0], weights[:, :, 0]


def of_equal_widths(models: Sequence[M]) -> Sequence[M]:
    """`models`, with narrow tables that can be stacked. If one of them has none, all go without."""
    found = [model.narrowing for model in models if model.narrowing is not None]
    if len(found) < len(models):
        return [dataclasses.replace(model, narrowing=None) for model in models]
    if len({(each.order, each.widths) for each in found}) == 1:
        return models
    order = max(each.order for each in found)
    least = [Widths(*own) for own in np.max([each.widths for each in found], axis=0).tolist()]
    # One step's width can change what the next step needs, so this may take a second round.
    return of_equal_widths([dataclasses.replace(each, narrowing=narrowing_of(each, order, least)) for each in models])


def narrowing_of(model: Model, order: int, least: Sequence[Widths] | None = None) -> Narrowing | None:
    """The smallest bases that keep the tables' tolerance, if there is any gain. `least` is for each part.

    For an `order` above 1, only the second step is taken. The short cuts for Hessians gain nothing from the others.
    """
    first = model.fitting.networks.layers[0]
    if model.min_distance is None or model.table_tolerance is None or first.skip:
        return None
    if isinstance(model.fitting, TensorFitting):
        return None  # it has an output for each column of the tables, and the first step alone gains nothing
    distance = max(float(model.min_distance), _SHARE_OF_CLOSEST * float(model.min_nbor_dist), _SHORTEST)
    sizes, w, tolerance = [part.size for part in model.parts], np.asarray(first.w), float(model.table_tolerance)
    is_reduced = order == 1 and w[0].size >= tuning().least_reduced_layer
    may_round = is_reduced and model.dtype == np.float64
    rounding = _SHARE_FOR_ROUNDING * min(tolerance, DEFAULT_TOLERANCE["float64"]) if may_round else 0
    limits = _Limits(distance, _SHARE_OF_TOLERANCE * tolerance, rounding, order == 1 and tuning().basis_per_table)
    found = [
        _narrow_part(part, w[:, span], limits, own)
        for part, span, own in zip(jax.device_get(model.parts), spans(sizes), least or [Widths(0, 0, 0)] * len(sizes))
    ]
    if not any(each.changes for each in found):
        return None
    weights: Any = np.concatenate([*(each.weights for each in found), w[:, sum(sizes) :]], axis=1).astype(model.dtype)
    uses = np.concatenate([*(each.uses for each in found), np.full(w.shape[1] - sum(sizes), Use.FULL)])
    layer = dataclasses.replace(first, w=weights, b=None, idt=None)
    arrays: tuple[Any, Any] = np.array(distance, model.dtype), table_checks.fingerprint(_edges(w), np)
    return jax.device_put(
        Narrowing(
            tuple(each.changes for each in found),
            ReducedLayer.of(layer, uses) if is_reduced else layer,
            *arrays,
            order=order,
            widths=tuple(each.widths for each in found),
        )
    )


def _narrow_part(part: Descriptor, w: np.ndarray, limits: _Limits, least: Widths) -> _NarrowPart:
    """`part` is in NumPy arrays, and `w` holds its rows of the first fitting layer."""
    width, step, factors = part.width, _VECTOR_BYTES // part.dtype.itemsize, part.output_factors()
    unchanged = _NarrowPart(Widths(width, width, width), {}, w, np.full(w.shape[1], Use.FULL))
    if part.table is None or factors is None or width <= step or limits.distance >= part.settings.rcut:
        return unchanged
    if part.has_gates and tuning().fuses_descriptors and part.fused_order is not None:  # the kernels gain more
        return unchanged
    knots, rows = np.asarray(part.table.knots, np.float64), np.asarray(part.table.coefficients, np.float64)
    if not (np.isfinite(rows).all() and np.isfinite(factors).all()):
        return unchanged
    by_table = list(map(samples_of, knots, rows, *part.table_ranges(limits.distance, np)))

    def counts(least: int, most: int = width) -> range:
        return range(-(-max(least, 1) // step) * step, most, step)

    def summed(by_table: Sequence[np.ndarray]) -> np.ndarray:
        return (np.concatenate(by_table) * factors[:, None]).reshape(-1, width)

    def shared_basis(kept: np.ndarray) -> Basis:
        """For the samples that the first step has `kept`. The errors of both steps together must be small enough."""
        return Basis.of(kept).cut(counts(max(least.shared, part.features_per_output)), samples, limits.error, kept)

    samples, own = summed(by_table), list[Basis]()
    if limits.may_have_own_bases and part.takes_table_bases and len(by_table) * len(factors) > 1:
        own, error = list(map(Basis.of, by_table)), limits.error / np.abs(factors).max()
        count = max(len(basis.cut(counts(least.own), each, error).vectors) for basis, each in zip(own, by_table))
        own = [basis.first(count) for basis in own]
        shared = shared_basis(summed(list(map(Basis.projected, own, by_table))))
        own = own if count <= _MOST_SHARE_FOR_OWN_BASES * (width if part.has_gates else len(shared.vectors)) else []
    shared = shared if own else shared_basis(samples)

    change, count = part.in_basis(shared), len(shared.vectors)
    widths = Widths(len(own[0].vectors) if own else width, count, count)
    if largest_small := limits.rounding / _FLOAT32_ROUNDING:
        large = fewest(counts(least.large, count), samples, change.coordinates(samples), change.vectors, largest_small)
        widths = widths._replace(large=large)
    if widths == unchanged.widths:
        return unchanged
    rows_each = part.features_per_output
    own_rows, others = np.split(w.astype(np.float64), [width * rows_each], axis=1)
    weights = np.concatenate([change.fold(own_rows), others], axis=1)
    uses = np.full(weights.shape[1], Use.FULL)
    by_output = uses[: count * rows_each].reshape(count, rows_each)
    by_output[widths.large :], by_output[np.triu_indices(change.symmetric, 1)] = Use.FLOAT32, Use.SKIP
    return _NarrowPart(widths, _changes(part, rows, own, change), weights, uses)


def _changes(part: Descriptor, rows: np.ndarray, own: Sequence[Basis], change: BasisChange) -> dict[str, Any]:
    """The fields that put `part` in its `own` bases, if there are any, and then in the shared one."""
    assert part.table is not None
    bases = np.array([basis.vectors for basis in own])
    arrays = {"table": rows @ bases.mT[:, None], "table_bases": bases} if own else {}
    if part.has_gates:  # they act on the networks' own outputs, so the shared basis must come after them
        arrays["projection"] = change.coordinates(np.eye(part.width))
    else:
        arrays |= {"table_bases": change.coordinates(bases)} if own else {"table": change.coordinates(rows)}
    changes: dict[str, Any] = {name: array.astype(part.dtype) for name, array in arrays.items()}
    return changes | ({"table": Table(part.table.knots, changes["table"])} if "table" in changes else {})
