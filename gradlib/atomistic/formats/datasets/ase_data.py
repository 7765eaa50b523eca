"""The one rule for each label and parameter of an `ase.Atoms`: where it is kept, and in which unit."""

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gradlib._core.advice import or_option
from gradlib.atomistic.formats.structures import type_names

if TYPE_CHECKING:
    import ase

USUAL_NAMES = {
    "energy": ("energy",),
    "forces": ("forces", "force"),
    "virial": ("virial", "virials"),
    "stress": ("stress", "stresses"),
    "hessian": ("hessian",),
    "fparam": ("fparam",),
    "aparam": ("aparam",),
}
UNIT_ENDING = "[-_]?units?"


def labelled(atoms: "ase.Atoms", keys: Mapping[str, str], hessians: bool = False) -> dict[str, Any]:
    """The structure and its labels. `keys` gives the names of labels that do not have their usual ones."""
    from ase.stress import voigt_6_to_full_3x3_stress

    require_angstrom(atoms)
    found = {name: label(atoms, name, keys.get(name)) for name in USUAL_NAMES if hessians or name != "hessian"}
    for name in "energy", "forces":
        if found[name] is None:
            others = {*getattr(atoms.calc, "results", {}), *atoms.info, *atoms.arrays} - {"numbers", "positions"}
            advice = f"if the label has another name, rename it{or_option('keys', {name: 'NAME'})}"
            raise ValueError(f"it has no {keys.get(name, name)}, only {sorted(map(str, others))}; {advice}")
    stress = found.pop("stress")
    if stress is not None and (found["virial"] is None or "stress" in keys) and atoms.cell.rank == 3:
        if (stress := np.asarray(stress)).dtype.kind not in "fiu" or stress.shape not in ((6,), (9,), (3, 3)):
            raise ValueError(f"stress must be 6 or 9 numbers, but was {stress.tolist()}")
        full = voigt_6_to_full_3x3_stress(stress) if stress.size == 6 else stress
        found["virial"] = -atoms.cell.volume * full
    structure = {"symbols": type_names.names_of(atoms).tolist(), "positions": atoms.positions, "cell": atoms.cell.array}
    return found | structure | {"pbc": atoms.pbc}


def label(atoms: "ase.Atoms", name: str, key: str | None = None) -> Any:
    """One of `USUAL_NAMES`, in eV and Å, or None. `key` replaces the usual names."""
    results, names = getattr(atoms.calc, "results", {}), "|".join(map(re.escape, (key,) if key else USUAL_NAMES[name]))
    if name in ("fparam", "aparam"):
        column = _entry(names, atoms.arrays)
        return _entry(names, atoms.info) if column is None else column
    # Outside `info`, ASE's stresses are those of each atom.
    value = _entry(names, atoms.info, {**results, "stresses": None}, {**atoms.arrays, "stresses": None})
    if name == "energy" and not key:  # the forces are the gradient of the free energy
        value = results.get("free_energy", _entry("free_energy", atoms.info) if value is None else value)
    unit = None if value is None else _entry(f"({names}|{'|'.join(USUAL_NAMES[name])}){UNIT_ENDING}", atoms.info)
    if name == "virial":
        name, unit = "energy", unit or _entry(f"energy{UNIT_ENDING}", atoms.info)
    if unit is None or np.asarray(value).dtype.kind not in "fiu":
        return value
    if (size := _units()[name].get(re.sub(r"[\s.^*]", "", str(unit).lower()).replace("_", "/"))) is None:
        raise ValueError(f"the unit {unit!r} is no known unit of {name}; convert the file to eV and Å")
    return np.asarray(value) * size


def require_angstrom(atoms: "ase.Atoms") -> None:
    for key, unit in atoms.info.items():
        is_stated = re.fullmatch(f"(?i)(length|distance|pos(itions?)?|coord\\w*|cell|lattice)?{UNIT_ENDING}", str(key))
        if is_stated and not re.fullmatch(r"(?i)([\W_]*(ev|ang\w*|å|aa?|metal|ase))+\W*", str(unit)):
            raise ValueError(f"it says {key}={unit}, but lengths must be in Å, and labels in eV or a unit of their own")


def _entry(pattern: str, *places: Mapping[Any, Any]) -> Any:
    entries = (entry for place in places for entry in place.items() if entry[1] is not None)
    matches = [(name, value) for name, value in entries if re.fullmatch(pattern, str(name), re.IGNORECASE)]
    for name, value in matches[1:]:
        if not np.array_equal(value, matches[0][1]):
            raise ValueError(f"it has both {matches[0][0]!r} and {name!r}, and they differ; remove one")
    return matches[0][1] if matches else None


@functools.cache
def _units() -> dict[str, dict[str, float]]:
    from ase.units import create_units

    u = create_units("2018")
    energy = {"ev": 1, "mev": 1e-3, "kcal/mol": u.kcal / u.mol, "kj/mol": u.kJ / u.mol, "ry": u.Ry, "rydberg": u.Ry}
    energy |= dict.fromkeys(("hartree", "ha", "eh", "au"), u.Hartree)
    length = {"bohr": u.Bohr, "nm": 10} | dict.fromkeys(("angstrom", "ang", "a", "å"), 1)
    forces = {f"{e}/{x}": energy[e] / length[x] for e in energy for x in length}
    stress = {f"{e}/{x}3": energy[e] / length[x] ** 3 for e in energy for x in length}
    stress |= {"gpa": u.GPa, "mpa": u.GPa / 1e3, "kpa": u.GPa / 1e6, "pa": u.Pascal, "kbar": u.GPa / 10, "bar": u.bar}
    hessian = {f"{e}/{x}2": energy[e] / length[x] ** 2 for e in energy for x in length} | {"au": u.Hartree / u.Bohr**2}
    return {"energy": energy, "forces": forces | {"au": u.Hartree / u.Bohr}, "stress": stress, "hessian": hessian}
