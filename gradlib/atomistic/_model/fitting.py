"""The fitting net: from an atom's features to its energy."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib._core.advice import spelled
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._runtime.tracing import STATIC


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Fitting:
    """An atom's energy is this function of its features, plus `offsets` of its type.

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
    """[3, types], in terms like `biases`. It changes no energy, and is kept for DeePMD-kit's trainer."""
    has_atom_ener: tuple[bool, ...] = dataclasses.field(metadata=STATIC)
    relative_to_vacuum: tuple[bool, ...] = dataclasses.field(metadata=STATIC)
    """By type: whether the network's value for features of zero is subtracted."""
    silent: tuple[bool, ...] = dataclasses.field(metadata=STATIC)
    """By type: whether the atom's energy is zero (`atom_exclude_types`)."""

    def __call__(
        self, features: Array, centres: Array, fparam: Array | None, aparam: Array | None, first_change: Any = None
    ) -> Array:
        """The energies of a block of atoms, less their offsets. They must be of one type if there are several nets."""
        network = self.networks[centres[0]]
        if self.has_last_bias:
            network = Networks((*network.layers[:-1], dataclasses.replace(network.layers[-1], b=None)))
        extras = [
            (jnp.atleast_2d(values).astype(features.dtype) - statistics[0]) * statistics[1]
            for values, statistics in self._inputs(fparam, aparam)
        ]

        def energy(x: Array, change: Any = None) -> Array:
            x = jnp.concatenate([x, *(jnp.broadcast_to(e, (len(x), e.shape[1])) for e in extras)], 1)
            return network(x, change)[:, 0]

        with jax.named_scope("fitting"):
            energies = energy(features, first_change)
            if any(self.relative_to_vacuum):
                vacuum = energy(jnp.zeros_like(features[:1] if aparam is None else features))
                energies -= jnp.where(jnp.asarray(self.relative_to_vacuum)[centres], vacuum, 0)
        return jnp.where(jnp.asarray(self.silent)[centres], 0, energies) if any(self.silent) else energies

    def _inputs(self, fparam: Array | None, aparam: Array | None) -> list[tuple[Array, Array]]:
        pairs = (fparam, self.fparam_statistics), (aparam, self.aparam_statistics)
        return [(x, jax.lax.stop_gradient(scaling)) for x, scaling in pairs if x is not None and scaling is not None]

    @property
    def has_last_bias(self) -> bool:
        """Whether `b` of the last layer merely adds to the energy. Some files keep the whole offset there."""
        last = self.networks.layers[-1]
        return last.b is not None and last.idt is None and last.activation == "none"

    def offset_terms(self, xp: Any = jnp) -> Any:
        """[terms, types], whose sum is the offsets. Between similar models, each cancels exactly even in float32."""
        biases = xp.asarray(jax.lax.stop_gradient(self.biases) if xp is jnp else self.biases)
        last = xp.asarray(self.networks.layers[-1].b)[:, 0] if self.has_last_bias else 0
        last = xp.where(np.array(self.relative_to_vacuum), 0, last).astype(biases.dtype)
        terms = xp.concatenate([biases.reshape(-1, len(last)), last[None]])
        return xp.where(np.array([self.silent]), 0, terms)

    def inner_offsets(self) -> Array:
        """[types]: all but `out_bias`. They belong to the networks' energy where that is blended with another."""
        terms = self.offset_terms()
        return terms[: self.biases.shape[1]].sum(0) + terms[-1]

    def offsets(self, dtype: Any, xp: Any = jnp) -> Any:
        """What each type of atom adds to its energy, summed in `dtype` by the array module `xp`."""
        return self.offset_terms(xp).astype(dtype).sum(0)

    @property
    def input_counts(self) -> dict[str, int]:
        """The numbers of "fparam" and of "aparam"."""
        statistics = {"fparam": self.fparam_statistics, "aparam": self.aparam_statistics}
        return {name: 0 if values is None else values.shape[-1] for name, values in statistics.items()}

    def checked_inputs(self, fparam: Any, aparam: Any, atoms: int, xp: Any = jnp) -> tuple[Any, Any]:
        """`fparam` as [fparams] and `aparam` as [atoms, aparams], each None if the model has no such input."""
        fparam = self.default_fparam if fparam is None else fparam
        return (
            _checked("fparam", fparam, self.fparam_statistics, (), xp),
            _checked("aparam", aparam, self.aparam_statistics, (atoms,), xp),
        )


def split_exactly(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Three arrays of `dtype`, stacked, whose sum in float64 is `values`."""
    terms = []
    for _ in range(3):
        terms.append(values.astype(dtype))
        values = values - terms[-1]
    return np.stack(terms)


def _checked(name: str, values: Any, statistics: Array | None, leading: tuple[int, ...], xp: Any) -> Any:
    if statistics is None:
        if values is not None and np.size(values):
            raise ValueError(f"{name} must be None, since this model takes none, but had shape {np.shape(values)}")
        return None
    count = statistics.shape[-1]
    shape = (*leading, count)
    if values is None:
        advice = f"; give {option}" if (option := spelled(name, ["X"] * count)) else ""
        raise ValueError(f"this model needs {name}, of shape {shape}, but none was given{advice}")
    try:
        values = xp.asarray(values, float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers of shape {shape}, but was {values!r}") from None
    if values.shape in (shape, (1, *shape), (math.prod(shape),)) or (count == 1 and values.shape == leading):
        values = values.reshape(shape)
    elif values.shape not in ((count,), ()) or values.size != count:
        raise ValueError(f"{name} must have shape {shape}, but had {values.shape}")
    if xp is np and not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, but held {values[~np.isfinite(values)][0]}")
    return xp.broadcast_to(values, shape)
