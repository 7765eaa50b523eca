"""Several models as one, for `jax.vmap`."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._model.model import is_ensemble, own_precision, without_tables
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
    if any(map(is_ensemble, models)):
        raise ValueError("models must be single models, but held an ensemble")
    with own_precision(models[0]):
        ensemble = jax.tree.map(lambda *arrays: jnp.stack(arrays), *map(_stackable, models))
        by_part: Any = zip(*([part.table for part in model.parts] for model in models))
        tables = (None if each[0] is None else Table.stack(each) for each in by_part)
        parts = (dataclasses.replace(part, table=table) for part, table in zip(ensemble.parts, tables))
        return dataclasses.replace(ensemble, parts=tuple(parts))


def members(model: Potential) -> list[Potential]:
    """The models of an ensemble, or a single one alone."""
    if not is_ensemble(model):
        return [model]
    on_host = jax.device_get(model)
    with jax.enable_x64(True):
        return jax.device_put(
            [jax.tree.map(operator.itemgetter(i), on_host) for i in range(len(on_host.min_nbor_dist))]
        )


def _stackable(model: Potential) -> Potential:
    """Less its tables, whose lengths differ."""
    return dataclasses.replace(model, parts=tuple(dataclasses.replace(part, table=None) for part in model.parts))


def _difference(a: Potential, b: Potential) -> str:
    facts: dict[str, tuple[object, object]] = {
        "type_map": (a.type_map, b.type_map),
        "dtype": (a.dtype.name, b.dtype.name),
        "being tabulated": (a.is_tabulated, b.is_tabulated),
        "having networks": (a.has_networks, b.has_networks),
        "its descriptors": (list(a.descriptor_types), list(b.descriptor_types)),
    }
    for first, second in zip(a.parts, b.parts):
        ours, theirs = (part.options | vars(part.settings) for part in (first, second))
        facts |= {key: (value, theirs.get(key)) for key, value in ours.items() if value != theirs.get(key)}
    for name, (first_value, second_value) in facts.items():
        if first_value != second_value:
            return f"{name}: {second_value} against {first_value}"
    shapes = [jax.tree.flatten(jax.tree.map(lambda array: str(array.shape), without_tables(model))) for model in (a, b)]
    return "" if shapes[0] == shapes[1] else "the layers of its networks, or the options of its fitting net"
