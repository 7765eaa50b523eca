"""The files that `gradlib evaluate` writes. They are written frame by frame, and renamed when complete."""

import contextlib
import gzip
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import ase
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixCartesian
from ase.io.extxyz import save_calc_results, write_xyz
from ase.stress import full_3x3_to_voigt_6_stress

from gradlib._core.files import atomic_write, naming_in_errors
from gradlib.atomistic import Evaluation, TensorEvaluation
from gradlib.atomistic.formats.datasets.entries import UNIT_ENDING
from gradlib.cli.evaluating.frames import with_parameters

_RESULT_NAMES = ("energy", "free_energy", "energies", "forces", "force", "stress", "stresses", "virial", "virials")


@contextlib.contextmanager
def extxyz(path: str, kind: str, parameters: dict[str, np.ndarray]) -> Iterator[Callable[[ase.Atoms, Any], None]]:
    """Yields a function that appends a structure, its results, and the `parameters` of the command line."""
    opener = gzip.open if path.lower().endswith(".gz") else open
    with atomic_write(path) as scratch, opener(scratch, "wt", encoding="utf-8") as file:
        # The derivatives' file may be open too, and an error must not get its name.
        yield naming_in_errors(path)(
            lambda atoms, result: write_xyz(file, _with_results(atoms, kind, result, parameters))
        )


@contextlib.contextmanager
def derivatives(path: str, name: str, count: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends one of `count` arrays, each a Hessian or a Jacobian as `name` says."""
    single = path.lower().endswith(".npy")
    if single and count > 1:
        raise ValueError(f"{path} can hold one {name}, but there are {count} frames; end it in .npz, or use --frames")
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        if single:
            yield lambda array: np.save(file, array)
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would need all the arrays in memory at once

            def append(array: np.ndarray) -> None:
                with archive.open(f"{name.lower()}_{len(archive.filelist)}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)

            yield append


def stress(atoms: ase.Atoms, result: Evaluation) -> np.ndarray | None:
    """ASE's stress, [3, 3], for a periodic structure whose cell has a volume."""
    return -result.virial / atoms.get_volume() if atoms.pbc.any() and atoms.cell.volume > 0 else None


def _with_results(
    original: ase.Atoms, kind: str, result: Evaluation | TensorEvaluation, parameters: dict[str, np.ndarray]
) -> ase.Atoms:
    atoms = original.copy()
    if original.calc is not None:
        if clashes := tuple(original.calc.results.keys() & {*atoms.info, *atoms.arrays}):
            _set_aside(atoms, clashes)
        save_calc_results(atoms, original.calc, calc_prefix="")
    _set_aside(atoms, (*(_RESULT_NAMES if kind == "energy" else (kind, f"atomic_{kind}", f"atom_{kind}")), *parameters))
    atoms = with_parameters(atoms, parameters)
    _fit_for_extxyz(atoms)

    if isinstance(result, TensorEvaluation):
        atoms.info[kind] = result.total.ravel()
        atoms.arrays[f"atomic_{kind}"] = result.atomic.reshape(len(atoms), result.total.size)
        return atoms
    atoms.info["virial"] = result.virial
    results = {"energy": result.energy, "energies": result.atomic_energy, "forces": result.forces}
    if (tensor := stress(atoms, result)) is not None:
        results["stress"] = full_3x3_to_voigt_6_stress(tensor)
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def _set_aside(atoms: ase.Atoms, names: tuple[str, ...]) -> None:
    """Renames the input's own values of `names`, and their units, to ref_NAME, or to ref2_NAME and so on.

    All get one prefix that no label has yet, because `--keys` takes labels with the same prefix to belong together.
    """
    pattern = f"({'|'.join(map(re.escape, names))})({UNIT_ENDING})?"
    present = [(holder, str(name)) for holder in (atoms.info, atoms.arrays) for name in holder]
    prefixes = (f"ref{i if i > 1 else ''}_" for i in itertools.count(1))
    prefix = next(p for p in prefixes if not any(re.fullmatch(f"{p}(?i:{pattern})", name) for _, name in present))
    for holder, name in present:
        if match := re.fullmatch(pattern, name, re.IGNORECASE):
            value = holder[prefix + name] = holder.pop(name)
            if match[2]:  # energy_unit is also the unit of a label such as dft_energy, which keeps its name
                stem = re.escape(match[1].rstrip("sS"))
                for _, other in present:
                    if re.fullmatch(f"(?i).+{stem}s?|{stem}s?_(?!unit).+", other) and other.lower() not in names:
                        atoms.info.setdefault(f"{other}_unit", value)


def _fit_for_extxyz(atoms: ase.Atoms) -> None:
    """Replaces or removes what would make the file unreadable, such as a space in a column or a newline in a key."""
    for key, value in list(atoms.info.items()):
        if isinstance(value, str):
            atoms.info[key] = re.sub(r"\s", " ", value).replace("\\", "\\\\")
        if isinstance(value, str | np.ndarray) and not (value.size if isinstance(value, np.ndarray) else value):
            del atoms.info[key]  # a reader would take the next key for its value
    for name, array in list(atoms.arrays.items()):
        if array.ndim > 2 or array.dtype.kind not in "fiubUO" or re.search(r"[\s:]", name):
            warnings.warn(f"extended XYZ cannot hold the array {name!r}, so it is left out", stacklevel=1)
            del atoms.arrays[name]
        elif array.dtype.kind in "UO":
            words = ["_".join(str(text).split()) or "_" for text in array.flat]
            atoms.arrays[name] = np.array(words, str).reshape(array.shape)
        elif array.dtype.kind == "u":
            atoms.arrays[name] = array.astype(np.int64)
    for kind in {type(constraint) for constraint in atoms.constraints} - {FixAtoms, FixCartesian}:
        warnings.warn(f"extended XYZ cannot hold the constraint {kind.__name__}, so it is left out", stacklevel=1)
