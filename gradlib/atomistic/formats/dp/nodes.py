"""Builds the nodes of a .dp file's tree, for the readers of other formats and for new models.

They have every key that DeePMD-kit 3.2.0 writes, since it refuses a node with one missing or one too many.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradlib.atomistic.formats.dp import schemas
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.tree import Tree, plain

NETWORK_OPTIONS = ("neuron", "activation_function", "resnet_dt", "precision")
"""Options that can be read from the layers themselves."""

FITTING_OPTIONS: dict[str, Tree] = {
    "ener": {"default_fparam": None, "atom_ener": [], "rcond": None},
    "dipole": {"default_fparam": None},
    "polar": {"default_fparam": None, "fit_diag": True, "shift_diag": True, "scale": 1.0},
}
"""For each `type` of fitting net, the options of a training input that a file keeps, with their defaults."""
ZBL_OPTIONS = ("sw_rmin", "sw_rmax", "smin_alpha")
SHARED_WITH_ZBL = ("atom_exclude_types", "pair_exclude_types", "preset_out_bias", "@variables")
"""With a short-range table, these entries move from the standard model to the model that contains it."""

ONLY_GRADLIB = " (only gradlib opens this model)"
"""Added to the `type` of a model that DeePMD-kit would compute wrongly, so that DeePMD-kit refuses the file."""


def layer(w: np.ndarray, b: np.ndarray | None, idt: np.ndarray | None, activation: str, resnet: bool) -> Tree:
    return {
        "@class": "Layer",
        "@version": 2,
        "bias": b is not None,
        "use_timestep": idt is not None,
        "activation_function": activation,
        "resnet": resnet,
        "precision": w.dtype.name,
        "trainable": True,
        "@variables": {"w": w, "b": b, "idt": idt},
    }


def _network(layers: list[Tree]) -> Tree:
    return {
        "in_dim": layers[0]["@variables"]["w"].shape[0],
        "neuron": [each["@variables"]["w"].shape[1] for each in layers],
        "activation_function": layers[0]["activation_function"],
        "resnet_dt": any(each["use_timestep"] for each in layers),
        "precision": layers[0]["precision"],
        "layers": layers,
    }


def embedding_network(layers: list[Tree]) -> Tree:
    return {"@class": "EmbeddingNetwork", "@version": 2, **_network(layers), "bias": layers[0]["bias"]}


def fitting_network(layers: list[Tree]) -> Tree:
    node = {"@class": "FittingNetwork", "@version": 1, **_network(layers), "bias_out": layers[-1]["bias"]}
    node["out_dim"] = node["neuron"].pop()
    return node


def collection(networks: list[Any], ndim: int, ntypes: int) -> Tree:
    """For a compressed graph, which has only its tables, each of `networks` is None."""
    kind = "fitting_network" if (networks[0] or {}).get("@class") == "FittingNetwork" else "embedding_network"
    header = {"@class": "NetworkCollection", "@version": 1}
    return {**header, "ndim": ndim, "ntypes": ntypes, "network_type": kind, "networks": networks}


def descriptor(
    schema: Schema, options: Tree, type_map: list[str], embeddings: Tree, davg: np.ndarray, dstd: np.ndarray
) -> Tree:
    """The node of a descriptor. If it mixes types, call `add_type_embedding` on it too."""
    options = {key: options.get(key, default) for key, default in schema.options.items()} | schema.implied
    cutoffs = {"rcut": options["rcut"], "rcut_smth": options["rcut_smth"]}
    return {
        "@class": "Descriptor",
        "type": schema.name,
        "@version": schema.version,
        **plain(options),
        **{key: (embeddings["networks"][0] or {}).get(key) for key in NETWORK_OPTIONS},
        **({"spin": None} if schema.has_spin_key else {}),
        "type_map": type_map,
        "env_mat": {**cutoffs, "protection": options["env_protection"], "use_exp_switch": False},
        "embeddings": embeddings,
        "@variables": {"davg": davg, "dstd": dstd},
    }


def stored_tables(tables: Sequence[tuple[np.ndarray, np.ndarray]]) -> Tree:
    """A node that only gradlib has, for the knots and the rows [rows, 6, M] of a compressed graph's tables."""
    named = ({f"knots_{i}": knots, f"rows_{i}": rows} for i, (knots, rows) in enumerate(tables))
    return {"@variables": {key: array for each in named for key, array in each.items()}}


def add_type_embedding(node: Tree, layers: list[Tree], strip: list[Tree] | None) -> None:
    embedding, node["ntypes"] = embedding_network(layers), len(node["type_map"])
    if strip is not None:
        node["embeddings_strip"] = collection([embedding_network(strip)], 0, node["ntypes"])
    node["type_embedding"] = {
        "@class": "TypeEmbedNet",
        "@version": 2,
        **{key: node[key] for key in ("ntypes", "type_map", "trainable", "use_econf_tebd")},
        **{key: embedding[key] for key in NETWORK_OPTIONS},
        "padding": True,
        "use_tebd_bias": embedding["bias"],
        "embedding": embedding,
    }


def add_attention(node: Tree, layers: list[dict[str, np.ndarray]], degree_gains: Any) -> None:
    """Completes se_atten. Each layer has the arrays `in_w`, `in_b`, `out_w`, `out_b`, `norm_w` and `norm_b`."""
    shared = {key: node.get(key) for key in ("scaling_factor", "normalize", "temperature", "precision")}
    shared |= {"nnei": int(np.sum(node["sel"])), "embed_dim": (node["neuron"] or [None])[-1]}
    shared |= {"hidden_dim": node.get("attn"), "dotr": node.get("attn_dotr"), "do_mask": node.get("attn_mask")}
    norm = {key: node.get(key) for key in ("trainable_ln", "ln_eps")}

    def whole_layer(arrays: dict[str, np.ndarray]) -> Tree:
        maps = {f"{n}_proj": layer(arrays[f"{n}_w"], arrays[f"{n}_b"], None, "none", False) for n in ("in", "out")}
        own = {"num_heads": 1, "bias": True, "smooth": node.get("smooth_type_embedding", True)}
        last = {"@class": "LayerNorm", "@version": 1, "eps": norm["ln_eps"], "trainable": norm["trainable_ln"]}
        last |= {"precision": node["precision"], "@variables": {"w": arrays["norm_w"], "b": arrays["norm_b"]}}
        return shared | norm | {"attention_layer": shared | own | maps, "attn_layer_norm": last}

    header = {"@class": "NeighborGatedAttention", "@version": 1, "layer_num": len(layers)}
    node["attention_layers"] = header | shared | norm | {"attention_layers": list(map(whole_layer, layers))}
    if degree_gains is not None and len(degree_gains):
        node |= {"@version": 4, "lmax": len(degree_gains) + 1}
        node["@variables"]["degree_gain_raw"] = degree_gains


def hybrid(parts: list[Tree]) -> Tree:
    return {"@class": "Descriptor", "type": "hybrid", "@version": 1, "list": parts}


def fitting(options: Tree, type_map: list[str], nets: Tree, variables: Tree) -> Tree:
    """`variables` has bias_atom_e, and the statistics of fparam and aparam if the nets take those.

    `options` may have a `type`, which is "ener" by default.
    """
    unused = ("case_embd", "fparam_avg", "fparam_inv_std", "aparam_avg", "aparam_inv_std")
    arrays: Tree = {**dict.fromkeys(unused), **variables}
    sizes = {f"numb_{n}": 0 if arrays[f"{n}_avg"] is None else arrays[f"{n}_avg"].size for n in ("fparam", "aparam")}
    first, kind = nets["networks"][0], options.get("type", "ener")
    own = {key: plain(options.get(key, default)) for key, default in FITTING_OPTIONS[kind].items()}
    if kind == "ener":
        own |= {"var_name": "energy", "dim_out": 1}
    else:
        width = first["out_dim"] if own.get("fit_diag", True) else math.isqrt(first["out_dim"])
        own |= {"var_name": kind, "rcond": None, "embedding_width": width}
    if kind == "dipole":
        own |= {key: options.get(key, True) for key in ("r_differentiable", "c_differentiable")}
    if kind == "polar":
        scale = np.full(len(type_map), own.pop("scale"), np.float64)[:, None]
        arrays = {"scale": scale, "constant_matrix": np.zeros(len(type_map)), **arrays}
    return {
        "@class": "Fitting",
        "type": kind,
        "@version": 5 if kind == "polar" else 4,
        **own,
        **{key: first[key] for key in NETWORK_OPTIONS},
        **sizes,
        "ntypes": len(type_map),
        "type_map": type_map,
        "dim_descrpt": first["in_dim"] - sum(sizes.values()),
        "dim_case_embd": 0,
        "mixed_types": nets["ndim"] == 0,
        "exclude_types": [],
        "tot_ener_zero": False,
        "use_aparam_as_mask": False,
        "trainable": [True] * len(first["layers"]),
        "layer_name": None,
        "spin": None,
        "nets": nets,
        "@variables": arrays,
    }


def model(
    descriptor: Tree,
    fitting: Tree,
    out_bias: np.ndarray,
    atom_exclude_types: Sequence[int] = (),
    pair_exclude_types: Sequence[Sequence[int]] = (),
) -> Tree:
    return {
        "@class": "Model",
        "type": "standard",
        "@version": 2,
        "type_map": fitting["type_map"],
        "atom_exclude_types": list(atom_exclude_types),
        "pair_exclude_types": list(pair_exclude_types),
        "rcond": None,
        "preset_out_bias": None,
        "descriptor": descriptor,
        "fitting": {**fitting, "exclude_types": list(atom_exclude_types)},
        "@variables": {"out_bias": out_bias, "out_std": np.ones_like(out_bias)},
    }


def zbl(standard: Tree, switch: Tree, start: float, step: float, rows: np.ndarray, sel: int) -> Tree:
    """Adds a short-range table to a `standard` model. The table's `rows` are [types, types, rows, 4]."""
    types, count, rcut = len(rows), rows.shape[2], standard["descriptor"]["rcut"]
    values = np.concatenate([rows[..., 3], rows[:, :, -1:].sum(-1)], axis=-1)[np.triu_indices(types)]
    text = np.vstack([start + step * np.arange(count + 1), values]).T
    table = {"@class": "PairTab", "@version": 1, "rmin": start, "rmax": start + step * count, "hh": step}
    table |= {"ntypes": types, "rcut": rcut, "nspline": count}
    table["@variables"] = {"vdata": text, "tab_info": np.array([start, step, count, types]), "tab_data": rows.ravel()}
    whole = {key: value for key, value in standard.items() if key not in ("descriptor", "fitting")}
    bare: Tree = whole | {"atom_exclude_types": [], "pair_exclude_types": [], "preset_out_bias": None}
    bare["@variables"] = {"out_bias": np.zeros((1, types, 1)), "out_std": np.ones((1, types, 1))}
    parts = [standard | bare, bare | {"type": "pairtab", "tab": table, "rcut": rcut, "sel": sel}]
    parts[0]["fitting"] = standard["fitting"] | {"exclude_types": []}
    return whole | {"type": "zbl", "models": parts, "weights": "mean", **switch}


def without_zbl(model: Tree) -> Tree:
    """The inverse of `zbl`. A model without a short-range table is returned as it is."""
    return model["models"][0] | {key: model.get(key) for key in SHARED_WITH_ZBL} if "models" in model else model


def _section(node: Tree, keys: Sequence[str]) -> Tree:
    return {key: node[key] for key in keys if node.get(key) is not None}


def _descriptor_input(node: Tree) -> Tree:
    if (schema := schemas.named(node["type"])) is None:
        return {"type": "hybrid", "list": [_descriptor_input(part) for part in node["list"]]}
    section = _section(node, (*schema.options, *NETWORK_OPTIONS, "lmax"))
    if schema.mixed and schema.is_embedded:
        section |= {"sel": int(np.sum(node["sel"])), **_section(node["type_embedding"], ["use_tebd_bias"])}
    return {"type": schema.input_name, **section}


def training_input(whole: Tree) -> Tree:
    """The `model_def_script`, which `dp convert-backend` needs, worked out from the model's node."""
    model = without_zbl(whole)
    keys = ("type", "numb_fparam", "numb_aparam", *FITTING_OPTIONS[model["fitting"]["type"]], *NETWORK_OPTIONS)
    net = {key: model["fitting"][key] for key in keys if key in model["fitting"]}
    if "scale" in keys:
        net["scale"] = np.ravel(model["fitting"]["@variables"]["scale"]).tolist()
    return plain(
        {
            **({"use_srtab": "table.txt", **_section(whole, ZBL_OPTIONS)} if "models" in whole else {}),
            **_section(model, ("type_map", "atom_exclude_types", "pair_exclude_types")),
            "descriptor": _descriptor_input(model["descriptor"]),
            "fitting_net": net,
        }
    )


def top_level(model: Tree, backend: str, min_distance: Any, rules: str = "") -> Tree:
    """The tree of a whole file. `rules` names the backend whose results to give, where the backends differ."""
    tree = {"software": "deepmd-kit", "backend": backend, "model": model, "model_def_script": training_input(model)}
    if min_distance is not None and 0 < float(min_distance) < np.inf:  # -1 stands for unknown
        tree["@variables"] = {"min_nbor_dist": np.array(min_distance, np.float64)}
    if rules:
        tree["gradlib"] = {"format_version": 1 if rules == "tensorflow" else 3, "rules": rules}
    return tree
