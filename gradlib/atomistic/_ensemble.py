"""Several models as one, for `jax.vmap`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradlib.atomistic._potential import Potential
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
    ensemble = jax.tree.map(lambda *arrays: jnp.stack(arrays), *(model.dense() for model in models))
    if not models[0].is_tabulated:
        return ensemble
    tables = [Table.stack([model.parts[i].table for model in models]) for i in range(len(ensemble.parts))]  # type: ignore[misc]
    parts = tuple(dataclasses.replace(part, table=table) for part, table in zip(ensemble.parts, tables))
    return dataclasses.replace(ensemble, parts=parts, min_distance=jnp.stack([m.min_distance for m in models]))  # type: ignore[misc]


def _difference(a: Potential, b: Potential) -> str:
    facts = {
        "type_map": (a.type_map, b.type_map),
        "dtype": (a.dtype.name, b.dtype.name),
        "being tabulated": (a.is_tabulated, b.is_tabulated),
        "its descriptors": tuple([part.settings.kind for part in model.parts] for model in (a, b)),
    }
    for first, second in zip(a.parts, b.parts):
        for key, value in dataclasses.asdict(first.settings).items():
            if value != getattr(second.settings, key):
                facts[key] = value, getattr(second.settings, key)
    for name, (first_value, second_value) in facts.items():
        if first_value != second_value:
            return f"{name}: {second_value} against {first_value}"
    shapes = [jax.tree.flatten(jax.tree.map(lambda array: str(array.shape), model.dense())) for model in (a, b)]
    return "" if shapes[0] == shapes[1] else "the layers of its networks, or the options of its fitting net"
