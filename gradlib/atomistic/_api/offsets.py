"""A model's energy offsets, refitted to labels that may have another zero of energy."""

import dataclasses
from collections.abc import Iterable
from typing import TypeVar

import jax
import numpy as np

from gradlib.atomistic._api.frame import Frame, checked_frames, parameters_of, structure_of
from gradlib.atomistic._engine import packing
from gradlib.atomistic._model.fitting import split_exactly
from gradlib.atomistic._model.model import Model, own_precision
from gradlib.atomistic._neighbors.structure import blaming

M = TypeVar("M", bound=Model)


def refitted(model: M, frames: Iterable[Frame]) -> M:
    """`model` with the smallest change of its offsets that fits the energies best."""
    frames, fitting, jobs = checked_frames(frames), model.fitting, []
    for frame in frames:
        with blaming(frame.origin):
            jobs.append((structure_of(frame, model.type_map), *parameters_of(frame, model)))
    residuals = [frame.energy - found.energy for frame, found in zip(frames, packing.evaluate_many(model, jobs))]
    counts = np.array([np.bincount(job[0].types, minlength=len(model.type_map)) for job in jobs])
    change = np.linalg.lstsq(counts * ~np.array(fitting.silent), residuals)[0]

    def shifted(terms: np.ndarray, by: np.ndarray) -> np.ndarray:
        return split_exactly(np.asarray(terms, np.float64).sum(0) + by, model.dtype)

    own, shared = np.asarray(fitting.biases)  # a pair table would fade the former out
    with own_precision(model):
        biases = jax.device_put(np.stack([own, shifted(shared, change)]))
        atom_ener = jax.device_put(shifted(np.asarray(fitting.atom_ener), change * fitting.has_atom_ener))
    return dataclasses.replace(model, fitting=dataclasses.replace(fitting, biases=biases, atom_ener=atom_ener))
