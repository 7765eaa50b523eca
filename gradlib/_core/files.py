"""Writing a file whole or not at all, and checking beforehand that it can be written."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[Path]:
    """Yields a scratch path with the same ending, which replaces `path` if the block ends without an error."""
    target = _target(path)
    scratch = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name[-64:]}")
    try:
        with naming_in_errors(path, scratch):
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
    finally:
        with contextlib.suppress(OSError):  # on a read-only disk, this error would hide the first one
            scratch.unlink()


@contextlib.contextmanager
def naming_in_errors(path: FilePath, scratch: Path | None = None) -> Iterator[None]:
    """Puts `path` into an OSError that names only `scratch`, or no file at all, as when the disk is full."""
    try:
        yield
    except OSError as error:
        if str(error.filename) not in ("None", str(scratch)) or str(error).startswith("cannot write"):
            raise
        raise OSError(error.errno, f"it could not be written: {error.strerror or error}", os.fspath(path)) from error


def check_outputs(outputs: Sequence[FilePath], inputs: Sequence[FilePath] = ()) -> None:
    """Raises ValueError unless every output can be written, and is neither an input nor another output."""
    for i, output in enumerate(outputs):
        if any(_is_same_file(output, other) for other in inputs):
            raise ValueError(f"cannot write {output}: it is an input too; choose another name")
        if any(_is_same_file(output, other) for other in outputs[:i]):
            raise ValueError(f"cannot write {output} twice; give each output a name of its own")
        try:
            tempfile.TemporaryFile(dir=_target(output).parent).close()
        except OSError as error:
            raise ValueError(f"cannot write {output}: {error.strerror}" if error.strerror else str(error)) from None


def _target(path: FilePath) -> Path:
    """The file to write. If `path` is a link, that is the file behind it, so that the link stays."""
    target = Path(os.path.realpath(path))
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"cannot write {path}: it must name a file, not a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {Path(path).parent} does not exist")
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(f"cannot write {path}: it is read-only, or not a regular file")
    return target


def _is_same_file(a: FilePath, b: FilePath) -> bool:
    if os.path.exists(a) and os.path.exists(b):
        return os.path.samefile(a, b)
    return os.path.realpath(a) == os.path.realpath(b)
