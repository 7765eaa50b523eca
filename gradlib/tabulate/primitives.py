"""Three primitives that give every derivative of a table contraction.

With `G_d` the d-th derivative of the table at each slot's row and offset, the form

    F = sum over d, n, k, c, m of  weights[d][n, k, c] * y[n, c, m] * gate[n, k, m] * G_d[n, k, m]

is linear in the table, in the weights, in `y` and in the gate. `contract` is F without `y`, `expand` is F without the
weights, and `deposit` is F without the table, so each is the transpose of the other two. A derivative in the offset
only raises `d`. Weights are a dict from `d` to an array, and a kernel handles all of them in one pass over the table.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradlib._core.rules import vary_alike
from gradlib.tabulate import quintic
from gradlib.tabulate.kernels import dispatch

Weights = dict[int, Any]


class Slots(NamedTuple):
    """Where the table is read: `row` and `offset` are `[N, K]`, and `gate` is `[N, K, M]` or None."""

    row: Any
    offset: Any
    gate: Any
    implementation: str | None


def contract(slots: Slots, table: Array, weights: Weights) -> Array:
    """`[N, C, M]`, from a table `[rows, 6, M]` and weights `[N, K, C]`."""
    return _bind(contract_p, slots, table, *weights.values(), orders=tuple(weights))[0]


def expand(slots: Slots, table: Array, y: Array, orders: Iterable[int]) -> Weights:
    """`[N, K, C]` for each of `orders`, from a table and `y = [N, C, M]`. Orders above 5 vanish and are left out."""
    orders = tuple(order for order in sorted(set(orders)) if order <= quintic.DEGREE)
    return dict(zip(orders, _bind(expand_p, slots, table, y, orders=orders)))


def deposit(slots: Slots, y: Array, weights: Weights, rows: int) -> Array:
    """`[rows, 6, M]`: the gradient for the table."""
    return _bind(deposit_p, slots, y, *weights.values(), orders=tuple(weights), rows=rows)[0]


def gate_gradient(slots: Slots, table: Array, weights: Weights, y: Array) -> Array:
    """F without the gate, `[N, K, M]`. It is as large as the gate, so it needs no kernel of its own."""
    return _total(
        read(slots, table, order) * jnp.einsum("nkc,ncm->nkm", part, y, precision="highest")
        for order, part in weights.items()
    )


def read(slots: Slots, table: Array, order: int) -> Array:
    """`G_order` at every slot, without the gate: a contraction in which each slot stands alone."""
    alone = Slots(slots.row.reshape(-1, 1), slots.offset.reshape(-1, 1), None, slots.implementation)
    values = contract(alone, table, {order: jnp.ones_like(alone.offset)[..., None]})
    return values.reshape(*slots.row.shape, table.shape[-1])


# Operands are (row, offset, [gate], first, *rest).


def _bind(primitive: Primitive, slots: Slots, *operands: Any, **params: Any) -> list[Array]:
    gate = () if slots.gate is None else (slots.gate,)
    arguments = vary_alike((slots.row, slots.offset, *gate, *operands))
    return primitive.bind(*arguments, gated=bool(gate), implementation=slots.implementation, **params)


def _unpack(operands: Sequence[Any], gated: bool, implementation: str | None) -> tuple[Slots, Any, list[Any]]:
    row, offset, *others = operands
    gate = others.pop(0) if gated else None
    return Slots(row, offset, gate, implementation), others[0], others[1:]


def _primitive(name: str, shapes: Callable[..., list[tuple[tuple[int, ...], bool]]]) -> Primitive:
    """`shapes(slots, first, rest, **params)` gives each result's shape, and whether its first axis is the atoms."""
    primitive = Primitive(f"table_{name}")
    primitive.multiple_results = True

    @functools.cache
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    @primitive.def_impl
    def _(*operands: Any, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    @primitive.def_effectful_abstract_eval
    def _(*types: Any, gated: bool, implementation: str | None, **params: Any) -> tuple[list[Any], set[Any]]:
        slots, first, rest = _unpack(types, gated, implementation)
        like = slots.offset  # carries the dtype, the mesh and the axes that vary under shard_map
        atoms = next(filter(None, (t.sharding.spec[0] for t in types)), None)

        def result(shape: tuple[int, ...], by_atom: bool) -> Any:
            spec = jax.sharding.PartitionSpec(atoms if by_atom else None, None, None)
            mesh = next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), like.sharding.mesh)
            return like.update(shape=shape, weak_type=False, sharding=jax.sharding.NamedSharding(mesh, spec))

        return [result(*pair) for pair in shapes(slots, first, rest, **params)], dispatch.effects(name, implementation)

    def lower(platform: str, ctx: Any, *values: Any, gated: bool, implementation: str | None, **params: Any) -> Any:
        def run(kernel: Callable[..., Any], *operands: Array) -> list[Array]:
            slots, first, rest = _unpack(operands, gated, implementation)
            second = rest[0] if name == "expand" else tuple(rest)
            return jax.tree.leaves(kernel(slots.row, slots.offset, slots.gate, first, second, **params))

        return dispatch.lower(name, implementation, platform, ctx, run, values)

    mlir.register_lowering(primitive, functools.partial(lower, "other"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    return primitive


contract_p = _primitive(
    "contract",
    lambda slots, table, weights, orders: [((slots.row.shape[0], weights[0].shape[2], table.shape[2]), True)],
)
expand_p = _primitive(
    "expand", lambda slots, table, y, orders: [((*slots.row.shape, y[0].shape[1]), True)] * len(orders)
)
deposit_p = _primitive("deposit", lambda slots, y, weights, orders, rows: [((rows, quintic.TERMS, y.shape[2]), False)])


# Tangents


def _weighted_jvp(
    function: Callable[..., Array],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    gated: bool,
    implementation: str | None,
    orders: tuple[int, ...],
    **params: Any,
) -> tuple[list[Array], list[Any]]:
    """The rule of both `contract` and `deposit`, whose first operands are the table and `y`."""
    slots, first, parts = _unpack(primals, gated, implementation)
    moved, first_dot, parts_dot = _unpack([_or_none(t) for t in tangents], gated, implementation)
    weights = dict(zip(orders, parts))
    out = function(slots, first, weights, **params)

    # The terms in the offset and in the weights share one pass over the table.
    changes = [(order, dot) for order, dot in zip(orders, parts_dot) if dot is not None]
    if moved.offset is not None:
        changes += [(d + 1, part * moved.offset[..., None]) for d, part in weights.items() if d < quintic.DEGREE]
    merged = {d: _total(part for order, part in changes if order == d) for d in sorted(dict(changes))}
    terms = [function(slots, first, merged, **params)] if merged else []
    if first_dot is not None:
        terms.append(function(slots, first_dot, weights, **params))
    if moved.gate is not None:
        terms.append(function(slots._replace(gate=moved.gate), first, weights, **params))
    return [out], [_tangent(terms, out)]


def _expand_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, gated: bool, implementation: str | None, orders: tuple[int, ...]
) -> tuple[list[Array], list[Any]]:
    slots, table, [y] = _unpack(primals, gated, implementation)
    moved, table_dot, [y_dot] = _unpack([_or_none(t) for t in tangents], gated, implementation)
    raised = () if moved.offset is None else tuple(order + 1 for order in orders)
    out = expand(slots, table, y, orders + raised)
    terms = [{order - 1: out[order] * moved.offset[..., None] for order in raised if order in out}]
    if table_dot is not None:
        terms.append(expand(slots, table_dot, y, orders))
    if y_dot is not None:
        terms.append(expand(slots, table, y_dot, orders))
    if moved.gate is not None:
        terms.append(expand(slots._replace(gate=moved.gate), table, y, orders))
    return [out[d] for d in orders], [_tangent([term[d] for term in terms if d in term], out[d]) for d in orders]


def _or_none(tangent: Any) -> Any:
    return None if type(tangent) is ad.Zero else tangent


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _tangent(terms: list[Array], primal: Array) -> Any:
    return _total(terms) if terms else ad.Zero(jax.typeof(primal).to_tangent_aval())


ad.primitive_jvps[contract_p] = functools.partial(_weighted_jvp, contract)
ad.primitive_jvps[deposit_p] = functools.partial(_weighted_jvp, deposit)
ad.primitive_jvps[expand_p] = _expand_jvp


# Transposes


def _transpose(
    primitive: Primitive,
    cotangents: Sequence[Any],
    *operands: Any,
    gated: bool,
    implementation: str | None,
    orders: tuple[int, ...],
    rows: int | None = None,
) -> list[Any]:
    """The cotangent completes F. The answer is F without whichever operand is undefined."""
    given = {d: g for d, g in zip(orders, cotangents) if type(g) is not ad.Zero}
    if not given:
        return [None] * len(operands)
    slots, first, rest = _unpack(operands, gated, implementation)
    if primitive is expand_p:
        table, y, weights = first, rest[0], given
    else:
        table, y = (first, cotangents[0]) if primitive is contract_p else (cotangents[0], first)
        weights = dict(zip(orders, rest))

    found: list[tuple[Any, Array]]
    if ad.is_undefined_primal(table):
        found = [(table, deposit(slots, y, weights, table.aval.shape[0]))]
    elif ad.is_undefined_primal(y):
        found = [(y, contract(slots, table, weights))]
    elif ad.is_undefined_primal(slots.gate):
        found = [(slots.gate, gate_gradient(slots, table, weights, y))]
    else:
        wanted = [order for order, part in weights.items() if ad.is_undefined_primal(part)]
        found = [(weights[order], part) for order, part in expand(slots, table, y, wanted).items()]
    answers = {id(operand): answer for operand, answer in found}
    return [answers.pop(id(operand), None) for operand in operands]


# Batching


def _batch(
    primitive: Primitive, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    first = 2 + params["gated"]
    if primitive is not deposit_p and all(axis is None for axis in axes[: first + 1]):
        # The slots are the same in every lane, as in a Hessian. Lanes become components, and a row is read once.
        into, out_of = (2, 1) if primitive is contract_p else (1, 2)
        lanes = [_lanes_at(into, operand, axis, size) for operand, axis in zip(operands, axes)][first + 1 :]
        components = lanes[0].shape[into + 1]
        outs = primitive.bind(*operands[: first + 1], *(_merge(a, into) for a in lanes), **params)
        return [_unmerge(out, out_of, size, components) for out in outs], [out_of] * len(outs)

    # Otherwise lanes become atoms. Where each has its own table, those are laid end to end.
    shares_table = primitive is not deposit_p and axes[first] is None
    lanes = [_lanes_at(0, operand, axis, size) for operand, axis in zip(operands, axes)]
    length = lanes[0].shape[1]
    if not shares_table:
        rows = params["rows"] if primitive is deposit_p else lanes[first].shape[1]
        lanes[0] += rows * jnp.arange(size, dtype="int32")[:, None, None]
        if primitive is deposit_p:
            length, params = rows, params | {"rows": size * rows}
    merged = [operands[i] if shares_table and i == first else _merge(a, 0) for i, a in enumerate(lanes)]
    outs = primitive.bind(*vary_alike(merged), **params)
    return [_unmerge(out, 0, size, length) for out in outs], [0] * len(outs)


def _lanes_at(place: int, array: Array, axis: int | None, size: int) -> Array:
    if axis is not None:
        return jnp.moveaxis(array, axis, place)
    return jnp.broadcast_to(jnp.expand_dims(array, place), (*array.shape[:place], size, *array.shape[place:]))


def _merge(array: Array, axis: int) -> Array:
    return jax.lax.collapse(array, axis, axis + 2)


def _unmerge(array: Array, axis: int, outer: int, inner: int) -> Array:
    return array.reshape(*array.shape[:axis], outer, inner, *array.shape[axis + 1 :])


for _each in (contract_p, expand_p, deposit_p):
    ad.primitive_transposes[_each] = functools.partial(_transpose, _each)
    batching.primitive_batchers[_each] = functools.partial(_batch, _each)
