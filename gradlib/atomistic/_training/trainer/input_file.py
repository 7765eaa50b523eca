"""Reading a training input from JSON or YAML, and bringing its spelling into one form."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from gradlib.atomistic.formats.dp import yaml_text

# The values of these keys are DeePMD-kit's own words, whose case does not matter. Paths and names keep their case.
_WORDS = """type opt_type sel precision activation_function tebd_input_mode batch_size auto_prob auto_prob_style
    loss_func decay_type"""


def read_input(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's entries, as they are written. It is YAML if its name says so, and else JSON."""
    try:
        lines = [line.rstrip() for line in Path(path).read_text("utf-8-sig").split("\n")]
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it in that encoding") from None
    if not any(lines):
        raise ValueError("it is empty")
    try:
        if Path(path).suffix.lower() in (".yaml", ".yml"):
            entries = yaml_text.parse("\n".join(lines).encode())
        else:
            entries = json.loads("\n".join(lines), object_pairs_hook=_unique_keys, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(_syntax_error("JSON", error.msg, lines, error.lineno)) from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(
            _syntax_error("YAML", error.problem, lines, min(yaml_text.line_of(error), len(lines)))
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from None
    if not isinstance(entries, dict):
        raise ValueError(f"it must hold the sections model and training, but held {entries!r:.60}")
    return entries


def standardised(value: Any, key: str = "") -> Any:
    """A copy without comments, with keys and DeePMD-kit's words in lower case, and whole numbers as integers."""
    if isinstance(value, Mapping):
        kept = _unique_keys((str(name).strip().lower(), each) for name, each in value.items())
        return {name: standardised(each, name) for name, each in kept.items() if not name.startswith("_")}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [standardised(each, key) for each in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.strip().lower() if isinstance(value, str) and key in _WORDS.split() else value


def _unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and not key.startswith("_"):
            raise ValueError(f"the key {key!r} is given twice in one section; remove one")
        entries[key] = value
    return entries


def _syntax_error(language: str, cause: str | None, lines: list[str], number: int) -> str:
    line, advice = lines[number - 1].strip(), ""
    if spaced := [i for i, each in enumerate(lines[:number], 1) if "\N{NO-BREAK SPACE}" in each]:
        advice = f". Line {spaced[0]} has a no-break space, which does not count as a space"
    elif language == "JSON":
        advice = (
            ". JSON has double quotes, no comma before a closing bracket, no comments but keys that begin with _, "
            "true, false and null in lower case, and numbers such as 0.5 or 1e-3"
        )
    return f"line {number} is not valid {language} ({cause}): {line[:80]!r}{advice}"
