"""Facts about the host."""

import contextlib
import contextvars
import itertools
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")
_is_for_one_core = contextvars.ContextVar("is_for_one_core", default=False)


def core_count() -> int:
    """The cores that this process may run on."""
    if _is_for_one_core.get():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def for_one_core() -> Iterator[None]:
    """Kernels that are lowered in this block are chosen and tiled for a single core."""
    token = _is_for_one_core.set(True)
    try:
        yield
    finally:
        _is_for_one_core.reset(token)


def processor_kind() -> str:
    """A text that two machines share only if their processors have the same instructions."""
    if _CPU_INFO.exists():
        with _CPU_INFO.open() as file:
            first_core = list(itertools.takewhile(str.strip, file))
        if any(line.startswith(("flags", "Features")) for line in first_core):  # x86 and ARM list their instructions
            return "".join(line for line in first_core if re.match("flags|Features|model|cpu family|CPU ", line))
    return " ".join(platform.uname())  # this names the machine itself
