"""DeePMD's data folders: systems of .npy sets or .raw text, alone or in a tree."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gradlib.atomistic.formats import streams
from gradlib.atomistic.formats.labelled import Labelled

_ENDINGS = (".npy", ".raw", ".raw.gz")


def find_systems(root: Path) -> list[Path]:
    """The folders at or below `root` that hold a system, in the order of their names."""

    def fail(error: OSError) -> None:
        raise error

    systems, seen = [], set()
    for name, children, _ in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:
            children.clear()
            continue
        seen.add(folder.resolve())
        if _find(folder, "type") or _find(folder, "coord") or _sets(folder):
            systems.append(folder)
        children[:] = sorted(child for child in children if not child.startswith((".", "set.", "__MACOSX")))
    return systems


def read_system(folder: Path, elements: Sequence[str] | None) -> Iterator[Labelled]:
    """The frames of one system. `elements` names its types if it has no type_map.raw."""
    type_file, map_file = _find(folder, "type", _ENDINGS[1:]), _find(folder, "type_map", _ENDINGS[1:])
    if type_file is None:
        raise ValueError(f"{folder} has no type.raw; a system is the folder that holds it, beside its set.* folders")
    if map_file is not None:
        elements = [word for _, words in _lines(map_file) for word in words]
        if not elements:
            raise ValueError(f"{map_file} is empty")
    elif elements is None:
        raise ValueError(
            f"{folder} has no type_map.raw, so the elements of its types are unknown; "
            "write their symbols into that file, or pass elements=[...]"
        )
    types = np.array([x for number, words in _lines(type_file) for x in _numbers(words, f"{type_file}, line {number}")])
    if not len(types):
        raise ValueError(f"{type_file} is empty")
    is_open = (folder / "nopbc").exists()
    for place in _sets(folder) or [folder]:
        yield from _read_set(place, type_file, types, list(elements), is_open)


def _read_set(
    folder: Path, type_file: Path, types: np.ndarray, elements: list[str], is_open: bool
) -> Iterator[Labelled]:
    atoms = len(types)
    shapes = {"coord": (atoms, 3), "energy": (), "force": (atoms, 3), "box": (3, 3), "virial": (3, 3)}
    shapes |= {"fparam": (-1,), "aparam": (atoms, -1), "real_atom_types": (atoms,)}
    files = {name: file for name in shapes if (file := _find(folder, name)) and not (name == "box" and is_open)}
    for name in "coord", "energy", "force", *(() if is_open else ("box",)):
        if name not in files:
            hint = "; for a system without a cell, put an empty file named nopbc beside type.raw" * (name == "box")
            raise ValueError(f"{folder} has no {name}.npy or {name}.raw, which frame 0 and all others need{hint}")
    arrays: dict[str, np.ndarray] = {}
    for name, file in files.items():
        arrays[name] = _per_frame(file, shapes[name], len(arrays["coord"]) if arrays else None, atoms)

    for index in range(len(arrays["coord"])):
        row = {name: array[index] for name, array in arrays.items()}
        own = row.pop("real_atom_types", types)
        real = (own != -1) | (own is types)  # -1 marks the virtual atoms that pad a mixed-type system
        where = str(type_file) if own is types else f"{files['real_atom_types']}, frame {index}"
        symbols = _symbols(own[real], elements, where)
        row |= {name: row[name][real] for name in ("coord", "force", "aparam") if name in row}
        for name, values in row.items():
            if not np.isfinite(values).all():
                found = values[~np.isfinite(values)].flat[0]
                raise ValueError(f"{files[name]}, frame {index}: the numbers must be finite, but one is {found}")
        labels = (row.get(name) for name in ("energy", "force", "virial", "fparam", "aparam"))
        yield Labelled(f"{folder}, frame {index}", symbols, row["coord"], row.get("box"), not is_open, *labels)


def _symbols(types: np.ndarray, elements: list[str], where: str) -> list[str]:
    if len(unknown := types[~np.isin(types, np.arange(len(elements)))]):
        raise ValueError(
            f"{where}: there is no type {unknown[0]:g}; types are numbered from 0, and the system names "
            f"{len(elements)}: {' '.join(elements)}"
        )
    return [elements[t] for t in types.astype(int)]


def _per_frame(file: Path, shape: tuple[int, ...], frames: int | None, atoms: int) -> np.ndarray:
    """The file's numbers as [frames, *shape], where a last length of -1 is any."""
    is_free = shape[-1:] == (-1,)
    width = abs(math.prod(shape))

    def require_width(found: int, frame: int, detail: str) -> None:
        if not found or (found % width if is_free else found != width):
            needed = f"{'a multiple of ' * is_free}{width} number{'s' * (width > 1)}"
            reason = f", as type.raw has {atoms} atoms" * file.name.startswith(("coord", "force", "aparam", "real"))
            raise ValueError(f"{file}, frame {frame}: a frame must have {needed}{reason}, but has {found} ({detail})")

    if file.suffix == ".npy":
        array = _load(file)
        stored = f"the array's shape is {array.shape}"
        if array.shape == shape or (array.ndim < 2 and (width > 1 or (frames == 1 and is_free))):
            array = array[None]  # a single frame
        if array.size:
            require_width(array[0].size, 0, stored)
            if array.ndim > 2 and array.shape[1] not in (1, *shape[:1]):
                raise ValueError(f"{file}, frame 0: a frame must be flat or have shape {shape}, but {stored}")
    else:
        rows: list[np.ndarray] = []
        for number, words in _lines(file):
            rows.append(_numbers(words, f"{file}, frame {len(rows)}, line {number}"))
            require_width(len(words), len(rows) - 1, f"line {number}")
            if len(words) != len(rows[0]):
                raise ValueError(
                    f"{file}, frame {len(rows) - 1}: line {number} has {len(words)} numbers, "
                    f"but the first frame has {len(rows[0])}"
                )
        array = np.array(rows)
    if not array.size:
        raise ValueError(f"{file} holds no frames")
    if frames is not None and len(array) != frames:
        raise ValueError(
            f"{file}, frame {min(frames, len(array))}: "
            f"the file has {len(array)} frames, but the coordinates have {frames}"
        )
    return array.reshape(len(array), *shape)


def _load(file: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(file, "r")  # checks the header against the file's size, and unpickles nothing
    except OSError:
        raise
    except Exception as error:  # a damaged header raises whatever NumPy's parser runs into
        raise ValueError(f"{file} is damaged, or is no .npy file of numbers: {error}") from error
    if array.dtype.kind not in "fiu":
        raise ValueError(f"{file} must hold real numbers, but has dtype {array.dtype}")
    return np.array(array, np.float64)


def _lines(file: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that has any, less comments."""
    try:
        with streams.open_text(file) as text:
            for number, line in enumerate(text, 1):
                if words := line.partition("#")[0].split():
                    yield number, words
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it in that encoding") from None


def _numbers(words: list[str], where: str) -> np.ndarray:
    try:
        return np.array(words, np.float64)
    except ValueError as error:
        raise ValueError(f"{where}: {str(error)[:100]}; write numbers like -1.5e3, with blanks between them") from None


def _sets(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("set.*") if path.is_dir()), key=lambda path: (len(path.name), path))


def _find(folder: Path, name: str, endings: Sequence[str] = _ENDINGS) -> Path | None:
    return next((file for ending in endings if (file := folder / f"{name}{ending}").is_file()), None)
