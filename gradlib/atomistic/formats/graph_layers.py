"""Finding the networks in a graph by how its nodes are joined. The nodes' names play no part."""

import dataclasses
import itertools

import numpy as np

from gradlib.atomistic.formats import nodes
from gradlib.atomistic.formats.graph_def import Graph, Node
from gradlib.atomistic.formats.graph_probe import ACTIVATIONS, ADDITIONS, ELEMENTWISE
from gradlib.atomistic.formats.tree import Tree

_TRANSPARENT = ("Identity", "Reshape", "Cast")
_MAX_ACTIVATION_NODES = 32  # gelu, written out, has 13
_SAMPLES = np.linspace(-12, 12, 97)


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    product: Node
    input: Node
    output: Node
    w: np.ndarray
    b: np.ndarray
    activation: str = "none"
    idt: np.ndarray | None = None
    resnet: bool = False

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = ACTIVATIONS[self.activation](x @ self.w + self.b)
        y = y if self.idt is None else y * self.idt
        return y + np.tile(x, y.shape[-1] // x.shape[-1]) if self.resnet else y

    def node(self) -> Tree:
        return nodes.layer(self.w, self.b, self.idt, self.activation, self.resnet)


Network = list[Layer]


def apply(network: Network, x: np.ndarray) -> np.ndarray:
    for layer in network:
        x = layer(x)
    return x


class _Matcher:
    """Takes nodes in order, and notes each that ends a stage of a layer: x w + b, activation, idt, skip."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._origins: dict[Node, Node] = {}
        self._stages: dict[Node, Layer] = {}
        self._formulas: dict[Node, tuple[Node, list[Node]]] = {}
        self.layers: dict[Node, Layer] = {}

    def visit(self, node: Node) -> None:
        inputs = self._inputs(node)
        if node.op in _TRANSPARENT and inputs:
            self._origins[node] = inputs[0]
        elif layer := (
            self._affine(node, inputs)
            or self._skip(node, inputs)
            or self._idt(node, inputs)
            or self._activation(node, inputs)
        ):
            self._stages[node] = self.layers[layer.product] = dataclasses.replace(layer, output=node)

    def _inputs(self, node: Node) -> list[Node]:
        return [self._origins.get(each, each) for each in self._graph.inputs(node)]

    def _rank(self, node: Node) -> int:
        return self._graph.constant(node).ndim if node.op == "Const" else -1

    def _affine(self, node: Node, inputs: list[Node]) -> Layer | None:
        if node.op not in ADDITIONS or [each.op for each in inputs] != ["MatMul", "Const"]:
            return None
        x, w = self._inputs(inputs[0])
        if self._rank(w) != 2:
            return None
        self._formulas[node] = node, []
        return Layer(inputs[0], x, node, self._graph.constant(w), self._graph.constant(inputs[1]).ravel())

    def _activation(self, node: Node, inputs: list[Node]) -> Layer | None:
        """Any formula in x w + b and scalars. It is told by its values, as gelu and silu take several nodes."""
        formulas = [self._formulas[each] for each in inputs if each in self._formulas]
        starts = {start for start, _ in formulas}
        if (
            node.op not in ELEMENTWISE
            or len(starts) != 1
            or sum(len(steps) for _, steps in formulas) > _MAX_ACTIVATION_NODES
        ):
            return None
        if not all(each in self._formulas or self._rank(each) == 0 for each in inputs):
            return None
        start = starts.pop()
        steps = [*(step for _, steps in formulas for step in steps), node]
        self._formulas[node] = start, steps
        values = {start: _SAMPLES}
        for step in steps:
            arguments = [values[each] if each in values else self._graph.constant(each) for each in self._inputs(step)]
            values[step] = ELEMENTWISE[step.op](*arguments)
        for name, function in ACTIVATIONS.items():
            if np.allclose(values[node], function(_SAMPLES), rtol=0, atol=1e-6):
                return dataclasses.replace(self._stages[start], activation=name)
        return None

    def _idt(self, node: Node, inputs: list[Node]) -> Layer | None:
        if node.op != "Mul" or len(inputs) != 2 or inputs[0] not in self._stages or self._rank(inputs[1]) < 1:
            return None
        layer = self._stages[inputs[0]]
        if layer.idt is not None or layer.resnet:
            return None
        return dataclasses.replace(layer, idt=self._graph.constant(inputs[1]).ravel())

    def _skip(self, node: Node, inputs: list[Node]) -> Layer | None:
        if node.op not in ADDITIONS or len(inputs) != 2:
            return None
        for skipped, branch in itertools.permutations(inputs):
            layer = self._stages.get(branch)
            if layer is None or layer.resnet:
                continue
            copies = (
                self._inputs(skipped)[:-1] if skipped.op == "ConcatV2" and skipped is not layer.input else [skipped]
            )
            if copies in ([layer.input], [layer.input] * 2) and layer.w.shape[1] == len(copies) * layer.w.shape[0]:
                return dataclasses.replace(layer, resnet=True)
        return None


def find_networks(graph: Graph, ordered: list[Node]) -> list[Network]:
    """The longest runs of layers that each feed the next. `ordered` has each node after its inputs."""
    matcher = _Matcher(graph)
    with np.errstate(all="ignore"):
        for node in ordered:
            matcher.visit(node)
    by_end: dict[Node, Network] = {}
    for layer in matcher.layers.values():
        by_end[layer.output] = by_end.pop(layer.input, [])
        by_end[layer.output].append(layer)
    return list(by_end.values())
