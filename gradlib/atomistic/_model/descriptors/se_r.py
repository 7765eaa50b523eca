"""se_e2_r: distances alone, with a network for each type of neighbour."""

import dataclasses

import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors import radial
from gradlib.atomistic._model.descriptors.base import Fold, register
from gradlib.atomistic._model.environment import Environment
from gradlib.atomistic.formats.schemas import COMMON_OPTIONS, Schema


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SeR(radial.Radial):
    name = "se_r"
    schemas = (
        Schema(
            "se_r",
            ("se_e2_r",),
            COMMON_OPTIONS | {"type_one_side": True},
            implied={"type_one_side": True},
            columns=1,
            torch_class="DescrptSeR",
        ),
    )

    def moments(self, slots: Environment, centres: Array) -> Array:
        total = radial.padding(self, slots, centres)[1]
        for segment in slots.segments:
            total += self.contract(segment.type, segment.s, segment.taken[..., None].astype(total.dtype))[:, 0]
        return total[:, None] / (5 * sum(self.settings.sel))

    def invariants(self, moments: Array) -> Array:
        return moments[:, 0]

    @property
    def takes_pooled_slots(self) -> bool:
        return self.table is not None

    def in_basis(self, basis: np.ndarray) -> tuple[np.ndarray, Fold]:
        return basis, lambda w: basis @ w

    def excludes_unlike_graph(self) -> bool:
        return radial.excluded_padding_counts(self, np.ones(self.settings.type_count, bool))
