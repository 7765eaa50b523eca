"""LAMMPS data and dump files. ASE alone would read type 1 as hydrogen, assume metal units, and invent an energy."""

import functools
import io
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import ase.io
import numpy as np
from ase.data import atomic_masses, chemical_symbols

from gradlib.atomistic.formats.structures.elements import SYMBOLS, element, element_of_type
from gradlib.atomistic.formats.structures.text import Step, as_text, is_number, respelled


def read_data(text: Iterator[str], elements: Sequence[str] | None, _: object) -> Iterator[ase.Atoms]:
    title, section, style = next(text), "", ""
    sections: dict[str, list[list[str]]] = {"": []}
    names: dict[str, str] = {}
    for content, _hash, comment in (respelled(line).partition("#") for line in text):
        if any(map(is_number, words := content.split())):
            sections[section].append(words if section else content.lower().split())
            names |= {words[0]: comment.split()[0]} if section == "Masses" and comment.split() else {}
        elif words and (section or any(row[-1] == "atoms" for row in sections[""])):  # else it is more of the title
            if (section := " ".join(words).title()) in sections:
                raise ValueError(f"the file has more than one {section} section; give each structure its own file")
            sections[section], style = [], comment.strip().lower() if section == "Atoms" else style
    header, rows = sections[""], sections.get("Atoms", [])
    declared = next((int(words[0]) for words in header if words[1:] == ["atoms"]), 0)
    if len(rows) != declared or not rows:
        raise ValueError(f"the header declares {declared} atoms, and the Atoms section has {len(rows)}")
    if not any({*itertools.chain(*header)} >= box for box in ({"xlo", "ylo", "zlo"}, {"avec", "bvec", "cvec"})):
        raise ValueError("the header must give the box in x, y and z")
    if not style and len(rows[0]) not in (5, 7, 8, 10):
        raise ValueError(f"{len(rows[0])} columns fit no single atom style; name it, as in Atoms # charge")

    types = {label: number for number, label in sections.get("Atom Type Labels", [])}
    names |= {number: label for label, number in types.items()}
    parts = {f"Atoms # {style}": rows, "Masses": sections.get("Masses"), "Velocities": sections.get("Velocities")}
    parts = {name: [[types.get(word, word) for word in row] for row in part] for name, part in parts.items() if part}
    clean = "\n" + as_text(header) + "".join(f"\n{name}\n\n{as_text(part or ())}" for name, part in parts.items())
    stated = re.findall(r"(?i)\bunits\s*[=:]\s*(\w+)", title + as_text(header))
    # The elements are not known yet, so ASE is told that each type is the element of its own number.
    own_numbers = {int(word): int(word) for row in rows for word in [*row[1:3], *types.values()] if word.isdecimal()}
    (atoms,) = _read(io.StringIO(clean), "lammps-data", stated[0] if stated else "metal", Z_of_type=own_numbers)
    masses = {int(row[0]): float(row[1]) for row in parts.get("Masses") or ()}
    atoms.symbols = _symbols(atoms.numbers.tolist(), names, masses, elements)
    yield atoms


def read_dump(text: Iterator[str], elements: Sequence[str] | None, _: object) -> Iterator[Step]:
    lines, units = filter(str.strip, text), "metal"
    header: list[list[str]] = []
    for words in map(str.split, lines):
        units = words[0] if header[-1:] == [["ITEM:", "UNITS"]] else units  # only the first frame states them
        if not header and words[0] != "ITEM:":
            raise ValueError(f"expected an ITEM line, but found {' '.join(words)[:60]!r}")
        if words[:2] != ["ITEM:", "ATOMS"]:
            header.append(words)
            continue
        columns, count = words[2:], int(header[header.index(["ITEM:", "NUMBER", "OF", "ATOMS"]) + 1][0])
        rows = [line.split() for line in itertools.islice(lines, count)]
        if (whole := sum(len(row) == len(columns) for row in rows)) < count:
            raise ValueError(f"only {whole} of the {count} atoms have all {len(columns)} columns")
        yield functools.partial(_dump_atoms, header, dict(zip(columns, zip(*rows))), units, elements)
        header = []
    if header:
        raise ValueError("the file ends before the atoms of this frame")


def read_binary_dump(path: Path, elements: Sequence[str] | None) -> Iterator[ase.Atoms]:
    """Reads the units and the names of the columns from the header, which ASE would skip."""
    with path.open("rb") as file:

        def take(layout: str) -> Any:
            return struct.unpack(f"={layout}", file.read(struct.calcsize(f"={layout}")))[-1]

        if not -32 < (length := take("q")) < 0 or take(f"{-length}sii") < 2:
            raise ValueError("this binary dump is too old to name its columns; convert it with LAMMPS's binary2txt")
        take(f"6i{6 + 3 * take('qqi')}di")  # the step, the count, the box (longer if it is tilted), a row's width
        units = take(f"{take('i')}s").decode() or "metal"
        file.read(8 * take("b"))  # the time
        columns = [{"element": "_", "mass": "_m"}.get(name, name) for name in take(f"{take('i')}s").decode().split()]
        file.seek(0)
        for atoms in _read(file, "lammps-dump-binary", units, colnames=columns, specorder=range(1, 2**31)):
            atoms.symbols = _symbols(atoms.numbers.tolist(), {}, {}, elements)
            yield atoms


def _dump_atoms(header: list[Any], table: dict[str, Any], units: str, elements: Sequence[str] | None) -> ase.Atoms:
    names, masses = table.get("element", ()), [float(mass) for mass in table.pop("mass", ())]
    types = [int(number) for number in table.get("type", ())]
    if not (types or names or masses):
        raise ValueError("the atoms need a column named element, type or mass")
    if elements and types:
        symbols = _symbols(types, {}, {}, elements)
    elif {*names} - {"C"}:
        symbols = [element(name) for name in names]
    else:  # LAMMPS calls every type C unless it is told otherwise
        kinds = types or (np.unique(masses or names, return_inverse=True)[1] + 1).tolist()
        trusted = {str(kind): "C" for kind in kinds if names and len({*kinds}) == 1}
        symbols = _symbols(kinds, trusted, dict(zip(kinds, masses)), None)
    if elements and not types and ({*symbols} - {*elements} or ({*names} == {"C"} and not masses and elements[1:])):
        raise ValueError(f"the file has {' '.join(sorted({*symbols}))}, and no type column for the given elements")
    table["element"] = symbols
    clean = as_text([*header, ["ITEM: ATOMS", *table], *zip(*table.values())])
    return next(_read(io.StringIO(clean), "lammps-dump-text", units))


def _read(file: IO[Any], format: str, units: str, **options: Any) -> Iterator[ase.Atoms]:
    if units.lower() not in ("metal", "real", "si", "cgs", "electron", "micro", "nano"):
        raise ValueError(f"the file is in {units} units, which cannot be converted to Å and eV")
    for atoms in ase.io.iread(file, ":", format, parallel=False, units=units.lower(), **options):
        getattr(atoms.calc, "results", {}).pop("energy", None)
        atoms.info.pop("comment", None)
        yield atoms


def _symbols(types: list[int], names: dict[str, str], masses: dict[int, float], given: Any) -> list[str]:
    """Each atom's element, from the `given` list. Without a list, its type's name and mass tell, if they agree."""

    def symbol(number: int) -> str:
        name, mass = names.get(str(number), ""), np.nan if {*masses.values()} == {1} else masses.get(number, np.nan)
        fits = np.flatnonzero(np.abs(atomic_masses[1:] - mass) <= max(0.01, 1e-3 * mass))
        by_mass = chemical_symbols[fits[0] + 1] if len(fits) == 1 else ""
        named = name if name in SYMBOLS else name.upper() if len(name) == 1 and not by_mass else ""
        if given is None and len(found := {named, by_mass} & SYMBOLS) == 1:
            return found.pop()
        clues = f"its name ({name or 'none'}) and its mass ({masses.get(number, 'none')})"
        return element_of_type(number, given, f"{clues} do not tell the element of atom type {number}")

    symbols = {number: symbol(number) for number in sorted({*types})}
    return [symbols[number] for number in types]
