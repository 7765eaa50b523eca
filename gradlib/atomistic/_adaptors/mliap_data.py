"""Reads and writes ML-IAP's data, which has one form in plain LAMMPS and another in a build with Kokkos.

Kokkos gives NumPy arrays on a CPU, and CuPy arrays on a CUDA card. Those are copied through the host.
"""

from typing import Any

import numpy as np

from gradlib.atomistic._engine.sources import GivenPairs


def is_from_kokkos(data: Any) -> bool:
    return hasattr(data, "update_pair_forces_gpu")


def read_pairs(data: Any) -> GivenPairs:
    """The rank must have atoms. With `ghostneigh`, the pairs of ghost atoms come last, and belong to no count."""
    types = np.array(_on_host(data.ielems[: data.nlistatoms]))
    if not data.npairs:  # LAMMPS raises if an empty array is read
        return GivenPairs(types, np.zeros_like(types), np.zeros(0, np.int32), np.zeros((0, 3)))
    if _is_on_card(data.ielems):  # then `numneighs` is an array on the card that points to the host's memory
        counts = np.bincount(data.pair_i.get(), minlength=data.ntotal)[data.iatoms.get()]
    else:
        counts = data.numneighs.view(np.int32)  # Kokkos declares these integers as doubles
    return GivenPairs(types, counts[: len(types)].astype(np.int32), _on_host(data.jelems), _on_host(data.rij))


def write_results(data: Any, energies: np.ndarray, gradients: np.ndarray) -> None:
    """Sets the atoms' energies, and adds the forces that the `gradients` in the pairs' vectors give."""
    data.energy = float(energies.sum())
    if not _is_on_card(data.ielems):
        return _write_arrays(data, energies, gradients)
    import cupy

    with data.ielems.device:  # JAX may have made another card the current one
        _write_arrays(data, cupy.asarray(energies), cupy.asarray(gradients))


def _write_arrays(data: Any, energies: Any, gradients: Any) -> None:
    try:
        data.eatoms = energies
    except AttributeError:  # Kokkos has only a view of them, and plain LAMMPS only a setter
        data.eatoms[:] = energies
    if data.npairs:
        data.update_pair_forces(gradients)


def _is_on_card(array: Any) -> bool:
    return not isinstance(array, np.ndarray)


def _on_host(array: Any) -> np.ndarray:
    return array.get() if _is_on_card(array) else array
