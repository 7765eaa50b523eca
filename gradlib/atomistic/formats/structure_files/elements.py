"""Elements from what files hold in their place: labels, masses and type numbers. A doubt is an error, not a guess."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from ase.data import atomic_masses, chemical_symbols

SYMBOLS = frozenset(chemical_symbols[1:])
HOW_TO_NAME_TYPES = "list the element of each type, in order, with --elements (in Python, elements=[...])"


def element(name: str) -> str:
    """The symbol that `name` spells, in any case."""
    if name.capitalize() not in SYMBOLS:
        raise ValueError(f"{name!r} is not the symbol of an element")
    return name.capitalize()


def of_type(number: int, elements: Sequence[str]) -> str:
    """The element of a type that is numbered from 1."""
    if not 1 <= number <= len(elements):
        raise ValueError(f"the file has atom type {number}, but elements were given for types 1 to {len(elements)}")
    return elements[number - 1]


def of_label(label: str, present: Collection[str] = ()) -> str:
    """The element of an atom's name, such as Si1, OW or H2A. The elements known to be `present` settle CA or CL1."""
    letters = re.sub(r"^[\d'\"]*([A-Za-z]{0,2}).*", r"\1", label)
    if letters in SYMBOLS:
        return letters
    readings = {letters[:1].upper(), letters.capitalize()} & SYMBOLS
    if len(readings & set(present)) == 1:
        readings &= set(present)
    if not readings:
        raise ValueError(f"the atom name {label!r} does not begin with the symbol of an element")
    if len(readings) > 1:
        raise ValueError(
            f"the atom name {label!r} could be {' or '.join(sorted(readings))}; give each atom's element in the file"
        )
    return readings.pop()


def of_mass(mass: float) -> str | None:
    """The one element with this standard atomic weight, to 0.1% or 0.01 u, if there is just one."""
    matches = np.flatnonzero(np.abs(atomic_masses[1:] - mass) <= max(0.01, 1e-3 * mass))
    return chemical_symbols[matches[0] + 1] if len(matches) == 1 and np.isfinite(mass) else None


def is_number(word: str) -> bool:
    return re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", word) is not None
