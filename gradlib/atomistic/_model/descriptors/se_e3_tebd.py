"""se_e3_tebd in strip mode: angles, with one network and a gate for each pair of types of neighbour."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors import angular
from gradlib.atomistic._model.descriptors.base import Context, register
from gradlib.atomistic._model.descriptors.embedded import Embedded
from gradlib.atomistic._model.descriptors.gated import GATED_OPTIONS, Gated, input_mode
from gradlib.atomistic._model.environment import Environment
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.typed_nodes import Node


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SeE3Tebd(Gated):
    name = "se_e3_tebd"
    schemas = (
        Schema(
            "se_e3_tebd",
            options=GATED_OPTIONS | {"tebd_input_mode": "concat", "smooth": True},
            input_options={"use_tebd_bias": True},
            version=1,
            newest_version=2,
            has_spin_key=False,
            torch_class="DescrptSeTTebd",
            torch_block="se_ttebd.",
        ),
    )

    def features(self, slots: Environment, centres: Array) -> Array:
        gates = self.by_pair()
        total = jnp.zeros((len(centres), gates.shape[-1]), slots.padded.dtype)
        for a, b, q, weights, switches in angular.angles(self.settings, slots):
            if np.ndim(a):
                total += self.contract_pooled(q, weights, switches, gates[a, b])[:, 0]
            else:
                total += (1 if a == b else 2) * self.contract_gated(q, weights, switches, gates[a, b])[:, 0]
        return self.projected(total) / sum(self.settings.sel) ** 2

    def computed_by_pair(self) -> Array:
        """The gates, by the types of the two neighbours."""
        assert self.gate is not None
        types = self.type_vectors()
        gates = self.gate[0](jnp.concatenate(jnp.broadcast_arrays(types[:, None], types[None]), axis=-1))
        return (gates + gates.swapaxes(0, 1)) / 2  # q is symmetric

    @property
    def size(self) -> int:
        return self.width + self.appended_size

    def input_ranges(self, peak: Any, xp: Any) -> tuple[Any, Any]:
        return angular.ranges(peak, self.deviation)

    @classmethod
    def refuse_options(cls, node: Node, context: Context) -> None:
        node.refuse_if_set("stored_tables")
        if input_mode(node) != "strip":
            node.refuse("tebd_input_mode", "in se_e3_tebd it must be 'strip'")
        super().refuse_options(node, context)

    @classmethod
    def read_fields(cls, node: Node, common: Embedded, context: Context) -> dict[str, Any]:
        return {**cls.read_gate(node, common), "smooth": node.flag("smooth")}
