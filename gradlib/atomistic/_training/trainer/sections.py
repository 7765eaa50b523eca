"""The keys that a section of a training input may have."""

import difflib
from collections.abc import Mapping
from typing import Any

from gradlib.atomistic.formats.dp.typed_nodes import Node

_OTHER_NAMES = {
    **dict.fromkeys(("stop_batch", "num_step", "num_steps", "numb_step"), "numb_steps"),
    **dict.fromkeys(("num_epochs", "num_epoch", "numb_epochs"), "numb_epoch"),
    "auto_prob_style": "auto_prob",
    "sys_weights": "sys_probs",
    "numb_batch": "numb_btch",
    "opt_type": "type",
}


def section(node: Node, defaults: Mapping[str, Any], *, only: Mapping[str, Any] = {}, ignored: str = "") -> Node:
    """`node` with its `defaults`. Keys in `only` can have no other value, and those in `ignored` change no result."""
    given = {}
    for key, value in node.entries.items():
        name = _OTHER_NAMES.get(key, key)
        if name in given:
            raise ValueError(f"{node.name(name)} is given twice, under two names")
        if name in defaults:
            given[name] = defaults[name] if value is None else value
        elif name in only:
            if value not in (None, only[name]):
                node.refuse(key, "gradlib does not implement it")
        elif name not in ignored.split():
            close = difflib.get_close_matches(key, [*defaults, *only, *ignored.split()], 1)
            advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(sorted(defaults))}"
            raise ValueError(f"{node.name(key)} is an unknown key; {advice}")
    return Node({**defaults, **given}, node.path)


def choice(node: Node, key: str, *words: str) -> str:
    """One of `words`, of which the first is the default."""
    if (word := node.text(key, words[0])) not in words:
        node.refuse(key, f"gradlib has {', '.join(words)}")
    return word


def number(node: Node, key: str, *, zero: bool = False, most: float = float("inf")) -> float:
    """A positive one, or `zero`, up to `most`."""
    if not 0 <= (value := node.number(key)) <= most or not (value or zero):
        node.fail(key, ("0 or more" if zero else "positive") + (f", and at most {most:g}" if most < 1e30 else ""))
    return value


def is_given(node: Node, key: str, *, instead_of: str | None = None) -> bool:
    if node.entries.get(key) is None:
        return False
    if instead_of and node.entries.get(instead_of) is not None:
        raise ValueError(f"{node.name(key)} and {node.name(instead_of)} are both given; remove one")
    return True
