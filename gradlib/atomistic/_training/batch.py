"""A few frames in arrays of fixed shape, and a model's predictions and errors on them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._engine import energy
from gradlib.atomistic._model.environment import spans
from gradlib.atomistic._model.fitting import Fitting
from gradlib.atomistic._model.network import STATIC
from gradlib.atomistic._neighbors.neighbor_list import Neighbors
from gradlib.atomistic._potential import Potential


class Labels(NamedTuple):
    """Energy, forces and virial: as labels, as predictions, or as the errors between them."""

    energy: Any
    forces: Any
    virial: Any


@jax.tree_util.register_dataclass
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
        aparam: [frames, n, aparams], or None likewise.
        labels: `energy` [frames], `forces` [frames, n, 3] and `virial` [frames, 3, 3]. The energy is less the offsets
            of the model that the batches were made for, so float32 holds it well.
        has_virial: [frames], whether the frame came with a virial.
        is_atom: [frames, n], false for padding.
    """

    positions: Array
    cell: Array
    neighbors: Neighbors
    fparam: Array | None
    aparam: Array | None
    labels: Labels
    has_virial: Array
    is_atom: Array
    baseline: Array
    """[frames, terms, types]: the terms of the offsets that were taken from the energies."""
    blocks_by_type: tuple[int, ...] | None = dataclasses.field(metadata=STATIC)
    """How many blocks of atoms each type has, one type after the other, if that is the same in every frame."""

    def predict(self, model: Potential) -> Labels:
        """What `model` gives for each frame, in the form of `labels`. Pure, and differentiable in the model."""
        return _predict(self, model)

    def mean_squared_errors(self, model: Potential) -> Labels:
        """Of the energy per atom, the force components, and the virial components per atom: the terms of a loss.

        Padding does not count, nor do frames without a virial in that term. The mean of nothing is 0.
        """
        totals, counts = squared_errors(self, model)
        return Labels(*(total / jnp.maximum(count, 1) for total, count in zip(totals, counts)))


def offset_terms(fitting: Fitting, xp: Any = jnp) -> Any:
    """[terms, types], whose sum is the offsets. Between similar models, each term cancels exactly even in float32."""
    biases = xp.asarray(jax.lax.stop_gradient(fitting.biases) if xp is jnp else fitting.biases)
    last = 0 if fitting.last_bias is None else xp.asarray(fitting.networks.layers[-1].b)[:, 0]
    last = xp.where(np.array(fitting.relative_to_vacuum), 0, last).astype(biases.dtype)
    return xp.where(np.array(fitting.silent), 0, xp.concatenate([biases.reshape(-1, len(last)), last[None]]))


@jax.jit
def squared_errors(batch: Batch, model: Potential) -> tuple[Labels, Labels]:
    """The sums behind `mean_squared_errors`, and the number of terms in each."""
    errors = jax.tree.map(jnp.subtract, batch.predict(model), batch.labels)
    atoms = batch.is_atom.sum(1)
    share = 1 / jnp.maximum(atoms, 1).astype(errors.energy.dtype)
    virial = errors.virial * jnp.where(batch.has_virial, share, 0)[:, None, None]
    totals = Labels(((errors.energy * share) ** 2).sum(), (errors.forces**2).sum(), (virial**2).sum())
    return totals, Labels((atoms > 0).sum(), 3 * atoms.sum(), 9 * batch.has_virial.sum())


@jax.jit
def _predict(batch: Batch, model: Potential) -> Labels:
    return jax.vmap(lambda frame: _predict_frame(frame, model))(batch)


def _predict_frame(frame: Batch, model: Potential) -> Labels:
    inputs = model._inputs(frame.positions, frame.cell, frame.neighbors)
    positions, cell, blocks = inputs.positions, inputs.cell, frame.neighbors.blocks
    fparam, aparam = model.fitting.checked_inputs(frame.fparam, frame.aparam, len(positions))
    inputs = inputs._replace(fparam=fparam, aparam=aparam)
    if frame.blocks_by_type is None:
        found = energy.gradients(model, frame.neighbors.layout, inputs, blocks)
    else:
        found = _gradients_by_type(model, frame.neighbors, frame.blocks_by_type, inputs)
    offsets = (offset_terms(model.fitting) - frame.baseline).sum(0)
    total = jnp.where(blocks.atoms < len(positions), found.energies + offsets[blocks.types], 0).sum()
    pairs = (positions, found.positions), (cell, found.cell)
    return Labels(total, -found.positions, -sum(jnp.matmul(x.T, slope, precision="highest") for x, slope in pairs))


def _gradients_by_type(
    model: Potential, neighbors: Neighbors, blocks_by_type: tuple[int, ...], inputs: energy.Inputs
) -> energy.Gradients:
    """`energy.gradients`, with one call of each fitting net where that would copy its weights for every block."""
    blocks = neighbors.blocks

    def energies(positions: Array, cell: Array) -> Array:
        describe = functools.partial(energy.site_features, model, neighbors.layout)
        features = energy.map_blocks(model, describe, inputs._replace(positions=positions, cell=cell), blocks)
        found = []
        for t, span in enumerate(spans(blocks_by_type)):
            if len(atoms := blocks.atoms[span].ravel()):
                aparam = None if inputs.aparam is None else inputs.aparam.at[atoms].get(mode="clip")
                centres: Any = np.full(len(atoms), t)
                found.append(model.fitting(features[span].reshape(len(atoms), -1), centres, inputs.fparam, aparam))
        return jnp.concatenate(found).reshape(blocks.atoms.shape)

    values, pull = jax.vjp(energies, inputs.positions, inputs.cell)
    return energy.Gradients(values, *pull(jnp.ones_like(values)))
