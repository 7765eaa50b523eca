"""What a source of training data says about one frame, before it is checked."""

from typing import Any, NamedTuple


class Labelled(NamedTuple):
    origin: str
    """The file and the frame, for messages."""
    symbols: list[str]
    positions: Any
    cell: Any
    pbc: Any
    energy: Any
    forces: Any
    virial: Any
    fparam: Any
    aparam: Any
