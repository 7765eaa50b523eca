"""The record of a table, which the ops work on, and how it keeps an error only for as long as that is true."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float

from gradlib._core.arguments import is_traced
from gradlib.tabulate import hermite
from gradlib.tabulate.ends import TANGENTS, Ends, as_argument

_UNMEASURED: Any = object()
_MIXER = np.uint32(0x9E3779B1)


class TableError(NamedTuple):
    """A table's largest errors, each relative to that quantity's size, as `Table.fit` defines it."""

    value: ArrayLike
    slope: ArrayLike
    curvature: ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableRecord:
    """`Table` describes the other fields."""

    knots: Float[Array, "*stack rows+1"]
    coefficients: Float[Array, "*stack rows+2 terms M"]
    seal: Float[Array, "*stack 5"] = _UNMEASURED
    """The three errors, and a checksum of the table that they were measured on. Zeros if they never were.

    Users' checkpoints store this leaf under its name, so the name must stay.
    """
    ends: Ends = dataclasses.field(default=TANGENTS, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.seal is _UNMEASURED:
            object.__setattr__(self, "seal", _blank_seal(self.knots))

    @property
    def rows(self) -> int:
        """The number of intervals between knots, padding included."""
        return self.knots.shape[-1] - 1

    @property
    def width(self) -> int:
        """`M`, the number of outputs."""
        return self.coefficients.shape[-1]

    @property
    def order(self) -> int:
        """The number of derivatives that are matched at the knots, and so continuous."""
        return hermite.order_of(self.coefficients)

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self.coefficients.dtype

    @property
    def outside(self) -> Any:
        """What the table gives beyond its end knots, as its builder was told. A list, if a stack's members differ."""
        return as_argument(self.ends)

    @property
    def error(self) -> TableError | None:
        """The errors measured between the knots. None if they never were, or if the table has changed since.

        A traced table has NaN in place of None.
        """
        if self.dtype not in (np.float32, np.float64):
            return None
        table, xp = (self, jnp) if is_traced(self) else (jax.device_get(self), np)
        errors = table.seal[..., :3]
        holds = (_checksum(table, errors, xp) == table.seal[..., 3:]).all(-1, keepdims=True) & ~xp.isnan(errors)
        if xp is np and not holds.all():
            return None
        return TableError(*xp.moveaxis(xp.where(holds, errors, np.nan), -1, 0))


def with_error(table: Any, error: Any) -> Any:
    """`table` with `error`, a `TableError` or None, sealed to its present numbers."""
    if error is None:
        return dataclasses.replace(table, seal=_UNMEASURED)
    xp = jnp if is_traced((table, error)) else np
    errors = xp.stack(error, axis=-1).astype(table.dtype)
    seal = xp.concatenate([errors, _checksum(table, errors, xp)], axis=-1)
    return dataclasses.replace(
        table, seal=seal if xp is jnp or isinstance(table.knots, np.ndarray) else jax.device_put(seal)
    )


def table_dtype(dtype: DTypeLike) -> np.dtype:
    """`dtype` as JAX will store it, which must be float32 or float64."""
    stored = jax.dtypes.canonicalize_dtype(dtype)
    if stored not in (np.float32, np.float64):
        raise TypeError(f"a table must be float32 or float64, but was {stored}")
    return stored


def _blank_seal(knots: Any) -> Any:
    if not hasattr(knots, "shape"):  # this is a tree of axes
        return None
    shape = (*knots.shape[:-1], 5)
    if isinstance(knots, jax.ShapeDtypeStruct) and any(map(jax.export.is_symbolic_dim, shape)):
        return jax.ShapeDtypeStruct(shape, knots.dtype)
    return (jnp if any(map(jax.export.is_symbolic_dim, shape)) else np).zeros(shape, knots.dtype)


def _checksum(table: TableRecord, errors: Any, xp: Any) -> Any:
    """[*stack, 2]: 32 bits, as two floats from 1 to 65,536. Integers would stop `jax.grad` of a table."""
    stack = errors.shape[:-1]
    parts = (xp.asarray(array).reshape(*stack, -1) for array in (table.knots, table.coefficients, errors))
    flat = xp.concatenate(list(parts), axis=-1)
    words = (flat if xp is np else jax.lax.stop_gradient(flat)).view("uint32")
    words = words + xp.arange(words.shape[-1], dtype="uint32").reshape(*[1] * len(stack), -1) * _MIXER
    for _ in range(3):  # until every bit has reached every other, so that changes do not cancel in the sum
        words = (words ^ (words >> 15)) * _MIXER
    total = words.sum(-1, dtype="uint32", keepdims=True)
    return (xp.concatenate([total >> 16, total & 0xFFFF], axis=-1) + 1).astype(table.dtype)
