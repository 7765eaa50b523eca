"""The one loop of the host functions. It chooses a variant, cuts the atoms into blocks, and runs them on all cores.

What is computed for a block is a *kernel*: `kernel(layout, model, inputs, block, ...)`, wrapped in `block_jit`.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from gradlib._core.implementations import chosen_implementation
from gradlib._core.machine import for_one_core
from gradlib.atomistic._engine import diagnostics
from gradlib.atomistic._engine.diagnostics import Diagnostics
from gradlib.atomistic._engine.protocol import LocalModel, Variant
from gradlib.atomistic._engine.sources import BlockSource, ListSource
from gradlib.atomistic._engine.sums import needs_retry
from gradlib.atomistic._neighbors import building
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Structure, padded
from gradlib.atomistic._runtime.signature import Signature
from gradlib.atomistic._runtime.threads import fold_in_parallel, in_parallel
from gradlib.atomistic._runtime.tracing import broadcasting
from gradlib.atomistic._runtime.tuning import tuning

Progress = Callable[[int, int], None]
S = TypeVar("S", bound=BlockSource)

_LEAST_BLOCK = 4


def block_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jit` for a kernel. Each block has a core to itself, so XLA must not spend time on sharing out its loops."""
    on_one_core = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(broadcasting(function), static_argnums=0, compiler_options=on_one_core, **options)


class Done(NamedTuple):
    """A block that `Run.map` has finished."""

    entries: np.ndarray
    """The places of its atoms in `centres`."""
    targets: np.ndarray
    """[size, slots], the number of the atom or pair in each slot."""
    result: Any


class Run(Generic[S]):
    """One variant of a model on one source of blocks."""

    def __init__(self, variant: Variant, source: S, threads: int | None = None) -> None:
        self.model, self.source, self._threads = variant.model, source, threads
        self._variant = variant

    def map(
        self, kernel: Any, centres: np.ndarray, *lists: np.ndarray, size: int = 0, progress: Progress | None = None
    ) -> Iterator[Done]:
        """Runs `kernel` on blocks of the atoms `centres`, which may repeat.

        Each of `lists` has a row for each centre. The kernel gets its block's rows as columns, padded with -1.
        """

        def arguments(entries: np.ndarray, size: int) -> list[np.ndarray]:
            return [padded(each[entries].astype(np.int32), size, -1).T for each in lists]

        def run(task: tuple[np.ndarray, int]) -> Done:
            block, targets = self.source.block(centres[task[0]], task[1])
            return Done(task[0], targets, jax.device_get(self._call(functions[task[1]], block, *arguments(*task))))

        functions = self._compile(kernel, centres, size, lambda size: arguments(np.arange(1), size))
        tasks = self._tasks(centres, max(functions), min(functions))
        for count, done in enumerate(in_parallel(run, tasks, self._threads), 1):
            yield done
            if progress is not None:
                progress(count, len(tasks))

    def fold(self, kernel: Any, centres: np.ndarray, start: Callable[[], Any], *shared: Any) -> Any:
        """The sum over blocks, for a `kernel` that adds its block to a total. Each core has a total of its own.

        The kernel gets the arguments `shared` after the total.
        """

        def add(task: tuple[np.ndarray, int], total: Any) -> Any:
            return self._call(functions[task[1]], self.source.block(centres[task[0]], task[1])[0], total, *shared)

        functions = self._compile(kernel, centres, 0, lambda _: [start(), *shared])
        totals = fold_in_parallel(add, self._tasks(centres, max(functions), min(functions)), start)
        return jax.tree.map(lambda *parts: functools.reduce(np.add, map(np.asarray, parts)), *totals)

    def _tasks(self, centres: np.ndarray, large: int, small: int) -> list[tuple[np.ndarray, int]]:
        """For each block, the places of its atoms in `centres`, and its size."""
        types, tasks = self.source.types[centres] * self.source.layout.one_type_per_block, []
        for own in (np.flatnonzero(types == t) for t in np.flatnonzero(np.bincount(types))):
            while len(own):
                size = large if len(own) > large - small else small
                tasks.append((own[:size], size))
                own = own[size:]
        return tasks

    def _compile(self, kernel: Any, centres: np.ndarray, size: int, arguments: Callable[[int], Any]) -> dict[int, Any]:
        """The kernel for each size of block. Both sizes are compiled at once, so that no later step has to wait."""

        def compiled(size: int) -> tuple[Any, int]:
            others = Signature.of((self.source.inputs, self.source.block(centres[:1], size)[0], *arguments(size)))
            settings = tuning(), chosen_implementation()
            return _compiled(kernel, self.source.layout, self._variant.signature, others, settings)

        large, small = (size, size) if size else self.source.block_sizes(len(centres))
        if not size:
            spec = self.model.list_spec
            growth = spec.scaled(1)  # a cheap model needs larger blocks, to hide the cost of a call
            most = max(_LEAST_BLOCK, spec.scaled(tuning().shared_blocks[-1]))
            most = most if self.model.runs_on_tables else min(most, tuning().shared_block_on_networks)
            large, small = min(large * growth, most), min(small * growth, most)
        while True:
            function, scratch_bytes = compiled(small)
            if (excess := scratch_bytes * large / small / tuning().most_scratch) <= 1 or large <= _LEAST_BLOCK or size:
                return {small: function} | ({large: compiled(large)[0]} if large > small else {})
            large = small = max(_LEAST_BLOCK, large // 2 ** math.ceil(math.log2(excess)))

    def _call(self, function: Any, block: Blocks, *arguments: Any) -> Any:
        model = self._variant.for_type(block.types[0, 0])
        with jax.enable_x64(True):  # JAX keeps this setting for each thread
            return jax.block_until_ready(function(model, self.source.inputs, block, *arguments))


@functools.lru_cache(64)  # JAX's own caches take milliseconds to answer, which is much of a step of dynamics
def _compiled(kernel: Any, layout: Layout, model: Signature, others: Signature, settings: Any) -> tuple[Any, int]:
    """`settings` are those that the kernel reads while it is traced. They only tell the cache's entries apart."""
    with jax.enable_x64(True), for_one_core():
        compiled = kernel.lower(layout, model.placeholders(), *others.placeholders()).compile()
    return compiled, compiled.memory_analysis().temp_size_in_bytes


class Runner:
    """Chooses among a model's variants for derivatives up to `order`, and remembers the choice for the next step."""

    def __init__(self, model: LocalModel, order: int = 1, threads: int | None = None) -> None:
        self.model, self._order, self._threads = model, order, threads
        self._usual, self._exceeded_sel, self.fastest = 0, False, self

    @property
    def has_noise(self) -> bool:
        return self._variants[0].model.has_noise

    @functools.cached_property
    def without_noise(self) -> "Runner":
        """A runner on the variants for second derivatives, which have no noise. Its `fastest` is this one."""
        if not self.has_noise:
            return self
        smooth = Runner(self.model, 2, self._threads)
        smooth.fastest = self
        return smooth

    @functools.cached_property
    def _variants(self) -> list[Variant]:
        with jax.enable_x64(True), jax.core.eval_context():  # they are kept, so they must not be traced
            return list(self.model.host_variants(self._order))

    def with_retries(
        self, atoms: np.ndarray, source_for: Callable[[bool], S], compute: Callable[[Run[S], np.ndarray], np.ndarray]
    ) -> None:
        """Calls `compute(run, atoms)` for `atoms`, and again for the few of them that the first variant did not cover.

        `compute` returns the columns of `Diagnostics` for all atoms, of which only those of `atoms` are read. The
        argument of `source_for` says whether the slots may be pooled.
        """
        number, exceeds_sel, is_first = self._usual, self._exceeded_sel, True
        while len(atoms):
            model = self._variants[number].model
            run = Run(self._variants[number], source_for(may_pool(model, exceeds_sel)), self._threads)
            found = Diagnostics.from_columns(compute(run, atoms)[atoms])
            if is_first:
                diagnostics.report(model, found, atoms)
                median = np.sort(found.closest)[(len(atoms) - 1) // 2]
                self._usual, self._exceeded_sel = self._covering(median), found.exceeds_sel.any()
            retry = needs_retry(model, run.source.layout, found)
            if found.too_close[retry].any() and number + 1 < len(self._variants):
                number = max(number + 1, self._covering(found.closest[retry].min()))
            atoms, exceeds_sel, is_first = atoms[retry], found.exceeds_sel[retry].any(), False

    def for_structure(self, structure: Structure) -> tuple[Run[ListSource], Diagnostics]:
        """One run that is right for all atoms. Higher derivatives take too long to compile for a second variant."""
        search = HostSearch(structure, self.model.list_spec, 0.0)
        found = diagnostics.of_search(self._variants[-1].model, search)
        diagnostics.report(self._variants[-1].model, found)
        variant = self._variants[self._covering(found.closest.min())]
        neighbors = building.for_host(search, 0.0, pooled=may_pool(variant.model, found.exceeds_sel.any()))
        return Run(variant, ListSource(structure, neighbors), self._threads), found

    def _covering(self, distance: float) -> int:
        """The number of the fastest variant that covers `distance`."""
        faster = enumerate(self._variants[:-1])
        return next((i for i, v in faster if not diagnostics.is_below(v.model, distance, np)), len(self._variants) - 1)


def may_pool(model: LocalModel, exceeds_sel: bool) -> bool:
    """Pooled slots are fewer, and have one shape for all elements. But they cannot apply a `sel` for each type."""
    needs_segments = exceeds_sel and model.list_spec.has_sel_by_type
    return model.takes_pooled_slots and len(model.type_map) > 1 and not needs_segments


def require_finite(model: LocalModel, *results: np.ndarray) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise ValueError(f"the result is not finite: {model.causes_of_nan}")
