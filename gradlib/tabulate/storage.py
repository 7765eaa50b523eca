"""Table files: NumPy .npz archives of a format and its version, `knots`, `coefficients`, `error` and `outside`."""

import math
import os
import zipfile
import zlib
from typing import IO

import numpy as np

from gradlib._core.files import atomic_write
from gradlib.tabulate import hermite
from gradlib.tabulate.ends import TANGENTS, Ends, from_names

FORMAT = "gradlib.Table"
FORMAT_VERSIONS = 1, 2, 3
"""Version 2 added orders other than 2, and version 3 `outside`. The lowest that holds a table is written, so that older
releases read it."""
MAX_UNPACKED_BYTES = 2**31

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray | None]


def save(path: str | os.PathLike[str], table: Arrays, ends: Ends) -> None:
    knots, coefficients, error = table
    version = 3 if ends != TANGENTS else 1 if coefficients.shape[-2] == 6 else 2
    arrays = {"format": np.array(FORMAT), "format_version": np.array(version)}
    arrays |= {"knots": knots, "coefficients": coefficients} | ({} if error is None else {"error": error})
    arrays |= {"outside": np.array(ends)} if version == 3 else {}
    try:
        _check_size(sum(array.nbytes + 1024 for array in arrays.values()))
        _check(knots, coefficients, error)
        _checked_ends(np.array(ends), knots)
    except ValueError as problem:
        raise ValueError(f"cannot save a table to {path} that could not be loaded again: {problem}") from None
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def load(path: str | os.PathLike[str]) -> tuple[Arrays, Ends]:
    with open(path, "rb") as file:
        try:
            return _read(file)
        except (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as problem:
            raise ValueError(f"cannot load a table from {path}: {problem}") from problem


def _read(file: IO[bytes]) -> tuple[Arrays, Ends]:
    with zipfile.ZipFile(file) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
        arrays = {m.filename.removesuffix(".npy"): _read_array(archive, m) for m in archive.infolist()}
    if str(arrays.get("format")) != FORMAT:
        raise ValueError("it was not written by Table.save")
    version = arrays.get("format_version", np.array(None)).tolist()
    if version not in FORMAT_VERSIONS:
        raise ValueError(f"its format version is {version}, and this gradlib reads 1 to 3; upgrade gradlib")
    # Under NumPy 2.0 and 2.1, files of version 1 could get an entry "allow_pickle".
    needed = ["knots", "coefficients", *["outside"] * (version == 3)]
    if set(arrays) - {"error", "allow_pickle"} != {"format", "format_version", *needed}:
        raise ValueError(f"it must hold {' and '.join(needed)}, but holds {sorted(arrays)}")
    table = arrays["knots"], arrays["coefficients"], arrays.get("error")
    _check(*table)
    return table, _checked_ends(arrays["outside"], arrays["knots"]) if version == 3 else TANGENTS


def _checked_ends(names: np.ndarray, knots: np.ndarray) -> Ends:
    if names.shape not in ((2,), (*knots.shape[:-1], 2)):
        raise ValueError(f"knots of shape {knots.shape} do not go with an outside of shape {names.shape}")
    return from_names(names)


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        stream.read()  # verifies the checksum before the header is believed
        stream.seek(0)
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} is too short for its shape {shape}")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _check_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to {size} bytes, above the limit of {MAX_UNPACKED_BYTES}")


def _check(knots: np.ndarray, coefficients: np.ndarray, error: np.ndarray | None) -> None:
    if knots.dtype not in ("float32", "float64") or coefficients.dtype != knots.dtype:
        raise ValueError(f"its dtypes are {knots.dtype} and {coefficients.dtype}, not both float32 or both float64")
    stack, count = knots.shape[:-1], knots.shape[-1] if knots.ndim else 0
    shapes = [(*stack, count + 1, hermite.terms_for(order)) for order in hermite.ORDERS]
    if count < 2 or not coefficients.size or coefficients.shape[:-1] not in shapes:
        raise ValueError(f"knots of shape {knots.shape} do not go with coefficients of shape {coefficients.shape}")
    if error is not None and (error.shape != (*stack, 3) or error.dtype.kind != "f"):
        raise ValueError(f"its error must be floats of shape {(*stack, 3)}, but is {error.dtype}{error.shape}")
    if not np.isfinite(knots).all() or not np.isfinite(coefficients).all():
        raise ValueError("it holds NaN or inf")
    if (np.diff(knots) < 0).any() or (knots[..., -2] == knots[..., -1]).any():
        raise ValueError("its knots do not increase")
