"""The record of a model, which everything below the public `Potential` works on."""

import dataclasses
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.fitting import Fitting
from gradlib.atomistic._model.short_range import ShortRange
from gradlib.atomistic._model.source import Source
from gradlib.atomistic._neighbors.layout import Needs
from gradlib.atomistic._runtime.forks import require_jax
from gradlib.atomistic._runtime.tracing import STATIC

M = TypeVar("M", bound="Model")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """In an ensemble every array has one more leading axis."""

    parts: tuple[Descriptor, ...]
    fitting: Fitting
    min_nbor_dist: Array
    min_distance: Array | None
    table_tolerance: Array | None
    """The `tol` that the knots were placed for."""
    source: Source
    type_map: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    short_range: ShortRange | None = None

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self.min_nbor_dist.dtype

    @property
    def rcut(self) -> float:
        """The cutoff; for a hybrid, the largest."""
        return max(part.settings.rcut for part in self.parts)

    @property
    def sel(self) -> tuple[int, ...]:
        """The number of neighbour slots, by type or in all, a hybrid's parts joined. 5000 where all count."""
        return sum((part.settings.sel for part in self.parts), ())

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
    parts = tuple(dataclasses.replace(part, table=None, pair_table=None) for part in model.parts)
    return dataclasses.replace(model, parts=parts, min_distance=None, table_tolerance=None)


def require_networks(model: Model, action: str) -> None:
    if not model.has_networks:
        raise ValueError(
            f"{action} needs the embedding networks, but this model comes from a compressed TensorFlow graph, which "
            "holds only their tables. Use it as it is, or load the graph from before `dp compress`"
        )


def is_ensemble(model: Model) -> bool:
    return model.min_nbor_dist.ndim > 0


def needs_of(model: Model) -> Needs:
    """What `model` asks of a neighbour list."""
    by_type = model.fitting.networks.count > 1 or any(part.keyed_by_centre for part in model.parts)
    every = [part.settings for part in model.parts]
    return Needs(model.type_map, tuple(s.rcut for s in every), tuple(s.sel for s in every), by_type, bulk(model))


def bulk(model: Model) -> int:
    return max(part.bulk for part in model.parts)


def own_precision(model: Model) -> Any:
    """A context in which a float64 model stays float64, whatever `jax_enable_x64` is."""
    require_jax()
    return jax.enable_x64(model.dtype == np.float64 or jax.dtypes.canonicalize_dtype(float) == np.float64)
