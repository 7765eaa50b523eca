"""The descriptors of a graph that have a block of slots for each type: se_e2_a, se_e2_r and se_e3.

Which types a network or a table serves is told by the numbers that reach its input.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gradlib.atomistic.formats.dp import nodes, schemas
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.graphs.compression import StoredTable
from gradlib.atomistic.formats.graphs.graph_def import Node
from gradlib.atomistic.formats.graphs.layers import Network
from gradlib.atomistic.formats.graphs.probe import MATRIX_PRODUCTS
from gradlib.atomistic.formats.graphs.trial import Environment, Trial, agree, mismatch

Curve = Any
"""A `Network` or a `StoredTable`."""
ByPair = dict[tuple[int, int], Curve]


class Part(NamedTuple):
    """A descriptor that gives the graph's own features, once they are multiplied by `scale`."""

    node: Tree
    size: int
    scale: float = 1.0


class Clues(NamedTuple):
    """What the graph has for one descriptor."""

    trial: Trial
    environment: Environment
    curves: list[Curve]
    type_vectors: np.ndarray | None
    """[types, width], if the graph has a type embedding."""
    features: np.ndarray
    """[types, columns]: the fitting net's input, from this descriptor's first column on."""
    type_map: list[str]

    def input_of(self, curve: Curve) -> np.ndarray:
        return self.trial.values[curve.input].reshape(-1, curve.shape[0])

    def axis_neuron(self) -> int:
        products = [node for node in self.trial.nodes_of(self.environment) if node.op in MATRIX_PRODUCTS[1:]]
        return self.trial.values[products[-1]].shape[-1] if products else 0

    def scale_of(self, ours: np.ndarray, power: int) -> float | None:
        """If `ours` [atoms, size] are the first atoms' features, the factor that their divisor makes."""
        theirs, slots = self.features[: len(ours), : ours.shape[1]], sum(self.environment.sel)
        scales = ((slots / count) ** power for count in self.environment.slot_counts if count > 0)
        return next((scale for scale in scales if ours.size and agree(scale * ours, theirs)), None)

    def part(self, node: Tree, ours: np.ndarray, power: int) -> Part:
        if (scale := self.scale_of(ours, power)) is None:
            raise mismatch("descriptor")
        return Part(node, ours.shape[1], scale)

    def node(self, kind: str, options: Tree, curves: list[Curve], ndim: int, used: Any = None) -> Tree:
        """With `curves` in the order of DeePMD's collections. Of stored tables it keeps only the `used`."""
        environment, schema = self.environment, schemas.named(kind)
        assert schema is not None
        is_stored = isinstance(curves[0], StoredTable)
        networks = [None if is_stored else nodes.embedding_network(curve.nodes()) for curve in curves]
        shared = {"rcut": environment.rcut, "rcut_smth": environment.rcut_smth, "sel": environment.sel}
        options = shared | {"set_davg_zero": not environment.davg.any()} | options
        collection = nodes.collection(networks, ndim, len(self.type_map))
        node = nodes.descriptor(schema, options, self.type_map, collection, environment.davg, environment.dstd)
        if is_stored:
            node["stored_tables"] = nodes.stored_tables([(each.knots, each.rows) for each in used or curves])
        return node


def with_axes(moments: np.ndarray, axes: int) -> np.ndarray:
    """[atoms, 4, M] -> [atoms, M axes]"""
    return (moments.swapaxes(1, 2) @ moments[..., :axes]).reshape(len(moments), -1)


def read_typed(clues: Clues) -> Part:
    if by_angle := _by_angle(clues):
        return _se_e3(clues, by_angle)
    sel, types = clues.environment.sel, range(len(clues.type_map))
    served, idle = _by_distance(clues)
    absent = [(a, b) for a in types for b in types if sel[b] and (a, b) not in served]
    if any((b, a) in served for a, b in absent):
        raise ValueError("the graph's exclude_types is not symmetric")
    options: Tree = {"exclude_types": sorted({tuple(sorted(pair)) for pair in absent})}
    if clues.environment.rows.shape[-1] == 1:
        return _se_r(clues, served, idle, options)
    # With exclusions each pair gets its own network. An excluded pair's is zero, which drops the whole block of slots
    # in any backend, as the graph does.
    one_side = len(sel) > 1 and not absent and all(curve.equals(served[0, b]) for (_, b), curve in served.items())
    options |= {"axis_neuron": (axes := clues.axis_neuron()), "type_one_side": one_side}
    moments = _sums(clues, served, clues.environment.rows) / sum(sel)
    node = clues.node("se_e2_a", options, _collected(served, types, one_side), 2 - one_side)
    return clues.part(node, with_axes(moments, axes), 2)


def _by_distance(clues: Clues) -> tuple[ByPair, list[Curve]]:
    """The curve of each (centre, neighbour) type that has one, and those that are fed nothing but zeros."""
    environment, idle = clues.environment, []
    served: ByPair = {}
    every_pair = itertools.product(range(len(environment.sel)), repeat=2)
    firsts = {(a, b): environment.rows[a, environment.block(b), 0][:1] for a, b in every_pair}
    for curve in clues.curves:
        fed = set(clues.input_of(curve)[:, 0].tolist())
        if not (pairs := [pair for pair, first in firsts.items() if fed.intersection(first.tolist())]):
            if fed - {0.0}:
                raise not_understood(curve)
            idle.append(curve)
        served |= {pair: _for_pair(curve, clues.type_vectors, *pair) for pair in pairs}
    if not served:
        raise ValueError("the graph has no embedding network")
    return served, idle


def _for_pair(curve: Curve, vectors: np.ndarray | None, centre: int, neighbor: int) -> Curve:
    """A network that also takes the types' vectors becomes one of the distance alone."""
    if (extra := curve.shape[0] - 1) == 0:
        return curve
    if vectors is None or extra not in (vectors.shape[1], 2 * vectors.shape[1]):
        raise not_understood(curve)
    return curve.given(slice(1, None), vectors[[neighbor, centre]].ravel()[:extra])


def not_understood(curve: Curve) -> ValueError:
    return curve.not_understood() if isinstance(curve, Network) else mismatch("table")


def _collected(served: ByPair, types: range, one_side: bool) -> list[Curve]:
    zero = next(iter(served.values())).zeroed()
    return [served.get((a, b), zero) for b, a in itertools.product(types, [0] if one_side else types)]


def _sums(clues: Clues, served: ByPair, weights: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """[types, C, M]: over each centre's slots, `weights` [types, slots, C] times the curves at `rows`."""
    environment = clues.environment
    rows = environment.rows if rows is None else rows
    total = np.zeros((len(rows), weights.shape[-1], next(iter(served.values())).shape[1]))
    for (centre, neighbor), curve in served.items():
        block = centre, environment.block(neighbor)
        total[centre] += weights[block].T @ curve(rows[block][:, :1])
    return total


def _se_r(clues: Clues, served: ByPair, idle: list[Curve], options: Tree) -> Part:
    """With one side an excluded block holds zeros, and counts. With two it is left out."""
    environment, types = clues.environment, range(len(clues.type_map))
    by_block, rows = {b: curve for (_, b), curve in served.items()}, environment.rows.copy()
    is_fed_zeros = idle or any((clues.input_of(curve) == 0).any() for curve in clues.curves)
    one_side = all(curve.equals(by_block[b]) for (_, b), curve in served.items())
    if one_side := one_side and bool(is_fed_zeros or not options["exclude_types"]):
        by_block |= dict(zip((b for b in types if environment.sel[b] and b not in by_block), idle))
        for a, b in itertools.product(types, by_block):
            rows[a, environment.block(b)] *= (a, b) in served
        served = {(a, b): curve for a in types for b, curve in by_block.items()}
    means = _sums(clues, served, np.ones_like(rows), rows)[:, 0] / (5 * sum(environment.sel))
    return clues.part(clues.node("se_r", options, _collected(served, types, one_side), 2 - one_side), means, 0)


def _angles(environment: Environment, a: int, b: int) -> np.ndarray:
    first, second = (environment.rows[:, environment.block(t), 1:] for t in (a, b))
    return (first @ second.swapaxes(1, 2)).reshape(len(first), -1, 1)


def _by_angle(clues: Clues) -> ByPair:
    """The curve of each pair of types of neighbour, if the curves are fed the products of directions."""
    inputs: dict[Node, np.ndarray] = {curve.input: clues.input_of(curve).ravel() for curve in clues.curves}
    sel = clues.environment.sel
    served: ByPair = {}
    for a, b in itertools.combinations_with_replacement(np.flatnonzero(sel).tolist(), 2):
        for curve in clues.curves:
            fed = inputs[curve.input]
            if fed.size == len(sel) * sel[a] * sel[b] and agree(_angles(clues.environment, a, b).ravel(), fed):
                served[a, b] = curve
    return served


def _se_e3(clues: Clues, served: ByPair) -> Part:
    types, angles = range(len(clues.type_map)), {pair: _angles(clues.environment, *pair) for pair in served}
    features = sum((q * served[pair](q)).mean(1) for pair, q in angles.items())
    curves = _collected(served, types, one_side=False)
    used = [curves[a + len(types) * b] for a, b in itertools.combinations_with_replacement(types, 2)]
    return clues.part(clues.node("se_e3", {}, curves, 2, used), np.asarray(features), 0)
