"""The fitting net: from an atom's features to its energy."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._runtime.tracing import STATIC, pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Fitting:
    """An atom's energy is this function of its features, plus the offset of its type.

    The offsets are large and the rest is small, so they are kept apart until they can be added in float64.
    """

    networks: Networks
    """One for each type, or one for all."""
    biases: Array
    """[2, 3, types]: `bias_atom_e` and `out_bias`, each as three terms whose sum is exact even in float32."""
    fparam_statistics: Array | None
    """[2, fparams]: the mean and the inverse of the deviation."""
    aparam_statistics: Array | None
    default_fparam: Array | None
    atom_ener: Array
    """[3, types], split into three terms like `biases`. It changes no energy, and is kept for DeePMD-kit's trainer."""
    has_atom_ener: tuple[bool, ...] = dataclasses.field(metadata=STATIC)
    relative_to_vacuum: tuple[bool, ...] = dataclasses.field(metadata=STATIC)
    """By type: whether the network's value for features of zero is subtracted."""
    atom_exclude_types: tuple[bool, ...] = dataclasses.field(metadata=STATIC)
    """By type: whether the atom's energy is zero."""

    def __call__(
        self, features: Array, centres: Array, fparam: Array | None, aparam: Array | None, first_change: Any = None
    ) -> Array:
        """The energies of a block, without offsets."""
        return self.outputs(features, centres, fparam, aparam, first_change)[:, 0]

    def outputs(
        self, features: Array, centres: Array, fparam: Array | None, aparam: Array | None, first_change: Any = None
    ) -> Array:
        """The net's outputs for a block: [atoms, outputs]. If each type has its own net, all must be of one type."""
        network = self.networks.picked(centres[0])
        if self.has_last_bias:
            network = Networks((*network.layers[:-1], dataclasses.replace(network.layers[-1], b=None)))
        extras = [
            (jnp.atleast_2d(values).astype(features.dtype) - statistics[0]) * statistics[1]
            for values, statistics in self._inputs(fparam, aparam)
        ]

        def of_features(x: Array, change: Any = None) -> Array:
            x = jnp.concatenate([x, *(jnp.broadcast_to(e, (len(x), e.shape[1])) for e in extras)], 1)
            return network(x, change)

        with jax.named_scope("fitting"):
            outputs = of_features(features, first_change)
            if any(self.relative_to_vacuum):
                vacuum = of_features(jnp.zeros_like(features[:1] if aparam is None else features))
                outputs -= jnp.where(jnp.asarray(self.relative_to_vacuum)[centres, None], vacuum, 0)
        return (
            jnp.where(jnp.asarray(self.atom_exclude_types)[centres, None], 0, outputs)
            if any(self.atom_exclude_types)
            else outputs
        )

    def _inputs(self, fparam: Array | None, aparam: Array | None) -> list[tuple[Array, Array]]:
        pairs = (fparam, self.fparam_statistics), (aparam, self.aparam_statistics)
        return [(x, jax.lax.stop_gradient(scaling)) for x, scaling in pairs if x is not None and scaling is not None]

    @property
    def has_last_bias(self) -> bool:
        """Whether `b` of the last layer merely adds to the energy. Some files keep the whole offset there."""
        last = self.networks.layers[-1]
        return last.b is not None and last.idt is None and last.activation == "none"

    def offset_terms(self, xp: Any = jnp) -> Any:
        """[terms, types], which add up to the offsets. Kept apart, two models' terms subtract exactly in float32."""
        biases = xp.asarray(jax.lax.stop_gradient(self.biases) if xp is jnp else self.biases)
        last = xp.asarray(self.networks.layers[-1].b)[:, 0] if self.has_last_bias else 0
        last = xp.where(np.array(self.relative_to_vacuum), 0, last).astype(biases.dtype)
        terms = xp.concatenate([biases.reshape(-1, len(last)), last[None]])
        return xp.where(np.array([self.atom_exclude_types]), 0, terms)

    def inner_offsets(self) -> Array:
        """[types]: the offsets without `out_bias`. A short-range table switches this part off with the networks."""
        terms = self.offset_terms()
        return terms[: self.biases.shape[1]].sum(0) + terms[-1]

    @property
    def input_counts(self) -> dict[str, int]:
        """The numbers of "fparam" and of "aparam"."""
        statistics = {"fparam": self.fparam_statistics, "aparam": self.aparam_statistics}
        return {name: 0 if values is None else values.shape[-1] for name, values in statistics.items()}


def split_exactly(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Three arrays of `dtype`, stacked, whose sum in float64 is `values`."""
    terms = []
    for _ in range(3):
        terms.append(values.astype(dtype))
        values = values - terms[-1]
    return np.stack(terms)
