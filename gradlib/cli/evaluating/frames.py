"""The frames to evaluate, each with the parameters that the model needs for it."""

import argparse
from typing import Any, NamedTuple

import ase
import numpy as np

from gradlib.atomistic import Potential
from gradlib.atomistic.formats.structures import read_structures
from gradlib.cli import console

_SOURCES = {"fparam": "an fparam key in each frame", "aparam": "an aparam column or key in each frame"}


class Frame(NamedTuple):
    path: str
    number: int
    atoms: ase.Atoms
    from_options: dict[str, Any]
    """The fparam and aparam of the command line, which outrank the frame's own."""
    from_file: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path}, frame {self.number}"

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `Potential.evaluate` and `Potential.hessian`."""
        return {**_geometry(self.atoms), **self.from_file, **self.from_options}


def checked_frames(model: Potential, args: argparse.Namespace) -> list[Frame]:
    """The chosen frames of every file. What the model would refuse in any of them is refused now."""
    statistics = {"fparam": model.fitting.fparam_statistics, "aparam": model.fitting.aparam_statistics}
    counts = {name: 0 if values is None else values.shape[-1] for name, values in statistics.items()}
    options = {name: np.array(values) for name in counts if (values := getattr(args, name)) is not None}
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
                model._structure(**_geometry(atoms))
                own = _own_parameters(model, atoms, wanted, counts["aparam"])
                parameters = own | options
                model.fitting.checked_inputs(parameters.get("fparam"), parameters.get("aparam"), len(atoms), np)
            frames.append(Frame(path, number, atoms, options, own))
    return frames


def _geometry(atoms: ase.Atoms) -> dict[str, Any]:
    symbols = atoms.get_chemical_symbols()
    return {"positions": atoms.positions, "types": symbols, "cell": atoms.cell.array, "pbc": atoms.pbc}


def _own_parameters(model: Potential, atoms: ase.Atoms, names: list[str], aparams: int) -> dict[str, Any]:
    found = {name: atoms.info[name] for name in names if name in atoms.info}
    if np.shape(found.get("aparam", 0)) == (len(atoms) * aparams,):  # a comment line holds it flat
        found["aparam"] = np.reshape(found["aparam"], (len(atoms), aparams))
    if "aparam" in names and "aparam" in atoms.arrays:
        if "aparam" in found:
            raise ValueError("aparam is both a column and a key of this frame; remove one, or give --aparam")
        found["aparam"] = atoms.arrays["aparam"]
    for name in names:
        if name not in found and not (name == "fparam" and model.fitting.default_fparam is not None):
            raise ValueError(f"this model needs {name}: give --{name}, or {_SOURCES[name]}")
    return found
