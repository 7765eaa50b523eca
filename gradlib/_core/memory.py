"""The host's memory: refusing results that cannot fit before any work is done on them, and reusing scratch."""

import contextlib
import ctypes
import math
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's mallopt


def memory_bytes() -> float:
    """The machine's memory, or its container's if that is less. Infinite where the system does not say."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf]
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require_room(what: str, shape: tuple[int, ...], copies: float, advice: str) -> None:
    """Raises unless `copies` of a float64 array of `shape`, the result and what it takes to make it, fit."""
    size, memory = 8 * math.prod(shape), memory_bytes()
    if size * copies > memory:
        raise ValueError(
            f"{what} must fit in this machine's memory of {_gigabytes(memory)}, but an array of shape {shape} takes "
            f"{_gigabytes(size)}, and {_gigabytes(size * copies)} to make; {advice}"
        )


def keep_freed_memory() -> None:
    """glibc maps scratch of 32 MiB or more anew for each call. This is for the whole process, so only for a command."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
