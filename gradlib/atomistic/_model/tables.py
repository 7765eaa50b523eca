"""Tables for a model's embedding networks: how they are built, and whether they still stand for the networks."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from gradlib._core.advice import offering
from gradlib.atomistic._model import stored_tables
from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.model import M, Model, require_networks, without_tables
from gradlib.atomistic._model.network import at_scalar
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.tabulate import building, hermite, measuring
from gradlib.tabulate.record import TableError, with_error
from gradlib.tabulate.table import Table

DEFAULT_MIN_DISTANCE = 0.1
"""Dynamics goes closer than the training data did. Rows are placed by error, so few are spent down here."""
DEFAULT_TOLERANCE = {"float64": 1e-7, "float32": 1e-5}

_MOST_PAIR_CURVES = 128  # one network that is a curve for each pair of 118 types would take 20 GB as tables
_EASY_TOLERANCE = 1e-8  # well above the floor that rounding sets
_MARGIN = 1e-4  # of a range, at each end: keeps a padded slot inside the table whatever the rounding
_HARMLESS_WEAR = {"float64": 1e-5, "float32": 1e-4}  # it shows in the curvature first, and far less in the slope
_WORST_ERRORS: "weakref.WeakKeyDictionary[Descriptor, float]" = weakref.WeakKeyDictionary()


def fitted(
    model: M, tol: float | None, min_distance: float | None, order: int, progress: Callable[[int, int], None] | None
) -> M:
    """`model` on tables whose knots are placed by measured error. By default it keeps the range that it has."""
    if not model.has_networks and (tol, min_distance, order) == (None, None, model.table_order):
        return model
    require_networks(model, "fitting other tables")
    rcut = min(part.settings.rcut for part in model.parts)
    tol = DEFAULT_TOLERANCE[model.dtype.name] if tol is None else tol
    if min_distance is None:
        present = np.inf if model.min_distance is None else float(model.min_distance)
        min_distance = present if present < rcut else min(DEFAULT_MIN_DISTANCE, rcut / 2)
    if min_distance >= rcut:
        raise ValueError(f"min_distance must be below rcut, which is {rcut:g}, but was {min_distance:g}")
    names = _network_names(model)
    parts, done = [], 0
    for part, part_names in zip(without_tables(model).parts, names):
        if not part_names:
            parts.append(part)
            continue
        on_host, members = jax.tree.map(lambda array: np.asarray(array, np.float64), part), []
        for name, curve, *ends in zip(part_names, _functions(part), *on_host.table_ranges(min_distance, np)):
            members.append(_fit_network(part, curve, name, tol, order, *ends))
            done += 1
            if progress is not None:
                progress(done, sum(map(len, names)))
        # The rows are rounded up, so that models of one architecture often share a compilation.
        rows = -(-max(table.rows for table in members) // 32) * 32
        table = jax.device_put(stored_tables.stacked(members, rows))
        parts.append(dataclasses.replace(part, table=table, pair_table=pair_table(part)))
    return with_tables(model, parts, min_distance, tol)


def takes_tables(part: Descriptor) -> bool:
    """If not, it stays on its network in a tabulated model."""
    return part.embedding is None or len(part.curve_keys) <= max(part.embedding.count, _MOST_PAIR_CURVES)


def pair_table(part: Descriptor) -> Array | None:
    """A fresh one, for a kind that has any."""
    return _pair_table(part) if part.settings.mixed else None


@jax.jit
@broadcasting
def _pair_table(part: Descriptor) -> Array | None:
    return part.computed_by_pair()


def reach(part: Descriptor) -> float:
    """The shortest distance that stored tables cover, in NumPy arrays."""
    assert part.table is not None
    near, far, ends = 1e-3, part.settings.rcut, np.asarray(part.table.knots)[:, [0, -1]]
    slack = _MARGIN * (ends[:, 1] - ends[:, 0]).min()
    for _ in range(40):
        lower, upper = part.table_ranges(middle := (near + far) / 2, np)
        is_covered = ((ends[:, 0] - slack <= lower) & (upper <= ends[:, 1])).all()
        near, far = (near, middle) if is_covered else (middle, far)
    return far


def with_tables(model: M, parts: Sequence[Descriptor], min_distance: float, tol: float) -> M:
    distance, tolerance = jax.device_put([np.array(number, model.dtype) for number in (min_distance, tol)])
    return dataclasses.replace(model, parts=tuple(parts), min_distance=distance, table_tolerance=tolerance)


def reusing_knots(model: M, like: Model) -> M:
    """`model` on tables with the knots of `like`. Pure."""
    if not isinstance(like, Model) or like.min_distance is None or like.min_distance.ndim:
        raise ValueError(f"like must be a single tabulated model, but was {like!r}")
    if not model.has_networks and not like.has_networks:
        return model
    for each in model, like:
        require_networks(each, "tabulating on another model's knots")
    ours, theirs = ([(type(part), part.settings, part.options) for part in each.parts] for each in (model, like))
    if ours != theirs:
        raise ValueError(f"like must have the same descriptors as {model!r}, but was {like!r}")
    distance, tolerance = (
        jnp.asarray(x, model.dtype) for x in jax.lax.stop_gradient((like.min_distance, like.table_tolerance))
    )
    parts = tuple(
        part if other.table is None else on_knots(part, other.table.knots, other.table.order)
        for part, other in zip(model.dense().parts, like.parts)
    )
    covered = jnp.stack([covers(part, distance) for part in parts]).all()
    if not isinstance(covered, jax.core.Tracer) and not covered:
        raise ValueError("like must have knots that cover this model's inputs, but was made for other davg and dstd")
    # A traced model cannot be refused, so its tables are made to cover no distance.
    distance = jnp.where(covered, distance, jnp.inf)
    return dataclasses.replace(model, parts=parts, min_distance=distance, table_tolerance=tolerance)


def by_name(model: Model) -> dict[str, Table]:
    return {
        name: jax.device_put(stored_tables.member(part.table, index))
        for part, names in zip(model.parts, _network_names(model))
        if part.table is not None
        for index, name in enumerate(names)
    }


@functools.partial(jax.jit, static_argnums=2)
def on_knots(part: Descriptor, knots: Array, order: int) -> Descriptor:
    """`part` with tables of its present networks on `knots` [networks, rows + 1]. Pure and differentiable."""
    curves, knots = jax.tree.map(lambda array: array.astype(float), (part.curves, knots))  # float64 if it is on

    def rows(index: Array, knots: Array) -> Array:
        return building.from_function(Partial(at_scalar, curves[index]), knots, order, is_padded=True)[1]

    table = Table(knots.astype(part.dtype), jax.vmap(rows)(jnp.arange(len(knots)), knots).astype(part.dtype))
    return dataclasses.replace(part, table=table, pair_table=pair_table(part))


@jax.jit
def covers(part: Descriptor, min_distance: Array) -> Array:
    """Whether the tables of `part` reach down to `min_distance`."""
    if part.table is None:
        return jnp.asarray(True)
    lower, upper = part.table_ranges(min_distance, jnp)
    return ((part.table.knots[:, 0] <= lower) & (part.table.knots[:, -1] >= upper)).all() & jnp.isfinite(min_distance)


def measured(part: Descriptor) -> Descriptor:
    """`part` with the error of its tables measured against its networks."""
    if part.table is None:
        return part
    if part.embedding is None:
        raise ValueError("tables from a compressed TensorFlow graph have no networks to be measured against")
    members = [stored_tables.member(part.table, i).measure(curve) for i, curve in enumerate(_functions(part))]
    errors = TableError(*np.transpose([member.error or [np.nan] * 3 for member in members]))
    return dataclasses.replace(part, table=with_error(part.table, errors))


def is_worn(model: Model) -> bool:
    """Whether the weights have moved so far from those that the knots were placed for that a table is far off."""
    if model.table_tolerance is None:
        return False
    for part in model.parts:
        if part not in _WORST_ERRORS:
            _WORST_ERRORS[part] = worst_error(part)
    bound = max(2 * float(model.table_tolerance), _HARMLESS_WEAR[model.dtype.name])  # no two measurements are alike
    return any(_WORST_ERRORS[part] > bound for part in model.parts)


def worst_error(part: Descriptor) -> float:
    """Of the derivatives that its tables match. They are measured if they have changed since they last were."""
    if part.table is None:
        return 0.0
    errors = part.table.error or measured(part).table.error  # type: ignore[union-attr]
    return math.inf if errors is None else float(np.array(errors)[: part.table.order + 1].max())


def third_order_error(table: Any) -> float:
    """That of stored tables, relative to the largest entry. A quintic's is half of its jump at a knot."""
    errors = [0.0]
    for index in range(len(table.knots)):
        own = stored_tables.member(table, index)
        offsets = np.diff(own.knots.astype(np.float64))[:, None] * [0, 1]
        ends = hermite.derivatives(own.coefficients[1:-1].astype(np.float64), offsets, 4)[:, :, 3]
        errors += [np.abs(ends[1:, 0] - ends[:-1, 1]).max(initial=0) / 2 / np.abs(ends).max()] if ends.any() else []
    return max(errors)


def follows_networks(part: Descriptor) -> bool:
    """Whether the tables are, to rounding, those that `on_knots` makes of the networks."""
    if part.table is None:
        return True
    if not (np.diff(part.table.knots) >= 0).all():
        return False
    with jax.enable_x64(True):
        fresh = jax.device_get(on_knots(part, part.table.knots, part.table.order))
    rebuilt, rounding = fresh.table, 128 * np.finfo(part.dtype).eps
    if part.pair_table is not None and not np.allclose(part.pair_table, fresh.pair_table, rounding, rounding):
        return False
    for knots, *both in zip(rebuilt.knots, np.asarray(part.table.coefficients), rebuilt.coefficients):
        x = measuring.probe_points(knots, part.table.order)
        ours, theirs = (measuring.at_probes(knots, rows.astype(np.float64), x)[:, :, 0] for rows in both)
        if not np.abs(ours - theirs).max() <= rounding * np.abs(theirs).max():
            return False
    return True


def _network_names(model: Model) -> list[list[str]]:
    """A name for each embedding network of each part, such as "se_e2_a O-H", if it takes tables."""
    kinds = [part.name for part in model.parts]
    labels = [kind if kinds.count(kind) == 1 else f"{kind}[{i}]" for i, kind in enumerate(kinds)]
    return [
        [f"{label} {'-'.join(model.type_map[t] for t in key)}".strip() for key in part.curve_keys]
        if takes_tables(part)
        else []
        for label, part in zip(labels, model.parts)
    ]


@offering()  # the user cannot reach the other arguments of Table.fit
def _fit_network(part: Descriptor, curve: Any, name: str, tol: float, order: int, lower: float, upper: float) -> Table:
    margin = _MARGIN * (upper - lower)
    if part.dtype == np.float64:
        # A crystal has few distinct distances, so errors add up in its virial instead of averaging out.
        tol = min(tol, max(tol / 4, _EASY_TOLERANCE))
    try:
        return Table.fit(curve, lower - margin, upper + margin, tol=tol, order=order, dtype=part.dtype)
    except ValueError as error:
        kinked = {layer.activation for layer in getattr(part.embedding, "layers", ())} & {"relu", "relu6"}
        cause = f", whose activation {kinked.pop()} is not smooth" if kinked else ""
        raise ValueError(f"cannot tabulate the network {name}{cause}: {error}") from None


def _functions(part: Descriptor) -> list[Partial]:
    """Each curve, in float64."""
    curves = jax.tree.map(lambda weights: np.asarray(weights, np.float64), part.curves)
    return [Partial(at_scalar, curves[index]) for index in range(curves.count)]
