"""The tables in a compressed graph, and what its ops compute from them."""

import dataclasses
from typing import Any

import numpy as np

from gradlib.atomistic.formats.graphs.graph_def import Graph, GraphNode

OPS = tuple(f"TabulateFusion{kind}" for kind in ("", "SeA", "SeAtten", "SeR", "SeT"))

_TERMS = 6
_FAR = 1e30  # the ends of a table that covers everything


@dataclasses.dataclass(frozen=True, eq=False)
class StoredTable:
    """The table that replaces an embedding network. It has the methods of `Network` that the readers use."""

    input: GraphNode
    knots: np.ndarray
    rows: np.ndarray
    """[len(knots) - 1, 6, M]"""

    @classmethod
    def of(cls, graph: Graph, op: GraphNode) -> "StoredTable":
        data, info, x = graph.inputs(op)[:3]
        table, info = (graph.constant(graph.origin(node)) for node in (data, info))  # type: ignore[assignment]
        knots = _knots(op, info, len(table))
        rows = table[: len(knots) - 1].reshape(len(knots) - 1, -1, _TERMS).swapaxes(1, 2)
        return cls(x, knots.astype(table.dtype), rows)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """[..., 1] -> [..., M]. Beyond its ends, the table follows its tangents."""
        inside = x.clip(self.knots[0], self.knots[-1])
        row = np.searchsorted(self.knots[1:-1], inside[..., 0], side="right")
        offset, value, slope = inside - self.knots[row, None], 0.0, 0.0
        for power in reversed(range(_TERMS)):
            value, slope = value * offset + self.rows[row, power], slope * offset + value
        return value + slope * (x - inside)

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.rows.shape[-1]

    def equals(self, other: "StoredTable") -> bool:
        return np.array_equal(self.knots, other.knots) and np.array_equal(self.rows, other.rows)

    def zeroed(self) -> "StoredTable":
        return StoredTable(self.input, np.array([-_FAR, _FAR], self.knots.dtype), 0 * self.rows[:1])


def _knots(op: GraphNode, info: Any, most_rows: int) -> np.ndarray:
    """The knots in float64. As in the op, the number of rows in each evenly spaced part is rounded down."""
    lower, upper, end, fine, coarse = info[:5]
    parts = [(-end, lower, coarse)] * (op.op == "TabulateFusionSeT") + [(lower, upper, fine), (upper, end, coarse)]
    counts = [(stop - start) / stride for start, stop, stride in parts]
    if not all(0 <= count <= most_rows + 1 for count in counts) or not 0 < sum(map(round, counts)) <= most_rows:
        raise ValueError(f"the graph is damaged: the table of {op.name} lacks the rows that its table_info describes")
    for (start, stop, stride), count in zip(parts, counts):
        if count - int(count) > 4 * np.finfo(info.dtype).eps * count:
            raise ValueError(
                f"the table of {op.name} has a step of {stride:g}, which does not divide the range from {start:g} to "
                f"{stop:g}, so DeePMD-kit may read it a row off. Use the graph from before `dp compress`"
            )
    edges = [np.linspace(float(a), float(b), int(count), endpoint=False) for (a, b, _), count in zip(parts, counts)]
    return np.concatenate([*edges, [end]])


def result(graph: Graph, op: GraphNode, x: np.ndarray, weights: Any = None, gates: Any = 0.0) -> np.ndarray:
    """The output of one of `OPS`, for its inputs after the table and `table_info`."""
    table = StoredTable.of(graph, op)
    if op.op == "TabulateFusionSeR":
        return table(x[..., None])
    if op.op == "TabulateFusionSeT":
        return (weights[..., None] * table(x.reshape(*weights.shape, 1))).sum((1, 2))
    values = table(x.reshape(-1, 1)) * (1 + gates)
    return weights.swapaxes(1, 2) @ values.reshape(*weights.shape[:2], table.shape[1])
