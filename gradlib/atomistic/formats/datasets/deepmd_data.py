"""DeePMD's systems: .npy sets or .raw text, in a tree of folders or of HDF5 groups.

dpdata is not used: it drops fparam and aparam, regroups mixed types, and misaligns frames if a set lacks a label.
"""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gradlib._core.advice import or_option
from gradlib.atomistic.formats.structures.text import open_text, respelled

_LABELS = {"coord": "positions", "box": "cell", "force": "forces"}


def systems(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name and the members of each system in a folder or an HDF5 file, in the order of their names.

    As in DeePMD-kit, `FILE#/GROUP` is a part of an HDF5 file.
    """
    file, _, group = (str(path), "", "") if path.exists() else str(path).partition("#")
    if path.is_dir():
        yield from _systems(path, str(path), set())
    elif os.path.isfile(file) and h5py.is_hdf5(file):
        try:
            with h5py.File(file) as root:
                yield from _systems(root[group or "/"], str(path), set())
        except (OSError, KeyError, RuntimeError) as error:
            raise ValueError(f"{path} cannot be read: {error}") from error


def _systems(place: Any, name: str, seen: set[Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if (identity := place.resolve() if isinstance(place, Path) else place) in seen:  # links may form a loop
        return
    seen.add(identity)
    members = _members(place)
    if _find(members, "type") or _find(members, "coord") or _sets(members):
        yield name, members
    for child in sorted(members):
        if _is_folder(members[child]) and not child.startswith((".", "set.", "__MACOSX")):
            yield from _systems(members[child], os.path.join(name, child), seen)


def frames(
    name: str, members: Mapping[str, Any], elements: Sequence[str] | None, hessians: bool = False
) -> Iterator[tuple[str, Any]]:
    """The origin and the arrays of each frame of a system. `elements` stands in for a type_map.raw."""
    if not (type_file := _find(members, "type")):
        raise ValueError(f"{name} has no type.raw; a system is the folder that holds it, beside its set.* folders")
    if (elements := type_map(name, members) or elements) is None:
        option = or_option("elements", ["O", "H"], "list them in order, as in")
        raise ValueError(f"{name} has no type_map.raw to name its types; write that file{option}")
    types = _load(name, members, type_file, flat=True)
    sets = {os.path.join(name, child): _members(members[child]) for child in _sets(members)} or {name: members}
    if len({bool(_find(files, "real_atom_types")) for files in sets.values()}) > 1:
        raise ValueError(f"{name} is of mixed type, but only some of its sets have real_atom_types.npy")
    n, periodic = len(types), "nopbc" not in members
    shapes = {"coord": (n, 3), "energy": (), "force": (n, 3), **({"box": (3, 3)} if periodic else {})}
    optional = {"virial": (3, 3), "fparam": (-1,), "aparam": (n, -1), "real_atom_types": (n,)}
    optional |= {"hessian": (3 * n, 3 * n)} if hessians else {}

    for place, files in sets.items():
        arrays: dict[str, np.ndarray] = {}
        for label, shape in (shapes | optional).items():
            if file := _find(files, label):
                count = len(arrays["coord"]) if arrays else None
                arrays[label] = _per_frame(_load(place, files, file), shape, count, os.path.join(place, file), n)
            elif label in shapes:
                hint = "; without a cell, put an empty file named nopbc beside type.raw" * (label == "box")
                raise ValueError(f"{place} has no {label}.npy or {label}.raw, which frame 0 and all others need{hint}")
        for index in range(len(arrays["coord"])):
            row = {label: array[index] for label, array in arrays.items()}
            own = row.pop("real_atom_types", types)
            real = (own != -1) | (own is types)  # -1 marks the virtual atoms that pad a mixed-type system
            if len(unknown := own[real & ~np.isin(own, range(len(elements)))]):
                where = os.path.join(name, type_file) if own is types else f"{place}, frame {index}"
                raise ValueError(f"{where}: there is no type {unknown[0]:g}; from 0, the types are {list(elements)}")
            if "hessian" in row:
                row["hessian"] = row["hessian"][np.ix_(real.repeat(3), real.repeat(3))]
            row = {_LABELS.get(k, k): v[real] if k in ("coord", "force", "aparam") else v for k, v in row.items()}
            yield f"{place}, frame {index}", {"symbols": [elements[int(t)] for t in own[real]], "pbc": periodic, **row}


def type_map(name: str, members: Mapping[str, Any]) -> list[str] | None:
    """The names in a system's type_map.raw, if it has that file."""
    return _load(name, members, file, str, flat=True).tolist() if (file := _find(members, "type_map")) else None


def has_label(members: Mapping[str, Any], label: str) -> bool:
    """Whether any set of a system has a file for `label`."""
    return any(_find(files, label) for files in (members, *(_members(members[child]) for child in _sets(members))))


def _per_frame(array: np.ndarray, shape: tuple[int, ...], count: int | None, file: str, atoms: int) -> np.ndarray:
    """Reshapes to [frames, *shape], where -1 is any length. As in DeePMD-kit, a single row may hold all frames."""
    width, is_free = abs(math.prod(shape)), -1 in shape
    if array.shape == shape or array.ndim < 2:
        array = array.reshape((1, -1) if shape else (-1, 1))
    if array.ndim == 2 and len(array) == 1 and count and array.size % (count * width) == 0:
        array = array.reshape(count, -1)
    if array[0].size % width or (array[0].size != width and not is_free):
        needed = f"{'a multiple of ' * is_free}{width} numbers, as type.raw has {atoms} atoms"
        raise ValueError(f"{file}, frame 0: a frame must have {needed}, but has {array[0].size}")
    if array.ndim > 2 and array.shape[1] not in (1, *shape[:1]):
        raise ValueError(f"{file}, frame 0: a frame must be flat or have shape {shape}, not {array.shape[1:]}")
    if count not in (None, len(array)):
        raise ValueError(f"{file}: the file has {len(array)} frames, but the coordinates have {count}")
    return array.reshape(len(array), *shape)


def _load(place: str, members: Mapping[str, Any], name: str, dtype: type = float, flat: bool = False) -> np.ndarray:
    try:
        if isinstance(source := members[name], h5py.Dataset):
            array = np.asarray(source[()])
        elif name.lower().endswith(".npy"):
            array = np.lib.format.open_memmap(source, "r")  # checks the header against the size, and unpickles nothing
        else:
            with open_text(source) as text, warnings.catch_warnings(action="ignore", category=UserWarning):
                lines = (respelled(line.partition("#")[0]) for line in text)
                array = np.loadtxt(" ".join(lines).split() if flat else lines, dtype, ndmin=2)
        if dtype is float and array.dtype.kind not in "fiu":
            raise ValueError(f"it must hold real numbers, but has dtype {array.dtype}")
    except Exception as error:  # a damaged header raises whatever NumPy's parser runs into
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeDecodeError) else str(error).partition(";")[0][:150]
        raise ValueError(f"{os.path.join(place, name)} is damaged: {cause}") from error
    if not array.size:
        raise ValueError(f"{os.path.join(place, name)} is empty")
    return np.array(array.ravel() if flat else array, dtype)


def _members(place: Any) -> Mapping[str, Any]:
    return {child.name: child for child in place.iterdir()} if isinstance(place, Path) else place


def _is_folder(place: Any) -> bool:
    return place.is_dir() if isinstance(place, Path) else isinstance(place, h5py.Group)


def _sets(members: Mapping[str, Any]) -> list[str]:
    return sorted((n for n in members if n.startswith("set.") and _is_folder(members[n])), key=lambda n: (len(n), n))


def _find(members: Mapping[str, Any], name: str) -> str | None:
    spelled = {member.lower(): member for member in members}
    return next((spelled[name + ending] for ending in (".npy", ".raw", ".raw.gz") if name + ending in spelled), None)
