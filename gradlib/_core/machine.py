"""Facts about the host."""

import itertools
import os
import platform
import re
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")


def core_count() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor_kind() -> str:
    """A text that two machines share only if their processors have the same instructions."""
    if _CPU_INFO.exists():
        with _CPU_INFO.open() as file:
            first_core = list(itertools.takewhile(str.strip, file))
        if any(line.startswith(("flags", "Features")) for line in first_core):  # x86 and ARM list their instructions
            return "".join(line for line in first_core if re.match("flags|Features|model|cpu family|CPU ", line))
    return " ".join(platform.uname())  # this names the machine itself
