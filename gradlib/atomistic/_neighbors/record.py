"""The record of a neighbour list, which everything below the public `Neighbors` works on."""

import dataclasses
from typing import Any

from jax import Array
from jax.sharding import NamedSharding

from gradlib.atomistic._neighbors.layout import Blocks, Layout
from gradlib.atomistic._neighbors.structure import Periodicity
from gradlib.atomistic._runtime.tracing import STATIC, pytree

LEAST_SKIN = 0.1
"""In Å. A list reaches this far where its slots allow, whatever its `skin`, so that finite differences are right."""


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ListRecord:
    """`Neighbors` describes the other fields. An atom whose type is past the last is padding, and is in no block."""

    blocks: Blocks
    types: Array
    positions: Array
    cell: Array
    stretch: Array
    overflow: Array
    margins: Array
    """[parts]: how far beyond each cutoff the last search left no neighbour out. Negative if it left one inside."""
    assumed_open: Any
    """Whether the list is open only because it was given neither a cell nor `pbc`."""
    layout: Layout = dataclasses.field(metadata=STATIC)
    skin: float = dataclasses.field(metadata=STATIC)
    pbc: Periodicity = dataclasses.field(metadata=STATIC)
    sharding: NamedSharding | None = dataclasses.field(default=None, metadata=STATIC)
