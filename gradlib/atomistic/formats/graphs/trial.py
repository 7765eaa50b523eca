"""A graph run on one atom of each type, with made-up numbers in place of what its ops for neighbours would find."""

import dataclasses

import numpy as np

from gradlib.atomistic.formats import limits
from gradlib.atomistic.formats.graphs.graph_def import Graph, Node
from gradlib.atomistic.formats.graphs.probe import Probe, Values

_OPS = {"ProdEnvMatA": 4, "DescrptSeA": 4, "ProdEnvMatAMix": 4, "ProdEnvMatR": 1, "DescrptSeR": 1}  # and their columns
_TOLERANCE = 1e-6  # a graph may have rounded a constant to float32, such as 1 / sum(sel) or one in gelu
_MOST_TYPES = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Environment:
    """The op for neighbours of one descriptor, and the numbers that stand for its outputs."""

    node: Node
    sel: list[int]
    rcut: float
    rcut_smth: float
    davg: np.ndarray
    """[types, slots, columns]"""
    dstd: np.ndarray
    rows: np.ndarray
    """Shaped like those."""
    types: np.ndarray
    """[types, slots], of the neighbours. Where types are mixed, padding has the one past the last."""
    slot_counts: set[int]
    """What sums may be divided by: a graph whose `sel` was changed after training keeps the old number."""

    @property
    def is_mixed(self) -> bool:
        return self.node.op == "ProdEnvMatAMix"

    def block(self, neighbor: int) -> slice:
        return slice(sum(self.sel[:neighbor]), sum(self.sel[: neighbor + 1]))


def _environment(graph: Graph, node: Node, rng: np.random.Generator) -> Environment:
    columns, origins = _OPS[node.op], [graph.origin(each) for each in graph.inputs(node)]
    names = ("sel_a", "rcut_r_smth", "rcut_r") if columns > 1 else ("sel", "rcut_smth", "rcut")
    sel, start, end = list(node.attribute(names[0]).list.i), node.attribute(names[1]).f, node.attribute(names[2]).f
    plain_inputs = [each.name for each in origins[:5]] == ["t_coord", "t_type", "t_natoms", "t_box", "t_mesh"]
    if not plain_inputs or any(node.attribute("sel_r").list.i) or min(sel, default=-1) < 0 or not sum(sel):
        raise ValueError(f"the inputs or attributes of {node.name} are not those of a descriptor")
    davg, dstd = (graph.constant(each).reshape(-1, sum(sel), columns) for each in origins[5:])
    if not 0 < (count := len(davg)) <= _MOST_TYPES or (node.op != "ProdEnvMatAMix" and len(sel) != count):
        raise ValueError(f"{node.name} must have statistics for each type, and up to {_MOST_TYPES} types")
    if node.op.startswith("ProdEnvMat"):  # the attributes are float32, and these ops subtract them as such
        end = start + float(np.float32(end - start))

    rows = rng.normal(0.5, 1, davg.shape)
    if node.op == "ProdEnvMatAMix":
        types = (np.arange(sum(sel)) + np.arange(count)[:, None]) % (count + 1)
        types[:, -1] = count
        rows[..., 0] = (rng.uniform(0.01, 1.2, types.shape) / max(start, 1) - davg[..., 0]) / dstd[..., 0]
        rows = np.where(types[..., None] == count, -davg.astype(np.float64) / dstd, rows)
    else:
        types = np.broadcast_to(np.repeat(np.arange(count), sel), rows.shape[:2])
    original = graph.nodes.get(origins[5].name.rpartition("/")[0] + "/original_sel")
    slot_counts = {sum(sel), int(graph.constant(original).sum()) if original else sum(sel)}
    return Environment(node, sel, end, start, davg, dstd, rows, types, slot_counts)


class Trial:
    """The graph's values, and which descriptors each depends on."""

    def __init__(self, graph: Graph, statistics: dict[str, np.ndarray]) -> None:
        rng = np.random.default_rng(0)
        self.graph = graph
        self.environments = [_environment(graph, node, rng) for node in graph.nodes.values() if node.op in _OPS]
        if len({len(each.davg) for each in self.environments}) != 1:
            raise ValueError("the graph has no descriptor that gradlib knows, or it is damaged or no DeePMD model")
        self.type_count = types = len(self.environments[0].davg)
        self.parameters = np.zeros((types, 0))
        given = {"t_natoms": np.array([types, types] + [1] * types), "t_type": np.arange(types)}
        given["t_coord"] = np.zeros(3 * types)  # for its shape
        for name, count in ("fparam", 1), ("aparam", types):
            if f"{name}_avg" in statistics:
                mean, scale = statistics[f"{name}_avg"], statistics[f"{name}_inv_std"]
                raw = mean + rng.normal(size=(count, mean.size)) / scale
                given[f"t_{name}"] = raw.ravel()
                self.parameters = np.hstack([self.parameters, np.tile((raw - mean) * scale, (types // count, 1))])
        inputs = {graph[name]: value for name, value in given.items()}
        self.sources: dict[Node, set[Environment]] = {node: set() for node in inputs}
        for each in self.environments:
            for suffix, value in ("", each.rows), (":4", each.types), (":5", each.types < types):
                node = graph[each.node.name + suffix]
                inputs[node], self.sources[node] = value.reshape(1, -1), {each}

        ordered = graph.ancestors(graph["o_energy"], lambda node: [] if node in inputs else graph.inputs(node))
        self.computed = [node for node in ordered if node not in inputs]
        for node in self.computed:
            self.sources[node] = set().union(*(self.sources[x] for x in graph.inputs(node) if node.op != "Shape"))
        # Enough for networks of a few hundred outputs, on each slot or pair of slots.
        room = 2**22 + sum(2**10 * each.rows.size * (2 + each.rows.shape[1]) for each in self.environments)
        self._probe = Probe(graph, min(room, limits.MAX_UNPACKED_BYTES // 8))
        self._output = graph["o_atom_energy"]
        self.values = self._probe.run(ordered, inputs)
        self.energies = self.values[self._output].reshape(types)
        self.total = self.values[graph["o_energy"]].reshape(())

    def energies_with(self, replaced: Values) -> np.ndarray:
        return self._probe.run(self.computed, replaced, self.values)[self._output].ravel()

    def nodes_of(self, environment: Environment) -> list[Node]:
        """Those that depend on this descriptor alone, in the order in which the graph was built."""
        return [node for node in self.graph.nodes.values() if self.sources.get(node) == {environment}]


def agree(ours: np.ndarray, theirs: np.ndarray, scale: float | None = None) -> bool:
    scale = np.abs(ours).max() if scale is None else scale
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= _TOLERANCE * scale)


def mismatch(what: str) -> ValueError:
    return ValueError(f"the graph's {what} is not that of any model that gradlib knows with its weights, or not finite")
