"""`lookup` and `contract`: the two ops on tables."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Float

from gradlib._core import apply, op, versions
from gradlib._core.arguments import is_traced, static_int
from gradlib._core.implementations import Implementation, chosen_implementation
from gradlib._core.meshes import is_sharded, under_any_sharding
from gradlib.tabulate import ends, primitives
from gradlib.tabulate.kernels.xla_flat import IN_BOUNDS, are_few
from gradlib.tabulate.locating import FEW_POINTS, locate
from gradlib.tabulate.primitives import Locations
from gradlib.tabulate.record import TableRecord, table_dtype
from gradlib.tabulate.straight_ends import masked

_MOST_POINTS_IN_TURN = 512
_MOST_WIDTH_IN_TURN = 64
_MOST_PRODUCTS_IN_TURN = 2**15


@op()
def lookup(
    table: TableRecord,
    x: ArrayLike,
    *,
    order: int = 0,
    which: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "... M"]:
    """Evaluates a table `G`, or one of its derivatives, at each `x`.

    It is differentiable to any order and in both modes, in `x` and in the table. The gradient for `x` is the lookup of
    the next order, summed against `g`. Above the table's own order the result jumps at knots.
    NaN in gives NaN out.

    >>> import gradlib, jax.numpy as jnp
    >>> cube = gradlib.Table.from_function(lambda x: x[None] ** 3, jnp.linspace(0, 2, 5))
    >>> gradlib.tabulate.lookup(cube, jnp.array([1.0, 3.0]), order=1).tolist()  # 3 is beyond the end
    [[3.0], [12.0]]

    Args:
        table: the table, of width `M`.
        x: points of any shape, of the table's dtype.
        order: which derivative to take.
        which: for a stacked table, integers that broadcast against `x` and pick a member. One that is out of range is
            refused, or gives NaN if it is traced.
        implementation: `"xla"`, `"pallas_gpu"` or `"pallas_tpu"`, which runs or raises. None is the one that
            `gradlib.use_implementation` has set, or else the fastest that applies.

    Returns:
        Shape `[..., M]`.
    """
    implementation = chosen_implementation(implementation)
    if type(order) is int and _are_known(table, x):
        return _known_lookup(table, x, None if which is None else checked_members(table, which), order, implementation)
    return _checked_lookup(table, x, which, order, implementation)


def _checked_lookup(table: TableRecord, x: Any, which: Any, order: int, implementation: str | None) -> Array:
    which = checked_members(table, which)
    x = as_operand("x", x, table.dtype)
    if which is not None:
        _broadcast(x=x.shape, which=which.shape)
    return _lookup(table, x, which, static_int("order", order, minimum=0), implementation)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _known_lookup(table: TableRecord, x: Array, which: Array | None, order: int, implementation: str | None) -> Array:
    """`lookup` without `jit`. A repeated call skips the checks."""

    def of_points(points: tuple[Array, Array | None]) -> Array:
        return _checked_lookup(table, *points, order, implementation)

    if _shape(which) not in ((), x.shape) or not _goes_in_turn(table, x, implementation):
        return of_points((x, which))
    points = jax.tree.map(lambda array: _stretch(array, x.shape).ravel(), (x, which))
    return jax.lax.map(of_points, points).reshape(*x.shape, table.width)


@op()
def contract(
    table: TableRecord,
    x: ArrayLike,
    weights: ArrayLike,
    *,
    gate: ArrayLike | None = None,
    which: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "... C M"]:
    """Sums a table `G` over slots: `out[c, m] = sum_k weights[k, c] * G(x[k])[m] * gate[k, m]`.

    It is differentiable to any order and in both modes, in `x`, `weights`, `gate` and the table. Without a gate it
    stores no `K x M` array at any order. It is a plain sum: the order of slots does not matter, and a zero weight does
    not mask a NaN. A trailing run of slots with equal `x`, such as padding, costs about as much as one.

    >>> import gradlib, jax.numpy as jnp
    >>> square = gradlib.Table.from_function(lambda x: x[None] ** 2, jnp.linspace(0, 4, 5))
    >>> gradlib.tabulate.contract(square, jnp.array([1.0, 2.0]), jnp.array([[1.0], [10.0]])).tolist()
    [[41.0]]

    Args:
        table: the table, of width `M`.
        x: shape `[..., K]`, of the table's dtype, as are `weights` and `gate`.
        weights: shape `[..., K, C]`. The leading axes of all arguments broadcast.
        gate: anything that broadcasts to `[..., K, M]`.
        which: as for `lookup`.
        implementation: as for `lookup`.

    Returns:
        Shape `[..., C, M]`.
    """
    if which is None and _are_known(table, x, weights, gate):
        return _known_contract(table, x, weights, gate, chosen_implementation(implementation))
    return lifted_contract(table, x, weights, gate, which, implementation, lift=0)


def lifted_contract(
    table: TableRecord,
    x: ArrayLike,
    weights: ArrayLike,
    gate: ArrayLike | None,
    which: Any,
    implementation: Any,
    *,
    lift: int,
) -> Array:
    """`contract` with the factors `gate + lift`, which it does not store."""
    which = checked_members(table, which)
    x, weights = as_operand("x", x, table.dtype), as_operand("weights", weights, table.dtype)
    if x.ndim < 1 or weights.ndim < 2 or weights.shape[-2] != x.shape[-1]:
        raise ValueError(
            f"x and weights must have shapes [..., K] and [..., K, C], but had {x.shape} and {weights.shape}"
        )
    shapes = {"x": x.shape, "weights": weights.shape[:-1], "which": _shape(which)}
    if gate is not None:
        gate = as_operand("gate", gate, table.dtype)
        shapes["gate"] = gate.shape[:-1]
        if gate.shape[-1:] not in ((), (1,), (table.width,)):
            raise ValueError(f"gate must broadcast to [..., K, {table.width}], but had shape {gate.shape}")
    if _broadcast(**shapes)[-1] != x.shape[-1]:
        raise ValueError(f"gate and which must broadcast to the {x.shape[-1]} slots of x, but the axes were {shapes}")
    return _contract(table, x, weights, gate, which, chosen_implementation(implementation), lift)


@functools.partial(jax.jit, static_argnums=4)
def _known_contract(table: TableRecord, x: Array, weights: Array, gate: Array | None, implementation: Any) -> Array:
    """`contract` without `jit`. A repeated call skips the checks."""

    def of_slots(x: Array, weights: Array) -> Array:
        return lifted_contract(table, x, weights, gate, None, implementation, lift=0)

    is_one_list = gate is None and x.ndim == 1 and weights.shape[:-1] == x.shape
    if (
        not is_one_list
        or weights.size * table.width > _MOST_PRODUCTS_IN_TURN
        or not _goes_in_turn(table, x, implementation)
    ):
        return of_slots(x, weights)
    zeros = jnp.zeros((weights.shape[1], table.width), table.dtype)
    return jax.lax.scan(lambda total, slot: (total + of_slots(*slot), None), zeros, (x[:, None], weights[:, None]))[0]


def _goes_in_turn(table: TableRecord, x: Array, implementation: str | None) -> bool:
    """Whether a call without `jit` is faster as a loop over its points.

    XLA hands a program to another thread of a CPU unless it counts few operations in it, and it counts a loop's body
    only once. For a short call, that handing over takes most of the time.
    """
    is_on_cpu = jax.default_backend() == "cpu" and implementation in (None, "xla")
    is_short = 1 < x.size <= _MOST_POINTS_IN_TURN and table.width <= _MOST_WIDTH_IN_TURN
    is_whole = not any(map(is_sharded, jax.tree.leaves(table)))
    return versions.COMPILES_WHOLE_LOOPS and is_on_cpu and is_short and is_whole


def _are_known(table: Any, *arrays: Any) -> bool:
    """Whether these are a table and arrays on one device, outside any transformation."""
    if not isinstance(table, TableRecord) or not versions.is_eager():
        return False
    for array in arrays:
        if array is None or type(array) in (np.ndarray, float):
            continue
        if not isinstance(array, Array) or array.sharding.num_devices > 1:
            return False
    return True


def _fused(table: Array, slots: Locations, weights: Array, order: int) -> Array:
    """`[N, C, M]`, from coefficients `[*stack, rows, T, M]`, `[N, K]` slots and weights `[N, K, C]`."""
    fixed = slots.implementation, slots.lift, table.shape[-3]

    def end_to_end(table: Array) -> Array:
        """Each rule reshapes for itself, because a `scan` would save a reshaped table at every step."""
        return table.reshape(-1, *table.shape[-2:])

    @jax.custom_vjp
    def body(table: Array, row: Array, offset: Array, gate: Array | None, weights: Array) -> Array:
        return primitives.contract(Locations(row, offset, gate, *fixed), end_to_end(table), {order: weights})

    def forward(out: Array, *arguments: Any) -> tuple[Any, ...]:
        return arguments

    def backward(saved: tuple[Any, ...], g: Array) -> tuple[Any, ...]:
        table, row, offset, gate, weights = saved
        slots, rows = Locations(row, offset, gate, *fixed), end_to_end(table)
        for_weights, for_offset = primitives.pull(slots, rows, weights, g, order)
        return (
            _table_gradient(table.shape, slots, g, {order: weights}),
            None,
            for_offset,
            None if gate is None else primitives.spread(slots, rows, g, {order: weights}),
            for_weights,
        )

    arguments = table, slots.row, slots.offset, slots.gate, weights
    return apply(body, *arguments, forward=forward, backward=backward)


def _table_gradient(shape: tuple[int, ...], slots: Locations, g: Array, weights: primitives.Weights) -> Array:
    if len(shape) == 3 or not are_few(slots.row.size, FEW_POINTS):
        return primitives.deposit(slots, g, weights, math.prod(shape[:-2]), shape[-2]).reshape(shape)
    # XLA adds a few rows to the running total of a `scan` in place, but not if they are then reshaped to a stack.
    row = slots.row.ravel()
    alone = slots._replace(row=jnp.arange(row.size, dtype="int32").reshape(slots.row.shape), period=None)
    own = masked(primitives.deposit(alone, g, weights, row.size, shape[-2]), row, period=shape[-3])
    return jnp.zeros(shape, g.dtype).at[jnp.divmod(row, jnp.int32(shape[-3]))].add(own, **IN_BOUNDS)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _lookup(table: TableRecord, x: Array, which: Array | None, order: int, implementation: str | None) -> Array:
    degree = table.coefficients.shape[-2] - 1

    def local(table: TableRecord, x: Array, which: Array | None) -> Array:
        row, offset = (a.reshape(x.size, 1) for a in locate(table.knots, x, which, table.ends))
        weights = jnp.full_like(offset, order <= degree)[..., None]
        out = _fused(table.coefficients, Locations(row, offset, None, implementation), weights, min(order, degree))
        return out.reshape(*x.shape, table.width)

    shape = jnp.broadcast_shapes(x.shape, _shape(which))
    return _on_each_shard(local, len(shape), table, _stretch(x, shape), _stretch(which, shape))


@functools.partial(jax.jit, static_argnums=(5, 6))
def _contract(
    table: TableRecord,
    x: Array,
    weights: Array,
    gate: Array | None,
    which: Array | None,
    implementation: str | None,
    lift: int,
) -> Array:
    # A gate that is the same for all outputs, or for all slots, needs no place in the kernel.
    after = None
    if gate is not None and gate.shape[-1:] in ((), (1,)):
        weights, gate = weights * _stretch(gate + lift, (1,) * (weights.ndim - gate.ndim) + gate.shape), None
    elif gate is not None and gate.shape[-2:-1] in ((), (1,)):
        after, gate = gate + lift, None

    def local(table: TableRecord, x: Array, weights: Array, gate: Array | None, which: Array | None) -> Array:
        leading = x.shape[:-1]

        def by_atom(array: Any) -> Any:
            return array if array is None else array.reshape(math.prod(leading), *array.shape[len(leading) :])

        row, offset = locate(table.knots, x, which, table.ends)
        slots = Locations(by_atom(row), by_atom(offset), by_atom(gate), implementation, lift)
        out = _fused(table.coefficients, slots, by_atom(weights), 0)
        return out.reshape(*leading, *out.shape[1:])

    shape = jnp.broadcast_shapes(x.shape, weights.shape[:-1], _shape(gate)[:-1], _shape(which))
    weights, gate = _stretch(weights, (*shape, weights.shape[-1])), _stretch(gate, (*shape, table.width))
    out = _on_each_shard(local, len(shape) - 1, table, _stretch(x, shape), weights, gate, _stretch(which, shape))
    return out if after is None else out * _stretch(after, (1,) * (out.ndim - after.ndim) + after.shape)


def _on_each_shard(local: Callable[..., Array], leading: int, table: TableRecord, *arrays: Any) -> Array:
    """Calls `local`. Under explicit mesh axes, each device gets the whole table and its share of the leading axes."""
    table = TableRecord(table.knots, table.coefficients, None, ends_for_points(table))  # type: ignore[arg-type]
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves((arrays, table))]
    sharded = [sharding for sharding in shardings if any(sharding.spec)]
    if not sharded:  # though the lanes of a `vmap` may be, which no type shows here
        return under_any_sharding(local)(table, *arrays)
    mesh = sharded[0].mesh
    splits = [sharding.spec[:leading] for sharding in shardings[:-2]]
    spec = PartitionSpec(*next(filter(any, splits), ()))
    table = jax.sharding.reshard(table, jax.NamedSharding(mesh, PartitionSpec()))
    arrays = jax.sharding.reshard(arrays, jax.NamedSharding(mesh, spec))
    specs = (PartitionSpec(), *[spec] * len(arrays))
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=spec, axis_names=set(mesh.explicit_axes))(
        table, *arrays
    )


def ends_for_points(table: TableRecord) -> ends.Ends:
    """The table's `ends`. Under `vmap` over a stack whose members differ, a lane cannot tell which are its own."""
    if np.shape(table.ends)[:-1] in ((), table.knots.shape[:-1]):
        return table.ends
    if any(ends.are(table.ends, name).ndim > 1 for name in ("nan", "periodic")):
        raise ValueError(
            "a stack whose members differ in being 'nan' or 'periodic' outside must be used whole, with which=, or as "
            f"stack[i], but it was mapped over or cut; its members have outside={table.outside}"
        )
    names = np.reshape(table.ends, (-1, 2))[0]  # the end rows hold the rest
    return tuple(name if name in ("nan", "periodic") else "tangent" for name in names.tolist())


def _shape(array: Array | None) -> tuple[int, ...]:
    return () if array is None else array.shape


def _stretch(array: Any, shape: tuple[int, ...]) -> Any:
    return array if array is None else jnp.broadcast_to(array, shape)


def as_operand(name: str, value: Any, dtype: np.dtype) -> Array:
    """`value` as an array of the table's dtype. Only integers and Python numbers are converted."""
    if type(value) is float:
        return np.asarray(value, dtype)  # type: ignore[return-value]
    is_array = type(value) is np.ndarray or (isinstance(value, Array) and not jax.typeof(value).weak_type)
    if is_array and value.dtype == dtype:
        return value  # a compiled function takes a NumPy array faster than `jnp.asarray` does
    array = jnp.asarray(value)
    is_python = all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(value))
    is_loose = is_python or jax.typeof(array).weak_type or not jnp.issubdtype(array.dtype, jnp.inexact)
    if array.dtype != dtype and (not is_loose or jnp.iscomplexobj(array)):
        raise TypeError(f"{name} must have the table's dtype, {dtype}, but had {array.dtype}; cast one with astype")
    return array.astype(dtype)


def checked_members(table: TableRecord, which: Any) -> Array | None:
    if not isinstance(table, TableRecord):
        raise TypeError(f"table must be a gradlib.Table, but was {type(table).__name__}")
    for array in table.knots, table.coefficients:
        table_dtype(array.dtype)
    if table.knots.ndim > 2:
        raise ValueError(f"table must be one table or one stack, but its stack had shape {table.knots.shape[:-1]}")
    if (which is None) != (table.knots.ndim == 1):
        raise ValueError(f"which must be given for a stacked table and only then, but was {which} for {table}")
    if which is None:
        return None
    traced = is_traced(which) or jax.export.is_symbolic_dim(table.knots.shape[0])
    which = jnp.asarray(which) if traced else np.asarray(which)
    if not jnp.issubdtype(which.dtype, jnp.integer):
        raise TypeError(f"which must hold integers, but held {which.dtype}")
    if traced:
        return which.astype("int32") if which.dtype.itemsize < 4 else which
    if (bad := which[(which < 0) | (which >= len(table.knots))]).size:
        raise ValueError(f"which must lie in [0, {len(table.knots)}), but held {bad[0]}")
    return which.astype("int32")  # a compiled function takes a NumPy array faster than `jnp.asarray` does


def _broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except (TypeError, ValueError):
        raise ValueError(f"the arguments must broadcast against the axes of x, but those axes were {shapes}") from None
