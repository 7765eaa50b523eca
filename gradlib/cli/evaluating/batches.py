"""Evaluates frames in batches, which is far quicker for small structures than one call for each."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import ase

from gradlib.atomistic import Potential, TensorModel
from gradlib.cli import console

# These bound the memory that a batch takes.
MOST_ATOMS = 2**15
MOST_FRAMES = 2**10


class HasStructure(Protocol):
    """A structure to evaluate, and its file and frame for messages."""

    @property
    def structure(self) -> ase.Atoms: ...

    @property
    def place(self) -> str: ...


F = TypeVar("F", bound=HasStructure)


def evaluated(
    models: Sequence[Potential | TensorModel], frames: Iterable[F], count: int
) -> Iterator[tuple[F, Sequence[Any]]]:
    """Each of the `count` frames in order, with every model's result. It shows the progress."""
    with console.progress("frames") as report:
        report(done := 0, count)
        for batch in _batches(frames):
            for frame, results in zip(batch, zip(*(_evaluate(model, batch) for model in models))):
                yield frame, results
                report(done := done + 1, count)


def _batches(frames: Iterable[F]) -> Iterator[list[F]]:
    batch, atoms = [], 0
    for frame in frames:
        batch.append(frame)
        atoms += len(frame.structure)
        if atoms >= MOST_ATOMS or len(batch) >= MOST_FRAMES:
            yield batch
            batch, atoms = [], 0
    if batch:
        yield batch


def _evaluate(model: Potential | TensorModel, batch: Sequence[HasStructure]) -> list[Any]:
    """An error or a new warning must name its frame, so the batch is then repeated one frame at a time."""
    if len(batch) > 1:
        with contextlib.suppress(ValueError):
            with warnings.catch_warnings(record=True) as caught:
                results: list[Any] = model.evaluate_many([frame.structure for frame in batch])
            if all(console.was_shown(each.message) for each in caught):
                for each in caught:
                    warnings.warn(each.message, stacklevel=1)  # to be counted
                return results
    results = []
    for frame in batch:
        with console.working_on(frame.place):
            results.append(model.evaluate(frame.structure))
    return results
