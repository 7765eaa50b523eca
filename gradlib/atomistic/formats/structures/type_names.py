"""The type of each atom of an `ase.Atoms`, for models whose types are not elements, such as D or OW."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import ase

COLUMN = "type_name"
ORIGIN_COLUMN = "type_origin"
"""For each atom, the choice that gave it its name, such as O=OW. It shows when the element is changed afterwards."""

Choice: TypeAlias = Mapping[str | int, str] | Sequence[str] | np.ndarray
"""A type's name for each atom, or a dict from elements or LAMMPS's type numbers to such names."""


def names_of(atoms: "ase.Atoms") -> np.ndarray:
    """The column of names, or else the symbols. Refuses a name that was meant for another element than the atom's."""
    symbols = _symbols(atoms)
    if COLUMN not in atoms.arrays:
        return symbols
    names = atoms.arrays[COLUMN].astype(str)
    origins = atoms.arrays.get(ORIGIN_COLUMN, np.full(len(atoms), "")).astype(str)
    element_of: dict[str, str] = {}
    for name, symbol, origin in dict.fromkeys(zip(names.tolist(), symbols.tolist(), origins.tolist())):
        meant, _, chosen = origin.partition("=")
        if chosen != name and symbol != "X":  # the name was written by hand, so only its spelling and other atoms tell
            meant = element_of.setdefault(name, name if name in _all_symbols()[1:] else symbol)
        if symbol != "X" and meant not in (symbol, "X"):
            atom = np.flatnonzero((names == name) & (symbols == symbol))[0]
            cause = f"atom {atom} is {symbol}, but its {COLUMN} {name!r} is that of {meant}"
            raise ValueError(f"{cause}; correct that column")
    return names


def require_known(choice: Any, type_map: Sequence[str]) -> None:
    """Raises unless `choice` is None, or a `Choice` whose names are all in `type_map`."""
    if isinstance(choice, str) or not isinstance(choice, Mapping | Sequence | np.ndarray | None):
        raise TypeError(f"types must be a dict such as {{'H': 'D'}}, or a name for each atom, but was {choice!r}")
    names: Any = () if choice is None else choice
    for key in names if isinstance(names, Mapping) else ():
        if str(key) not in _all_symbols() and not str(key).isdecimal():
            raise ValueError(f"types must go from elements or numbers to the model's types, but started at {key!r}")
    for name in names.values() if isinstance(names, Mapping) else names:
        if name not in type_map:
            raise ValueError(f"types must be among the model's, which are {', '.join(type_map)}, but held {name!r}")


def with_names(atoms: "ase.Atoms", choice: Choice | None) -> "ase.Atoms":
    """`atoms`, or a copy whose column of names follows `choice`."""
    if choice is None:
        return atoms
    symbols = _symbols(atoms)
    names = atoms.arrays.get(COLUMN, symbols).astype(object)
    is_chosen = np.full(len(atoms), COLUMN not in atoms.arrays or not isinstance(choice, Mapping))
    if not isinstance(choice, Mapping):
        if len(choice) != len(atoms):
            raise ValueError(f"types must have a name for each of the {len(atoms)} atoms, but had {len(choice)}")
        names[:] = list(choice)
    else:
        for key, name in sorted(choice.items(), key=lambda entry: str(entry[0]).isdecimal()):  # numbers win
            if str(key).isdecimal() and "type" not in atoms.arrays:
                raise ValueError(f"types names the number {key}, but only atoms from LAMMPS have numbered types")
            selected = atoms.arrays["type"] == int(key) if str(key).isdecimal() else symbols == key
            names[selected], is_chosen[selected] = name, True
    named = atoms.copy()
    named.arrays[COLUMN], named.calc = names.astype(str), atoms.calc
    origins = symbols + "=" + named.arrays[COLUMN]
    named.arrays[ORIGIN_COLUMN] = np.where(is_chosen, origins, atoms.arrays.get(ORIGIN_COLUMN, "-")).astype(str)
    return named


def _symbols(atoms: "ase.Atoms") -> np.ndarray:
    return _all_symbols()[atoms.numbers]  # far quicker than ASE's loop over the atoms


@functools.cache
def _all_symbols() -> np.ndarray:
    from ase.data import chemical_symbols

    return np.array(chemical_symbols)
