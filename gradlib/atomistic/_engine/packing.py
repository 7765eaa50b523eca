"""Many structures evaluated as one, so that small ones share their blocks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradlib.atomistic._engine.evaluation import Evaluation, Evaluator, result
from gradlib.atomistic._model.model import Model, needs_of
from gradlib.atomistic._neighbors import pairs
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._neighbors.structure import Structure, blaming
from gradlib.atomistic._threads import in_parallel
from gradlib.atomistic._tuning import tuning

Job = tuple[Structure, Any, Any]
"""A structure, with its `fparam` and `aparam`."""


def evaluate_many(model: Model, jobs: Sequence[Job]) -> list[Evaluation]:
    found: dict[int, Evaluation] = {}
    for pack in _packs(len(job[0].types) for job in jobs):
        found |= zip(pack, _evaluate_pack(model, {number: jobs[number] for number in pack}))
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


def _evaluate_pack(model: Model, jobs: dict[int, Job]) -> list[Evaluation]:
    if len(jobs) == 1:
        [(number, job)] = jobs.items()
        with blaming(f"structure {number}"):
            return [Evaluator(model, 0.0)(*job)]

    def search(number: int) -> pairs.Pairs:
        with blaming(f"structure {number}"):
            return pairs.find_pairs(jobs[number][0], model.rcut)

    structures, fparams, aparams = zip(*jobs.values())
    whole, found = pairs.joined(structures, list(in_parallel(search, list(jobs))))
    sizes = [len(structure.types) for structure in structures]
    fparam = None if fparams[0] is None else np.repeat(fparams, sizes, axis=0)
    aparam = None if aparams[0] is None else np.concatenate(aparams)
    searched = HostSearch(whole, needs_of(model), 0.0, found)
    energies, forces, virials = Evaluator(model, 0.0).totals(whole, fparam, aparam, lambda: searched, by_atom=True)
    return [result(energies[own].copy(), forces[own].copy(), virials[own].sum(0)) for own in spans(sizes)]
