"""Many structures evaluated as one, so that small structures share their blocks."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from gradlib.atomistic._engine.forces import Evaluation, Evaluator, evaluation
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._neighbors import pairs
from gradlib.atomistic._neighbors.host_search import HostSearch
from gradlib.atomistic._neighbors.layout import ListSpec
from gradlib.atomistic._neighbors.slots import spans
from gradlib.atomistic._neighbors.structure import Structure, blaming
from gradlib.atomistic._runtime.threads import in_parallel
from gradlib.atomistic._runtime.tuning import tuning


def evaluate_many(model: LocalModel, structures: Sequence[Structure]) -> list[Evaluation]:
    found: dict[int, Evaluation] = {}
    packs = [{i: structures[i] for i in pack} for pack in _packs(len(each.types) for each in structures)]
    # Searching small cells holds the GIL, so a single thread does it while the earlier packs are evaluated.
    searches = in_parallel(functools.partial(_search, model.list_spec), packs, threads=1, in_background=True)
    for pack, search in zip(packs, searches):
        found |= zip(pack, _evaluate_pack(model, pack, search))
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


def _evaluate_pack(model: LocalModel, pack: dict[int, Structure], search: HostSearch | None) -> list[Evaluation]:
    if search is None:
        [(number, structure)] = pack.items()
        with blaming(f"structure {number}"):
            return [Evaluator(model)(structure)]
    energies, gradient, virials = Evaluator(model).totals(search.structure, "by centre", search)
    own_atoms = spans([len(structure.types) for structure in pack.values()])
    return [evaluation(energies[own].copy(), gradient[own], virials[own].sum(0)) for own in own_atoms]
