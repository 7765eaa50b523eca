"""A model's offsets, fitted to labels: the energy of each type, or the shift of its polarisability's diagonal."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from gradlib.atomistic._api.arguments import own_precision
from gradlib.atomistic._api.frame import Frame, checked_frames, structure_for
from gradlib.atomistic._engine import packing
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._model.fitting_net import Fitting, split_exactly
from gradlib.atomistic._model.tensor_fitting import TensorFitting
from gradlib.atomistic._neighbors.structure import blaming


def refitted(
    model: DeepModel, frames: Iterable[Frame], fixed_changes: Mapping[int, float] = {}, rcond: float | None = None
) -> DeepModel:
    """`model` with the smallest change of its offsets that fits the labels best. Some types' changes may be given."""
    frames, fitting, structures = checked_frames(frames, model.kind), model.fitting, []
    if isinstance(fitting, TensorFitting) and not fitting.shift_diag:
        return model
    for frame in frames:
        with blaming(frame.origin):
            structures.append(structure_for(frame, model))
    types, values = [each.types for each in structures], packing.values_of_many(model, structures)
    change = fitted_offsets(fitting, frames, types, values, fixed_changes, rcond)

    def shifted(terms: np.ndarray, by: np.ndarray) -> np.ndarray:
        return split_exactly(np.asarray(terms, np.float64).sum(0) + by, model.dtype)

    own, shared = np.asarray(fitting.biases)  # a pair table switches `own` off at short range
    with own_precision(model):
        biases = jax.device_put(np.stack([own, shifted(shared, change)]))
        atom_ener = jax.device_put(shifted(np.asarray(fitting.atom_ener), change * fitting.has_atom_ener))
    return dataclasses.replace(model, fitting=dataclasses.replace(fitting, biases=biases, atom_ener=atom_ener))


def fitted_offsets(
    fitting: Fitting,
    frames: Sequence[Frame],
    types: Sequence[np.ndarray],
    values: Sequence[np.ndarray] | None,
    fixed: Mapping[int, float],
    rcond: float | None,
) -> np.ndarray:
    """The offset of each type that best explains the labels of `frames`, less the atomic `values` if there are any.

    `types` has the model's types of each frame's atoms. If there are several solutions, this is the smallest one.
    """
    weights = ~np.array(fitting.atom_exclude_types) * 1.0
    if isinstance(fitting, TensorFitting):
        weights *= np.asarray(fitting.scale) * fitting.shift_diag
    equations = [_equations(*each, len(weights)) for each in zip(frames, types, values or [np.zeros(1)] * len(frames))]
    counts, sums = (np.concatenate(side) for side in zip(*equations))
    counts = counts * weights
    by_type = np.array([fixed.get(t, 0.0) for t in range(counts.shape[1])])
    if free := [t for t in range(counts.shape[1]) if t not in fixed]:
        by_type[free] = np.linalg.lstsq(counts[:, free], sums - counts @ by_type, rcond=rcond)[0]
    return by_type


def _equations(frame: Frame, types: np.ndarray, values: np.ndarray, type_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of atoms of each type [rows, types], and what their offsets should add up to [rows]."""
    counts = np.bincount(types, minlength=type_count)
    if frame.kind != "polarizability":
        return counts[None], np.array([frame.energy - values.sum() if frame.kind == "energy" else 0])
    if frame.atomic is None:
        return counts[None], np.trace(frame.total - values.sum(0))[None] / 3
    return np.diag(counts), np.bincount(types, np.trace(frame.atomic - values, axis1=1, axis2=2) / 3, type_count)
