"""VASP's POSCAR, CONTCAR and XDATCAR. ASE alone would guess missing elements from any symbols in the title."""

import contextlib
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ase.io import ParseError
from ase.io.vasp import atomtypes_outpot, read_vasp

from gradlib.atomistic.formats.structures.elements import SYMBOLS, element, element_of_type
from gradlib.atomistic.formats.structures.text import Step, as_text, is_number, respelled


def read(text: Iterator[str], elements: Sequence[str] | None, path: Path) -> Iterator[Step]:
    rows = (re.split("[!#]", respelled(line))[0].split() for line in text)
    filled = filter(None, rows)

    def take(what: str, numbers: int = 0) -> list[str]:
        if (row := next(filled, None)) is None:
            raise ValueError(f"the file ends before {what}")
        if len(row) < numbers or not all(map(is_number, row[:numbers])):
            raise ValueError(f"expected {what}, but found {' '.join(row)[:60]!r}")
        return row

    title, row = next(rows), take("the scale")
    if not title and not is_number(row[0]):  # blank lines above the title
        title, row = row, take("the scale")
    while row:
        if not _is_step(row):  # an XDATCAR repeats its header only if the cell changes
            if not is_number(row[0]):
                raise ValueError(f"expected the scale, but found {' '.join(row)[:60]!r}")
            cell, names = [row, *(take("a lattice vector", 3) for _ in range(3))], take("the elements")
            names, counts = ([], names) if names[0].isdecimal() else (names, take("the numbers of atoms", 1))
            if not all(count.isdecimal() for count in counts) or len(names) not in (0, len(counts)):
                raise ValueError(f"expected a number of atoms for each element, but found {' '.join(counts)[:60]!r}")
            names = names or _missing_names(title, counts, elements, path)
            symbols = [element(re.split("[_/]", name)[0]) for name in names]  # such as Na_pv/6a2f546d
            row, total = take("Direct or Cartesian"), sum(map(int, counts))
        modes = [row, take("Direct or Cartesian")] if row[0][0] in "Ss" else [row]
        if modes[-1][0][0] not in "DdFfCcKk":
            raise ValueError(f"expected Direct or Cartesian, but found {' '.join(modes[-1])[:60]!r}")
        atoms = [[word.upper() for word in take(f"the position of atom {i + 1} of {total}", 3)] for i in range(total)]
        rest = [] if _is_step(row) else list(rows)  # a CONTCAR's velocities
        if rest and rest[0] and is_number(rest[0][0]):
            raise ValueError(f"the file has more positions than the {total} atoms that it declares")
        pairs = itertools.pairwise(filter(None, rest))
        if any(_is_step(row) or ("".join(row).isdecimal() and after[0][0] in "SsDdCcKk") for row, after in pairs):
            raise ValueError("the file holds more than one structure; give each a file of its own")
        yield functools.partial(read_vasp, io.StringIO(as_text([[], *cell, symbols, counts, *modes, *atoms, *rest])))
        if (row := next(filled, [])) and title and not _is_step(row):
            row = take("the scale")


def _is_step(row: list[str]) -> bool:
    return "configuration=" in "".join(row).lower()


def _missing_names(title: list[str], counts: list[str], elements: Sequence[str] | None, path: Path) -> list[str]:
    """The elements of a VASP 4 file: as given, else from a POTCAR or OUTCAR beside it, else from the title."""
    if elements is None:
        with contextlib.suppress(ParseError):
            return atomtypes_outpot(path, len(counts))
        names = [word.removesuffix(count) for word, count in zip(title, counts)]
        if len(title) == len(counts) and SYMBOLS.issuperset(names):
            return names
    reason = "the file has no line of elements above its counts"
    return [element_of_type(i + 1, elements, reason) for i in range(len(counts))]
