"""A potential as a jax-md energy function. Only jax-md's conventions are used here, and none of its code."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradlib._core.arguments import is_traced, static_int
from gradlib.atomistic._api import arguments
from gradlib.atomistic._api.atomic_model import traceable
from gradlib.atomistic._api.potential import Pbc, Potential, Types
from gradlib.atomistic._api.tensor_model import require_potential
from gradlib.atomistic._engine import traced
from gradlib.atomistic._neighbors import updating
from gradlib.atomistic._neighbors.completing import verified
from gradlib.atomistic._neighbors.lattice import times
from gradlib.atomistic._neighbors.neighbor_list import Neighbors, as_floats, checked_geometry
from gradlib.atomistic._runtime.tracing import STATIC, pytree

# An integrator moves the atoms before it updates the list. If `update` searched only once the list was stale, the
# energy of that step would have had to search for itself already.
_EARLY = 0.9


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class NeighborList:
    """What jax-md passes around as `neighbor`. A pytree.

    Attributes:
        neighbors: the list itself, for `Potential.check`.
        box: the box that was given to `to_jax_md`, which is used unless a call gives another.
    """

    neighbors: Neighbors
    box: Array | None
    fractional_coordinates: bool = dataclasses.field(metadata=STATIC)

    @property
    def did_buffer_overflow(self) -> Array:
        """Whether neighbours were ever left out. If so, allocate a new list and go back to the last good state."""
        return self.neighbors.overflow

    def update(self, position: ArrayLike, *, box: ArrayLike | None = None, **unused: Any) -> "NeighborList":
        """The list for these positions and this box, of the same shape. It works inside `jit` and `scan`."""
        geometry = _geometry(position, self.box if box is None else box, self.fractional_coordinates)
        neighbors = updating.updated(self.neighbors, *checked_geometry(self.neighbors, *geometry), share=_EARLY)
        return dataclasses.replace(self, neighbors=neighbors)


class NeighborListFns(NamedTuple):
    """Like jax-md's own: `allocate(position, extra_capacity=0, box=...)` and `update(position, neighbor, box=...)`."""

    allocate: Callable[..., NeighborList]
    update: Callable[..., NeighborList]


def to_jax_md(
    model: Potential,
    types: Types,
    box: ArrayLike | None = None,
    *,
    fractional_coordinates: bool | None = None,
    pbc: Pbc = None,
    skin: float = 1.0,
    capacity: int | Sequence[int] | None = None,
    mesh: jax.sharding.Mesh | None = None,
) -> tuple[NeighborListFns, Callable[..., Array]]:
    """`(neighbor_fn, energy_fn)`, as jax-md's own potentials return them.

    `energy_fn(position, neighbor, box=..., perturbation=..., fparam=..., aparam=...)` is right for any positions and
    box: given a stale list, it updates a copy for itself. If neighbours do not fit in the list, the energy and its
    derivatives are NaN. It is a pytree that holds the model, so it can be an argument of a compiled function.

    Args:
        model: the potential. With masses in atomic mass units, the unit of time is 10.1805 fs.
        types: element symbols, or indices into the model's `type_map`.
        box: as in jax-md: a cube's edge, three edges, or a matrix with a lattice vector in each *column*. None for
            free space.
        fractional_coordinates: whether positions are fractions of the box. It must match the `shift_fn`: mind that
            `space.periodic_general` takes them by default. If it is not given they are in Å, and `allocate` refuses
            those that look like fractions. Forces are Cartesian either way.
        pbc: as for `Potential.neighbors`, and so are `skin` and `capacity`.
        mesh: devices to share the atoms among, as by `Neighbors.sharded`.
    """
    require_potential("jax-md", model, "model must be a Potential, as atomistic.load returns")
    default_box = None if box is None else jnp.array(_matrix("box", box))  # a copy, as it may share NumPy's memory

    def allocate(position: ArrayLike, extra_capacity: int = 0, *, box: Any = None, **unused: Any) -> NeighborList:
        box = default_box if box is None else _matrix("box", box)
        positions, cell = _geometry(position, box, bool(fractional_coordinates))
        if fractional_coordinates is None and box is not None and _look_fractional(np.asarray(positions)):
            raise ValueError(
                "the positions look like fractions of the box: pass fractional_coordinates=True to to_jax_md, or "
                "False if they are in Å"
            )
        build = functools.partial(model.neighbors, positions, types, cell, pbc=pbc, skin=skin)
        neighbors = build(capacity=capacity)
        if extra := static_int("extra_capacity", extra_capacity, minimum=0):
            neighbors = build(capacity=[slots + extra for slots in neighbors.capacity])
        neighbors = neighbors if mesh is None else neighbors.sharded(mesh)
        return NeighborList(neighbors, box if default_box is None else default_box, bool(fractional_coordinates))

    def update(position: ArrayLike, neighbor: NeighborList, **options: Any) -> NeighborList:
        return neighbor.update(position, **options)

    is_ready = model.is_prepared or is_traced(model) or model.core.ensemble_shape  # a traced model may be in training
    return NeighborListFns(allocate, update), jax.tree_util.Partial(_energy, model if is_ready else model.prepared())


def _energy(
    model: Potential,
    position: ArrayLike,
    neighbor: NeighborList,
    *,
    box: ArrayLike | None = None,
    new_box: ArrayLike | None = None,
    perturbation: ArrayLike | None = None,
    fparam: ArrayLike | None = None,
    aparam: ArrayLike | None = None,
    **unused: Any,  # integrators pass on their own keywords, such as kT
) -> Array:
    if not isinstance(neighbor, NeighborList):
        raise TypeError(f"neighbor must be the result of neighbor_fn.allocate, but was a {type(neighbor).__name__}")
    if new_box is not None and not neighbor.fractional_coordinates:
        raise ValueError("new_box needs fractional_coordinates; with Cartesian ones, pass perturbation")
    box = next((given for given in (new_box, box, neighbor.box) if given is not None), None)
    positions, cell = checked_geometry(neighbor.neighbors, *_geometry(position, box, neighbor.fractional_coordinates))
    if perturbation is not None:
        deformation = _matrix("perturbation", perturbation).T.astype(positions.dtype)
        positions, cell = times(positions, deformation), times(cell, deformation)

    neighbors = neighbor.neighbors.update(positions, cell)
    inputs = arguments.for_traced(model.core, positions, cell, neighbors, fparam, aparam)
    return traced.or_nan(
        traced.energy(traceable(model), inputs, verified(neighbors, *inputs[:2])), ~neighbors.overflow, inputs
    )


def _look_fractional(positions: np.ndarray) -> bool:
    """Whether the positions, read as Å, would all be near one unit cube, or far denser than any matter."""
    if len(positions) < 2:
        return False
    return bool((np.abs(positions - 0.5) <= 1).all() or len(positions) > np.prod(np.ptp(positions, axis=0) + 1))


def _geometry(position: Any, box: Any, fractional: bool) -> tuple[Array, Array | None]:
    """Cartesian positions and our cell."""
    position = as_floats(position)
    if position.ndim != 2 or position.shape[1] != 3:
        raise ValueError(f"position must have shape (n, 3), but had {position.shape}")
    cell = None if box is None else _matrix("box", box).T
    if not fractional:
        return position, cell
    if cell is None:
        raise ValueError("box must be given with fractional_coordinates, but was None")
    # In jax-md the derivative in a fractional position is the Cartesian one, so that its negative is the force.
    fixed = jax.lax.stop_gradient(position)
    return times(fixed, cell) + (position - fixed), cell


def _matrix(name: str, value: Any) -> Array:
    array = as_floats(value)
    if array.shape == (3, 3):
        return array
    if array.shape not in ((), (1,), (3,)):
        raise ValueError(f"{name} must be one number, three, or a 3 by 3 matrix, but had shape {array.shape}")
    return jnp.diag(jnp.broadcast_to(array, 3))
