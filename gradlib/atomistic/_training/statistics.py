"""What a new model takes from its training data."""

from collections.abc import Sequence

import jax
import numpy as np

from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.environment import Settings, switch
from gradlib.atomistic._neighbors.pairs import REACH, Pairs, find_pairs
from gradlib.atomistic._neighbors.slots import Slots
from gradlib.atomistic._neighbors.structure import Structure
from gradlib.atomistic._runtime.tracing import broadcasting

_UNSEEN_DEVIATION = 0.1  # DeePMD-kit's value for a type that the data lacks
_LEAST_DEVIATION = 0.01  # DeePMD-kit's value, which does not depend on data_stat_protect
_SAMPLED_ATOMS = 1024


class EnvironmentSums:
    """Sums over one descriptor's environment matrices, by the type of the central atom. They do not depend on `sel`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.most_neighbors = np.zeros(1 if settings.mixed else settings.type_count, int)
        """The most neighbours that any atom has, counted as `sel` counts them."""
        self.atoms, self.radial, self.radial_squares, self.angular_squares = np.zeros((4, settings.type_count))

    def add(self, structure: Structure, pairs: Pairs) -> None:
        settings, types, count = self.settings, structure.types, self.settings.type_count
        inside = pairs.distances <= settings.rcut * REACH
        first, r = pairs.first[inside], pairs.distances[inside]
        centres, neighbors = types[first], types[pairs.second[inside]]
        by_type = np.bincount(first * count + neighbors, minlength=len(types) * count).reshape(-1, count)
        most = by_type.sum(1).max() if settings.mixed else by_type.max(0)
        self.most_neighbors = np.maximum(self.most_neighbors, most)

        used = ~settings.pair_matrix(settings.exclude_types + settings.pair_exclude_types)[centres, neighbors]
        s = used * switch(settings, r) / (r + settings.protection)
        self.atoms += np.bincount(types, minlength=count)
        self.radial += np.bincount(centres, s, count)
        self.radial_squares += np.bincount(centres, s**2, count)
        self.angular_squares += np.bincount(centres, (s * r / (r + settings.protection)) ** 2 / 3, count)

    def automatic_sel(self, ratio: float) -> list[int]:
        """`ratio` times the most neighbours, rounded up to multiples of 4."""
        return [-(-int(most * ratio) // 4) * 4 for most in self.most_neighbors]

    def mean_and_deviation(self, slots: int) -> tuple[np.ndarray, np.ndarray]:
        """`davg` and `dstd` [types, 4] if each atom has so many `slots`. Padded slots count as zeros."""
        count = np.maximum(self.atoms * slots, 1)
        mean = np.stack([self.radial / count, *np.zeros((3, len(count)))], axis=1)
        squares = np.stack([self.radial_squares, *[self.angular_squares] * 3], axis=1) / count[:, None]
        deviation = np.sqrt(np.maximum(squares - mean**2, _LEAST_DEVIATION**2))
        return mean, np.where(self.atoms[:, None] > 0, deviation, _UNSEEN_DEVIATION)


def sampled_features(part: Descriptor, structures: Sequence[Structure]) -> np.ndarray:
    """The features [atoms, size] of a sample of atoms from each structure. `part` must be one that mixes types."""
    around, centres = [], []
    for structure in structures:
        (positions, types, cell), pairs = structure[:3], find_pairs(structure, part.settings.rcut)
        for atom in range(0, len(types), 1 + len(types) * len(structures) // _SAMPLED_ATOMS):
            own = slice(pairs.bounds[atom], pairs.bounds[atom + 1])
            vectors = positions[pairs.second[own]] - positions[atom] + pairs.shifts[own] @ cell
            around.append(np.column_stack([vectors, 1 + types[pairs.second[own]]]))
            centres.append(types[atom])
    width = max(1, *map(len, around))
    rows = np.array([np.pad(each, ((0, width - len(each)), (0, 0))) for each in around])
    slots = rows[..., :3].astype(part.dtype), rows[..., 3] > 0, (rows[..., 3] - 1).clip(0).astype(np.int32)
    describe = jax.jit(broadcasting(lambda part, arrays, centres: part(Slots(*arrays, (width,)), centres)))  # type: ignore[call-arg]
    return np.asarray(describe(part, slots, np.array(centres, np.int32)), np.float64)


def parameter_scaling(values: Sequence[np.ndarray], least_deviation: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each column of some fparam or aparam, and the inverse of its deviation."""
    rows = np.vstack(values)
    return rows.mean(0), 1 / np.maximum(rows.std(0), least_deviation)
