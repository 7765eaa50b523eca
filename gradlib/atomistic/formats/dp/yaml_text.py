"""DeePMD's YAML format: the tree itself, with arrays as nested lists."""

import collections
import re
from typing import Any

import numpy as np
import yaml

from gradlib.atomistic.formats import limits
from gradlib.atomistic.formats.dp.tree import Tree, map_variables, too_deep

_DTYPES = ("float16", "float32", "float64", "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        counts = collections.Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in counts.items():
            if count > 1:
                raise ValueError(f"the mapping at line {node.start_mark.line + 1} has the key {key!r} twice")
        return super().construct_mapping(node, deep)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    pass


# Other tools write 1e-05 and unquoted dates, which PyYAML would read as a string and a datetime.
for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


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


def _describe(error: yaml.YAMLError, text: bytes) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return "it is damaged, or is none of HDF5 (.dp), YAML, PyTorch (.pth, .pt) and TensorFlow (.pb)"
    line = error.problem_mark.line
    if any(re.match(rb"[ -]*\t", content) for content in text.splitlines()[line : line + 1]):
        return f"line {line + 1} is indented with a tab, which YAML forbids: use spaces"
    return f"it is damaged YAML, or no model (line {line + 1}: {error.problem})"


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
    text = re.sub(rb"(?m)^[ \t]+(?=\r?$)", b"", data)  # YAML refuses a tab even on a blank line
    try:
        _check_limits(text)
        document = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(_describe(error, text)) from error
    return map_variables(_array, document)


def encode(tree: Tree) -> bytes:
    def spell(variable: Any) -> Tree:
        array = np.asarray(variable)
        header = {"@class": "np.ndarray", "@is_variable": True, "@version": 1}
        return {**header, "dtype": array.dtype.name, "value": array.tolist()}

    text = yaml.dump(map_variables(spell, tree), Dumper=_Dumper, default_flow_style=None, encoding="utf-8")
    limits.check_size(len(text), "the model, as YAML,", limits.MAX_TEXT_BYTES)
    _check_limits(text)  # never write what could not be read again
    return text
