"""Several models as one, for `jax.vmap`."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradlib.atomistic._api.arguments import own_precision
from gradlib.atomistic._api.potential import Potential, deepmd
from gradlib.atomistic._model import narrowing
from gradlib.atomistic._model.model import without_tables
from gradlib.tabulate.table import Table


def stack(models: Sequence[Potential]) -> Potential:
    """An ensemble: `models` with a leading axis on every array. Tables of different lengths are padded.

    Map over it with `jax.vmap(lambda model: model.energy(positions, cell, neighbors))(ensemble)`. One neighbour list,
    from the ensemble or from any member, serves all.

    Raises:
        ValueError: if the models differ in anything but their numbers, or only some are tabulated.
    """
    models = list(models)
    if not models or not all(isinstance(model, Potential) for model in models):
        raise ValueError(f"models must be one or more Potentials, but was {models!r}")
    for i, model in enumerate(models):
        if difference := _difference(models[0], model):
            raise ValueError(f"models must have one architecture, but model {i} differs from model 0 in {difference}")
    if any(model.core.ensemble_shape for model in models):
        raise ValueError("models must be single models, but held an ensemble")
    with own_precision(models[0].core):
        cores = narrowing.of_equal_widths([deepmd("stack", model) for model in models])
        stacked = jax.tree.map(_stacked, *cores, is_leaf=lambda node: isinstance(node, Table))
    return dataclasses.replace(models[0], core=stacked)


def _stacked(*leaves: Any) -> Any:
    return Table.stack(leaves) if isinstance(leaves[0], Table) else jnp.stack(leaves)


def members(model: Potential) -> list[Potential]:
    """The models of an ensemble, or a single one alone."""
    if not model.core.ensemble_shape:
        return [model]
    on_host = jax.device_get(model)
    with jax.enable_x64(True):
        return jax.device_put(
            [jax.tree.map(operator.itemgetter(i), on_host) for i in range(model.core.ensemble_shape[0])]
        )


def _difference(one: Potential, other: Potential) -> str:
    a, b = deepmd("stack", one), deepmd("stack", other)
    facts: dict[str, tuple[object, object]] = {
        "type_map": (a.type_map, b.type_map),
        "dtype": (a.dtype.name, b.dtype.name),
        "being tabulated": (a.is_tabulated, b.is_tabulated),
        "being prepared": (one.is_prepared, other.is_prepared),
        "having networks": (a.has_networks, b.has_networks),
        "its descriptors": (list(one.descriptor_types), list(other.descriptor_types)),
    }
    for first, second in zip(a.parts, b.parts):
        ours, theirs = (part.options | vars(part.settings) for part in (first, second))
        facts |= {key: (value, theirs.get(key)) for key, value in ours.items() if value != theirs.get(key)}
    for name, (first_value, second_value) in facts.items():
        if first_value != second_value:
            return f"{name}: {second_value} against {first_value}"
    shapes = [jax.tree.flatten(jax.tree.map(lambda array: str(array.shape), without_tables(model))) for model in (a, b)]
    return "" if shapes[0] == shapes[1] else "the layers of its networks, or the options of its fitting net"
