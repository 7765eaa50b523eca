"""The `model` section, and the model that a run starts from."""

import copy
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradlib.atomistic._api import offsets
from gradlib.atomistic._api.frame import Frame
from gradlib.atomistic._api.potential import Potential
from gradlib.atomistic._model import writing
from gradlib.atomistic._training.config import checked_config
from gradlib.atomistic._training.creating import create
from gradlib.atomistic._training.frames import checked_type_map
from gradlib.atomistic._training.trainer.input_file import standardised
from gradlib.atomistic.formats.dp import nodes, schemas
from gradlib.atomistic.formats.dp.typed_nodes import Node, is_integer

_PARAMETERS = {"descriptor": "descriptor", "fitting_net": "fitting"}
_ARCHITECTURE = """descriptor fitting_net list rcut rcut_smth sel neuron axis_neuron type_one_side resnet_dt
    activation_function attn_layer tebd_dim numb_fparam numb_aparam"""


class Start:
    """Checks the section, which beside a `pretrained` model may be empty, but may not describe another."""

    def __init__(self, node: Node, seed: int, pretrained: Potential | None) -> None:
        self.entries, self._pretrained = copy.deepcopy(node.entries), pretrained
        self._seeds = [seed, *_seeds(node)]
        self.frozen: list[str] = []
        """The entries of `parameters` that stay as they are."""
        for key, name in _PARAMETERS.items():
            if Node(self.entries, "model").child(key, {}).get("trainable", True) is False:
                del self.entries[key]["trainable"]
                self.frozen.append(name)
        if len(self.frozen) == len(_PARAMETERS):
            raise ValueError("model.descriptor and model.fitting_net cannot both have trainable = false")
        if pretrained is None or node.child("descriptor", {}).get("type", None):
            checked_config(self.entries)
        if pretrained is None:
            self.type_map = checked_type_map(node.get("type_map"))
            return
        self.type_map = pretrained.type_map
        if unknown := [name for name in node.items("type_map", []) if name not in self.type_map]:
            node.refuse("type_map", f"the model to fine-tune lacks {unknown[0]}, and has {list(self.type_map)}")
        _require_alike(node, standardised(nodes.training_input(writing.to_tree(pretrained.dense())["model"])))

    def model(self, frames: list[Frame]) -> Potential:
        """On its networks."""
        if self._pretrained is not None:
            return offsets.refitted(self._pretrained, frames).dense()
        key = jax.random.key(np.random.SeedSequence(self._seeds).generate_state(1)[0])
        return create(self.entries, frames, key=key)


def _seeds(node: Node) -> Iterator[int]:
    for key, value in sorted(node.entries.items()):
        if key == "seed" and value is not None:
            yield node.integer(key)
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                yield from _seeds(Node(each, node.name(key)))


def _require_alike(node: Node, theirs: dict[str, Any]) -> None:
    advice = "leave it out, or make them agree"
    kinds = [schemas.named(str(entries.get("type"))) for entries in (node.entries, theirs)]
    if node.get("type", None) and kinds[0] is not kinds[1]:
        node.refuse("type", f"the model to fine-tune has {theirs.get('type')!r}; {advice}")
    for key in _ARCHITECTURE.split():
        given, own = node.get(key, None), theirs.get(key)
        if given is None or own is None or (key == "sel" and isinstance(given, str)):
            continue
        if isinstance(own, dict):
            _require_alike(node.child(key), own)
        elif key == "list" and len(node.children(key)) == len(own):
            for child, part in zip(node.children(key), own):
                _require_alike(child, part)
        elif not _agree(key, given, own):
            node.refuse(key, f"the model to fine-tune has {own!r:.80}; {advice}")


def _agree(key: str, given: Any, own: Any) -> bool:
    if key == "sel" and np.size(own) == 1 and all(map(is_integer, np.ravel(given).tolist())):
        return np.sum(given) == np.sum(own)
    if key.startswith("rcut") and isinstance(given, int | float):
        return bool(np.isclose(given, own))  # a graph holds them in float32
    return given == own
