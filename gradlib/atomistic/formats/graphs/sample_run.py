"""Runs a graph on one atom of each type. Random numbers replace the outputs of its neighbour search."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from gradlib.atomistic.formats import limits
from gradlib.atomistic.formats.graphs.graph_def import Graph, GraphNode
from gradlib.atomistic.formats.graphs.interpreter import Interpreter, Values

_OPS = {"ProdEnvMatA": 4, "DescrptSeA": 4, "ProdEnvMatAMix": 4, "ProdEnvMatR": 1, "DescrptSeR": 1}  # name: columns
_TOLERANCE = 1e-6  # a graph may have rounded a constant to float32, such as 1 / sum(sel) or one in gelu
_MOST_TYPES = 128


@dataclasses.dataclass(frozen=True, eq=False)
class NeighborOp:
    """The op that computes one descriptor's environment matrix, and the numbers that replace its outputs."""

    node: GraphNode
    sel: list[int]
    rcut: float
    rcut_smth: float
    davg: np.ndarray
    """[types, slots, columns]"""
    dstd: np.ndarray
    rows: np.ndarray
    """The environment matrix, [types, slots, columns]."""
    types: np.ndarray
    """The neighbours' types, [types, slots]. If types are mixed, padding has the type after the last one."""
    slot_counts: set[int]
    """The possible divisors of sums over slots. If `sel` was changed after training, the graph keeps the old one."""

    @property
    def is_mixed(self) -> bool:
        return self.node.op == "ProdEnvMatAMix"

    def block(self, neighbor: int) -> slice:
        return slice(sum(self.sel[:neighbor]), sum(self.sel[: neighbor + 1]))


def _neighbor_op(graph: Graph, node: GraphNode, rng: np.random.Generator) -> NeighborOp:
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
    return NeighborOp(node, sel, end, start, davg, dstd, rows, types, slot_counts)


class SampleRun:
    """The value of every node, and in `sources` the descriptors that it depends on."""

    def __init__(self, graph: Graph, fitting_type: str, statistics: dict[str, np.ndarray]) -> None:
        rng = np.random.default_rng(0)
        self.graph = graph
        self.neighbor_ops = [_neighbor_op(graph, node, rng) for node in graph.nodes.values() if node.op in _OPS]
        if len({len(each.davg) for each in self.neighbor_ops}) != 1:
            raise ValueError("the graph has no descriptor that gradlib knows, or it is damaged or no DeePMD model")
        self.type_count = types = len(self.neighbor_ops[0].davg)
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
        self.sources: dict[GraphNode, set[NeighborOp]] = {node: set() for node in inputs}
        for each in self.neighbor_ops:
            for suffix, value in ("", each.rows), (":4", each.types), (":5", each.types < types):
                node = graph[each.node.name + suffix]
                inputs[node], self.sources[node] = value.reshape(1, -1), {each}

        is_energy, self.selected = fitting_type == "ener", list(range(types))
        """The types that have a value."""
        if not is_energy:
            self.selected = sorted(set(graph.constant(graph["model_attr/sel_type"]).ravel().tolist()))
        self._output = graph["o_atom_energy" if is_energy else f"o_{fitting_type}"]
        ordered = graph.ancestors(
            graph["o_energy"] if is_energy else self._output, lambda node: [] if node in inputs else graph.inputs(node)
        )
        self.computed = [node for node in ordered if node not in inputs]
        for node in self.computed:
            self.sources[node] = set().union(*(self.sources[x] for x in graph.inputs(node) if node.op != "Shape"))
        # Enough for networks of a few hundred outputs, on each slot or pair of slots.
        room = 2**22 + sum(2**10 * each.rows.size * (2 + each.rows.shape[1]) for each in self.neighbor_ops)
        self._interpreter = Interpreter(graph, min(room, limits.MAX_UNPACKED_BYTES // 8))
        self.values = self._interpreter.run(ordered, inputs)
        self.outputs = self._by_type(self.values)
        """The value of each type's atom: [types, size]."""
        if is_energy and not agree(self.outputs.sum(), self.values[ordered[-1]].reshape(()), abs(self.outputs).sum()):
            raise mismatch("total energy")

    def outputs_with(self, replaced: Values) -> np.ndarray:
        return self._by_type(self._interpreter.run(self.computed, replaced, self.values))

    def end_descriptors_at(self, ends: Iterable[GraphNode]) -> None:
        """From now on, `ends` and all that follows them belong to no descriptor."""
        later = set(ends)
        for node in self.computed:
            if node in later or not later.isdisjoint(self.graph.inputs(node)):
                later.add(node)
                self.sources[node] = set()

    def _by_type(self, values: Values) -> np.ndarray:
        rows = values[self._output].reshape(len(self.selected), -1)
        every = np.zeros((self.type_count, rows.shape[1]))
        every[self.selected] = rows
        return every


def agree(ours: np.ndarray, theirs: np.ndarray, scale: float | None = None) -> bool:
    scale = np.abs(ours).max() if scale is None else scale
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= _TOLERANCE * scale)


def mismatch(what: str) -> ValueError:
    return ValueError(f"the graph's {what} is not that of any model that gradlib knows with its weights, or not finite")
