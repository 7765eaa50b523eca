"""The tree of a model file, with the random weights that DeePMD-kit would start from."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gradlib.atomistic._model.descriptors.base import read_descriptor
from gradlib.atomistic._training.config import Config, Part
from gradlib.atomistic.formats import nodes
from gradlib.atomistic.formats.tree import Tree
from gradlib.atomistic.formats.typed_nodes import Node


class Slots(NamedTuple):
    """What one descriptor takes from the data."""

    sel: list[int]
    mean: np.ndarray
    """[types, 4]"""
    deviation: np.ndarray


class FromData(NamedTuple):
    """All that a model takes from the data."""

    slots: list[Slots]
    offsets: np.ndarray
    scaling: dict[str, np.ndarray]
    """`fparam_avg`, `fparam_inv_std` and the same of aparam, for those that the model takes."""
    min_distance: float | None


def initial_tree(config: Config, type_map: list[str], data: FromData, rng: np.random.Generator) -> Tree:
    types = len(type_map)
    parts = [_descriptor(part, slots, type_map, rng) for part, slots in zip(config.parts, data.slots)]
    sizes = [read_descriptor(Node(node, part.options.path), types).size for node, part in zip(parts, config.parts)]
    inputs = sum(sizes) + config.fitting.integer("numb_fparam") + config.fitting.integer("numb_aparam")
    ndim = 0 if any(part.schema.mixed for part in config.parts) else 1
    last_width = [inputs, *config.fitting.items("neuron")][-1]
    networks = [
        nodes.fitting_network([*_layers(config.fitting, inputs, rng), _layer(last_width, 1, "none", rng, skip=False)])
        for _ in range(types**ndim)
    ]
    variables: dict[str, Any] = {"bias_atom_e": np.zeros((types, 1)), **data.scaling}
    model = nodes.model(
        nodes.hybrid(parts) if config.is_hybrid else parts[0],
        nodes.fitting(config.fitting.entries, type_map, nodes.collection(networks, ndim, types), variables),
        data.offsets.reshape(1, types, 1),
        config.model.items("atom_exclude_types"),
        config.model.items("pair_exclude_types"),
    )
    return nodes.top_level(model, "gradlib", data.min_distance)


def _descriptor(part: Part, slots: Slots, type_map: list[str], rng: np.random.Generator) -> Tree:
    schema, options, types = part.schema, part.options, len(type_map)
    ndim, columns = schema.key_types(options.entries), schema.columns
    networks = [nodes.embedding_network(_layers(options, 1, rng)) for _ in range(types**ndim)]
    mean = np.zeros_like(slots.mean) if options.flag("set_davg_zero") else slots.mean
    davg, dstd = (np.repeat(values[:, None, :columns], sum(slots.sel), axis=1) for values in (mean, slots.deviation))
    entries = options.entries | {"sel": slots.sel}
    node = nodes.descriptor(schema, entries, type_map, nodes.collection(networks, ndim, types), davg, dstd)
    if schema.mixed:
        width = options.integer("tebd_dim", minimum=1)
        embedding = _layer(types, width, "Linear", rng, bias=options.flag("use_tebd_bias"))
        strip = nodes.embedding_network(
            _layers(options, width * (1 if options.flag("type_one_side", False) else 2), rng)
        )
        nodes.add_type_embedding(node, nodes.embedding_network([embedding]), nodes.collection([strip], 0, types))
    return node


def _layers(options: Node, inputs: int, rng: np.random.Generator) -> list[Tree]:
    activation, timestep = options.text("activation_function"), options.flag("resnet_dt")
    return [
        _layer(before, after, activation, rng, timestep=timestep and after in (before, 2 * before))
        for before, after in itertools.pairwise([inputs, *options.items("neuron")])
    ]


def _layer(
    inputs: int,
    outputs: int,
    activation: str,
    rng: np.random.Generator,
    *,
    skip: bool = True,
    bias: bool = True,
    timestep: bool = False,
) -> Tree:
    w = rng.normal(0, (inputs + outputs) ** -0.5, (inputs, outputs))
    b = rng.normal(0, 1, outputs) if bias else None
    return nodes.layer(w, b, rng.normal(0.1, 0.001, outputs) if timestep else None, activation, skip)
