"""A model's energy offsets, refitted to labels that may have another zero of energy."""

import dataclasses
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from gradlib.atomistic._api.arguments import own_precision
from gradlib.atomistic._api.frame import Frame, checked_frames, structure_for
from gradlib.atomistic._engine import packing
from gradlib.atomistic._model.deep_model import DeepModel
from gradlib.atomistic._model.fitting_net import split_exactly
from gradlib.atomistic._neighbors.structure import blaming


def refitted(
    model: DeepModel, frames: Iterable[Frame], fixed_changes: Mapping[int, float] = {}, rcond: float | None = None
) -> DeepModel:
    """`model` with the smallest change of its offsets that fits the energies best. Some types' changes may be given."""
    frames, fitting, structures = checked_frames(frames), model.fitting, []
    for frame in frames:
        with blaming(frame.origin):
            structures.append(structure_for(frame, model))
    residuals = [frame.energy - found.energy for frame, found in zip(frames, packing.evaluate_many(model, structures))]
    counts = np.array([np.bincount(each.types, minlength=len(model.type_map)) for each in structures])
    change = fitted_energies(counts * ~np.array(fitting.atom_exclude_types), np.array(residuals), fixed_changes, rcond)

    def shifted(terms: np.ndarray, by: np.ndarray) -> np.ndarray:
        return split_exactly(np.asarray(terms, np.float64).sum(0) + by, model.dtype)

    own, shared = np.asarray(fitting.biases)  # a pair table switches `own` off at short range
    with own_precision(model):
        biases = jax.device_put(np.stack([own, shifted(shared, change)]))
        atom_ener = jax.device_put(shifted(np.asarray(fitting.atom_ener), change * fitting.has_atom_ener))
    return dataclasses.replace(model, fitting=dataclasses.replace(fitting, biases=biases, atom_ener=atom_ener))


def fitted_energies(
    counts: np.ndarray, energies: np.ndarray, fixed: Mapping[int, float], rcond: float | None
) -> np.ndarray:
    """The energy of each type that best explains the `energies` of frames with these `counts` [frames, types].

    If the compositions allow several solutions, this is the smallest one.
    """
    by_type = np.array([fixed.get(t, 0.0) for t in range(counts.shape[1])])
    if free := [t for t in range(counts.shape[1]) if t not in fixed]:
        by_type[free] = np.linalg.lstsq(counts[:, free], energies - counts @ by_type, rcond=rcond)[0]
    return by_type
