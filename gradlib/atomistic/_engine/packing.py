"""Many structures evaluated as one, so that small structures share their blocks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from gradlib.atomistic._engine.forces import Evaluation, Evaluator, evaluation
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._neighbors import pairs
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import ListSpec
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._neighbors.structure import Structure, blaming
from gradlib.atomistic._runtime.threads import in_parallel
from gradlib.atomistic._runtime.tuning import tuning

T = TypeVar("T")
OfPack = Callable[[HostSearch, Sequence[slice]], list[T]]
"""From the search of a pack, and the atoms of each of its structures, to a result for each."""


def evaluate_many(model: LocalModel, structures: Sequence[Structure]) -> list[Evaluation]:
    def of_pack(search: HostSearch, own_atoms: Sequence[slice]) -> list[Evaluation]:
        energies, gradient, virials = Evaluator(model).totals(search.structure, "by centre", search)
        return [evaluation(energies[own].copy(), gradient[own], virials[own].sum(0)) for own in own_atoms]

    return _in_packs(model.list_spec, structures, lambda structure: Evaluator(model)(structure), of_pack)


def values_of_many(model: LocalModel, structures: Sequence[Structure]) -> list[np.ndarray]:
    """The atomic values of each structure, without any gradient."""

    def values(structure: Structure, search: HostSearch | None = None) -> np.ndarray:
        return Evaluator(model, order=0).totals(structure, None, search)[0]

    def of_pack(search: HostSearch, own_atoms: Sequence[slice]) -> list[np.ndarray]:
        together = values(search.structure, search)
        return [together[own].copy() for own in own_atoms]

    return _in_packs(model.list_spec, structures, values, of_pack)


def _in_packs(
    spec: ListSpec, structures: Sequence[Structure], of_one: Callable[[Structure], T], of_pack: OfPack[T]
) -> list[T]:
    found: dict[int, T] = {}
    packs = [{i: structures[i] for i in pack} for pack in _packs(len(each.types) for each in structures)]
    # Searching small cells holds the GIL, so a single thread does it while the earlier packs are evaluated.
    searches = in_parallel(functools.partial(_search, spec), packs, threads=1, in_background=True)
    for pack, search in zip(packs, searches):
        if search is None:
            [(number, structure)] = pack.items()
            with blaming(f"structure {number}"):
                found[number] = of_one(structure)
        else:
            found |= zip(pack, of_pack(search, spans([len(structure.types) for structure in pack.values()])))
    return [found[number] for number in range(len(structures))]


def _packs(sizes: Iterable[int]) -> Iterator[list[int]]:
    """The numbers of the structures in each pack. One that is empty, or large enough to fill its blocks, goes alone."""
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


def _search(spec: ListSpec, pack: dict[int, Structure]) -> HostSearch | None:
    """The search of a pack as one structure. A lone structure is left to `Evaluator`."""
    if len(pack) == 1:
        return None
    found = []
    for number, structure in pack.items():
        with blaming(f"structure {number}"):
            found.append(pairs.find_pairs(structure, max(spec.cutoffs)))
    whole, joined = pairs.joined(list(pack.values()), found)
    return HostSearch(whole, spec, 0.0, joined)
