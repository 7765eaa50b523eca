"""The files that `gradlib phonons` writes. None takes its name until all are complete."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
from matplotlib.figure import Figure
from phonopy import Phonopy
from phonopy.file_IO import write_FORCE_CONSTANTS
from phonopy.phonon.band_structure import BandStructure
from phonopy.phonon.dos import TotalDos

from gradlib._core.files import atomic_write
from gradlib.cli.phonons_spectra import Spectra


def write(paths: dict[str, Path], found: Spectra, phonon: Phonopy, third: np.ndarray | None) -> None:
    bands, states, second = found.bands, found.states, phonon.force_constants
    assert second is not None
    atoms = phonon.primitive.p2s_map
    writers: dict[str, Callable[[Path], object]] = {
        "phonopy.yaml": lambda path: phonon.save(path, settings={"force_constants": True}),
        # phonopy's own runs replace phonopy.yaml by one without the constants.
        "FORCE_CONSTANTS": lambda path: write_FORCE_CONSTANTS(second, path, atoms),
        "band.yaml": lambda path: bands.write_yaml(filename=path),
        "total_dos.dat": lambda path: states.write(filename=path),
        "thermal_properties.yaml": lambda path: found.thermal.write_yaml(filename=path),
        "phonons.png": lambda path: _picture(bands, states).savefig(path, format="png", dpi=150),
        # phono3py reads these three, but need not be installed to write them.
        "phono3py.yaml": lambda path: phonon.save(path, settings={"force_constants": False}),
        "fc2.hdf5": lambda path: _write_hdf5(path, "force_constants", second, atoms),
        "fc3.hdf5": lambda path: _write_hdf5(path, "fc3", third, atoms),
    }
    with contextlib.ExitStack() as stack:
        for name, path in paths.items():
            writers[name](stack.enter_context(atomic_write(path)))


def _write_hdf5(path: Path, key: str, constants: np.ndarray | None, atoms: np.ndarray) -> None:
    """Goes through memory, because the HDF5 library does not recover from a full disk."""
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.create_dataset(key, data=constants, compression="gzip")
        file["p2s_map"] = atoms
    path.write_bytes(buffer.getbuffer())


def _picture(bands: BandStructure, states: TotalDos) -> Figure:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    labels = iter(bands.labels or ())
    ticks = {0.0: next(labels)}
    for distances, frequencies, is_joined in zip(bands.distances, bands.frequencies, bands.path_connections):
        left.plot(distances, frequencies, "C0", linewidth=1.2)
        names = [next(labels), None if is_joined else next(labels, None)]
        ticks[distances[-1]] = "|".join(filter(None, names))
    left.set_xticks(list(ticks), list(ticks.values()))
    left.set(xlim=(0, max(ticks)), ylabel="frequency (THz), imaginary below zero")
    left.grid(axis="x", color="0.85")
    right.fill_betweenx(states.frequency_points, states.dos, color="C0", alpha=0.6, linewidth=0)
    right.set(xlim=(0, None), xlabel="states per THz and cell")
    for axes in left, right:
        axes.axhline(0, color="0.3", linewidth=0.6)
    return figure
