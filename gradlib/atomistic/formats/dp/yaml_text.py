"""YAML, for training inputs and for models. A model's file holds its tree, with the arrays as nested lists."""

import collections
import re
from typing import Any

import numpy as np
import yaml

from gradlib.atomistic.formats import limits
from gradlib.atomistic.formats.dp.tree import Tree, map_variables, too_deep

_DTYPES = ("float16", "float32", "float64", "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_NUMBER = re.compile(r"[-+−]?(\d+(_\d{3})*(\.\d*)?|\.\d+)([eEdD][-+−]?\d+)?$")
_AS_IN_PYTHON = str.maketrans("dD−", "ee-")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML alone would read 1e-3 as text, 010 as 8, 1:30 as 90, nobelium as false, and a date as a `datetime`."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is not yaml.ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        if _NUMBER.match(value):
            return "!number"
        is_text = value == "No" or re.match(r"[-+]?\d", value)
        return self.DEFAULT_SCALAR_TAG if is_text else super().resolve(kind, value, implicit)

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        text = node.value.translate(_AS_IN_PYTHON)
        return int(text) if text.lstrip("+-").replace("_", "").isdigit() else float(text)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        counts = collections.Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in counts.items():
            if count > 1 and not key.startswith("_"):  # such keys are DeePMD-kit's comments
                raise ValueError(f"the mapping at line {node.start_mark.line + 1} has the key {key!r} twice")
        return super().construct_mapping(node, deep)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    pass


_Loader.add_constructor("!number", _Loader.construct_number)
_Dumper.add_implicit_resolver("!number", _NUMBER, list("-+−.0123456789"))  # so that it quotes the text "1e-3"


def _check_limits(text: bytes) -> None:
    """Runs through the parser's events, which builds nothing: building recurses in C, and aliases multiply."""
    sizes: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    written = repeated = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            written += 1
            sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, written + repeated))
            sizes[event.anchor] = limits.MAX_YAML_ALIASED_NODES + 1  # an alias from within would be endless
            written += 1
            if len(unfinished) > limits.MAX_NESTING:
                raise too_deep()
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            sizes[anchor] = written + repeated - before
        elif isinstance(event, yaml.AliasEvent):
            repeated += sizes.get(event.anchor, 1)
            if repeated > limits.MAX_YAML_ALIASED_NODES:
                raise ValueError(f"its YAML aliases expand past the limit of {limits.MAX_YAML_ALIASED_NODES} nodes")
        if written > limits.MAX_YAML_VALUES:
            raise ValueError(f"its number of YAML values is past the limit of {limits.MAX_YAML_VALUES}")


def parse(data: bytes) -> Any:
    """The document of a model or of a training input. Most faults of syntax raise a `yaml.YAMLError`."""
    text = re.sub(rb"(?m)^[ \t]+(?=\r?$)", b"", data)  # YAML refuses a tab even on a blank line
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if re.match(rb"[ -]*\t", b"".join(text.splitlines()[(line := line_of(error)) - 1 : line])):
            raise ValueError(f"line {line} is indented with a tab, which YAML forbids: use spaces") from error
        raise


def line_of(error: yaml.MarkedYAMLError) -> int:
    return error.problem_mark.line + 1 if error.problem_mark else 1


def _array(node: Any) -> np.ndarray:
    if isinstance(node, float):  # min_nbor_dist, in a file converted from PyTorch
        return np.array(node)
    if not isinstance(node, dict) or node.get("dtype") not in _DTYPES or "value" not in node:
        raise ValueError('an array needs "@class": "np.ndarray", a "dtype" such as float64, and a "value"')
    values = np.array(node["value"], dtype=object)
    for value in values.flat:
        if isinstance(value, list):
            raise ValueError("it is damaged: an array has rows of different lengths")
        if not isinstance(value, int | float):
            raise ValueError(f"an array holds {value!r:.80}, which is no number")
    with np.errstate(over="ignore"):
        return values.astype(node["dtype"])


def decode(data: bytes) -> Tree:
    try:
        return map_variables(_array, parse(data))
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"it is damaged YAML, or no model (line {line_of(error)}: {error.problem})") from error
    except yaml.YAMLError as error:
        raise ValueError(
            "it is damaged, or is none of HDF5 (.dp), YAML, PyTorch (.pth, .pt) and TensorFlow (.pb)"
        ) from error


def encode(tree: Tree) -> bytes:
    def spell(variable: Any) -> Tree:
        array = np.asarray(variable)
        header = {"@class": "np.ndarray", "@is_variable": True, "@version": 1}
        return {**header, "dtype": array.dtype.name, "value": array.tolist()}

    text = yaml.dump(map_variables(spell, tree), Dumper=_Dumper, default_flow_style=None, encoding="utf-8")
    limits.check_size(len(text), "the model, as YAML,", limits.MAX_TEXT_BYTES)
    _check_limits(text)  # never write what could not be read again
    return text
