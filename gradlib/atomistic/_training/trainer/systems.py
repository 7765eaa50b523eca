"""The `training_data` and `validation_data` sections: the systems, and which of their frames make each batch."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from gradlib.atomistic._api.frame import Frame
from gradlib.atomistic._neighbors.structure import blaming
from gradlib.atomistic._runtime.warning import warn
from gradlib.atomistic._training.section import Section
from gradlib.atomistic.formats.datasets import deepmd_data
from gradlib.atomistic.formats.dp.typed_nodes import Node, is_integer

FrameReader = Callable[[str], list[Frame]]
"""Gives the frames at a path."""

_DEFAULTS = {"systems": None, "batch_size": "auto", "auto_prob": "prob_sys_size", "sys_probs": None}
_RULE = re.compile(r"auto|(auto|max|filter|mixed):\s*([1-9]\d*)")
_PROBABILITIES = re.compile(r"prob_uniform|prob_sys_size(;\d+:\d+:(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)*;?")


@dataclasses.dataclass(frozen=True)
class Systems:
    """The frames are numbered from 0 through all systems."""

    frames: list[Frame]
    spans: list[range]
    """The numbers of each system's frames."""
    batch_sizes: list[int]
    probabilities: np.ndarray
    mixed_size: int | None
    """For "mixed:N": the size of every batch. Each of its frames then comes from a newly drawn system."""
    steps_per_epoch: int
    """The number of steps after which every system has been used once, on average."""

    def batches(self, *seed: int) -> Iterator[list[int]]:
        """An endless sequence of batches. Each pass through a system takes its frames in a new order."""
        rng, edges = np.random.default_rng(seed), np.cumsum(self.probabilities)
        unused: list[list[int]] = [[] for _ in self.spans]

        def from_one_system() -> list[int]:
            system = edges.searchsorted(rng.random() * edges[-1], "right")
            if len(unused[system]) < self.batch_sizes[system]:
                unused[system] = (self.spans[system].start + rng.permutation(len(self.spans[system]))).tolist()
            return [unused[system].pop() for _ in range(self.batch_sizes[system])]

        while True:
            yield [number for _ in range(self.mixed_size or 1) for number in from_one_system()]


def checked_data(section: Section) -> Node:
    """The section with its defaults, checked as far as that is possible without reading the data."""
    section.require_off("rglob_patterns min_pair_dist", set_prefix="set")
    section.get("systems")
    node = section.with_defaults(_DEFAULTS)
    paths = node.entries["systems"] = [paths] if isinstance(paths := node.get("systems"), str) else paths
    if not isinstance(paths, list) or not paths or not all(isinstance(path, str) and path for path in paths):
        node.fail("systems", "a path or a list of paths")
    for path in paths:
        if not Path(path).exists() and not Path(path.partition("#")[0]).is_file():
            where = "" if Path(path).is_absolute() else f" in the working folder, {Path.cwd()}"
            raise ValueError(f"{node.name('systems')} names {path}, which does not exist{where}")
    size = node.get("batch_size")
    are_counts = all(is_integer(each) and each > 0 for each in (size if isinstance(size, list) else [size]))
    if not are_counts and not _RULE.fullmatch(str(size)):
        node.fail("batch_size", 'a count, one for each system, "auto", or "auto:N", "max:N", "filter:N" or "mixed:N"')
    node.entries["auto_prob"] = node.text("auto_prob").replace(" ", "")
    if not _PROBABILITIES.fullmatch(node.text("auto_prob")):
        node.fail("auto_prob", '"prob_uniform", "prob_sys_size", or as in "prob_sys_size;0:2:0.9;2:5:0.1"')
    if None in node.optional_numbers("sys_probs"):
        node.fail("sys_probs", "a list of numbers")
    return node


def stored_type_map(node: Node) -> list[str] | None:
    """The types in the type_map.raw files of a section's systems. None if there are none, or if they conflict."""
    systems = (system for path in node.items("systems") for system in deepmd_data.systems(Path(path)))
    maps = [deepmd_data.type_map(*system) for system in systems]
    longest = max(filter(None, maps), key=len, default=None)
    return longest if longest and all(each == longest[: len(each)] for each in maps if each) else None


def read_systems(node: Node, read: FrameReader) -> Systems:
    """The systems of a section that `checked_data` has given."""
    systems = [system for path in node.items("systems") for system in _systems_in(path, read)]
    match = _RULE.fullmatch(str(node.get("batch_size")))
    rule, count = (match[1] or "auto", int(match[2] or 32)) if match else ("", 0)
    if rule == "filter":
        small = [system for system in systems if max(len(frame.types) for frame in system) <= count]
        if not small:
            raise ValueError(f"{node.name('batch_size')} leaves no system: all have more than {count} atoms")
        if len(small) < len(systems):
            warn(f"{node.name('batch_size')} leaves out {len(systems) - len(small)} of the {len(systems)} systems")
        systems = small
    if rule:
        ratios = [count / np.mean([len(frame.types) for frame in system]) for system in systems]
        sizes = [1 if rule == "mixed" else max(1, math.ceil(x) if rule == "auto" else int(x)) for x in ratios]
    elif isinstance(sizes := node.get("batch_size"), list):
        _require_one_each(node, "batch_size", systems)
    else:
        sizes = [sizes] * len(systems)
    sizes = [min(size, len(system)) for size, system in zip(sizes, systems)]
    ends = np.cumsum([len(system) for system in systems]).tolist()
    spans = [range(end - len(system), end) for end, system in zip(ends, systems)]
    mixed_size = count if rule == "mixed" else None
    batches = np.array([_batch_count(system, mixed_size or size) for system, size in zip(systems, sizes)])
    probabilities = _probabilities(node, systems, batches)
    steps_per_epoch = math.ceil((batches[probabilities > 0] / probabilities[probabilities > 0]).max() - 1e-9)
    return Systems(
        [frame for system in systems for frame in system], spans, sizes, probabilities, mixed_size, steps_per_epoch
    )


def _systems_in(path: str, read: FrameReader) -> list[list[Frame]]:
    for name, members in deepmd_data.systems(Path(path)):
        with blaming(name):
            if deepmd_data.has_label(members, "numb_copy"):
                raise ValueError("numb_copy is not supported; weigh whole systems with sys_probs, and remove the file")
    by_name: dict[str, list[Frame]] = {}
    for frame in read(path):
        by_name.setdefault(frame.system, []).append(frame)
    return list(by_name.values())


def _batch_count(system: list[Frame], batch_size: int) -> int:
    """DeePMD-kit's size of a system: the whole batches in each of its sets, and at least one for each set."""
    set_sizes = collections.Counter(frame.origin.rpartition(", frame ")[0] for frame in system)
    return sum(max(1, size // batch_size) for size in set_sizes.values())


def _probabilities(node: Node, systems: list[list[Frame]], batches: np.ndarray) -> np.ndarray:
    """The probability that a step draws each system, given the number of `batches` in each."""
    if node.get("sys_probs", None) is not None:
        _require_one_each(node, "sys_probs", systems)
        given = np.array(node.optional_numbers("sys_probs"), float)
        rest, open_sizes = 1 - given.clip(0).sum(), batches * (given < 0)
        if rest < -1e-5 or (rest > 1e-5 and not open_sizes.any()):
            node.fail("sys_probs", "numbers that add up to 1, or to less if negative ones take the rest")
        probabilities = given.clip(0) + max(rest, 0) * open_sizes / max(1, open_sizes.sum())
    elif node.text("auto_prob") == "prob_uniform":
        probabilities = np.ones(len(systems))
    else:
        probabilities = np.zeros(len(systems))
        for block in node.text("auto_prob").rstrip(";").split(";")[1:] or [f"0:{len(systems)}:1"]:
            start, end, weight = block.split(":")
            if not int(start) < int(end) <= len(systems):
                node.fail("auto_prob", f"made of ranges START:END within the {len(systems)} systems")
            span = slice(int(start), int(end))
            probabilities[span] = float(weight) * batches[span] / batches[span].sum()
        if not probabilities.any():
            node.fail("auto_prob", "made of ranges with a weight above 0")
    return probabilities / probabilities.sum()


def _require_one_each(node: Node, key: str, systems: list[list[Frame]]) -> None:
    if len(node.items(key)) != len(systems):
        node.fail(key, f"a list with one entry for each of the {len(systems)} systems")
