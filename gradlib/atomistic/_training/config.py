"""The `model` section of a DeePMD input: its keys, their defaults, and what gradlib refuses."""

import dataclasses
import difflib
import math
import re
from typing import Any

from gradlib.atomistic._model.network import ACTIVATIONS
from gradlib.atomistic.formats.dp import nodes, schemas
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.typed_nodes import Node, is_integer

_OLD_NAMES = {"n_neuron": "neuron", "n_axis_neuron": "axis_neuron", "smooth_type_embdding": "smooth_type_embedding"}
_NETWORK = {"activation_function": "tanh", "precision": "default", "trainable": True, "seed": None}
_EMBEDDING = {**_NETWORK, "type": None, "sel": "auto", "neuron": [10, 20, 40], "resnet_dt": False}
_FITTING = {**_NETWORK, **nodes.FITTING_OPTIONS, "type": "ener", "neuron": [120, 120, 120], "resnet_dt": True}
_FITTING |= {"numb_fparam": 0, "numb_aparam": 0}
_FITTING_UNSUPPORTED = ("dim_case_embd", "use_aparam_as_mask", "layer_name", "tot_ener_zero")
_MODEL: dict[str, Any] = {"type": "standard", "type_map": None, "descriptor": None, "fitting_net": {}}
_MODEL |= {"atom_exclude_types": [], "pair_exclude_types": [], "preset_out_bias": None, "data_stat_protect": 0.01}
_MODEL |= dict.fromkeys(("use_srtab", *nodes.ZBL_OPTIONS))
_MODEL_UNSUPPORTED = ("type_embedding", "modifier", "compress", "spin", "finetune_head", "bridging_method")
# These say how much data to sample, where we use all, or they only matter beside an unsupported key.
_MODEL_IGNORED = """data_stat_nbatch data_bias_nsample srtab_add_bias bridging_r_inner bridging_r_outer
    model_branch_alias info"""


@dataclasses.dataclass(frozen=True)
class Part:
    """One descriptor, with every default filled in."""

    schema: Schema
    options: Node
    sel_ratio: float | None
    """For a `sel` of "auto", by how much it exceeds what the frames need."""


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked input. What a model file holds too is checked when the model is built."""

    model: Node
    parts: list[Part]
    is_hybrid: bool
    fitting: Node

    @property
    def precision(self) -> str | None:
        """The widest that the input names, if it names any."""
        named = {node.text("precision") for node in (self.fitting, *(part.options for part in self.parts))}
        return max(named - {"default"}, default=None)

    def fixed_offsets(self, type_count: int) -> dict[int, float]:
        """The energy offsets that are given and not fitted, by type."""
        preset = _completed(self.model.child("preset_out_bias", {}), {"energy": None})
        fixed = {}
        for node, key in (self.fitting, "atom_ener"), (preset, "energy"):
            values = node.items(key, [])
            if len(values) > type_count:
                node.fail(key, f"a number or null for each of the {type_count} types")
            for t, value in enumerate(values):
                if value is not None:
                    value = value[0] if isinstance(value, list) and len(value) == 1 else value
                    fixed[t] = Node({key: value}, node.path).number(key)
        return fixed


def checked_config(config: Any) -> Config:
    if not isinstance(config, dict):
        raise TypeError(f"config must be a dict, the model section of a DeePMD input, but was {config!r}")
    if "model" in config and "descriptor" not in config:
        raise ValueError('config must be the model section of a DeePMD input, but was all of it; pass config["model"]')
    root = Node(config, "model")
    if "model_dict" in config:
        raise ValueError("model.model_dict makes this a multi-task input, which is not supported; give a single model")
    if root.text("type", "standard") != "standard":
        root.refuse("type", "gradlib creates standard energy models")
    model = _completed(root, _MODEL | dict.fromkeys(_MODEL_IGNORED.split()), _MODEL_UNSUPPORTED)
    if model.number("data_stat_protect") <= 0:
        model.fail("data_stat_protect", "positive")

    fitting = model.child("fitting_net")
    if fitting.text("type", "ener") != "ener":
        fitting.refuse("type", "only 'ener' is")
    fitting = _completed(fitting, _FITTING, _FITTING_UNSUPPORTED)
    _check_network(fitting, may_be_empty=True)
    descriptor = model.child("descriptor")
    return Config(model, _parts(descriptor), descriptor.text("type") == "hybrid", fitting)


def _parts(node: Node) -> list[Part]:
    if node.text("type") == "hybrid":
        members = _completed(node, {"type": None, "list": None}).children("list")
        return [part for member in members for part in _parts(member)]
    if (schema := schemas.named(node.text("type"))) is None:
        node.refuse("type", schemas.supported())
    if not schema.is_embedded:
        node = _completed(node, schema.options | schema.input_options)
        _check_weights(node)
        return [Part(schema, node, None)]
    defaults = schema.options | _EMBEDDING | schema.input_options
    node = _completed(node, defaults, ("spin",))
    _check_network(node, may_be_empty=False)
    for key, default in defaults.items():
        if isinstance(default, bool) and key != "trainable":
            node.flag(key)
    if node.entries.get("stripped_type_embedding") is not None:
        node.entries["tebd_input_mode"] = "strip" if node.flag("stripped_type_embedding") else "concat"
    for key, value in schema.implied.items():
        if node.get(key) != value:
            node.refuse(key, f"in {schema.input_name} it must be {str(value).lower()}")
    return [Part(schema, node, _sel_ratio(node))]


def _sel_ratio(node: Node) -> float | None:
    if not isinstance(sel := node.get("sel"), str):
        return None
    match = re.fullmatch(r"auto(?::(\d+\.?\d*))?", sel)
    if not match or not 0 < (ratio := float(match[1] or 1.1)) < math.inf:
        node.fail("sel", 'counts of neighbours, "auto", or "auto:" and a factor')
    return ratio


def _check_network(node: Node, *, may_be_empty: bool) -> None:
    widths = node.items("neuron")
    if not (widths or may_be_empty) or not all(is_integer(width) and width > 0 for width in widths):
        node.fail("neuron", "a list of positive integers")
    if node.text("activation_function").lower() not in (*ACTIVATIONS, "gelu_tf", "linear"):
        node.refuse("activation_function", f"those that are: {', '.join(ACTIVATIONS)}")
    node.flag("resnet_dt")
    _check_weights(node)


def _check_weights(node: Node) -> None:
    if node.text("precision") not in ("default", "float32", "float64"):
        node.refuse("precision", "only float32 and float64 are")
    trainable = node.get("trainable")
    if not all(flag is True for flag in (trainable if isinstance(trainable, list) else [trainable])):
        node.refuse("trainable", "the optimiser decides which weights move; see optax.selective_transform")


def _completed(node: Node, defaults: dict[str, Any], unsupported: tuple[str, ...] = ()) -> Node:
    """`node` with its defaults. As in DeePMD-kit, a key that begins with an underscore is a comment."""
    given = {}
    for key, value in node.entries.items():
        name = _OLD_NAMES.get(key, key)
        if key in unsupported:
            if value not in (None, False, "None", "none"):
                node.refuse(key, "gradlib does not implement it")
        elif name in given:
            raise ValueError(f"{node.name(name)} is given twice, under two names")
        elif name in defaults:
            given[name] = defaults[name] if value is None else value
        elif not str(key).startswith("_"):
            close = difflib.get_close_matches(str(key), defaults, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(sorted(defaults))}"
            raise ValueError(f"{node.name(key)} is an unknown key; {advice}")
    return Node(defaults | given, node.path)
