"""The labels of an `ase.Atoms`. Each label is either used, or an error or a warning says why it is not."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gradlib._core.advice import or_option
from gradlib.atomistic.formats.datasets.entries import UNIT_ENDING, USUAL_NAMES, Entries, count_numbers
from gradlib.atomistic.formats.kinds import SHAPES
from gradlib.atomistic.formats.structures import type_names

if TYPE_CHECKING:
    import ase

_LENGTH_UNIT = re.compile(f"(?i)(length|distance|pos(itions?)?|coord\\w*|cell|lattice)?{UNIT_ENDING}")
_USUAL_UNITS = re.compile(r"(?i)([\W_]*(ev|ang\w*|å|aa?|metal|ase))+\W*")
_CELL = re.compile(r"(?i)(\w+_|unit|super|sim)?(cell|box|lattice|abc)[-_]?((vec|mat|par|len|size|dim)\w*|[a-cx-z1-3])?")


class LabelReader:
    """Reads the labels of many frames. `keys` has the user's names for some labels, or None to leave one out."""

    def __init__(self, keys: Mapping[str, str | None] | None, hessians: bool, kind: str = "energy") -> None:
        self.keys, self.hessians, self.kind = dict(keys or {}), hessians, kind
        known = list(USUAL_NAMES) if kind == "energy" else [kind, f"atomic_{kind}", "atom_weight", "fparam", "aparam"]
        if unknown := set(self.keys) - set(known):
            raise ValueError(f"keys must name labels among {known}, but had {sorted(unknown)}")
        for label, name in self.keys.items():
            if not (isinstance(name, str) and name) and (name is not None or label in ("energy", "forces")):
                raise ValueError(f"keys must give a name for {label}, but gave {name!r}")
        self._left_out = {label for label, name in self.keys.items() if name is None}
        self._left_out |= {"virial", "stress"} if self._left_out & {"virial", "stress"} else set()
        self._unseen = {label: name for label, name in self.keys.items() if name}

    def read(self, atoms: "ase.Atoms") -> dict[str, Any]:
        """The structure and its labels, in eV and Å."""
        require_usable_geometry(atoms)
        entries, n = Entries(atoms), len(atoms)
        given = {label: own for label, name in self.keys.items() if name and (own := entries.spelling(name))}
        self._unseen = {label: name for label, name in self._unseen.items() if label not in given}
        if self.kind == "energy":
            names = self._energy_and_forces(entries, given, n)
            names |= self._optional(entries, given, names, ["virial", "stress"], 6, 9)
        else:
            names = self._tensors(entries, given, n)
            names |= self._optional(entries, given, names, ["atom_weight"])
        names |= self._optional(entries, given, names, ["fparam"]) | self._optional(entries, given, names, ["aparam"])
        if self.hessians:
            names |= self._optional(entries, given, names, ["hessian"], 9 * n * n)
        found = {label: entries.value(label, name) for label, name in names.items()}
        is_converted = "energy" in names and entries.unit("energy", names["energy"]) not in (None, 1)
        if is_converted and entries.unit("forces", names["forces"]) is None and np.any(found["forces"]):
            raise ValueError("its energy is not in eV, so state the unit of its forces too, as in force_unit=Ha/bohr")
        if "stress" in found:
            found["virial"] = self._virial(found.pop("stress"), atoms)
        symbols, found["has_type_names"] = type_names.names_of(atoms).tolist(), type_names.COLUMN in atoms.arrays
        return found | {"symbols": symbols, "positions": atoms.positions, "cell": atoms.cell.array, "pbc": atoms.pbc}

    def require_keys_found(self) -> None:
        """Raises if none of the frames that were read had one of the names in `keys`."""
        for label, name in self._unseen.items():
            raise ValueError(f"no frame has the key {name!r}, which was given as the name of the {label}")

    def _energy_and_forces(self, entries: Entries, given: dict[str, str], n: int) -> dict[str, str]:
        names, guesses = {}, {}
        for label, other, size in ("energy", "forces", 1), ("forces", "energy", 3 * n):
            if label in given:
                names[label] = given[label]
            elif label not in self.keys and (name := entries.find(label, given.get(other, "")) or entries.find(label)):
                names[label] = name
            else:
                guesses[label] = min(entries.resembling(label, size), key=len, default="NAME")
        if guesses:
            missing = " and no ".join(self.keys.get(label) or label for label in guesses)
            advice = f"if a label has another name, rename it{or_option('keys', self.keys | guesses)}"
            present = sorted(entries.values.keys() - {"numbers", "positions"})
            raise ValueError(f"it has no {missing}, only {present}; {advice}")
        return names

    def _tensors(self, entries: Entries, given: dict[str, str], n: int) -> dict[str, str]:
        """The total, the atomic values, or both. If the user names only one, the other must have the same prefix."""
        size = math.prod(SHAPES[self.kind])
        sizes = {self.kind: size, f"atomic_{self.kind}": n * size}
        like = next(filter(None, map(self.keys.get, sizes)), "")
        found = {label: given.get(label) if label in self.keys else entries.find(label, like) for label in sizes}
        if not any(found.values()):
            guesses = {label: name for label in sizes for name in entries.resembling(self.kind, sizes[label])}
            missing = " and no ".join(self.keys.get(label) or label for label in sizes)
            option = or_option("keys", self.keys | (guesses or {self.kind: "NAME"}))
            present = sorted(entries.values.keys() - {"numbers", "positions"})
            raise ValueError(f"it has no {missing}, only {present}; if a label has another name, rename it{option}")
        return {label: name for label, name in found.items() if name}

    def _optional(
        self, entries: Entries, given: dict[str, str], names: dict[str, str], labels: list[str], *sizes: int
    ) -> dict[str, str]:
        """The one of `labels` that goes with the energy and the forces in `names`, and its name. Empty if none does.

        If none does, a key with a similar name and one of `sizes` numbers must be explained.
        """

        def goes_with_other_forces(name: str) -> bool:  # such as those that `gradlib evaluate` has added
            return bool(entries.find("energy", name)) and entries.find("forces", name) not in (None, names["forces"])

        for label in reversed(labels):  # a stress that the user names outranks a virial
            if label in given:
                return {label: given[label]}
        if labels[0] in self._left_out:
            return {}
        for like in names.get("forces", ""), names.get("energy", ""), "":
            for label in labels:
                if (name := entries.find(label, like)) and not ("virial" in labels and goes_with_other_forces(name)):
                    return {label: name}
        for label in labels:
            for name in entries.resembling(label, *sizes):
                if not goes_with_other_forces(name):
                    use = or_option("keys", self.keys | {label: name}, "use it with")
                    leave = or_option("keys", self.keys | {label: None}, "leave it out with")
                    raise ValueError(f"{name!r} seems to be its {label}; rename it to {label}{use}{leave}")
                warnings.warn(f"{name!r} is not used, as it does not belong to {names['forces']!r}", stacklevel=2)
        return {}

    def _virial(self, stress: Any, atoms: "ase.Atoms") -> np.ndarray | None:
        from ase.stress import voigt_6_to_full_3x3_stress

        if (stress := np.asarray(stress)).dtype.kind not in "fiu" or stress.shape not in ((6,), (9,), (3, 3)):
            raise ValueError(f"stress must be 6 or 9 numbers, but was {stress.tolist()}")
        if atoms.cell.rank == 3:
            return -atoms.cell.volume * (voigt_6_to_full_3x3_stress(stress) if stress.size == 6 else stress)
        if np.nan_to_num(stress).any():
            option = or_option("keys", self.keys | {"stress": None}, "leave the stress out with")
            raise ValueError(f"it has a stress, but no cell with a volume; add the cell{option}")
        return None


def label(atoms: "ase.Atoms", label: str) -> Any:
    """The value of one label under its usual name, in eV and Å. None if the atoms do not have it."""
    entries = Entries(atoms)
    return entries.value(label, entries.find(label))


def require_usable_geometry(atoms: "ase.Atoms") -> None:
    """Refuses lengths that are not in Å, and a cell under a key where ASE does not look for one."""
    for key, value in atoms.info.items():
        if _LENGTH_UNIT.fullmatch(str(key)) and not _USUAL_UNITS.fullmatch(str(value)):
            raise ValueError(f"it says {key}={value}, but lengths must be in Å, and each label must state its own unit")
        if _CELL.fullmatch(str(key)) and not atoms.cell.rank and count_numbers(value) and np.any(value):
            advice = 'write its vectors as Lattice="ax ay az bx by bz cx cy cz", or remove that key'
            raise ValueError(f"it has no cell, but the key {key!r} seems to hold one; {advice}")
