"""se_atten and se_atten_v2 in strip mode, without attention layers: se_e2_a with one network and a gate."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors import radial
from gradlib.atomistic._model.descriptors.base import register
from gradlib.atomistic._model.descriptors.gated import GATED_OPTIONS, Gated
from gradlib.atomistic._model.environment import Environment
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._tracing import STATIC
from gradlib.atomistic.formats.schemas import Schema
from gradlib.atomistic.formats.tree import Tree
from gradlib.atomistic.formats.typed_nodes import Node

_SMOOTH = "smooth_type_embedding"
_OPTIONS = GATED_OPTIONS | {
    "axis_neuron": 4,
    "type_one_side": False,
    "use_tebd_bias": False,
    "attn": 128,
    "attn_layer": 2,
    "attn_dotr": True,
    "attn_mask": False,
    "scaling_factor": 1.0,
    "normalize": True,
    "temperature": None,
    "trainable_ln": True,
    "ln_eps": 1e-5,
}


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SeAtten(Gated, radial.Radial):
    name = "se_atten"
    schemas = (
        Schema(
            "dpa1",
            ("se_atten",),
            _OPTIONS | {"tebd_input_mode": "concat", _SMOOTH: False},
            input_options={"lmax": 1, "stripped_type_embedding": None},
            newest_version=4,
            torch_class="DescrptDPA1",
            torch_block="se_atten.",
        ),
        Schema(
            "se_atten_v2",
            options=_OPTIONS | {"set_davg_zero": False},
            input_options={"lmax": 1},
            newest_version=4,
            torch_class="DescrptSeAttenV2",
            torch_block="se_atten.",
        ),
    )

    axis_neuron: int = dataclasses.field(metadata=STATIC)
    type_one_side: bool = dataclasses.field(metadata=STATIC)

    def moments(self, slots: Environment, centres: Array) -> Array:
        types, terms = self.type_vectors(), []
        neighbor, centre = jnp.broadcast_arrays(types[None], types[:, None])
        gates = self.gate_of([neighbor] if self.type_one_side else [neighbor, centre])
        for segment in slots.segments:
            contract = self.contract_pooled if jnp.ndim(segment.type) else self.contract_gated
            terms.append(contract(segment.s, segment.rows, segment.switch, gates[centres[:, None], segment.type]))
        return radial.mean_over_slots(self, slots, centres, terms)

    def invariants(self, moments: Array) -> Array:
        return radial.with_axes(moments, self.axis_neuron)

    @property
    def size(self) -> int:
        return self.embedding.outputs * self.axis_neuron + self.appended_size

    @classmethod
    def refuse_options(cls, node: Node) -> None:
        if node.integer("attn_layer", 0) > 0:
            node.refuse("attn_layer", "attention layers cannot be tabulated, so it must be 0")
        if node.integer("lmax", 1) > 1:
            node.refuse("lmax", "it must be 1")
        super().refuse_options(node)

    @classmethod
    def read_fields(cls, node: Node, embedding: Networks, mean: np.ndarray) -> dict[str, Any]:
        one_side, smooth = node.flag("type_one_side"), node.text("type") == "se_atten_v2" or node.flag(_SMOOTH)
        if not smooth and mean.any():
            node.refuse(_SMOOTH, "with a davg that is not zero, the energy would depend on the atoms' order")
        own = {"axis_neuron": radial.read_axis_neuron(node, embedding), "type_one_side": one_side, "smooth": smooth}
        return own | cls.read_gate(node, embedding, len(mean), 1 if one_side else 2)

    def unlike_graph(self) -> str:
        return _SMOOTH if self.smooth else ""

    def new_node(self, type_map: list[str], **more_options: Any) -> Tree:
        return super().new_node(type_map, attn_layer=0, smooth_type_embedding=self.smooth, **more_options)
