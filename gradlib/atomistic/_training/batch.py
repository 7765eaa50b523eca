"""A few frames in arrays of fixed shape, and a model's predictions and errors on them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradlib.atomistic._api import arguments
from gradlib.atomistic._api.atomic_model import AtomicModel, traceable
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._api.tensor_model import require_potential
from gradlib.atomistic._engine import traced
from gradlib.atomistic._neighbors.completing import verified
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._runtime.tracing import broadcasting, exportable, pytree


@exportable
class Labels(NamedTuple):
    """Energy, forces and virial: as labels, as predictions, or as the errors between them."""

    energy: Any
    forces: Any
    virial: Any


class TensorLabels(NamedTuple):
    """The labels of one frame for a tensor model. A label that the frame lacks is zero."""

    total: Any
    atomic: Any
    atom_weight: Any
    is_selected: Any
    """[n], false for padding and for a type that has no value."""
    has_total: Any
    has_atomic: Any


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Frames stacked on the first axis of every array, from `Batches`. A pytree: pass it to `jit` as an argument.

    Frames with fewer than n atoms are padded, and so is a batch with too few frames. The labels and the predictions
    of padding are zero.

    Attributes:
        positions: [frames, n, 3].
        cell: [frames, 3, 3].
        neighbors: the stacked lists, for these positions.
        fparam: [frames, fparams], or None if the model takes none.
        aparam: [frames, n, aparams], or None if the model takes none.
        labels: `energy` [frames], `forces` [frames, n, 3] and `virial` [frames, 3, 3]. The offsets of the model that
            the batches were made for are subtracted from the energy, so that float32 holds it well.
        has_virial: [frames], whether the frame came with a virial.
        is_atom: [frames, n], false for padding.
    """

    positions: Array
    cell: Array
    neighbors: Neighbors
    fparam: Array | None
    aparam: Array | None
    labels: Any
    has_virial: Array
    is_atom: Array
    baseline: Array
    """[frames, terms, types]: the terms of the offsets that were subtracted from the energies."""

    def predict(self, model: Potential) -> Labels:
        """The predictions, in the form of `labels`. Pure and differentiable. They are NaN where `model.energy` is."""
        return _predict(self, require_potential("a batch", model))

    def mean_squared_errors(self, model: Potential) -> Labels:
        """The terms of a loss: the errors of the energy per atom, the forces and the virial per atom.

        Padding does not count. A frame without a virial does not count in that term, which is 0 if no frame has one.
        """
        totals, counts = squared_errors(self, model)
        return Labels(*(total / jnp.maximum(count, 1) for total, count in zip(totals, counts)))


@jax.jit
def squared_errors(batch: Batch, model: Potential) -> tuple[Labels, Labels]:
    """The sums of the squared errors, and the number of terms in each sum."""
    errors, atoms = jax.vmap(frame_errors)(batch, batch.predict(model)), batch.is_atom.sum(1)
    totals = Labels(*((error**2).sum() for error in errors))
    return totals, Labels((atoms > 0).sum(), 3 * atoms.sum(), 9 * batch.has_virial.sum())


def frame_errors(frame: Batch, predicted: Labels) -> Labels:
    """The errors of one frame. Energy and virial are per atom, and a frame without a virial has no error in it."""
    energy, forces, virial = map(jnp.subtract, predicted, frame.labels)
    atoms = jnp.maximum(frame.is_atom.sum(), 1).astype(energy.dtype)
    return Labels(energy / atoms, forces, jnp.where(frame.has_virial, virial / atoms, 0))


@jax.jit
def _predict(batch: Batch, model: Potential) -> Labels:
    return jax.vmap(lambda frame: predict_frame(frame, model))(batch)


@broadcasting
def predict_frame(frame: Batch, model: AtomicModel, axis: str | None = None) -> Any:
    """`Labels`, or the atomic values of a tensor model.

    `frame` is a batch without its first axis. The devices along the mesh's `axis` each have some of its atoms.
    """
    inputs = arguments.for_traced(model.core, frame.positions, frame.cell, frame.neighbors, frame.fparam, frame.aparam)
    core, neighbors = traceable(model), verified(frame.neighbors, *inputs[:2])
    if core.kind != "energy":
        values = traced.atomic_values(core, inputs, neighbors)
        shifts = core.offsets(values.dtype, jnp).at[neighbors.types].get(mode="fill", fill_value=0)
        return values if axis is None else shifts + jax.lax.psum(values - shifts, axis)
    sums = traced.energy_forces_virial(core, inputs, neighbors)
    energy, forces, virial = sums if axis is None else jax.lax.psum(sums, axis)
    offsets = (core.offset_terms() - frame.baseline).sum(0)
    return Labels(energy + offsets.at[frame.neighbors.types].get(mode="fill", fill_value=0).sum(), forces, virial)
