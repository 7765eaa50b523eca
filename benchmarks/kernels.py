"""DeePMD-kit's four table ops on the neighbours of liquid water, beside its own kernels."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import vesin

import gradlib
from benchmarks import harness, peer_kernels, systems
from gradlib import Table, tabulate

SLOTS, COMPONENTS = 92, 4
RADIAL = np.array([-1, 9, 45, 0.01, 0.1, -1])
ANGULAR = np.array([-9, 9, 45, 0.01, 0.1, -1])
NEW_PAGES = 2**25  # bytes, from which glibc never reuses freed memory


class Op(NamedTuple):
    """One of DeePMD-kit's four ops, with its arguments after `table_info`."""

    name: str
    info: np.ndarray
    inputs: list[np.ndarray]
    sizes: tuple[int, ...]
    """The integers that DeePMD-kit's kernels take last."""
    work: tuple[int, int]
    """The operations that no kernel can avoid, forward and backward, for each output of the table at each slot."""
    slots: int
    """How many slots need the table."""


class Case(NamedTuple):
    name: str
    contestants: dict[str, Callable[[], Any]]
    operations: float
    read: list[jax.Array]
    """The arguments that it must read, once for each pass."""


class Limits(NamedTuple):
    """What this machine does in a second."""

    operations: float
    """In a large matrix product."""
    bytes_read: float
    """In a pass over a large array."""
    bytes_allocated: float
    """In filling a large new array, whose pages the operating system must supply."""

    def seconds(self, case: Case, results: Any) -> float:
        """The time for the arithmetic of `case` or for its traffic, whichever is longer."""
        sizes = [result.nbytes for result in jax.tree.leaves(results)]
        writing = sum(size / (self.bytes_allocated if size >= NEW_PAGES else self.bytes_read) for size in sizes)
        reading = sum(array.nbytes for array in case.read) / self.bytes_read
        return max(case.operations / self.operations, reading + writing)


def water_slots(atoms: int) -> tuple[np.ndarray, np.ndarray]:
    """The environment matrix `[atoms, 92, 4]` of the hydrogen neighbours, nearest first, and which slots are live."""
    positions, types, cell = systems.water_box()
    centre, other, vectors = vesin.NeighborList(cutoff=6.0, full_list=True).compute(positions, cell, True, "ijD")
    d = np.tile([6.0, 0, 0], (len(positions), SLOTS, 1))
    for atom, row in enumerate(d):
        found = vectors[(centre == atom) & (types[other] == 1)]
        row[: len(found)] = found[np.argsort(np.linalg.norm(found, axis=1))][:SLOTS]
    r = np.linalg.norm(d, axis=-1, keepdims=True)
    u = np.clip((r - 0.5) / 5.5, 0, 1)
    s = (1 - u) ** 3 * (1 + 3 * u + 6 * u**2) / r
    em = np.concatenate([(s - 0.05) / 0.13, s * d / r / 0.08], axis=-1)  # the statistics of a water model, rounded
    chosen = np.arange(atoms) % len(em)
    return em[chosen], r[chosen, :, 0] < 6


def sine_table(info: np.ndarray, width: int, dtype: str) -> Table:
    lower, upper, end, fine, coarse = info[:5]
    parts = [(-end, lower, coarse)] * bool(lower == -upper) + [(lower, upper, fine), (upper, end, coarse)]
    knots = np.concatenate([*(a + h * np.arange(round((b - a) / h)) for a, b, h in parts), [end]])
    rates = np.linspace(0.3, 1.5, width)
    return Table.from_function(lambda x: jnp.sin(rates * (x + 7)), knots).astype(dtype)


def four_ops(em: np.ndarray, is_live: np.ndarray, width: int) -> Iterator[Op]:
    """Horner's rule takes 10 operations for the value and 8 for the slope, and a product takes 2 for each component."""
    atoms, live = len(em), int(is_live.sum())
    yield Op("se_a", RADIAL, [em[..., 0], em], (atoms, SLOTS, width, True, COMPONENTS), (18, 34), live)
    nearest = em[: max(atoms // 8, 1), :24, 1:] / 4
    q = np.einsum("njc,nkc->njk", nearest, nearest)
    yield Op("se_t", ANGULAR, [q, q], (*q.shape, width), (12, 22), q.size)
    two_embed = np.random.default_rng(0).normal(size=(atoms, SLOTS, width)) * is_live[..., None]
    sizes = atoms, SLOTS, width, True, COMPONENTS
    yield Op("se_atten", RADIAL, [em[..., 0], em, two_embed], sizes, (20, 44), live)
    yield Op("se_r", RADIAL, [em[..., 0]], (atoms, SLOTS, width), (10, 10), is_live.size)


def cases_of(op: Op, is_live: np.ndarray, width: int, dtype: str) -> Iterator[Case]:
    """Nothing is donated, and each call on either side allocates its results."""
    rng, function = np.random.default_rng(0), getattr(tabulate, f"tabulate_fusion_{op.name}")
    table, point = sine_table(op.info, width, dtype).to_deepmd()[0], [jnp.asarray(a, dtype) for a in op.inputs]
    dy = jnp.asarray(rng.normal(size=jax.eval_shape(lambda *a: function(table, op.info, *a), *point).shape), dtype)

    def peer(suffix: str, shapes: list[Any], *more: Any) -> list[Callable[[], Any]]:
        if not peer_kernels.is_installed():
            return []
        gate = [None] if op.name == "se_a" else []  # se_a and se_atten share their kernels
        shapes = shapes + gate if suffix == "_grad" else shapes
        kernel = op.name.replace("atten", "a") + suffix
        return [peer_kernels.bind(kernel, shapes, table, op.info, [*point, *gate, *more], op.sizes)]

    def case(name: str, derived: Callable[..., Any], extra: Any, peers: list[Any], work: int, read: list[Any]) -> Case:
        compiled = jax.jit(lambda table, *args: derived(functools.partial(function, table, op.info), *args))
        contestants = {"gradlib": lambda: compiled(table, point, extra)}
        if peers:
            contestants["DeePMD-kit"] = lambda: [call() for call in peers]
        return Case(f"{op.name} {name}", contestants, work * width * op.slots, read)

    def both(f: Callable[..., jax.Array], point: Any, dy: jax.Array) -> Any:
        out, pull = jax.vjp(f, *point)
        return out, pull(dy)

    def hvp(f: Callable[..., jax.Array], point: Any, direction: Any) -> Any:
        return gradlib.hvp(lambda p: (f(*p) ** 2).sum(), point, direction)

    forward, backward = peer("", [dy.shape]), peer("_grad", [a.shape for a in point], dy)
    yield case("forward + backward", both, dy, forward + backward, sum(op.work), [*point, *point, dy])
    yield case("forward", lambda f, point, _: f(*point), None, forward, op.work[0], point)
    yield case("backward", lambda *args: both(*args)[1], dy, backward, op.work[1], [*point, dy])
    if op.name == "se_a":
        dots = [jnp.asarray(rng.normal(size=a.shape) * m, dtype) for a, m in zip(point, (is_live, is_live[..., None]))]
        tangent = peer("_grad_grad", [dy.shape], *dots, None)
        yield case("tangent", lambda f, point, v: jax.jvp(f, point, v)[1], dots, tangent, 34, point + dots)
        yield case("Hessian-vector product", hvp, dots, [], 136, point + dots)


def hardware_limits(dtype: str) -> Limits:
    side, length = (1024, 2**24) if jax.default_backend() == "cpu" else (8192, 2**29)
    matrix, vector = jnp.ones((side, side), dtype), jnp.ones(length, dtype)
    product, total = jax.jit(functools.partial(jnp.matmul, precision="highest")), jax.jit(jnp.sum)
    runs = {"product": lambda: product(matrix, matrix), "pass": lambda: total(vector), "fill": lambda: -vector}
    amounts = 2 * side**3, vector.nbytes, vector.nbytes
    return Limits(*(amount / time.seconds for amount, time in zip(amounts, harness.race(runs, repeats=3).values())))


def measure(case: Case, is_live: np.ndarray, dtype: str, limits: Limits) -> list[object]:
    def on_live_slots(result: Any) -> list[np.ndarray]:
        """DeePMD-kit moves the gradients of all padded slots onto one."""
        leaves = map(np.asarray, jax.tree.leaves(result))
        return [leaf[is_live] if leaf.shape[:2] == is_live.shape else leaf for leaf in leaves]

    results = {who: run() for who, run in case.contestants.items()}
    if "DeePMD-kit" in results:
        tolerance = 1e-10 if dtype == "float64" else 1e-4
        harness.require_agreement(case.name, *map(on_live_slots, results.values()), tolerance)
    least = limits.seconds(case, results["gradlib"])
    del results
    ours, *theirs = harness.race(case.contestants, repeats=5).values()
    beside = [theirs[0], f"{theirs[0].seconds / ours.seconds:.2f}"] if theirs else ["-", "-"]
    return [case.name, ours, *beside, f"{least / ours.seconds:.0%}"]


def main(argv: list[str] | None = None) -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--atoms", type=int, default=1536 if on_cpu else 61440)
    parser.add_argument("--width", type=int, default=100 if on_cpu else 128)
    parser.add_argument("--dtypes", nargs="+", default=["float64", "float32"])
    parser.add_argument("--ops", nargs="+", default=["se_a", "se_t", "se_atten", "se_r"])
    options = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", True)
    em, is_live = water_slots(options.atoms)
    for dtype in options.dtypes:
        limits = hardware_limits(dtype)
        chosen = (op for op in four_ops(em, is_live, options.width) if op.name in options.ops)
        cases = (case for op in chosen for case in cases_of(op, is_live, options.width, dtype))
        harness.print_table(
            f"Table kernels: {options.atoms} atoms x {SLOTS} slots, width {options.width}, {dtype}, "
            f"{tabulate.default_implementation(dtype)} (limits: {limits.operations / 1e9:.0f} GFLOP/s, "
            f"{limits.bytes_read / 1e9:.0f} GB/s read, {limits.bytes_allocated / 1e9:.1f} GB/s into new pages)",
            ["", "gradlib", "DeePMD-kit", "speed-up", "of the limit"],
            [measure(case, is_live, dtype, limits) for case in cases],
        )


if __name__ == "__main__":
    main()
