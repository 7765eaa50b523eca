"""The frames to evaluate, each with the parameters that the model needs for it."""

import argparse
from typing import Any, NamedTuple

import ase
import numpy as np

from gradlib.atomistic import Potential
from gradlib.atomistic.formats import ase_data
from gradlib.atomistic.formats.structures import read_structures
from gradlib.cli import console

_SOURCES = {"fparam": "an fparam key in each frame", "aparam": "an aparam column or key in each frame"}


class Frame(NamedTuple):
    path: str
    number: int
    atoms: ase.Atoms
    from_options: dict[str, Any]
    """The fparam and aparam of the command line, which outrank the frame's own."""

    @property
    def place(self) -> str:
        return f"{self.path}, frame {self.number}"


def checked_frames(model: Potential, args: argparse.Namespace) -> list[Frame]:
    """The chosen frames of every file. What the model would refuse in any of them is refused now."""
    counts = {"fparam": model.numb_fparam, "aparam": model.numb_aparam}
    options: dict[str, Any] = {name: np.array(values) for name in counts if (values := getattr(args, name)) is not None}
    for name, values in options.items():
        if len(values) != counts[name]:
            raise ValueError(f"this model takes {counts[name] or 'no'} {name}, but --{name} gave {len(values)}")
    wanted = [name for name, count in counts.items() if count and name not in options]

    frames = []
    for path in args.structures:
        structures = read_structures(path, format=args.format, elements=args.elements)
        if not (numbers := range(len(structures))[args.frames]):
            raise ValueError(f"--frames selects nothing from {path}, whose frames are 0 to {len(structures) - 1}")
        for number in numbers:
            atoms = structures[number]
            with console.working_on(f"{path}, frame {number}"):
                _require_parameters(model, atoms, wanted)
                model.validate(atoms, **options)
            frames.append(Frame(path, number, atoms, options))
    return frames


def _require_parameters(model: Potential, atoms: ase.Atoms, names: list[str]) -> None:
    """In the words of the command line."""
    for name in names:
        if name in atoms.arrays and name in atoms.info:
            raise ValueError(f"{name} is both a column and a key of this frame; remove one, or give --{name}")
        if ase_data.parameter(atoms, name) is None and not (name == "fparam" and model.default_fparam is not None):
            raise ValueError(f"this model needs {name}: give --{name}, or {_SOURCES[name]}")
