import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradlib
from gradlib import Table, tabulate
from gradlib.tabulate import contract, ends, lookup
from tests.quick import quick_jit, slow_unless
from tests.tabulate.oracle import assert_close, plain_contract, plain_lookup, random_table, slots


@pytest.fixture
def inputs():
    rng = np.random.default_rng(0)
    return random_table(rng, 3), *map(jnp.asarray, slots(rng, 8, 30, 2, live=range(4, 28, 3)))


def gradients(op):
    return jax.value_and_grad(lambda *args: jnp.sin(0.1 * op(*args)).sum(), (0, 1, 2))


def second_order(op):
    """The gradient of a loss on forces, which runs all three primitives."""
    return jax.grad(lambda *args: (gradients(op)(*args)[1][1] ** 2).sum(), (0, 1, 2))


@pytest.mark.parametrize("axes", [(0, None, None, None), (None, 1, None, None), (None, None, 2, None), (0, 0, 1, 2)])
def test_vmap_over_any_arguments(axes):
    rng = np.random.default_rng(1)
    lanes = [(random_table(rng, 3), *slots(rng, 2, 4, 2), rng.normal(size=(2, 4, 3))) for _ in range(3)]
    args = [
        parts[0] if axis is None else jax.tree.map(lambda *a, axis=axis: jnp.stack(a, axis), *parts)
        for axis, parts in zip(axes, zip(*lanes))
    ]

    def batched(op):
        return quick_jit(jax.vmap(gradients(lambda t, x, w, gate: op(t, x, w, gate=gate)), axes))(*args)

    assert_close(batched(contract), batched(plain_contract))


@pytest.mark.slow
def test_hessian_reads_each_row_once_for_all_directions(inputs):
    table, x, weights = inputs
    hessians = [
        jax.hessian(lambda x, op=op: (op(table, x, weights[0]) ** 2).sum()) for op in (contract, plain_contract)
    ]
    assert "i32[30,30]" not in str(jax.make_jaxpr(hessians[0])(x[0]))
    assert_close(*(jax.jit(hessian)(x[0]) for hessian in hessians))


def test_second_order_through_scan_and_checkpoint(inputs):
    def scanned(table, x, weights):
        return jax.lax.map(jax.checkpoint(lambda atom: jnp.tanh(0.1 * contract(table, *atom))), (x, weights))

    want = quick_jit(second_order(lambda *args: jnp.tanh(0.1 * plain_contract(*args))))(*inputs)
    assert_close(quick_jit(second_order(scanned))(*inputs), want)


def test_linearize_and_forward_mode(inputs):
    table, x, weights = inputs
    want = jax.jvp(lambda x: plain_contract(table, x, weights), (x,), (x,))[1]
    assert_close(jax.linearize(lambda x: contract(table, x, weights), x)[1](x), want)
    assert_close(jax.jvp(gradlib.forward_mode(lambda x: contract(table, x, weights)), (x,), (x,))[1], want)


def test_without_jit(inputs):
    table, x, weights = inputs
    want = quick_jit(gradients(plain_contract))(*inputs)
    with jax.disable_jit():
        assert_close(gradients(contract)(table, x, weights), want)


def mesh_of(kind):
    return jax.sharding.Mesh(jax.devices("cpu"), ["atoms"], axis_types=(kind,))


def spread(mesh, table, *arrays):
    return jax.device_put(table, NamedSharding(mesh, P())), *jax.device_put(arrays, NamedSharding(mesh, P("atoms")))


def test_shard_map(inputs):
    mesh = mesh_of(AxisType.Auto)
    op = jax.shard_map(contract, mesh=mesh, in_specs=(P(), P("atoms"), P("atoms")), out_specs=P("atoms"))
    assert_close(quick_jit(second_order(op))(*spread(mesh, *inputs)), quick_jit(second_order(plain_contract))(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("op", [contract, jax.vmap(contract, (None, 0, 0))], ids=["direct", "vmap"])
def test_sharded_atoms_stay_sharded(inputs, kind, op):
    mesh, want = mesh_of(kind), quick_jit(gradients(plain_contract))(*inputs)
    args = spread(mesh, *inputs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradients(op)).lower(*args).compile()
        got = compiled(*args)
    assert_close(got, want)
    assert "all-gather" not in compiled.as_text()
    assert got[1][1].sharding.is_equivalent_to(args[1].sharding, 2)


def test_lookup_under_explicit_axes_with_no_mesh_set(inputs):
    table, x, _ = inputs
    out = lookup(table, spread(mesh_of(AxisType.Explicit), table, x)[1])
    assert_close(out, plain_lookup(table, x))
    assert out.sharding.spec[0] == "atoms"


GRID, INFO = np.linspace(0, 3, 8), np.array([-1, 1, 3, 1, 2, -1.0])


def in_pairs(x):
    return jnp.stack([x, x * x], axis=-1)


def rows_of(shared):
    return jnp.outer(shared[:4, 0], np.arange(12.0) / 99)


# Each is a function of a batch [8, 8] and of an array [8, 2] that all devices share.
ON_A_BATCH = {
    "values in lanes": lambda batch, shared: jax.vmap(lambda lane: Table.from_values(GRID, lane)(shared))(batch),
    "knots in lanes": lambda batch, shared: jax.vmap(lambda lane: Table.from_values(GRID + lane / 99, shared)(1.0))(
        batch
    ),
    "function in lanes": lambda batch, shared: jax.vmap(
        lambda lane: Table.from_function(lambda x: jnp.sin(lane[:2] * x), GRID)(shared)
    )(batch),
    "stack in lanes": lambda batch, shared: jax.vmap(
        lambda lane: Table.stack([Table.from_values(GRID, each) for each in (lane, shared[:, 0])])(1.0, which=[0, 1])
    )(batch),
    "weights in lanes": lambda batch, shared: jax.vmap(
        lambda lane: contract(Table.from_values(GRID, shared), shared[:, 0], in_pairs(lane), gate=in_pairs(lane))
    )(batch),
    "lanes in lanes": lambda batch, shared: jax.vmap(jax.vmap(Table.from_values(GRID, shared, outside="periodic")))(
        batch
    ),
    "sharded knots": lambda batch, shared: Table.from_function(lambda x: jnp.sin(9 * x), GRID + batch[:, 0] / 99)(
        shared
    ),
    "flat em_x": lambda batch, shared: tabulate.tabulate_fusion_se_t(
        rows_of(shared), INFO, batch.reshape(8, 2, 4).reshape(16, 4), batch.reshape(8, 2, 4)
    ),
    "table_info in lanes": lambda batch, shared: jax.vmap(
        lambda lane: tabulate.tabulate_fusion_se_r(rows_of(shared), INFO * (1 + lane[0] / 99), shared)
    )(batch),
}


@pytest.mark.parametrize("name", slow_unless(["values in lanes"], ON_A_BATCH))
def test_value_and_gradient_with_a_batch_on_an_explicit_axis(name):
    rng, mesh = np.random.default_rng(0), mesh_of(AxisType.Explicit)
    batch, shared = rng.uniform(0, 3, (8, 8)), rng.uniform(0, 3, (8, 2))
    run = quick_jit(jax.value_and_grad(lambda *args: (ON_A_BATCH[name](*args) ** 2).sum(), (0, 1)))
    want = run(batch, shared)
    with jax.set_mesh(mesh):
        assert_close(run(*spread(mesh, shared, batch)[::-1]), want, 1e-11)


def symbolic_like(table):
    members, rows, width = jax.export.symbolic_shape("members, rows, width")
    stack = (members,) * (table.knots.ndim - 1)
    shapes = (*stack, rows + 1), (*stack, rows + 2, 6, width), (*stack, 5)
    return jax.tree.unflatten(jax.tree.structure(table), [jax.ShapeDtypeStruct(shape, float) for shape in shapes])


@pytest.mark.parametrize(
    ("outside", "is_stacked"), [("periodic", False), pytest.param(("nan", "zero"), True, marks=pytest.mark.slow)]
)
def test_a_serialised_export_takes_and_returns_tables_of_any_shape(outside, is_stacked):
    pytest.importorskip("flatbuffers")
    rng, options = np.random.default_rng(0), {"which": 0} if is_stacked else {}
    x, ids = rng.uniform(-1, 2.5, 6), np.arange(6) % 2

    def loss(table, x):
        sums = tabulate.segment_contract(table, x, in_pairs(x), ids, 2, **options) if is_stacked else x
        return (table(x, **options) ** 2).sum() + (sums**2).sum()

    tables = [random_table(rng, width, np.linspace(-1, 2, count)) for width, count in ((1, 2), (3, 12))]
    tables = [dataclasses.replace(table, ends=ends.checked(outside)) for table in tables]
    tables = [Table.stack([table] * table.width) for table in tables] if is_stacked else tables
    run = jax.value_and_grad(loss)
    exported = jax.export.deserialize(jax.export.export(jax.jit(run))(symbolic_like(tables[0]), x).serialize())
    for table in tables:
        found = quick_jit(exported.call)(table, x)
        assert found[1].outside == outside
        assert_close(found, quick_jit(run)(table, x))


@pytest.mark.slow
def test_tables_are_built_on_a_symbolic_number_of_knots():
    def rebuilt(knots):
        table = Table.from_values(knots, jnp.sin(knots))
        return table, table.with_function(jnp.cos), Table.from_values(knots, knots, outside="periodic")

    shape = jax.export.symbolic_shape("count", constraints=["count >= 8"])
    exported, knots = jax.export.export(jax.jit(rebuilt))(jax.ShapeDtypeStruct(shape, float)), np.geomspace(0.1, 3, 9)
    assert_close(quick_jit(exported.call)(knots), quick_jit(rebuilt)(knots), 1e-10)


@pytest.mark.parametrize("stack", slow_unless([(2,)], [(), (2,)]))
def test_the_gradient_through_a_scan_does_not_save_the_table_at_each_step(stack):
    table = Table(jax.ShapeDtypeStruct((*stack, 1001), float), jax.ShapeDtypeStruct((*stack, 1002, 6, 1), float))

    def last(table):
        return jax.lax.scan(lambda y, _: (y + table(y, which=1 if stack else None)[0], None), 0.1, length=500)[0]

    plan = quick_jit(jax.grad(last)).lower(table).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 10 * table.coefficients.size * 8


@pytest.mark.slow
def test_memory_has_no_slots_by_width_term_at_second_order():
    atoms, count, width = 2048, 128, 128
    table = Table(jax.ShapeDtypeStruct((65,), float), jax.ShapeDtypeStruct((66, 6, width), float))
    args = table, jax.ShapeDtypeStruct((atoms, count), float), jax.ShapeDtypeStruct((atoms, count, 1), float)
    plan = jax.jit(second_order(contract)).lower(*args).compile().memory_analysis()
    assert plan.temp_size_in_bytes < atoms * count * width * 8 / 4
