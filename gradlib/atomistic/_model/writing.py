"""From a `Model` to the tree of a DeePMD model file."""

import dataclasses
import datetime
from typing import Any

import jax
import numpy as np

from gradlib.atomistic._model import network_nodes, reading, tables, tensor_nodes
from gradlib.atomistic._model.fitting_net import Fitting
from gradlib.atomistic._model.model import Model, without_tables
from gradlib.atomistic._model.source import FORMAT_VERSION, Source, recalled
from gradlib.atomistic._model.tensor_fitting import TensorFitting
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.tree import Tree


def to_tree(model: Model, source: Source | None = None) -> Tree:
    """DeePMD's top-level tree for `model`, with NumPy arrays in place."""
    source, model = source or recalled(model.source_key), jax.tree.map(np.asarray, model)
    ours = _our_entries(model)
    if source.float64_model is not None and model.dtype == np.float32:
        model = _with_unrounded_weights(model, source.float64_model)
    tree = source.tree() or _new_tree(model)
    node: Tree = nodes.without_zbl(tree["model"]) | {"type": "standard"}
    types = len(model.type_map)
    for part, part_node in zip(model.parts, _part_nodes(node["descriptor"]), strict=True):
        part.write(part_node)
    own, shared = np.asarray(model.fitting.biases, np.float64).sum(1)
    own, shared = own[:, None], shared[None, :, None]
    if isinstance(model.fitting, TensorFitting):
        # A file that was converted from a graph lacks some nets and the excluded types, so the node is made anew.
        excluded = np.flatnonzero(model.fitting.atom_exclude_types).tolist()
        node["fitting"] = _new_fitting(model, node["fitting"]) | {"exclude_types": excluded}
        node["atom_exclude_types"] = excluded
        own, shared = model.fitting.output_bias, tensor_nodes.out_bias(model.fitting.kind, shared.ravel())
    node["fitting"]["@variables"]["bias_atom_e"] = np.asarray(own, np.float64)
    # Only DeePMD-kit's TensorFlow backend uses out_std, so any other value than 1 would change a converted graph.
    node["@variables"] |= {"out_bias": shared, "out_std": np.ones_like(shared)}
    _write_fitting(node["fitting"], model.fitting, types)
    _set_precision(node, model.dtype.name)
    whole = node if model.short_range is None else model.short_range.around(node, model.parts[0].settings)

    script = tree.get("model_def_script")
    if not isinstance(script, dict) or not all(isinstance(script.get(k), dict) for k in ("descriptor", "fitting_net")):
        script = tree["model_def_script"] = nodes.training_input(whole)
    script["fitting_net"] |= _fitting_options(model.fitting)
    _set_precision(script, model.dtype.name)
    tree["model"] = whole | {"type": whole["type"] + nodes.ONLY_GRADLIB * ("only" in ours)}
    for key in "min_nbor_dist", "@variables":
        tree.pop(key, None)
    if model.min_nbor_dist > 0:
        tree["@variables"] = {"min_nbor_dist": np.array(model.min_nbor_dist, np.float64)}
    return tree | {"backend": "gradlib", "time": str(datetime.datetime.now(datetime.UTC)), "gradlib": ours}


def source_of(model: Model, tree: Tree, float64_model: Model | None) -> Source:
    """The source of a model that was read from `tree`, as saving would write it. So saving and loading keep its key."""
    written = to_tree(without_tables(model) if model.has_networks else model, Source.of(tree, float64_model))
    return Source.of(written, float64_model)


def _with_unrounded_weights(model: Model, original: Model) -> Model:
    """`model` in float64, with each array that has not changed since loading as its file had it."""
    rounded, exact = (reading.cast(original, np.dtype(dtype)) for dtype in (np.float32, np.float64))
    fields: dict[str, Any] = vars(without_tables(model) if model.has_networks else model) | {"source_key": None}
    bare = Model(**fields)
    model = jax.tree.map(
        lambda now, old, wide: wide if np.array_equal(now, old) else now.astype(float), bare, rounded, exact
    )
    if isinstance(model.fitting, TensorFitting):
        return model
    # The rounding error of the last layer's `b` was moved into the biases, and only one of the two may have changed.
    biases: Any = np.array(model.fitting.biases)
    before, after = (each.fitting.offset_terms(np).sum(0, dtype=float) for each in (bare, model))
    biases[0, -1] += np.where(np.isclose(before, after, rtol=1e-14, atol=0), 0, before - after)
    return dataclasses.replace(model, fitting=dataclasses.replace(model.fitting, biases=biases))


def _our_entries(model: Model) -> Tree:
    """The entries under the key "gradlib". It raises if loading the file would not give this model."""
    if not all(
        np.isfinite(array).all() for array in jax.tree.leaves(without_tables(model) if model.has_networks else model)
    ):
        raise ValueError("cannot save the model: its weights must be finite, but held NaN or infinity")
    ours: Tree = {"format_version": 1}
    if any(part.settings.tensorflow_rules for part in model.parts):
        ours["rules"] = "tensorflow"
    if any(part.settings.unpadded for part in model.parts):
        ours |= {"format_version": FORMAT_VERSION, "rules": "pt-expt"}
    if cause := next(filter(None, (part.beyond_deepmd() for part in model.parts)), ""):
        ours |= {"format_version": FORMAT_VERSION, "only": cause}
    if model.min_distance is None or model.table_tolerance is None:
        return ours
    if not all(tables.follows_networks(part) and tables.covers(part, model.min_distance) for part in model.parts):
        raise ValueError(
            "cannot save the model: a file holds networks and knots, and its tables are not those of its networks. "
            "Change the weights through model.with_parameters, or save model.dense() for the networks alone"
        )
    if model.table_order not in (2, None):
        ours |= {"format_version": max(ours["format_version"], 2), "order": model.table_order}
    if any(part.table is None for part in model.parts):
        ours["format_version"] = FORMAT_VERSION
    knots = {f"knots_{i}": part.table.knots for i, part in enumerate(model.parts) if part.table is not None}
    return ours | {"min_distance": float(model.min_distance), "tol": float(model.table_tolerance), "@variables": knots}


def _new_tree(model: Model) -> Tree:
    """A tree to fill in, for a model whose source is not known."""
    parts = [part.new_node(list(model.type_map)) for part in model.parts]
    node = nodes.model(
        parts[0] if len(parts) == 1 else nodes.hybrid(parts),
        _new_fitting(model, {}),
        np.zeros(0),
        np.flatnonzero(model.fitting.atom_exclude_types).tolist(),
        list(map(list, model.parts[0].settings.pair_exclude_types)),
    )
    return nodes.top_level(node, "gradlib", None)


def _new_fitting(model: Model, options: Tree) -> Tree:
    """A node for `_write_fitting` to fill in. It takes from `options` what the model does not know."""
    type_map, fitting = list(model.type_map), model.fitting
    is_mixed = fitting.networks.count == 1 and (len(type_map) > 1 or any(part.settings.mixed for part in model.parts))
    first = nodes.fitting_network(network_nodes.new_layers(fitting.networks))
    nets = nodes.collection([first], 0 if is_mixed else 1, len(type_map))
    return nodes.fitting(options | _fitting_options(fitting), type_map, nets, _input_statistics(fitting))


def _part_nodes(node: Tree) -> list[Tree]:
    return [part for child in node["list"] for part in _part_nodes(child)] if node["type"] == "hybrid" else [node]


def _write_fitting(node: Tree, fitting: Fitting, types: int) -> None:
    network_nodes.write_collection(node["nets"], fitting.networks, [(t,) for t in range(fitting.networks.count)], types)
    node["@variables"] |= _input_statistics(fitting)
    node |= {"default_fparam": None, **_fitting_options(fitting)}
    node.pop("scale", None)  # a node has it among its arrays


def _input_statistics(fitting: Fitting) -> Tree:
    named = {"fparam": fitting.fparam_statistics, "aparam": fitting.aparam_statistics}
    return {
        f"{name}_{key}": values
        for name, statistics in named.items()
        if statistics is not None
        for key, values in zip(("avg", "inv_std"), statistics)
    }


def _fitting_options(fitting: Fitting) -> Tree:
    """The numbers that both the fitting net's node and its training input hold as options."""
    options = tensor_nodes.options(fitting) if isinstance(fitting, TensorFitting) else {}
    if fitting.fparam_statistics is not None:
        options["default_fparam"] = None if fitting.default_fparam is None else fitting.default_fparam.tolist()
    if any(fitting.has_atom_ener):  # one entry for each type, since DeePMD-kit's backends disagree on a shorter list
        energies = np.asarray(fitting.atom_ener, np.float64).sum(0).tolist()
        options["atom_ener"] = [energy if given else None for energy, given in zip(energies, fitting.has_atom_ener)]
    return options


def _set_precision(node: Any, precision: str) -> None:
    if isinstance(node, dict):
        is_part = "neuron" in node and precision != "float64"  # the training input may have left it at the default
        if is_part or node.get("precision", precision) not in (precision, "default" * (precision == "float64")):
            node["precision"] = precision
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        _set_precision(child, precision)
