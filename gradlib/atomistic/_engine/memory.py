"""The refusal of results that cannot fit in memory, before any work is done on them."""

import math

from gradlib._core.machine import memory_bytes


def require_room(what: str, shape: tuple[int, ...], copies: float, advice: str) -> None:
    """Raises unless `copies` of a float64 array of `shape`, the result and what it takes to make it, fit."""
    size, memory = 8 * math.prod(shape), memory_bytes()
    if size * copies > memory:
        raise ValueError(
            f"{what} must fit in this machine's memory of {_gigabytes(memory)}, but an array of shape {shape} takes "
            f"{_gigabytes(size)}, and {_gigabytes(size * copies)} to make; {advice}"
        )


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
