"""What `gradlib evaluate` prints."""

import numpy as np
from ase import units

from gradlib.atomistic import Evaluation
from gradlib.cli import console
from gradlib.cli.evaluating.errors import Errors
from gradlib.cli.evaluating.files import stress
from gradlib.cli.evaluating.frames import InputFrame

_HEADER = ["file", "frame", "formula", "atoms", "energy (eV)", "eV/atom", "max force (eV/Å)", "pressure (GPa)"]
_UNITS = {"energy": "eV/atom", "forces": "eV/Å"}


class Summary:
    """A row for each frame, and how far the results are from any energies and forces in the input."""

    def __init__(self) -> None:
        self._rows: list[list[object]] = []
        self._errors = {name: Errors() for name in _UNITS}

    def add(self, frame: InputFrame, result: Evaluation) -> None:
        self._rows.append(_row(frame, result))
        for name, scale in ("energy", len(frame.atoms)), ("forces", 1):
            own, found = np.asarray(frame.labels[name]), np.asarray(getattr(result, name))
            if len(frame.atoms) and own.shape == found.shape and own.dtype.kind in "fi":
                self._errors[name].add(own / scale, found / scale)

    def show(self) -> None:
        first = 0 if len({row[0] for row in self._rows}) > 1 else 1
        console.print_table(_HEADER[first:], (row[first:] for row in self._rows), text_columns=3 - first)
        parts = [
            f"{name}, {errors.rmse:.3g} {_UNITS[name]}"
            + (f" over {errors.frames} of the frames" if errors.frames < len(self._rows) else "")
            for name, errors in self._errors.items()
            if errors.frames
        ]
        if parts:
            print(f"\nRMS difference from the input's own values: {'; '.join(parts)}")


def _row(frame: InputFrame, result: Evaluation) -> list[object]:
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
