"""Many structures evaluated as one, so that small ones share their blocks."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradlib.atomistic._engine.evaluation import Evaluation, Evaluator, result
from gradlib.atomistic._model.model import Model, needs_of
from gradlib.atomistic._neighbors import pairs
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._neighbors.structure import Structure, blaming
from gradlib.atomistic._runtime.threads import in_parallel
from gradlib.atomistic._runtime.tuning import tuning

Job = tuple[Structure, Any, Any]
"""A structure, with its `fparam` and `aparam`."""


def evaluate_many(model: Model, jobs: Sequence[Job]) -> list[Evaluation]:
    found: dict[int, Evaluation] = {}
    packs = [{number: jobs[number] for number in pack} for pack in _packs(len(job[0].types) for job in jobs)]
    # The search of small cells holds the GIL, so one thread does it, while the packs before are evaluated.
    for pack, search in zip(packs, in_parallel(functools.partial(_search, model), packs, threads=1)):
        found |= zip(pack, _evaluate_pack(model, pack, search))
    return [found[number] for number in range(len(jobs))]


def _packs(sizes: Iterable[int]) -> Iterator[list[int]]:
    """The structures' numbers. One that is empty, or large enough to fill its own blocks, goes alone."""
    pack: list[int] = []
    room = tuning().packed_together
    for number, size in enumerate(sizes):
        if not 0 < size <= tuning().packed_together // 2:
            yield [number]
            continue
        if size > room:
            yield pack
            pack, room = [], tuning().packed_together
        pack.append(number)
        room -= size
    if pack:
        yield pack


def _search(model: Model, jobs: dict[int, Job]) -> HostSearch | None:
    """The structures as one, searched. A lone structure is left to `Evaluator`."""
    if len(jobs) == 1:
        return None
    found = []
    for number, (structure, _, _) in jobs.items():
        with blaming(f"structure {number}"):
            found.append(pairs.find_pairs(structure, model.rcut))
    whole, joined = pairs.joined([job[0] for job in jobs.values()], found)
    return HostSearch(whole, needs_of(model), 0.0, joined)


def _evaluate_pack(model: Model, jobs: dict[int, Job], search: HostSearch | None) -> list[Evaluation]:
    evaluator = Evaluator(model, 0.0)
    if search is None:
        [(number, job)] = jobs.items()
        with blaming(f"structure {number}"):
            return [evaluator(*job)]
    structures, fparams, aparams = zip(*jobs.values())
    sizes = [len(structure.types) for structure in structures]
    fparam = None if fparams[0] is None else np.repeat(fparams, sizes, axis=0)
    aparam = None if aparams[0] is None else np.concatenate(aparams)
    energies, forces, virials = evaluator.totals(search.structure, fparam, aparam, lambda: search, "centre")
    return [result(energies[own].copy(), forces[own].copy(), virials[own].sum(0)) for own in spans(sizes)]
