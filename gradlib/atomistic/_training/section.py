"""A section of a DeePMD input. It records which keys are read, so that all other keys can be refused."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from gradlib.atomistic.formats.dp.typed_nodes import REQUIRED, Node

_ALIASES = dict.fromkeys(("stop_batch", "num_step", "num_steps", "numb_step"), "numb_steps")
_ALIASES |= dict.fromkeys(("num_epochs", "num_epoch", "numb_epochs"), "numb_epoch")
_ALIASES |= {"auto_prob_style": "auto_prob", "sys_weights": "sys_probs", "numb_batch": "numb_btch", "opt_type": "type"}
_ALIASES |= dict.fromkeys(("dipole_type", "pol_type"), "sel_type")
_ALIASES |= {"n_neuron": "neuron", "n_axis_neuron": "axis_neuron", "smooth_type_embdding": "smooth_type_embedding"}


class Section(Node):
    """As in DeePMD-kit, some keys have aliases, and a key that begins with an underscore is a comment."""

    def __init__(self, entries: Mapping[str, Any], path: str = "") -> None:
        super().__init__({}, path)
        self.values_read: dict[str, Any] = {}
        """The value of each key that was read, or its default."""
        self._passed_over: set[str] = set()
        self._subsections: dict[str, Section] = {}
        for key, value in entries.items():
            if (name := _ALIASES.get(key, str(key))) in self.entries:
                raise ValueError(f"{self.name(name)} is given twice, under two names")
            if not name.startswith("_"):
                self.entries[name] = value

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        if default is REQUIRED and self.entries.get(key) is None:
            similar = difflib.get_close_matches(key, self.entries.keys() - self.values_read.keys() - {key}, 1, 0.8)
            raise ValueError(f"{self.name(key)} is missing" + "".join(f", but there is {k!r}" for k in similar))
        self.values_read[key] = super().get(key, default)
        return self.values_read[key]

    def child(self, key: str, default: Any = REQUIRED) -> "Section":
        return self._subsection(super().child(key, default))

    def sections(self, key: str) -> list["Section"]:
        """The sections in a list."""
        return list(map(self._subsection, self.children(key)))

    def _subsection(self, node: Node) -> "Section":
        return self._subsections.setdefault(node.path, Section(node.entries, node.path))

    def with_defaults(self, defaults: Mapping[str, Any]) -> Node:
        """Reads all keys of `defaults` at once."""
        return Node({key: self.get(key, default) for key, default in defaults.items()}, self.path)

    def choice(self, key: str, *words: str) -> str:
        """One of `words`. The first is the default."""
        if (word := self.text(key, words[0])) not in words:
            self.refuse(key, f"gradlib has {', '.join(words)}")
        return word

    def positive(self, key: str, default: Any = REQUIRED, *, or_zero: bool = False, most: float = math.inf) -> float:
        if not 0 <= (value := self.number(key, default)) <= most or not (value or or_zero):
            self.fail(key, ("0 or more" if or_zero else "positive") + f", and at most {most:g}" * (most < math.inf))
        return value

    def has(self, key: str, *, instead_of: str = "") -> bool:
        """Whether `key` is given. The key `instead_of` may not be given together with it."""
        self._passed_over |= {key, instead_of} - {""} - {k for k, value in self.entries.items() if value is not None}
        if self.entries.get(key) is not None and self.entries.get(instead_of) is not None:
            raise ValueError(f"{self.name(key)} and {self.name(instead_of)} are both given; remove one")
        return self.entries.get(key) is not None

    def require_off(self, keys: str = "", **off_values: Any) -> None:
        """Refuses features that gradlib lacks. `keys`, separated by spaces, are off when they are false or 0."""
        for key, off in (dict.fromkeys(keys.split(), False) | off_values).items():
            self._passed_over.add(key)
            if self.entries.get(key) not in (None, off, "None", "none"):
                self.refuse(key, "gradlib does not implement it")

    def pass_over(self, keys: str) -> None:
        """Accepts any value for `keys`, separated by spaces. This is only for keys that cannot change a result."""
        self._passed_over.update(keys.split())

    def refuse_unread(self) -> None:
        """Raises for a key that nothing has read, in this section or in one within it."""
        known = sorted(self.values_read.keys() | self._passed_over)
        for key in sorted(self.entries.keys() - known):
            similar = difflib.get_close_matches(key, known, 1)
            advice = (
                f"did you mean {similar[0]!r}?" if similar else f"the keys are {', '.join(sorted(self.values_read))}"
            )
            raise ValueError(f"{self.name(key)} is an unknown key; {advice}")
        for subsection in self._subsections.values():
            subsection.refuse_unread()
