"""The loss of a batch and its gradient, computed on all devices. Each padded shape is compiled once."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradlib.atomistic._api.loading import AnyModel
from gradlib.atomistic._neighbors.layout import Blocks
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.atomistic._runtime.tuning import tuning
from gradlib.atomistic._training.batch import Batch, predict_frame
from gradlib.atomistic._training.padding import Padding, Shape
from gradlib.atomistic._training.trainer.loss import Loss, LossSums
from gradlib.atomistic._training.trainer.systems import Systems

_CALL_OVERHEAD = 64  # the fixed cost of a call, in atoms: it builds the tables and writes a whole gradient


class HessianRows(NamedTuple):
    """Some rows of each frame's Hessian."""

    atoms: Any
    """[frames, rows]"""
    labels: Any
    """[frames, rows, n, 3, 3]"""
    weights: Any
    """[frames, rows]: the factors that turn a sum of squared errors into a mean over the Hessian. 0 for padding."""


class Gradients:
    """Splits each batch into chunks of a fixed size, so that other batch sizes need no new compilation."""

    def __init__(self, loss: Loss, padding: Padding, systems: Systems, devices: Sequence[Any], rows: int) -> None:
        self._loss, self._padding, self._devices, self._rows = loss, padding, devices, rows
        self._replicated = NamedSharding(Mesh(np.array(devices), ("all",)), PartitionSpec())
        self._gradient = jax.jit(
            _gradient, static_argnums=(0, 1), in_shardings=self._replicated, out_shardings=self._replicated
        )
        self._shape_of = np.zeros(len(padding.frames), int)
        for i, shape in enumerate(padding.shapes):
            self._shape_of[shape.members] = i
        self._sizes = [_chunk_size(shape, systems, len(devices)) for shape in padding.shapes]

    def placed(self, tree: Any) -> Any:
        """A copy on every device. A step would compile again if its arguments were placed differently."""
        return jax.device_put(tree, self._replicated)

    def __call__(
        self, parameters: Any, model: AnyModel, prefactors: np.ndarray, frames: Sequence[int], seed: Sequence[int]
    ) -> tuple[LossSums, Any]:
        """The sums over the frames with these numbers, and the gradient of their loss. `seed` picks Hessian rows."""
        total, numbers, rng = None, np.array(frames), np.random.default_rng(seed)
        for i, (shape, size) in enumerate(zip(self._padding.shapes, self._sizes)):
            own, mesh = numbers[self._shape_of[numbers] == i], self._mesh(size)
            for start in range(0, len(own), size):
                members = own[start : start + size]
                batch = self._padding.batch(shape, members, size)
                rows = self._sampled_rows(members, batch, 1 if mesh is None else mesh.shape["atoms"], rng)
                found = self._gradient(self._loss, mesh, parameters, model, prefactors.astype(model.dtype), batch, rows)
                total = found if total is None else _sum(total, found)
        assert total is not None
        return total

    def _mesh(self, size: int) -> Mesh | None:
        """The devices split the frames evenly as far as possible. Devices with the same frame split its atoms."""
        count = len(self._devices)
        return Mesh(np.reshape(self._devices, (math.gcd(size, count), -1)), ("frames", "atoms")) if count > 1 else None

    def _sampled_rows(
        self, members: np.ndarray, batch: Batch, splits: int, rng: np.random.Generator
    ) -> HessianRows | None:
        hessians = [self._padding.frames[number].hessian for number in members]
        if all(hessian is None for hessian in hessians):
            return None
        (size, length), dtype = batch.is_atom.shape, batch.positions.dtype
        shape = size, -(-min(self._rows, length) // splits) * splits
        rows = HessianRows(np.zeros(shape, np.int32), np.zeros((*shape, length, 3, 3), dtype), np.zeros(shape, dtype))
        for i, hessian in enumerate(hessians):
            if hessian is not None:
                n = len(hessian) // 3
                count = min(self._rows, n)
                rows.atoms[i, :count] = atoms = rng.choice(n, count, replace=False)
                rows.labels[i, :count, :n] = hessian.reshape(n, 3, n, 3)[atoms].swapaxes(1, 2)
                rows.weights[i, :count] = 1 / (9 * n * count)
        return rows


def _chunk_size(shape: Shape, systems: Systems, devices: int) -> int:
    """The number of frames in a chunk that costs least on average, within a limit on the memory."""
    starts = [span.start for span in systems.spans]
    members = shape.members[shape.members < len(systems.frames)]  # the others are for validation
    own = np.unique(np.searchsorted(starts, members, "right") - 1)
    sizes = np.array([systems.mixed_size or systems.batch_sizes[system] for system in own], int)
    most = min(sizes.max(initial=1), max(1, devices * tuning().packed_together // shape.atoms))

    def cost(size: int) -> float:
        return systems.probabilities[own] @ -(-sizes // size) * (size * shape.atoms / devices + _CALL_OVERHEAD)

    return min(range(1, most + 1), key=cost)


@jax.jit
def _sum(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


@broadcasting
def _gradient(
    loss: Loss, mesh: Mesh | None, parameters: Any, model: AnyModel, prefactors: Array, batch: Batch, rows: Any
) -> tuple[LossSums, Any]:
    splits = 1 if mesh is None else mesh.shape["atoms"]  # the number of devices that split a frame's atoms

    def on_one_device(parameters: Any, model: AnyModel, prefactors: Array, batch: Batch, rows: Any) -> Any:
        def total(parameters: Any) -> tuple[Array, LossSums]:
            of_frame = functools.partial(_of_frame, loss, splits, model.with_parameters(parameters), prefactors)
            sums = jax.tree.map(lambda array: array.sum(0), jax.vmap(of_frame)(batch, rows))
            return sums.loss, sums

        gradient, sums = jax.grad(total, has_aux=True)(parameters)
        if mesh is None:
            return sums, gradient
        # Each of the devices that share a frame has its whole loss, so together they count it that many times.
        return jax.lax.psum((sums, jax.lax.pmean(gradient, "atoms")), "frames")

    if mesh is not None:
        whole, by_frame, by_row = PartitionSpec(), PartitionSpec("frames"), PartitionSpec("frames", "atoms")
        specs = whole, whole, whole, by_frame, by_row
        spread = jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
        return spread(parameters, model, prefactors, batch, rows)
    return on_one_device(parameters, model, prefactors, batch, rows)


def _of_frame(
    loss: Loss, splits: int, model: AnyModel, prefactors: Array, frame: Batch, rows: HessianRows | None
) -> LossSums:
    hessian = None
    if rows is not None:
        sums = _hessian_error(model, frame, rows), rows.weights.sum()
        squares, weight = sums if splits == 1 else jax.lax.psum(sums, "atoms")
        hessian = squares, weight > 0
    own, axis = (frame, None) if splits == 1 else (_own_atoms(frame, splits), "atoms")
    return loss.of_frame(prefactors, frame, predict_frame(own, model, axis), hessian)


def _hessian_error(model: Any, frame: Batch, rows: HessianRows) -> Array:
    inputs = {"fparam": frame.fparam, "aparam": frame.aparam}
    errors = model.hessian_rows(frame.positions, frame.cell, frame.neighbors, rows.atoms, **inputs) - rows.labels
    return ((errors**2).sum((1, 2, 3)) * rows.weights).sum()


def _own_atoms(frame: Batch, splits: int) -> Batch:
    """The frame with only this device's part of each block of atoms."""
    blocks, n = frame.neighbors.blocks, len(frame.positions)
    size = blocks.atoms.shape[1]
    places = jax.lax.axis_index("atoms") + splits * jnp.arange(-(-size // splits), dtype=jnp.int32)
    atoms, types, index, shifts = (array.at[:, places].get(mode="clip") for array in blocks)
    own = Blocks(jnp.where(places < size, atoms, n), types, jnp.where(places[:, None] < size, index, n), shifts)
    return dataclasses.replace(frame, neighbors=dataclasses.replace(frame.neighbors, blocks=own))
