"""Advice in an error message, in the words of the function or the command that the user called."""

import contextlib
import contextvars
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

_interface = contextvars.ContextVar[tuple[tuple[str, ...], bool] | None]("interface", default=None)


@contextlib.contextmanager
def offering(*options: str, command_line: bool = False) -> Iterator[None]:
    """Within this block, or a function that it decorates, advice may name these options and no others.

    Where such blocks are nested the outermost one counts, because that is what the user called.
    """
    token = _interface.set(_interface.get() or (options, command_line))
    try:
        yield
    finally:
        _interface.reset(token)


def spelled(option: str, value: Any) -> str:
    """`keys={'energy': 'E'}` in Python, or `--keys energy=E` in a command. Empty if the user has no such option."""
    options, command_line = _interface.get() or ((), False)
    if option not in options:
        return ""
    if not command_line:
        return f"{option}={value!r}"
    if value is True:
        value = []
    if isinstance(value, Mapping):
        value = [f"{key}={name or ''}" for key, name in value.items()]
    return shlex.join([f"--{option.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])])


def or_option(option: str, value: Any, how: str = "give") -> str:
    """The end of a sentence of advice, such as ", or give --keys energy=E". Empty if the user has no such option."""
    return f", or {how} {words}" if (words := spelled(option, value)) else ""
