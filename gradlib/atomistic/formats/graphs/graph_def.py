"""TensorFlow's GraphDef files, read by the protobuf library from the few fields that a frozen model needs."""

import dataclasses
import functools
import graphlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from gradlib.atomistic.formats import limits

# Message -> field -> (number, type). A type in a list is repeated. Fields left out here are skipped by the parser.
_SCHEMA: dict[str, dict[str, tuple[int, Any]]] = {
    "Graph": {"node": (1, ["Node"])},
    "Node": {"name": (1, "string"), "op": (2, "string"), "input": (3, ["string"]), "attr": (5, ["Attribute"])},
    "Attribute": {"key": (1, "string"), "value": (2, "Value")},
    "Value": {"list": (1, "List"), "s": (2, "bytes"), "i": (3, "int64"), "f": (4, "float"), "b": (5, "bool"),
              "type": (6, "int32"), "tensor": (8, "Tensor")},
    "List": {"i": (3, ["int64"])},
    "Tensor": {"dtype": (1, "int32"), "shape": (2, "Shape"), "content": (4, "bytes"), "float_val": (5, ["float"]),
               "double_val": (6, ["double"]), "int_val": (7, ["int32"]), "string_val": (8, ["bytes"]),
               "int64_val": (10, ["int64"]), "bool_val": (11, ["bool"])},
    "Shape": {"dim": (2, ["Dimension"])},
    "Dimension": {"size": (1, "int64")},
}  # fmt: skip

# TensorFlow's number for a dtype -> NumPy's, and the field that lists a small tensor's values.
DTYPES: dict[int, tuple[np.dtype, str]] = {
    1: (np.dtype("<f4"), "float_val"),
    2: (np.dtype("<f8"), "double_val"),
    3: (np.dtype("<i4"), "int_val"),
    9: (np.dtype("<i8"), "int64_val"),
    10: (np.dtype("?"), "bool_val"),
}
PASS_THROUGH = ("Identity", "Reshape", "Cast")
_MAX_REPEATED = 2**24  # a tensor may list fewer values than it has, and the last then repeats


@functools.cache
def graph_class() -> Any:
    """The message class. It lives in a pool of its own, so it cannot clash with an imported TensorFlow."""
    file = descriptor_pb2.FileDescriptorProto(name="graph.proto", package="gradlib", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if isinstance(kind, list) else field.LABEL_OPTIONAL
            kind = kind[0] if isinstance(kind, list) else kind
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".gradlib.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("gradlib.Graph"))


@dataclasses.dataclass(eq=False, repr=False)
class GraphNode:
    """An operation and its first output. Each further output gets a node of its own, which has no inputs."""

    name: str
    op: str
    input_names: list[str]
    source: Any

    def attribute(self, key: str) -> Any:
        """The attribute's message. As in TensorFlow, one that is absent reads as zero, false or empty."""
        found = [entry for entry in self.source.attr if entry.key == key]
        return (found[-1] if found else self.source.attr.add(key=key)).value


class Graph:
    """A graph's nodes by name, and the values of its constants."""

    def __init__(self, data: bytes) -> None:
        try:
            self._message = graph_class().FromString(data)
        except message.DecodeError as error:
            raise ValueError(f"it is a damaged TensorFlow graph ({error})") from error
        limits.check_count(len(self._message.node), "operations", limits.MAX_GRAPH_NODES)
        self.nodes = {node.name: GraphNode(node.name, node.op, list(node.input), node) for node in self._message.node}
        self._outputs: dict[str, GraphNode] = {}
        self._budget = limits.Budget()
        self._constants: dict[GraphNode, np.ndarray] = {}

    def __getitem__(self, name: str) -> GraphNode:
        if name not in self.nodes and name.rpartition(":")[0] in self.nodes:
            return self._outputs.setdefault(name, GraphNode(name, "Output", [], None))
        if name not in self.nodes:
            raise ValueError(f"the graph lacks the node {name!r:.200}, so it is damaged or no DeePMD model")
        return self.nodes[name]

    def inputs(self, node: GraphNode) -> list[GraphNode]:
        # An input that starts with ^ only orders the execution.
        return [self[name.removesuffix(":0")] for name in node.input_names if name[:1] != "^"]

    def ancestors(self, last: GraphNode, inputs: Callable[[GraphNode], Iterable[GraphNode]]) -> list[GraphNode]:
        """`last` and all that it depends on through `inputs`, each after its own inputs."""
        edges: dict[GraphNode, list[GraphNode]] = {}
        pending = [last]
        while pending:
            if (node := pending.pop()) not in edges:
                edges[node] = list(inputs(node))
                pending += edges[node]
        try:
            return list(graphlib.TopologicalSorter(edges).static_order())
        except graphlib.CycleError as error:
            raise ValueError(f"the graph is damaged: {error.args[1][0].name} depends on itself") from None

    def origin(self, node: GraphNode) -> GraphNode:
        """The node that computes the values of `node`, before any reshaping, casting or copying."""
        return self.ancestors(node, lambda n: self.inputs(n)[:1] if n.op in PASS_THROUGH else [])[0]

    def text(self, name: str) -> str | None:
        """The string constant of this name, if there is one."""
        if name not in self.nodes:
            return None
        return b"".join(self[name].attribute("value").tensor.string_val).decode()

    def constant(self, node: GraphNode) -> np.ndarray:
        if node not in self._constants:
            self._constants[node] = self._decode(node)
        return self._constants[node]

    def _decode(self, node: GraphNode) -> np.ndarray:
        if node.op != "Const" or (tensor := node.attribute("value").tensor).dtype not in DTYPES:
            raise ValueError(f"{node.name} is no constant of float32, float64 or integer type")
        dtype, field = DTYPES[tensor.dtype]
        shape, content, listed = [dim.size for dim in tensor.shape.dim], tensor.content, getattr(tensor, field)
        size = math.prod(shape[:8])
        fits = len(content) == size * dtype.itemsize if content else len(listed) <= size <= _MAX_REPEATED
        if not fits or len(shape) > 8 or min(shape, default=0) < 0:
            raise ValueError(f"the graph is damaged: the values of {node.name} do not fit its shape")
        self._budget.spend(size * dtype.itemsize)
        if content:
            return np.frombuffer(content, dtype).reshape(shape)
        values = np.full(size, listed[-1] if listed else 0, dtype)
        values[: len(listed)] = listed
        return values.reshape(shape)
