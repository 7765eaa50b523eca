"""What an `ase.Atoms` holds under a name: the keys of `info`, a calculator's results, and columns."""

import functools
import re
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import ase

USUAL_NAMES = {name: name for name in ("energy", "forces", "virial", "stress", "hessian", "fparam", "aparam")}
USUAL_NAMES |= {"forces": "forces?", "virial": "virials?", "stress": "stress(?:es)?"}
"""For each label, a pattern for the names that it usually has."""
TENSOR_NAMES = {kind: kind for kind in ("dipole", "polarizability")}
TENSOR_NAMES |= {f"atomic_{kind}": f"atom(?:ic)?_{kind}" for kind in TENSOR_NAMES}
"""The same for the labels of tensor models."""
_PATTERNS = USUAL_NAMES | TENSOR_NAMES | {"atom_weight": "atom(?:ic)?_weight"}
UNIT_ENDING = "[-_]?units?"
_AROUND_A_LABEL = re.compile(f"(?is)(.*?)(?:free_energy|{'|'.join(USUAL_NAMES.values())})(.*)")
_AROUND_A_TENSOR = re.compile(f"(?is)(.*?)(?:{'|'.join(TENSOR_NAMES.values())})(.*)")


class Entries:
    """Finds labels among the names. Several names may match one pattern only if their values agree."""

    def __init__(self, atoms: "ase.Atoms") -> None:
        self._results = getattr(atoms.calc, "results", {})
        columns = {name.lower() for name in atoms.arrays if "param" in name.lower()}  # these outrank a key
        items = [(str(name), value) for name, value in atoms.info.items() if str(name).lower() not in columns]
        # Outside `info`, ASE's stresses are those of single atoms.
        items += [item for item in (*self._results.items(), *atoms.arrays.items()) if not item[0].endswith("stresses")]
        self._items = [(name, value) for name, value in items if value is not None]
        self.values = dict(self._items)

    def spelling(self, name: str) -> str | None:
        """`name` itself, or else the same in another case. None if there is no such entry."""
        return self._matching(re.escape(name)) or self._matching(f"(?i){re.escape(name)}")

    def find(self, label: str, like: str = "") -> str | None:
        """The name of `label`, with the prefix and the suffix of the name `like`: REF_forces is like REF_energy."""
        name = self._matching(_named_like(_PATTERNS[label], like))
        # The forces are the gradient of the free energy. But a calculator's energy outranks an older key.
        if label == "energy" and (name not in self._results or "free_energy" in self._results):
            return self._matching(_named_like("free_energy", like)) or name
        return name

    def resembling(self, label: str, *sizes: int) -> list[str]:
        """The names that contain a usual name of `label`, and hold one of `sizes` numbers."""
        pattern = f"(?i){_PATTERNS[label]}"
        return [name for name, value in self._items if re.search(pattern, name) and count_numbers(value) in sizes]

    def value(self, label: str, name: str | None) -> Any:
        """The entry `name`, converted to eV and Å as a value of `label`. None if the name is None."""
        value = self.values.get(name or "")
        unit = self.unit(label, name) if name and count_numbers(value) else None
        return value if unit is None else np.asarray(value) * unit

    def unit(self, label: str, name: str) -> float | None:
        """The size of the unit that a key states for the entry `name`, in eV and Å. None if no key states one."""
        quantity = "energy" if label == "virial" else label.removeprefix("atomic_")
        usual = (_named_like(_PATTERNS[each], like) for each in (label, quantity) for like in (name, ""))
        for pattern in (f"(?i:{re.escape(name)})", *usual) if quantity in _units() else ():
            if key := self._matching(f"{pattern}(?i:{UNIT_ENDING})"):
                unit = re.sub(r"[\s.^*]|(?<=hartree|rydberg)s", "", str(self.values[key]).lower()).replace("_", "/")
                if unit not in _units()[quantity]:
                    cause = f"the unit {self.values[key]!r} is no known unit of {quantity}"
                    raise ValueError(f"{cause}; convert the file to eV and Å")
                return _units()[quantity][unit]
        return None

    def _matching(self, pattern: str) -> str | None:
        matches = re.compile(pattern).fullmatch
        found = [item for item in self._items if matches(item[0])]
        for name, value in found[1:]:
            if not np.array_equal(value, found[0][1]):
                raise ValueError(f"it has both {found[0][0]!r} and {name!r}, and they differ; remove one")
        return found[0][0] if found else None


def count_numbers(value: Any) -> int:
    """The size of `value` if it is a number or an array of numbers, and else 0."""
    try:
        return array.size if (array := np.asarray(value)).dtype.kind in "fiu" else 0
    except ValueError:  # rows of different lengths
        return 0


@functools.lru_cache(1024)
def _named_like(usual: str, like: str) -> str:
    match = _AROUND_A_LABEL.fullmatch(like) or _AROUND_A_TENSOR.fullmatch(like)
    prefix, suffix = match.groups() if match else ("", "")
    return f"{re.escape(prefix)}(?i:{usual}){re.escape(suffix)}"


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
    dipole = {f"e{x}": length[x] for x in length} | {"debye": u.Debye, "d": u.Debye, "au": u.Bohr}
    volume = {f"{x}3": length[x] ** 3 for x in length} | {"au": u.Bohr**3}
    of_energies = {
        "energy": energy,
        "forces": forces | {"au": u.Hartree / u.Bohr},
        "stress": stress,
        "hessian": hessian,
    }
    return of_energies | {"dipole": dipole, "polarizability": volume}
