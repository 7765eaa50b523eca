"""Structures from any file that ASE or dpdata reads, one frame at a time."""

import collections
import contextlib
import io
import itertools
import re
import shutil
import stat
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import ase.io
import numpy as np
from ase.io.formats import PEEK_BYTES, UnknownFileTypeError, filetype, get_compression, ioformats
from xopen import xopen

from gradlib._core.advice import or_option
from gradlib.atomistic.formats.datasets import ase_data, deepmd_data
from gradlib.atomistic.formats.structures import cif, lammps, molecules, poscar, type_names, vasp_output, xyz
from gradlib.atomistic.formats.structures.elements import SYMBOLS, element
from gradlib.atomistic.formats.structures.text import Step, open_text

_TEXT_READERS: dict[str, Callable[..., Iterator[Step | str]]] = {
    **dict.fromkeys(("extxyz", "xyz"), xyz.read),
    **dict.fromkeys(("vasp", "vasp-xdatcar"), poscar.read),
    "vasp-out": vasp_output.read_outcar,
    "vasp-xml": vasp_output.read_vasprun,
    "lammps-data": lammps.read_data,
    "lammps-dump-text": lammps.read_dump,
    "cif": cif.read,
    "proteindatabank": molecules.read_pdb,
    "gromacs": molecules.read_gromacs,
}
# These endings come first, because ASE would take a file named POSCAR.xyz for a POSCAR.
_BY_ENDING = {".xyz": "extxyz", ".extxyz": "extxyz", ".cif": "cif", ".lmp": "lammps-data"}
# ASE does not recognise LAMMPS's files by their content, and takes any .data file for one of RuNNer.
_LAMMPS = {"lammps-dump-text": rb"\A\s*ITEM:", "lammps-data": rb"(?mi)^[-+.\de \t]+(xlo[ \t]+xhi|avec)\b"}
_BY_CONTENT = {
    "vasp": rb"\A.*\n[ \t]*[-+.\d].*\n(?:[ \t]*[-+.\d]\S*[ \t]+[-+.\d].*\n){3}(?:.*\n){1,2}[ \t]*[SsDdCcKk]",
    "extxyz": rb"\A\s*\d+[ \t]*\n",
    "cif": rb"(?m)^data_.*$(?s:.*)^\s*_(cell_length|atom_site)_",
}


def read_structures(
    path: str | Path,
    *,
    format: str | None = None,
    elements: Sequence[str] | None = None,
    chosen: slice = slice(None),
    type_map: Collection[str] = (),
) -> Iterator[tuple[int, ase.Atoms]]:
    """The number and the atoms of each `chosen` frame. The file is read no further than the last of them.

    A DeePMD system's names of types stay as they are if `type_map` has them, so AMBER's OS does not become osmium.
    """
    source = Path(path).absolute()  # to ASE, "-" would mean standard input, and "mysql..." a server
    if not source.is_dir() and not stat.S_ISREG(source.stat().st_mode):
        raise ValueError(f"{path} must be a regular file, not a pipe or a device")
    if format is not None and "/" not in format and not (format in ioformats and ioformats[format].can_read):
        raise ValueError(f"format must be one that ASE reads (see `ase info --formats`) or dpdata's, not {format!r}")
    count = 0
    left_out: dict[int, str] = {}

    def steps() -> Iterator[Step]:
        nonlocal count
        count = 0
        if format == "deepmd":
            every: Iterator[Step | str] = _deepmd_frames(source, elements, type_map)
        else:
            every = _steps(source, str(format), elements and [element(name) for name in elements])
        for position, step in enumerate(every):
            if isinstance(step, str):
                left_out[position] = step
            else:
                yield step
                count += 1

    try:
        format, number = format or _recognise(source), None
        from_end = min(chosen.start or 0, chosen.stop or 0, chosen.step or 0) < 0
        numbers = range(sum(1 for _ in steps()) if from_end else 2**62)[chosen]
        rising = numbers[:: 1 if numbers.step > 0 else -1]
        wanted = zip(rising, itertools.islice(steps(), max(rising.start, 0), None, rising.step))
        found = ((number, _checked(step() if callable(step) else step)) for number, step in wanted)
        for number, atoms in found if numbers.step > 0 else reversed(list(found)):
            yield number, atoms
        count = sum(1 for _ in steps()) if number is None else count
    except Exception as error:  # on a damaged file, the readers raise whatever they run into
        raise ValueError(f"{path}{f', frame {count}, read as {format}' if format else ''}: {_cause(error)}") from error
    reasons = " and ".join(f"{n} {why}" for why, n in collections.Counter(left_out.values()).items())
    if number is None and count:
        raise ValueError(f"--frames selects nothing from {path}, whose frames are 0 to {count - 1}")
    if number is None:
        raise ValueError(f"{path}, read as {format}, holds no structure" + (reasons and f"; its steps are {reasons}"))
    if reasons:
        warnings.warn(f"{path}: some steps are left out: {reasons}", stacklevel=2)


def _recognise(path: Path) -> str:
    if any(deepmd_data.systems(path)):
        return "deepmd"
    if path.is_dir():
        if not (path / "metadata.json").exists() and path.name != "states":
            raise ValueError("it is a folder, but holds no DeePMD system (with a type.raw) or ASE bundle")
        return filetype(str(path))
    with xopen(path, "rt", encoding="latin-1", threads=0) as file:  # decodes any bytes, and unifies line endings
        head = file.read(PEEK_BYTES).encode("latin-1").removeprefix(b"\xef\xbb\xbf")
    if not head.strip() and len(head) < PEEK_BYTES // 2:
        raise ValueError("it is empty")
    peek = io.BytesIO(head)
    peek.name = get_compression(str(path))[0]
    guesses = [name for name in _LAMMPS if re.search(_LAMMPS[name], head)]
    guesses.append(_BY_ENDING.get(Path(peek.name).suffix.lower(), ""))
    with contextlib.suppress(UnknownFileTypeError):
        guesses.append(filetype(peek))
    for guess in *guesses, *(name for name in _BY_CONTENT if re.search(_BY_CONTENT[name], head)):
        if guess in ioformats:
            return guess
    option = or_option("format", "extxyz", "name the format, as in")
    raise ValueError(f"its format is not recognised; give the file its usual ending{option}")


def _deepmd_frames(path: Path, elements: Sequence[str] | None, type_map: Collection[str]) -> Iterator[ase.Atoms]:
    for system in deepmd_data.systems(path):
        for _, arrays in deepmd_data.frames(*system, elements, None):
            names = [n if n in type_map or n.capitalize() not in SYMBOLS else element(n) for n in arrays.pop("symbols")]
            symbols = [name if name in SYMBOLS else "X" for name in names]
            atoms = ase.Atoms(symbols, **{key: arrays.pop(key, None) for key in ("positions", "cell", "pbc")})
            atoms.arrays |= {key: arrays.pop(key) for key in ("forces", "aparam") if key in arrays}
            atoms.arrays |= {type_names.COLUMN: np.array(names)} if "X" in symbols else {}
            atoms.info |= arrays
            yield atoms


def _steps(path: Path, format: str, elements: Sequence[str] | None) -> Iterator[Step | str]:
    """Each frame, or the reason why it is left out."""
    if format in _TEXT_READERS:
        # A CIF's names of authors come in any encoding, and are not kept.
        with open_text(path, errors="replace" if format == "cif" else "strict") as text:
            yield from _TEXT_READERS[format](text, elements, path)
    elif "/" not in format and ioformats[format].acceptsfd and not ioformats[format].isbinary:
        with open_text(path) as text:
            yield from ase.io.iread(text, ":", format, parallel=False)
    elif get_compression(str(path))[1]:  # the remaining readers want a plain file
        with tempfile.TemporaryDirectory() as scratch:
            with xopen(path, "rb", threads=0) as packed, Path(scratch, path.stem).open("wb") as plain:
                shutil.copyfileobj(packed, plain)
            yield from _steps(Path(plain.name), format, elements)
    elif "/" in format:
        import dpdata

        yield from dpdata.LabeledSystem(str(path), fmt=format).to("ase/structure")  # type: ignore[misc]
    elif format == "lammps-dump-binary":
        yield from lammps.read_binary_dump(path, elements)
    else:
        yield from ase.io.iread(str(path), ":", format, parallel=False, do_not_split_by_at_sign=True)


def _checked(atoms: ase.Atoms) -> ase.Atoms:
    ase_data.require_usable_geometry(atoms)
    if unknown := {*atoms.numbers.tolist()} - {*range(type_names.COLUMN not in atoms.arrays, len(SYMBOLS) + 1)}:
        raise ValueError(f"no element has the atomic number {min(unknown)}")
    return atoms


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text; save it in that encoding"
    if isinstance(error, KeyError):
        return f"{error} is missing or unknown"
    if isinstance(error, IndexError) or isinstance(error.__cause__, StopIteration) or not str(error):
        return "the file is cut short, or is not in that format"
    return str(error)
