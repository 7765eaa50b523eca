"""A stand-in for the data that LAMMPS's ML-IAP hands to a model."""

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


def computed(unified, *structure, **options):
    data = Rank(2 * unified.rcutfac, *structure, **options)
    for compute in unified.compute_descriptors, unified.compute_gradients, unified.compute_forces:
        compute(data)
    return data
