"""DeePMD's systems: .npy sets or .raw text, in a tree of folders or of HDF5 groups.

dpdata is not used: it drops fparam and aparam, regroups mixed types, and misaligns frames if a set lacks a label.
"""

import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gradlib._core.advice import or_option
from gradlib.atomistic.formats.kinds import SHAPES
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
    name: str, members: Mapping[str, Any], elements: Sequence[str] | None, kind: str | None, hessians: bool = False
) -> Iterator[tuple[str, Any]]:
    """The origin and the arrays of each frame of a system. `elements` stands in for a type_map.raw.

    The frames must have the labels for a model of this `kind`. With None, they need no label.
    """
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
    shapes: dict[str, tuple[int, ...]] = {"coord": (n, 3), **({"box": (3, 3)} if periodic else {})}
    optional = {"fparam": (-1,), "aparam": (n, -1), "real_atom_types": (n,)}
    if kind in ("energy", None):
        (shapes if kind else optional).update(energy=(), force=(n, 3))
        optional["virial"] = 3, 3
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
        if kind not in ("energy", None):
            arrays |= _tensors(place, files, str(kind), len(arrays["coord"]))
        for index in range(len(arrays["coord"])):
            row = {label: array[index] for label, array in arrays.items()}
            own = row.pop("real_atom_types", types)
            real = (own != -1) | (own is types)  # -1 marks the virtual atoms that pad a mixed-type system
            if len(unknown := own[real & ~np.isin(own, range(len(elements)))]):
                where = os.path.join(name, type_file) if own is types else f"{place}, frame {index}"
                raise ValueError(f"{where}: there is no type {unknown[0]:g}; from 0, the types are {list(elements)}")
            if "hessian" in row:
                row["hessian"] = row["hessian"][np.ix_(real.repeat(3), real.repeat(3))]
            by_atom = ["coord", "force", "aparam", *(k for k in row if k.startswith("atom") and len(row[k]) == n)]
            row = {_LABELS.get(k, k): v[real] if k in by_atom else v for k, v in row.items()}
            yield f"{place}, frame {index}", {"symbols": [elements[int(t)] for t in own[real]], "pbc": periodic, **row}


def type_map(name: str, members: Mapping[str, Any]) -> list[str] | None:
    """The names in a system's type_map.raw, if it has that file."""
    return _load(name, members, file, str, flat=True).tolist() if (file := _find(members, "type_map")) else None


def has_label(members: Mapping[str, Any], label: str) -> bool:
    """Whether any set of a system has a file for `label`."""
    return any(_find(files, label) for files in (members, *(_members(members[child]) for child in _sets(members))))


def _tensors(place: str, files: Mapping[str, Any], kind: str, count: int) -> dict[str, np.ndarray]:
    """A set's totals [frames, size], and its atomic values and weights [frames, rows, ...], where it has them."""
    found: dict[str, np.ndarray] = {}
    shape = SHAPES[kind]
    for label, own_shape in (kind, shape), (f"atomic_{kind}", shape), ("atom_weight", ()):
        spellings = dict.fromkeys(re.sub("^atom(ic)?_", prefix, label) for prefix in ("atom_", "atomic_"))
        names = list(filter(None, (_find(files, spelling) for spelling in spellings)))
        arrays = [
            _rows(_load(place, files, name), own_shape, count, os.path.join(place, name), is_atomic=label != kind)
            for name in names
        ]
        if len(arrays) > 1 and not np.array_equal(arrays[0], arrays[1]):
            raise ValueError(f"{place} has both {' and '.join(names)}, and they differ; remove one")
        found |= {label: arrays[0]} if arrays else {}
    if kind in found and found[kind].shape[1] > 1 and f"atomic_{kind}" not in found:
        found[f"atomic_{kind}"] = found.pop(kind)  # before version 2, DeePMD-kit had one name for both
    if not found.keys() - {"atom_weight"}:
        raise ValueError(f"{place} has no {kind}.npy or atomic_{kind}.npy, nor such a .raw file, and needs one of them")
    return found | ({kind: found[kind].reshape(count, -1)} if kind in found else {})


def _rows(array: np.ndarray, shape: tuple[int, ...], count: int, file: str, *, is_atomic: bool) -> np.ndarray:
    """Reshapes to [frames, rows, *shape]. The rows are those of all atoms, or only those of the selected atoms."""
    size = math.prod(shape)
    has_atoms_in_lines = is_atomic and array.shape[1:] in (shape, (size,)) and len(array) % count == 0
    is_one_line = array.ndim == 1 or (array.ndim == 2 and len(array) == 1) or (count == 1 and array.shape == shape)
    if (has_atoms_in_lines or is_one_line) and array.size % (count * size) == 0:
        array = array.reshape(count, -1)
    if array.ndim < 2:
        raise ValueError(f"{file}: its {array.size} numbers do not make rows of {size} for each of the {count} frames")
    if len(array) != count:
        raise ValueError(f"{file}: the file has {len(array)} frames, but the coordinates have {count}")
    if array[0].size % size or (
        array.ndim > 2 and array.shape[1:] != shape and array.shape[2:] not in (shape, (size,))
    ):
        raise ValueError(f"{file}, frame 0: a frame must have rows of {size} numbers, but has shape {array.shape[1:]}")
    return array.reshape(count, -1, *shape)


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
