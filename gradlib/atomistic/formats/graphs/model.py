"""Frozen graphs of DeePMD-kit's TensorFlow backend, versions 1 to 3, compressed or not.

Everything is read from the graph itself: old graphs hold no training input, and in newer ones it may be wrong. The
model is accepted only if it gives the graph's own descriptors and values for a sample with one atom of each type.
"""

import numpy as np

from gradlib.atomistic.formats.dp import nodes, schemas
from gradlib.atomistic.formats.dp.tree import Tree, Unsupported, parse_json
from gradlib.atomistic.formats.graphs import compression
from gradlib.atomistic.formats.graphs.attention import read_mixed
from gradlib.atomistic.formats.graphs.descriptors import Embedding, Part, Subgraph, read_typed
from gradlib.atomistic.formats.graphs.fitting import FittingNets, energy_head, tensor_head
from gradlib.atomistic.formats.graphs.graph_def import Graph
from gradlib.atomistic.formats.graphs.layers import Network, find_networks
from gradlib.atomistic.formats.graphs.sample_run import SampleRun, mismatch
from gradlib.atomistic.formats.kinds import KINDS

# A graph is refused if the name of an op or a node starts with one of these.
_UNSUPPORTED = {
    "modifier_attr/": "a modifier such as dipole_charge is not supported",
    "spin_attr/": "spin is not supported",
    **dict.fromkeys(("TabInter", "PairTab"), "in a graph, a short-range table (use_srtab, for ZBL) is not supported"),
    "ProdForceNorot": "the graph is from before DeePMD-kit 1.0",
}


def _fitting_type(graph: Graph) -> str:
    return graph.text("model_attr/model_type") or "ener"


def _refuse_other_models(graph: Graph) -> None:
    if (kind := _fitting_type(graph)) not in KINDS:
        raise Unsupported(f"model type = {kind!r} is not supported")
    script = parse_json(graph.text("train_attr/training_script") or "{}").get("model", {})
    descriptor = script.get("descriptor", {})
    for section in *descriptor.get("list", [descriptor]), script.get("fitting_net", {}) | {"type": None}:
        if (kind := section.get("type")) is not None and schemas.named(kind) is None:
            raise Unsupported(f"descriptor type = {kind!r} is not supported")
        if (activation := str(section.get("activation_function"))).startswith(("silut", "custom_silu")):
            raise Unsupported(f"activation_function = {activation!r} is not supported")
    labels = {label for node in graph.nodes.values() for label in (node.op, node.name.partition("/")[0] + "/")}
    for start, cause in _UNSUPPORTED.items():
        if any(label.startswith(start) for label in labels):
            raise Unsupported(cause)


def _inner_and_fitting_nets(sample: SampleRun) -> tuple[list[Network], list[Network]]:
    """The networks that feed another network, and then the fitting nets. Both are in the graph's own order."""
    graph, networks = sample.graph, find_networks(sample.graph, sample.computed)
    feeding = {network.input for network in networks}
    for node in reversed(sample.computed):
        if node in feeding and node.op != "Shape":
            feeding.update(graph.inputs(node))
    place = {node: i for i, node in enumerate(graph.nodes.values())}
    networks.sort(key=lambda network: place[network.output])
    return [n for n in networks if n.output in feeding], [n for n in networks if n.output not in feeding]


def _parts(
    sample: SampleRun, inner: list[Network], inputs: np.ndarray, type_map: list[str]
) -> tuple[list[Part], np.ndarray]:
    """The descriptors, and the types' vectors [types, width or 0] that follow them in the fitting net's `inputs`."""
    graph, one_hot = sample.graph, np.eye(sample.type_count)
    constant = [network for network in inner if not sample.sources[network.input]]
    fed_types = (n for n in constant if np.array_equal(sample.values[n.input].squeeze(), one_hot.squeeze()))
    type_embedding = next(fed_types, None)
    vectors = None if type_embedding is None else type_embedding(one_hot)
    ops = [node for node in sample.computed if node.op in compression.OPS]
    # DeePMD-kit 1 has a matrix of zeros where a pair is excluded.
    networks = (network for network in inner if network.layers[-1].b is not None or network.layers[-1].w.any())
    nets: list[Embedding] = [*(compression.StoredTable.of(graph, op) for op in ops), *networks]
    parts: list[Part] = []
    for neighbor_op in sample.neighbor_ops:
        own = [net for net in nets if sample.sources[net.input] == {neighbor_op}]
        subgraph = Subgraph(sample, neighbor_op, own, vectors, inputs[:, sum(part.size for part in parts) :], type_map)
        parts.append(read_mixed(subgraph, type_embedding, constant) if neighbor_op.is_mixed else read_typed(subgraph))
    extra = inputs.shape[1] - sum(part.size for part in parts) - sample.parameters.shape[1]
    if extra and (vectors is None or extra != vectors.shape[1]):
        raise mismatch("descriptor")
    return parts, vectors if extra and vectors is not None else one_hot[:, :0]


def decode(data: bytes) -> Tree:
    graph = Graph(data)
    _refuse_other_models(graph)
    try:
        return _tree(graph)
    except ValueError as error:
        if any(node.op in compression.OPS for node in graph.nodes.values()):  # a conversion would lose its tables
            raise Unsupported(error) from error
        raise


def _tree(graph: Graph) -> Tree:
    statistics = {
        f"{name}_{ours}": graph.constant(graph[f"fitting_attr/t_{name}_{theirs}"]).ravel()
        for name in ("fparam", "aparam")
        for ours, theirs in (("avg", "avg"), ("inv_std", "istd"))
        if f"t_{name}" in graph.nodes
    }
    with np.errstate(all="ignore"):
        sample = SampleRun(graph, _fitting_type(graph), statistics)
        names = (graph.text("model_attr/tmap") or "").split()  # optional in DeePMD-kit, which knows types by number
        type_map = [names[t] if t < len(names) else f"Type_{t}" for t in range(sample.type_count)]
        inner, last = _inner_and_fitting_nets(sample)
        fitting = FittingNets.of(last, sample)
        inputs = fitting.inputs()
        sample.end_descriptors_at(network.output for network in last)
        parts, vectors = _parts(sample, inner, inputs, type_map)
        outputs = fitting.outputs(inputs[:, : sum(part.size for part in parts)], vectors)
        is_energy = _fitting_type(graph) == "ener"
        head = energy_head(fitting, *outputs) if is_energy else tensor_head(fitting, outputs[0], parts)

    # A .dp file can have one net for all types only with se_atten. With atom_ener, it would zero the type vector.
    is_shared = "tebd_dim" in parts[-1].node and bool(vectors.size) and not fitting.vacuum
    if is_shared := is_shared and len({*fitting.networks.values()}) == 1 and (head.factors == head.factors[0]).all():
        parts[-1].node["concat_output_tebd"] = True
    nets = fitting.nodes(parts, vectors, head.factors, is_shared)
    model = nodes.model(
        parts[0].node if len(parts) == 1 else nodes.hybrid([part.node for part in parts]),
        nodes.fitting(head.options, type_map, nets, {**statistics, "bias_atom_e": head.bias_atom_e}),
        head.out_bias[None],
        [t for t in range(sample.type_count) if t not in sample.selected],
    )
    closest = graph.nodes.get("train_attr/min_nbor_dist")
    return nodes.top_level(model, "TensorFlow", closest and graph.constant(closest).item(), "tensorflow")
