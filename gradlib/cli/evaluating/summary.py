"""What `gradlib evaluate` prints."""

import numpy as np
from ase import Atoms, units
from ase.stress import full_3x3_to_voigt_6_stress

from gradlib.atomistic import Evaluation, TensorEvaluation
from gradlib.cli import console
from gradlib.cli.evaluating.errors import Errors
from gradlib.cli.evaluating.files import stress
from gradlib.cli.evaluating.frames import InputFrame, compared_labels

_COLUMNS = {
    "energy": ["energy (eV)", "eV/atom", "max force (eV/Å)", "pressure (GPa)"],
    "dipole": ["x", "y", "z"],
    "polarizability": ["xx", "yy", "zz", "yz", "xz", "xy"],
}
_UNITS = {"energy": " eV/atom", "forces": " eV/Å"}


class Summary:
    """A row for each frame, and how far the results are from any labels in the input."""

    def __init__(self, kind: str) -> None:
        self._header = ["file", "frame", "formula", "atoms", *_COLUMNS[kind]]
        self._rows: list[list[object]] = []
        self._errors = {name: Errors() for name in compared_labels(kind)}

    def add(self, frame: InputFrame, result: Evaluation | TensorEvaluation) -> None:
        atoms = frame.atoms
        if isinstance(result, TensorEvaluation):
            total = result.total if result.total.ndim == 1 else full_3x3_to_voigt_6_stress(result.total)
            cells = [f"{value:.6f}" for value in total]
            compared = [(result.total.ravel(), 1)]
        else:
            cells, compared = _cells(atoms, result), [(np.asarray(result.energy), len(atoms)), (result.forces, 1)]
        self._rows.append([frame.path, frame.number, atoms.get_chemical_formula() or "-", len(atoms), *cells])
        for name, (found, scale) in zip(self._errors, compared):
            own = np.asarray(frame.labels[name])
            if len(atoms) and own.size == found.size and own.dtype.kind in "fi":
                self._errors[name].add(own.ravel() / scale, found.ravel() / scale)

    def show(self) -> None:
        first = 0 if len({row[0] for row in self._rows}) > 1 else 1
        console.print_table(self._header[first:], (row[first:] for row in self._rows), text_columns=3 - first)
        parts = [
            f"{name}, {errors.rmse:.3g}{_UNITS.get(name, '')}"
            + (f" over {errors.frames} of the frames" if errors.frames < len(self._rows) else "")
            for name, errors in self._errors.items()
            if errors.frames
        ]
        if parts:
            print(f"\nRMS difference from the input's own values: {'; '.join(parts)}")


def _cells(atoms: Atoms, result: Evaluation) -> list[str]:
    tensor = stress(atoms, result)
    return [
        f"{result.energy:.6f}",
        f"{result.energy / len(atoms):.6f}" if len(atoms) else "-",
        f"{np.linalg.norm(result.forces, axis=1).max(initial=0):.6f}",
        "-" if tensor is None else f"{-np.trace(tensor) / 3 / units.GPa:.4f}",
    ]
