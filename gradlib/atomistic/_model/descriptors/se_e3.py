"""se_e3: angles, with a network for each pair of types of neighbour."""

import dataclasses
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors import angular
from gradlib.atomistic._model.descriptors.base import register
from gradlib.atomistic._model.descriptors.embedded import Embedded
from gradlib.atomistic._model.environment import Environment, Settings
from gradlib.atomistic.formats.dp.schemas import Schema


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SeE3(Embedded):
    name = "se_e3"
    schemas = (
        Schema(
            "se_e3",
            ("se_e3", "se_at", "se_a_3be", "se_t"),
            has_spin_key=False,
            torch_class="DescrptSeT",
            torch_block="seat.",
        ),
    )

    def features(self, slots: Environment, centres: Array) -> Array:
        sel, keys = self.settings.sel, self.network_keys(self.settings)
        total = jnp.zeros((len(centres), self.size), slots.padded.dtype)
        for a, b, q, weights, _ in angular.angles(self.settings, slots):
            total += self.contract(keys.index((a, b)), q, weights)[:, 0] / (sel[a] * sel[b])
        return total

    def output_factors(self) -> np.ndarray:
        return np.ones((1, self.width))

    @property
    def takes_table_bases(self) -> bool:
        return True

    @staticmethod
    def network_keys(settings: Settings) -> list[tuple[int, ...]]:
        return list(itertools.combinations_with_replacement(range(settings.type_count), 2))

    def input_ranges(self, peak: Any, xp: Any) -> tuple[Any, Any]:
        return angular.ranges(peak, self.deviation)
