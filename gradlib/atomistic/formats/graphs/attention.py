"""Reads se_atten from a graph. Its options are found by trying which ones give the graph's own features."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.graphs.descriptors import Embedding, Part, Subgraph, not_understood, symmetric_features
from gradlib.atomistic.formats.graphs.interpreter import ADDITIONS, softmax, standardised
from gradlib.atomistic.formats.graphs.layers import Network
from gradlib.atomistic.formats.graphs.sample_run import mismatch

_SCORE_SHIFT = 20
_ATOMS_FOR_OPTIONS = 3


class _Options(NamedTuple):
    smooth_type_embedding: bool
    attn_dotr: bool
    attn_mask: bool


class _Weights(NamedTuple):
    net: Embedding
    gates: np.ndarray | None
    """[types + 1, types + 1, M], in strip mode."""
    allowed: np.ndarray
    """[types, types + 1]: whether such a pair is not excluded."""
    layers: list[dict[str, np.ndarray]]
    ln_eps: float
    switch_start: float


def read_mixed(subgraph: Subgraph, type_embedding: Network | None, others: list[Network]) -> Part:
    """Reads a descriptor that mixes types. `others` are the networks that depend on no descriptor."""
    if type_embedding is None or subgraph.type_vectors is None or not subgraph.nets:
        raise mismatch("se_atten")
    (net, *linear), types, axes = subgraph.nets, len(subgraph.type_map), subgraph.axis_neuron()
    gates, gate, allowed = None, None, np.ones((types, types + 1), bool)
    for step in subgraph.graph_nodes():
        if step.op == "GatherV2" and not subgraph.sample.sources[looked_up := subgraph.sample.graph.inputs(step)[0]]:
            values, origin = subgraph.sample.values[looked_up], subgraph.sample.graph.origin(looked_up)
            if values.shape == (allowed.size,):
                allowed = values.reshape(allowed.shape) != 0
            elif values.shape == ((types + 1) ** 2, net.shape[1]):
                gates = values.reshape(types + 1, types + 1, -1)
                gate = next((network for network in others if network.output is origin), None)
    if gate is not None:
        vectors = np.pad(subgraph.type_vectors, ((0, 1), (0, 0)))
        gates = gate(np.concatenate(np.broadcast_arrays(vectors[None], vectors[:, None]), axis=-1))
    if not (allowed[:, :types] == allowed[:, :types].T).all():
        raise ValueError("the graph's exclude_types is not symmetric")
    weights = _Weights(net, gates, allowed, _layers(subgraph, linear), _ln_eps(subgraph), _switch_start(subgraph))

    few = subgraph.sample.selected[:_ATOMS_FOR_OPTIONS][-1] + 1
    choices = itertools.starmap(_Options, itertools.product([False, True], repeat=3))
    features = ((o, symmetric_features(_moments(subgraph, weights, o, few), axes)) for o in choices)
    options = next((o for o, ours in features if subgraph.scale_of(ours, 2)), None)
    if options is None:
        raise mismatch("descriptor")
    width = subgraph.type_vectors.shape[1]
    entries = options._asdict() | {
        "sel": [sum(subgraph.neighbor_op.sel)],
        "exclude_types": np.argwhere(np.triu(~allowed[:, :types])).tolist(),
        "axis_neuron": axes,
        "tebd_dim": width,
        "tebd_input_mode": "concat" if gates is None else "strip",
        "type_one_side": net.shape[0] == 1 + width,
        "use_tebd_bias": type_embedding.layers[0].b is not None,
        "concat_output_tebd": False,
        "attn_layer": len(weights.layers),
        "attn": len(weights.layers[0]["out_w"]) if weights.layers else 128,
        "temperature": 1.0,
        "ln_eps": weights.ln_eps,
    }
    node = subgraph.node("dpa1", entries, [net], 0)
    nodes.add_type_embedding(node, type_embedding.nodes(), None if gate is None else gate.nodes())
    nodes.add_attention(node, weights.layers, None)
    if gates is not None and gate is None:
        node["@variables"]["stored_gates"] = gates[:types]
    if options.smooth_type_embedding:
        node["graph_switch"] = weights.switch_start
    return subgraph.part_with_directions(node, _moments(subgraph, weights, options, types), axes)


def _layers(subgraph: Subgraph, linear: list[Network]) -> list[dict[str, Any]]:
    """The attention layers. Each has four linear maps (queries, keys, values, output) and a layer normalisation."""
    graph = subgraph.sample.graph
    used = (graph.origin(each) for node in subgraph.graph_nodes() for each in graph.inputs(node))
    constants = list(dict.fromkeys(node for node in used if node.op == "Const"))
    scales, shifts = ([graph.constant(n) for n in constants if n.name.endswith(end)] for end in ("/gamma", "/beta"))
    if unknown := [n for n in linear if not isinstance(n, Network) or len(n.layers) > 1 or n.layers[0].b is None]:
        raise not_understood(unknown[0])
    if len(linear) != 4 * len(scales) or len(shifts) != len(scales):
        raise linear[0].not_understood() if linear else mismatch("attention")
    layers = []
    for i, (scale, shift) in enumerate(zip(scales, shifts)):
        *thirds, out = (network.layers[0] for network in linear[4 * i : 4 * i + 4])
        inward = {f"in_{name}": np.hstack([getattr(layer, name) for layer in thirds]) for name in "wb"}
        layers.append(inward | {"out_w": out.w, "out_b": out.b, "norm_w": scale, "norm_b": shift})
    return layers


def _ln_eps(subgraph: Subgraph) -> float:
    """The epsilon that the layer normalisation adds to the variance."""
    graph = subgraph.sample.graph
    for node in subgraph.graph_nodes():
        if node.op == "FusedBatchNormV3":
            return node.attribute("epsilon").f
        if node.op in ADDITIONS and graph.inputs(node)[0].op == "Mean":
            return subgraph.sample.values[graph.inputs(node)[1]].item()
    return 1e-3


def _switch_start(subgraph: Subgraph) -> float:
    """`rcut_smth` in full precision, from a smooth graph's own switch. The neighbour op has it only in float32."""
    graph, rounded = subgraph.sample.graph, subgraph.neighbor_op.rcut_smth
    products = (node for node in subgraph.graph_nodes() if node.op == "Mul")
    factors = (subgraph.sample.values[graph.inputs(node)[0]] for node in products)
    return next((x.item() for x in factors if x.ndim == 0 and np.float32(x) == rounded), rounded)


def _normalised(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.maximum((x * x).sum(-1, keepdims=True), 1e-12))


def _moments(subgraph: Subgraph, weights: _Weights, options: _Options, atoms: int) -> np.ndarray:
    """The moments of the first `atoms` centres, computed as the graph would with these options."""
    neighbor_op, centres, smooth = subgraph.neighbor_op, np.arange(atoms)[:, None], options.smooth_type_embedding
    rows, types, mean = neighbor_op.rows[:atoms], neighbor_op.types[:atoms], neighbor_op.davg[:atoms, :, :1]
    allowed = weights.allowed[centres, types][..., None]
    left = 1 - weights.switch_start * (rows[..., :1] * neighbor_op.dstd[:atoms, :, :1] + mean)
    switch = allowed * ((1 - left**3).clip(0, 1) if smooth else types[..., None] < len(subgraph.type_map))
    rows = np.where(allowed, rows, mean * smooth)

    assert subgraph.type_vectors is not None
    vectors = np.pad(subgraph.type_vectors, ((0, 1), (0, 0)))
    inputs = np.concatenate([rows[..., :1], *np.broadcast_arrays(vectors[types], vectors[centres])], axis=-1)
    x = weights.net(inputs[..., : weights.net.shape[0]])
    if weights.gates is not None:
        x = x * (1 + weights.gates[centres, types] * (switch if smooth else 1))
    both, directions = switch * switch.swapaxes(1, 2), _normalised(rows[..., 1:])
    factors = both * (directions @ directions.swapaxes(1, 2) if options.attn_dotr else 1)
    factors = factors * (1 - options.attn_mask * np.eye(rows.shape[1]))
    for layer in weights.layers:
        queries, keys, values = map(_normalised, np.split(x @ layer["in_w"] + layer["in_b"], 3, axis=-1))
        scores = queries @ keys.swapaxes(1, 2)
        shares = softmax((scores + _SCORE_SHIFT) * both if smooth else np.where(both > 0, scores, -(2.0**33)))
        x = x + (shares * factors) @ values @ layer["out_w"] + layer["out_b"]
        x = standardised(x, -1, weights.ln_eps) * layer["norm_w"] + layer["norm_b"]
    return rows.swapaxes(1, 2) @ x / rows.shape[1]
