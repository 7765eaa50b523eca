"""The `model` section of a DeePMD input: its keys, their defaults, and what gradlib refuses."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradlib.atomistic._model.network import ACTIVATIONS
from gradlib.atomistic._training.section import Section
from gradlib.atomistic.formats.dp import nodes, schemas
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.typed_nodes import Node, is_integer
from gradlib.atomistic.formats.kinds import KINDS

_NETWORK = {"activation_function": "tanh", "precision": "default", "trainable": True, "seed": None}
_EMBEDDING = {**_NETWORK, "type": None, "sel": "auto", "neuron": [10, 20, 40], "resnet_dt": False}
_FITTING = {**_NETWORK, "type": "ener", "neuron": [120, 120, 120], "resnet_dt": True}
_FITTING |= {"numb_fparam": 0, "numb_aparam": 0}
_MODEL: dict[str, Any] = {"atom_exclude_types": [], "pair_exclude_types": [], "data_stat_protect": 0.01}
_MODEL |= dict.fromkeys(("type_map", "use_srtab", *nodes.ZBL_OPTIONS))


class DescriptorConfig(NamedTuple):
    """One descriptor, with every default filled in."""

    schema: Schema
    options: Node
    sel_ratio: float | None
    """If `sel` is "auto": the number of slots, relative to the most neighbours in the frames."""


class ModelConfig(NamedTuple):
    """A checked `model` section. Options that a model file also has are checked later, when the model is built."""

    model: Node
    parts: list[DescriptorConfig]
    is_hybrid: bool
    fitting: Node
    fixed_offsets: list[tuple[Node, str]]
    """The section and the key of each list of energy offsets that are given and not fitted."""

    @property
    def kind(self) -> str:
        return KINDS[self.fitting.text("type")]

    def excluded_types(self, type_count: int) -> list[int]:
        """The types with no value. TensorFlow's inputs list the other types in `sel_type`."""
        excluded = self.model.items("atom_exclude_types")
        if (given := self.fitting.get("sel_type", None)) is None:
            return excluded
        selected = given if isinstance(given, list) else [given]
        if not selected or not all(is_integer(t) and 0 <= t < type_count for t in selected):
            self.fitting.fail("sel_type", f"a list of types from 0 to {type_count - 1}")
        unselected = [t for t in range(type_count) if t not in selected]
        if excluded and sorted(excluded) != unselected:
            self.fitting.refuse("sel_type", f"model.atom_exclude_types is {excluded}; remove one of the two")
        return unselected

    def scale(self, type_count: int) -> list[float]:
        """A polarisability's `scale` for each type. Inputs for DeePMD-kit 2 list it for the selected types only."""
        given = self.fitting.get("scale", 1.0)
        numbers = Node({"scale": given if isinstance(given, list) else [given] * type_count}, self.fitting.path)
        scale, excluded = numbers.optional_numbers("scale"), self.excluded_types(type_count)
        types = [t for t in range(type_count) if len(scale) == type_count or t not in excluded]
        by_type = dict(zip(types, scale))
        if len(types) != len(scale) or not all(by_type[t] or t in excluded for t in types):
            self.fitting.fail("scale", f"a number other than 0, or one for each of the {type_count} types")
        return [by_type.get(t) or 1.0 for t in range(type_count)]


def checked_config(config: Any) -> ModelConfig:
    if not isinstance(config, dict):
        raise TypeError(f"config must be a dict, the model section of a DeePMD input, but was {config!r}")
    if "model" in config and "descriptor" not in config:
        raise ValueError('config must be the model section of a DeePMD input, but was all of it; pass config["model"]')
    require_supported_kind(model := Section(config, "model"))
    descriptor, fitting, preset = model.child("descriptor"), model.child("fitting_net", {}), preset_out_bias(model)
    parts = list(map(_descriptor_config, descriptor_sections(descriptor)))
    fitting.require_off("dim_case_embd use_aparam_as_mask layer_name tot_ener_zero type_fitting_net", coord_norm=True)
    defaults = _FITTING | nodes.FITTING_OPTIONS[fitting_type := fitting.text("type", "ener")]
    if fitting_type != "ener":
        defaults["sel_type"] = None
        model.require_off("use_srtab preset_out_bias")
    _check_network(fitting_options := fitting.with_defaults(defaults), may_be_empty=True)
    for key in defaults.keys() & {"fit_diag", "shift_diag"}:
        fitting_options.flag(key)
    model.require_off("type_embedding modifier compress spin finetune_head bridging_method")
    # The first two say how many frames to sample, but we use all. The others belong to unsupported features.
    model.pass_over("data_stat_nbatch data_bias_nsample bridging_r_inner bridging_r_outer model_branch_alias info")
    model.positive("data_stat_protect", 0.01)
    if not model.flag("srtab_add_bias", True) and model.has("use_srtab"):
        model.refuse("srtab_add_bias", "the energy offsets are always added to the pair table's energy")
    options, fixed = model.with_defaults(_MODEL), [(fitting_options, "atom_ener"), (preset, "energy")]
    model.refuse_unread()
    return ModelConfig(options, parts, descriptor.text("type") == "hybrid", fitting_options, fixed)


def require_supported_kind(model: Section) -> None:
    """This check comes first, because no change of another key can help if it fails."""
    if "model_dict" in model.entries:
        raise ValueError("model.model_dict makes this a multi-task input, which is not supported; give a single model")
    if model.text("type", "standard") != "standard":
        model.refuse("type", "gradlib creates standard models")
    for section in descriptor_sections(model.child("descriptor", {})):
        if section.text("type", "hybrid") != "hybrid" and schemas.named(section.text("type")) is None:
            section.refuse("type", schemas.supported())
    model.child("fitting_net", {}).choice("type", *KINDS)


def descriptor_sections(section: Section) -> list[Section]:
    """The descriptors of a hybrid, or else `section` itself."""
    if section.text("type", "hybrid") != "hybrid" or not section.has("list"):
        return [section]
    return [each for member in section.sections("list") for each in descriptor_sections(member)]


def preset_out_bias(model: Section) -> Node:
    return model.child("preset_out_bias", {}).with_defaults({"energy": []})


def given_offsets(section: Node, key: str, type_count: int) -> dict[int, float]:
    """The energies in a list such as `atom_ener`, by type."""
    if len(values := section.optional_numbers(key)) > type_count:
        section.fail(key, f"a number or null for each of the {type_count} types")
    return {t: value for t, value in enumerate(values) if value is not None}


def widest_precision(sections: list[Node]) -> str | None:
    """None if all sections leave it at the default."""
    return max({section.text("precision", "default") for section in sections} - {"default"}, default=None)


def seeds(section: Node) -> Iterator[int]:
    """The seeds in a section and in the sections within it."""
    for key, value in sorted(section.entries.items()):
        if key == "seed" and value is not None:
            yield section.integer(key)
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                yield from seeds(Section(each, section.name(key)))


def _descriptor_config(section: Section) -> DescriptorConfig:
    if (schema := schemas.named(section.text("type"))) is None:
        section.fail("list", "a list of descriptors")
    if not schema.is_embedded:
        _check_weights(options := section.with_defaults(schema.options | schema.input_options))
        return DescriptorConfig(schema, options, None)
    section.require_off("spin")
    options = section.with_defaults(defaults := schema.options | _EMBEDDING | schema.input_options)
    _check_network(options, may_be_empty=False)
    for key, default in defaults.items():
        if isinstance(default, bool) and key != "trainable":
            options.flag(key)
    if options.get("stripped_type_embedding", None) is not None:
        options.entries["tebd_input_mode"] = "strip" if options.flag("stripped_type_embedding") else "concat"
    for key, value in schema.implied.items():
        if key not in schema.input_options and options.get(key) != value:
            options.refuse(key, f"in {schema.input_name} it must be {str(value).lower()}")
    return DescriptorConfig(schema, options, _sel_ratio(options))


def _sel_ratio(options: Node) -> float | None:
    if not isinstance(sel := options.get("sel"), str):
        return None
    match = re.fullmatch(r"auto(?::(\d+\.?\d*))?", sel)
    if not match or not 0 < (ratio := float(match[1] or 1.1)) < math.inf:
        options.fail("sel", 'counts of neighbours, "auto", or "auto:" and a factor')
    return ratio


def _check_network(options: Node, *, may_be_empty: bool) -> None:
    widths = options.items("neuron")
    if not (widths or may_be_empty) or not all(is_integer(width) and width > 0 for width in widths):
        options.fail("neuron", "a list of positive integers")
    if options.text("activation_function").lower() not in (*ACTIVATIONS, "gelu_tf", "linear"):
        options.refuse("activation_function", f"gradlib has {', '.join(ACTIVATIONS)}")
    options.flag("resnet_dt")
    _check_weights(options)


def _check_weights(options: Node) -> None:
    if options.text("precision") not in ("default", "float32", "float64"):
        options.refuse("precision", "gradlib has float32 and float64")
    for key in ["trainable", "trainable_ln"] if options.get("attn_layer", 0) else ["trainable"]:
        given = options.get(key)
        if not all(flag is True for flag in (given if isinstance(given, list) else [given])):
            options.refuse(key, "your optimiser decides which weights change; see optax.selective_transform")
