"""Structures from any file that ASE reads, as people save it."""

import contextlib
import gzip
import io
import lzma
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import ase
import ase.io
import numpy as np
from ase.io.formats import PEEK_BYTES, UnknownFileTypeError, filetype, ioformats, open_with_compression

from gradlib.atomistic.formats import limits, streams
from gradlib.atomistic.formats.structure_files import lammps, named_atoms, poscar, xyz
from gradlib.atomistic.formats.structure_files.elements import HOW_TO_NAME_TYPES, element

# These endings outrank ASE's patterns for names, by which POSCAR.xyz is a POSCAR.
_BY_ENDING = {".xyz": "extxyz", ".extxyz": "extxyz", ".cif": "cif", ".lmp": "lammps-data"}
_LAMMPS_BOX = re.compile(rb"^[-+.\deE \t]+(xlo[ \t]+xhi|avec)\b", re.MULTILINE)
_VASP_CELL = rb"\A.*\n[ \t]*[-+.\d].*\n(?:[ \t]*[-+.\d]\S*[ \t]+[-+.\d]\S*[ \t]+[-+.\d].*\n){3}"
_BY_CONTENT = {
    "vasp-xdatcar": re.compile(_VASP_CELL + rb".*\n.*\n.*configuration="),
    "vasp": re.compile(_VASP_CELL + rb"(?:.*\n){1,2}[ \t]*[SsDdCcKk]"),
    "extxyz": re.compile(rb"\A\s*\d+[ \t]*\n"),
    "cif": re.compile(rb"^data_.*$(?s:.*)^\s*_(cell_length|atom_site)_", re.MULTILINE),
}


def read_structures(
    path: str | os.PathLike[str], *, format: str | None = None, elements: Sequence[str] | None = None
) -> list[ase.Atoms]:
    """Every frame of a structure file.

    The file may be compressed, and may have any line endings, a byte-order mark, tabs, blank lines, and symbols in
    any case. Where it leaves an atom's element in doubt, it is refused.

    Args:
        path: the file. An `@` in its name has no special meaning.
        format: ASE's name for the format, if the file's name and content do not tell.
        elements: the elements of types 1, 2, ..., for files that only number them, as those of LAMMPS do.

    Raises:
        ValueError: naming the file and the frame, counted from 0, if it cannot be read in full.
        OSError: if the file cannot be opened.
    """
    source = Path(path).absolute()  # ASE takes "-" for standard input, and "mysql..." for a server
    if source.exists() and not (source.is_file() or source.is_dir()):
        raise ValueError(f"{path} must be a regular file, not a pipe or a device")
    if format is not None and not (format in ioformats and ioformats[format].can_read):
        raise ValueError(f"format must be one that ASE reads (`ase info --formats` lists them), but was {format!r}")
    symbols = None if elements is None else [element(name) for name in elements]

    frames: list[ase.Atoms] = []
    with _unpacked(Path(path)) as plain:
        format = format or _recognise(plain, path)
        try:
            for atoms in _frames(plain.absolute(), source, format, symbols):
                _check(atoms)
                frames.append(atoms)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it in that encoding") from None
        except Exception as error:  # on a damaged file, ASE's readers raise whatever they run into
            raise ValueError(f"{path}, frame {len(frames)}, read as {format}: {_cause(error)}") from error
    if not frames:
        raise ValueError(f"{path}, read as {format}, holds no structure")
    return frames


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    """The file itself or, since some of ASE's readers want a path, an unpacked copy under the same name."""
    if path.is_dir():
        yield path
        return
    by_name = path.suffix in (".bz2", ".xz")
    with open_with_compression(str(path), "rb") if by_name else streams.open_bytes(path) as stream:
        packed_name = by_name or path.suffix.lower() == ".gz"
        if not packed_name and not isinstance(stream, gzip.GzipFile):
            yield path
            return
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, path.stem if packed_name else path.name)
            try:
                with copy.open("wb") as file:
                    while chunk := stream.read(2**20):
                        limits.check_size(file.tell() + len(chunk), f"{path}, unpacked,")
                        file.write(chunk)
            except (OSError, EOFError, lzma.LZMAError) as error:
                raise ValueError(f"{path} cannot be unpacked: {error}") from error
            yield copy


def _recognise(plain: Path, name: object) -> str:
    """ASE's name for the format."""
    if plain.is_dir():
        if (plain / "metadata.json").exists() or plain.name == "states":
            return filetype(str(plain.absolute()))
        raise ValueError(f"{name} is a folder, not a file of structures")
    with plain.open("rb") as file:
        head = re.sub(rb"\r\n?", b"\n", file.read(PEEK_BYTES).removeprefix(b"\xef\xbb\xbf"))
    if not head.strip() and len(head) < PEEK_BYTES // 2:
        raise ValueError(f"{name} is empty")
    if head.lstrip().startswith(b"ITEM:"):
        return "lammps-dump-text"
    if plain.suffix.lower() in _BY_ENDING:
        return _BY_ENDING[plain.suffix.lower()]
    if _LAMMPS_BOX.search(head):
        return "lammps-data"
    peek = io.BytesIO(head)
    peek.name = str(plain.absolute())
    with contextlib.suppress(UnknownFileTypeError):
        if (guess := filetype(peek)) in ioformats:
            return guess
    for format, pattern in _BY_CONTENT.items():
        if pattern.search(head):
            return format
    raise ValueError(f"the format of {name} is not recognised; give the file its usual ending, or name the format")


def _frames(plain: Path, source: Path, format: str, elements: Sequence[str] | None) -> Iterator[ase.Atoms]:
    readers = {
        "extxyz": lambda text: xyz.read(text, elements),
        "xyz": lambda text: xyz.read(text, elements),
        "vasp": lambda text: poscar.read(text, elements, source),
        "lammps-data": lambda text: lammps.read_data(text, elements),
        "lammps-dump-text": lambda text: lammps.read_dump(text, elements),
        "cif": named_atoms.read_cif,
        "proteindatabank": named_atoms.read_pdb,
        "gromacs": named_atoms.read_gromacs,
    }
    if format in readers or (ioformats[format].acceptsfd and not ioformats[format].isbinary):
        with streams.open_text(plain) as text:
            if format == "cif":
                text.reconfigure(errors="replace")  # names of authors come in any encoding, and are not kept
            yield from readers[format](text) if format in readers else ase.io.iread(text, ":", format, parallel=False)
        return
    options = {}
    if format == "lammps-dump-binary":
        if elements is None:
            raise ValueError(f"the file only numbers its atom types; {HOW_TO_NAME_TYPES}")
        options["specorder"] = list(elements)
    yield from ase.io.iread(str(plain), ":", format, parallel=False, do_not_split_by_at_sign=True, **options)


def _check(atoms: ase.Atoms) -> None:
    if not np.isfinite(atoms.cell.array).all():
        raise ValueError(f"the cell must be finite, but is {atoms.cell.array.tolist()}")
    if len(bad := np.flatnonzero(~np.isfinite(atoms.positions).all(1))):
        raise ValueError(f"the position of atom {bad[0]} must be finite, but is {atoms.positions[bad[0]].tolist()}")
    if len(bad := np.flatnonzero((atoms.numbers < 1) | (atoms.numbers >= len(ase.data.chemical_symbols)))):
        raise ValueError(f"atom {bad[0]} is of no element")


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing or unknown"
    if isinstance(error, IndexError | AssertionError) or isinstance(error.__cause__, StopIteration) or not str(error):
        return "the file is cut short, or is not in that format"
    return str(error)
