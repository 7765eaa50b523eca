"""A large structure searched on a GPU. One compiled call counts the neighbours, and a second puts them into slots."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._neighbors import cell_list
from gradlib.atomistic._neighbors.layout import Layout, ListSpec
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS, OVERLAP_DISTANCE, is_plain
from gradlib.atomistic._neighbors.structure import Periodicity, Structure, padded
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.atomistic._runtime.tuning import tuning

_MARGIN = 1 + 1e-9  # the count reaches a little further, so that rounding cannot make the search find more


class DeviceSearch:
    """Like `HostSearch`, on the structure padded to `length` atoms. Use it only if `is_ordinary` is true."""

    def __init__(self, structure: Structure, spec: ListSpec, depth: float, length: int) -> None:
        self.structure, self.spec, self._depth = structure, spec, depth
        n, type_count = len(structure.types), len(spec.type_map)
        groups = -(-length // tuning().searched_together)
        atoms = padded(np.arange(n, dtype=np.int32), groups * -(-length // groups), length).reshape(groups, -1)
        arrays = padded(structure.types, length, type_count), padded(structure.positions, length), structure.cell
        with _in_float64():
            self._atoms = jax.device_put(atoms)
            self._grid = _binned(type_count, structure.pbc, max(spec.cutoffs) + depth, *arrays)
        self._found: dict[float, tuple[Array, Array, Array]] = {}

    def is_ordinary(self) -> bool:
        """If this is false, the host must search. That handles any structure, or names its fault."""
        return is_plain(self.structure, max(self.spec.cutoffs) + self._depth) and bool(self._counted(self._depth)[2])

    def counts(self, depth: float) -> np.ndarray:
        return np.asarray(self._counted(depth)[0])[: len(self.structure.types)]

    def most(self, depth: float, *, pooled: bool = False) -> np.ndarray:
        most = np.asarray(self._counted(depth)[1])
        return most[:, -1:] if pooled else most[:, :-1]

    def fill(self, layout: Layout, depth: float, atoms: np.ndarray, no_atom: int) -> tuple[Any, Any, Any]:
        assert no_atom == len(self._grid.atoms)
        depths = (depth,) if (self.most(depth) <= layout.widths).all() else (depth, depth / 2, 0.0)
        with _in_float64():
            index, shifts, margins = _fill(self._grid, layout, depths, self.structure.pbc, atoms)
        return index, shifts, np.asarray(margins)

    def _counted(self, depth: float) -> tuple[Array, Array, Array]:
        if depth not in self._found:
            reaches = (np.array(self.spec.cutoffs) + depth) * _MARGIN
            with _in_float64():
                self._found[depth] = _counted(
                    self._grid, self.structure.pbc, len(self.spec.type_map), reaches, self._atoms
                )
        return self._found[depth]


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """With x64 on, and with concrete results even if the caller is being traced."""
    with jax.enable_x64(True), jax.core.eval_context():
        yield


@functools.partial(jax.jit, static_argnums=(0, 1))
@broadcasting
def _binned(type_count: int, pbc: Periodicity, reach: Array, types: Array, *geometry: Array) -> cell_list.Grid:
    return cell_list.binned(types, type_count, geometry[0], geometry[1], pbc, reach)


@functools.partial(jax.jit, static_argnums=(1, 2))
@broadcasting
def _counted(grid: cell_list.Grid, pbc: Periodicity, type_count: int, reaches: Array, atoms: Array) -> Any:
    counts, most, nearest = cell_list.count_neighbors(grid, pbc, reaches, type_count, atoms)
    and_all = jnp.concatenate([counts, counts.sum(2, counts.dtype, keepdims=True)], axis=2)
    return counts, and_all.max(0), (grid.visits > 0) & (most <= MAX_NEIGHBORS) & (nearest > 2 * OVERLAP_DISTANCE)


_fill = jax.jit(broadcasting(cell_list.fill), static_argnums=(1, 2, 3))
