"""What `gradlib evaluate` prints."""

import numpy as np
from ase import units

from gradlib.atomistic import Evaluation
from gradlib.cli import console
from gradlib.cli.evaluating.files import stress
from gradlib.cli.evaluating.frames import Frame

_HEADER = ["file", "frame", "formula", "atoms", "energy (eV)", "eV/atom", "max force (eV/Å)", "pressure (GPa)"]
_UNITS = {"energy": "eV/atom", "forces": "eV/Å"}


class Summary:
    """A row for each frame, and how far the results are from any energies and forces in the input."""

    def __init__(self) -> None:
        self._rows: list[list[object]] = []
        self._sums = {name: np.zeros(3) for name in _UNITS}  # of frames, of numbers, and of their squared differences

    def add(self, frame: Frame, result: Evaluation) -> None:
        self._rows.append(_row(frame, result))
        for name, scale in ("energy", len(frame.atoms)), ("forces", 1):
            own, found = np.asarray(frame.labels[name]), np.asarray(getattr(result, name))
            if len(frame.atoms) and own.shape == found.shape and own.dtype.kind in "fi":
                self._sums[name] += 1, own.size, np.sum(((found - own) / scale) ** 2)

    def show(self) -> None:
        first = 0 if len({row[0] for row in self._rows}) > 1 else 1
        console.print_table(_HEADER[first:], (row[first:] for row in self._rows), text_columns=3 - first)
        parts = [
            f"{name}, {np.sqrt(squares / numbers):.3g} {_UNITS[name]}"
            + (f" over {frames:.0f} of the frames" if frames < len(self._rows) else "")
            for name, (frames, numbers, squares) in self._sums.items()
            if frames
        ]
        if parts:
            print(f"\nRMS difference from the input's own values: {'; '.join(parts)}")


def _row(frame: Frame, result: Evaluation) -> list[object]:
    atoms, tensor = frame.atoms, stress(frame.atoms, result)
    return [
        frame.path,
        frame.number,
        atoms.get_chemical_formula() or "-",
        len(atoms),
        f"{result.energy:.6f}",
        f"{result.energy / len(atoms):.6f}" if len(atoms) else "-",
        f"{np.linalg.norm(result.forces, axis=1).max(initial=0):.6f}",
        "-" if tensor is None else f"{-np.trace(tensor) / 3 / units.GPa:.4f}",
    ]
