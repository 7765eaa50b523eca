"""Builds the tables for a model's embedding networks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from gradlib._core.advice import offering
from gradlib.atomistic._model import stored_tables, table_checks
from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.model import M, Model, require_networks, without_tables
from gradlib.atomistic._model.network import at_scalar
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.tabulate import building, measuring
from gradlib.tabulate.table import Table

DEFAULT_MIN_DISTANCE = 0.1
"""Atoms come closer in dynamics than in the training data. Rows are placed by error, so this range costs few."""
DEFAULT_TOLERANCE = {"float64": 1e-7, "float32": 1e-5}

_MOST_PAIR_CURVES = 128  # a table for each pair of 118 types would take 20 GB
_EASY_TOLERANCE = 1e-8  # well above the floor that rounding sets
_MARGIN = 1e-4  # the share of a range that is added at each end, so that rounding keeps a padded slot inside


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
        for name, curve, *ends in zip(
            part_names, table_checks.curve_functions(part), *on_host.table_ranges(min_distance, np)
        ):
            members.append(_fit_network(part, curve, name, tol, order, *ends))
            done += 1
            if progress is not None:
                progress(done, sum(map(len, names)))
        # The rows are rounded up, so that models of one architecture often share a compilation.
        rows = -(-max(table.rows for table in members) // 32) * 32
        parts.append(with_table(part, jax.device_put(stored_tables.stacked(members, rows))))
    return with_tables(model, parts, min_distance, tol)


def takes_tables(part: Descriptor) -> bool:
    """Whether `part` gets tables. If not, it stays on its network in a tabulated model."""
    return part.embedding is None or len(part.curve_keys) <= max(part.embedding.count, _MOST_PAIR_CURVES)


def with_table(part: Descriptor, table: Table | None, knots_suit: Any = True) -> Descriptor:
    """`part` with a `table` of its present networks, and with a table by pairs of types if its kind has one."""
    by_pair = _type_pair_table(part) if part.settings.mixed else None
    return table_checks.with_fingerprint(dataclasses.replace(part, table=table, type_pair_table=by_pair), knots_suit)


@jax.jit
@broadcasting
def _type_pair_table(part: Descriptor) -> Array | None:
    return part.computed_by_pair()


def min_covered_distance(part: Descriptor) -> float:
    """The shortest distance that stored tables cover. `part` must be in NumPy arrays."""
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
    """`model` on tables with the knots of `like`. Pure. If `like` has no `table_tolerance`, any knots are accepted."""
    if not model.has_networks and not like.has_networks:
        return model
    for each in model, like:
        require_networks(each, "tabulating on another model's knots")
    ours, theirs = ([(type(part), part.settings, part.options) for part in each.parts] for each in (model, like))
    if ours != theirs:
        raise ValueError("like must have the same descriptors as the model, but had others")
    distance, tolerance = jax.tree.map(
        lambda x: jax.lax.stop_gradient(x).astype(model.dtype), (like.min_distance, like.table_tolerance)
    )
    parts = tuple(
        part if other.table is None else on_knots(part, other.table.knots, other.table.order, tolerance)
        for part, other in zip(model.dense().parts, like.parts)
    )
    covered = jnp.stack([covers(part, distance) for part in parts]).all()
    if not isinstance(covered, jax.core.Tracer) and not covered:
        raise ValueError("like must have knots that cover this model's inputs, but was made for other davg and dstd")
    # A traced model cannot be refused, so its tables are made to cover no distance.
    distance = jnp.where(covered, distance, jnp.inf)
    return dataclasses.replace(model, parts=parts, min_distance=distance, table_tolerance=tolerance, narrowing=None)


def by_name(model: Model) -> dict[str, Table]:
    found: dict[str, Table] = {}
    for part, names in zip(jax.device_get(model.parts), _network_names(model)):
        if part.table is not None and not table_checks.is_up_to_date([part], np):
            part = table_checks.measured(part)  # a stored error may be from other weights
        found |= {name: stored_tables.member(part.table, i) for i, name in enumerate(names) if part.table is not None}
    return {name: jax.device_put(table) for name, table in found.items()}


@functools.partial(jax.jit, static_argnums=2)
def on_knots(part: Descriptor, knots: Array, order: int, tolerance: Any = None) -> Descriptor:
    """`part` with tables of its present networks on `knots` [networks, rows + 1]. Pure and differentiable.

    Given the `tolerance` that the knots were placed for, it also checks whether they still suit the networks.
    """
    curves, knots = jax.tree.map(lambda array: array.astype(float), (part.curves, knots))  # float64 if it is on

    def build(index: Array, knots: Array) -> tuple[Array, Any]:
        rows = building.from_function(Partial(at_scalar, curves[index]), knots, order, is_padded=True)[1]
        return rows, tolerance is None or table_checks.knots_suit(curves[index], knots, rows, tolerance)

    rows, knots_suit = jax.vmap(build)(jnp.arange(len(knots)), knots)
    return with_table(part, Table(knots.astype(part.dtype), rows.astype(part.dtype)), knots_suit.all())


@jax.jit
def covers(part: Descriptor, min_distance: Array) -> Array:
    """Whether the tables of `part` reach down to `min_distance`."""
    if part.table is None:
        return jnp.asarray(True)
    lower, upper = part.table_ranges(min_distance, jnp)
    return ((part.table.knots[:, 0] <= lower) & (part.table.knots[:, -1] >= upper)).all() & jnp.isfinite(min_distance)


def follows_networks(part: Descriptor) -> bool:
    """Whether the tables are, to rounding, those that `on_knots` makes of the networks."""
    if part.table is None:
        return True
    if not (np.diff(part.table.knots) >= 0).all():
        return False
    # The arguments are like those of `reusing_knots`, so that both run one compiled program.
    networks = dataclasses.replace(part, table=None, type_pair_table=None, fingerprint=None)
    with jax.enable_x64(True):
        fresh = jax.device_get(on_knots(networks, part.table.knots, part.table.order, np.ones((), part.dtype)))
    rebuilt, rounding = fresh.table, 128 * np.finfo(part.dtype).eps
    if part.type_pair_table is not None and not np.allclose(
        part.type_pair_table, fresh.type_pair_table, rounding, rounding
    ):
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
