"""Finds the element that a symbol, a type's number or an atom's name stands for. An ambiguous name is an error."""

import re
from collections.abc import Collection, Sequence

import ase.data

from gradlib._core.advice import or_option

SYMBOLS = frozenset(ase.data.chemical_symbols[1:])


def element(name: str) -> str:
    """The symbol that `name` spells, in any case."""
    if name.capitalize() not in SYMBOLS:
        raise ValueError(f"{name!r} is not the symbol of an element")
    return name.capitalize()


def element_of_type(number: int, elements: Sequence[str] | None, reason: str) -> str:
    """The element of a type that is numbered from 1. `reason` says why the file itself does not tell."""
    if elements is None:
        option = or_option("elements", ["O", "H"], "list each type's element in order, as in")
        raise ValueError(f"{reason}; name the elements in the file{option}")
    if not 1 <= number <= len(elements):
        raise ValueError(f"the file has atom type {number}, but elements were given for types 1 to {len(elements)}")
    return elements[number - 1]


def element_of_name(label: str, present: Collection[str] = ()) -> str:
    """The element of an atom's name, such as Si1, OW or H2A. For CA or CL1, the elements that are `present` decide."""
    letters = re.sub(r"^[\d'\"]*([A-Za-z]{0,2}).*", r"\1", label)
    readings = {letters} & SYMBOLS or {letters[:1].upper(), letters.capitalize()} & SYMBOLS
    if len(readings := readings & set(present) or readings) != 1:
        meaning = " or ".join(sorted(readings)) or "any element"
        raise ValueError(f"the atom name {label!r} could be {meaning}; give each atom's element in the file")
    return readings.pop()
