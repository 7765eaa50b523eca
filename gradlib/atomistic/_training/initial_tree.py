"""The tree of a model file, with the random weights that DeePMD-kit would start from."""

from typing import Any, NamedTuple

import numpy as np

from gradlib.atomistic._model import tensor_nodes
from gradlib.atomistic._model.descriptors.base import Context, Statistics, class_of, read_descriptor
from gradlib.atomistic._model.network_nodes import random_layer, random_layers
from gradlib.atomistic._training.config import ModelConfig
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node, is_integer
from gradlib.atomistic.formats.short_range_table import read_short_range_table


class DataStatistics(NamedTuple):
    """Everything that a new model takes from the data."""

    neighbors: list[Statistics]
    offsets: np.ndarray
    scaling: dict[str, np.ndarray]
    """`fparam_avg`, `fparam_inv_std` and the same for aparam, if the model has such inputs."""
    min_distance: float | None


def initial_tree(
    config: ModelConfig, type_map: list[str], data: DataStatistics, rng: np.random.Generator, rules: str = ""
) -> Tree:
    types = len(type_map)
    parts = [
        class_of(part.schema).random_node(part.schema, part.options, type_map, own, rng)
        for part, own in zip(config.parts, data.neighbors)
    ]
    read = [
        read_descriptor(Node(node, part.options.path), Context(types, rules=rules))
        for node, part in zip(parts, config.parts)
    ]
    inputs = (
        sum(part.size for part in read) + config.fitting.integer("numb_fparam") + config.fitting.integer("numb_aparam")
    )
    outputs, excluded = tensor_nodes.output_count(read, config.fitting), config.excluded_types(types)
    if config.kind != "energy" and set(range(types)) <= {t for t in excluded if is_integer(t)}:
        config.model.refuse("atom_exclude_types", "it leaves no type with a value")
    ndim = 0 if any(part.schema.mixed for part in config.parts) else 1
    last_width = [inputs, *config.fitting.items("neuron")][-1]
    networks = [
        nodes.fitting_network(
            [*random_layers(config.fitting, inputs, rng), random_layer(last_width, outputs, "none", rng, skip=False)]
        )
        for _ in range(types**ndim)
    ]
    variables: dict[str, Any] = {"bias_atom_e": np.zeros((types, outputs)), **data.scaling}
    options, out_bias = config.fitting.entries, data.offsets.reshape(1, types, 1)
    if config.kind != "energy":
        options, out_bias = options | {"scale": config.scale(types)}, tensor_nodes.out_bias(config.kind, data.offsets)
    model = nodes.model(
        nodes.hybrid(parts) if config.is_hybrid else parts[0],
        nodes.fitting(options, type_map, nodes.collection(networks, ndim, types), variables),
        out_bias,
        excluded,
        config.model.items("pair_exclude_types"),
    )
    if (path := config.model.text("use_srtab", "")) != "":
        settings, switch = read[0].settings, {key: config.model.number(key) for key in nodes.ZBL_OPTIONS}
        if config.is_hybrid:
            config.model.refuse("use_srtab", "beside a pair table the descriptor cannot be a hybrid")
        model = nodes.zbl(model, switch, *read_short_range_table(path, types, settings.rcut), settings.slot_count)
    tree = nodes.top_level(model, "gradlib", data.min_distance, rules)
    return tree | {"model_def_script": tree["model_def_script"] | ({"use_srtab": path} if path else {})}
