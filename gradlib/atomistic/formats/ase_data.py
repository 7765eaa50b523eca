"""The labels and parameters of a frame, from the places where ASE keeps them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gradlib.atomistic.formats.labelled import Labelled

if TYPE_CHECKING:
    import ase

USUAL_NAMES = {
    "energy": ("energy",),
    "forces": ("forces", "force"),
    "virial": ("virial", "virials"),
    "stress": ("stress",),
    "fparam": ("fparam",),
    "aparam": ("aparam",),
}


def labelled(atoms: "ase.Atoms", origin: str, keys: Mapping[str, str]) -> Labelled:
    """`keys` gives the names of labels that do not have their usual ones."""
    entries = [*getattr(atoms.calc, "results", {}).items(), *atoms.info.items(), *atoms.arrays.items()]
    found = {label: _entry(entries, (keys[label],) if label in keys else USUAL_NAMES[label]) for label in USUAL_NAMES}
    if found["energy"] is None and "energy" not in keys:
        found["energy"] = _entry(entries, ("free_energy",))
    for label in "energy", "forces":
        if found[label] is None:
            others = sorted({str(name) for name, _ in entries} - {"numbers", "positions"})
            raise ValueError(
                f"it has no {keys.get(label, label)}, only {others}; "
                f"if the label goes by another name, pass keys={{{label!r}: NAME}}"
            )
    stress = found.pop("stress")
    if stress is not None and (found["virial"] is None or "stress" in keys) and atoms.cell.rank == 3:
        found["virial"] = -atoms.cell.volume * _full_stress(stress)
    return Labelled(origin, atoms.get_chemical_symbols(), atoms.positions, atoms.cell.array, atoms.pbc, **found)


def parameter(atoms: "ase.Atoms", name: str) -> Any:
    """The "fparam" or "aparam" that `atoms` carries, as a column or else as a key. None if it has none."""
    found = (_entry(list(place.items()), USUAL_NAMES[name]) for place in (atoms.arrays, atoms.info))
    return next((values for values in found if values is not None), None)


def symbols(atoms: "ase.Atoms") -> np.ndarray:
    """`get_chemical_symbols`, without its loop over the atoms."""
    from ase.data import chemical_symbols

    return np.array(chemical_symbols)[atoms.numbers]


def _entry(entries: list[tuple[Any, Any]], names: tuple[str, ...]) -> Any:
    matches = [(name, value) for name, value in entries if str(name).lower() in map(str.lower, names)]
    for name, value in matches[1:]:
        if not np.array_equal(value, matches[0][1]):
            raise ValueError(f"it has both {matches[0][0]!r} and {name!r}, and they differ; remove one")
    return matches[0][1] if matches else None


def _full_stress(stress: Any) -> np.ndarray:
    from ase.stress import voigt_6_to_full_3x3_stress

    stress = np.asarray(stress)
    if stress.dtype.kind not in "fiu" or stress.shape not in ((6,), (9,), (3, 3)):
        raise ValueError(f"stress must be 6 or 9 numbers, but was {stress.tolist()}")
    return voigt_6_to_full_3x3_stress(stress) if stress.size == 6 else stress.reshape(3, 3)
