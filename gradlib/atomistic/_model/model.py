"""The record of a DeePMD model."""

import dataclasses
from typing import Any, Self, TypeVar

import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.fitting_net import Fitting
from gradlib.atomistic._model.network import Layer
from gradlib.atomistic._model.short_range import ShortRange
from gradlib.atomistic._runtime.tracing import STATIC, pytree

M = TypeVar("M", bound="Model")


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Narrowing:
    """What differs between a model and its variant on narrow tables."""

    changes: tuple[dict[str, Any], ...]
    """For each part of the descriptor, the fields that differ."""
    first_layer: Layer
    """The fitting net's first layer for the new features, without its bias."""
    min_distance: Array
    fingerprint: Array
    """The fingerprint of the weights that `first_layer` was computed from."""
    order: int = dataclasses.field(metadata=STATIC)
    """The order of derivative that it was made for."""
    widths: tuple[tuple[int, int, int], ...] = dataclasses.field(metadata=STATIC)
    """For each part, its `narrowing.Widths`."""


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """In an ensemble every array has one more leading axis."""

    parts: tuple[Descriptor, ...]
    fitting: Fitting
    min_nbor_dist: Array
    min_distance: Array | None
    table_tolerance: Array | None
    """The `tol` that the knots were placed for."""
    source_key: Array | None
    """The key of its `Source`."""
    type_map: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    short_range: ShortRange | None = None
    narrowing: Narrowing | None = None
    """Only a prepared model has this."""

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self.min_nbor_dist.dtype

    @property
    def rcut(self) -> float:
        """The cutoff; for a hybrid, the largest."""
        return max(part.settings.rcut for part in self.parts)

    @property
    def is_tabulated(self) -> bool:
        """Whether tables stand in for the embedding networks."""
        return self.min_distance is not None

    @property
    def table_order(self) -> int | None:
        """The number of derivatives that the tables match, or None if there are none."""
        return next((part.table.order for part in self.parts if part.table is not None), None)

    @property
    def has_networks(self) -> bool:
        """False for a model from a compressed TensorFlow graph, which has only tables for its embedding networks."""
        return all(part.embedding is not None for part in self.parts)

    def dense(self) -> Self:
        """The same model on its networks, without tables. It raises unless the model `has_networks`."""
        require_networks(self, "dense")
        return without_tables(self)


def without_tables(model: M) -> M:
    parts = tuple(dataclasses.replace(part, table=None, type_pair_table=None, fingerprint=None) for part in model.parts)
    return dataclasses.replace(model, parts=parts, min_distance=None, table_tolerance=None, narrowing=None)


def require_networks(model: Model, action: str) -> None:
    if not model.has_networks:
        raise ValueError(
            f"{action} needs the embedding networks, but this model comes from a compressed TensorFlow graph, which "
            "holds only their tables. Use it as it is, or load the graph from before `dp compress`"
        )
