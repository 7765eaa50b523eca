"""What the readers of text files share: opening a file, and reading its numbers."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence

import ase
from xopen import xopen

Step = ase.Atoms | Callable[[], ase.Atoms]  # a frame, or a function that parses it only if it is wanted
_UNUSUAL_NUMBER = re.compile(r"(?<!\S)(?:[-+−]?[\d.]+[dD][-+−]?\d+|[-+]?[\d.]+[eE]−\d+|−[\d.]\S*)(?!\S)")

open_text = functools.partial(xopen, mode="rt", encoding="utf-8-sig", threads=0)
is_number = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?").fullmatch


def respelled(line: str) -> str:
    """`line`, with Fortran's exponents (1.5D0) and typeset minus signs rewritten so that Python reads them."""
    if line.isascii() and "d" not in line.lower():  # far quicker than the search
        return line
    return _UNUSUAL_NUMBER.sub(lambda number: number[0].translate(str.maketrans("dD−", "ee-")), line)


def as_text(rows: Iterable[Sequence[str]]) -> str:
    return "".join(" ".join(words) + "\n" for words in rows)
