"""Keeps the programs that JAX compiles for a command on disk, so that the next command need not compile them again."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import platformdirs

from gradlib._core import machine, versions

MOST_BYTES = 2**28
_LEAST_ENTRY_BYTES = 2**16  # a smaller entry counts as this much, which also bounds the number of files


class CodeFolder:
    """The storage behind JAX's cache, which makes the keys and turns programs into bytes.

    JAX's own storage keeps a half-written entry for ever. To bound its size it takes one lock for every read, for which
    the jobs of a cluster would queue. Here an entry has a checksum instead, and one that fails it is compiled again.
    """

    def __init__(self, path: Path, most_bytes: int) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_ours_alone(path.stat()):
            raise PermissionError(f"other users can write to {path}")
        self._path, self._most_bytes, self._has_grown = path, most_bytes, False
        # XLA uses all the instructions of the processor that it runs on, and splits loops by the number of cores.
        self._host = f"{machine.processor_kind()}\n{machine.core_count()}"

    def get(self, key: str) -> bytes | None:
        path = self._entry(key)
        with contextlib.suppress(OSError), path.open("rb") as file:
            checksum, code = file.read(32), file.read()
            if _is_ours_alone(os.fstat(file.fileno())) and checksum == _checksum(path, code):
                with contextlib.suppress(OSError):
                    os.utime(path)  # `trim` goes by this time
                return code
        return None

    def put(self, key: str, code: bytes) -> None:
        path, self._has_grown = self._entry(key), True
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(_checksum(path, code) + code)

    def trim(self) -> None:
        """Deletes the entries that were used longest ago, until the rest fit."""
        if not self._has_grown:
            return
        entries = []
        for path in self._path.glob("*.code"):
            with contextlib.suppress(OSError):  # another command may be trimming too
                entries.append((path, path.stat()))
        total = 0
        for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
            if (total := total + max(status.st_size, _LEAST_ENTRY_BYTES)) > self._most_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _entry(self, key: str) -> Path:
        return self._path / f"{hashlib.sha256((self._host + key).encode()).hexdigest()}.code"


@contextlib.contextmanager
def keeping_compiled_code() -> Iterator[None]:
    """Turns JAX's cache on for the rest of the process, unless the user has turned it off or has named a folder."""
    if (folder := _users_folder()) is None:
        yield
        return
    versions.store_compiled_code_in(folder)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # many short compilations add up
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")  # JAX then compiles
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            folder.trim()


def _users_folder() -> CodeFolder | None:
    settings = jax.config.values
    is_wanted = os.environ.get("GRADLIB_NO_CACHE", "") in ("", "0") and settings["jax_enable_compilation_cache"]
    if not is_wanted or settings["jax_compilation_cache_dir"] is not None:
        return None
    most_bytes = settings["jax_compilation_cache_max_size"]
    with contextlib.suppress(OSError, RuntimeError):  # a folder that cannot be used, or no home folder
        if (path := platformdirs.user_cache_path("gradlib", appauthor=False)).is_absolute():
            return CodeFolder(path, MOST_BYTES if most_bytes < 0 else most_bytes)
    return None


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _is_ours_alone(status: os.stat_result) -> bool:
    """Whoever can write an entry can run code as this user. On Windows the whole cache folder is the user's alone."""
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
