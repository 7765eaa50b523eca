"""The nodes of a .dp file's tree, for the formats that hold a model in some other shape.

They have every key that DeePMD-kit 3.2.0 writes, since it refuses a node with one missing or one too many.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradlib.atomistic.formats import schemas
from gradlib.atomistic.formats.schemas import Schema
from gradlib.atomistic.formats.tree import Tree, plain

NETWORK_OPTIONS = ("neuron", "activation_function", "resnet_dt", "precision")
"""Options that only describe the layers."""

FITTING_OPTIONS: Tree = {"default_fparam": None, "atom_ener": [], "rcond": None}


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


def collection(networks: list[Tree], ndim: int, ntypes: int) -> Tree:
    kind = "fitting_network" if networks[0]["@class"] == "FittingNetwork" else "embedding_network"
    header = {"@class": "NetworkCollection", "@version": 1}
    return {**header, "ndim": ndim, "ntypes": ntypes, "network_type": kind, "networks": networks}


def descriptor(
    schema: Schema, options: Tree, type_map: list[str], embeddings: Tree, davg: np.ndarray, dstd: np.ndarray
) -> Tree:
    """A typed descriptor. `add_type_embedding` completes a mixed one."""
    options = {key: options.get(key, default) for key, default in schema.options.items()} | schema.implied
    cutoffs = {"rcut": options["rcut"], "rcut_smth": options["rcut_smth"]}
    return {
        "@class": "Descriptor",
        "type": schema.name,
        "@version": schema.version,
        **plain(options),
        **{key: embeddings["networks"][0][key] for key in NETWORK_OPTIONS},
        **({"spin": None} if schema.has_spin_key else {}),
        "type_map": type_map,
        "env_mat": {**cutoffs, "protection": options["env_protection"], "use_exp_switch": False},
        "embeddings": embeddings,
        "@variables": {"davg": davg, "dstd": dstd},
    }


def add_type_embedding(node: Tree, embedding: Tree, strip: Tree) -> None:
    node.update(ntypes=len(node["type_map"]), embeddings_strip=strip)
    node["type_embedding"] = {
        "@class": "TypeEmbedNet",
        "@version": 2,
        **{key: node[key] for key in ("ntypes", "type_map", "trainable", "use_econf_tebd")},
        **{key: embedding[key] for key in NETWORK_OPTIONS},
        "padding": True,
        "use_tebd_bias": embedding["bias"],
        "embedding": embedding,
    }
    if "attn_layer" in node:
        shared = ("scaling_factor", "normalize", "temperature", "trainable_ln", "ln_eps", "precision")
        node["attention_layers"] = {
            "@class": "NeighborGatedAttention",
            "@version": 1,
            **{key: node[key] for key in shared},
            "layer_num": 0,
            "nnei": sum(node["sel"]),
            "embed_dim": node["neuron"][-1],
            "hidden_dim": node["attn"],
            "dotr": node["attn_dotr"],
            "do_mask": node["attn_mask"],
            "attention_layers": [],
        }


def hybrid(parts: list[Tree]) -> Tree:
    return {"@class": "Descriptor", "type": "hybrid", "@version": 1, "list": parts}


def fitting(options: Tree, type_map: list[str], nets: Tree, variables: dict[str, np.ndarray | None]) -> Tree:
    """`variables` has bias_atom_e, and the statistics of fparam and aparam if the nets take those."""
    unused = ("case_embd", "fparam_avg", "fparam_inv_std", "aparam_avg", "aparam_inv_std")
    arrays: Tree = {**dict.fromkeys(unused), **variables}
    sizes = {f"numb_{n}": 0 if arrays[f"{n}_avg"] is None else arrays[f"{n}_avg"].size for n in ("fparam", "aparam")}
    first = nets["networks"][0]
    return {
        "@class": "Fitting",
        "type": "ener",
        "@version": 4,
        **{key: plain(options.get(key, default)) for key, default in FITTING_OPTIONS.items()},
        **{key: first[key] for key in NETWORK_OPTIONS},
        **sizes,
        "var_name": "energy",
        "ntypes": len(type_map),
        "type_map": type_map,
        "dim_descrpt": first["in_dim"] - sum(sizes.values()),
        "dim_out": 1,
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


def _section(node: Tree, keys: Sequence[str]) -> Tree:
    return {key: node[key] for key in keys if node.get(key) is not None}


def _descriptor_input(node: Tree) -> Tree:
    if (schema := schemas.named(node["type"])) is None:
        return {"type": "hybrid", "list": [_descriptor_input(part) for part in node["list"]]}
    section = _section(node, (*schema.options, *NETWORK_OPTIONS))
    if schema.mixed:
        section |= {"sel": int(np.sum(node["sel"])), **_section(node["type_embedding"], ["use_tebd_bias"])}
    return {"type": schema.input_name, **section}


def training_input(model: Tree) -> Tree:
    """The `model_def_script`, which `dp convert-backend` needs, worked out from the model's node."""
    keys = ("type", "numb_fparam", "numb_aparam", *FITTING_OPTIONS, *NETWORK_OPTIONS)
    return plain(
        {
            **_section(model, ("type_map", "atom_exclude_types", "pair_exclude_types")),
            "descriptor": _descriptor_input(model["descriptor"]),
            "fitting_net": {key: model["fitting"][key] for key in keys if key in model["fitting"]},
        }
    )


def top_level(model: Tree, backend: str, min_distance: Any) -> Tree:
    """The whole file."""
    tree = {"software": "deepmd-kit", "backend": backend, "model": model, "model_def_script": training_input(model)}
    if min_distance is not None and 0 < float(min_distance) < np.inf:  # -1 stands for unknown
        tree["@variables"] = {"min_nbor_dist": np.array(min_distance, np.float64)}
    return tree
