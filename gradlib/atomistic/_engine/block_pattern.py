"""Which 3 x 3 blocks a sparse Hessian has: one for each pair of atoms that some centre's energy depends on."""

import numpy as np

from gradlib._core.memory import memory_bytes, require_room
from gradlib.atomistic._neighbors.structure import Structure

_COPIES = 1.2  # of the blocks: the rest is their column numbers and the neighbour list
_USUAL_REACH = 1.75  # in cutoffs: in a solid or a liquid, atoms this near to each other have a common neighbour
_PROBES, _SAMPLE = 32, 100_000


class BlockPattern:
    """`columns` and `bounds` are SciPy's `indices` and `indptr`, with the columns of each row in rising order."""

    def __init__(self, site_atoms: np.ndarray, advice: str) -> None:
        from scipy.sparse import csr_array

        n, is_filled = len(site_atoms), site_atoms >= 0
        bounds = np.append(0, np.cumsum(is_filled.sum(1)))
        bounds = bounds.astype(np.int32) if bounds[-1] < 2**31 else bounds  # SciPy keeps the type that it is given
        depends_on = csr_array((np.ones(bounds[-1], bool), site_atoms[is_filled], bounds), shape=(n, n))
        pattern = (depends_on.T.tocsr() @ depends_on).tocsc()  # it is symmetric, and the conversion sorts it
        _require_room(pattern.nnz, advice)
        self.columns, self.bounds = pattern.indices, pattern.indptr
        self._is_asked = np.zeros(n, bool)

    def places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """[len(rows), len(columns)]: the numbers of the blocks among the atoms of one site."""
        distinct, order = np.unique(columns, return_inverse=True)
        starts, ends = self.bounds[rows], self.bounds[rows + 1]
        whole_rows = np.concatenate([self.columns[a:b] for a, b in zip(starts.tolist(), ends.tolist())], dtype=np.intp)
        # One pass over these rows is several times as fast as a search for each block.
        self._is_asked[distinct] = True
        found = np.flatnonzero(self._is_asked.take(whole_rows)).reshape(len(rows), len(distinct))
        self._is_asked[distinct] = False
        return found.take(order, axis=1) + (ends - np.cumsum(ends - starts))[:, None]


def require_room_for(structure: Structure, cutoff: float, advice: str) -> None:
    """Refuses a structure by an estimate from a sample of its atoms, before the long search for all neighbours."""
    positions, n = structure.positions, len(structure.types)
    if 72 * _COPIES * n**2 <= memory_bytes():
        return
    rng, lattice = np.random.default_rng(0), structure.cell[list(structure.pbc)]
    sample, inverse = positions[rng.choice(n, min(n, _SAMPLE), replace=False)], np.linalg.pinv(lattice)
    count = 0
    for probe in positions[rng.choice(n, _PROBES)]:
        vectors = sample - probe
        vectors -= (vectors @ inverse).round() @ lattice
        count += int((np.einsum("ij,ij->i", vectors, vectors) < (_USUAL_REACH * cutoff) ** 2).sum())
    _require_room(count * n**2 // (_PROBES * len(sample)), advice)


def _require_room(blocks: int, advice: str) -> None:
    require_room("the sparse Hessian", (blocks, 3, 3), _COPIES, advice)
