"""The `loss` section, and DeePMD-kit's loss of one frame."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradlib._core.averages import root_mean
from gradlib.atomistic._training.batch import Batch, Labels, frame_errors
from gradlib.atomistic._training.section import Section

TERMS = "efhv"
"""Energy, forces, Hessian and virial, in the order of the learning curve's columns."""

_PREFACTORS = {"start": (0.02, 1000, 0, 0), "limit": (1, 1, 0, 0)}  # the defaults, by term


class LossSums(NamedTuple):
    """Sums over the frames of a batch."""

    loss: Any
    squares: Any
    """For each term, the sum of the frames' mean squared errors. Energy and virial are per atom."""
    counts: Any
    """For each term, the number of frames that have the label."""

    def root_means(self) -> np.ndarray:
        """The root of the mean loss, and the RMSE of each term. It is NaN if no frame has the label."""
        return root_mean(np.append(self.loss, self.squares), np.append(self.counts[0], self.counts))


@dataclasses.dataclass(frozen=True)
class Loss:
    start: tuple[float, ...]
    """The prefactor of each term at the first learning rate."""
    limit: tuple[float, ...]
    """The prefactor of each term at a rate of zero."""
    is_intensive: bool
    huber_deltas: tuple[float, ...] | None

    def has(self, term: str) -> bool:
        return bool(self.start[TERMS.index(term)] or self.limit[TERMS.index(term)])

    def prefactors(self, relative_rate: float) -> np.ndarray:
        return np.add(self.limit, np.subtract(self.start, self.limit) * relative_rate)

    def of_frame(self, prefactors: Array, frame: Batch, predicted: Labels, hessian: Any) -> LossSums:
        """`hessian` is None, or a pair: the mean squared error of some rows, and whether the frame has that label."""
        is_real, atoms = frame.is_atom.any(), jnp.maximum(frame.is_atom.sum(), 1).astype(prefactors.dtype)
        energy, forces, virial = frame_errors(frame, predicted)
        errors = [energy, forces, jnp.zeros_like(energy), virial]
        sizes: list[Any] = [1, 3 * atoms, 1, 9]
        squares = jnp.stack([(error**2).sum() / size for error, size in zip(errors, sizes)])
        if hessian is not None:
            squares = squares.at[TERMS.index("h")].set(hessian[0])
        if self.huber_deltas:
            each = zip(errors, sizes, self.huber_deltas)
            terms = jnp.stack([optax.huber_loss(error, delta=delta).sum() / size for error, size, delta in each])
        else:
            terms = squares if self.is_intensive else squares * jnp.where(np.isin(list(TERMS), ["e", "v"]), atoms, 1)
        used = np.flatnonzero([self.has(term) for term in TERMS])  # the other terms then need no gradient
        counts = jnp.stack([is_real, is_real, hessian is not None and hessian[1], frame.has_virial], dtype=jnp.int32)
        return LossSums((prefactors * terms)[used].sum(), squares, counts)


def checked_loss(section: Section) -> Loss:
    section.choice("type", "ener", "ener_hess")
    section.require_off(" ".join(f"{end}_pref_{term}" for end in _PREFACTORS for term in ("ae", "pf", "gf")))
    section.require_off("enable_atom_ener_coeff f_use_norm", relative_f=None, loss_func="mse")
    section.pass_over("use_default_pf numb_generalized_coord")
    start, limit = (
        tuple(section.positive(f"{end}_pref_{term}", default, or_zero=True) for term, default in zip(TERMS, defaults))
        for end, defaults in _PREFACTORS.items()
    )
    given = section.get("huber_delta", 0.01)
    if len(deltas := given if isinstance(given, list) else [given] * 3) != 3:
        section.fail("huber_delta", "one number, or three: for energy, forces and virial")
    energy, forces, virial = (Section({"huber_delta": each}, section.path).positive("huber_delta") for each in deltas)
    huber_deltas = (energy, forces, 1.0, virial) if section.flag("use_huber", False) else None
    loss = Loss(start, limit, section.flag("intensive_ener_virial", False), huber_deltas)
    if not any(map(loss.has, TERMS)):
        raise ValueError(f"{section.path} must have a prefactor above 0, but all were 0")
    if loss.huber_deltas and loss.has("h"):
        section.refuse("use_huber", "as in DeePMD-kit, it does not go with Hessians")
    return loss
