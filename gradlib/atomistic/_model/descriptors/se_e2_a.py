"""se_e2_a: distances and directions, with a network for each type of neighbour or each pair of types."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from gradlib.atomistic._model.bases import Basis, BasisChange, change_keeping_axes
from gradlib.atomistic._model.descriptors import radial
from gradlib.atomistic._model.descriptors.base import Context, register
from gradlib.atomistic._model.descriptors.embedded import Embedded
from gradlib.atomistic._model.environment import Environment
from gradlib.atomistic._neighbors.slots import Slots
from gradlib.atomistic._runtime.tracing import STATIC
from gradlib.atomistic.formats.dp.schemas import COMMON_OPTIONS, Schema
from gradlib.atomistic.formats.dp.typed_nodes import Node

_WIDEST_FUSED = 256  # a warp's registers hold no more


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SeE2A(Embedded):
    name = "se_e2_a"
    has_directions = True
    schemas = (
        Schema(
            "se_e2_a",
            ("se_e2_a", "se_a"),
            COMMON_OPTIONS | {"axis_neuron": 4, "type_one_side": False},
            torch_class="DescrptSeA",
            torch_block="sea.",
        ),
    )

    axis_neuron: int = dataclasses.field(metadata=STATIC)

    def moments(self, slots: Environment, centres: Array) -> Array:
        terms = [
            self.contract(radial.network_of(self.settings, centres[0], segment.type), segment.s, segment.rows)
            for segment in slots.segments
        ]
        s, first_row = radial.padded_input(self), np.eye(4, 1, dtype=self.mean.dtype)
        padding = s[centres, None] * radial.over_blocks(self, s, slots.padded, centres)
        return sum(terms, first_row * padding[:, None]) / self.settings.slot_count

    def invariants(self, moments: Array) -> Array:
        return radial.with_axes(moments, moments[..., : self.axis_neuron])

    @property
    def is_sum_over_slots(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return self.width * self.axis_neuron

    @property
    def takes_pooled_slots(self) -> bool:
        return super().takes_pooled_slots or (self.table is not None and self.table_bases is None)

    def output_factors(self) -> np.ndarray:
        return np.ones((1, self.width))

    @property
    def features_per_output(self) -> int:
        return self.axis_neuron

    def in_basis(self, basis: Basis) -> BasisChange:
        return change_keeping_axes(basis, self.axis_neuron)

    @property
    def fused_order(self) -> np.ndarray | None:
        return radial.fused_order(self, self.axis_neuron, _WIDEST_FUSED)

    def fused(self, slots: Slots, centres: Array) -> Array:
        from gradlib.atomistic._model.descriptors import se_e2_a_gpu

        return se_e2_a_gpu.features(self, self.axis_neuron, slots, centres)

    @property
    def keyed_by_centre(self) -> bool:
        return self.settings.key_types == 2

    @classmethod
    def read_fields(cls, node: Node, common: Embedded, context: Context) -> dict[str, Any]:
        return {"axis_neuron": radial.read_axis_neuron(node, common)}

    def excludes_unlike_graph(self) -> bool:
        return radial.excluded_padding_counts(self, np.asarray(self.mean) != 0)
