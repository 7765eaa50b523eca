"""A DeePMD model as the engine sees it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine.protocol import HessianFactors, LocalModel, Sites, Variant
from gradlib.atomistic._model import fused_gradients, prepared, source, table_checks, tables
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.reduced_layer import ReducedLayer, Use
from gradlib.atomistic._model.site_energy import site_energies, site_features
from gradlib.atomistic._model.site_hessian import has_factors, hessian_factors, site_hessian
from gradlib.atomistic._neighbors.layout import Layout, ListSpec
from gradlib.atomistic._runtime.tracing import pytree

_ON_TANGENTS = (
    "where the tables of this compressed graph end. It follows their tangents there, which is not what it was trained "
    "to give"
)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DeepModel(Model, LocalModel):
    """It adds no fields to `Model`. `LocalModel` describes the methods."""

    def __repr__(self) -> str:
        kinds, sel = " + ".join(part.name for part in self.parts), [n for part in self.parts for n in part.settings.sel]
        dtype, shape = (
            getattr(self.min_nbor_dist, name, None) for name in ("dtype", "shape")
        )  # or it is a tree of axes
        form = ("tabulated" if self.is_tabulated else "dense") + (f", ensemble of {shape[0]}" if shape else "")
        return f"{kinds}, type_map={list(self.type_map)}, rcut={self.rcut:g}, sel={sel}, dtype={dtype}, {form}"

    def __getstate__(self) -> dict[str, Any]:
        keys = np.asarray(self.source_key).reshape(-1, 4)
        return super().__getstate__() | {"sources": list(map(source.recalled, keys))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for each in state.pop("sources"):
            source.remembered(each)
        super().__setstate__(state)

    @functools.cached_property
    def list_spec(self) -> ListSpec:
        every = [part.settings for part in self.parts]
        unseen = [{(min(pair), max(pair)) for pair in each.exclude_types + each.pair_exclude_types} for each in every]
        return ListSpec(
            self.type_map,
            tuple(settings.rcut for settings in every),
            tuple(settings.sel for settings in every),
            self.fitting.networks.count > 1 or any(part.keyed_by_centre for part in self.parts),
            max(part.scratch_factor for part in self.parts),
            every[0].pair_exclude_types,
            tuple(sorted(set.intersection(*unseen))),
            0.0 if self.short_range is None else self.short_range.start,
        )

    def atomic_values(self, layout: Layout, sites: Sites) -> Array:
        return site_energies(self, layout, sites)

    def offset_terms(self, xp: Any = jnp) -> Any:
        return self.fitting.offset_terms(xp)

    def features(self, layout: Layout, sites: Sites) -> Array:
        return site_features(self, layout, sites)

    @property
    def feature_count(self) -> int:
        return sum(part.size for part in self.parts)

    def pair_gradients(self, layout: Layout, sites: Sites) -> Sequence[Array]:
        return fused_gradients.on_best_kernels(self, layout, sites)

    def site_hessian(self, layout: Layout, sites: Sites) -> Callable[[Array], Array]:
        if self.fitting.networks.layers[0].skip:  # the short cut needs all features to go through the first layer
            return super().site_hessian(layout, sites)
        return site_hessian(self, layout, sites)

    @property
    def has_quick_site_hessian(self) -> bool:
        return True

    def hessian_factors(self, layout: Layout, sites: Sites) -> HessianFactors:
        return hessian_factors(self, layout, sites)

    @property
    def has_hessian_factors(self) -> bool:
        return has_factors(self)

    @property
    def extrapolation_warning(self) -> str:  # type: ignore[override]
        return "" if self.has_networks else _ON_TANGENTS

    @property
    def has_noise(self) -> bool:
        return isinstance(first := self.fitting.networks.layers[0], ReducedLayer) and Use.FLOAT32 in first.uses

    def host_variants(self, order: int) -> Sequence[Variant]:
        return prepared.host_variants(self, order)

    def traced_variants(self, order: int) -> Sequence[Self]:
        return prepared.traced_variants(self, order)

    def prepared(self, order: int) -> Self:
        return prepared.prepared(self, order)

    def is_consistent(self) -> Any:
        return table_checks.is_up_to_date(self.parts, jnp)

    @property
    def runs_on_tables(self) -> bool:
        return self.is_tabulated

    @property
    def takes_pooled_slots(self) -> bool:
        return all(part.takes_pooled_slots for part in self.parts)

    @property
    def is_isotropic(self) -> bool:
        return all(part.is_isotropic for part in self.parts)

    @property
    def ensemble_shape(self) -> tuple[int, ...]:
        return np.shape(self.min_nbor_dist)

    @property
    def parameters(self) -> dict[str, Any]:
        parts = [{name: networks.weights for name, networks in part.networks.items()} for part in self.parts]
        return {"descriptor": parts, "fitting": self.fitting.networks.weights}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        parts = tuple(part.with_weights(weights) for part, weights in zip(self.parts, parameters["descriptor"]))
        fitting = dataclasses.replace(self.fitting, networks=self.fitting.networks.with_weights(parameters["fitting"]))
        model = dataclasses.replace(self, parts=parts, fitting=fitting)
        return tables.reusing_knots(model, self) if self.is_tabulated else model

    @property
    def input_counts(self) -> dict[str, int]:
        return self.fitting.input_counts

    @property
    def default_fparam(self) -> Array | None:
        return self.fitting.default_fparam
