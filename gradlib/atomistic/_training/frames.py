"""Labelled structures, read and checked."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gradlib._core.advice import offering
from gradlib.atomistic._api.arguments import checked_type_map
from gradlib.atomistic._api.frame import Frame, spelled_like
from gradlib.atomistic._neighbors.structure import blaming, checked_structure
from gradlib.atomistic.formats.datasets import ase_data

if TYPE_CHECKING:
    import ase

DataSource: TypeAlias = "str | os.PathLike[str] | ase.Atoms"


@offering("elements", "keys", "format")
def read_frames(
    path: "DataSource | Iterable[DataSource]",
    type_map: Sequence[str],
    *,
    elements: Sequence[str] | None = None,
    keys: Mapping[str, str | None] | None = None,
    format: str | None = None,
    hessians: bool = False,
) -> list[Frame]:
    """Training data, as a list of frames. Each needs an energy and forces, and may have a virial, fparam and aparam.

    Args:
        path: a DeePMD system, a folder or an HDF5 file with such systems anywhere in it, a file that ASE reads, an
            `ase.Atoms` with results, or a list of any of these. VASP's unconverged steps are left out, with a warning.
        type_map: the model's elements. Atoms are matched to them by symbol, whatever order the data lists them in.
        elements: the symbols of the types in data that only numbers them: a DeePMD system without type_map.raw, or a
            LAMMPS file.
        keys: for ASE's data, the names of labels that have unusual ones, as in `{"energy": "REF_energy"}`. The labels
            are energy, forces, virial, stress, hessian, fparam and aparam. The others are then first sought under the
            same prefix, as REF_forces and REF_stress. None in place of a name leaves a label out.
        format: ASE's name for a file's format, if its name and content do not tell, or dpdata's, as "abacus/scf".
        hessians: whether to read Hessians too, where there are any: a system's hessian.npy, or the key `hessian`.

    Raises:
        ValueError: naming the file and the frame, counted from 0, for a missing label, NaN, a wrong shape or an
            element that is not in `type_map`. Also if no frame has one of the names in `keys`.
    """
    reader = ase_data.LabelReader(keys, hessians)
    frames = read_with(reader, path, type_map, elements, format)
    reader.require_keys_found()
    return frames


def read_with(
    reader: ase_data.LabelReader,
    path: Any,
    type_map: Sequence[str],
    elements: Sequence[str] | None,
    format: str | None = None,
) -> list[Frame]:
    """`read_frames` for a part of the data. Only the caller knows when all is read, and can check the reader's keys."""
    import ase

    names = checked_type_map(type_map)
    if isinstance(elements, str):
        raise ValueError(f"elements must be a list of symbols, but was {elements!r}")
    sources: list[Any] = [path] if isinstance(path, str | os.PathLike | ase.Atoms) else list(path)
    if not sources:
        raise ValueError("path must name some data, but was empty")
    frames = []
    for index, source in enumerate(sources):
        in_memory = isinstance(source, ase.Atoms)
        given = [("the given structures", f"the given structures, frame {index}", source)]
        entries = given if in_memory else _from_disk(Path(source), elements, format, reader.hessians)
        for system, origin, entry in entries:
            with blaming(origin):
                if in_memory and getattr(source.calc, "results", None) and source.calc.check_state(source):
                    raise ValueError("the results in its calculator are those of another structure")
                frames.append(_checked(entry if isinstance(entry, dict) else reader.read(entry), names, origin, system))
    return frames


def _from_disk(
    path: Path, elements: Sequence[str] | None, format: str | None, hessians: bool
) -> Iterator[tuple[str, str, Any]]:
    """The system and the origin of each frame, and its `ase.Atoms` or its arrays by name."""
    from gradlib.atomistic.formats.datasets import deepmd_data
    from gradlib.atomistic.formats.structures import reading

    if path.suffix in (".raw", ".npy") and not path.is_dir():
        raise ValueError(f"{path} is part of a DeePMD system; give the folder that holds its type.raw")
    for system, members in deepmd_data.systems(path):
        yield from ((system, *each) for each in deepmd_data.frames(system, members, elements, hessians))
    if not any(deepmd_data.systems(path)):
        for index, atoms in reading.read_structures(path, format=format, elements=elements):
            yield str(path), f"{path}, frame {index}", atoms


def _checked(entry: dict[str, Any], type_map: tuple[str, ...], origin: str, system: str) -> Frame:
    if not (n := len(entry["symbols"])):
        raise ValueError("it has no atoms")
    # An element may be written in any case. The name of a type may not, since AMBER's OS is not osmium.
    types = entry["symbols"] if entry.get("has_type_names") else spelled_like(type_map, entry["symbols"])
    structure = checked_structure(type_map, entry["positions"], types, entry.get("cell"), entry["pbc"])
    fparams, aparams = max(1, np.size(entry.get("fparam", 0))), max(1, np.size(entry.get("aparam", 0)) // n)
    shapes = {"energy": (), "forces": (n, 3), "virial": (3, 3), "fparam": (fparams,), "aparam": (n, aparams)}
    shapes["hessian"] = (3 * n, 3 * n)
    *labels, hessian = (None if entry.get(k) is None else _label(k, entry[k], shapes[k])[()] for k in shapes)
    fields: list[Any] = [*structure[:4], *labels, type_map, origin, system, hessian]
    return Frame(*fields)


def _label(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`values`, which have that shape or are flat, as finite float64 numbers."""
    array = np.asarray(values)
    if array.dtype.kind not in "fiu":
        raise ValueError(f"{name} must be numeric, but was {str(values)[:60]!r}")
    if array.shape != shape and (array.ndim > 1 or array.size != np.prod(shape)):
        raise ValueError(f"{name} must have shape {shape}, but had {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but held {array[~np.isfinite(array)].flat[0]}")
    return np.array(array, np.float64).reshape(shape)
