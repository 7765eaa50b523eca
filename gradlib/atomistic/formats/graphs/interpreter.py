"""Evaluates a graph on one small input, in NumPy and float64.

Each version of DeePMD-kit slices, reshapes and masks in its own way. The computed values show which network
belongs to which atoms, and whether the model that was read gives the graph's values.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradlib.atomistic.formats.graphs import compression
from gradlib.atomistic.formats.graphs.graph_def import DTYPES, Graph, GraphNode

Values = dict[GraphNode, np.ndarray]

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "softplus": lambda x: np.logaddexp(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(-x, 0)),
    "silu": lambda x: x * np.exp(-np.logaddexp(-x, 0)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
ADDITIONS = ("Add", "AddV2", "BiasAdd")
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: ACTIVATIONS[name.lower()] for name in ("Tanh", "Relu", "Relu6", "Softplus", "Sigmoid")},
    **dict.fromkeys(("Gelu", "GeluCustom"), ACTIVATIONS["gelu"]),
    **dict.fromkeys(ADDITIONS, lambda x, y: x + y),
    **dict.fromkeys(("Select", "SelectV2"), lambda where, x, y: np.where(where, x, y)),
    "AddN": lambda *terms: functools.reduce(np.add, terms),
    "Sub": lambda x, y: x - y,
    "Mul": lambda x, y: x * y,
    "RealDiv": lambda x, y: x / y,
    "Pow": lambda x, y: x**y,
    "Maximum": lambda x, y: np.maximum(x, y),
    "Minimum": lambda x, y: np.minimum(x, y),
    "GreaterEqual": lambda x, y: x >= y,
    "Less": lambda x, y: x < y,
    "Neg": lambda x: -x,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda x, y: (x - y) ** 2,
    "Sqrt": lambda x: np.sqrt(x),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    **dict.fromkeys(("Identity", "StopGradient"), lambda x: x),
    "ZerosLike": lambda x: np.zeros_like(x),
}
MATRIX_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2")
_EQUATIONS = ("ijm,ikm->ijk", "ijk,ijkm->im")


def softmax(x: np.ndarray) -> np.ndarray:
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def standardised(x: np.ndarray, axes: Any, epsilon: float) -> np.ndarray:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def _reshape(x: np.ndarray, shape: list[int]) -> np.ndarray:
    if -1 in shape and 0 in shape:  # NumPy calls this ambiguous, while TensorFlow leaves out the empty axes
        shape[shape.index(-1)] = math.prod(filter(None, x.shape)) // -math.prod(filter(None, shape))
    return x.reshape(shape)


def _strided_slice(node: GraphNode, x: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
    if node.attribute("ellipsis_mask").i or node.attribute("new_axis_mask").i:
        raise ValueError("it slices in a way that gradlib does not know")
    masks = [node.attribute(f"{name}_mask").i for name in ("begin", "end", "shrink_axis")]
    index = []
    for axis, (begin, end, stride) in enumerate(zip(*(bound.tolist() for bound in bounds), strict=True)):
        from_start, to_end, shrinks = (mask >> axis & 1 for mask in masks)
        index.append(begin if shrinks else slice(None if from_start else begin, None if to_end else end, stride))
    return x[tuple(index)]


class Interpreter:
    """Evaluates nodes. One pass may compute at most `capacity` numbers, which is checked before each step."""

    def __init__(self, graph: Graph, capacity: int) -> None:
        self._graph = graph
        self._capacity = self._left = capacity

    def run(self, nodes: Iterable[GraphNode], given: Values, earlier: Values | None = None) -> Values:
        """Evaluates `nodes` in their order. Values that do not depend on `given` are taken from `earlier`."""
        values, changed, self._left = {**(earlier or {}), **given}, set(given), self._capacity
        for node in nodes:
            if node in given or (node in values and changed.isdisjoint(self._graph.inputs(node))):
                continue
            changed.add(node)
            try:
                with np.errstate(all="ignore"):
                    values[node] = np.asarray(self._apply(node, [values[each] for each in self._graph.inputs(node)]))
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise ValueError(f"the graph's node {node.name} ({node.op}) is not understood: {error}") from error
        return values

    def _reserve(self, *shape: int) -> None:
        self._left -= abs(math.prod(shape))
        if self._left < 0:
            raise ValueError("it is far larger than a model of this size needs")

    def _apply(self, node: GraphNode, inputs: list[np.ndarray]) -> Any:
        if node.op in ELEMENTWISE:
            self._reserve(*np.broadcast_shapes(*(x.shape for x in inputs)))
            return ELEMENTWISE[node.op](*inputs)
        if node.op in MATRIX_PRODUCTS:
            flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
            a, b = (x.swapaxes(-1, -2) if node.attribute(flag).b else x for x, flag in zip(inputs, flags, strict=True))
            self._reserve(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
            return a @ b
        if node.op in compression.OPS:
            self._reserve(inputs[2].size, inputs[0].shape[-1])
            return compression.result(self._graph, node, *inputs[2:])
        call: tuple[Any, ...] = (node.op, *inputs)
        match call:
            case ("Const",):
                value = self._graph.constant(node)
                return value.astype(np.float64 if value.dtype.kind == "f" else value.dtype, copy=False)
            case "Cast", x:
                self._reserve(x.size)
                dtype = DTYPES[node.attribute("DstT").type][0]
                return x.astype(np.float64 if dtype.kind == "f" else dtype)
            case "Shape", x:
                return np.array(x.shape, np.int64)
            case "Reshape", x, shape:
                self._reserve(0 if x.flags.c_contiguous else x.size)
                return _reshape(x, shape.tolist())
            case "ExpandDims", x, axis:
                return np.expand_dims(x, axis.item())
            case "Slice", x, begins, sizes:
                spans = zip(begins.tolist(), sizes.tolist(), strict=True)
                return x[tuple(slice(begin, None if size == -1 else begin + size) for begin, size in spans)]
            case "StridedSlice", x, *bounds:
                return _strided_slice(node, x, *bounds)
            case "Pack", *parts:
                self._reserve(sum(part.size for part in parts))
                return np.stack(parts, node.attribute("axis").i)
            case "ConcatV2", *parts, axis:
                self._reserve(sum(part.size for part in parts))
                return np.concatenate(parts, axis.item())
            case "Fill", shape, value:
                self._reserve(*shape.tolist())
                return np.full(shape.tolist(), value)
            case "Tile", x, counts:
                self._reserve(max(x.size, 1), *(max(count, 1) for count in counts.tolist()))
                return np.tile(x, counts.tolist())
            case "GatherV2", x, indices, axis if axis.item() == 0 and not node.attribute("batch_dims").i:
                self._reserve(indices.size, *x.shape[1:])
                return np.take(x, indices, 0)
            case "Sum" | "Mean" | "Prod" | "Max", x, axes:
                reduce = {"Sum": np.sum, "Mean": np.mean, "Prod": np.prod, "Max": np.max}[node.op]
                return reduce(x, tuple(axes.ravel().tolist()), keepdims=node.attribute("keep_dims").b)  # type: ignore[operator]
            case "Transpose", x, axes:
                return x.transpose(axes.tolist())
            case "Einsum", a, b if (equation := node.attribute("equation").s.decode()) in _EQUATIONS:
                self._reserve(max(b.size, a.size * a.shape[1]) if b.ndim == 3 else b.size)
                return np.einsum(equation, a, b)
            case "OneHot", indices, depth, on, off:
                self._reserve(indices.size, depth.item())
                return np.where(indices[..., None] == np.arange(depth.item()), on, off)
            case "MatrixDiag" | "MatrixDiagV3", diagonal, *_:
                self._reserve(diagonal.size, diagonal.shape[-1])
                return np.where(np.eye(diagonal.shape[-1], dtype=bool), diagonal[..., None], 0)
            case "Range", start, stop, step:
                self._reserve(int((stop.item() - start.item()) / step.item()) + 1)
                return np.arange(start, stop, step)
            case "BroadcastTo", x, shape:
                self._reserve(*shape.tolist())
                return np.broadcast_to(x, shape.tolist())
            case "Squeeze", x:
                return x.squeeze(tuple(node.attribute("squeeze_dims").list.i) or None)
            case "Where", x:
                self._reserve(x.size, x.ndim)
                return np.argwhere(x)
            case "Softmax", x:
                self._reserve(x.size)
                return softmax(x)
            case "FusedBatchNormV3", x, scale, shift, *_ if node.attribute("data_format").s == b"NCHW":
                self._reserve(x.size)  # how Keras normalises a layer in float32
                x = standardised(x, (0, 2, 3), node.attribute("epsilon").f)
                return x * scale[:, None, None] + shift[:, None, None]
        raise ValueError("no model that gradlib knows has this operation")
