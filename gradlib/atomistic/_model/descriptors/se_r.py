"""se_e2_r: distances alone, with a network for each type of neighbour or for each pair of types."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors import radial
from gradlib.atomistic._model.descriptors.base import Statistics, register
from gradlib.atomistic._model.descriptors.embedded import Embedded
from gradlib.atomistic._model.environment import Environment
from gradlib.atomistic.formats.dp.schemas import COMMON_OPTIONS, Schema
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SeR(Embedded):
    name = "se_r"
    schemas = (
        Schema(
            "se_r",
            ("se_e2_r",),
            COMMON_OPTIONS | {"type_one_side": True},
            input_options={"type_one_side": False},
            implied={"type_one_side": True},  # only DeePMD-kit's TensorFlow backend has two sides
            columns=1,
            torch_class="DescrptSeR",
        ),
    )

    def moments(self, slots: Environment, centres: Array) -> Array:
        settings = self.settings
        total = radial.over_blocks(self, radial.padded_input(self), slots.padded, centres)
        for segment in slots.segments:
            which = radial.network_of(settings, centres[0], segment.type)
            total += self.contract(which, segment.s, segment.taken[..., None].astype(total.dtype))[:, 0]
        if settings.tensorflow_rules and settings.exclude_types and settings.key_types == 1:  # the block holds zeros
            counts = jnp.asarray(settings.pair_matrix(settings.exclude_types) * settings.sel, total.dtype)[centres]
            total += radial.over_blocks(self, jnp.zeros_like(self.mean), counts, centres)
        return total[:, None] / (5 * settings.slot_count)

    def invariants(self, moments: Array) -> Array:
        return moments[:, 0]

    @property
    def is_sum_over_slots(self) -> bool:
        return True

    @property
    def keyed_by_centre(self) -> bool:
        return self.settings.key_types == 2

    @property
    def takes_pooled_slots(self) -> bool:
        return super().takes_pooled_slots or (self.table is not None and self.table_bases is None)

    def output_factors(self) -> np.ndarray:
        return np.ones((1, self.width))

    @classmethod
    def random_node(
        cls, schema: Schema, options: Node, type_map: list[str], data: Statistics, rng: np.random.Generator
    ) -> Tree:
        implied = schema.implied if len(type_map) == 1 else {}  # with one type, the two forms are the same model
        return super().random_node(dataclasses.replace(schema, implied=implied), options, type_map, data, rng)

    def write(self, node: Tree) -> None:
        super().write(node)
        node["type_one_side"] = not self.keyed_by_centre

    def beyond_deepmd(self) -> str:
        return super().beyond_deepmd() or "only a TensorFlow graph has a two-sided se_e2_r" * self.keyed_by_centre

    def excludes_unlike_graph(self) -> bool:
        return radial.excluded_padding_counts(self, np.ones(self.settings.type_count, bool))
