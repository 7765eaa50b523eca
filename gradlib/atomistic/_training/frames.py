"""Labelled structures, read and checked."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gradlib._core.advice import offering
from gradlib._core.arguments import one_of
from gradlib.atomistic._api.arguments import checked_type_map
from gradlib.atomistic._api.frame import Frame, spelled_like
from gradlib.atomistic._neighbors.structure import blaming, checked_structure
from gradlib.atomistic.formats.datasets import ase_data
from gradlib.atomistic.formats.kinds import SHAPES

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
    kind: str = "energy",
    selected_types: Sequence[str] | None = None,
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
        kind: "dipole" or "polarizability" reads the labels of such a model in place of energies and forces. A frame
            then needs a total, such as `dipole`, or atomic values, such as `atomic_dipole`. It may have `atom_weight`.
        selected_types: the types that a DeePMD system has atomic values for, if it has no row for every atom.

    Raises:
        ValueError: naming the file and the frame, counted from 0, for a missing label, NaN, a wrong shape or an
            element that is not in `type_map`. Also if no frame has one of the names in `keys`.
    """
    if hessians and kind != "energy":
        raise ValueError(f"Hessians go with energies, but the kind was {kind!r}")
    reader = ase_data.LabelReader(keys, hessians, one_of("kind", kind, tuple(SHAPES)))
    frames = read_with(reader, path, type_map, elements, format, selected_types)
    reader.require_keys_found()
    return frames


def read_with(
    reader: ase_data.LabelReader,
    path: Any,
    type_map: Sequence[str],
    elements: Sequence[str] | None,
    format: str | None = None,
    selected_types: Sequence[str] | None = None,
) -> list[Frame]:
    """`read_frames` for a part of the data. Only the caller knows when all is read, and can check the reader's keys."""
    import ase

    names = checked_type_map(type_map)
    if isinstance(selected_types, str) or not set(selected_types or ()) <= set(names):
        raise ValueError(f"selected_types must be a list of names in {list(names)}, but was {selected_types!r}")
    if isinstance(elements, str):
        raise ValueError(f"elements must be a list of symbols, but was {elements!r}")
    sources: list[Any] = [path] if isinstance(path, str | os.PathLike | ase.Atoms) else list(path)
    if not sources:
        raise ValueError("path must name some data, but was empty")
    frames = []
    for index, source in enumerate(sources):
        in_memory = isinstance(source, ase.Atoms)
        given = [("the given structures", f"the given structures, frame {index}", source)]
        entries = given if in_memory else _from_disk(Path(source), elements, format, reader)
        for system, origin, entry in entries:
            with blaming(origin):
                if in_memory and getattr(source.calc, "results", None) and source.calc.check_state(source):
                    raise ValueError("the results in its calculator are those of another structure")
                arrays = entry if isinstance(entry, dict) else reader.read(entry)
                frame = _checked(arrays, names, origin, system)
                is_tensor = reader.kind != "energy"
                frames.append(_with_tensors(frame, arrays, reader.kind, selected_types) if is_tensor else frame)
    return frames


def _from_disk(
    path: Path, elements: Sequence[str] | None, format: str | None, reader: ase_data.LabelReader
) -> Iterator[tuple[str, str, Any]]:
    """The system and the origin of each frame, and its `ase.Atoms` or its arrays by name."""
    from gradlib.atomistic.formats.datasets import deepmd_data
    from gradlib.atomistic.formats.structures import reading

    if path.suffix in (".raw", ".npy") and not path.is_dir():
        raise ValueError(f"{path} is part of a DeePMD system; give the folder that holds its type.raw")
    for system, members in deepmd_data.systems(path):
        yield from (
            (system, *each) for each in deepmd_data.frames(system, members, elements, reader.kind, reader.hessians)
        )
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


def _with_tensors(frame: Frame, entry: dict[str, Any], kind: str, selected_types: Sequence[str] | None) -> Frame:
    shape, n = SHAPES[kind], len(frame.types)
    is_selected = np.isin(frame.symbols, frame.type_map if selected_types is None else selected_types)

    def by_atom(name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        if (values := entry.get(name)) is None:
            return None
        values, every = np.asarray(values), np.zeros((n, *shape))
        if (rows := len(np.atleast_1d(values))) not in (n, is_selected.sum()):
            selected = f" or for the {is_selected.sum()} of the selected types"
            selected = ", since all types are selected" if is_selected.all() else selected
            raise ValueError(f"{name} must have a row for each of the {n} atoms{selected}, but had {rows}")
        is_flat = values.shape == (rows, math.prod(shape))
        every[is_selected | (rows == n)] = _label(name, values.ravel() if is_flat else values, (rows, *shape))
        return every

    total = None if entry.get(kind) is None else _label(kind, entry[kind], shape)
    atomic, weights = by_atom(f"atomic_{kind}", shape), by_atom("atom_weight", ())
    return dataclasses.replace(frame, kind=kind, total=total, atomic=atomic, atom_weight=weights)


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
