"""What `gradlib evaluate` prints."""

from collections.abc import Sequence

import numpy as np
from ase import units

from gradlib.atomistic import Evaluation
from gradlib.cli import console
from gradlib.cli.evaluating.files import stress
from gradlib.cli.evaluating.frames import Frame

_HEADER = ["file", "frame", "formula", "atoms", "energy (eV)", "eV/atom", "max force (eV/Å)", "pressure (GPa)"]


def print_results(frames: Sequence[Frame], results: Sequence[Evaluation]) -> None:
    """A row for each frame, and how far the results are from any energies and forces in the input."""
    first = 0 if len({frame.path for frame in frames}) > 1 else 1
    rows = [_row(frame, result)[first:] for frame, result in zip(frames, results)]
    console.print_table(_HEADER[first:], rows, text_columns=3 - first)

    differences = {
        "energy, {:.3g} eV/atom": [
            (result.energy - own) / len(frame.atoms)
            for frame, result in zip(frames, results)
            if (own := _label(frame, "energy", ())) is not None
        ],
        "forces, {:.3g} eV/Å": [
            result.forces - own
            for frame, result in zip(frames, results)
            if (own := _label(frame, "forces", result.forces.shape)) is not None
        ],
    }
    parts = [
        text.format(np.sqrt(np.mean(np.concatenate(values, axis=None) ** 2)))
        + (f" over {len(values)} of the frames" if len(values) < len(frames) else "")
        for text, values in differences.items()
        if values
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


def _label(frame: Frame, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    value = np.asarray(getattr(frame.atoms.calc, "results", {}).get(name))
    return value if len(frame.atoms) and value.shape == shape and value.dtype.kind in "fi" else None
