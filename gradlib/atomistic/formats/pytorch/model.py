"""Frozen .pth models and .pt checkpoints of DeePMD-kit's PyTorch backend, and the checkpoints of its pt-expt backend.

Both name their tensors alike and hold the training input. A frozen model also keeps its options as attributes of its
modules. It computes with those attributes, so they take priority over the training input.
"""

import itertools
from typing import Any

import numpy as np

from gradlib.atomistic.formats.dp import nodes, schemas
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.tree import Tree, Unsupported, parse_json, plain
from gradlib.atomistic.formats.pytorch.archive import Archive, Module, Tensor
from gradlib.atomistic.formats.pytorch.state import State

_ATTRIBUTE_NAMES = {"attn": "attn_dim", "smooth_type_embedding": "smooth"}
# Options that gradlib can evaluate at one value only.
_FIXED = {"use_econf_tebd": False, "use_aparam_as_mask": False, "dim_case_embd": 0, "bridging_method": "None"}
# Options that no longer matter once the weights exist.
_IGNORED = {
    *nodes.NETWORK_OPTIONS,
    *("type", "lmax", "seed", "trainable", "use_tebd_bias", "numb_fparam", "numb_aparam", "layer_name", "info"),
    *("data_stat_nbatch", "data_stat_protect", "data_bias_nsample", "finetune_head", "model_branch_alias"),
    *("srtab_add_bias", "bridging_r_inner", "bridging_r_outer", "hessian_mode", "compress", "resuming"),
    *("preset_out_bias", "ntypes", "type_map", "dim_descrpt", "mixed_types", "out_dim", "embedding_width"),
    *("sel_type", "scale", "r_differentiable", "c_differentiable"),  # this backend ignores sel_type
}
_CLASS_PREFIXES = {"ener": "Energy", "dipole": "Dipole", "polar": "Polar"}


def _options(state: State, prefixes: list[str], section: Tree, defaults: Tree) -> Tree:
    """The values of the options in `defaults`. Any other option that is in use is refused."""
    options = {**defaults, **{key: value for key, value in section.items() if value is not None}}
    for prefix, key in itertools.product(prefixes, [*defaults, *_FIXED]):
        if (name := prefix + _ATTRIBUTE_NAMES.get(key, key)) in state.values:
            options[key] = state.attribute(name, None)
    for key, value in options.items():
        if key in _FIXED:
            supported = str(value).lower() == str(_FIXED[key]).lower()
        else:
            supported = key in defaults or key in _IGNORED or key.startswith("_") or not value
        if not supported:
            raise Unsupported(f"{key} = {value!r:.200} is not supported")
    return {key: options[key] for key in defaults}


def _layers(state: State, prefix: str, activation: str, *, linear_end: bool = False) -> list[Tree]:
    count = next(n for n in itertools.count(1) if f"{prefix}layers.{n}.matrix" not in state.values)
    layers = []
    for index in range(count):
        name, is_linear = f"{prefix}layers.{index}.", linear_end and index == count - 1
        w, b, idt = (state.array(name + key, optional=key != "matrix") for key in ("matrix", "bias", "idt"))
        function = state.attribute(name + "activate_name", "none" if is_linear else activation) or "none"
        layers.append(nodes.layer(w, b, idt, function, state.attribute(name + "resnet", not is_linear)))
    return layers


def _embeddings(state: State, prefix: str, activation: str, ndim: int, ntypes: int) -> Tree:
    networks = [_layers(state, f"{prefix}networks.{index}.", activation) for index in range(ntypes**ndim)]
    return nodes.collection([nodes.embedding_network(layers) for layers in networks], ndim, ntypes)


def _excluded_pairs(state: State, prefix: str, listed: list[Any], ntypes: int) -> list[Any]:
    """A frozen model keeps its excluded pairs as a mask, with an extra row and column for padding."""
    mask = state.array(prefix + "type_mask", optional=True)
    if mask is None:
        return listed
    excluded = mask.reshape(ntypes + 1, ntypes + 1)[:ntypes, :ntypes] == 0
    return np.argwhere(np.triu(excluded)).tolist()


def _excluded_atoms(state: State, prefix: str, listed: list[int]) -> list[int]:
    mask = state.array(prefix + "type_mask", optional=True)
    return listed if mask is None else np.flatnonzero(mask == 0).tolist()


def _schema(state: State, prefix: str, section: Tree) -> Schema | None:
    """The schema of the descriptor under `prefix`, or None if it is a hybrid."""
    named, module = section.get("type", "se_e2_a"), state.class_of(prefix)
    if module == "DescrptHybrid" or (module is None and named == "hybrid"):
        return None
    by_class = (schema for schema in schemas.declared() if schema.torch_class == module)
    if (schema := schemas.named(named) if module is None else next(by_class, None)) is None:
        raise Unsupported(f"descriptor type = {section.get('type', module)!r} is not supported")
    return schema


def _descriptor(state: State, prefix: str, section: Tree, type_map: list[str]) -> Tree:
    schema, ntypes = _schema(state, prefix, section), len(type_map)
    if schema is None:
        prefixes = (f"{prefix}descrpt_list.{index}." for index in itertools.count())
        sections = section["list"] if section else itertools.repeat({})
        parts = zip(prefixes if section else itertools.takewhile(state.class_of, prefixes), sections)
        return nodes.hybrid([_descriptor(state, part, inner, type_map) for part, inner in parts])

    section = dict(section)
    if (stripped := section.pop("stripped_type_embedding", None)) is not None:  # the older name
        section["tebd_input_mode"] = "strip" if stripped else "concat"
    block = prefix + schema.torch_block * (f"{prefix}mean" not in state.values)
    options = _options(state, [prefix, block], section, schema.options)
    options["exclude_types"] = _excluded_pairs(state, block + "emask.", options["exclude_types"], ntypes)
    if schema.from_tensors is not None:
        return schema.from_tensors(options, type_map, lambda name, optional: state.array(prefix + name, optional))
    davg, dstd = state.array(block + "mean"), state.array(block + "stddev")
    if schema.mixed:
        options["sel"] = [davg.shape[1]]
    activation = section.get("activation_function", "tanh")
    embeddings = _embeddings(state, block + "filter_layers.", activation, schema.key_types(options), ntypes)
    node = nodes.descriptor(schema, options, type_map, embeddings, davg, dstd)
    if schema.mixed:
        nested = "embedding." * (f"{prefix}type_embedding.embedding_net.layers.0.matrix" not in state.values)
        vectors, strip = _layers(state, f"{prefix}type_embedding.{nested}embedding_net.", "Linear"), None
        if options.get("tebd_input_mode", "strip") == "strip":
            strip = _layers(state, block + "filter_layers_strip.networks.0.", activation)
        nodes.add_type_embedding(node, vectors, strip)
    if "attn_layer" in options:
        layers = [_attention(state, f"{block}dpa1_attention.attention_layers.{i}.") for i in range(node["attn_layer"])]
        nodes.add_attention(node, layers, state.array(block + "adam_degree_gain_raw", optional=True))
    return node


def _attention(state: State, prefix: str) -> dict[str, np.ndarray]:
    modules = {"in": "attention_layer.in_proj", "out": "attention_layer.out_proj", "norm": "attn_layer_norm"}
    named = itertools.product(modules.items(), [("w", "matrix"), ("b", "bias")])
    return {f"{part}_{ours}": state.array(f"{prefix}{module}.{theirs}") for (part, module), (ours, theirs) in named}


def _fitting(state: State, prefix: str, section: Tree, type_map: list[str], is_mixed: bool) -> Tree:
    module = state.class_of(prefix)
    by_class = {f"{start}FittingNet": kind for kind, start in _CLASS_PREFIXES.items()}
    if (kind := section.get("type", "ener") if module is None else by_class.get(module)) not in _CLASS_PREFIXES:
        raise Unsupported(f"fitting type = {section.get('type', module)!r} is not supported")
    defaults = {key: value for key, value in nodes.FITTING_OPTIONS[kind].items() if key != "scale"}
    options = _options(state, [prefix], section, defaults) | {"type": kind}
    if kind == "polar":  # a checkpoint of `dp --pt train` has the scale only in its training input
        scale = state.array(prefix + "scale", optional=True)
        options["scale"] = section.get("scale") or 1.0 if scale is None else scale.ravel().tolist()
        state.array(prefix + "constant_matrix", optional=True)  # training leaves it zero, and PyTorch never adds it
    if (
        kind == "ener" and prefix + "remove_vaccum_contribution" in state.values
    ):  # DeePMD-kit's spelling; it marks types
        subtracted = state.attribute(prefix + "remove_vaccum_contribution", None) or []
        stated = [*options["atom_ener"], *[None] * len(subtracted)]
        options["atom_ener"] = [(value or 0.0) if flag else None for flag, value in zip(subtracted, stated)]
    is_mixed = state.attribute(prefix + "mixed_types", is_mixed)
    activation = section.get("activation_function", "tanh")
    networks = [
        nodes.fitting_network(_layers(state, f"{prefix}filter_layers.networks.{index}.", activation, linear_end=True))
        for index in range(1 if is_mixed else len(type_map))
    ]
    names = ("fparam_avg", "fparam_inv_std", "aparam_avg", "aparam_inv_std")
    variables = {name: state.array(prefix + name, optional=True) for name in names}
    variables["bias_atom_e"] = state.array(prefix + "bias_atom_e")
    return nodes.fitting(options, type_map, nodes.collection(networks, 0 if is_mixed else 1, len(type_map)), variables)


def _require_class(name: str | None, *known: str) -> None:
    if name not in (None, *known):  # a checkpoint names no classes
        raise Unsupported(f"the model class {name} is not supported")


def _model(state: State, script: Tree) -> Tree:
    whole, has_table = "atomic_model.", "atomic_model.models.1.tab_data" in state.values
    prefix = whole + "models.0." * has_table
    if script.get("type", "standard") != "standard":
        raise Unsupported(f"model type = {script['type']!r} is not supported")
    defaults: Tree = {"type_map": None, "atom_exclude_types": [], "pair_exclude_types": []}
    defaults |= dict.fromkeys(("use_srtab", *nodes.ZBL_OPTIONS) * has_table)
    own = {key: value for key, value in script.items() if key not in ("descriptor", "fitting_net")}
    options = _options(state, [whole], own, defaults)
    type_map, atoms, pairs, *_ = options.values()
    if not type_map:
        raise ValueError("it has no type_map")
    descriptor = _descriptor(state, prefix + "descriptor.", script.get("descriptor", {}), type_map)
    is_mixed = any("type_embedding" in part for part in descriptor.get("list", [descriptor]))
    fitting = _fitting(state, prefix + "fitting_net.", script.get("fitting_net", {}), type_map, is_mixed)
    _require_class(state.class_of(prefix), f"DP{_CLASS_PREFIXES[fitting['type']]}AtomicModel", "DPAtomicModel")
    if state.class_of(prefix):
        atoms, pairs = [], []  # a frozen model that excludes anything has masks
    atoms = _excluded_atoms(state, whole + "atom_excl.", atoms)
    pairs = _excluded_pairs(state, whole + "pair_excl.", pairs, len(type_map))
    if not set(_excluded_atoms(state, prefix + "fitting_net.emask.", [])) <= set(atoms):
        raise Unsupported("exclude_types of the fitting net, beyond the model's atom_exclude_types, is not supported")
    model = nodes.model(descriptor, fitting, state.array(whole + "out_bias"), atoms, pairs)
    return _with_short_range_table(state, whole, model, options) if has_table else model


def _with_short_range_table(state: State, prefix: str, model: Tree, options: Tree) -> Tree:
    _require_class(state.class_of(prefix), "DPZBLLinearEnergyAtomicModel")
    start, step, *_ = state.array(prefix + "models.1.tab_info").tolist()
    switch, rows = {key: options[key] for key in nodes.ZBL_OPTIONS}, state.array(prefix + "models.1.tab_data")
    whole = nodes.zbl(model, switch, start, step, rows, int(np.sum(model["descriptor"].get("sel", 0))))
    for i, part in enumerate(whole["models"]):
        part["@variables"] = part["@variables"] | {"out_bias": state.array(f"{prefix}models.{i}.out_bias")}
    return whole


def _leaves_out_padding(root: Any, state: State, model: Tree) -> bool:
    """Whether the descriptor is a single se_atten from `dp --pt-expt train`, which uses no padded neighbour slots."""
    is_disabled = state.array("atomic_model.descriptor.graph_lower_disabled", optional=True)
    is_exportable = isinstance(root, dict) and any(name.endswith(".w") for name in root.get("model", root))
    return is_exportable and "attn_layer" in model.get("descriptor", {}) and not is_disabled


def _open_checkpoint(root: Any, state: State) -> Tree:
    weights = root.get("model", root) if isinstance(root, dict) else None
    if not isinstance(weights, dict) or "_extra_state" not in weights:
        raise ValueError("it is a PyTorch file, but no DeePMD checkpoint")
    script = plain(weights["_extra_state"]["model_params"])
    if "model_dict" in script:
        heads = ", ".join(script["model_dict"])
        raise Unsupported(f"it is a multi-task checkpoint: choose among {heads} with `dp --pt freeze --head NAME`")
    prefix = "model.Default."
    state.add({name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)})
    return script


def decode(data: bytes) -> Tree:
    archive = Archive(data)
    state = State(archive)
    if isinstance(archive.root, Module):
        if "model_def_script" not in archive.root.attributes:
            raise ValueError(f"it is a TorchScript {archive.root.kind}, and no DeePMD model")
        state.add(archive.root.attributes)
        script = plain(parse_json(state.values["model_def_script"] or "{}"))
    else:
        script = _open_checkpoint(archive.root, state)
    model = _model(state, script)
    is_tensor = isinstance(state.values.get("min_nbor_dist"), Tensor)
    min_distance = state.array("min_nbor_dist").item() if is_tensor else state.attribute("min_nbor_dist", None)
    rules = "pt-expt" * _leaves_out_padding(archive.root, state, model)
    state.check_all_read()
    _require_class(
        getattr(archive.root, "kind", None), *(f"{start}Model" for start in _CLASS_PREFIXES.values()), "DPZBLModel"
    )
    return nodes.top_level(model, "PyTorch", min_distance, rules)
