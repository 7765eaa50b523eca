"""Finds the networks in a graph from the connections between its nodes. The nodes' names are not used."""

import collections
import dataclasses
import itertools

import numpy as np

from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.graphs.graph_def import PASS_THROUGH, Graph, GraphNode
from gradlib.atomistic.formats.graphs.interpreter import ACTIVATIONS, ADDITIONS, ELEMENTWISE

_MAX_ACTIVATION_NODES = 32  # gelu, written out, has 13
_SAMPLES = np.linspace(-12, 12, 97)


@dataclasses.dataclass(frozen=True, eq=False)
class GraphLayer:
    product: GraphNode
    input: GraphNode
    output: GraphNode
    w: np.ndarray
    b: np.ndarray | None
    activation: str = "none"
    idt: np.ndarray | None = None
    resnet: bool = False

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = ACTIVATIONS[self.activation](x @ self.w + (0 if self.b is None else self.b))
        y = y if self.idt is None else y * self.idt
        return y + np.tile(x, y.shape[-1] // x.shape[-1]) if self.resnet else y

    def scaled(self, factor: float | np.ndarray) -> "GraphLayer":
        return dataclasses.replace(self, w=factor * self.w, b=None if self.b is None else factor * self.b)


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    layers: tuple[GraphLayer, ...]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        for layer in self.layers:
            x = layer(x)
        return x

    @property
    def input(self) -> GraphNode:
        return self.layers[0].input

    @property
    def output(self) -> GraphNode:
        return self.layers[-1].output

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of inputs and outputs."""
        return self.layers[0].w.shape[0], self.layers[-1].w.shape[1]

    def nodes(self) -> list[Tree]:
        return [nodes.layer(each.w, each.b, each.idt, each.activation, each.resnet) for each in self.layers]

    def equals(self, other: "Network") -> bool:
        ours, theirs = ([x for layer in each.layers for x in (layer.w, layer.b)] for each in (self, other))
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))  # type: ignore[arg-type]

    def zeroed(self) -> "Network":
        return Network(tuple(layer.scaled(0) for layer in self.layers))

    def with_fixed_inputs(self, span: slice, values: np.ndarray) -> "Network":
        """The network as a function of its other inputs, when the inputs in `span` are fixed at `values`."""
        first, *others = self.layers
        if first.resnet:  # the skip connection needs all inputs, so a new first layer adds the fixed ones
            w, b = np.delete(np.eye(len(first.w)), span, axis=0), np.zeros(len(first.w))
            b[span] = values
            first, others = GraphLayer(first.product, first.input, first.input, first.w, b), [first, *others]
        else:
            w, b = np.delete(first.w, span, axis=0), values @ first.w[span] + (0 if first.b is None else first.b)
        return Network((dataclasses.replace(first, w=w.astype(first.w.dtype), b=b.astype(first.w.dtype)), *others))

    def not_understood(self) -> ValueError:
        return ValueError(
            f"the layer at {self.layers[0].product.name} is not fed as in any model that gradlib knows: the graph has "
            "another activation function, skip connection or descriptor"
        )


class _Matcher:
    """Visits the nodes in order, and recognises the stages of a layer: x w + b, activation, idt, skip connection."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._origins: dict[GraphNode, GraphNode] = {}
        self._stages: dict[GraphNode, GraphLayer] = {}
        self._formulas: dict[GraphNode, tuple[GraphNode, list[GraphNode]]] = {}
        self.layers: dict[GraphNode, GraphLayer] = {}

    def visit(self, node: GraphNode) -> None:
        inputs = self._inputs(node)
        if node.op in PASS_THROUGH and inputs:
            self._origins[node] = inputs[0]
            return
        matches = (match(node, inputs) for match in (self._affine, self._skip, self._idt, self._activation))
        if layer := next(filter(None, matches), None):
            self._stages[node] = self.layers[layer.product] = dataclasses.replace(layer, output=node)

    def _inputs(self, node: GraphNode) -> list[GraphNode]:
        return [self._origins.get(each, each) for each in self._graph.inputs(node)]

    def _rank(self, node: GraphNode) -> int:
        return self._graph.constant(node).ndim if node.op == "Const" else -1

    def _affine(self, node: GraphNode, inputs: list[GraphNode]) -> GraphLayer | None:
        if node.op == "MatMul" and len(inputs) == 2 and self._rank(inputs[1]) == 2:
            layer = GraphLayer(node, inputs[0], node, self._graph.constant(inputs[1]), None)
        elif node.op in ADDITIONS and [each.op for each in inputs] == ["MatMul", "Const"] and inputs[0] in self._stages:
            layer = dataclasses.replace(self._stages[inputs[0]], b=self._graph.constant(inputs[1]).ravel())
        else:
            return None
        self._formulas[node] = node, []
        return layer

    def _activation(self, node: GraphNode, inputs: list[GraphNode]) -> GraphLayer | None:
        """Recognises an activation by its values at sample points, because gelu and silu take several nodes."""
        formulas = [self._formulas[each] for each in inputs if each in self._formulas]
        starts = {start for start, _ in formulas}
        steps = [step for _, own in formulas for step in own]
        if node.op not in ELEMENTWISE or len(starts) != 1 or len(steps) > _MAX_ACTIVATION_NODES:
            return None
        if not all(each in self._formulas or self._rank(each) == 0 for each in inputs):
            return None
        start, steps = starts.pop(), [*steps, node]
        self._formulas[node] = start, steps
        values = {start: _SAMPLES}
        for step in steps:
            arguments = [values[each] if each in values else self._graph.constant(each) for each in self._inputs(step)]
            values[step] = ELEMENTWISE[step.op](*arguments)
        for name, function in ACTIVATIONS.items():
            if np.allclose(values[node], function(_SAMPLES), rtol=0, atol=1e-6):
                return dataclasses.replace(self._stages[start], activation=name)
        return None

    def _idt(self, node: GraphNode, inputs: list[GraphNode]) -> GraphLayer | None:
        if node.op != "Mul" or len(inputs) != 2 or inputs[0] not in self._stages or self._rank(inputs[1]) < 1:
            return None
        layer = self._stages[inputs[0]]
        if layer.idt is not None or layer.resnet:
            return None
        return dataclasses.replace(layer, idt=self._graph.constant(inputs[1]).ravel())

    def _skip(self, node: GraphNode, inputs: list[GraphNode]) -> GraphLayer | None:
        if node.op not in ADDITIONS or len(inputs) != 2:
            return None
        for skipped, branch in itertools.permutations(inputs):
            layer = self._stages.get(branch)
            if layer is None or layer.resnet:
                continue
            is_doubled = skipped.op == "ConcatV2" and skipped is not layer.input
            copies = self._inputs(skipped)[:-1] if is_doubled else [skipped]
            if copies in ([layer.input], [layer.input] * 2) and layer.w.shape[1] == len(copies) * layer.w.shape[0]:
                return dataclasses.replace(layer, resnet=True)
        return None


def find_networks(graph: Graph, ordered: list[GraphNode]) -> list[Network]:
    """The longest chains in which each layer feeds only the next. `ordered` has each node after its inputs."""
    matcher = _Matcher(graph)
    with np.errstate(all="ignore"):
        for node in ordered:
            matcher.visit(node)
    by_end: dict[GraphNode, tuple[GraphLayer, ...]] = {}
    consumers = collections.Counter(layer.input for layer in matcher.layers.values())
    for layer in matcher.layers.values():
        by_end[layer.output] = (*(by_end.pop(layer.input, ()) if consumers[layer.input] == 1 else ()), layer)
    return list(map(Network, by_end.values()))
