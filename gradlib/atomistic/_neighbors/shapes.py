"""The rules for padded shapes. Padding wastes work, but each new shape costs a compilation.

There is one rule for each user of a list: compiled code, the host functions, the same on a GPU, LAMMPS, and training.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradlib.atomistic._neighbors.layout import ListSpec
from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS
from gradlib.atomistic._neighbors.slots import FEW_TYPES
from gradlib.atomistic._runtime.tuning import tuning

_ROOM = 1.15  # for the number of neighbours in a liquid to fluctuate
_BLOCK_SIZES = *range(1, 16), *range(16, 1025, 8), *range(1280, 4097, 256)
_HOST_SLOTS = 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 288, 320, 384, 448
_DENSE_SOLID = 0.11  # atoms in 1 Å³. Water and most metals are just below
_MOST_WITHOUT_SEL = 112  # without `sel`, nothing says that a long cutoff has as many neighbours as that
MOST_IN_MOLECULE = 32


# 1. A user's list for compiled code. Its shape depends only on the number of atoms and on the capacity.


def exact_slots(needed: np.ndarray) -> np.ndarray:
    return -(-needed // 4) * 4


def slots_for_moving_atoms(needed: np.ndarray, nearly_needed: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """With room for a liquid to fluctuate, for a crystal's next shell to come in, and for distant molecules to meet."""
    roomy = np.maximum(np.ceil(_ROOM * needed).astype(int), nearly_needed).clip(4) + 4
    return exact_slots(np.where(is_present, roomy, 0))


def list_blocks(spec: ListSpec, atoms: int) -> tuple[int, int]:
    """The number and size of blocks that hold `atoms` atoms cheaply, whatever their types."""
    groups = max(1, min(len(spec.type_map) if spec.one_type_per_block else 1, atoms))

    def count_for(size: int) -> int:
        return max(1, (atoms + groups * (size - 1)) // size)

    if atoms <= tuning().one_step or spec.scratch_factor > 1 or (factor := tuning().list_block_factor) == 1:
        return cheapest_blocks(count_for, spec)
    largest, overhead = factor * tuning().largest_block, factor * tuning().block_overhead
    sizes = [size for size in _BLOCK_SIZES if size <= largest]
    if groups == 1:
        return _cheapest(count_for, sizes, overhead)
    # Empty blocks are skipped, so what counts is the expected cost. On average, each type leaves half a block unused.
    powers_of_two = (size for size in sizes if size.bit_count() == 1)
    size = min(powers_of_two, key=lambda size: (atoms / size + groups / 2) * (size + overhead))
    return count_for(size), size


# 2. The host functions. Blocks are evaluated one by one, so their number is free and padding the atoms is cheap.


def host_length(atoms: int) -> int:
    length = (32, 512, 4096)[_tier(atoms)]
    while length < atoms:
        length *= 8
    return length


def host_block(atoms: int) -> int:
    return tuning().shared_blocks[_tier(atoms)]


def host_slots(spec: ListSpec, needed: np.ndarray, atoms: int) -> list[list[int]]:
    """A few steps above what is `needed` [parts, segments]."""
    is_pooled = needed.shape[1] < len(spec.type_map)
    steps = _HOST_SLOTS if _tier(atoms) else (64 if is_pooled else 32, 128, 256)
    return _by_segment(spec, needed, lambda count, _, sel: _step_for(count, (*steps, sel)))


def slots_for_many(spec: ListSpec, needed: np.ndarray, atoms: int, skin: float) -> list[list[int]]:
    """For one of many structures. A small one gets the slots of a dense solid, which will do for the others too.

    Compiling takes as long as evaluating hundreds of small structures, and empty slots cost little.
    """
    density = _DENSE_SOLID / max(1, needed.shape[1] - 1)  # of three types, one seldom has all the neighbours

    def width(count: int, cutoff: float, sel: int) -> int:
        dense = min(density * 4 / 3 * np.pi * cutoff**3, sel if sel < MAX_NEIGHBORS else _MOST_WITHOUT_SEL)
        least = max(1, min(16 * math.ceil(dense * (1 + skin / cutoff) ** 3 / 16), MAX_NEIGHBORS if skin else sel))
        return _step_for(count, (least, max(least, sel), 2 * least, 4 * least, 8 * least))

    return _by_segment(spec, needed, width) if _tier(atoms) < 2 else host_slots(spec, needed, atoms)


def _by_segment(spec: ListSpec, needed: np.ndarray, width: Callable[[int, float, int], int]) -> list[list[int]]:
    """`width(count, cutoff, sel)` for each part and segment. Of many elements most are absent, and get no slots."""
    segments = needed.shape[1]
    limits = ([sum(sel)] if segments == 1 else np.broadcast_to(sel, segments).tolist() for sel in spec.sel)
    return [
        [width(count, cutoff, sel) if count or segments <= FEW_TYPES else 0 for count, sel in zip(counts, sels)]
        for counts, cutoff, sels in zip(needed.tolist(), spec.cutoffs, limits)
    ]


def _step_for(count: int, steps: Iterable[int]) -> int:
    return min(step for step in (*steps, max(2, -(-count // 256)) * 256) if step >= count)


def molecule_slots(counts: np.ndarray) -> list[int]:
    """For the number of atoms in each segment. A molecule's slots hold all of its atoms."""
    return [MOST_IN_MOLECULE if count or len(counts) <= FEW_TYPES else 0 for count in counts.tolist()]


def _tier(atoms: int) -> int:
    return (atoms > 32) + (atoms > 512)


# 3. The host functions on a GPU, where one call takes all atoms.


def device_length(atoms: int) -> int:
    """`atoms` rounded up to one of two sizes for each doubling, or one of 16 for a very large structure."""
    step = 2 ** max(0, (atoms - 1).bit_length() - (2 if atoms <= 2**14 else 5))
    return -(-atoms // step) * step


# 4. LAMMPS, where the numbers of atoms and of neighbours change from step to step.


def growing_slots(needed: np.ndarray, present: Any) -> np.ndarray:
    """The `present` slots if they suffice, and else more, with room to spare. They never shrink."""
    if present is not None and (needed <= present).all():
        return present
    roomy = np.ceil((_ROOM * needed + 4) / 8).astype(int) * 8 * ((needed > 0) | (needed.shape[1] <= FEW_TYPES))
    return roomy if present is None else np.maximum(present, roomy)


# 5. Training, where all frames are known in advance. It uses `exact_slots` too.


def cheapest_blocks(count_for: Callable[[int], int], spec: ListSpec) -> tuple[int, int]:
    """The number and size of blocks that cost least, if `count_for(size)` blocks are needed of each size."""
    largest = spec.scaled(tuning().largest_block)
    return _cheapest(count_for, (size for size in _BLOCK_SIZES if size <= largest), tuning().block_overhead)


def _cheapest(count_for: Callable[[int], int], sizes: Iterable[int], overhead: int) -> tuple[int, int]:
    return min(((count_for(size), size) for size in sizes), key=lambda shape: shape[0] * (shape[1] + overhead))
