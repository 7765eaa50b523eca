"""`segment_contract`: `contract` for lists of edges. It cuts each segment into runs of one length."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from gradlib._core import op
from gradlib._core.arguments import as_array, is_traced, one_of, static_int
from gradlib._core.implementations import Implementation, chosen_implementation
from gradlib._core.meshes import under_any_sharding
from gradlib.tabulate import ends
from gradlib.tabulate.ops import as_operand, checked_members, contract
from gradlib.tabulate.record import TableRecord

_LONGEST_RUN = 24
_LONGEST_GATED_RUN = 8  # with a gate, empty slots cost as much as any


@op()
@under_any_sharding
def segment_contract(
    table: TableRecord,
    x: ArrayLike,
    weights: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    gate: ArrayLike | None = None,
    which: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation | None = None,
) -> Float[Array, "num_segments C M"]:
    """Sums a table `G` over each segment's edges: `out[s, c, m] = sum_e weights[e, c] * G(x[e])[m] * gate[e, m]`.

    This is the convolution of SchNet, NequIP and MACE. It is differentiable like `contract`, and never stores the
    edges' messages.

    >>> import gradlib, jax.numpy as jnp
    >>> square = gradlib.Table.from_function(jnp.square, jnp.linspace(0, 4, 5))
    >>> gradlib.tabulate.segment_contract(square, [1.0, 2.0, 3.0], jnp.ones((3, 1)), [1, 0, 1], 2).ravel().tolist()
    [4.0, 10.0]

    Args:
        table: the table, of width `M`.
        x: shape `[E]`, of the table's dtype, as are `weights` and `gate`.
        weights: shape `[E, C]`.
        segment_ids: `[E]` integers. An edge whose id is out of range is dropped, even if it holds NaN.
        num_segments: static.
        gate: anything that broadcasts to `[E, M]`.
        which: as for `lookup`, for each edge or for all.
        indices_are_sorted: a promise that the ids never fall, which saves a sort. If they do, concrete ones are
            refused and traced ones give NaN.
        implementation: as for `lookup`.

    Returns:
        Shape `[num_segments, C, M]`.
    """
    which = checked_members(table, which)
    x, weights = as_operand("x", x, table.dtype), as_operand("weights", weights, table.dtype)
    if x.ndim != 1 or weights.ndim != 2 or weights.shape[0] != x.shape[0]:
        raise ValueError(f"x and weights must have shapes [E] and [E, C], but had {x.shape} and {weights.shape}")
    ids = as_array("segment_ids", segment_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer) and ids.size:
        raise TypeError(f"segment_ids must hold integers, but held {ids.dtype}")
    if ids.shape != x.shape:
        raise ValueError(f"segment_ids must have the shape of x, {x.shape}, but had {ids.shape}")
    if which is not None and which.shape not in ((), (1,), x.shape):
        raise ValueError(f"which must broadcast to the shape of x, {x.shape}, but had {which.shape}")
    if gate is not None:
        gate = as_operand("gate", gate, table.dtype)
        if gate.ndim > 2 or any(n not in (1, m) for n, m in zip(gate.shape[::-1], (table.width, *x.shape))):
            raise ValueError(f"gate must broadcast to {(*x.shape, table.width)}, but had shape {gate.shape}")
    is_sorted = bool(one_of("indices_are_sorted", indices_are_sorted, (False, True)))
    if is_sorted and not is_traced(segment_ids) and (falls := _falls(np.asarray(segment_ids))).any():
        raise ValueError(f"segment_ids must not fall if indices_are_sorted, but did after edge {falls.argmax()}")
    count = static_int("num_segments", num_segments, minimum=0)
    implementation = chosen_implementation(implementation)
    return _segment_contract(table, x, weights, ids, gate, which, count, is_sorted, implementation)


@functools.partial(jax.jit, static_argnums=(6, 7, 8))
def _segment_contract(
    table: TableRecord,
    x: Array,
    weights: Array,
    ids: Array,
    gate: Any,
    which: Any,
    count: int,
    is_sorted: bool,
    how: Any,
) -> Array:
    if x.size == 0 or count == 0:
        return jnp.zeros((count, weights.shape[1], table.width), table.dtype)
    is_gated = gate is not None and gate.shape == (*x.shape, table.width)
    edges, segments = _runs(ids, count, is_sorted, _LONGEST_GATED_RUN if is_gated else _LONGEST_RUN)

    def in_runs(array: Array) -> Array:
        """Empty slots are all alike, so the kernels take a run's empty end as one slot."""
        return array.at[edges].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    gate = in_runs(gate) if gate is not None and gate.shape[:-1] == x.shape else gate
    which = in_runs(which) if which is not None and which.shape == x.shape else which
    points = in_runs(x)
    if ends.are(table.ends, "nan").any():  # a zero weight does not mask a NaN, so empty slots must lie inside
        lower = table.knots[..., 0] if which is None else table.knots[:, 0].at[which].get(mode="clip")
        points = jnp.where(edges < x.shape[0], points, jax.lax.stop_gradient(jnp.broadcast_to(lower, points.shape)))
    sums = contract(table, points, in_runs(weights), gate=gate, which=which, implementation=how)
    out = jax.ops.segment_sum(sums, segments, count, indices_are_sorted=True)
    return out * jnp.where(_falls(ids).any(), np.nan, 1).astype(out.dtype) if is_sorted else out


def _runs(ids: Array, count: int, is_sorted: bool, length: int) -> tuple[Array, Array]:
    """The edges [runs, length] of each run, with E for none; and its segment [runs], with `count` for none."""
    total = ids.shape[0]
    if not any(map(jax.export.is_symbolic_dim, (total, count))):
        length = min(length, max(1, total // count))
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    ids = jnp.clip(ids, -1 if jnp.issubdtype(ids.dtype, jnp.signedinteger) else 0, count).astype(jnp.int32)
    order = jnp.arange(total, dtype=jnp.int32)
    if not is_sorted:
        ids, order = jax.lax.sort((ids, order), num_keys=1)
    bounds = _at_most(ids + 1, count + 1)
    runs = (jnp.diff(bounds) + (length - 1)) // length
    ends = jnp.cumsum(runs)

    run = jnp.arange((total + count * (length - 1)) // length, dtype=jnp.int32)
    segments = _at_most(ends, run.shape[0])
    start, end, first_run = (a.at[segments].get(mode="clip") for a in (bounds[:-1], bounds[1:], ends - runs))
    places = (start + (run - first_run) * length)[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
    return jnp.where(places < end[:, None], order.at[places].get(mode="clip"), total), segments


def _at_most(numbers: Array, size: int) -> Array:
    """For each of `range(size)`, how many of `numbers` are at most that."""
    return jnp.zeros(size, jnp.int32).at[numbers].add(1, mode="drop").cumsum()


def _falls(ids: Any) -> Any:
    return ids[1:] < ids[:-1]
