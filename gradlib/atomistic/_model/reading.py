"""From the tree of a DeePMD model file to a `Potential`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from gradlib.atomistic import formats
from gradlib.atomistic._engine.diagnostics import warn
from gradlib.atomistic._model import tables
from gradlib.atomistic._model.descriptors import Descriptor, network_keys
from gradlib.atomistic._model.environment import Settings, TypePairs
from gradlib.atomistic._model.fitting import Fitting, split_exactly
from gradlib.atomistic._model.network import ACTIVATIONS, Layer, Networks
from gradlib.atomistic._model.source import FORMAT_VERSION, Source
from gradlib.atomistic._model.writing import collection_indices, tensorflow_differences
from gradlib.atomistic._potential import Potential
from gradlib.atomistic.formats.typed_nodes import Node, is_integer

MAX_TABLE_ROWS = 2**16
MAX_TABLE_BYTES = 2**31

# A descriptor's `type` in a file: our kind, and its newest @version.
_DESCRIPTORS = {
    "se_e2_a": ("se_e2_a", 3),
    "se_a": ("se_e2_a", 3),
    "se_r": ("se_r", 3),
    "se_e2_r": ("se_r", 3),
    "se_e3": ("se_e3", 3),
    "dpa1": ("se_atten", 4),
    "se_atten": ("se_atten", 4),
    "se_atten_v2": ("se_atten", 4),
    "se_e3_tebd": ("se_e3_tebd", 2),
}


def load(path: str | os.PathLike[str], dtype: DTypeLike | None = None) -> Potential:
    """The DeePMD energy model in a file. The format is recognised by content.

    Args:
        path: a .dp, .yaml, .pth or .pb file. One that `Potential.save` wrote from a tabulated model gives such a model.
        dtype: float32 or float64. The default is the file's; if that is float64 while `jax_enable_x64` is off, the
            model is float32 and a warning says so.

    Raises:
        ValueError: if the file is damaged, or holds something that is not supported. It names the file and the key.
    """
    if dtype is not None:
        _checked_dtype(dtype)
    return from_tree(formats.read_model(path), os.fspath(path), dtype)


def from_tree(tree: dict[str, Any], name: str = "the model", dtype: DTypeLike | None = None) -> Potential:
    """The model in DeePMD's top-level `tree`, with NumPy arrays in place. Errors and warnings call it `name`."""
    wanted = None if dtype is None else _checked_dtype(dtype)
    try:
        root = Node(tree)
        exact = _potential(root)
        stored = _stored_dtype(exact)
        model = _cast(exact, wanted or jax.dtypes.canonicalize_dtype(stored))
        model = _with_saved_tables(model, root.child("gradlib", {}))
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    if wanted is None and model.dtype != stored:
        warn(
            f"{name} holds float64 weights, which are read as float32 because jax_enable_x64 is off; call "
            'jax.config.update("jax_enable_x64", True) first, or pass dtype="float32"'
        )
    if model.source.converted_graph and (differences := tensorflow_differences(model)):
        warn(f"{name} was converted from a TensorFlow graph, which gives other numbers than this file: {differences}")
    return model


def _checked_dtype(dtype: DTypeLike) -> np.dtype:
    if (checked := np.dtype(dtype)) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, but was {checked}")
    if jax.dtypes.canonicalize_dtype(checked) != checked:
        raise ValueError('dtype float64 needs jax_enable_x64: call jax.config.update("jax_enable_x64", True) first')
    return checked


def _potential(root: Node) -> Potential:
    """The model on the host, each array in the dtype that the file gave it."""
    ours = root.child("gradlib", {})
    if ours.entries and ours.integer("format_version", minimum=1) > FORMAT_VERSION:
        ours.refuse("format_version", f"the newest that this gradlib reads is {FORMAT_VERSION}, so upgrade it")
    if ours.text("rules", "") not in ("", "tensorflow"):
        ours.refuse("rules", "only 'tensorflow' is known")
    model = root.child("model")
    if model.text("type") != "standard":
        model.refuse("type", "gradlib evaluates standard energy models")
    model.require_version(2)
    _refuse_if_set(model, "spin")
    type_map = tuple(model.items("type_map"))
    if not type_map or not all(isinstance(symbol, str) for symbol in type_map):
        model.fail("type_map", "a list of names")
    if len(set(type_map)) < len(type_map) or len(type_map) > 1024:
        model.fail("type_map", "a list of up to 1024 different names")
    if model.child("fitting").text("type") != "ener":
        model.child("fitting").refuse("type", "only 'ener' is")
    dropped = _type_pairs(model, "pair_exclude_types", len(type_map))
    common = Settings("", len(type_map), 0, 0, (), dropped=dropped, tensorflow_rules=bool(ours.text("rules", "")))
    parts = tuple(_descriptor(node, common) for node in _part_nodes(model.child("descriptor")))
    fitting = _fitting(model, len(type_map), sum(part.size for part in parts))

    holder = next((n for n in (root.child("@variables", {}), root) if n.get("min_nbor_dist", None) is not None), None)
    closest: Any = np.float64(0 if holder is None else holder.number("min_nbor_dist"))
    return Potential(parts, fitting, closest, None, type_map, Source.of(root.entries))


def _part_nodes(node: Node) -> list[Node]:
    if node.text("type") != "hybrid":
        return [node]
    node.require_version(1)
    return [part for child in node.children("list") for part in _part_nodes(child)]


def _descriptor(node: Node, common: Settings) -> Descriptor:
    settings = _settings(node, common)
    types = settings.type_count
    collection = node.child("embeddings")
    ndim = len(network_keys(settings)[0])
    embedding = _collection(collection, ndim, types, 1, collection_indices(settings))
    if settings.axis_neuron > embedding.outputs:
        node.fail("axis_neuron", f"at most the embedding's width, {embedding.outputs}")

    type_embedding = gate = None
    if settings.mixed:
        node.child("type_embedding").require_version(2)
        _refuse_if_set(node.child("type_embedding"), "use_econf_tebd")
        type_embedding = _networks([node.child("type_embedding").child("embedding")], types)
        inputs = type_embedding.outputs * (1 if settings.kind == "se_atten" and settings.one_side else 2)
        gate = _collection(node.child("embeddings_strip"), 0, types, inputs, [0])
        if gate.outputs != embedding.outputs:
            raise ValueError(f"{node.name('embeddings_strip')} must have {embedding.outputs} outputs, like embeddings")

    mean, deviation = _statistics(node.child("@variables"), settings)
    if settings.kind == "se_atten" and not settings.smooth and mean.any():
        node.refuse(
            "smooth_type_embedding", "with a davg that is not zero, the energy would depend on the atoms' order"
        )
    return Descriptor(embedding, None, type_embedding, gate, mean, deviation, settings)


def _settings(node: Node, common: Settings) -> Settings:
    name = node.text("type")
    if name not in _DESCRIPTORS:
        node.refuse("type", "the descriptors that are: se_e2_a, se_r, se_e3, se_atten (dpa1), se_atten_v2, se_e3_tebd")
    kind, version = _DESCRIPTORS[name]
    node.require_version(version)
    _refuse_if_set(node, "spin", "use_econf_tebd")
    _refuse_if_set(node.child("env_mat", {}), "use_exp_switch")
    if common.tensorflow_rules and kind != "se_e2_a":
        node.refuse("type", "of frozen TensorFlow graphs, only se_e2_a is")
    settings = dataclasses.replace(
        common,
        kind=kind,
        rcut=node.number("rcut"),
        rcut_smth=node.number("rcut_smth"),
        protection=node.number("env_protection", 0.0),
        excluded=_type_pairs(node, "exclude_types", common.type_count),
    )
    if not max(settings.rcut_smth, 0) < settings.rcut:
        node.fail("rcut", f"positive and above rcut_smth, which is {settings.rcut_smth}")
    if settings.protection < 0:
        node.fail("env_protection", "0 or more")

    sel = node.get("sel")
    sel = [sel] if is_integer(sel) else node.items("sel")
    if not all(is_integer(count) and count >= 0 for count in sel) or not sum(sel):
        node.fail("sel", "counts of neighbours, not all zero")
    if not settings.mixed and len(sel) != settings.type_count:
        node.fail("sel", f"one count for each of the {settings.type_count} types")
    changes: dict[str, Any] = {"sel": tuple(map(int, [sum(sel)] if settings.mixed else sel))}

    if kind in ("se_e2_a", "se_atten"):
        changes |= {"axis_neuron": node.integer("axis_neuron", minimum=1), "one_side": node.flag("type_one_side")}
    if settings.mixed:
        if node.integer("attn_layer", 0) > 0:
            node.refuse("attn_layer", "attention layers cannot be tabulated, so it must be 0")
        if node.integer("lmax", 1) > 1:
            node.refuse("lmax", "it must be 1")
        is_v2 = name == "se_atten_v2"
        if not is_v2 and node.text("tebd_input_mode") != "strip":
            node.refuse("tebd_input_mode", "only in 'strip' mode is the embedding's input one number")
        smooth = is_v2 or node.flag("smooth_type_embedding" if kind == "se_atten" else "smooth")
        changes |= {"smooth": smooth, "appends_type": node.flag("concat_output_tebd", True)}
    return dataclasses.replace(settings, **changes)


def _statistics(variables: Node, settings: Settings) -> tuple[Any, Any]:
    shape = settings.type_count, sum(settings.sel), 1 if settings.kind == "se_r" else 4
    mean, deviation = variables.array("davg", shape), variables.array("dstd", shape)
    for key, values in ("davg", mean), ("dstd", deviation):
        if (values != values[:, :1]).any():
            raise ValueError(f"{variables.name(key)} differs between the slots of one type, which is not supported")
    if mean[..., 1:].any():
        raise ValueError(f"{variables.name('davg')} is not zero for the three directions, which is not supported")
    if (deviation <= 0).any():
        raise ValueError(f"{variables.name('dstd')} must be positive, but held {deviation.min()}")
    return mean[:, 0, 0], np.broadcast_to(deviation[:, 0], (settings.type_count, 4))


def _fitting(model: Node, types: int, features: int) -> Fitting:
    node = model.child("fitting")
    node.require_version(4)
    _refuse_if_set(node, "spin", "use_aparam_as_mask", "tot_ener_zero", "dim_case_embd")
    variables = node.child("@variables")
    counts = {name: node.integer(f"numb_{name}", 0) for name in ("fparam", "aparam")}
    statistics: list[Any] = [
        np.stack([variables.array(f"{name}_{key}", (count,)) for key in ("avg", "inv_std")]) if count else None
        for name, count in counts.items()
    ]
    default: Any = None
    if counts["fparam"] and node.get("default_fparam", None) is not None:
        default = _default_fparam(node, counts["fparam"])

    mixed = node.flag("mixed_types")
    inputs = features + sum(counts.values())
    networks = _collection(node.child("nets"), 0 if mixed else 1, types, inputs, range(1 if mixed else types))
    if networks.outputs != 1:
        raise ValueError(f"{node.name('nets')} must have one output, but had {networks.outputs}")

    biases: Any = np.stack(
        [
            variables.array("bias_atom_e", (types,), (types, 1)),
            model.child("@variables").array("out_bias", (types,), (1, types, 1)),
        ]
    )
    vacuum = [entry is not None for entry in node.items("atom_ener", [])]
    vacuum = [any(vacuum)] * types if mixed else (vacuum + [False] * types)[:types]
    silent = model.items("atom_exclude_types", [])
    if not all(is_integer(t) and 0 <= t < types for t in silent):
        model.fail("atom_exclude_types", f"types from 0 to {types - 1}")
    return Fitting(
        networks, biases, statistics[0], statistics[1], default, tuple(vacuum), tuple(t in silent for t in range(types))
    )


def _default_fparam(node: Node, count: int) -> np.ndarray:
    values = node.get("default_fparam")
    values = values.ravel().tolist() if isinstance(values, np.ndarray) else node.items("default_fparam")
    if len(values) != count:
        node.fail("default_fparam", f"{count} numbers")
    return np.array([Node({"default_fparam": value}, node.path).number("default_fparam") for value in values])


def _collection(node: Node, ndim: int, types: int, inputs: int, used: Sequence[int]) -> Networks:
    node.require_version(1)
    entries = node.items("networks", [])
    if all(entry is None for entry in entries):
        raise ValueError(
            f"{node.name('networks')} is null: the file holds no networks, as happens when a compressed TensorFlow "
            "graph is converted. Use the uncompressed graph"
        )
    if node.integer("ndim") != ndim:
        node.fail("ndim", f"{ndim} for this model")
    if len(entries) != types**ndim:
        raise ValueError(f"{node.name('networks')} must have {types**ndim} entries, but had {len(entries)}")
    return _networks(node.children("networks", used), inputs)


def _networks(nodes: list[Node], inputs: int) -> Networks:
    members = [_layers(node, inputs) for node in nodes]
    shapes = [jax.tree.flatten(jax.tree.map(lambda array: str(array.shape), layers)) for layers in members]
    for node, shape in zip(nodes, shapes):
        if shape != shapes[0]:
            raise ValueError(f"{node.path} must have the same layers as {nodes[0].path}, but differed")
    return Networks(jax.tree.map(lambda *arrays: np.stack(arrays), *members))


def _layers(network: Node, inputs: int) -> tuple[Layer, ...]:
    network.require_version(1 if network.get("@class", None) == "FittingNetwork" else 2)
    layers = []
    for node in network.children("layers"):
        node.require_version(2)
        variables = node.child("@variables")
        w: Any = variables.array("w", (inputs, -1))
        outputs = w.shape[1]
        rest: list[Any] = [variables.optional_array(key, (outputs,), (1, outputs)) for key in ("b", "idt")]
        activation = node.text("activation_function", "none").lower()
        activation = {"linear": "none", "gelu_tf": "gelu"}.get(activation, activation)
        if activation not in ACTIVATIONS:
            node.refuse("activation_function", f"those that are: {', '.join(ACTIVATIONS)}")
        skip = node.flag("resnet") and outputs in (inputs, 2 * inputs)
        layers.append(Layer(w, rest[0], rest[1], activation, skip))
        inputs = outputs
    return tuple(layers)


def _type_pairs(node: Node, key: str, types: int) -> TypePairs:
    pairs = node.items(key, [])
    for pair in pairs:
        if (
            not isinstance(pair, list | tuple)
            or len(pair) != 2
            or not all(is_integer(t) and 0 <= t < types for t in pair)
        ):
            node.fail(key, f"pairs of types from 0 to {types - 1}")
    return tuple(sorted({(int(min(pair)), int(max(pair))) for pair in pairs}))


def _refuse_if_set(node: Node, *keys: str) -> None:
    for key in keys:
        value = node.entries.get(key)
        if value is not None and not (isinstance(value, bool | int | np.bool_ | np.integer) and value == 0):
            node.refuse(key, "gradlib does not implement it")


def _stored_dtype(model: Potential) -> np.dtype:
    networks = [model.fitting.networks, *(part.embedding for part in model.parts)]
    return np.result_type(np.float32, *(layer.w.dtype for network in networks for layer in network.layers))


def _cast(model: Potential, dtype: np.dtype) -> Potential:
    """`model` on the device in `dtype`. What the cast takes from the last layer's `b` goes to the exact offsets."""
    fitting = model.fitting
    biases = np.array(fitting.biases, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        if (last := fitting.last_bias) is not None:
            biases[0] += np.where(fitting.relative_to_vacuum, 0, last - last.astype(dtype).astype(np.float64))
        terms: Any = split_exactly(biases, dtype).swapaxes(0, 1)
        model = dataclasses.replace(model, fitting=dataclasses.replace(fitting, biases=terms))
        model = jax.tree.map(lambda array: np.array(array, dtype, order="C"), model)
    if not all(np.isfinite(array).all() for array in jax.tree.leaves((model.parts, model.fitting))):
        raise ValueError(f"some of its numbers are too large for {dtype}")
    return jax.device_put(model)


def _with_saved_tables(model: Potential, ours: Node) -> Potential:
    variables = ours.child("@variables", {})
    if not variables.entries:
        return model
    if not 0 < (min_distance := ours.number("min_distance")) < min(part.settings.rcut for part in model.parts):
        ours.fail("min_distance", "between 0 and rcut")
    distance = jax.device_put(np.array(min_distance, model.dtype))
    parts = []
    for i, part in enumerate(model.parts):
        key = f"knots_{i}"
        knots = variables.array(key, (part.embedding.count, -1)).astype(model.dtype)
        if knots.shape[1] > MAX_TABLE_ROWS or knots.size * part.embedding.outputs * 48 > MAX_TABLE_BYTES:
            variables.fail(key, f"within the limits of {MAX_TABLE_ROWS} rows and {MAX_TABLE_BYTES >> 30} GiB of tables")
        if not ((np.diff(knots) > 0) | (knots[:, 1:] == knots[:, :1])).all() or (knots[:, 0] == knots[:, -1]).any():
            variables.fail(key, f"increasing in {model.dtype}")
        with jax.enable_x64(True):
            part = tables.on_knots(part, knots)
        if not tables.covers(part, distance):
            variables.fail(key, f"knots that cover distances from {min_distance}")
        parts.append(tables.measured(part))
    return dataclasses.replace(model, parts=tuple(parts), min_distance=distance)
