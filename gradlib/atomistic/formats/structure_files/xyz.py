"""XYZ and extended XYZ. ASE stops at the first blank line without a word, so frames are cut out here."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ase
import numpy as np
from ase.io.extxyz import key_val_str_to_dict, read_xyz

from gradlib.atomistic.formats.structure_files.elements import HOW_TO_NAME_TYPES, element, of_type

_SPECIAL_KEYS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_SPECIAL_KEY = re.compile(r"(?<!\S)(lattice|properties|pbc)(?=\s*=)", re.IGNORECASE)


def read(text: Iterable[str], elements: Sequence[str] | None) -> Iterator[ase.Atoms]:
    lines = enumerate(text, 1)
    frame: list[str] = []
    for number, line in lines:
        if frame and line.lstrip().startswith("VEC"):  # a cell given after the atoms
            frame.append(line)
        elif line.strip():
            if not line.strip().isdecimal():
                hint = "; is the count of this frame too small?" if frame else ""
                raise ValueError(f"line {number} must be a number of atoms, but is {line.strip()[:60]!r}{hint}")
            if frame:
                yield _atoms(frame)
            frame = _cut_frame(int(line), lines, elements)
    if frame:
        yield _atoms(frame)


def _cut_frame(count: int, lines: Iterator[tuple[int, str]], elements: Sequence[str] | None) -> list[str]:
    _, comment = next(lines, (0, "\n"))
    comment = _SPECIAL_KEY.sub(lambda key: _SPECIAL_KEYS[key[0].lower()], comment)
    kinds, species = _columns(comment)
    rows = []
    for number, line in itertools.islice((item for item in lines if item[1].strip()), min(count, 2**62)):
        try:
            rows.append(_atom_line(line.split(), kinds, species, elements))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if len(rows) < count:
        raise ValueError(
            f"the file ends after {len(rows)} of {count} atoms; is it cut short, or without a comment line?"
        )
    return [f"{count}\n", comment, *rows]


def _columns(comment: str) -> tuple[str, int | None]:
    """A letter for the type of each column, and the column of the elements."""
    declared = re.search(r"(?<!\S)Properties\s*=\s*[\"']?([^\s\"']+)", comment)
    if not declared:
        return "SRRR", 0
    if not re.fullmatch(r"([^:]+:[SRIL]:\d{1,5}:)+", declared[1] + ":"):
        raise ValueError(f"Properties must read name:type:columns:..., but is {declared[1]!r}")
    fields = declared[1].split(":")
    names, kinds = fields[::3], [kind * int(width) for kind, width in zip(fields[1::3], fields[2::3])]
    if not {"pos", "positions"} & set(names) or not {"species", "symbols", "Z", "numbers"} & set(names):
        raise ValueError(f"Properties must name a species and a pos column, but is {declared[1]!r}")
    species = (len("".join(kinds[:i])) for i, name in enumerate(names) if name in ("species", "symbols"))
    return "".join(kinds), next(species, None)


def _atom_line(words: list[str], kinds: str, species: int | None, elements: Sequence[str] | None) -> str:
    if len(words) < len(kinds):
        raise ValueError(
            f"an atom needs {len(kinds)} columns, but this line has {len(words)}: {' '.join(words)[:60]!r}"
        )
    for word, kind in zip(words, kinds):
        if kind == "R":
            float(word)  # ASE's own failure would name no line
    if species is not None:
        name = words[species]
        if name.isdecimal() and elements is None:
            raise ValueError(f"{name} could be an atomic number or a type; write symbols, or {HOW_TO_NAME_TYPES}")
        words[species] = of_type(int(name), elements) if name.isdecimal() and elements else element(name)
    return " ".join(words) + "\n"


def _atoms(frame: list[str]) -> ase.Atoms:
    return next(read_xyz(io.StringIO("".join(frame)), 0, properties_parser=_parse_comment))


def _parse_comment(line: str) -> dict[str, Any]:
    """Keys and values. Free text stays a comment: ASE would read "low energy" as two flags, one of them an energy."""
    if not _SPECIAL_KEY.search(line) and not re.match(r"[^\s=]+\s*=", line):
        return {"comment": line}
    info = key_val_str_to_dict(line)
    pbc = np.asarray(info.get("pbc", False))
    if pbc.dtype.kind not in "bi" or pbc.shape not in ((), (3,)):
        raise ValueError(f"pbc must be three of T and F, but is {info['pbc']!r}")
    return info
