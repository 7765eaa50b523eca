"""What the descriptors share that have one embedding network, and tell types apart by a gate on its outputs."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradlib import tabulate
from gradlib.atomistic._model import network_nodes
from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.network import Networks, at_scalar
from gradlib.atomistic._neighbors.slots import Slots
from gradlib.atomistic._tracing import STATIC
from gradlib.atomistic.formats import nodes
from gradlib.atomistic.formats.schemas import COMMON_OPTIONS
from gradlib.atomistic.formats.tree import Tree
from gradlib.atomistic.formats.typed_nodes import Node

GATED_OPTIONS = COMMON_OPTIONS | {"set_davg_zero": True, "tebd_dim": 8, "concat_output_tebd": True}
GATED_OPTIONS |= {"use_econf_tebd": False}

_MOST_TYPES_IN_SEGMENTS = 3  # a gate for each slot costs more than one for each of so few segments


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Gated(Descriptor):
    type_embedding: Networks
    gate: Networks
    """DeePMD's `embeddings_strip`."""
    smooth: bool = dataclasses.field(metadata=STATIC)
    concat_output_tebd: bool = dataclasses.field(metadata=STATIC)

    def __call__(self, slots: Slots, centres: Array) -> Array:
        features = super().__call__(slots, centres)
        return jnp.concatenate([features, self.type_vectors()[centres]], -1) if self.concat_output_tebd else features

    @property
    def appended_size(self) -> int:
        return self.type_embedding.outputs * self.concat_output_tebd

    @property
    def takes_pooled_slots(self) -> bool:
        return self.settings.type_count > _MOST_TYPES_IN_SEGMENTS

    def type_vectors(self) -> Array:
        return self.type_embedding[0](jnp.eye(self.settings.type_count, dtype=self.mean.dtype))

    def gate_of(self, type_vectors: list[Array]) -> Array:
        return self.gate[0](jnp.concatenate(type_vectors, axis=-1))

    def contract_gated(self, x: Array, weights: Array, switch: Array, gate: Array) -> Array:
        """`contract` with the factor 1 + switch * gate. One gate serves all these slots, so it leaves the sum."""
        if not self.smooth:
            return self.contract(0, x, weights) * (1 + gate)
        both = self.contract(0, x, jnp.concatenate([weights, weights * switch[..., None]], axis=-1))
        plain, switched = jnp.split(both, 2, axis=-2)
        return plain + switched * gate

    def contract_pooled(self, x: Array, weights: Array, switch: Array, gates: Array) -> Array:
        """The same with `gates` [atoms, slots, M]."""
        factors = 1 + (switch[..., None] * gates if self.smooth else gates)
        if self.table is None:
            return jnp.einsum("akc,akm->acm", weights, at_scalar(self.embedding[0], x) * factors, precision="highest")
        return tabulate.contract(self.table, x, weights, gate=factors, which=0)

    @classmethod
    def refuse_options(cls, node: Node) -> None:
        node.refuse_if_set("use_econf_tebd")
        if node.text("tebd_input_mode", "strip") != "strip":
            node.refuse("tebd_input_mode", "only in 'strip' mode is the embedding's input one number")

    @staticmethod
    def read_gate(node: Node, embedding: Networks, types: int, sides: int) -> dict[str, Any]:
        """All fields but `smooth`, for a gate that takes the vectors of `sides` types."""
        own = node.child("type_embedding")
        own.require_version(2)
        own.refuse_if_set("use_econf_tebd")
        type_embedding = network_nodes.read_networks([own.child("embedding")], types)
        gate = network_nodes.read_collection(
            node.child("embeddings_strip"), [()], types, sides * type_embedding.outputs
        )
        if gate.outputs != embedding.outputs:
            raise ValueError(f"{node.name('embeddings_strip')} must have {embedding.outputs} outputs, like embeddings")
        appends = node.flag("concat_output_tebd", True)
        return {"type_embedding": type_embedding, "gate": gate, "concat_output_tebd": appends}

    def new_node(self, type_map: list[str], **more_options: Any) -> Tree:
        has_bias = self.type_embedding.layers[0].b is not None
        own = {"tebd_input_mode": "strip", "tebd_dim": self.type_embedding.outputs, "use_tebd_bias": has_bias}
        node = super().new_node(type_map, **own, **more_options)
        vectors, gate = (nodes.embedding_network(network_nodes.new_layers(n)) for n in (self.type_embedding, self.gate))
        nodes.add_type_embedding(node, vectors, nodes.collection([gate], 0, len(type_map)))
        return node

    def write(self, node: Tree) -> None:
        super().write(node)
        network_nodes.write_collection(node["embeddings_strip"], self.gate, [()], self.settings.type_count)
        own = node["type_embedding"]
        own["embedding"] = network_nodes.written(own["embedding"], self.type_embedding, 0)
