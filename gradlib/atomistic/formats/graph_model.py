"""Frozen se_e2_a graphs of DeePMD-kit's TensorFlow backend, versions 1 to 3.

Everything is read from the graph itself, as older ones hold no training input and a newer one's need not be true. The
model is accepted only if it gives the graph's own descriptors and energies on a probe with one atom of each type.
"""

import dataclasses
import itertools

import numpy as np

from gradlib.atomistic.formats import limits, nodes, schemas
from gradlib.atomistic.formats.graph_def import Graph, Node
from gradlib.atomistic.formats.graph_layers import Network, apply, find_networks
from gradlib.atomistic.formats.graph_probe import MATRIX_PRODUCTS, Probe, Values
from gradlib.atomistic.formats.tree import Tree, parse_json

Pair = tuple[int, int]

_ENVIRONMENT_OPS = ("ProdEnvMatA", "DescrptSeA")
_TOLERANCE = 1e-6  # a graph may have rounded a constant to float32, such as 1 / sum(sel) or one in gelu
# The start of an op's name, or of a node's -> the feature that it belongs to.
_UNSUPPORTED = {
    "TabulateFusion": "a compressed graph holds no networks (use the graph from before `dp compress`)",
    "modifier_attr/": "a modifier such as dipole_charge is not supported",
    "spin_attr/": "spin is not supported",
    "TabInter": "a short-range table (use_srtab, as for ZBL) is not supported",
    "PairTab": "a short-range table (use_srtab, as for ZBL) is not supported",
    "ProdEnvMatAMix": "of frozen graphs gradlib reads se_e2_a only, and this has the descriptor se_atten",
    "type_embed_net/": "type_embedding is not supported in a frozen graph",
    "ProdEnvMatR": "of frozen graphs gradlib reads se_e2_a only, and this has the descriptor se_e2_r",
    "DescrptSeR": "of frozen graphs gradlib reads se_e2_a only, and this has the descriptor se_e2_r",
    "ProdForceNorot": "the graph is from before DeePMD-kit 1.0",
}


def _refuse_other_models(graph: Graph) -> None:
    if (kind := graph.text("model_attr/model_type")) not in ("ener", None):
        raise ValueError(f"model type = {kind!r} is not supported")
    script = parse_json(graph.text("train_attr/training_script") or "{}").get("model", {})
    if (kind := script.get("descriptor", {}).get("type", "se_e2_a")) not in ("se_e2_a", "se_a"):
        raise ValueError(f"of frozen graphs gradlib reads se_e2_a only, and this has the descriptor {kind}")
    labels = {label for node in graph.nodes.values() for label in (node.op, node.name.partition("/")[0] + "/")}
    for start, cause in _UNSUPPORTED.items():
        if any(label.startswith(start) for label in labels):
            raise ValueError(cause)


def _origin(graph: Graph, node: Node) -> Node:
    """The node whose values `node` merely passes on."""
    return graph.ancestors(node, lambda n: graph.inputs(n)[:1] if n.op in ("Identity", "Reshape") else [])[0]


@dataclasses.dataclass(frozen=True)
class _Environment:
    node: Node
    sel: list[int]
    davg: np.ndarray
    dstd: np.ndarray

    @classmethod
    def of(cls, graph: Graph) -> "_Environment":
        found = [node for node in graph.nodes.values() if node.op in _ENVIRONMENT_OPS]
        if len(found) != 1:
            kind = "hybrid" if found else "not se_e2_a, or the file is damaged or no DeePMD model"
            raise ValueError(f"of frozen graphs gradlib reads se_e2_a only, and this one's descriptor is {kind}")
        sel = list(found[0].attribute("sel_a").list.i)
        origins = [_origin(graph, node) for node in graph.inputs(found[0])]
        plain_inputs = [node.name for node in origins[:5]] == ["t_coord", "t_type", "t_natoms", "t_box", "t_mesh"]
        if not plain_inputs or any(found[0].attribute("sel_r").list.i) or not 0 < len(sel) <= 128 or min(sel) < 0:
            raise ValueError(f"the inputs or attributes of {found[0].name} are not those of se_e2_a")
        davg, dstd = (graph.constant(node).reshape(len(sel), sum(sel), 4) for node in origins[5:])
        return cls(found[0], sel, davg, dstd)

    def block(self, neighbor: int) -> slice:
        return slice(sum(self.sel[:neighbor]), sum(self.sel[: neighbor + 1]))


class _Trial:
    """The graph's values for one atom of each type, with random numbers for the environment matrix."""

    def __init__(self, graph: Graph, environment: _Environment, statistics: dict[str, np.ndarray]) -> None:
        rng, types = np.random.default_rng(0), len(environment.sel)
        self.rows = rng.normal(0.5, 1, environment.davg.shape)
        self.parameters = np.zeros((types, 0))
        given = {"t_natoms": np.array([types, types] + [1] * types), "t_type": np.arange(types)}
        given |= {
            "t_coord": np.zeros(3 * types),
            environment.node.name: self.rows.reshape(1, -1),
        }  # t_coord for its shape
        for name, count in ("fparam", 1), ("aparam", types):
            if f"{name}_avg" in statistics:
                mean, scale = statistics[f"{name}_avg"], statistics[f"{name}_inv_std"]
                raw = mean + rng.normal(size=(count, mean.size)) / scale
                given[f"t_{name}"] = raw.ravel()
                self.parameters = np.hstack(
                    [self.parameters, np.broadcast_to((raw - mean) * scale, (types, mean.size))]
                )
        inputs = {graph[name]: value for name, value in given.items()}
        self.ordered = graph.ancestors(graph["o_energy"], lambda node: [] if node in inputs else graph.inputs(node))
        self.computed = [node for node in self.ordered if node not in inputs]
        # Enough for embedding nets of a few hundred outputs.
        self._probe = Probe(graph, min(2**22 + 2**11 * self.rows.size, limits.MAX_UNPACKED_BYTES // 8))
        self._output = graph["o_atom_energy"]
        self.values = self._probe.run(self.ordered, inputs)
        self.energies = self.values[self._output].reshape(types)
        self.total = self.values[graph["o_energy"]].reshape(())

    def energies_with(self, replaced: Values) -> np.ndarray:
        return self._probe.run(self.computed, replaced, self.values)[self._output].ravel()

    def input_of(self, network: Network) -> np.ndarray:
        return self.values[network[0].input].reshape(-1, network[0].w.shape[0])


def _split(graph: Graph, trial: _Trial) -> tuple[list[Network], list[Network]]:
    """The embedding nets and the fitting nets: those that come before a product of batches, and the others."""
    before = {node for node in trial.computed if node.op in MATRIX_PRODUCTS[1:]}
    for node in reversed(trial.computed):
        if node in before:
            before.update(graph.inputs(node))
    networks = find_networks(graph, trial.computed)
    return [n for n in networks if n[-1].output in before], [n for n in networks if n[-1].output not in before]


def _not_understood(network: Network) -> ValueError:
    return ValueError(
        f"the layer at {network[0].product.name} is not fed as in a plain se_e2_a model: the graph has an activation "
        "function, a skip connection or a descriptor that gradlib does not know"
    )


def _assign_embeddings(networks: list[Network], environment: _Environment, trial: _Trial) -> dict[Pair, Network]:
    """The network of each (centre, neighbour) type that has one, told by the slots that reach its input."""
    types = range(len(environment.sel))
    blocks = {(a, b): trial.rows[a, environment.block(b), 0] for a in types for b in types if environment.sel[b]}
    assigned = {}
    for network in networks:
        fed = set(trial.input_of(network).ravel().tolist())
        pairs = [pair for pair, radial in blocks.items() if radial[0] in fed]
        if network[0].w.shape[0] != 1 or (not pairs and fed - {0.0}):
            raise _not_understood(network)
        assigned.update(dict.fromkeys(pairs, network))
    if not assigned:
        raise ValueError("the graph has no embedding network")
    return assigned


@dataclasses.dataclass
class _Fitting:
    """An atom's energy is `scale * (network(x) - vacuum(x with a zero descriptor)) + bias`."""

    networks: dict[int, Network]
    vacuum: set[int]
    scale: np.ndarray
    bias: np.ndarray

    @classmethod
    def of(cls, networks: list[Network], trial: _Trial) -> "_Fitting":
        """Found by changing each network's output, and seeing whose energy follows."""
        if wide := [network for network in networks if network[-1].w.shape[1] != 1]:
            raise _not_understood(networks[min(networks.index(wide[0]) + 1, len(networks) - 1)])
        if len(networks) > 2 * len(trial.energies):
            raise _not_understood(networks[-1])
        silent = {network[-1].output: np.zeros_like(trial.values[network[-1].output]) for network in networks}
        bias = trial.energies_with(silent)
        fitting, step = cls({}, set(), np.ones_like(bias), bias), 2.0**60  # so large that the bias rounds away
        for network in networks:
            end = network[-1].output
            response = (trial.energies_with({**silent, end: silent[end] + step}) - bias) / step
            if np.count_nonzero(response) != 1:
                raise ValueError(f"the network that ends at {end.name} does not give the energy of one type of atom")
            centre = int(np.flatnonzero(response)[0])
            if response[centre] < 0:
                fitting.vacuum.add(centre)
            else:
                fitting.networks[centre], fitting.scale[centre] = network, response[centre]
        if len(fitting.networks) != len(bias):
            raise ValueError("the graph lacks a fitting network for some type of atom")
        return fitting

    def nodes(self) -> list[Tree]:
        """The networks in order of type, with `scale` folded into their last layers."""
        result = []
        for centre, (*hidden, last) in sorted(self.networks.items()):
            scale = self.scale[centre].item()
            if last.activation != "none" or last.resnet:
                raise ValueError(f"the fitting net's last layer, at {last.product.name}, is not linear")
            last = dataclasses.replace(last, w=last.w * scale, b=last.b * scale)
            result.append(nodes.fitting_network([layer.node() for layer in (*hidden, last)]))
        return result


def _axis_neuron(embeddings: dict[Pair, Network], fitting: _Fitting, trial: _Trial) -> int:
    width = next(iter(embeddings.values()))[-1].w.shape[1]
    axes, rest = divmod(fitting.networks[0][0].w.shape[0] - trial.parameters.shape[1], width)
    if rest or not 0 < axes <= width:
        raise ValueError("the fitting net's input is not an se_e2_a descriptor: it may be se_e3")
    return axes


def _verify(environment: _Environment, embeddings: dict[Pair, Network], fitting: _Fitting, trial: _Trial) -> None:
    axes = _axis_neuron(embeddings, fitting, trial)
    some = next(iter(embeddings.values()))

    def check(what: str, ours: np.ndarray, theirs: np.ndarray, scale: float) -> None:
        if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= _TOLERANCE * scale:
            raise ValueError(f"the graph's {what} is not that of a plain se_e2_a model with its weights, or not finite")

    for centre, network in fitting.networks.items():
        product = np.zeros((4, some[-1].w.shape[1]))
        for neighbor in range(len(environment.sel)):
            if (centre, neighbor) in embeddings:
                rows = trial.rows[centre, environment.block(neighbor)]
                product += rows.T @ apply(embeddings[centre, neighbor], rows[:, :1]) / sum(environment.sel)
        descriptor = (product.T @ product[:, :axes]).reshape(1, -1)
        theirs = trial.input_of(network)[:, : descriptor.size]
        check("descriptor", descriptor, theirs, np.abs(descriptor).max())
        outputs = [apply(network, np.hstack([d, trial.parameters[[centre]]]))[0] for d in (theirs, 0 * theirs)]
        energy = fitting.scale[centre] * (outputs[0] - (centre in fitting.vacuum) * outputs[1]) + fitting.bias[centre]
        check("atomic energy", energy, trial.energies[[centre]], 1 + np.abs(outputs).max())
    check("total energy", np.asarray(trial.energies.sum()), trial.total, np.abs(trial.energies).sum())


def _same(one: Network, other: Network) -> bool:
    return len(one) == len(other) and all(a.w is b.w and np.array_equal(a.b, b.b) for a, b in zip(one, other))


def _descriptor(environment: _Environment, embeddings: dict[Pair, Network], axes: int, type_map: list[str]) -> Tree:
    sel, types = environment.sel, range(len(environment.sel))
    absent = [(a, b) for a in types for b in types if sel[b] and (a, b) not in embeddings]
    if any((b, a) in embeddings for a, b in absent):
        raise ValueError("the graph's exclude_types is not symmetric")
    # With exclusions each pair gets its own network. An excluded pair's is zero, which drops the whole block of slots
    # in any backend, as the graph does.
    one_side = len(sel) > 1 and not absent and all(_same(net, embeddings[0, b]) for (_, b), net in embeddings.items())
    zero = [
        dataclasses.replace(layer, w=np.zeros_like(layer.w), b=np.zeros_like(layer.b))
        for layer in next(iter(embeddings.values()))
    ]
    networks = [
        nodes.embedding_network([layer.node() for layer in embeddings.get((a, b), zero)])
        for b, a in itertools.product(types, [0] if one_side else types)
    ]
    start, end = (environment.node.attribute(name).f for name in ("rcut_r_smth", "rcut_r"))
    if environment.node.op == "ProdEnvMatA":  # the attributes are float32, and this op subtracts them as such
        end = start + float(np.float32(end - start))
    options = {
        "rcut": end,
        "rcut_smth": start,
        "sel": sel,
        "axis_neuron": axes,
        "type_one_side": one_side,
        "exclude_types": sorted({tuple(sorted(pair)) for pair in absent}),
        "set_davg_zero": not environment.davg.any(),
    }
    collection = nodes.collection(networks, 1 if one_side else 2, len(sel))
    schema = schemas.named("se_e2_a")
    assert schema is not None
    return nodes.descriptor(schema, options, type_map, collection, environment.davg, environment.dstd)


def decode(data: bytes) -> Tree:
    graph = Graph(data)
    _refuse_other_models(graph)
    environment = _Environment.of(graph)
    types = range(len(environment.sel))
    statistics = {
        f"{name}_{ours}": graph.constant(graph[f"fitting_attr/t_{name}_{theirs}"]).ravel()
        for name in ("fparam", "aparam")
        for ours, theirs in (("avg", "avg"), ("inv_std", "istd"))
        if f"t_{name}" in graph.nodes
    }
    with np.errstate(all="ignore"):
        trial = _Trial(graph, environment, statistics)
        embedding_networks, fitting_networks = _split(graph, trial)
        embeddings = _assign_embeddings(embedding_networks, environment, trial)
        fitting = _Fitting.of(fitting_networks, trial)
        _verify(environment, embeddings, fitting, trial)
        nets = nodes.collection(fitting.nodes(), 1, len(types))

    names = (graph.text("model_attr/tmap") or "").split()  # optional in DeePMD-kit, which knows types by number
    type_map = [names[t] if t < len(names) else f"Type_{t}" for t in types]
    atom_ener = [fitting.bias[t].item() if t in fitting.vacuum else None for t in types] if fitting.vacuum else []
    model = nodes.model(
        _descriptor(environment, embeddings, _axis_neuron(embeddings, fitting, trial), type_map),
        nodes.fitting({"atom_ener": atom_ener}, type_map, nets, {**statistics, "bias_atom_e": fitting.bias[:, None]}),
        out_bias=np.zeros((1, len(types), 1)),
    )
    closest = graph.nodes.get("train_attr/min_nbor_dist")
    tree = nodes.top_level(model, "TensorFlow", closest and graph.constant(closest).item())
    return {**tree, "gradlib": {"format_version": 1, "rules": "tensorflow"}}
