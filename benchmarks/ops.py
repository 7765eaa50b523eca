"""The array and math ops, against the same functions in `jax.numpy` and JAX's own autodiff.

python -m benchmarks.ops [WORD ...]     only the rows whose names hold one of the words
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import print_table, race, require_agreement
from benchmarks.twins import SAFE, patches, twins
from gradlib import array, math

LIMIT = 1.1


class Contest(NamedTuple):
    name: str
    ours: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    floats: list[tuple[int, ...]]
    """The shapes of the arguments that get a gradient."""
    integers: tuple[np.ndarray, ...] = ()


def contests(rng: np.random.Generator) -> Iterator[Contest]:
    rows = rng.integers(0, 4096, (8192, 1), np.int32)
    cells = rng.integers(0, 512, (100_000, 2), np.int32)
    table, updates = (4096, 64), (8192, 64)
    yield Contest("gather", array.gather, lambda x, i: x.at[i].get(**SAFE), [table], (rows[:, 0],))
    yield Contest(
        "gather_nd",
        array.gather_nd,
        lambda x, i: x.at[i[:, 0], i[:, 1]].get(**SAFE),
        [(512, 512)],
        (cells,),
    )
    yield Contest(
        "scatter_nd",
        lambda u, i: array.scatter_nd(i, u, table),
        lambda u, i: jnp.zeros(table, u.dtype).at[i[:, 0]].add(u, **SAFE),
        [updates],
        (rows,),
    )
    for scatter, method, indices in [
        (array.tensor_scatter_add, "add", rows),
        (array.tensor_scatter_max, "max", rows),
        # With duplicates `.at[].set` promises no order, so the two sides could not be compared.
        (array.tensor_scatter_update, "set", rng.permutation(4096)[:3000, None].astype(np.int32)),
    ]:
        yield Contest(
            scatter.__name__,
            lambda x, u, i, scatter=scatter: scatter(x, i, u),
            lambda x, u, i, method=method: getattr(x.at[i[:, 0]], method)(u, **SAFE),
            [table, (len(indices), 64)],
            (indices,),
        )

    window = {"sizes": [1, 3, 3, 1], "strides": [1, 1, 1, 1], "rates": [1, 1, 1, 1], "padding": "SAME"}
    for images in ((8, 32, 32, 16), (4, 96, 96, 3), (32, 64, 64, 1)):
        yield Contest(
            "extract_image_patches", functools.partial(array.extract_image_patches, **window), patches, [images]
        )
    margins = [[0, 0], [3, 3], [3, 3], [0, 0]]
    for mode in ("constant", "reflect"):
        yield Contest(
            f"pad, {mode}",
            functools.partial(array.pad, paddings=margins, mode=mode),
            functools.partial(jnp.pad, pad_width=margins, mode=mode),
            [(8, 64, 64, 16)],
        )
    yield Contest("tile", lambda x: array.tile(x, [4, 4]), lambda x: jnp.tile(x, (4, 4)), [(256, 256)])
    yield Contest(
        "strided_slice",
        lambda x: array.strided_slice(x, [1, 999], [999, 1], [2, -3]),
        lambda x: x[1:999:2, 999:1:-3],
        [(1024, 1024)],
    )
    yield Contest("matrix_diag_part", array.matrix_diag_part, lambda x: jnp.diagonal(x, 0, -2, -1), [(64, 128, 128)])
    yield Contest("matmul", math.matmul, functools.partial(jnp.matmul, precision="highest"), [(384, 384), (384, 384)])
    yield Contest("maximum", math.maximum, jnp.maximum, [(1024, 512), (1024, 512)])
    yield Contest("tanh", math.tanh, jnp.tanh, [(1024, 512)])


def value_and_gradient(f: Callable[..., jax.Array], floats: list, integers: tuple, cotangent: jax.Array) -> Any:
    value, pull = jax.vjp(lambda *xs: f(*xs, *integers), *floats)
    return value, pull(cotangent)


def measure(contest: Contest, rng: np.random.Generator) -> tuple[list[object], float]:
    floats = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in contest.floats]
    integers = tuple(map(jnp.asarray, contest.integers))
    result = jax.eval_shape(contest.plain, *floats, *integers)
    args = floats, integers, jnp.asarray(rng.standard_normal(result.shape, np.float32))
    sides = {"ours": contest.ours, "plain": contest.plain}
    runs = {
        side: functools.partial(jax.jit(functools.partial(value_and_gradient, f)), *args) for side, f in sides.items()
    }
    require_agreement(contest.name, runs["ours"](), runs["plain"](), 1e-5)
    times = race(runs, repeats=7, burst=0.02)
    ratio = times["ours"].seconds / times["plain"].seconds
    return [contest.name, "×".join(map(str, contest.floats[0])), times["ours"], times["plain"], f"{ratio:.2f}"], ratio


def _gradient(f: Callable[..., Any], *arguments: jax.Array) -> Any:
    floats = [i for i, x in enumerate(arguments) if x.dtype.kind == "f"]
    return jax.grad(lambda *xs: sum((y**2).sum() for y in jax.tree.leaves(f(*xs))) * 1.0, floats)(*arguments)


def _in_four_lanes(f: Callable[..., Any], *arguments: jax.Array) -> Any:
    return jax.vmap(f)(*(jnp.stack([x] * 4) for x in arguments))


# How to call an op, and the side of the arrays. In small arrays the time goes to Python.
WAYS: dict[str, tuple[Callable[..., Callable[..., Any]], int]] = {
    "eager": (lambda f: f, 32),
    "eager-large": (lambda f: f, 512),
    "eager-grad": (lambda f: functools.partial(_gradient, f), 32),
    "jit-grad": (lambda f: jax.jit(functools.partial(_gradient, f)), 512),
    "jit-vmap": (lambda f: jax.jit(functools.partial(_in_four_lanes, f)), 256),
}


def every_op(way: str, words: list[str]) -> None:
    """Prints the ten ops that fare worst when they are called in that way."""
    transform, side = WAYS[way]
    rows = []
    for name, (ours, plain, arguments) in twins(side).items():
        has_floats = any(x.dtype.kind == "f" for x in arguments)
        if any(word in name for word in words) and (has_floats or "grad" not in way):
            runs = {"ours": functools.partial(transform(ours), *arguments)}
            runs["plain"] = functools.partial(transform(plain), *arguments)
            require_agreement(name, runs["ours"](), runs["plain"](), 1e-9)
            rows.append([name, *_beside(race(runs, repeats=5, burst=0.005, pause=0))])
    rows.sort(key=lambda row: -float(str(row[-1])))
    title = (
        f"The worst of {len(rows)} calls: {way}, {side}×{side}, float64. The median ratio is {rows[len(rows) // 2][-1]}"
    )
    print_table(title, ["op", "gradlib", "JAX", "ratio"], rows[:10])


def tracing() -> None:
    """The time to trace `grad` of 200 ops."""
    order = np.array([1, 0, 2])

    def ours(x: jax.Array, w: jax.Array) -> jax.Array:
        x = math.tanh(math.add(math.matmul(x, w), 1.0))
        return array.reshape(array.transpose(math.mul(array.gather(x, order), math.maximum(x, 0.0))), [3, 3])

    def plain(x: jax.Array, w: jax.Array) -> jax.Array:
        x = jnp.tanh(jnp.matmul(x, w) + 1.0)
        return (jnp.take(x, order, 0) * jnp.maximum(x, 0.0)).T.reshape(3, 3)

    def trace(layer: Callable[..., jax.Array]) -> None:
        def model(x: jax.Array, w: jax.Array) -> jax.Array:
            return functools.reduce(layer, [w] * 25, x).sum()

        jax.make_jaxpr(jax.grad(model, (0, 1)))(jnp.eye(3), jnp.eye(3))

    times = race({"ours": functools.partial(trace, ours), "plain": functools.partial(trace, plain)})
    print_table("Tracing grad of 200 ops", ["gradlib", "JAX", "ratio"], [_beside(times)])


def _beside(times: dict[str, Any]) -> list[object]:
    return [times["ours"], times["plain"], f"{times['ours'].seconds / times['plain'].seconds:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["eager"], help="how to call every op")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if not any(word in name for word in options.words for name in twins(8)):
        parser.error(f"no row's name holds any of {options.words}")
    if chosen := [contest for contest in contests(rng) if any(word in contest.name for word in options.words)]:
        rows, ratios = zip(*(measure(contest, rng) for contest in chosen))
        print_table("Value plus gradient under jit, float32", ["op", "first argument", "gradlib", "JAX", "ratio"], rows)
        print(f"\n{sum(ratio <= LIMIT for ratio in ratios)} of {len(ratios)} ratios are at most {LIMIT}.")
    jax.config.update("jax_enable_x64", True)
    for way in options.ways:
        every_op(way, options.words)
    tracing()


if __name__ == "__main__":
    main()
