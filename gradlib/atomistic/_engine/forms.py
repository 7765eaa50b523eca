"""The ways in which the host functions may evaluate a model."""

import dataclasses
import weakref

import jax
import numpy as np

from gradlib.atomistic._model import tables
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.narrowing import narrowed

_MOST_TYPES_AFRESH = 8  # with more, networks of pairs of types cost too much to be run for each block
_ON_NETWORKS: "weakref.WeakKeyDictionary[Model, Model]" = weakref.WeakKeyDictionary()


def forms(model: Model, order: int = 1) -> list[Model]:
    """Narrow tables, whole tables, networks: as far as `model` has them, each slower and good for closer atoms.

    Tables serve only if they match the `order` of derivative that is wanted. Stored tables are the model at any order,
    and their last form goes on along their tangents.
    """
    if not model.has_networks:
        return [model, dataclasses.replace(model, min_distance=jax.device_put(np.zeros((), model.dtype)))]
    tabulated = [narrowed(model), model] if (model.table_order or 0) >= order and not tables.is_worn(model) else []
    return [*dict.fromkeys(tabulated), _on_networks(model)]


def _on_networks(model: Model) -> Model:
    if len(model.type_map) <= _MOST_TYPES_AFRESH:
        return model.dense()
    if model not in _ON_NETWORKS:
        dense = model.dense()
        parts = tuple(dataclasses.replace(part, pair_table=tables.pair_table(part)) for part in dense.parts)
        _ON_NETWORKS[model] = dataclasses.replace(dense, parts=parts)
    return _ON_NETWORKS[model]


def can_pool(model: Model, crowded: bool) -> bool:
    """Whether one segment of slots will do. Dropping the neighbours beyond a `sel` by type takes one for each type."""
    is_able = all(part.takes_pooled_slots and (part.settings.mixed or not crowded) for part in model.parts)
    return is_able and len(model.type_map) > 1
