"""se_e2_a: distances and directions, with a network for each type of neighbour or each pair of types."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors import radial
from gradlib.atomistic._model.descriptors.base import Descriptor, register
from gradlib.atomistic._model.environment import Environment
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._tracing import STATIC
from gradlib.atomistic.formats.schemas import COMMON_OPTIONS, Schema
from gradlib.atomistic.formats.typed_nodes import Node


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SeE2A(Descriptor):
    name = "se_e2_a"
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

    def features(self, slots: Environment, centres: Array) -> Array:
        terms = [
            self.contract(radial.network_of(self.settings, centres[0], segment.type), segment.s, segment.rows)
            for segment in slots.segments
        ]
        return radial.invariants(self, slots, centres, terms, self.axis_neuron)

    @property
    def size(self) -> int:
        return self.embedding.outputs * self.axis_neuron

    @property
    def keyed_by_centre(self) -> bool:
        return self.settings.key_types == 2

    @classmethod
    def read_fields(cls, node: Node, embedding: Networks, mean: np.ndarray) -> dict[str, Any]:
        return {"axis_neuron": radial.read_axis_neuron(node, embedding)}

    def unlike_graph(self) -> str:
        return ""

    def excludes_unlike_graph(self) -> bool:
        return radial.excluded_padding_counts(self, np.asarray(self.mean) != 0)
