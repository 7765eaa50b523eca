"""The descriptors of a graph that have a block of slots for each type: se_e2_a, se_e2_r and se_e3.

The numbers that reach the input of a network or a table show which types it belongs to.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gradlib.atomistic.formats.dp import nodes, schemas
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.graphs.compression import StoredTable
from gradlib.atomistic.formats.graphs.graph_def import GraphNode
from gradlib.atomistic.formats.graphs.interpreter import MATRIX_PRODUCTS
from gradlib.atomistic.formats.graphs.layers import Network
from gradlib.atomistic.formats.graphs.sample_run import NeighborOp, SampleRun, agree, mismatch

Embedding = Any
"""An embedding net: a `Network`, or the `StoredTable` that replaces one in a compressed graph."""
ByPair = dict[tuple[int, int], Embedding]


class Part(NamedTuple):
    """A descriptor that gives the graph's own features, once they are multiplied by `scale`."""

    node: Tree
    size: int
    scale: float = 1.0
    directions: np.ndarray | None = None
    """[types, 3, M], rows 1 to 3 of its moments. The graph's own are larger by the root of `scale`."""


class Subgraph(NamedTuple):
    """The part of the graph that belongs to one descriptor, with its values in the sample run."""

    sample: SampleRun
    neighbor_op: NeighborOp
    nets: list[Embedding]
    type_vectors: np.ndarray | None
    """[types, width], if the graph has a type embedding."""
    features: np.ndarray
    """[types, columns]: the fitting net's input, from this descriptor's first column on. NaN for a type with no net."""
    type_map: list[str]

    def graph_nodes(self) -> list[GraphNode]:
        """The nodes that depend on this descriptor alone, in the order in which the graph was built."""
        return [n for n in self.sample.graph.nodes.values() if self.sample.sources.get(n) == {self.neighbor_op}]

    def input_of(self, net: Embedding) -> np.ndarray:
        return self.sample.values[net.input].reshape(-1, net.shape[0])

    def axis_neuron(self) -> int:
        products = [node for node in self.graph_nodes() if node.op in MATRIX_PRODUCTS[1:]]
        return self.sample.values[products[-1]].shape[-1] if products else 0

    def scale_of(self, ours: np.ndarray, power: int) -> float | None:
        """The factor that turns `ours` [atoms, size] into the graph's features. None if no possible divisor does."""
        theirs, slots = self.features[: len(ours), : ours.shape[1]], sum(self.neighbor_op.sel)
        is_known = np.isin(range(len(ours)), self.sample.selected)
        ours, theirs = ours[is_known], theirs[is_known]
        scales = ((slots / count) ** power for count in self.neighbor_op.slot_counts if count > 0)
        return next((scale for scale in scales if ours.size and agree(scale * ours, theirs)), None)

    def part(self, node: Tree, ours: np.ndarray, power: int) -> Part:
        if (scale := self.scale_of(ours, power)) is None:
            raise mismatch("descriptor")
        return Part(node, ours.shape[1], scale)

    def part_with_directions(self, node: Tree, moments: np.ndarray, axes: int) -> Part:
        return self.part(node, symmetric_features(moments, axes), 2)._replace(directions=moments[:, 1:])

    def node(self, kind: str, options: Tree, nets: list[Embedding], ndim: int, used: Any = None) -> Tree:
        """The descriptor's node. `nets` are in DeePMD's order. If they are tables, only the `used` ones are kept."""
        neighbor_op, schema = self.neighbor_op, schemas.named(kind)
        assert schema is not None
        is_stored = isinstance(nets[0], StoredTable)
        networks = [None if is_stored else nodes.embedding_network(net.nodes()) for net in nets]
        shared = {"rcut": neighbor_op.rcut, "rcut_smth": neighbor_op.rcut_smth, "sel": neighbor_op.sel}
        options = shared | {"set_davg_zero": not neighbor_op.davg.any()} | options
        collection = nodes.collection(networks, ndim, len(self.type_map))
        node = nodes.descriptor(schema, options, self.type_map, collection, neighbor_op.davg, neighbor_op.dstd)
        if is_stored:
            node["stored_tables"] = nodes.stored_tables([(each.knots, each.rows) for each in used or nets])
        return node


def symmetric_features(moments: np.ndarray, axes: int) -> np.ndarray:
    """The rotation-invariant product of the moments with themselves: [atoms, 4, M] -> [atoms, M * axes]."""
    return (moments.swapaxes(1, 2) @ moments[..., :axes]).reshape(len(moments), -1)


def read_typed(subgraph: Subgraph) -> Part:
    if by_angle := _by_angle(subgraph):
        return _se_e3(subgraph, by_angle)
    sel, types = subgraph.neighbor_op.sel, range(len(subgraph.type_map))
    by_pair, unused = _by_distance(subgraph)
    absent = [(a, b) for a in types for b in types if sel[b] and (a, b) not in by_pair]
    if any((b, a) in by_pair for a, b in absent):
        raise ValueError("the graph's exclude_types is not symmetric")
    options: Tree = {"exclude_types": sorted({tuple(sorted(pair)) for pair in absent})}
    if subgraph.neighbor_op.rows.shape[-1] == 1:
        return _se_r(subgraph, by_pair, unused, options)
    # With exclusions each pair gets its own network. An excluded pair's is zero, which drops the whole block of slots
    # in any backend, as the graph does.
    one_side = len(sel) > 1 and not absent and all(net.equals(by_pair[0, b]) for (_, b), net in by_pair.items())
    options |= {"axis_neuron": (axes := subgraph.axis_neuron()), "type_one_side": one_side}
    moments = _sums(subgraph, by_pair, subgraph.neighbor_op.rows) / sum(sel)
    node = subgraph.node("se_e2_a", options, _in_deepmd_order(by_pair, types, one_side), 2 - one_side)
    return subgraph.part_with_directions(node, moments, axes)


def _by_distance(subgraph: Subgraph) -> tuple[ByPair, list[Embedding]]:
    """The net of each pair of types (centre, neighbour) that has one, and the nets whose input is always zero."""
    neighbor_op, unused = subgraph.neighbor_op, []
    by_pair: ByPair = {}
    every_pair = itertools.product(range(len(neighbor_op.sel)), repeat=2)
    firsts = {(a, b): neighbor_op.rows[a, neighbor_op.block(b), 0][:1] for a, b in every_pair}
    for net in subgraph.nets:
        fed = set(subgraph.input_of(net)[:, 0].tolist())
        if not (pairs := [pair for pair, first in firsts.items() if fed.intersection(first.tolist())]):
            if fed - {0.0}:
                raise not_understood(net)
            unused.append(net)
        by_pair |= {pair: _for_pair(net, subgraph.type_vectors, *pair) for pair in pairs}
    if not by_pair:
        raise ValueError("the graph has no embedding network")
    return by_pair, unused


def _for_pair(net: Embedding, vectors: np.ndarray | None, centre: int, neighbor: int) -> Embedding:
    """The net as a function of the distance alone. If it also takes type vectors, they are fixed for this pair."""
    if (extra := net.shape[0] - 1) == 0:
        return net
    if vectors is None or extra not in (vectors.shape[1], 2 * vectors.shape[1]):
        raise not_understood(net)
    return net.with_fixed_inputs(slice(1, None), vectors[[neighbor, centre]].ravel()[:extra])


def not_understood(net: Embedding) -> ValueError:
    return net.not_understood() if isinstance(net, Network) else mismatch("table")


def _in_deepmd_order(by_pair: ByPair, types: range, one_side: bool) -> list[Embedding]:
    zero = next(iter(by_pair.values())).zeroed()
    return [by_pair.get((a, b), zero) for b, a in itertools.product(types, [0] if one_side else types)]


def _sums(subgraph: Subgraph, by_pair: ByPair, weights: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """The sum over each centre's slots of `weights` [types, slots, C] times the nets at `rows`: [types, C, M]."""
    neighbor_op = subgraph.neighbor_op
    rows = neighbor_op.rows if rows is None else rows
    total = np.zeros((len(rows), weights.shape[-1], next(iter(by_pair.values())).shape[1]))
    for (centre, neighbor), net in by_pair.items():
        block = centre, neighbor_op.block(neighbor)
        total[centre] += weights[block].T @ net(rows[block][:, :1])
    return total


def _se_r(subgraph: Subgraph, by_pair: ByPair, unused: list[Embedding], options: Tree) -> Part:
    """With `type_one_side`, an excluded block of slots goes through its net as zeros. Otherwise it is left out."""
    neighbor_op, types = subgraph.neighbor_op, range(len(subgraph.type_map))
    by_block, rows = {b: net for (_, b), net in by_pair.items()}, neighbor_op.rows.copy()
    is_fed_zeros = unused or any((subgraph.input_of(net) == 0).any() for net in subgraph.nets)
    one_side = all(net.equals(by_block[b]) for (_, b), net in by_pair.items())
    if one_side := one_side and bool(is_fed_zeros or not options["exclude_types"]):
        by_block |= dict(zip((b for b in types if neighbor_op.sel[b] and b not in by_block), unused))
        for a, b in itertools.product(types, by_block):
            rows[a, neighbor_op.block(b)] *= (a, b) in by_pair
        by_pair = {(a, b): net for a in types for b, net in by_block.items()}
    means = _sums(subgraph, by_pair, np.ones_like(rows), rows)[:, 0] / (5 * sum(neighbor_op.sel))
    node = subgraph.node("se_r", options, _in_deepmd_order(by_pair, types, one_side), 2 - one_side)
    return subgraph.part(node, means, 0)


def _angles(neighbor_op: NeighborOp, a: int, b: int) -> np.ndarray:
    first, second = (neighbor_op.rows[:, neighbor_op.block(t), 1:] for t in (a, b))
    return (first @ second.swapaxes(1, 2)).reshape(len(first), -1, 1)


def _by_angle(subgraph: Subgraph) -> ByPair:
    """The net of each pair of types of neighbour, if the nets' inputs are dot products of directions, as in se_e3."""
    inputs: dict[GraphNode, np.ndarray] = {net.input: subgraph.input_of(net).ravel() for net in subgraph.nets}
    sel = subgraph.neighbor_op.sel
    by_pair: ByPair = {}
    for a, b in itertools.combinations_with_replacement(np.flatnonzero(sel).tolist(), 2):
        for net in subgraph.nets:
            fed = inputs[net.input]
            if fed.size == len(sel) * sel[a] * sel[b] and agree(_angles(subgraph.neighbor_op, a, b).ravel(), fed):
                by_pair[a, b] = net
    return by_pair


def _se_e3(subgraph: Subgraph, by_pair: ByPair) -> Part:
    types, angles = range(len(subgraph.type_map)), {pair: _angles(subgraph.neighbor_op, *pair) for pair in by_pair}
    features = sum((q * by_pair[pair](q)).mean(1) for pair, q in angles.items())
    nets = _in_deepmd_order(by_pair, types, one_side=False)
    used = [nets[a + len(types) * b] for a, b in itertools.combinations_with_replacement(types, 2)]
    return subgraph.part(subgraph.node("se_e3", {}, nets, 2, used), np.asarray(features), 0)
