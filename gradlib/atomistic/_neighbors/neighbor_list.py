"""The public neighbour list. It checks its arguments, and calls what is below."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from gradlib._core.arguments import is_traced
from gradlib.atomistic._neighbors import sharding, staleness, updating
from gradlib.atomistic._neighbors.edges import Edges, edges
from gradlib.atomistic._neighbors.layout import ListSpec
from gradlib.atomistic._neighbors.record import ListRecord
from gradlib.atomistic._runtime.tracing import pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Neighbors(ListRecord):
    """A neighbour list of fixed shape, from `Potential.neighbors` or `neighbor_list`. A pytree, with the atoms' types.

    Attributes:
        types: [n], indices into the model's `type_map`.
        positions: [n, 3], where the atoms were at the last search, carried along by any strain and wrapping since.
        cell: [3, 3], the cell that the list is for, with zeros for open axes.
        stretch: a factor below which the strain since the last search has shortened no distance.
        overflow: whether a neighbour within the cutoff plus the skin was ever left out for lack of `capacity`.
        skin: how far beyond the cutoff the list reaches, in Å.
        pbc: which axes are periodic.
        sharding: how the atoms are shared among devices, or None.
    """

    @property
    def capacity(self) -> tuple[int, ...]:
        """The slots for each type, a hybrid's parts joined. Pass it on to get lists that stack with this one."""
        return sum(self.layout.widths, ())

    def is_stale(self, positions: Any, cell: Any) -> Array:
        """Whether the cell has changed, or an atom has moved by over half of the skin that is left. True for NaN."""
        return ~staleness.is_fresh(self, *checked_geometry(self, positions, cell))

    def update(self, positions: ArrayLike, cell: ArrayLike | None = None) -> "Neighbors":
        """The list for these positions and this cell, of the same shape. It works inside `jit`, `scan` and `vmap`.

        A list that is not stale comes back as it is. Wrapped atoms and a small strain are followed without a search.
        If neighbours do not fit, those in the skin go first, and `overflow` is set and stays set: make a new list with
        `Potential.neighbors`. With NaN in the arguments the list stays stale. No gradient flows through a list.
        """
        return updating.updated(self, *checked_geometry(self, positions, cell))

    def edges(self, positions: ArrayLike, cell: ArrayLike | None = None) -> Edges:
        """The pairs as a flat list of fixed length. It is pure, and the vectors are differentiable in both arguments.

        If the list may lack a pair within the cutoff, all vectors and their derivatives are NaN, and no edge is masked.
        """
        return edges(self, *checked_geometry(self, positions, cell))

    def sharded(self, mesh: Mesh, axis_name: str | Sequence[str] | None = None) -> "Neighbors":
        """The same list, with its atoms shared among the devices of `mesh`.

        `energy` and its derivatives, `descriptor`, `check` and `update` then run on all of those devices at once.

        Args:
            mesh: its axes may be Auto or Explicit, and it may span processes, each of which passes the same list.
            axis_name: the axis or axes to share the atoms along. The default is all of them.
        """
        _require_single(self)
        return sharding.sharded(self, mesh, axis_name)


def checked_geometry(neighbors: Neighbors, positions: Any, cell: Any) -> tuple[Array, Array]:
    """`positions` and `cell` as float arrays that fit the list, with zeros for the vectors of open axes."""
    _require_single(neighbors)
    positions, shape, pbc = sharding.replicated(as_floats(positions)), neighbors.positions.shape, neighbors.pbc
    if positions.shape != shape:
        raise ValueError(f"positions must have shape {shape}, as in the neighbour list, but had {positions.shape}")
    if not any(pbc):
        return positions, jnp.full((3, 3), _open_cell(neighbors, cell), positions.dtype)
    if cell is None:
        raise ValueError("cell must be given, since the neighbour list is periodic, but was None")
    cell = as_floats(cell)
    if cell.shape != (3, 3):
        raise ValueError(f"cell must have shape (3, 3), but had {cell.shape}")
    return positions, cell if all(pbc) else jnp.where(np.array(pbc)[:, None], cell, 0)


def require_fit(spec: ListSpec, neighbors: Neighbors) -> None:
    """Raises unless `neighbors` is a list that a model with this `spec` can use."""
    if not isinstance(neighbors, Neighbors):
        raise TypeError(f"neighbors must be the result of model.neighbors, but was a {type(neighbors).__name__}")
    theirs = neighbors.layout
    if (theirs.type_map, theirs.cutoffs) != (spec.type_map, spec.cutoffs):
        raise ValueError(
            f"neighbors must be built for type_map {spec.type_map} and cutoffs {spec.cutoffs}, but were built by "
            f"another model, for {theirs.type_map} and {theirs.cutoffs}"
        )
    if spec.one_type_per_block and not theirs.one_type_per_block:
        raise ValueError("neighbors must have their atoms sorted by type, but were built by another kind of model")


def as_floats(values: Any) -> Array:
    array = jnp.asarray(values if isinstance(values, Array | list | tuple) else np.asarray(values))
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _open_cell(neighbors: Neighbors, cell: Any) -> Any:
    """0, or NaN for a cell that the user must mean to be periodic, if it is traced and so cannot be refused."""
    if cell is None:
        return 0
    if is_traced((cell, neighbors.assumed_open)):
        return jnp.where(neighbors.assumed_open & (as_floats(cell) != 0).any(), jnp.nan, 0)
    if np.any(cell) and neighbors.assumed_open:
        raise ValueError(
            "cell must be None, since the neighbour list was built with no cell or box and is not periodic; "
            "give the cell when building the list, or give pbc=False there to have it ignored"
        )
    return 0


def _require_single(neighbors: Neighbors) -> None:
    if neighbors.types.ndim != 1:
        raise ValueError("neighbors must be one list, but was a stack of them; map over it with jax.vmap")
