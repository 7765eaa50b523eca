"""LAMMPS data and dump files, whose atoms have type numbers. ASE reads type 1 as hydrogen and type 2 as helium."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

import ase
import ase.io
import numpy as np

from gradlib.atomistic.formats.structure_files.elements import (
    HOW_TO_NAME_TYPES,
    SYMBOLS,
    element,
    is_number,
    of_mass,
    of_type,
)

_Rows = list[tuple[list[str], str]]  # the words of each line, and its comment


def read_data(text: Iterable[str], elements: Sequence[str] | None) -> Iterator[ase.Atoms]:
    header, sections, style = _sections(text)
    rows = [words for words, _ in sections.get("Atoms", [])]
    declared = next((int(words[0]) for words in header if words[1:] == ["atoms"]), 0)
    if len(rows) != declared or not rows:
        raise ValueError(f"the header declares {declared} atoms, and the Atoms section has {len(rows)}")
    keywords = {word for words in header for word in words}
    if not {"xlo", "ylo", "zlo"} <= keywords and not {"avec", "bvec", "cvec"} <= keywords:
        raise ValueError("the header must give the box in x, y and z")

    labels = {words[1]: int(words[0]) for words, _ in sections.get("Atom Type Labels", [])}
    column = _type_column(style, len(rows[0]))
    for words in rows:
        words[column] = str(labels.get(words[column], words[column]))
    mass_rows = {labels.get(words[0]) or int(words[0]): (words[1], note) for words, note in sections.get("Masses", [])}
    masses = {number: float(mass) for number, (mass, _) in mass_rows.items()}
    names = {number: note.split()[0] for number, (_, note) in mass_rows.items() if note}
    names |= {number: label for label, number in labels.items()}
    types = sorted({int(words[column]) for words in rows})
    symbols = _symbols(types, names, masses, elements)

    parts = {
        "Masses": [[str(number), str(mass)] for number, mass in masses.items()],
        f"Atoms # {style}" if style else "Atoms": rows,
        "Velocities": [words for words, _ in sections.get("Velocities", [])],
    }
    clean = "\n" + _joined(header) + "".join(f"\n{name}\n\n{_joined(part)}" for name, part in parts.items() if part)
    numbers = {number: ase.data.atomic_numbers[symbol] for number, symbol in symbols.items()}
    for atoms in ase.io.iread(io.StringIO(clean), ":", "lammps-data", parallel=False, Z_of_type=numbers):
        atoms.info.pop("comment", None)
        yield atoms


def read_dump(text: Iterable[str], elements: Sequence[str] | None) -> Iterator[ase.Atoms]:
    lines = (words for line in text if (words := line.split()))
    header: list[list[str]] = []
    for words in lines:
        if words[:2] != ["ITEM:", "ATOMS"]:
            if not header and words[0] != "ITEM:":
                raise ValueError(f"expected an ITEM line, but found {' '.join(words)[:60]!r}")
            header.append(words)
            continue
        columns, count = words[2:], int(header[header.index(["ITEM:", "NUMBER", "OF", "ATOMS"]) + 1][0])
        rows = list(itertools.islice(lines, count))
        if (whole := sum(len(row) == len(columns) for row in rows)) < count:
            raise ValueError(f"only {whole} of the {count} atoms have all {len(columns)} columns")
        table = dict(zip(columns, zip(*rows)))
        table["element"] = _dump_symbols(table, elements)
        table.pop("mass", None)
        clean = _joined([*header, ["ITEM: ATOMS", *table], *zip(*table.values())])
        atoms = next(ase.io.iread(io.StringIO(clean), ":", "lammps-dump-text", parallel=False))
        if atoms.calc is not None:
            atoms.calc.results.pop("energy", None)  # a dump has none, and ASE puts 0
        yield atoms
        header = []
    if header:
        raise ValueError("the file ends before the atoms of this frame")


def _sections(text: Iterable[str]) -> tuple[list[list[str]], dict[str, _Rows], str]:
    """The header, the sections by name, and the atom style that a comment may give."""
    sections: dict[str, _Rows] = {"": []}
    name = style = ""
    for line in itertools.islice(text, 1, None):
        content, _, comment = line.partition("#")
        if not (words := content.split()):
            continue
        if any(map(is_number, words)):
            sections[name].append((words, comment.strip()))
        elif name or any(row[-1] == "atoms" for row, _ in sections[""]):  # else it is more of the title
            name = " ".join(words).title()
            sections[name] = []
            style = comment.strip().lower() if name == "Atoms" else style
    return [words for words, _ in sections[""]], sections, style


def _type_column(style: str, columns: int) -> int:
    if not style and columns not in (5, 7, 8, 10):
        raise ValueError(f"{columns} columns fit no single atom style; name it after the heading, as in Atoms # charge")
    has_molecule = style.startswith(("full", "molecular", "bond", "angle")) if style else columns in (7, 10)
    return 2 if has_molecule else 1


def _symbols(
    types: list[int], names: dict[int, str], masses: dict[int, float], elements: Sequence[str] | None
) -> dict[int, str]:
    """The element of each type: as given, else from its name and its mass, which must not disagree."""
    if elements is not None:
        return {number: of_type(number, elements) for number in types}
    if set(masses.values()) == {1.0}:  # placeholders, not hydrogen
        masses = {}

    def symbol(number: int) -> str:
        name, weighed = names.get(number, ""), of_mass(masses[number]) if number in masses else None
        if name in SYMBOLS and weighed not in (None, name):
            raise ValueError(f"atom type {number} is called {name} but has the mass of {weighed}; {HOW_TO_NAME_TYPES}")
        if name in SYMBOLS or (len(name) == 1 and not weighed and name.upper() in SYMBOLS):
            return element(name)
        if weighed is None:
            why = (
                f"its mass, {masses[number]:g}, fits no single one"
                if number in masses
                else "the file gives no true mass"
            )
            raise ValueError(f"the element of atom type {number} is unknown, since {why}; {HOW_TO_NAME_TYPES}")
        return weighed

    return {number: symbol(number) for number in types}


def _dump_symbols(table: dict[str, tuple[str, ...]], elements: Sequence[str] | None) -> tuple[str, ...]:
    types = [int(number) for number in table.get("type", ())]
    if "element" in table and not (elements and types):
        if set(table["element"]) == {"C"} and len(set(types)) > 1:
            raise ValueError(f"every type is called C, which LAMMPS writes by default; {HOW_TO_NAME_TYPES}")
        return tuple(map(element, table["element"]))
    if not types and "mass" not in table:
        raise ValueError("the atoms need a column named element, type or mass")
    masses = [float(mass) for mass in table.get("mass", ())]
    if not types:
        types, elements = (np.unique(masses, return_inverse=True)[1] + 1).tolist(), None
    symbols = _symbols(sorted(set(types)), {}, dict(zip(types, masses)), elements)
    return tuple(symbols[number] for number in types)


def _joined(rows: Iterable[Sequence[str]]) -> str:
    return "".join(" ".join(words) + "\n" for words in rows)
