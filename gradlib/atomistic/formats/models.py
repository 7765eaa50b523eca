"""Recognises the format of a model file, and reads or writes it."""

import gzip
import importlib
import os
import re
import zlib
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from gradlib._core.files import atomic_write
from gradlib.atomistic.formats import limits
from gradlib.atomistic.formats.dp.tree import Tree, Unsupported

# The first bytes of each format, and its module. A graph starts with its first node's length, name and op. YAML
# could start with the same newlines, but may not hold the byte 0x12.
_SIGNATURES = {
    rb"\x89HDF": "dp.hdf5",
    rb"PK\x03\x04": "pytorch.model",
    rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n.{2,300}?\x12": "graphs.model",
}
_FOREIGN_SUFFIXES = (".pb", ".pth", ".pt", ".pte", ".pt2", ".pd", ".jax", ".hlo", ".savedmodel")


def _codec(name: str) -> ModuleType:
    """The module of a format. It is imported only when needed, because each loads another library."""
    return importlib.import_module(f"{__package__}.{name}")


def _refusal(path: str | os.PathLike[str], cause: object) -> ValueError:
    name = Path(path).name.removesuffix(".gz")
    if isinstance(cause, Unsupported) or Path(name).suffix.lower() in (".dp", ".yaml", ".yml"):
        return ValueError(f"cannot read the model {path}: {cause}")
    source = name if name.lower().endswith(_FOREIGN_SUFFIXES) else "model.pb"
    advice = f"If DeePMD-kit can open it, `dp convert-backend {source} model.dp` may give a file that gradlib reads"
    return ValueError(f"cannot read the model {path}: {cause}. {advice}")


def _open_bytes(path: str | os.PathLike[str]) -> IO[bytes]:
    """Opens the file, and unpacks it if it is gzip. Raises if it is larger than the limit."""
    with open(path, "rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    if not gzipped:
        limits.check_size(os.path.getsize(path), str(path))
        return open(path, "rb")
    # A first pass that keeps nothing finds the true size, and checks the checksum before anything is parsed.
    try:
        with gzip.open(path) as unpacked:
            while unpacked.read(2**20):
                limits.check_size(unpacked.tell(), f"{path}, unpacked,")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from error
    return gzip.open(path)  # type: ignore[return-value]


def _check_is_model(tree: Any) -> None:
    if not isinstance(tree, dict) or not isinstance(tree.get("model"), dict):
        raise ValueError('it has no "model" section, so it is no DeePMD model')
    if "fitting_net" in tree["model"]:
        raise ValueError("it is a training input, which holds no weights: give the model that training wrote")


def _decode(stream: IO[bytes]) -> Any:
    head = stream.read(512)
    if not head:
        raise ValueError("it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer: fetch the model itself with `git lfs pull`")
    name = next((name for start, name in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), "dp.yaml_text")
    if name == "dp.yaml_text":
        size = stream.seek(0, os.SEEK_END)
        limits.check_size(size, "it is in no binary model format, and as YAML it", limits.MAX_TEXT_BYTES)
    stream.seek(0)
    return _codec(name).decode(stream.read())


def read_model(path: str | os.PathLike[str]) -> Tree:
    """Reads a DeePMD model file as the tree that a .dp file holds: dicts and lists, with NumPy arrays in place.

    The format is recognised by content: .dp, YAML, a frozen .pth, a .pt checkpoint or a frozen .pb graph, each gzipped
    or not. Nothing in the file is executed, and neither PyTorch nor TensorFlow is needed.

    Raises:
        FileNotFoundError: if there is no such file.
        ValueError: naming the file and the cause, if it is damaged, too large, unsupported or not a model.
    """
    if os.path.isdir(path):
        raise _refusal(path, "it is a folder")
    with _open_bytes(path) as stream:
        try:
            tree = _decode(stream)
            _check_is_model(tree)
        except ValueError as error:
            raise _refusal(path, error) from error
        except (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            # The file could be parsed, but an entry is missing or has the wrong type.
            raise _refusal(path, f"it is damaged, or no DeePMD model ({type(error).__name__}: {error})") from error
    return tree


def write_model(path: str | os.PathLike[str], tree: Tree) -> None:
    """Writes a tree such as `read_model` gives, whole or not at all.

    It is YAML if `path` ends in .yaml or .yml and otherwise .dp, and gzipped if .gz follows.

    Raises:
        ValueError: if `path` has the ending of a format that only DeePMD-kit writes, such as .pb or .pth.
    """
    name = Path(path).name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix in _FOREIGN_SUFFIXES and (cause := (tree.get("gradlib") or {}).get("only")):
        raise ValueError(f"cannot write {path}: DeePMD-kit has no form for this model, since {cause}. Save it as .dp")
    if suffix in _FOREIGN_SUFFIXES:
        advice = f"Save as model.dp, and run `dp convert-backend model.dp model{suffix}`"
        raise ValueError(f"cannot write {path}: gradlib writes .dp and .yaml. {advice}")
    try:
        data = _codec("dp.yaml_text" if suffix in (".yaml", ".yml") else "dp.hdf5").encode(tree)
    except ValueError as error:
        raise ValueError(f"cannot write {path}: {error}") from error
    with atomic_write(path) as scratch:
        scratch.write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)
