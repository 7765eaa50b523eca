"""Checks on the atoms that a user hands to the host functions."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib._core.advice import or_option
from gradlib._core.arguments import is_traced

Periodicity = tuple[bool, bool, bool]


class Structure(NamedTuple):
    """Atoms that have been checked, as NumPy arrays."""

    positions: np.ndarray
    """[n, 3], float64."""
    types: np.ndarray
    """[n], int32."""
    cell: np.ndarray
    """[3, 3], float64, with zeros for the vectors of open axes."""
    pbc: Periodicity
    fparam: np.ndarray | None = None
    """[fparams]. If several structures are packed into one, there is a row for each atom."""
    aparam: np.ndarray | None = None
    """[n, aparams]"""


def checked_structure(type_map: Sequence[str], positions: Any, types: Any, cell: Any, pbc: Any) -> Structure:
    """The arguments of a host function in standard form. Raises ValueError if they describe no structure."""
    if is_traced((positions, cell, pbc)) or isinstance(types, jax.core.Tracer):
        raise TypeError(
            "positions, types and cell must be concrete here, but were traced; "
            "call model.neighbors outside of JAX's transformations, and model.energy inside"
        )
    positions = floats("positions", positions)
    if positions.shape == (0,):
        positions = positions.reshape(0, 3)
    if positions.ndim != 2 or positions.shape[1] != 3:
        raise ValueError(f"positions must have shape (n, 3), but had {positions.shape}")
    if not np.isfinite(positions).all():
        atom = np.flatnonzero(~np.isfinite(positions).all(1))[0]
        raise ValueError(f"positions must be finite, without NaN, but atom {atom} is at {positions[atom].tolist()}")
    periodic = _periodicity(pbc, cell)
    return Structure(positions, type_indices(type_map, types, len(positions)), _cell(cell, periodic), periodic)


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Puts `origin`, which names one of many structures, in front of a refusal."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def padded(array: np.ndarray, length: int, value: int = 0) -> np.ndarray:
    """`array` with rows of `value` added, up to `length`."""
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), value, array.dtype)])


def type_indices(type_map: Sequence[str], types: Any, atoms: int) -> np.ndarray:
    """Element symbols, or indices into `type_map`, as indices."""
    given = np.asarray(list(types) if hasattr(types, "formula") else types)  # NumPy cannot convert ase.Atoms.symbols
    if given.shape != (atoms,):
        found = f"was {types!r}" if given.ndim == 0 else f"had shape {given.shape}"
        raise ValueError(f"types must have one entry for each of the {atoms} atoms, but {found}")
    known = ", ".join(type_map)
    if given.dtype.kind in "USO":
        symbols, inverse = np.unique(given.astype(str), return_inverse=True)
        for symbol in symbols.tolist():
            if symbol not in type_map:
                naming = f"; name each atom's type in a column type_name{or_option('types', {symbol: 'TYPE'})}"
                advice = "" if all(map(_is_like_symbol, type_map)) else naming
                raise ValueError(f"the element {symbol!r} is unknown to this model, whose type_map is {known}{advice}")
        return np.array([type_map.index(symbol) for symbol in symbols], np.int32)[inverse]
    if atoms and given.dtype.kind not in "iu":
        raise TypeError(f"types must be integers or element symbols, but had dtype {given.dtype}")
    unknown = given[(given < 0) | (given >= len(type_map))]
    if unknown.size:
        raise ValueError(
            f"the type {unknown[0]} is unknown to this model: types must be symbols, "
            f"or indices from 0 to {len(type_map) - 1} into its type_map, which is {known}"
        )
    return given.astype(np.int32)


def _is_like_symbol(name: str) -> bool:
    return len(name) <= 2 and name.isalpha() and name.istitle() and name not in ("D", "T")


def floats(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype.kind != "c":
            return np.array(array, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    raise TypeError(f"{name} must be real, but had dtype {array.dtype}")


def _periodicity(pbc: Any, cell: Any) -> Periodicity:
    flags = np.asarray(cell is not None if pbc is None else pbc)
    if flags.shape not in ((), (3,)) or flags.dtype.kind not in "biu":
        raise ValueError(f"pbc must be one bool or three, but was {pbc!r}")
    a, b, c = np.broadcast_to(flags, 3).astype(bool).tolist()
    return a, b, c


def _cell(cell: Any, pbc: Periodicity) -> np.ndarray:
    if cell is None:
        if any(pbc):
            raise ValueError(f"cell must be given when pbc is {pbc}, but was None")
        return np.zeros((3, 3))
    cell = floats("cell", cell)
    if cell.shape != (3, 3):
        raise ValueError(f"cell must have shape (3, 3), with a lattice vector in each row, but had {cell.shape}")
    vectors = cell[list(pbc)]
    if not np.isfinite(vectors).all():
        raise ValueError(f"cell must be finite, but was {cell.tolist()}")
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if any(pbc) and (not lengths.all() or np.linalg.svd(vectors / lengths, compute_uv=False)[-1] < 1e-8):
        raise ValueError(
            f"the periodic vectors of the cell must be linearly independent and not zero, but were {vectors.tolist()}; "
            "for an open axis, set its pbc to False"
        )
    return np.where(np.array(pbc)[:, None], cell, 0.0)
