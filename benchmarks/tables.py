"""Small uses of a table, each beside the plain way to do the same: without `jit`, on even knots, and in a `scan`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.interpolate import PPoly

from benchmarks.harness import print_table, race, require_agreement
from gradlib import Table
from gradlib.tabulate import contract, lookup

Row = tuple[str, Callable[[], Any], str, Callable[[], Any]]
LOWER, UPPER = -1.0, 4.0


def even_table(rows: int, width: int = 1) -> Table:
    rates = np.linspace(2, 1, width)
    return Table.from_function(lambda x: jnp.tanh(rates * x), np.linspace(LOWER, UPPER, rows + 1))


def without_jit() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for points, width in (1, 1), (100, 1), (100, 32), (10_000, 1):
        table, x = even_table(200, width), rng.uniform(0, 3, points)
        same = PPoly(np.array(table.coefficients)[1:-1, ::-1].transpose(1, 0, 2), np.array(table.knots))
        size = f"{points:,} × {width}"
        yield f"table(x), {size}", functools.partial(table, x), "PPoly", functools.partial(same, x)
        if points == 100:
            weights = rng.normal(size=(points, 4))
            slopes = functools.partial(lookup, table, x, order=1), "PPoly", functools.partial(same, x, 1)
            yield f"lookup(order=1), {size}", *slopes
            product = functools.partial(lambda same, x, weights: weights.T @ same(x), same, x, weights)
            yield f"contract, {size}", functools.partial(contract, table, x, weights), "PPoly and a product", product


def computed_index(table: Table, x: jax.Array) -> jax.Array:
    index = ((x - LOWER) * (table.rows / (UPPER - LOWER))).astype("int32").clip(0, table.rows - 1)
    offset = (x - jax.lax.stop_gradient(table.knots)[index])[..., None]
    return functools.reduce(lambda total, p: total * offset + table.coefficients[index + 1, p], range(5, -1, -1), 0.0)


def on_even_knots() -> Iterator[Row]:
    table, x = even_table(1000), jnp.asarray(np.random.default_rng(0).uniform(0, 3, 1_000_000))
    ours, plain = (functools.partial(jax.jit(f), table, x) for f in (lookup, computed_index))
    yield "lookup under jit, 1,000,000 × 1, on even knots", ours, "a computed index", plain


def gradient_in_scan(evaluate: Callable[[Table, jax.Array], jax.Array], rows: int) -> Callable[[], jax.Array]:
    """The gradient for the table's coefficients, through 10,000 Euler steps of a scalar."""

    def end(table: Table) -> jax.Array:
        return jax.lax.scan(lambda y, _: (y + 1e-4 * evaluate(table, y)[0], None), 0.1234567, length=10_000)[0]

    gradient, table = jax.jit(jax.grad(end)), even_table(rows)
    return lambda: gradient(table).coefficients


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rows = []

    def measure(name: str, ours: Callable[[], Any], other: str, theirs: Callable[[], Any]) -> None:
        times = race({"ours": ours, "theirs": theirs}, burst=0.02)
        rows.append(
            [name, times["ours"], other, times["theirs"], f"{times['ours'].seconds / times['theirs'].seconds:.2f}"]
        )

    for name, ours, other, theirs in (*without_jit(), *on_even_knots()):
        require_agreement(name, ours(), theirs(), 1e-10)
        measure(name, ours, other, theirs)
    short, long = (gradient_in_scan(lookup, count) for count in (100, 10_000))
    require_agreement("the gradient in a scan", long(), gradient_in_scan(computed_index, 10_000)(), 1e-10)
    measure("the gradient through a scan, 10,000 rows", long, "100 rows", short)
    print_table(
        "Small uses of a table, float64. Sizes are points × width", ["", "time", "beside", "its time", "ratio"], rows
    )


if __name__ == "__main__":
    main()
