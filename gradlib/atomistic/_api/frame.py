"""A labelled structure, and how a model reads it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradlib._core.advice import spelled
from gradlib.atomistic._api.arguments import checked_inputs
from gradlib.atomistic._engine.protocol import LocalModel
from gradlib.atomistic._neighbors.structure import Periodicity, Structure, checked_structure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Frame:
    """A structure and its labels, from `read_frames`. The numbers are float64, in Å and eV.

    Attributes:
        positions: [n, 3].
        types: [n], indices into `type_map`.
        cell: [3, 3], with a lattice vector in each row, and zeros for open axes.
        pbc: which axes are periodic.
        energy: of the whole structure. It is None if the `kind` is another, and so are the forces.
        forces: [n, 3].
        virial: [3, 3], which is minus the stress times the volume, or None.
        fparam: [fparams], or None.
        aparam: [n, aparams], or None.
        type_map: the name of each type.
        origin: the file and the frame's number in it.
        system: the DeePMD system or the file that it came from.
        hessian: [3n, 3n], atom by atom, or None.
        kind: the kind of model that the labels are for: "energy", "dipole" or "polarizability".
        total: the structure's dipole [3] or polarisability [3, 3], or None.
        atomic: that of each atom, [n, 3] or [n, 3, 3], or None. Rows that the data lacks are zero.
        atom_weight: [n], factors on the errors of `atomic`, or None.
    """

    positions: np.ndarray
    types: np.ndarray
    cell: np.ndarray
    pbc: Periodicity
    energy: Any
    forces: Any
    virial: np.ndarray | None
    fparam: np.ndarray | None
    aparam: np.ndarray | None
    type_map: tuple[str, ...]
    origin: str
    system: str = ""
    hessian: np.ndarray | None = None
    kind: str = "energy"
    total: np.ndarray | None = None
    atomic: np.ndarray | None = None
    atom_weight: np.ndarray | None = None

    @property
    def symbols(self) -> list[str]:
        """The name of each atom's type."""
        return [self.type_map[t] for t in self.types]

    def __repr__(self) -> str:
        return f"Frame({len(self.types)} atoms, from {self.origin})"


def checked_frames(frames: Iterable[Frame], kind: str = "energy") -> list[Frame]:
    listed: list[Frame] = [frames] if isinstance(frames, Frame) else list(frames)
    if not listed:
        raise ValueError("frames must hold at least one frame, but was empty")
    if others := [frame for frame in listed if not isinstance(frame, Frame)]:
        raise TypeError(f"frames must come from read_frames, but held a {type(others[0]).__name__}")
    if others := [frame for frame in listed if frame.kind != kind]:
        raise ValueError(
            f"frames must have {kind} labels, but {others[0].origin} was read for its {others[0].kind}; "
            f"give read_frames kind={kind!r}"
        )
    return listed


def structure_of(frame: Frame, type_map: tuple[str, ...]) -> Structure:
    """The frame's atoms, with their types numbered as in `type_map`."""
    types = frame.types if frame.type_map == type_map else spelled_like(type_map, frame.symbols)
    return checked_structure(type_map, frame.positions, types, frame.cell, frame.pbc)


def structure_for(frame: Frame, model: LocalModel) -> Structure:
    """The frame's atoms, with those of its `fparam` and `aparam` that the model takes."""
    fparam, aparam = (getattr(frame, name) if count else None for name, count in model.input_counts.items())
    return structure_of(frame, model.type_map)._replace(**checked_inputs(model, fparam, aparam, len(frame.types), np))


def spelled_like(type_map: tuple[str, ...], symbols: list[str]) -> list[str]:
    """`symbols` in the spelling of `type_map`. Case is ignored, unless that would make two types one, as CA and Ca."""
    spellings: dict[str, str] = {}
    for symbol in sorted(dict.fromkeys(symbols), key=lambda symbol: symbol not in type_map):
        matches = [name for name in (symbol, symbol.capitalize()) if name in type_map][:1]
        matches = matches or [name for name in type_map if name.lower() == symbol.lower()]
        if len(matches) != 1 or matches[0] in spellings.values():
            advice = f"; if it is one of those, give {option}" if (option := spelled("types", {symbol: "TYPE"})) else ""
            raise ValueError(f"the element {symbol!r} is not in type_map, which is {list(type_map)}{advice}")
        spellings[symbol] = matches[0]
    return [spellings[symbol] for symbol in symbols]
