"""Block sizes, thresholds and formulations, in one record for each kind of device. Each is right on any device."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The settings for one kind of device. Sizes are in atoms."""

    largest_block: int
    block_overhead: int
    """The fixed cost of a block, in atoms. On an accelerator it comes from copying the fitting net."""
    list_block_factor: int
    """Multiplies those two numbers for a list of over `one_step` atoms, where XLA shares each block among the cores."""
    shared_blocks: tuple[int, int, int]
    """The blocks of the host functions: for up to 32 atoms, for up to 512, and for more."""
    molecule_block: int
    """The same for up to 32 atoms with no cell, of which few have one type."""
    shared_block_on_networks: int
    most_scratch: float
    """In bytes, for one such block. glibc maps 32 MiB or more anew for every call, which doubles its time."""
    packed_together: int
    """The number of atoms that `evaluate_many` packs into one structure."""
    hessian_block: int
    one_step: int
    """A system up to this size goes through the model at once."""
    step_on_tables: int
    """A larger one goes in steps of this size, and of at least one block."""
    step_on_networks: int
    searched_together: int
    bisection: str
    """The `method` of `searchsorted` in a long array."""
    bisection_in_slots: str
    evaluates_on_device: float
    """From this size `evaluate` searches and sums on the device. That needs float64."""
    lists_on_device: float
    """The same for `neighbors`, whose search compiles for each number of atoms."""
    fuses_descriptors: bool
    """Whether forces go through the kernels that compute a descriptor whole, where the card can run them."""
    basis_per_table: bool
    """Whether each narrow table may have a basis of its own. The fused kernels need one basis for all."""
    least_reduced_layer: float
    """From this number of weights, the first fitting layer of narrow tables is a `ReducedLayer`."""
    small_matrix_products: bool
    """Whether a product of a few rows or terms is worth a matrix unit. On an accelerator it is mostly padding."""
    serial_scatters: bool
    """Whether many additions to one address cost no more than to many."""


CPU = Tuning(
    largest_block=128,
    block_overhead=12,
    list_block_factor=4,
    shared_blocks=(8, 64, 128),
    molecule_block=4,
    shared_block_on_networks=32,
    most_scratch=30 * 2**20,
    packed_together=1024,
    hessian_block=2,
    one_step=320,
    step_on_tables=1,
    step_on_networks=1,
    searched_together=128,
    bisection="scan",
    bisection_in_slots="scan",
    evaluates_on_device=math.inf,
    lists_on_device=math.inf,
    fuses_descriptors=False,
    basis_per_table=True,
    least_reduced_layer=2**15,
    small_matrix_products=True,
    serial_scatters=True,
)
GPU = Tuning(
    largest_block=4096,
    block_overhead=64,
    list_block_factor=1,
    shared_blocks=(32, 256, 4096),
    molecule_block=32,
    shared_block_on_networks=4096,
    most_scratch=math.inf,
    packed_together=32768,
    hessian_block=128,
    one_step=0,
    step_on_tables=65536,
    step_on_networks=4096,
    searched_together=32768,
    bisection="scan_unrolled",
    bisection_in_slots="compare_all",
    evaluates_on_device=1025,
    lists_on_device=2**18,
    fuses_descriptors=True,
    basis_per_table=False,
    least_reduced_layer=math.inf,
    small_matrix_products=False,
    serial_scatters=False,
)
TPU = dataclasses.replace(GPU, evaluates_on_device=math.inf, lists_on_device=math.inf, fuses_descriptors=False)

_chosen: list[Tuning] = []


def tuning() -> Tuning:
    """The settings for JAX's default backend."""
    return _chosen[-1] if _chosen else {"cpu": CPU, "gpu": GPU}.get(jax.default_backend(), TPU)


@contextlib.contextmanager
def tuned(chosen: Tuning) -> Iterator[None]:
    """Runs with another record, for tests and benchmarks. Compiled functions remember theirs, so they are dropped."""
    _chosen.append(chosen)
    jax.clear_caches()
    try:
        yield
    finally:
        _chosen.pop()
        jax.clear_caches()
