"""Forces through a convolution over 100,000 edges: `segment_contract` beside the other ways to write it."""

import argparse
import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import peak_bytes, print_table, race, require_agreement
from gradlib import Table
from gradlib.tabulate import segment_contract

EDGES, ATOMS, WIDTH, CUTOFF = 100_000, 2_500, 128, 5.0


def network(layers: list[jax.Array], r: jax.Array) -> jax.Array:
    """A radial network as in NequIP: eight sines, and two hidden layers."""
    x = jnp.sin(r[..., None] * np.pi / CUTOFF * jnp.arange(1, 9)) / r[..., None]
    for w in layers[:-1]:
        x = jax.nn.silu(x @ w)
    return x @ layers[-1]


def forces(convolve: Callable[..., Any], components: int, radial: Any, vectors: jax.Array, *rest: Any) -> jax.Array:
    def energy(vectors: jax.Array) -> jax.Array:
        r = jnp.linalg.norm(vectors, axis=1)
        weights = jnp.column_stack([1 - r / CUTOFF, vectors / r[:, None]])[:, :components]
        return (convolve(radial, r, weights, *rest) ** 2).sum()

    return -jax.grad(energy)(vectors)


def summed(evaluate: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def convolve(radial: Any, r: jax.Array, weights: jax.Array, ids: jax.Array, gate: Any) -> jax.Array:
        values = evaluate(radial, r) * (1 if gate is None else gate)
        return jax.ops.segment_sum(weights[:, :, None] * values[:, None], ids, ATOMS, indices_are_sorted=True)

    return convolve


def fused(table: Table, r: jax.Array, weights: jax.Array, ids: jax.Array, gate: Any) -> jax.Array:
    return segment_contract(table, r, weights, ids, ATOMS, gate=gate, indices_are_sorted=True)


def measure(dtype: str, components: int, is_gated: bool) -> None:
    rng, sizes = np.random.default_rng(0), (8, 64, 64, WIDTH)
    layers = [jnp.asarray(rng.normal(size=shape) / np.sqrt(shape[0]), dtype) for shape in itertools.pairwise(sizes)]
    table = Table.fit(functools.partial(network, layers), 0.5, CUTOFF, tol=1e-6, dtype=dtype)
    ways = {
        "segment_contract": (fused, table),
        "lookup and segment_sum": (summed(Table.__call__), table),
        "the network": (summed(network), layers),
    }
    if importlib.util.find_spec("interpax"):
        import interpax

        spline = interpax.Interpolator1D(table.knots, table(table.knots), method="cubic2")
        ways["interpax's cubic spline"] = summed(lambda spline, r: spline(r)), spline

    directions = rng.normal(size=(EDGES, 3))
    lengths = CUTOFF * rng.uniform(0.01, 1, (EDGES, 1)) ** (1 / 3)
    vectors = jnp.asarray(lengths * directions / np.linalg.norm(directions, axis=1, keepdims=True), dtype)
    gate = jnp.asarray(rng.normal(size=(EDGES, WIDTH)), dtype) if is_gated else None
    edges = vectors, jnp.asarray(np.sort(rng.integers(ATOMS, size=EDGES))), gate
    functions = {
        name: (jax.jit(functools.partial(forces, way[0], components)), way[1], *edges) for name, way in ways.items()
    }
    runs = {name: functools.partial(*call) for name, call in functions.items()}
    for name, run in runs.items():
        require_agreement(name, run(), runs["the network"](), 1e-3)
    times, memory = race(runs, repeats=3), {name: peak_bytes(*call) for name, call in functions.items()}
    first = times["segment_contract"].seconds
    rows = [
        [name, times[name], f"{times[name].seconds / first:.2f}", f"{memory[name] / 2**20:.0f} MiB"] for name in runs
    ]
    title = (
        f"Forces over {EDGES:,} edges of width {WIDTH}, {components} components, {dtype}{', with a gate' * is_gated}"
    )
    print_table(title, ["through", "time", "÷ segment_contract", "memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    for components, is_gated in itertools.product((4, 1), (False, True)):
        measure(options.dtype, components, is_gated)


if __name__ == "__main__":
    main()
