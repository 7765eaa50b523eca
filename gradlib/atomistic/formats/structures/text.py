"""The words of a text file as numbers and elements. A doubt is an error, not a guess."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence

import ase.data
from xopen import xopen

from gradlib._core.advice import or_option

Step = ase.Atoms | Callable[[], ase.Atoms]  # a function, where a frame is cheaper to skip than to parse
SYMBOLS = frozenset(ase.data.chemical_symbols[1:])
_ODD_NUMBER = re.compile(r"(?<!\S)(?:[-+−]?[\d.]+[dD][-+−]?\d+|[-+]?[\d.]+[eE]−\d+|−[\d.]\S*)(?!\S)")

open_text = functools.partial(xopen, mode="rt", encoding="utf-8-sig", threads=0)
is_number = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?").fullmatch


def respelled(line: str) -> str:
    """With Fortran's exponents (1.5D0) and typeset minus signs as Python writes them."""
    if line.isascii() and "d" not in line.lower():  # far quicker than the search
        return line
    return _ODD_NUMBER.sub(lambda number: number[0].translate(str.maketrans("dD−", "ee-")), line)


def joined(rows: Iterable[Sequence[str]]) -> str:
    return "".join(" ".join(words) + "\n" for words in rows)


def element(name: str) -> str:
    """The symbol that `name` spells, in any case."""
    if name.capitalize() not in SYMBOLS:
        raise ValueError(f"{name!r} is not the symbol of an element")
    return name.capitalize()


def of_type(number: int, elements: Sequence[str] | None, doubt: str) -> str:
    """The element of a type that is numbered from 1. `doubt` says why the file itself does not tell."""
    if elements is None:
        option = or_option("elements", ["O", "H"], "list each type's element in order, as in")
        raise ValueError(f"{doubt}; name the elements in the file{option}")
    if not 1 <= number <= len(elements):
        raise ValueError(f"the file has atom type {number}, but elements were given for types 1 to {len(elements)}")
    return elements[number - 1]


def of_label(label: str, present: Collection[str] = ()) -> str:
    """The element of an atom's name, such as Si1, OW or H2A. The elements known to be `present` settle CA or CL1."""
    letters = re.sub(r"^[\d'\"]*([A-Za-z]{0,2}).*", r"\1", label)
    readings = {letters} & SYMBOLS or {letters[:1].upper(), letters.capitalize()} & SYMBOLS
    if len(readings := readings & set(present) or readings) != 1:
        meaning = " or ".join(sorted(readings)) or "any element"
        raise ValueError(f"the atom name {label!r} could be {meaning}; give each atom's element in the file")
    return readings.pop()
