"""Tables for a model's embedding networks: how they are built, and whether they still stand for the networks."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.network import Networks, at_scalar
from gradlib.tabulate import building, measuring
from gradlib.tabulate.record import TableError, with_error
from gradlib.tabulate.table import Table

M = TypeVar("M", bound=Model)

DEFAULT_MIN_DISTANCE = 0.1
"""Dynamics goes closer than the training data did. Rows are placed by error, so few are spent down here."""
DEFAULT_TOLERANCE = {"float64": 1e-7, "float32": 1e-5}

_EASY_TOLERANCE = 1e-8  # well above the floor that rounding sets
_MARGIN = 1e-4  # of a range, at each end: keeps a padded slot inside the table whatever the rounding
_HARMLESS_WEAR = {"float64": 1e-5, "float32": 1e-4}  # it shows in the curvature first, and far less in the slope
_WORST_ERRORS: "weakref.WeakKeyDictionary[Descriptor, float]" = weakref.WeakKeyDictionary()


def fitted(
    model: M, tol: float | None, min_distance: float | None, order: int, progress: Callable[[int, int], None] | None
) -> M:
    """`model` on tables whose knots are placed by measured error. By default it keeps the range that it has."""
    rcut = min(part.settings.rcut for part in model.parts)
    tol = DEFAULT_TOLERANCE[model.dtype.name] if tol is None else tol
    if min_distance is None:
        present = np.inf if model.min_distance is None else float(model.min_distance)
        min_distance = present if present < rcut else min(DEFAULT_MIN_DISTANCE, rcut / 2)
    if min_distance >= rcut:
        raise ValueError(f"min_distance must be below rcut, which is {rcut:g}, but was {min_distance:g}")
    names = _network_names(model)
    parts, done = [], 0
    for part, part_names in zip(model.parts, names):
        on_host = jax.tree.map(lambda array: np.asarray(array, np.float64), dataclasses.replace(part, table=None))
        members = []
        for index, (name, *ends) in enumerate(zip(part_names, *on_host.table_ranges(min_distance, np))):
            members.append(_fit_network(part, index, name, tol, order, *ends))
            done += 1
            if progress is not None:
                progress(done, sum(map(len, names)))
        # The rows are rounded up, so that models of one architecture often share a compilation.
        rows = -(-max(table.rows for table in members) // 32) * 32
        parts.append(dataclasses.replace(part, table=_stacked(members, rows)))
    return with_tables(model, parts, min_distance, tol)


def with_tables(model: M, parts: Sequence[Descriptor], min_distance: float, tol: float) -> M:
    distance, tolerance = jax.device_put([np.array(number, model.dtype) for number in (min_distance, tol)])
    return dataclasses.replace(model, parts=tuple(parts), min_distance=distance, table_tolerance=tolerance)


def reusing_knots(model: M, like: Model) -> M:
    """`model` on tables with the knots of `like`. Pure."""
    if not isinstance(like, Model) or like.min_distance is None or like.min_distance.ndim:
        raise ValueError(f"like must be a single tabulated model, but was {like!r}")
    ours, theirs = ([(type(part), part.settings, part.options) for part in each.parts] for each in (model, like))
    if ours != theirs:
        raise ValueError(f"like must have the same descriptors as {model!r}, but was {like!r}")
    distance, tolerance = (
        jnp.asarray(x, model.dtype) for x in jax.lax.stop_gradient((like.min_distance, like.table_tolerance))
    )
    parts = tuple(
        on_knots(part, other.table.knots, other.table.order)
        for part, other in zip(model.dense().parts, like.parts)
        if other.table is not None
    )
    covered = jnp.stack([covers(part, distance) for part in parts]).all()
    if not isinstance(covered, jax.core.Tracer) and not covered:
        raise ValueError("like must have knots that cover this model's inputs, but was made for other davg and dstd")
    # A traced model cannot be refused, so its tables are made to cover no distance.
    distance = jnp.where(covered, distance, jnp.inf)
    return dataclasses.replace(model, parts=parts, min_distance=distance, table_tolerance=tolerance)


def by_name(model: Model) -> dict[str, Table]:
    return {
        name: _member(part, index)
        for part, names in zip(model.parts, _network_names(model))
        if part.table is not None
        for index, name in enumerate(names)
    }


@functools.partial(jax.jit, static_argnums=2)
def on_knots(part: Descriptor, knots: Array, order: int) -> Descriptor:
    """`part` with tables of its present networks on `knots` [networks, rows + 1]. Pure and differentiable."""
    dtype = part.mean.dtype
    networks, knots = jax.tree.map(lambda array: array.astype(float), (part.embedding, knots))  # float64 if it is on

    def rows(network: Networks, knots: Array) -> Array:
        return building.from_function(Partial(at_scalar, network), knots, order, is_padded=True)[1]

    return dataclasses.replace(part, table=Table(knots.astype(dtype), jax.vmap(rows)(networks, knots).astype(dtype)))


@jax.jit
def covers(part: Descriptor, min_distance: Array) -> Array:
    """Whether the tables of `part` reach down to `min_distance`."""
    assert part.table is not None
    lower, upper = part.table_ranges(min_distance, jnp)
    return ((part.table.knots[:, 0] <= lower) & (part.table.knots[:, -1] >= upper)).all() & jnp.isfinite(min_distance)


def measured(part: Descriptor) -> Descriptor:
    """`part` with the error of its tables measured against its networks."""
    members = [_member(part, i).measure(_function(part, i)) for i in range(part.embedding.count)]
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
    assert part.table is not None
    errors = part.table.error or measured(part).table.error  # type: ignore[union-attr]
    return math.inf if errors is None else float(np.array(errors)[: part.table.order + 1].max())


def follows_networks(part: Descriptor) -> bool:
    """Whether the tables are, to rounding, those that `on_knots` makes of the networks."""
    assert part.table is not None
    if not (np.diff(part.table.knots) >= 0).all():
        return False
    with jax.enable_x64(True):
        rebuilt = jax.device_get(on_knots(part, part.table.knots, part.table.order).table)
    for knots, *both in zip(rebuilt.knots, np.asarray(part.table.coefficients), rebuilt.coefficients):
        x = measuring.probe_points(knots, part.table.order)
        ours, theirs = (measuring.at_probes(knots, rows.astype(np.float64), x)[:, :, 0] for rows in both)
        if not np.abs(ours - theirs).max() <= 128 * np.finfo(knots.dtype).eps * np.abs(theirs).max():
            return False
    return True


def _network_names(model: Model) -> list[list[str]]:
    """A name for each embedding network of each part, such as "se_e2_a O-H"."""
    kinds = [part.name for part in model.parts]
    labels = [kind if kinds.count(kind) == 1 else f"{kind}[{i}]" for i, kind in enumerate(kinds)]
    return [
        [f"{label} {'-'.join(model.type_map[t] for t in key)}".strip() for key in part.network_keys(part.settings)]
        for label, part in zip(labels, model.parts)
    ]


def _fit_network(part: Descriptor, index: int, name: str, tol: float, order: int, lower: float, upper: float) -> Table:
    margin = _MARGIN * (upper - lower)
    if part.mean.dtype == np.float64:
        # A crystal has few distinct distances, so errors add up in its virial instead of averaging out.
        tol = min(tol, max(tol / 4, _EASY_TOLERANCE))
    try:
        return Table.fit(
            _function(part, index), lower - margin, upper + margin, tol=tol, order=order, dtype=part.mean.dtype
        )
    except ValueError as error:
        kinked = {layer.activation for layer in part.embedding.layers} & {"relu", "relu6"}
        cause = f", whose activation {kinked.pop()} is not smooth" if kinked else ""
        raise ValueError(f"cannot tabulate the network {name}{cause}: {error}") from None


def _stacked(members: Sequence[Table], rows: int) -> Table:
    """`Table.stack`, on the host, where it compiles nothing."""
    padded = (member.padded(rows) for member in jax.device_get(members))
    return jax.device_put(jax.tree.map(lambda *arrays: np.stack(arrays), *padded))


def _member(part: Descriptor, index: int) -> Table:
    """One network's table, as it was before it was stacked."""
    member = jax.tree.map(lambda array: np.asarray(array)[index], part.table)
    padding = int((member.knots[1:] == member.knots[0]).sum())
    rows = np.delete(member.coefficients, slice(1, 1 + padding), axis=0)  # row 0 is the tangent
    return jax.device_put(with_error(Table(member.knots[padding:], rows), member.error))


def _function(part: Descriptor, index: int) -> Partial:
    return Partial(at_scalar, jax.tree.map(lambda weights: np.asarray(weights, np.float64)[index], part.embedding))
