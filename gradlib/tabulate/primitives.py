"""Primitives that give every derivative of a table contraction.

With `G_d` the d-th derivative of the table at each slot's row and offset, the form

    F = sum over d, n, k, c, m of  weights[d][n, k, c] * y[n, c, m] * gate[n, k, m] * G_d[n, k, m]

is linear in the table, in the weights, in `y` and in the gate. `contract` is F without `y`, `expand` is F without the
weights, `deposit` is F without the table and `spread` is F without the gate, so each is the transpose of the others. A
derivative in the offset only raises `d`. Weights are a dict from `d` to an array, and a kernel handles all of them in
one pass over the table.

`push` and `pull` are shortcuts for the first derivative in both the offset and the weights, which spare a kernel the
`[N, K, C]` array of the raised order. Each is the other's transpose, and their other rules are those of the long way.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradlib._core.rules import vary_alike
from gradlib.tabulate.kernels import dispatch
from gradlib.tabulate.kernels.gating import Gate
from gradlib.tabulate.kernels.xla_flat import total_of
from gradlib.tabulate.straight_ends import masked_deposit, straightened

Weights = dict[int, Any]


class Locations(NamedTuple):
    """Where the table is read: `row` and `offset` are `[N, K]`, and `gate` is `[N, K, M]` or None.

    The gate's factors are `gate + lift`. `period` is the number of rows of each stacked table, if their end rows are to
    stay straight.
    """

    row: Any
    offset: Any
    gate: Any
    implementation: str | None
    lift: int = 0
    period: int | None = None

    def with_gate(self, gate: Any) -> "Locations":
        return self._replace(gate=gate, lift=0)


def contract(slots: Locations, table: Array, weights: Weights) -> Array:
    """`[N, C, M]`, from a table `[rows, T, M]` and weights `[N, K, C]`."""
    return _bind(contract_p, slots, table, *weights.values(), orders=tuple(weights))[0]


def expand(slots: Locations, table: Array, y: Array, orders: Iterable[int]) -> Weights:
    """`[N, K, C]` for each of `orders`, from a table and `y = [N, C, M]`. Orders that vanish are left out."""
    orders = tuple(order for order in sorted(set(orders)) if order < table.shape[1])
    return dict(zip(orders, _bind(expand_p, slots, table, y, orders=orders)))


def deposit(slots: Locations, y: Array, weights: Weights, rows: int, terms: int) -> Array:
    """`[rows, terms, M]`: the gradient for the table."""
    return _bind(deposit_p, slots, y, *weights.values(), orders=tuple(weights), rows=rows, terms=terms)[0]


def spread(slots: Locations, table: Array, y: Array, weights: Weights) -> Array:
    """`[N, K, M]`: the gradient for the gate."""
    return _bind(spread_p, slots.with_gate(None), table, y, *weights.values(), orders=tuple(weights))[0]


def pull(slots: Locations, table: Array, weights: Array, y: Array, order: int) -> list[Any]:
    """The gradients of `contract` with weights of one `order`: for those weights, and for the offset."""
    if order == table.shape[1] - 1:
        return [expand(slots, table, y, [order])[order], None]
    return _bind(pull_p, slots, table, weights, y, orders=(order, order + 1))


def _long_pull(slots: Locations, table: Array, weights: Array, y: Array, *, orders: tuple[int, int]) -> list[Array]:
    values, slopes = expand(slots, table, y, orders).values()
    return [values, (slopes * weights).sum(-1)]


def _long_push(
    slots: Locations, table: Array, weights: Array, weights_dot: Array, offset_dot: Array, *, orders: tuple[int, int]
) -> list[Array]:
    return [contract(slots, table, dict(zip(orders, (weights_dot, weights * offset_dot[..., None]))))]


# Operands are (row, offset, [gate], *others). The parameter `lift` is None if there is no gate.


def _bind(primitive: Primitive, slots: Locations, *others: Any, **params: Any) -> list[Array]:
    gate, lift = ((), None) if slots.gate is None else ((slots.gate,), slots.lift)
    operands = vary_alike((slots.row, slots.offset, *gate, *others))
    return primitive.bind(*operands, lift=lift, implementation=slots.implementation, period=slots.period, **params)


def _unpack(
    operands: Sequence[Any], lift: int | None, implementation: str | None, period: Any
) -> tuple[Locations, list[Any]]:
    row, offset, *others = operands
    gate = None if lift is None else others.pop(0)
    return Locations(row, offset, gate, implementation, lift or 0, period), others


def _primitive(name: str, shapes: Callable[..., list[tuple[int, ...]]], *, weights_from: int | None) -> Primitive:
    """`shapes` gives those of the results from those of the other operands, which end in weights at `weights_from`."""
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
    def _(
        *types: Any, lift: int | None, implementation: str | None, period: Any, **params: Any
    ) -> tuple[list[Any], set[Any]]:
        slots, others = _unpack(types, lift, implementation, period)
        like = slots.offset  # carries the dtype, the mesh and the axes that vary under shard_map
        atoms = None if name == "deposit" else next(filter(None, (t.sharding.spec[0] for t in types)), None)
        mesh = next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), like.sharding.mesh)

        def result(shape: tuple[int, ...]) -> Any:
            spec = jax.sharding.PartitionSpec(atoms, *[None] * (len(shape) - 1))
            return like.update(shape=shape, weak_type=False, sharding=jax.sharding.NamedSharding(mesh, spec))

        results = shapes(*like.shape, *(other.shape for other in others), **params)
        return list(map(result, results)), dispatch.effects(name, implementation)

    def lower(
        platform: str, ctx: Any, *values: Any, lift: int | None, implementation: str | None, period: Any, **params: Any
    ) -> Any:
        def run(kernel: Callable[..., Any], *operands: Array) -> list[Array]:
            slots, others = _unpack(operands, lift, implementation, period)
            gate = [] if name == "spread" else [None if lift is None else Gate(slots.gate, lift)]
            others = others if weights_from is None else [*others[:weights_from], others[weights_from:]]
            if name == "deposit" and period is not None:
                kernel = functools.partial(masked_deposit, kernel, period)
            return jax.tree.leaves(kernel(slots.row, slots.offset, *gate, *others, **params))

        return dispatch.lower(name, implementation, platform, ctx, run, values)

    mlir.register_lowering(primitive, functools.partial(lower, "other"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    return primitive


contract_p = _primitive("contract", lambda n, k, table, w, *_, orders: [(n, w[2], table[2])], weights_from=1)
expand_p = _primitive("expand", lambda n, k, table, y, orders: [(n, k, y[1])] * len(orders), weights_from=None)
deposit_p = _primitive("deposit", lambda n, k, y, *_, orders, rows, terms: [(rows, terms, y[2])], weights_from=1)
spread_p = _primitive("spread", lambda n, k, table, *_, orders: [(n, k, table[2])], weights_from=2)
push_p = _primitive("push", lambda n, k, table, w, *_, orders: [(n, w[2], table[2])], weights_from=None)
pull_p = _primitive("pull", lambda n, k, table, w, y, orders: [w, (n, k)], weights_from=None)

_LONG_WAYS: dict[Primitive, Callable[..., list[Array]]] = {push_p: _long_push, pull_p: _long_pull}


def _long_way(
    primitive: Primitive,
    operands: Sequence[Any],
    free: Sequence[int],
    *,
    lift: Any,
    implementation: Any,
    period: Any,
    orders: Any,
) -> Callable[..., list[Array]]:
    """`push` or `pull` in terms of the other primitives, as a function of the operands at the positions `free`."""

    def function(*values: Any) -> list[Array]:
        given = dict(zip(free, values))
        slots, others = _unpack(
            [given.get(i, operand) for i, operand in enumerate(operands)], lift, implementation, period
        )
        return _LONG_WAYS[primitive](slots, *others, orders=orders)

    return function


# Tangents


def _weighted_jvp(
    function: Callable[..., Array],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    lift: int | None,
    implementation: str | None,
    period: int | None,
    orders: tuple[int, ...],
    **params: Any,
) -> tuple[list[Array], list[Any]]:
    """The rule of `contract`, `deposit` and `spread`, whose operands are some factors of F, and then the weights."""
    slots, others = _unpack(primals, lift, implementation, period)
    moved, dots = _unpack([_or_none(t) for t in tangents], lift, implementation, period)
    factors, weights = others[: -len(orders)], dict(zip(orders, others[-len(orders) :]))
    out = function(slots, *factors, weights, **params)

    # The terms in the offset and in the weights share one pass over the table.
    changes = [(order, dot) for order, dot in zip(orders, dots[len(factors) :]) if dot is not None]
    if moved.offset is not None:
        degree = (params.get("terms") or factors[0].shape[1]) - 1
        changes += [(d + 1, part * moved.offset[..., None]) for d, part in weights.items() if d < degree]
    merged = {d: total_of(part for order, part in changes if order == d) for d in sorted(dict(changes))}
    terms = [function(slots, *factors, merged, **params)] if merged else []
    for i, dot in enumerate(dots[: len(factors)]):
        if dot is not None:
            dot = dot if i or function is deposit else straightened(dot, period)
            terms.append(function(slots, *factors[:i], dot, *factors[i + 1 :], weights, **params))
    if moved.gate is not None:
        terms.append(function(slots.with_gate(moved.gate), *factors, weights, **params))
    return [out], [_tangent(terms, out)]


def _expand_jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    lift: int | None,
    implementation: Any,
    period: Any,
    orders: tuple[int, ...],
) -> tuple[list[Array], list[Any]]:
    slots, [table, y] = _unpack(primals, lift, implementation, period)
    moved, [table_dot, y_dot] = _unpack([_or_none(t) for t in tangents], lift, implementation, period)
    raised = () if moved.offset is None else tuple(order + 1 for order in orders)
    out = expand(slots, table, y, orders + raised)
    terms = [{order - 1: out[order] * moved.offset[..., None] for order in raised if order in out}]
    if table_dot is not None:
        terms.append(expand(slots, straightened(table_dot, period), y, orders))
    if y_dot is not None:
        terms.append(expand(slots, table, y_dot, orders))
    if moved.gate is not None:
        terms.append(expand(slots.with_gate(moved.gate), table, y, orders))
    return [out[d] for d in orders], [_tangent([term[d] for term in terms if d in term], out[d]) for d in orders]


def _shortcut_jvp(primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    free = [i for i, tangent in enumerate(tangents) if i and _or_none(tangent) is not None]
    function = _long_way(primitive, primals, free, **params)
    return jax.jvp(function, [primals[i] for i in free], [tangents[i] for i in free])


def _or_none(tangent: Any) -> Any:
    return None if type(tangent) is ad.Zero else tangent


def _tangent(terms: list[Array], primal: Array) -> Any:
    return total_of(terms) if terms else ad.Zero(jax.typeof(primal).to_tangent_aval())


# Transposes


def _transpose(
    primitive: Primitive,
    cotangents: Sequence[Any],
    *operands: Any,
    lift: int | None,
    implementation: str | None,
    period: int | None,
    orders: tuple[int, ...],
    **table_shape: int,
) -> list[Any]:
    """The cotangent completes F. The answer is F without whichever operand is undefined."""
    given = {d: g for d, g in zip(orders, cotangents) if type(g) is not ad.Zero}
    if not given:
        return [None] * len(operands)
    slots, others = _unpack(operands, lift, implementation, period)
    weights = given if primitive is expand_p else dict(zip(orders, others[-len(orders) :]))
    if primitive is contract_p:
        table, y = others[0], cotangents[0]
    elif primitive is deposit_p:
        table, y = straightened(cotangents[0], period), others[0]
    else:
        table, y = others[:2]
        slots = slots.with_gate(cotangents[0]) if primitive is spread_p else slots

    found: list[tuple[Any, Array]]
    if ad.is_undefined_primal(table):
        found = [(table, deposit(slots, y, weights, *table.aval.shape[:2]))]
    elif ad.is_undefined_primal(y):
        found = [(y, contract(slots, table, weights))]
    elif ad.is_undefined_primal(slots.gate):
        found = [(slots.gate, spread(slots, table, y, weights))]
    else:
        wanted = [order for order, part in weights.items() if ad.is_undefined_primal(part)]
        found = [(weights[order], part) for order, part in expand(slots, table, y, wanted).items()]
    answers = {id(operand): answer for operand, answer in found}
    return [answers.pop(id(operand), None) for operand in operands]


def _shortcut_transpose(primitive: Primitive, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    free = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    given = [i for i, g in enumerate(cotangents) if type(g) is not ad.Zero]
    known = len(operands) - (1 if primitive is pull_p else 2)
    if not given:
        return [None] * len(operands)
    if free == list(range(known, len(operands))) and len(given) == len(cotangents):
        other = push_p if primitive is pull_p else pull_p
        return [None] * known + list(other.bind(*vary_alike((*operands[:known], *cotangents)), **params))
    function = _long_way(primitive, operands, free, **params)
    transposed = jax.linear_transpose(
        lambda *values: [out for i, out in enumerate(function(*values)) if i in given],
        *(operands[i].aval for i in free),
    )
    answers = dict(zip(free, transposed([cotangents[i] for i in given])))
    return [answers.get(i) for i in range(len(operands))]


# Batching


def _batch(
    primitive: Primitive, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    first = 2 + (params["lift"] is not None)
    shares_slots = all(axis is None for axis in axes[: first + 1])
    if shares_slots and primitive in _LONG_WAYS:
        outs = jax.vmap(_long_way(primitive, operands, range(len(operands)), **params), tuple(axes))(*operands)
        return outs, [0] * len(outs)
    if shares_slots and primitive in (contract_p, expand_p):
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


ad.primitive_jvps[expand_p] = _expand_jvp
for _each, _function in (contract_p, contract), (deposit_p, deposit), (spread_p, spread):
    ad.primitive_jvps[_each] = functools.partial(_weighted_jvp, _function)
for _each in _LONG_WAYS:
    ad.primitive_jvps[_each] = functools.partial(_shortcut_jvp, _each)
for _each in contract_p, expand_p, deposit_p, spread_p, push_p, pull_p:
    ad.primitive_transposes[_each] = functools.partial(
        _shortcut_transpose if _each in _LONG_WAYS else _transpose, _each
    )
    batching.primitive_batchers[_each] = functools.partial(_batch, _each)
