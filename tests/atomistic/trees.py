"""Small DeePMD model trees with random weights, and structures to evaluate them on."""

import dataclasses
import itertools

import numpy as np

SYMBOLS = ["O", "H", "C", "N", "S"]
KINDS = ["se_e2_a", "se_r", "se_e3", "dpa1", "se_atten_v2", "se_e3_tebd"]


def model_tree(kind="se_e2_a", *, seed=0, types=2, fitting=None, model=None, dtype="float64", **options):
    """A whole file's tree. `kind` is a descriptor's type, or a list of `(type, options)` for a hybrid.

    `options`, `fitting` and `model` override entries of the descriptor, the fitting net and the model.
    """
    rng = np.random.default_rng(seed)
    listed = [(kind, options)] if isinstance(kind, str) else kind
    parts, sizes = zip(*(_descriptor(rng, name, types, dtype, changes) for name, changes in listed))
    descriptor = {"@class": "Descriptor", "type": "hybrid", "@version": 1, "list": list(parts)}
    mixed = all("tebd_dim" in part for part in parts)
    node = {
        "@class": "Model",
        "type": "standard",
        "@version": 2,
        "type_map": SYMBOLS[:types],
        "atom_exclude_types": [],
        "pair_exclude_types": [],
        "rcond": None,
        "preset_out_bias": None,
        "descriptor": parts[0] if isinstance(kind, str) else descriptor,
        "fitting": _fitting(rng, types, sum(sizes), dtype, {"mixed_types": mixed, **(fitting or {})}),
        "@variables": {"out_bias": rng.normal(size=(1, types, 1)), "out_std": np.full((1, types, 1), 1.5)},
        **(model or {}),
    }
    return {
        "software": "deepmd-kit",
        "version": "3.2.0",
        "time": f"2025-01-01 00:00:{seed % 60:02}",
        "backend": "dpmodel",
        "model": node,
        "@variables": {"min_nbor_dist": np.array(0.7)},
    }


def without_source(model):
    """`model`, with a key that leads to no file's other contents."""
    return dataclasses.replace(model, core=dataclasses.replace(model.core, source_key=np.zeros(4)))


def random_structure(atoms=7, *, seed=0, types=2, edge=3.4):
    """`(positions, types, cell)`: a triclinic cell with no two atoms within 0.9 Å, some of them outside it."""
    rng = np.random.default_rng(seed)
    cell = edge * (np.eye(3) + rng.uniform(-0.15, 0.15, (3, 3)))
    images = np.array(list(itertools.product([-1, 0, 1], repeat=3))) @ cell
    positions = np.empty((0, 3))
    while len(positions) < atoms:
        trial = rng.uniform(size=3) @ cell
        if np.linalg.norm(positions[:, None] + images - trial, axis=-1).min(initial=9) > 0.9:
            positions = np.vstack([positions, trial])
    positions[::3] += rng.integers(-2, 3, (len(positions[::3]), 3)) @ cell
    return positions, rng.permutation(np.arange(atoms) % types), cell


def _descriptor(rng, kind, types, dtype, changes):
    mixed = kind in ("dpa1", "se_atten_v2", "se_e3_tebd")
    node = {
        "@class": "Descriptor",
        "type": kind,
        "@version": 1 if kind == "se_e3_tebd" else 2,
        "rcut": 3.0,
        "rcut_smth": 0.8,
        "sel": [30] if mixed else [18 + 2 * t for t in range(types)],
        "neuron": [2, 4],
        "resnet_dt": False,
        "trainable": True,
        "exclude_types": [],
        "env_protection": 0.0,
        "set_davg_zero": kind == "dpa1",
        "activation_function": "tanh",
        "precision": dtype,
        "type_map": SYMBOLS[:types],
    }
    if kind in ("se_e2_a", "dpa1", "se_atten_v2"):
        node |= {"axis_neuron": 2, "type_one_side": False, "spin": None}
    if kind == "se_r":
        node |= {"type_one_side": True, "spin": None}
    if mixed:
        node |= {"ntypes": types, "tebd_dim": 3, "concat_output_tebd": True, "use_econf_tebd": False}
        node |= {
            "dpa1": {"tebd_input_mode": "strip", "smooth_type_embedding": False, "attn_layer": 0},
            "se_atten_v2": {"attn_layer": 0},
            "se_e3_tebd": {"tebd_input_mode": "strip", "smooth": True},
        }[kind]
    node |= changes

    ndim = 0 if mixed else 1 if node.get("type_one_side") else 2
    shape = node["neuron"], node["activation_function"], node["resnet_dt"], dtype
    of_types = node.get("tebd_dim", 0) * (1 if node.get("type_one_side") else 2)
    inputs = 1 + of_types * (node.get("tebd_input_mode") == "concat")
    node["embeddings"] = _collection([_network(rng, inputs, *shape) for _ in range(types**ndim)], ndim, types)
    if mixed:
        if inputs == 1:
            node["embeddings_strip"] = _collection([_network(rng, of_types, *shape)], 0, types)
        embedding = _network(rng, types, [node["tebd_dim"]], "Linear", False, dtype)
        node["type_embedding"] = {"@class": "TypeEmbedNet", "@version": 2, "embedding": embedding}
    cutoffs = {key: node[key] for key in ("rcut", "rcut_smth")}
    node["env_mat"] = {**cutoffs, "protection": node["env_protection"], "use_exp_switch": False}

    mean, deviation = np.zeros((2, types, int(np.sum(node["sel"])), 4), dtype)
    mean[..., 0] = 0 if node["set_davg_zero"] else rng.uniform(0.05, 0.15, (types, 1))
    deviation[..., :1], deviation[..., 1:] = rng.uniform(0.2, 0.4, (2, types, 1, 1))
    columns = 1 if kind == "se_r" else 4
    node["@variables"] = {"davg": mean[..., :columns], "dstd": deviation[..., :columns]}
    appended = node["tebd_dim"] if node.get("concat_output_tebd") else 0
    return node, node["neuron"][-1] * node.get("axis_neuron", 1) + appended


def _fitting(rng, types, features, dtype, changes):
    node = {
        "@class": "Fitting",
        "@version": 4,
        "type": "ener",
        "var_name": "energy",
        "ntypes": types,
        "dim_descrpt": features,
        "dim_out": 1,
        "neuron": [5, 5],
        "resnet_dt": False,
        "numb_fparam": 0,
        "numb_aparam": 0,
        "dim_case_embd": 0,
        "default_fparam": None,
        "rcond": None,
        "activation_function": "tanh",
        "precision": dtype,
        "exclude_types": [],
        "type_map": SYMBOLS[:types],
        "tot_ener_zero": False,
        "trainable": True,
        "layer_name": None,
        "use_aparam_as_mask": False,
        "spin": None,
        "atom_ener": [],
        **changes,
    }
    inputs = features + node["numb_fparam"] + node["numb_aparam"]
    networks = []
    for _ in range(1 if node["mixed_types"] else types):
        network = _network(rng, inputs, node["neuron"], node["activation_function"], node["resnet_dt"], dtype)
        network["layers"].append(_layer(rng, node["neuron"][-1], 1, "none", False, dtype) | {"resnet": False})
        network["layers"][0]["@variables"]["w"] *= 3
        network |= {"@class": "FittingNetwork", "@version": 1, "out_dim": 1, "bias_out": True}
        del network["bias"]
        networks.append(network)
    node["nets"] = _collection(networks, 0 if node["mixed_types"] else 1, types, "fitting_network")
    node["@variables"] = {"bias_atom_e": rng.normal(size=(types, 1)) - 90, "case_embd": None}
    for name, key in itertools.product(["fparam", "aparam"], ["avg", "inv_std"]):
        count = node[f"numb_{name}"]
        node["@variables"][f"{name}_{key}"] = rng.uniform(0.3, 0.6, count).astype(dtype) if count else None
    return node


def _collection(networks, ndim, types, kind="embedding_network"):
    header = {"@class": "NetworkCollection", "@version": 1}
    return {**header, "ndim": ndim, "ntypes": types, "network_type": kind, "networks": networks}


def _network(rng, inputs, neuron, activation, timestep, dtype):
    return {
        "@class": "EmbeddingNetwork",
        "@version": 2,
        "in_dim": inputs,
        "neuron": list(neuron),
        "activation_function": activation,
        "resnet_dt": timestep,
        "bias": True,
        "precision": dtype,
        "layers": [_layer(rng, *pair, activation, timestep, dtype) for pair in itertools.pairwise([inputs, *neuron])],
    }


def _layer(rng, inputs, outputs, activation, timestep, dtype):
    return {
        "@class": "Layer",
        "@version": 2,
        "bias": True,
        "use_timestep": timestep,
        "activation_function": activation,
        "resnet": True,
        "precision": dtype,
        "trainable": True,
        "@variables": {
            "w": (rng.normal(size=(inputs, outputs)) / np.sqrt(inputs + outputs)).astype(dtype),
            "b": (0.5 * rng.normal(size=outputs)).astype(dtype),
            "idt": rng.uniform(0.5, 1.5, outputs).astype(dtype) if timestep else None,
        },
    }
