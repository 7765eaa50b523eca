"""A DeePMD model of dipoles or polarisabilities, as the engine sees it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._engine.protocol import LocalModel, Sites
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._model.site_energy import each_block, fitted
from gradlib.atomistic._model.tensor_fitting import TensorFitting
from gradlib.atomistic._neighbors.layout import Layout
from gradlib.atomistic._neighbors.slots import Slots
from gradlib.atomistic._runtime.tracing import pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DeepTensorModel(DeepModel):
    fitting: TensorFitting

    def __repr__(self) -> str:
        return f"{self.kind}, {super().__repr__()}"

    @property
    def kind(self) -> str:
        return self.fitting.kind

    @property
    def valueless_types(self) -> tuple[bool, ...]:
        return self.fitting.atom_exclude_types

    def atomic_values(self, layout: Layout, sites: Sites) -> Array:
        def of_block(arrays: tuple[Any, Any, Any], centres: Array) -> tuple[Array, Array]:
            features, directions = [], []
            for i, part in enumerate(self.parts):
                slots = layout.slots_of(i, Slots(*arrays, layout.segments))
                with jax.named_scope(part.name):
                    moments = part.moments(part.environment(slots, centres), centres)
                    features.append(part.with_centre(part.invariants(moments), centres))
                directions.append(moments[:, 1:4])
            return jnp.concatenate(features, -1), jnp.concatenate(directions, -1)

        features, directions = each_block(of_block, sites[:3], sites.types)
        return self.fitting.tensors(fitted(self.fitting.outputs, layout, sites, features), directions, sites.types)

    def pair_gradients(self, layout: Layout, sites: Sites) -> Sequence[Array]:
        """The fused GPU kernels give no directions, so they do not apply."""
        return LocalModel.pair_gradients(self, layout, sites)
