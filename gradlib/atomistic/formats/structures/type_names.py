"""Which of a model's types each atom of an `ase.Atoms` has, where that is not its element, as for D or OW."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import ase

COLUMN = "type_name"

Choice: TypeAlias = Mapping[str | int, str] | Sequence[str] | np.ndarray
"""A name for each atom; or one for each of some elements, or of LAMMPS's numbers of types."""


def names_of(atoms: "ase.Atoms") -> np.ndarray:
    """Its own column, or else the symbols, without ASE's loop over the atoms."""
    from ase.data import chemical_symbols

    return atoms.arrays[COLUMN].astype(str) if COLUMN in atoms.arrays else np.array(chemical_symbols)[atoms.numbers]


def require_known(choice: Any, type_map: Sequence[str]) -> None:
    """Raises unless `choice` is a `Choice` among `type_map`, or None."""
    from ase.data import chemical_symbols

    if isinstance(choice, str) or not isinstance(choice, Mapping | Sequence | np.ndarray | None):
        raise TypeError(f"types must be a dict such as {{'H': 'D'}}, or a name for each atom, but was {choice!r}")
    names: Any = () if choice is None else choice
    for key in names if isinstance(names, Mapping) else ():
        if key not in chemical_symbols and not str(key).isdecimal():
            raise ValueError(f"types must go from elements or numbers to the model's types, but started at {key!r}")
    for name in names.values() if isinstance(names, Mapping) else names:
        if name not in type_map:
            raise ValueError(f"types must be among the model's, which are {', '.join(type_map)}, but held {name!r}")


def with_names(atoms: "ase.Atoms", choice: Choice | None) -> "ase.Atoms":
    """`atoms`, or a copy whose column follows `choice`."""
    if choice is None:
        return atoms
    names = names_of(atoms).astype(object)
    if not isinstance(choice, Mapping):
        if len(choice) != len(atoms):
            raise ValueError(f"types must have a name for each of the {len(atoms)} atoms, but had {len(choice)}")
        names[:] = list(choice)
    else:
        for key, name in sorted(choice.items(), key=lambda entry: str(entry[0]).isdecimal()):  # numbers outrank
            if not str(key).isdecimal():
                names[atoms.symbols == key] = name
            elif "type" in atoms.arrays:
                names[atoms.arrays["type"] == int(key)] = name
            else:
                raise ValueError(
                    f"types names the number {key}, but these atoms have no numbered types, as from LAMMPS"
                )
    named = atoms.copy()
    named.arrays[COLUMN], named.calc = names.astype(str), atoms.calc
    return named
