"""JAX does not promise how often a callback runs, so each count is pinned here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradlib import debug
from tests.debug.nestings import NESTINGS, scan


@pytest.mark.parametrize("nesting", NESTINGS)
def test_summaries_and_print_happen_once_per_execution(nesting, log, printed):
    def f(x, i):
        debug.scalar_summary("unused", x, step=i)
        debug.scalar_summary("constant", 5.0, step=i)
        return jnp.sin(debug.print(x, message="here") + debug.scalar_summary("used", x))

    nest, count = NESTINGS[nesting]
    nest(f)(np.float64(0.5))
    found = log.scalars()
    assert [step for step, _ in found["unused"]] == list(range(count))
    assert found["unused"][0] == (0, 0.5)
    assert found["constant"] == [(i, 5.0) for i in range(count)]
    assert len(found["used"]) == count
    assert printed() == ["here"] * count


def test_a_summary_does_not_stop_plain_forward_mode(log):
    f = jax.jit(lambda x: x**2 + debug.scalar_summary("x", x))
    assert jax.jvp(f, (3.0,), (1.0,)) == (9, 6)
    assert log.scalars() == {"x": [(0, 3.0)]}


def test_a_branch_not_taken_writes_nothing(log):
    jax.jit(
        lambda x: jax.lax.cond(x > 0, lambda: debug.scalar_summary("yes", x), lambda: debug.scalar_summary("no", x))
    )(1.0)
    assert list(log.scalars()) == ["yes"]


def test_lanes_are_named_outermost_first(log):
    def f(x, step):
        return x * (1 + debug.scalar_summary("x", x, step=step))

    x = jnp.arange(6.0).reshape(2, 3)
    jax.jit(jax.vmap(jax.vmap(jax.grad(jax.checkpoint(f)), (0, None))))(x, jnp.array([10, 20]))
    assert log.scalars() == {f"x/{i}/{j}": [(10 + 10 * i, 3 * i + j)] for i in range(2) for j in range(3)}


def test_lanes_under_grad_of_scan_and_with_only_the_step_batched(log):
    def f(x, i):
        debug.scalar_summary("x", x, step=i)
        return 2 * x

    jax.jit(jax.grad(lambda x: jax.vmap(scan(f))(x).sum()))(jnp.array([1.0, 3.0]))
    jax.vmap(lambda step: debug.scalar_summary("one", 1.0, step=step))(jnp.array([4, 5]))
    expected = {"x/0": [(0, 1), (1, 2), (2, 4)], "x/1": [(0, 3), (1, 6), (2, 12)], "one/0": [(4, 1)], "one/1": [(5, 1)]}
    assert log.scalars() == expected


def test_a_sharded_array_is_written_once_and_shard_map_once_per_shard(log):
    mesh = Mesh(jax.devices(), "i")
    x = jax.device_put(jnp.arange(4.0), NamedSharding(mesh, P("i")))
    jax.jit(lambda x: x + debug.histogram_summary("whole", x))(x).block_until_ready()
    by_shard = jax.shard_map(
        lambda x: x + debug.scalar_summary("shard", x), mesh=mesh, in_specs=P("i"), out_specs=P("i")
    )
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: by_shard(x).sum()))(x), np.ones(4))
    assert [event.histogram_value.num for event in log.read().Histograms("whole")] == [4]
    assert log.scalars() == {"shard": [(0, 0), (0, 1), (0, 2), (0, 3)]}
