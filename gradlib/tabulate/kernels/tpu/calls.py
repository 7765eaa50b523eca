"""`contract` and `expand` on a TPU: the matrix unit multiplies each tile of table values by the weights or by `y`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gradlib.tabulate.kernels import runs
from gradlib.tabulate.kernels.gating import Gate, read_gate
from gradlib.tabulate.kernels.tpu import tiles
from gradlib.tabulate.kernels.tpu.tiles import LANES, SUBLANES, pad

# With the largest blocks this fits 16 MiB, the least VMEM that a kernel is allowed on any generation.
RESIDENT_TABLE_BYTES = 8 * 2**20
_BLOCK_ATOMS = 8
_BLOCK_COMPONENTS = 32


def contract(
    row: Array, offset: Array, gate: Gate | None, table: Array, weights: Sequence[Array], *, orders: tuple[int, ...]
) -> Array:
    (atoms, slots, components), width = weights[0].shape, table.shape[2]
    if slots == 1:
        values = _lookup(row, offset, gate, table, orders)
        return functools.reduce(operator.add, (w[:, 0, :, None] * g[:, None] for w, g in zip(weights, values)))
    start = runs.last_run_start(row, offset, gate)
    if gate is None:
        weights = [runs.fold_last_run(part, start) for part in weights]
    call = _Call(row, offset, gate, table, start + 1, components, last_axis="tile")

    def add(atom: Any, values: list[Array], weight_refs: Sequence[Any], out_refs: Sequence[Any]) -> None:
        products = (_matmul(ref[atom], part, axis=0) for ref, part in zip(weight_refs, values))
        out_refs[0][atom] += functools.reduce(operator.add, products)

    inputs = [(part.swapaxes(1, 2), call.by_slot) for part in weights]
    [out] = call.run("table_contract", add, inputs, [((atoms, components, width), call.by_channel)], orders)
    return out


def expand(
    row: Array, offset: Array, gate: Gate | None, table: Array, y: Array, *, orders: tuple[int, ...]
) -> list[Array]:
    (atoms, components, _), slots = y.shape, row.shape[1]
    if slots == 1:
        return [(y * values[:, None]).sum(-1)[:, None] for values in _lookup(row, offset, gate, table, orders)]
    start = runs.last_run_start(row, offset, gate)
    call = _Call(row, offset, gate, table, start + 1, components, last_axis="slice")

    def add(atom: Any, values: list[Array], y_refs: Sequence[Any], out_refs: Sequence[Any]) -> None:
        for ref, part in zip(out_refs, values):
            ref[atom] += _matmul(y_refs[0][atom], part, axis=1)

    outputs = [((atoms, components, slots), call.by_slot)] * len(orders)
    outs = [out.swapaxes(1, 2) for out in call.run("table_expand", add, [(y, call.by_channel)], outputs, orders)]
    return outs if gate is not None else [runs.spread_last_run(out, start) for out in outs]


def _lookup(row: Array, offset: Array, gate: Gate | None, table: Array, orders: tuple[int, ...]) -> list[Array]:
    """`[N, M]` for each order. Lone points would leave a tile nearly empty, so 128 of them pass for one atom."""
    points, width = len(row), table.shape[2]
    row, offset = (pad(array[:, 0], LANES).reshape(-1, LANES) for array in (row, offset))
    count = points - LANES * jnp.arange(len(row), dtype="int32")
    call = _Call(row, offset, None, table, count, 1, last_axis="tile")

    def write(atom: Any, values: list[Array], _: Sequence[Any], out_refs: Sequence[Any]) -> None:
        for ref, part in zip(out_refs, values):
            ref[atom] = part

    outs = []
    for order in orders:  # blocks of full tiles are large, so one at a time
        [out] = call.run("table_lookup", write, [], [((*row.shape, width), call.by_both)], (order,))
        outs.append(out.reshape(-1, width)[:points])
    return outs if gate is None else [out * read_gate(gate, lambda whole: whole[:, 0]) for out in outs]


def _matmul(left: Array, values: Array, axis: int) -> Array:
    """Sums the last axis of `left` against `axis` of `values`."""
    return jax.lax.dot_general(left, values, (((1,), (axis,)), ((), ())), precision="highest")


class _Call:
    """A grid over blocks of atoms, blocks of components, tiles of slots and slices of channels.

    Results are summed over `last_axis`, which is `"tile"` or `"slice"`: a block stays in VMEM while that axis runs.
    """

    def __init__(
        self,
        row: Array,
        offset: Array,
        gate: Gate | None,
        table: Array,
        count: Array,
        components: int,
        last_axis: str,
    ) -> None:
        self.row, self.offset, self.gate, self.table, self.count = row, offset, gate, table, count
        self.tile = min(LANES, pl.cdiv(row.shape[1], SUBLANES) * SUBLANES)
        group = min(components, _BLOCK_COMPONENTS)
        sizes = {
            "atoms": pl.cdiv(len(row), _BLOCK_ATOMS),
            "components": pl.cdiv(components, group),
            "tile": pl.cdiv(row.shape[1], self.tile),
            "slice": pl.cdiv(table.shape[2], LANES),
        }
        self.grid = {name: sizes[name] for name in sorted(sizes, key=lambda name: name == last_axis)}
        self.by_slot = self._block(atoms=_BLOCK_ATOMS, components=group, tile=self.tile)
        self.by_channel = self._block(atoms=_BLOCK_ATOMS, components=group, slice=LANES)
        self.by_both = self._block(atoms=_BLOCK_ATOMS, tile=self.tile, slice=LANES)

    def run(
        self,
        name: str,
        body: Callable[..., None],
        inputs: Sequence[tuple[Array, Any]],
        outputs: Sequence[tuple[tuple[int, ...], Any]],
        orders: tuple[int, ...],
    ) -> list[Array]:
        """Calls `body(atom, values, input refs, output refs)` for each tile. Outputs start at zero."""
        table = tiles.pack_table(self.table)
        is_resident = table.size * table.dtype.itemsize <= RESIDENT_TABLE_BYTES

        def kernel(slot_refs: Any, input_refs: Any, *others: Any) -> None:
            out_refs, (gathered, *semaphore) = others[: len(outputs)], others[len(outputs) :]
            position = {axis: pl.program_id(i) for i, axis in enumerate(self.grid)}

            @pl.when(pl.program_id(3) == 0)
            def _() -> None:
                for ref in out_refs:
                    ref[...] = jnp.zeros(ref.shape, ref.dtype)

            tiles.for_each_atom(
                lambda atom, values: body(atom, values, input_refs, out_refs),
                slot_refs._replace(gathered=gathered, semaphore=semaphore[0] if semaphore else None),
                position["tile"],
                position["slice"],
                self.table.shape,
                orders,
            )

        slots = tiles.Refs(
            pad(self.count[:, None], _BLOCK_ATOMS, 1),
            pad(self.row, _BLOCK_ATOMS, self.tile),
            pad(self.offset[:, None], _BLOCK_ATOMS, 1, LANES),
            self.gate,  # too large to copy for the sake of padding
            table,
        )
        whole_table = self._block(pltpu.VMEM, rows=len(table), terms=table.shape[1], channels=LANES)
        specs = tiles.Refs(
            self._block(pltpu.SMEM, atoms=_BLOCK_ATOMS, whole=1),
            self._block(pltpu.SMEM, atoms=_BLOCK_ATOMS, tile=self.tile),
            self._block(atoms=_BLOCK_ATOMS, whole=1, tile=LANES),
            jax.tree.map(lambda _: self.by_both, self.gate),
            whole_table if is_resident else pl.BlockSpec(memory_space=pl.ANY),
        )
        scratch: list[Any] = [pltpu.VMEM((self.tile * table.shape[1], LANES), jnp.float32)]
        outs = pl.pallas_call(
            kernel,
            out_shape=[_padded_type(shape, spec) for shape, spec in outputs],
            grid=tuple(self.grid.values()),
            in_specs=[specs, [spec for _, spec in inputs]],
            out_specs=[spec for _, spec in outputs],
            scratch_shapes=scratch if is_resident else [*scratch, pltpu.SemaphoreType.DMA(())],
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
            name=name,
        )(slots, [pad(array, *spec.block_shape) for array, spec in inputs])
        return [out[tuple(map(slice, shape))] for out, (shape, _) in zip(outs, outputs)]

    def _block(self, memory_space: Any = None, **sizes: int) -> Any:
        """A block that moves with the named axes of the grid. Any other name is an axis that it spans."""

        def index(*point: Any) -> tuple[Any, ...]:
            position = dict(zip(self.grid, point))
            return tuple(position.get(axis, np.int32(0)) for axis in sizes)

        return pl.BlockSpec(tuple(sizes.values()), index, memory_space=memory_space)


def _padded_type(shape: tuple[int, ...], spec: Any) -> ShapeDtypeStruct:
    padded = tuple(size + -size % block for size, block in zip(shape, spec.block_shape))
    # Under shard_map, Pallas insists on being told how a result varies. Kernels see no mesh, so it does not.
    return ShapeDtypeStruct(padded, jnp.float32, manual_axis_type=jax.sharding.ManualAxisType())
