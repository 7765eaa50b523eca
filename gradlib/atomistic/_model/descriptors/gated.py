"""The base of descriptors that have one embedding network, and tell types apart by a type embedding.

In "strip" mode the types' vectors go through a network of their own, which gates the embedding's outputs.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model import network_nodes
from gradlib.atomistic._model.descriptors.base import Context, Statistics
from gradlib.atomistic._model.descriptors.embedded import Embedded
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._runtime.tracing import STATIC
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.schemas import COMMON_OPTIONS, Schema
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node

GATED_OPTIONS = COMMON_OPTIONS | {"set_davg_zero": True, "tebd_dim": 8, "concat_output_tebd": True}
GATED_OPTIONS |= {"use_econf_tebd": False}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Gated(Embedded):
    type_embedding: Networks
    gate: Networks | None = None
    """DeePMD's `embeddings_strip`."""
    stored_gates: Array | None = None
    """The gate's values for each pair of types. A compressed graph stores these in place of the gate."""
    projection: Array | None = None
    """[M, `width`]. With narrow tables, this takes the gated sums to their coordinates."""
    smooth: bool = dataclasses.field(metadata=STATIC)
    concat_output_tebd: bool = dataclasses.field(metadata=STATIC)

    def with_centre(self, features: Array, centres: Array) -> Array:
        return jnp.concatenate([features, self.type_vectors()[centres]], -1) if self.concat_output_tebd else features

    @property
    def appended_size(self) -> int:
        return self.type_embedding.outputs * self.concat_output_tebd

    @property
    def is_stripped(self) -> bool:
        return self.gate is not None or self.stored_gates is not None

    @property
    def width(self) -> int:
        return super().width if self.projection is None else self.projection.shape[-1]

    def output_factors(self) -> np.ndarray | None:
        if not self.has_few_types or (gates := self.by_pair()) is None:  # the gates of many types fill all dimensions
            return None
        gates = np.asarray(gates)[:, : self.settings.type_count if self.smooth else None]  # the last is for padding
        return np.concatenate([np.ones((1, self.width)), gates.reshape(-1, self.width)])

    @property
    def has_gates(self) -> bool:
        return self.is_stripped

    @property
    def takes_table_bases(self) -> bool:
        return super().takes_table_bases and self.is_stripped

    def projected(self, sums: Array) -> Array:
        return sums if self.projection is None else jnp.matmul(sums, self.projection, precision="highest")

    def type_vectors(self) -> Array:
        return self.type_embedding[0](jnp.eye(self.settings.type_count, dtype=self.mean.dtype))

    def contract_gated(self, x: Array, weights: Array, switch: Array, gate: Array) -> Array:
        """`contract` with the factor 1 + switch * gate. All slots have one gate, which is taken out of the sum."""
        if not self.smooth:
            return self.contract(0, x, weights) * (1 + gate)
        both = self.contract(0, x, jnp.concatenate([weights, weights * switch[..., None]], axis=-1))
        plain, switched = jnp.split(both, 2, axis=-2)
        return plain + switched * gate

    def contract_pooled(self, x: Array, weights: Array, switch: Array, gates: Array) -> Array:
        """The same with `gates` [atoms, slots, M]."""
        return self.contract(0, x, weights, self.factors(switch, gates))

    def factors(self, switch: Array, gates: Array) -> Array:
        return 1 + (switch[..., None] * gates if self.smooth else gates)

    @classmethod
    def refuse_options(cls, node: Node, context: Context) -> None:
        node.refuse_if_set("use_econf_tebd")
        if input_mode(node) not in ("strip", "concat"):
            node.fail("tebd_input_mode", "'strip' or 'concat'")

    @staticmethod
    def read_gate(node: Node, common: Embedded) -> dict[str, Any]:
        """Reads all fields of this class except `smooth`."""
        own, types = node.child("type_embedding"), common.settings.type_count
        own.require_version(2)
        own.refuse_if_set("use_econf_tebd")
        vectors = network_nodes.read_networks([own.child("embedding")], types)
        fields = {"type_embedding": vectors, "concat_output_tebd": node.flag("concat_output_tebd", True)}
        if input_mode(node) == "concat":
            if node.integer("tebd_dim") != vectors.outputs:
                node.fail("tebd_dim", f"the type embedding's width, {vectors.outputs}")
            return fields
        stored = node.child("@variables").optional_array("stored_gates", (types, types + 1, common.width))
        if stored is not None:
            return fields | {"stored_gates": stored}
        gate = network_nodes.read_collection(node.child("embeddings_strip"), [()], types, sides(node) * vectors.outputs)
        if gate.outputs != common.width:
            raise ValueError(f"{node.name('embeddings_strip')} must have {common.width} outputs, like embeddings")
        return fields | {"gate": gate}

    @classmethod
    def random_node(
        cls, schema: Schema, options: Node, type_map: list[str], data: Statistics, rng: np.random.Generator
    ) -> Tree:
        node, width = super().random_node(schema, options, type_map, data, rng), options.integer("tebd_dim", minimum=1)
        layer = network_nodes.random_layer(len(type_map), width, "Linear", rng, bias=options.flag("use_tebd_bias"))
        gate = network_nodes.random_layers(options, width * sides(options), rng)
        nodes.add_type_embedding(node, [layer], gate if input_mode(options) == "strip" else None)
        return node

    def new_node(self, type_map: list[str], **more_options: Any) -> Tree:
        own = {"tebd_input_mode": "strip" if self.is_stripped else "concat", "tebd_dim": self.type_embedding.outputs}
        own["use_tebd_bias"] = self.type_embedding.layers[0].b is not None
        node = super().new_node(type_map, **own, **more_options)
        gate = None if self.gate is None else network_nodes.new_layers(self.gate)
        nodes.add_type_embedding(node, network_nodes.new_layers(self.type_embedding), gate)
        return node

    def write(self, node: Tree) -> None:
        super().write(node)
        if self.gate is not None:
            network_nodes.write_collection(node["embeddings_strip"], self.gate, [()], self.settings.type_count)
        if self.stored_gates is not None:
            node["@variables"]["stored_gates"] = self.stored_gates
        own = node["type_embedding"]
        own["embedding"] = network_nodes.written(own["embedding"], self.type_embedding, 0)

    def beyond_deepmd(self) -> str:
        is_compressed = self.stored_gates is not None
        return super().beyond_deepmd() or "it comes from a compressed graph, which lacks a network" * is_compressed


def input_mode(node: Node) -> str:
    return node.text("tebd_input_mode", "strip")


def sides(node: Node) -> int:
    """How many types' vectors a network takes."""
    return 1 if node.flag("type_one_side", False) else 2
