"""Reads and checks the frames that a command is to evaluate."""

import argparse
import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ase
import numpy as np

from gradlib._core.files import naming_in_errors
from gradlib.atomistic import Potential, TensorModel
from gradlib.atomistic.formats.datasets import ase_data
from gradlib.atomistic.formats.structures import type_names
from gradlib.atomistic.formats.structures.reading import read_structures
from gradlib.cli import console
from gradlib.cli.arguments import chosen_types


class InputFrame(NamedTuple):
    path: str
    number: int
    atoms: ase.Atoms
    """As the file has them, with the types that `--types` gives."""
    structure: ase.Atoms
    """What the model evaluates: the same, with the fparam and aparam of the command line."""
    labels: dict[str, Any]
    """The file's own energy and forces, or its own dipole or polarisability. Each may be None."""

    @property
    def place(self) -> str:
        return f"{self.path}, frame {self.number}"


@contextlib.contextmanager
def checked_frames(
    models: Sequence[Potential | TensorModel], args: argparse.Namespace
) -> Iterator[tuple[int, Iterator[InputFrame]]]:
    """Yields the number of chosen frames, and the frames. All are read and checked first, so errors come early."""
    # The frames wait on disk, so that memory does not grow with the files.
    with naming_in_errors(f"a temporary file in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as waiting:
        count = 0
        for frame in _frames(models, args):
            pickle.dump(frame, waiting)
            count += 1
        waiting.seek(0)
        yield count, (pickle.load(waiting) for _ in range(count))


def compared_labels(kind: str) -> list[str]:
    """The labels that the results of a model of this kind are compared with."""
    return ["energy", "forces"] if kind == "energy" else [kind]


def given_parameters(args: argparse.Namespace) -> dict[str, np.ndarray]:
    """The values of `--fparam` and `--aparam`, where they are given."""
    return {name: np.array(values) for name in ("fparam", "aparam") if (values := getattr(args, name)) is not None}


def with_parameters(atoms: ase.Atoms, parameters: dict[str, np.ndarray]) -> ase.Atoms:
    """`atoms`, or a copy that has these values of fparam and aparam in place of its own."""
    if not parameters:
        return atoms
    atoms = atoms.copy()
    for holder in atoms.info, atoms.arrays:
        for name in [name for name in holder if str(name).lower() in parameters]:
            del holder[name]
    if "fparam" in parameters:
        atoms.info["fparam"] = parameters["fparam"]
    if "aparam" in parameters:
        atoms.arrays["aparam"] = np.broadcast_to(parameters["aparam"], (len(atoms), parameters["aparam"].shape[-1]))
    return atoms


def _frames(models: Sequence[Potential | TensorModel], args: argparse.Namespace) -> Iterator[InputFrame]:
    parameters, types = given_parameters(args), chosen_types(args, [model.type_map for model in models])
    for model, (name, values) in itertools.product(models, parameters.items()):
        if len(values) != (count := getattr(model, f"numb_{name}")):
            raise ValueError(f"this model takes {count or 'no'} {name}, but --{name} gave {len(values)}")
    options = {"format": args.format, "elements": args.elements, "chosen": args.frames, "type_map": models[0].type_map}
    for path in args.structures:
        for number, atoms in read_structures(path, **options):
            with console.working_on(f"{path}, frame {number}"):
                atoms = type_names.with_names(atoms, types)
                structure = with_parameters(atoms, parameters)
                for model in models:
                    model.validate(structure)
                labels = {name: ase_data.label(atoms, name) for name in compared_labels(models[0].kind)}
            yield InputFrame(path, number, atoms, structure, labels)
