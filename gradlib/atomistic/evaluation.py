"""Energies and forces for a structure on the host.

The atoms go through one compiled function a block at a time, so that one compilation serves structures of any size,
and on a CPU the blocks run on all cores at once.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import numpy as np

from gradlib.atomistic import neighbor_list
from gradlib.atomistic.diagnostics import Survey, report, survey
from gradlib.atomistic.energy import Sites, site_gradients
from gradlib.atomistic.neighbor_list import Blocks, Layout, Neighbors
from gradlib.atomistic.search import find_pairs
from gradlib.atomistic.structure import Structure

if TYPE_CHECKING:
    from gradlib.atomistic.potential import Potential

T = TypeVar("T")
U = TypeVar("U")


class Evaluation(NamedTuple):
    """The result of `Potential.evaluate`, in float64 NumPy values.

    Attributes:
        energy: in eV.
        atomic_energy: [n], in eV.
        forces: [n, 3], in eV/Å.
        virial: [3, 3], in eV. ASE's stress is `-virial / volume`.
    """

    energy: float
    atomic_energy: np.ndarray
    forces: np.ndarray
    virial: np.ndarray


def host_neighbors(model: "Potential", structure: Structure, skin: float = 0.0) -> Neighbors:
    """A list in NumPy arrays, in one of few shapes, for `evaluate`. It warns of nothing; `evaluate` does."""
    n, type_count = len(structure.types), len(model.type_map)
    pairs = find_pairs(structure, model.rcut + skin)
    needed = neighbor_list.needed_slots(model, structure, pairs, skin)
    is_small = n <= 32
    widths = [
        [_rung(count, limit, is_small) if count or type_count <= 3 else 0 for count, limit in zip(counts, limits)]
        for counts, limits in zip(needed.tolist(), (part.settings.slots_by_type for part in model.parts))
    ]
    if jax.default_backend() == "cpu":
        size = 8 if is_small else 64
    else:
        size = 256 if n <= 1024 else 4096
    return neighbor_list.build(structure, pairs, neighbor_list.layout_for(model, widths), skin, needed, size)


def evaluate(
    model: "Potential", structure: Structure, neighbors: Neighbors, fparam: Any = None, aparam: Any = None
) -> Evaluation:
    """Evaluates `structure` with a list from `host_neighbors`, which must not be stale for it."""
    n = len(structure.types)
    fparam, aparam = model.fitting.checked_inputs(fparam, aparam, n, np)
    if not n:
        return Evaluation(np.float64(0), np.zeros(0), np.zeros((0, 3)), np.zeros((3, 3)))
    blocks = [Blocks(*arrays) for arrays in zip(*neighbors.blocks)]

    def sites_of(block: Blocks) -> Sites:
        return host_sites(model, structure, block, fparam, aparam)

    def run(block: Blocks) -> tuple[np.ndarray, np.ndarray, np.ndarray, Survey]:
        sites = sites_of(block)
        energies, slopes, virial, found = jax.tree.map(np.asarray, compiled(model, sites))
        return energies, slopes.astype(np.float64, copy=False), virial, found

    energies, forces, virial, surveys = np.zeros(n + 1), np.zeros((3, n + 1)), np.zeros((3, 3)), []
    compiled = compile_for(_evaluate_block, model, neighbors.layout, sites_of(blocks[0]))
    for block, (block_energies, slopes, block_virial, found) in zip(blocks, in_parallel(run, blocks)):
        energies[block.atoms] = block_energies
        index = block.index.ravel().astype(np.intp)
        for axis in range(3):
            np.subtract.at(forces[axis], index, slopes[..., axis].ravel())
            forces[axis, block.atoms] += slopes[..., axis].sum(1)
        virial += block_virial
        surveys.append(found)
    report_blocks(model, neighbors.blocks, surveys, n)
    energies = energies[:n] + model.fitting.offsets(np.float64, np)[structure.types]
    require_finite(model, energies, forces)
    return Evaluation(energies.sum(), energies, np.ascontiguousarray(forces[:, :n].T), (virial + virial.T) / 2)


def host_sites(model: "Potential", structure: Structure, block: Blocks, fparam: Any, aparam: Any) -> Sites:
    """The sites of one block. The vectors are formed in float64, so a large box costs a float32 model no accuracy."""
    positions, dtype = structure.positions, model.dtype
    vectors = positions.take(block.index, axis=0, mode="clip")
    vectors -= positions.take(block.atoms, axis=0, mode="clip")[:, None]
    if any(structure.pbc):
        vectors += block.shifts.astype(np.float64) @ structure.cell
    fparam = None if fparam is None else fparam.astype(dtype)
    aparam = None if aparam is None else aparam.take(block.atoms, axis=0, mode="clip").astype(dtype)
    return Sites(vectors.astype(dtype, copy=False), block.index < len(positions), block.types, fparam, aparam)


def compile_for(function: Any, model: "Potential", layout: Layout, *args: Any) -> Callable[..., Any]:
    """The jitted `function(layout, model, *args)` as a function of `(model, *args)` that any thread may call."""
    scope = functools.partial(jax.enable_x64, model.dtype == np.float64)  # JAX keeps this setting for each thread
    with scope():
        compiled = function.lower(layout, model, *args).compile()

    def call(*args: Any) -> Any:
        with scope():
            return compiled(*args)

    return call


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` on all cores, in order, and never far ahead of its consumer. Compiled calls release the GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pending: collections.deque[Future[U]] = collections.deque()
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(cores, thread_name_prefix="gradlib")
        stack.callback(pool.shutdown, cancel_futures=True)
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def report_blocks(model: "Potential", blocks: Blocks, surveys: list[Survey], n: int) -> None:
    """Warns about what the surveys of `blocks` found."""
    real = blocks.atoms.ravel() < n
    found = Survey(*(np.concatenate(arrays)[real] for arrays in zip(*surveys)))
    report(model, found, blocks.atoms.ravel()[real], blocks.types.ravel()[real])


def require_finite(model: "Potential", *results: np.ndarray) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise ValueError(
            f"the result is not finite: the model's weights hold NaN, or its values overflow {model.dtype}"
        )


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_block(layout: Layout, model: "Potential", sites: Sites) -> Any:
    energies, slopes = site_gradients(model, layout, sites)
    virial = -jax.numpy.einsum("aki,akj->ij", sites.vectors, slopes, precision="highest")
    return energies, slopes, virial, survey(model, layout, sites)


def _rung(count: int, limit: int, is_small: bool) -> int:
    """`count` slots rounded up onto a coarse ladder, on which the model's own `limit` is a rung too."""
    rungs = (32, 128, 512) if is_small else (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
    return min(rung for rung in (*rungs, limit, -(-max(count, 513) // 256) * 256) if rung >= count)
