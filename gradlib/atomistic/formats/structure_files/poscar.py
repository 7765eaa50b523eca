"""VASP's POSCAR and CONTCAR. Where the line of elements is missing, ASE takes any symbols that it sees in the title."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import ase
from ase.io import ParseError
from ase.io.vasp import atomtypes_outpot, read_vasp

from gradlib.atomistic.formats.structure_files.elements import HOW_TO_NAME_TYPES, SYMBOLS, element, is_number, of_type


def read(text: Iterable[str], elements: Sequence[str] | None, path: Path) -> Iterator[ase.Atoms]:
    title, *lines = text
    rows = [re.split("[!#]", line)[0].split() for line in lines]
    while not title.strip() and rows and not (rows[0] and is_number(rows[0][0])):  # blank lines above the title
        title, rows = lines.pop(0), rows[1:]
    filled = (i for i, row in enumerate(rows) if row)
    end = 0

    def take(what: str, numbers: int = 0) -> list[str]:
        nonlocal end
        if (index := next(filled, None)) is None:
            raise ValueError(f"the file ends before {what}")
        row, end = rows[index], index + 1
        if len(row) < numbers or not all(map(is_number, row[:numbers])):
            raise ValueError(f"expected {what}, but found {' '.join(row)[:60]!r}")
        return row

    cell = [take("the scale", 1), *(take("a lattice vector", 3) for _ in range(3))]
    names = take("the elements")
    names, counts = ([], names) if names[0].isdecimal() else (names, take("the numbers of atoms", 1))
    if not all(count.isdecimal() for count in counts) or len(names) not in (0, len(counts)):
        raise ValueError(f"expected a number of atoms for each element, but found {' '.join(counts)[:60]!r}")
    names = names or _missing_names(title, counts, elements, path)
    symbols = [element(re.split("[_/]", name)[0]) for name in names]  # such as Na_pv/6a2f546d

    modes = [take("Direct or Cartesian")]
    if modes[0][0][0] in "Ss":
        modes.append(take("Direct or Cartesian"))
    if modes[-1][0][0] not in "DdFfCcKk":
        raise ValueError(f"expected Direct or Cartesian, but found {' '.join(modes[-1])[:60]!r}")
    total = sum(map(int, counts))
    atoms = [[word.upper() for word in take(f"the position of atom {i + 1} of {total}", 3)] for i in range(total)]
    if rows[end:] and rows[end] and is_number(rows[end][0]):
        raise ValueError(f"the file has more positions than the {total} atoms that it declares")

    clean = [[], *cell, symbols, counts, *modes, *atoms, *rows[end:]]
    yield read_vasp(io.StringIO("".join(" ".join(row) + "\n" for row in clean)))


def _missing_names(title: str, counts: list[str], elements: Sequence[str] | None, path: Path) -> list[str]:
    """The elements of a VASP 4 file: as given, else from a POTCAR or OUTCAR beside it, else from the title."""
    if elements is not None:
        return [of_type(number, elements) for number in range(1, len(counts) + 1)]
    try:
        return atomtypes_outpot(path, len(counts))
    except ParseError:
        words = title.split()
    names = [word.removesuffix(count) for word, count in zip(words, counts)]
    if len(words) == len(counts) and SYMBOLS.issuperset(names):
        return names
    raise ValueError(f"the file has no line of elements above the numbers of atoms; add one, or {HOW_TO_NAME_TYPES}")
