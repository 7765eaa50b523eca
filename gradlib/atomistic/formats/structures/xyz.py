"""XYZ and extended XYZ. Frames are split here, because ASE scans the whole file first and stops at a blank line."""

import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ase
import numpy as np
from ase.io.extxyz import key_val_str_to_dict, read_xyz

from gradlib.atomistic.formats.structures.elements import element, element_of_type
from gradlib.atomistic.formats.structures.text import Step, as_text, is_number, respelled

_SPELLINGS = {name.lower(): name for name in ("Lattice", "Properties", "pbc", "species", "pos", "positions")}
_HAS_KEYS = re.compile(r"^\s*[^\s=]+\s*=|(?<!\S)(lattice|properties|pbc)\s*=", re.IGNORECASE)
_ENCLOSED = r""""(?:\\.|[^"\\])*"|(?:'[^']*'|\{[^{}]*\}|\[[^=]*\])(?!\S)"""
# In `a= b=1`, the value of a is empty.
_PAIR = re.compile(rf"({_ENCLOSED}|[^\s=]+)(\s*=(?:\s+(?=[^\s=\"']+\s*=)|\s*(?:({_ENCLOSED})|(\S+)))?)?")
_IPI = r"#\s*CELL[({].*|\b(positions|x_centroid|forces|velocities|momenta)\{(?!angstrom)\w+\}"
_ENERGY_UNIT = r"(?i:m?ev|m?ha(?:rtrees?)?|e_?h|ry(?:dbergs?)?|a\.u\.?|k?cal(?:mol)?|kj(?:mol)?)|au|AU|J"  # Au is gold
_UNIT = rf"(?:{_ENERGY_UNIT}|(?i:[kmg]?pa|k?bar|atm|bohrs?|nm|ang(?:stroms?)?|å))"
_NUMBERS_AND_UNIT = re.compile(rf"([-+−\d\s.,eEdD]*[\d.])[\s,]*[(\[]?({_UNIT}(?:[/_*·][^\s)\],;]+)?)[)\]]?[,;]?")
_NUMERIC_KEYS = re.compile("(?i)lattice|pbc|(free_)?energy|stress(es)?|virials?|[af]param")
_CELL_IN_TEXT = r"(?i)\b(cell|box|lattice|abc)\w*[^\w.]+(-?[\d.]+[\s,x]+){2}-?[\d.]+"
_OTHER_UNITS = rf"{_IPI}|(^|in |units?\W+|[(\[])bohrs?\b|(coord|posit)\w* in (atomic|a\.u|nm)"


def read(text: Iterable[str], elements: Sequence[str] | None, _: object) -> Iterator[Step]:
    lines = enumerate(text, 1)
    filled = (item for item in lines if item[1].strip())
    number, line = next(filled, (0, ""))
    while line:
        if not line.strip().isdecimal():
            raise ValueError(f"line {number} must be a number of atoms, but is {line.strip()[:60]!r}")
        count, comment = int(line), next(lines, (0, ""))[1].strip()
        rows, vectors = list(itertools.islice(filled, min(count, 2**62))), []
        if len(rows) < count:
            raise ValueError(f"the file ends after {len(rows)} of {count} atoms; is it cut short, or with no comment?")
        number, line = next(filled, (0, ""))
        while line.lstrip().startswith("VEC"):  # a cell given after the atoms
            vectors.append(line)
            number, line = next(filled, (0, ""))
        if len(line.split()) > 3:
            raise ValueError(f"line {number} must be a number of atoms; is this frame's count of {count} too small?")
        yield functools.partial(_atoms, comment, rows, vectors, elements)


def _atoms(comment: str, lines: list[tuple[int, str]], vectors: list[str], elements: Sequence[str] | None) -> ase.Atoms:
    # Free text stays a comment: ASE would read "low energy" as two flags, one of them an energy.
    info = _keys(comment) if _HAS_KEYS.search(comment) else {"comment": comment} if comment else {}
    if stated := re.search(_OTHER_UNITS, comment, re.IGNORECASE):
        raise ValueError(f"the comment gives units or an i-PI cell ({stated[0][:40]!r}); write extended XYZ, in Å")
    if "Properties" not in info and "Lattice" not in info and not vectors and re.search(_CELL_IN_TEXT, comment):
        raise ValueError('the comment seems to give a cell; write its vectors as Lattice="ax ay az bx by bz cx cy cz"')
    declared = str(info.get("Properties", "species:S:1:pos:R:3"))
    fields = re.findall(r"([^:]+):(\w):(\d{1,5})", declared)
    columns = [(_SPELLINGS.get(name.lower(), name), kind.upper(), width) for name, kind, width in fields]
    info["Properties"] = ":".join(map(":".join, columns))
    names, kinds = ([column[i] for column in columns for _ in range(int(column[2]))] for i in (0, 1))
    has_atoms = {"pos", "positions"} & {*names} and {"species", "symbols", "Z", "numbers"} & {*names}
    if not has_atoms or len(info["Properties"]) != len(declared):
        raise ValueError(f"Properties must name a species and a pos column, as name:type:count, but is {declared!r}")

    rows = [line.split() for _, line in lines]
    for (number, _), words in zip(lines, rows):
        try:
            if len(words) < len(names):
                raise ValueError(f"an atom needs {len(names)} columns, but this line has {len(words)}")
            words[: len(names)] = map(_value, words, names, kinds, itertools.repeat(elements))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    has_extra_column = rows and all(len(row) > len(names) == 4 and is_number(respelled(row[4])) for row in rows)
    if has_extra_column and all(float(row[1]) >= 1 and float(row[1]).is_integer() for row in rows):
        raise ValueError("the second column looks like a nuclear charge or an index, not x; name it in Properties")
    frame = f"{len(rows)}\n{comment}\n{as_text(rows)}{''.join(vectors)}"
    return next(read_xyz(io.StringIO(frame), 0, properties_parser=lambda _: info))


def _value(word: str, name: str, kind: str, elements: Sequence[str] | None) -> str:
    if name in ("species", "symbols") and word != "X":  # an atom that has only a type_name
        reason = f"{word} could be an atomic number or a type"
        return element_of_type(int(word), elements, reason) if word.isdecimal() else element(word)
    if kind == "R":
        float(word := respelled(word))  # ASE's own failure would name no line
    return word.capitalize() if kind == "L" else word


def _keys(comment: str) -> dict[str, Any]:
    """The keys of a comment line. They are split here, because ASE loses those after an empty value or apostrophe."""
    info: dict[str, Any] = {}
    for key, equals, enclosed, bare in _with_units_as_keys(_PAIR.findall(comment)):
        key = _SPELLINGS.get(key.lower(), key.strip('"')) if equals else key
        if bare.startswith('"') or (equals and key in info):
            raise ValueError(f"the key {key} comes twice, or its value has no closing quotation mark")
        value = re.sub(r'(\\.)|["\\]', lambda m: m[1] or f"\\{m[0]}", enclosed[1:-1] or bare) if equals else "T"
        if _NUMERIC_KEYS.fullmatch(key):
            value = respelled(value.upper() if key == "pbc" else value)
        # ASE insists on nine numbers under these names, but a stress may have six.
        name = key if key in ("Lattice", "virial", "uid") or (key == "stress" and len(value.split()) != 6) else "value"
        info[key] = key_val_str_to_dict(f'{name}="{value}"')[name] if value.strip() else ""
    pbc = np.asarray(info.get("pbc", False))
    if pbc.dtype.kind not in "bi" or pbc.shape not in ((), (3,)):
        raise ValueError(f"pbc must be three of T and F, but is {info['pbc']!r}")
    return {key: value for key, value in info.items() if not isinstance(value, str) or value}


def _with_units_as_keys(pairs: list[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    """Turns `energy=-0.5 Hartree` into `energy=-0.5 energy_unit=Hartree`. ASE would read the unit as a flag."""
    while pairs:
        key, equals, enclosed, bare = pairs.pop(0)
        value = enclosed[1:-1] or bare
        is_followed = pairs and not pairs[0][1] and value[-1:] in "0123456789., "
        match = _NUMBERS_AND_UNIT.fullmatch(f"{value} {pairs[0][0]}") if is_followed else None
        if match:
            del pairs[0]
        if match := match or (_NUMERIC_KEYS.search(key) and _NUMBERS_AND_UNIT.fullmatch(value)):
            yield from ((key, "=", f'"{match[1]}"', ""), (key.strip('"') + "_unit", "=", "", match[2]))
        else:
            yield key, equals, enclosed, bare
