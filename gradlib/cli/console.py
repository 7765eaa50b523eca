"""What the commands show. Results go to standard output; errors, warnings and progress to standard error."""

import collections
import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

_places: list[str] = []
_warning_counts: collections.Counter[str] = collections.Counter()


def note(message: str) -> None:
    """Writes one line to standard error, without disturbing a progress bar."""
    from tqdm import tqdm

    tqdm.write("gradlib: " + re.sub(r"\s*\n\s*", " ", message.strip()), file=sys.stderr)


@contextlib.contextmanager
def working_on(place: str) -> Iterator[None]:
    """Puts `place`, such as a file and a frame, in front of the warnings and errors from this block."""
    _places.append(f"{place}: ")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    finally:
        _places.pop()


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Shows a warning as one line. Those that differ from an earlier one only in their numbers are just counted."""

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if not was_shown(message):
            note(f"warning: {''.join(_places)}{message}")
        _warning_counts[_without_numbers(message)] += 1

    _warning_counts.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        yield
    if hidden := _warning_counts.total() - len(_warning_counts):
        note(f"warning: and {hidden} more like those above")


def was_shown(warning: Warning | str) -> bool:
    """Whether the command has shown this warning already, perhaps with other numbers."""
    return _without_numbers(warning) in _warning_counts


def _without_numbers(warning: Warning | str) -> str:
    return re.sub(r"[\d.]+", "", str(warning))


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(done, total)`, which drives a bar if standard error is a terminal."""
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
    with tqdm(desc=description, disable=None, leave=False, file=sys.stderr, bar_format=layout) as bar:

        def report(done: int, total: int) -> None:
            if total != bar.total:
                bar.total = total
                bar.refresh()  # the first item may be the slowest, as it compiles
            bar.update(done - bar.n)

        yield report


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """Prints aligned columns: the first `text_columns` to the left, and the rest, being numbers, to the right."""
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = (f"{cell:{'<' if i < text_columns else '>'}{widths[i]}}" for i, cell in enumerate(row))
        print("  ".join(aligned).rstrip())


def describe(model: Any) -> str:
    """Describes a model in one line."""
    kinds = " + ".join(model.descriptor_types)
    form = "tabulated" if model.is_tabulated else "not tabulated"
    kinds = kinds if model.kind == "energy" else f"{model.kind} of {' '.join(model.selected_types)}, {kinds}"
    return f"{kinds} for {' '.join(model.type_map)}, cutoff {model.rcut:g} Å, {model.dtype}, {form}"
