"""Warnings in the name of the user's code."""

import sys
import warnings
from pathlib import Path


class _Repeatable(str):
    """A message that Python's warning filters compare only by its first clause, so that a run shows it once."""

    @property
    def _first_clause(self) -> str:
        return str(self).partition(", but")[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Repeatable) and self._first_clause == other._first_clause

    def __hash__(self) -> int:
        return hash(self._first_clause)


def warn(message: str) -> None:
    """Warns in the name of the first caller outside of this library. What follows ", but" may vary between repeats."""
    package, frame, level = str(Path(__file__).parents[1]), sys._getframe(), 1
    while frame.f_back is not None and Path(frame.f_code.co_filename).is_relative_to(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(_Repeatable(message), stacklevel=level)
