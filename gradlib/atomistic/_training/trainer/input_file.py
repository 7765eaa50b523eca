"""A training input as people save it, as JSON or YAML, in one spelling."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from gradlib.atomistic.formats.structures.text import is_number, respelled

# Their values are words of DeePMD-kit's, unlike paths and names.
_WORDS = """type opt_type sel precision activation_function tebd_input_mode batch_size auto_prob auto_prob_style
    loss_func decay_type"""
# YAML 1.1 would read 010 as 8, 1e-3 as text, and nobelium as false.
_CONSTANTS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "null": None, "~": None}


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
            entries = yaml.load("\n".join(lines), _Loader)
        else:
            entries = json.loads("\n".join(lines), object_pairs_hook=_without_twins, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(_syntax_error("JSON", error.msg, lines, error.lineno)) from None
    except yaml.MarkedYAMLError as error:
        line = min((error.problem_mark.line if error.problem_mark else 0) + 1, len(lines))
        cause = "it is indented with a tab; use spaces" if re.match(r"[ -]*\t", lines[line - 1]) else error.problem
        raise ValueError(_syntax_error("YAML", cause, lines, line)) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from None
    if not isinstance(entries, dict):
        raise ValueError(f"it must hold the sections model and training, but held {entries!r:.60}")
    return entries


def standardised(value: Any, key: str = "") -> Any:
    """Without comments, with keys and DeePMD-kit's words in lower case, and with whole numbers as integers."""
    if isinstance(value, Mapping):
        kept = _without_twins((str(name).strip().lower(), each) for name, each in value.items())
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


def _without_twins(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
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


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        is_plain = kind is yaml.ScalarNode and implicit[0] and value != "<<"
        return "!plain" if is_plain else super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _without_twins((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def plain(self, node: yaml.ScalarNode) -> Any:
        number = respelled(re.sub(r"(?<=\d)_(?=\d{3})", "", node.value))
        if is_number(number):
            return int(number) if number.lstrip("+-").isdigit() else float(number)
        return node.value if node.value == "No" else _CONSTANTS.get(node.value.lower() or "null", node.value)


_Loader.add_constructor("!plain", _Loader.plain)
