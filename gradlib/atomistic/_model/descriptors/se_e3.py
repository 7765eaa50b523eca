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
        sel, numbers = np.maximum(self.settings.sel, 1), np.zeros((self.settings.type_count,) * 2, np.int32)
        for number, (a, b) in enumerate(self.network_keys(self.settings)):
            numbers[a, b] = numbers[b, a] = number
        total = jnp.zeros((len(centres), self.size), slots.padded.dtype)
        for a, b, q, weights, _ in angular.angles(self.settings, slots):
            # Pooled slots give each pair in both orders, but a pair of two types counts only once.
            divisors = np.outer(sel, sel) * (2 - np.eye(len(sel)) if np.ndim(a) else 1)
            which, scale = (jnp.asarray(table)[a, b] for table in (numbers, (1 / divisors).astype(total.dtype)))
            total += self.contract(which, q, weights * scale[..., None])[:, 0]
        return total

    def output_factors(self) -> np.ndarray:
        return np.ones((1, self.width))

    @staticmethod
    def network_keys(settings: Settings) -> list[tuple[int, ...]]:
        return list(itertools.combinations_with_replacement(range(settings.type_count), 2))

    def input_ranges(self, peak: Any, xp: Any) -> tuple[Any, Any]:
        return angular.ranges(peak, self.deviation)
