"""Tables for a descriptor's embedding networks: the ranges that they must cover, and how they are built."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from gradlib.atomistic._model.descriptors import Descriptor, network_keys
from gradlib.atomistic._model.environment import Settings, switch
from gradlib.atomistic._model.network import at_scalar
from gradlib.tabulate.table import Table

if TYPE_CHECKING:
    from gradlib.atomistic._potential import Potential

DEFAULT_MIN_DISTANCE = 0.5
DEFAULT_TOLERANCE = {"float64": 1e-7, "float32": 1e-5}

_EASY_TOLERANCE = 1e-8  # well above the floor that rounding sets
_MARGIN = 1e-4  # of a range, at each end: keeps a padded slot inside the table whatever the rounding


def fitted(
    model: "Potential", tol: float, min_distance: float | None, progress: Callable[[int, int], None] | None
) -> "Potential":
    """`model` on tables whose knots are placed by measured error."""
    rcut = min(part.settings.rcut for part in model.parts)
    if min_distance is None:
        known = float(model.min_nbor_dist)
        min_distance = known if 0 < known < rcut else min(DEFAULT_MIN_DISTANCE, rcut / 2)
    if min_distance >= rcut:
        raise ValueError(f"min_distance must be below rcut, which is {rcut:g}, but was {min_distance:g}")
    names = network_names(model.parts, model.type_map)
    parts, done = [], 0
    for part, part_names in zip(model.parts, names):
        members = []
        for index, name in enumerate(part_names):
            members.append(_fit_network(part, index, name, tol, min_distance))
            done += 1
            if progress is not None:
                progress(done, sum(map(len, names)))
        parts.append(dataclasses.replace(part, table=_stacked(members)))
    distance = jax.device_put(np.array(min_distance, model.dtype))
    return dataclasses.replace(model, parts=tuple(parts), min_distance=distance)


def reusing_knots(model: "Potential", like: "Potential") -> "Potential":
    """`model` on tables with the knots of `like`. Pure."""
    if not isinstance(like, type(model)) or like.min_distance is None or like.min_distance.ndim:
        raise ValueError(f"like must be a single tabulated model, but was {like!r}")
    if [part.settings for part in like.parts] != [part.settings for part in model.parts]:
        raise ValueError(f"like must have the same descriptors as {model!r}, but was {like!r}")
    distance = jax.lax.stop_gradient(like.min_distance).astype(model.dtype)
    parts = tuple(
        on_knots(dataclasses.replace(part, table=None), other.table.knots)
        for part, other in zip(model.parts, like.parts)
        if other.table is not None
    )
    covered = jnp.stack([covers(part, distance) for part in parts]).all()
    if not isinstance(covered, jax.core.Tracer) and not covered:
        raise ValueError("like must have knots that cover this model's inputs, but was made for other davg and dstd")
    # A traced model cannot be refused, so `check` is made to say that its tables cover no distance.
    return dataclasses.replace(model, parts=parts, min_distance=jnp.where(covered, distance, jnp.inf))


def by_name(model: "Potential") -> dict[str, Table]:
    return {
        name: _without_padding(part.table[index])
        for part, names in zip(model.parts, network_names(model.parts, model.type_map))
        if part.table is not None
        for index, name in enumerate(names)
    }


def network_names(parts: tuple[Descriptor, ...], type_map: tuple[str, ...]) -> list[list[str]]:
    """A name for each embedding network of each part, such as "se_e2_a O-H"."""
    kinds = [part.settings.kind for part in parts]
    labels = [kind if kinds.count(kind) == 1 else f"{kind}[{i}]" for i, kind in enumerate(kinds)]
    return [
        [f"{label} {'-'.join(type_map[t] for t in key)}".strip() for key in network_keys(part.settings)]
        for label, part in zip(labels, parts)
    ]


def input_ranges(settings: Settings, mean: Any, deviation: Any, min_distance: Any, xp: Any = np) -> tuple[Any, Any]:
    """The least and greatest input of each network, while no atoms are closer than `min_distance`."""
    peak = switch(settings, xp.asarray(min_distance)) / (min_distance + settings.protection)
    if settings.angular:
        upper = (peak / deviation[:, 1:].min(1)) ** 2
        lower = -upper
    else:
        lower, upper = -mean / deviation[:, 0], (peak - mean) / deviation[:, 0]
        if settings.excluded:
            lower, upper = xp.minimum(lower, 0), xp.maximum(upper, 0)
    keys = network_keys(settings)
    if settings.kind == "se_e2_a" and not settings.one_side:
        centres = np.array([centre for centre, _ in keys])
        return lower[centres], upper[centres]
    return xp.full(len(keys), lower.min()), xp.full(len(keys), upper.max())


def _fit_network(part: Descriptor, index: int, name: str, tol: float, min_distance: float) -> Table:
    """The table of one embedding network, with knots placed by measured error."""
    mean, deviation = np.asarray(part.mean, np.float64), np.asarray(part.deviation, np.float64)
    lower, upper = (ends[index] for ends in input_ranges(part.settings, mean, deviation, min_distance))
    margin = _MARGIN * (upper - lower)
    if part.mean.dtype == np.float64:
        # A crystal has few distinct distances, so errors add up in its virial instead of averaging out.
        tol = min(tol, max(tol / 4, _EASY_TOLERANCE))
    try:
        return Table.fit(_function(part, index), lower - margin, upper + margin, tol=tol, dtype=part.mean.dtype)
    except ValueError as error:
        kinked = {layer.activation for layer in part.embedding.layers} & {"relu", "relu6"}
        cause = f", whose activation {kinked.pop()} is not smooth" if kinked else ""
        raise ValueError(f"cannot tabulate the network {name}{cause}: {error}") from None


def _stacked(tables: list[Table]) -> Table:
    """`Table.stack`, with the rows rounded up so that models of one architecture often share a compilation."""
    rows = -(-max(table.rows for table in tables) // 32) * 32
    return Table.stack([table.padded(rows) for table in tables])


@jax.jit
def on_knots(part: Descriptor, knots: Array) -> Descriptor:
    """`part` with tables of its present networks on `knots` [networks, rows + 1]. Pure and differentiable."""
    dtype = part.mean.dtype
    networks, knots = jax.tree.map(lambda array: array.astype(float), (part.embedding, knots))  # float64 if it is on
    table = jax.vmap(lambda network, knots: Table(knots, knots).with_function(Partial(at_scalar, network)))(
        networks, knots
    )
    return dataclasses.replace(part, table=Table(table.knots.astype(dtype), table.coefficients.astype(dtype)))


@jax.jit
def covers(part: Descriptor, min_distance: Array) -> Array:
    """Whether the tables of `part` reach down to `min_distance`."""
    assert part.table is not None
    lower, upper = input_ranges(part.settings, part.mean, part.deviation, min_distance, jnp)
    return ((part.table.knots[:, 0] <= lower) & (part.table.knots[:, -1] >= upper)).all()


def measured(part: Descriptor) -> Descriptor:
    """`part` with the error of its tables measured against its networks."""
    assert part.table is not None
    errors = [part.table[i].measure(_function(part, i)).error for i in range(part.embedding.count)]
    error = jax.tree.map(lambda *members: jnp.asarray(np.stack(members)), *errors)
    return dataclasses.replace(part, table=dataclasses.replace(part.table, error=error))


def _without_padding(table: Table) -> Table:
    """A member of a stack, as it was before it was stacked."""
    knots = np.asarray(table.knots)
    padding = int((knots[1:] == knots[0]).sum())
    coefficients = np.delete(np.asarray(table.coefficients), slice(1, 1 + padding), axis=0)  # row 0 is the tangent
    return Table(jax.device_put(knots[padding:]), jax.device_put(coefficients), table.error)


def _function(part: Descriptor, index: int) -> Partial:
    return Partial(at_scalar, jax.tree.map(lambda weights: np.asarray(weights, np.float64)[index], part.embedding))
