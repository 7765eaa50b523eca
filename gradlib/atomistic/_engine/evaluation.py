"""Energies and forces for a structure in NumPy arrays.

The atoms go through one compiled function a block at a time, so that one compilation serves structures of any size,
and on a CPU the blocks run on all cores at once. A large structure on a GPU goes to `on_device` instead.
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._engine import on_device
from gradlib.atomistic._engine.diagnostics import Survey, report, summary, survey
from gradlib.atomistic._engine.energy import Sites, site_gradients
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._neighbors import neighbor_list
from gradlib.atomistic._neighbors.host_search import find_pairs
from gradlib.atomistic._neighbors.lattice import outer_sum
from gradlib.atomistic._neighbors.neighbor_list import Blocks, Layout, Neighbors
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._threads import in_parallel

if TYPE_CHECKING:
    from gradlib.atomistic._potential import Potential

_SINGLE_NETS: "weakref.WeakKeyDictionary[Networks, list[Networks]]" = weakref.WeakKeyDictionary()

# Each core has a block of its own, so it only costs time when XLA spreads a block's loops over all of them.
block_jit = functools.partial(
    jax.jit, static_argnums=0, compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
)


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


def neighbors_for(model: "Potential", structure: Structure, skin: float = 0.0) -> Neighbors:
    """A list for `evaluate`, from the device where that is faster. It warns of nothing; `evaluate` does."""
    return on_device.padded_neighbors(model, structure, skin) or host_neighbors(model, structure, skin)


def host_neighbors(model: "Potential", structure: Structure, skin: float = 0.0) -> Neighbors:
    """A list in NumPy arrays, in one of few shapes."""
    n = len(structure.types)
    pairs = find_pairs(structure, model.rcut + skin)
    needed = neighbor_list.needed_slots(model, structure, pairs, skin)
    small, large = (256, 4096) if hardware.is_accelerator() else (8, 64)
    size = small if n <= 4 * small else large
    return neighbor_list.build(structure, pairs, neighbor_list.shared_layout(model, needed, n), skin, needed, size)


def evaluate(
    model: "Potential", structure: Structure, neighbors: Neighbors, fparam: Any = None, aparam: Any = None
) -> Evaluation:
    """Evaluates `structure` with a list from `neighbors_for`, which must not be stale for it."""
    n = len(structure.types)
    fparam, aparam = model.fitting.checked_inputs(fparam, aparam, n, np)
    if not n:
        return Evaluation(np.float64(0), np.zeros(0), np.zeros((0, 3)), np.zeros((3, 3)))
    run = _evaluate_on_host if isinstance(neighbors.blocks.index, np.ndarray) else on_device.evaluate
    energies, forces, virial = run(model, structure, neighbors, fparam, aparam)
    energies = energies + model.fitting.offsets(np.float64, np)[structure.types]
    require_finite(model, energies, forces)
    return Evaluation(energies.sum(), energies, forces, (virial + virial.T) / 2)


def _evaluate_on_host(
    model: "Potential", structure: Structure, neighbors: Neighbors, fparam: Any, aparam: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The atomic energies less their offsets, the forces and the virial. It warns and raises."""
    n = len(structure.types)
    blocks = [Blocks(*arrays) for arrays in zip(*neighbors.blocks)]

    def sites_of(block: Blocks) -> Sites:
        return host_sites(model, structure, block, fparam, aparam)

    def run(block: Blocks) -> tuple[np.ndarray, np.ndarray, np.ndarray, Survey]:
        sites = sites_of(block)
        energies, slopes, virial, found = jax.tree.map(np.asarray, compiled(sites))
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
    return energies[:n], np.ascontiguousarray(forces[:, :n].T), virial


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


def compile_for(function: Any, model: "Potential", layout: Layout, sites: Sites, *args: Any) -> Callable[..., Any]:
    """The jitted `function(layout, model, sites, *args)` as one of `(sites, *args)`, which any thread may call."""
    scope = functools.partial(jax.enable_x64, model.dtype == np.float64)  # JAX keeps this setting for each thread
    with scope():
        models = _with_one_fitting_net(model)
        compiled = function.lower(layout, models[0], sites, *args).compile()

    def call(sites: Sites, *args: Any) -> Any:
        with scope():
            return compiled(models[sites.types[0] % len(models)], sites, *args)

    return call


def _with_one_fitting_net(model: "Potential") -> list["Potential"]:
    """`model` with each of its fitting nets alone. To pick one inside compiled code copies megabytes for each block."""
    fitting = model.fitting
    if fitting.networks.count == 1:
        return [model]
    if fitting.networks not in _SINGLE_NETS:
        stacked = jax.tree.map(np.asarray, fitting.networks)
        singles = [jax.tree.map(operator.itemgetter(slice(t, t + 1)), stacked) for t in range(stacked.count)]
        _SINGLE_NETS[fitting.networks] = jax.device_put(singles)
    return [
        dataclasses.replace(model, fitting=dataclasses.replace(fitting, networks=single))
        for single in _SINGLE_NETS[fitting.networks]
    ]


def report_blocks(model: "Potential", blocks: Blocks, surveys: list[Survey], n: int) -> None:
    """Warns about what the surveys of `blocks` found."""
    real = blocks.atoms.ravel() < n
    found = Survey(*(np.concatenate(arrays)[real] for arrays in zip(*surveys)))
    report(model, summary(model, found, blocks.atoms.ravel()[real], blocks.types.ravel()[real], np))


def require_finite(model: "Potential", *results: np.ndarray) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise ValueError(
            f"the result is not finite: the model's weights hold NaN, or its values overflow {model.dtype}"
        )


@block_jit
def _evaluate_block(layout: Layout, model: "Potential", sites: Sites) -> Any:
    energies, slopes = site_gradients(model, layout, sites)
    return energies, slopes, -outer_sum(sites.vectors, slopes), survey(model, layout, sites)
