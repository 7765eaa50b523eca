"""The `loss` section, and DeePMD-kit's loss of one frame."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradlib._core.averages import root_mean
from gradlib.atomistic._training.batch import Batch, frame_errors
from gradlib.atomistic._training.section import Section

_PREFACTORS = {"start": (0.02, 1000, 0, 0), "limit": (1, 1, 0, 0)}  # the defaults of an energy's terms


class LossSums(NamedTuple):
    """Sums over the frames of a batch."""

    loss: Any
    frames: Any
    squares: Any
    """For each term, the sum of the frames' mean squared errors. Those of a whole frame are per atom."""
    counts: Any
    """For each term, the number of frames that have the label."""

    def root_means(self) -> np.ndarray:
        """The root of the mean loss, and the RMSE of each term. It is NaN if no frame has the label."""
        return root_mean(np.append(self.loss, self.squares), np.append(self.frames, self.counts))


@dataclasses.dataclass(frozen=True)
class Loss:
    titles: ClassVar[dict[str, str]]
    """For each term, by DeePMD-kit's short name and in the order of the learning curve's columns."""

    start: tuple[float, ...]
    """The prefactor of each term at the first learning rate."""
    limit: tuple[float, ...]
    """The prefactor of each term at a rate of zero."""

    def has(self, term: str) -> bool:
        return any(name == term and any(ends) for name, *ends in zip(self.titles, self.start, self.limit))

    def prefactors(self, relative_rate: float) -> np.ndarray:
        return np.add(self.limit, np.subtract(self.start, self.limit) * relative_rate)

    def of_frame(self, prefactors: Array, frame: Batch, predicted: Any, hessian: Any) -> LossSums:
        """`hessian` is None, or a pair: the mean squared error of some rows, and whether the frame has that label."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class EnergyLoss(Loss):
    titles: ClassVar[dict[str, str]] = {
        "e": "energy error (eV/atom)",
        "f": "force error (eV/Å)",
        "h": "Hessian error (eV/Å²)",
        "v": "virial error (eV/atom)",
    }

    is_intensive: bool
    huber_deltas: tuple[float, ...] | None

    def of_frame(self, prefactors: Array, frame: Batch, predicted: Any, hessian: Any) -> LossSums:
        is_real, atoms = frame.is_atom.any(), jnp.maximum(frame.is_atom.sum(), 1).astype(prefactors.dtype)
        energy, forces, virial = frame_errors(frame, predicted)
        errors = [energy, forces, jnp.zeros_like(energy), virial]
        sizes: list[Any] = [1, 3 * atoms, 1, 9]
        squares = jnp.stack([(error**2).sum() / size for error, size in zip(errors, sizes)])
        if hessian is not None:
            squares = squares.at[list(self.titles).index("h")].set(hessian[0])
        if self.huber_deltas:
            each = zip(errors, sizes, self.huber_deltas)
            terms = jnp.stack([optax.huber_loss(error, delta=delta).sum() / size for error, size, delta in each])
        else:
            terms = (
                squares if self.is_intensive else squares * jnp.where(np.isin(list(self.titles), ["e", "v"]), atoms, 1)
            )
        used = np.flatnonzero([self.has(term) for term in self.titles])  # the other terms then need no gradient
        counts = jnp.stack([is_real, is_real, hessian is not None and hessian[1], frame.has_virial], dtype=jnp.int32)
        return LossSums((prefactors * terms)[used].sum(), counts[0], squares, counts)


@dataclasses.dataclass(frozen=True)
class TensorLoss(Loss):
    titles: ClassVar[dict[str, str]] = {"lc": "error of the atomic values", "gl": "error of the total, per atom"}

    uses_atom_weight: bool
    divides_by_atoms: bool
    """Whether the total's term is divided by the number of selected atoms. Only DeePMD-kit's TensorFlow does that."""

    def of_frame(self, prefactors: Array, frame: Batch, predicted: Any, hessian: Any) -> LossSums:
        labels, atoms = frame.labels, jnp.maximum(frame.labels.is_selected.sum(), 1).astype(prefactors.dtype)
        weights = jnp.where(labels.is_selected, labels.atom_weight if self.uses_atom_weight else 1, 0)
        by_atom = ((predicted - labels.atomic) ** 2).reshape(len(weights), -1).mean(1)
        errors = jnp.stack([(weights**2 * by_atom).sum() / atoms, ((predicted.sum(0) - labels.total) ** 2).mean()])
        has_label = jnp.stack([labels.has_atomic, labels.has_total], dtype=jnp.int32)
        local, total = errors * has_label
        loss = prefactors[0] * local + prefactors[1] * (total / atoms if self.divides_by_atoms else total)
        return LossSums(loss, frame.is_atom.any().astype(jnp.int32), jnp.stack([local, total / atoms**2]), has_label)


def checked_loss(section: Section, fitting: Section) -> Loss:
    """`fitting` is the section of the fitting net."""
    if not section.entries and fitting.text("type", "ener") != "ener":  # before version 2, these had no loss section
        section.entries.update(type="tensor", pref_atomic=1, pref=0)
    is_tensor = section.choice("type", "ener", "ener_hess", "tensor") == "tensor"
    loss = _tensor_loss(section, fitting) if is_tensor else _energy_loss(section)
    if not any(map(loss.has, loss.titles)):
        raise ValueError(f"{section.path} must have a prefactor above 0, but all were 0")
    return loss


def _tensor_loss(section: Section, fitting: Section) -> TensorLoss:
    """An input with `sel_type` was written for TensorFlow, since no other backend has that key."""
    prefactors = tuple(section.positive(key, or_zero=True) for key in ("pref_atomic", "pref"))
    return TensorLoss(prefactors, prefactors, section.flag("enable_atomic_weight", False), fitting.has("sel_type"))


def _energy_loss(section: Section) -> EnergyLoss:
    section.require_off(" ".join(f"{end}_pref_{term}" for end in _PREFACTORS for term in ("ae", "pf", "gf")))
    section.require_off("enable_atom_ener_coeff f_use_norm", relative_f=None, loss_func="mse")
    section.pass_over("use_default_pf numb_generalized_coord")
    start, limit = (
        tuple(section.positive(f"{end}_pref_{term}", default, or_zero=True) for term, default in zip("efhv", defaults))
        for end, defaults in _PREFACTORS.items()
    )
    given = section.get("huber_delta", 0.01)
    if len(deltas := given if isinstance(given, list) else [given] * 3) != 3:
        section.fail("huber_delta", "one number, or three: for energy, forces and virial")
    energy, forces, virial = (Section({"huber_delta": each}, section.path).positive("huber_delta") for each in deltas)
    huber_deltas = (energy, forces, 1.0, virial) if section.flag("use_huber", False) else None
    loss = EnergyLoss(start, limit, section.flag("intensive_ener_virial", False), huber_deltas)
    if loss.huber_deltas and loss.has("h"):
        section.refuse("use_huber", "as in DeePMD-kit, it does not go with Hessians")
    return loss
