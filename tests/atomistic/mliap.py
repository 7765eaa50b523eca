"""Stand-ins for the data that LAMMPS's ML-IAP hands to a model."""

import contextlib
import types as python_types

import numpy as np

from tests.atomistic import oracle


class Rank:
    """The first `count` atoms and their pairs, as ML-IAP shows them."""

    def __init__(self, cutoff, positions, types, cell, count=None):
        found = oracle.pairs_within(positions, cell, None, cutoff)[:count]
        pairs = [(i, j, shift) for i, own in enumerate(found) for j, shift in reversed(list(zip(*own)))]
        self.nlistatoms, self.npairs = len(found), len(pairs)
        self.forces, self.virial = np.zeros_like(positions), np.zeros((3, 3))
        if found:  # LAMMPS's views of nothing raise
            self.ielems, self.numneighs = np.int32(types[:count]), np.int32([len(own[0]) for own in found])
        if pairs:
            self.first, self.second, shifts = map(np.array, zip(*pairs))
            self.jelems = np.int32(types[self.second])
            self.rij = positions[self.second] - positions[self.first] + (0 if cell is None else shifts @ cell)

    def update_pair_forces(self, slopes):
        assert slopes.dtype == np.float64 and slopes.flags.carray and slopes.shape == self.rij.shape
        np.add.at(self.forces, self.first, slopes)
        np.add.at(self.forces, self.second, -slopes)
        self.virial -= self.rij.T @ slopes


class OnCard:
    """As much of a CuPy array as LAMMPS and gradlib use. Like that, it does not mix with NumPy's arrays."""

    device = contextlib.nullcontext()

    def __init__(self, values):
        self._values = values

    def __array__(self, *arguments, **options):
        raise TypeError("an array on the card is not converted implicitly")

    def __getitem__(self, index):
        return OnCard(self._values[index])

    def __setitem__(self, index, array):
        self._values[index] = array._values

    def get(self):
        return self._values.copy()


CUPY = python_types.SimpleNamespace(asarray=lambda values: OnCard(values.copy()))


class KokkosRank:
    """A `Rank` as `mliap_unified_couple_kokkos.pyx` and `mliap_data_kokkos.h` of LAMMPS show it."""

    def __init__(self, rank, is_on_card):
        self._rank, self._is_on_card, self._array = rank, is_on_card, OnCard if is_on_card else np.asarray
        self.nlistatoms, self.npairs, self.ntotal = rank.nlistatoms, rank.npairs, len(rank.forces)
        self.energies = np.full(rank.nlistatoms, np.nan)
        numbers = np.arange(self.ntotal, dtype=np.int32)[::-1]  # the list's order need not be that of the atoms
        self.ielems, self.iatoms = self._array(rank.ielems), self._array(numbers[: rank.nlistatoms])
        self.jelems = self.rij = self.pair_i = None
        if rank.npairs:
            self.jelems, self.rij, self.pair_i = map(self._array, (rank.jelems, rank.rij, numbers[rank.first]))

    @property
    def eatoms(self):
        return self._array(self.energies)

    @property
    def numneighs(self):
        """Integers in the host's memory, followed by whatever lies there, and declared as doubles."""
        assert not self._is_on_card, "a card cannot read this address"
        return np.append(self._rank.numneighs, np.full(self.nlistatoms, -7, np.int32)).view(np.float64)

    def update_pair_forces(self, slopes):
        (self.update_pair_forces_gpu if self._is_on_card else self._rank.update_pair_forces)(slopes)

    def update_pair_forces_gpu(self, slopes):
        self._rank.update_pair_forces(slopes.get())


def computed(unified, *structure, **options):
    data = Rank(2 * unified.rcutfac, *structure, **options)
    for compute in unified.compute_descriptors, unified.compute_gradients, unified.compute_forces:
        compute(data)
    return data
