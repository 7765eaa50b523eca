import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import Table
from gradlib.tabulate import contract, lookup, primitives
from gradlib.tabulate.locating import locate
from tests.quick import quick_jit, slow_unless
from tests.tabulate.oracle import KNOTS, assert_close, plain_contract, plain_lookup, random_table, slots

pytestmark = pytest.mark.usefixtures("quick_compilation")

FWD, REV = jax.jacfwd, jax.jacrev


def moving_everything(gated, moves_knots):
    """A scalar loss of two numbers, each of which moves the knots, the rows, x, the weights and the gate at once."""
    rng = np.random.default_rng(0)
    table, (x, weights) = random_table(rng, 3), slots(rng, 2, 4, 2)
    x[0, :2] = KNOTS[2], KNOTS[-1]  # a power of zero, and the closed upper end
    start = [table.knots, table.coefficients, x, weights, *[rng.normal(size=(2, 4, 3))] * gated]
    directions = [0.1 * rng.normal(size=(2, *a.shape)) for a in start]

    def loss(op, s):
        knots, coefficients, x, weights, *gate = (a + jnp.tensordot(s, v, 1) for a, v in zip(start, directions))
        knots = knots if moves_knots else table.knots  # they make the third order slow to compile
        return jnp.sin(op(Table(knots, coefficients), x, weights, gate=next(iter(gate), None))).sum()

    return loss


def nest(modes, f):
    return quick_jit(functools.reduce(lambda g, mode: mode(g), modes, f))(jnp.zeros(2))


@functools.cache
def expected(order, gated):
    return nest([FWD] * order, functools.partial(moving_everything(gated, order < 3), plain_contract))


@pytest.mark.parametrize(
    ("modes", "gated"),
    [
        *((modes, True) for order in (1, 2) for modes in itertools.product((REV, FWD), repeat=order)),
        ((REV, REV, REV), False),
        ((FWD, REV, FWD), False),
        ((REV, FWD, REV), True),
    ],
    ids=lambda value: "-".join(mode.__name__ for mode in value) if isinstance(value, tuple) else f"gated={value}",
)
def test_contract_equals_plain_autodiff_in_every_argument(modes, gated):
    assert_close(
        nest(modes, functools.partial(moving_everything(gated, len(modes) < 3), contract)),
        expected(len(modes), gated),
        1e-11,
    )


@pytest.mark.parametrize("order", [0, 2, 4])
def test_lookup_equals_plain_autodiff_to_third_order(order):
    def as_contraction(read):
        return functools.partial(
            moving_everything(False, order == 4), lambda table, x, _, gate: read(table, x, order=order)
        )

    modes = (REV, FWD, FWD) if order == 0 else (REV, REV)
    assert_close(nest(modes, as_contraction(lookup)), nest([FWD] * len(modes), as_contraction(plain_lookup)), 1e-10)


def test_lookup_of_every_order():
    table, x = random_table(np.random.default_rng(1), 2), jnp.array([-3.0, -1, -0.3, 0.05, 2, 2.1])
    got, want = (jax.jit(lambda x, f=f: [f(table, x, order=d) for d in range(7)])(x) for f in (lookup, plain_lookup))
    assert_close(got, want)


@pytest.mark.parametrize("gated", [False, True])
def test_padding_changes_no_entry_of_the_first_or_second_derivatives(gated):
    rng = np.random.default_rng(2)
    table, (x, weights) = random_table(rng, 5), slots(rng, 6, 70, 4, live=[0, 1, 32, 33, 69, 70])
    x[3, 5:9] = x[3, -1]  # padding before real neighbours
    gate = rng.normal(size=(6, 70, 5)) if gated else None
    point = table, x, weights, gate
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), point)

    def derivatives(op):
        def loss(point):
            return jnp.sin(0.1 * op(*point[:3], gate=point[3])).sum()

        return quick_jit(lambda: jax.jvp(jax.value_and_grad(loss), (point,), (direction,)))()

    assert_close(derivatives(contract), derivatives(plain_contract), 1e-11)


def test_a_loss_on_forces_trains_the_function_behind_the_table():
    knots, x = jnp.linspace(0, 2, 60), jnp.array([0.3, 0.7, 1.9])

    def net(rates, x):
        return jnp.tanh(rates * x)

    def force_loss(rates, tabulated):
        def energy(x):
            if tabulated:
                table = Table.from_function(functools.partial(net, rates), knots)
                return (contract(table, x, x[:, None]) ** 2).sum()
            return ((x @ net(rates, x[:, None])) ** 2).sum()

        return (jax.grad(energy)(x) ** 2).sum()

    gradient = jax.jit(jax.grad(force_loss), static_argnums=1)
    assert_close(gradient(jnp.array([0.5, 1.5]), True), gradient(jnp.array([0.5, 1.5]), False), 1e-7)


@pytest.mark.parametrize("free", ["coefficients", "weights", "gate", "g"])
def test_the_gradient_in_x_transposes_in_whatever_it_is_linear_in(free):
    rng = np.random.default_rng(5)
    table, (x, weights) = random_table(rng, 3), slots(rng, 2, 4, 2)
    x = x.clip(KNOTS[0], KNOTS[-1])
    slots_ = primitives.Locations(*locate(table.knots, x, None), rng.normal(size=(2, 4, 3)), None)
    given = {
        "coefficients": table.coefficients,
        "weights": weights,
        "gate": slots_.gate,
        "g": rng.normal(size=(2, 2, 3)),
    }

    def ours(value):
        coefficients, weights, gate, g = (given | {free: value}).values()
        return primitives.pull(slots_.with_gate(gate), coefficients, weights, g, 0)[1]

    def plain(value):
        coefficients, weights, gate, g = (given | {free: value}).values()
        return jax.vjp(lambda x: plain_contract(Table(table.knots, coefficients), x, weights, gate), x)[1](g)[0]

    got = quick_jit(jax.linear_transpose(ours, given[free]))(x)
    assert_close(got, quick_jit(lambda value: jax.vjp(plain, value)[1](x))(given[free]))


@pytest.mark.parametrize("modes", slow_unless([(REV,)], [(REV,), (FWD,), (REV, REV), (FWD, REV), (REV, FWD)]))
def test_a_few_points_in_a_long_table_or_stack_leave_every_end_row_straight(modes):
    rng = np.random.default_rng(6)
    members, x = [random_table(rng, 1).padded(9) for _ in range(2)], np.array([-2.0, 0.5, 3.0])
    direction = rng.normal(size=(2, 2, 11, 6, 1))

    def loss(read, s):
        stack = Table.stack(members)
        return jnp.sin(read(Table(stack.knots, stack.coefficients + jnp.tensordot(s, direction, 1)), x + s[0])).sum()

    def plain(stack, x):
        return plain_lookup(Table(members[1].knots[4:], jnp.delete(stack.coefficients[1], np.arange(1, 5), axis=0)), x)

    want = nest([FWD] * len(modes), functools.partial(loss, plain))
    for read in functools.partial(lookup, which=1), lambda stack, x: lookup(stack[1], x):
        assert_close(nest(modes, functools.partial(loss, read)), want)


def test_a_gradient_claims_no_error():
    table = random_table(np.random.default_rng(3), 2)
    table = table.measure(lambda x: x * jnp.ones(2))
    gradient = jax.grad(lambda table: lookup(table, jnp.array([0.5, 3.0])).sum())(table)
    assert not gradient.seal.any() and gradient.error is None and gradient.coefficients.any()


def test_far_along_the_tangent_float32_stays_finite_at_second_order():
    table = random_table(np.random.default_rng(4), 2, dtype="float32")
    x, weights = jnp.array([-1e12, 1e12], "float32"), jnp.ones((2, 1), "float32")

    def slope_squared(op, table, x):
        return (jax.grad(lambda x: op(table, x, weights).sum())(x) ** 2).sum() + op(table, x, weights).sum()

    got = quick_jit(jax.value_and_grad(functools.partial(slope_squared, contract), (0, 1)))(table, x)
    wide = table.astype("float64"), x.astype("float64")
    assert_close(
        got, quick_jit(jax.value_and_grad(functools.partial(slope_squared, plain_contract), (0, 1)))(*wide), 1e-5
    )
