"""Networks to and from their nodes in DeePMD's tree."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradlib.atomistic._model.network import ACTIVATIONS, Layer, Networks
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node

Keys = Sequence[tuple[int, ...]]
"""The types that each network of a collection serves."""

_IF_COMPRESSED = (
    "as happens when a compressed TensorFlow graph is converted. Load that graph itself, or the uncompressed graph"
)


def read_collection(node: Node, keys: Keys, types: int, inputs: int) -> Networks:
    node.require_version(1)
    entries, ndim = node.items("networks", []), len(keys[0])
    if all(entry is None for entry in entries):
        raise ValueError(f"{node.name('networks')} is null: the file holds no networks, {_IF_COMPRESSED}")
    if node.integer("ndim") != ndim:
        node.fail("ndim", f"{ndim} for this model")
    if len(entries) != types**ndim:
        raise ValueError(f"{node.name('networks')} must have {types**ndim} entries, but had {len(entries)}")
    if absent := [place for place in _places(keys, types) if entries[place] is None]:
        raise ValueError(f"{node.name('networks')}[{absent[0]}] is missing, {_IF_COMPRESSED}")
    return read_networks(node.children("networks", _places(keys, types)), inputs)


def read_networks(members: list[Node], inputs: int) -> Networks:
    layers = [_read_layers(node, inputs) for node in members]
    shapes = [jax.tree.flatten(jax.tree.map(lambda array: str(array.shape), each)) for each in layers]
    for node, shape in zip(members, shapes):
        if shape != shapes[0]:
            raise ValueError(f"{node.path} must have the same layers as {members[0].path}, but differed")
    return Networks(jax.tree.map(lambda *arrays: np.stack(arrays), *layers))


def new_layers(networks: Networks) -> list[Tree]:
    """The layers of the first network. As in DeePMD-kit, `resnet` is set wherever it does no harm."""
    first: Any = networks[0]
    return [nodes.layer(x.w, x.b, x.idt, x.activation, x.skip or not _can_skip(x.w)) for x in first.layers]


def write_collection(node: Tree, networks: Networks, keys: Keys, types: int) -> None:
    members = {place: member for member, place in enumerate(_places(keys, types))}
    node["networks"] = [written(node["networks"][0], networks, members.get(i)) for i in range(types ** node["ndim"])]


def written(template: Tree, networks: Networks, member: int | None) -> Tree:
    """One member of `networks`, or for None an unused entry, whose weights are zero."""
    node = copy.deepcopy(template)
    for entry, layer, weights in zip(node["layers"], networks.layers, networks.weights, strict=True):
        arrays = {key: np.zeros_like(stack[0]) if member is None else stack[member] for key, stack in weights.items()}
        entry |= {"@variables": {"w": None, "b": None, "idt": None} | arrays, "use_timestep": "idt" in arrays}
        if _can_skip(arrays["w"]):
            entry["resnet"] = layer.skip
    return node


def random_layers(options: Node, inputs: int, rng: np.random.Generator) -> list[Tree]:
    """The hidden layers that a section of a training input asks for, as DeePMD-kit would start them."""
    activation, timestep = options.text("activation_function"), options.flag("resnet_dt")
    return [
        random_layer(before, after, activation, rng, timestep=timestep and after in (before, 2 * before))
        for before, after in itertools.pairwise([inputs, *options.items("neuron")])
    ]


def random_layer(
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


def _places(keys: Keys, types: int) -> list[int]:
    """Where each network is in DeePMD's flat list."""
    return [sum(t * types**i for i, t in enumerate(key)) for key in keys]


def _can_skip(w: Any) -> bool:
    return w.shape[1] in (len(w), 2 * len(w))


def _read_layers(network: Node, inputs: int) -> tuple[Layer, ...]:
    network.require_version(1 if str(network.get("@class", None)) == "FittingNetwork" else 2)
    layers = []
    for node in network.children("layers"):
        node.require_version(2)
        variables = node.child("@variables")
        w: Any = variables.array("w", (inputs, -1))
        inputs = w.shape[1]
        rest: list[Any] = [variables.optional_array(key, (inputs,), (1, inputs)) for key in ("b", "idt")]
        activation = node.text("activation_function", "none").lower()
        activation = {"linear": "none", "gelu_tf": "gelu"}.get(activation, activation)
        if activation not in ACTIVATIONS:
            node.refuse("activation_function", f"those that are: {', '.join(ACTIVATIONS)}")
        layers.append(Layer(w, rest[0], rest[1], activation, node.flag("resnet") and _can_skip(w)))
    return tuple(layers)
