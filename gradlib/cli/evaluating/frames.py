"""The frames to evaluate, each with the parameters that the model needs for it."""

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
from gradlib.atomistic import Potential
from gradlib.atomistic.formats.datasets import ase_data
from gradlib.atomistic.formats.structures import type_names
from gradlib.atomistic.formats.structures.reading import read_structures
from gradlib.cli import console
from gradlib.cli.arguments import chosen_types


class Frame(NamedTuple):
    path: str
    number: int
    atoms: ase.Atoms
    from_options: dict[str, Any]
    """The fparam and aparam of the command line, which outrank the frame's own."""
    labels: dict[str, Any]
    """The input's own energy and forces, or None."""

    @property
    def place(self) -> str:
        return f"{self.path}, frame {self.number}"


@contextlib.contextmanager
def checked_frames(models: Sequence[Potential], args: argparse.Namespace) -> Iterator[tuple[int, Iterator[Frame]]]:
    """Yields the count and the chosen frames of every file. What a model would refuse in any is refused now."""
    # The frames wait on disk, so that memory does not grow with the files.
    with naming_in_errors(f"a temporary file in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as waiting:
        count = 0
        for frame in _frames(models, args):
            pickle.dump(frame, waiting)
            count += 1
        waiting.seek(0)
        yield count, (pickle.load(waiting) for _ in range(count))


def _frames(models: Sequence[Potential], args: argparse.Namespace) -> Iterator[Frame]:
    options: dict[str, Any] = {
        name: np.array(values) for name in ("fparam", "aparam") if (values := getattr(args, name)) is not None
    }
    for model, (name, values) in itertools.product(models, options.items()):
        if len(values) != (count := getattr(model, f"numb_{name}")):
            raise ValueError(f"this model takes {count or 'no'} {name}, but --{name} gave {len(values)}")

    types = chosen_types(args, [model.type_map for model in models])
    for path in args.structures:
        options_to_read = {"format": args.format, "elements": args.elements, "chosen": args.frames}
        for number, atoms in read_structures(path, **options_to_read, type_map=models[0].type_map):
            with console.working_on(f"{path}, frame {number}"):
                atoms = type_names.with_names(atoms, types)
                for model in models:
                    model.validate(atoms, **options)
                labels = {name: ase_data.label(atoms, name) for name in ("energy", "forces")}
            yield Frame(path, number, atoms, options, labels)
