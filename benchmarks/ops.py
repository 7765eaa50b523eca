"""Value plus gradient of representative ops, against JAX's own autodiff of the same function in `jax.numpy`.

python -m benchmarks.ops [WORD ...]     only the rows whose names hold one of the words
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import print_table, race, require_agreement
from gradlib import array, math
from gradlib._core import rules
from gradlib._core.tangents import in_both_modes

LIMIT = 1.1
SAFE: dict[str, Any] = {"mode": "fill", "wrap_negative_indices": False}  # the nearest to gradlib's rule for bad indices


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


def patches(x: jax.Array) -> jax.Array:
    """By slices, which on a CPU is far faster than `lax.conv_general_dilated_patches`."""
    padded, (_, rows, columns, _) = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), x.shape
    return jnp.concatenate([padded[:, i : i + rows, j : j + columns] for i in range(3) for j in range(3)], -1)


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
    times = race(runs, repeats=11, burst=0.02)
    ratio = times["ours"].seconds / times["plain"].seconds
    return [contest.name, "×".join(map(str, contest.floats[0])), times["ours"], times["plain"], f"{ratio:.2f}"], ratio


def tracing() -> None:
    """The price of forward mode: the time to trace `grad` of 160 ops, beside the same ops as plain `custom_vjp`s."""

    def model(x: jax.Array, w: jax.Array) -> jax.Array:
        for _ in range(20):
            x = math.tanh(math.add(math.matmul(x, w), 1.0))
            x = array.reshape(array.transpose(math.mul(array.gather(x, [1, 0, 2]), math.maximum(x, 0.0))), [3, 3])
        return x.sum()

    def trace() -> None:
        jax.make_jaxpr(jax.grad(lambda x, w: model(x, w), (0, 1)))(jnp.eye(3), jnp.eye(3))

    def trace_in_reverse_only() -> None:
        with mock.patch.object(rules, "in_both_modes", reverse_only):
            trace()

    times = race({"both modes": trace, "reverse only": trace_in_reverse_only})
    ratio = times["both modes"].seconds / times["reverse only"].seconds
    print_table("Tracing grad", [*times, "ratio"], [[*times.values(), f"{ratio:.2f}"]])


def reverse_only(function: jax.custom_vjp, _: None) -> Callable[..., Any]:
    """`function` itself, except within its own forward rule, where higher orders need it to have a tangent."""
    calls = itertools.count()
    return lambda *args: (in_both_modes(function) if next(calls) else function)(*args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    words, rng = parser.parse_args().words, np.random.default_rng(0)
    chosen = [contest for contest in contests(rng) if any(word in contest.name for word in words)]
    if not chosen:
        parser.error(f"no row's name holds any of {words}")
    rows, ratios = zip(*(measure(contest, rng) for contest in chosen))
    print_table("Value plus gradient under jit, float32", ["op", "first argument", "gradlib", "JAX", "ratio"], rows)
    print(f"\n{sum(ratio <= LIMIT for ratio in ratios)} of {len(ratios)} ratios are at most {LIMIT}.")
    tracing()


if __name__ == "__main__":
    main()
