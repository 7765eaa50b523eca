"""The `Table`: a piecewise quintic from one scalar to a vector."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from gradlib._core.arguments import static, static_int
from gradlib.tabulate import deepmd_layout, fitting, measuring, quintic, storage
from gradlib.tabulate.measuring import TableError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A piecewise quintic `G` from one scalar to `M` values. A pytree; build it with one of the class methods.

    It matches a function's value, slope and curvature at each knot. Both end knots are inside it, and beyond them it
    continues along the tangent. From order 3 its derivatives jump at the knots. A stacked table has one more leading
    axis on every array, and `table[i]` is a member.

    >>> import gradlib, jax.numpy as jnp
    >>> table = gradlib.Table.fit(lambda x: jnp.stack([jnp.sin(x), jnp.exp(x)]), 0.0, 2.0, tol=1e-6)
    >>> gradlib.tabulate.lookup(table, 1.0, order=2).round(5).tolist()
    [-0.84147, 2.71828]

    Attributes:
        knots: the ends of the rows. They get no gradient. A padded table repeats its first knot.
        coefficients: entry `[1 + i, p]` multiplies `(x - knots[i]) ** p`. The first and last rows are the tangents.
        error: the errors measured between the knots, or None if they never were.
    """

    knots: Float[Array, "*stack rows+1"]
    coefficients: Float[Array, "*stack rows+2 6 M"]
    error: TableError | None = None

    @classmethod
    def from_function(cls, fn: quintic.Function, knots: ArrayLike | Sequence[float]) -> "Table":
        """The table of `fn`, a function from a scalar to shape `(M,)`, on any increasing `knots`.

        It works under `jit` and `grad`, so gradients reach whatever `fn` closes over. The table has the dtype of
        `fn`'s result. Rows built in float32 have coarse third derivatives; `fit` avoids that.
        """
        leaves = jax.tree.leaves(knots)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            _require_increasing(np.asarray(knots, "float64"))
        points = jnp.asarray(knots)
        if points.ndim != 1 or len(points) < 2:
            raise ValueError(f"knots must be a vector of 2 or more points, but had shape {points.shape}")
        points = jax.lax.stop_gradient(points if jnp.issubdtype(points.dtype, jnp.floating) else points.astype(float))
        return cls._through(fn, points, jnp.diff(points) > 0)

    @classmethod
    def fit(
        cls,
        fn: quintic.Function,
        lower: float,
        upper: float,
        *,
        tol: float = 1e-7,
        max_rows: int = 8192,
        dtype: DTypeLike | None = None,
    ) -> "Table":
        """The table of `fn` on `[lower, upper]`, with knots placed by measured error.

        The fit runs in float64, even when x64 is off, and is then cast; `error` includes what the cast adds.

        Args:
            fn: a smooth function from a scalar to shape `(M,)`. `jax.tree_util.Partial`s that differ only in their
                arrays share one compilation.
            lower: the first knot.
            upper: the last knot.
            tol: bounds the error of value, slope and curvature, each relative to its largest magnitude over the
                range and the outputs. Rounding puts a floor under it, at about 1e-9.
            max_rows: the most rows allowed.
            dtype: float32 or float64. The default is JAX's.

        Raises:
            ValueError: if `fn` is not finite somewhere, or `tol` cannot be met. Both name the place.
        """
        lower, upper, tol = (float(static(*pair)) for pair in [("lower", lower), ("upper", upper), ("tol", tol)])
        if not -np.inf < lower < upper < np.inf:
            raise ValueError(f"lower and upper must be finite with lower < upper, but were {lower} and {upper}")
        if not 0 < tol < np.inf:
            raise ValueError(f"tol must be a positive number, but was {tol}")
        dtype = table_dtype(float if dtype is None else dtype)
        room_for_cast = 0 if dtype == np.float64 else min(tol / 2, 4 * float(np.finfo(dtype).eps))
        found = fitting.fit(fn, lower, upper, tol, static_int("max_rows", max_rows, minimum=1), room_for_cast)
        return cls._from_host(found.knots, found.coefficients, found.errors.max(axis=0), dtype)

    @classmethod
    def from_deepmd(
        cls, table: ArrayLike, table_info: ArrayLike | Sequence[float], *, angular: bool = False
    ) -> "Table":
        """A table in DeePMD-kit's layout. It is differentiable in `table`; `table_info` must be concrete.

        Args:
            table: shape `(rows, 6 M)`. Spare rows at the end are dropped.
            table_info: `[lower, upper, max, stride0, stride1, check_frequency]`.
            angular: whether the rows start at `-max`, as those of the three-body descriptors do.
        """
        table = jnp.asarray(table)
        table_dtype(table.dtype)
        return cls(*deepmd_layout.read(table, static("table_info", table_info), bool(angular)))

    @classmethod
    def stack(cls, tables: Sequence["Table"]) -> "Table":
        """Tables of one width and dtype as one, whose members `which` picks. Shorter ones are padded."""
        tables = list(tables)
        if not tables or not all(isinstance(table, Table) for table in tables):
            raise ValueError(f"tables must be one or more Tables, but was {tables!r}")
        if len(dtypes := {table.dtype.name for table in tables}) > 1:
            raise TypeError(f"tables must have one dtype, but had {sorted(dtypes)}")
        if len(shapes := {(*table.knots.shape[:-1], table.width) for table in tables}) > 1:
            raise ValueError(f"tables must have one width and one stack shape, but had {sorted(shapes)}")
        if any(table.error is None for table in tables):
            tables = [dataclasses.replace(table, error=None) for table in tables]
        rows = max(table.rows for table in tables)
        return jax.tree.map(lambda *parts: jnp.stack(parts), *(table.padded(rows) for table in tables))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Table":
        """The table that `save` wrote. A float64 file is cast, with a warning, while x64 is off."""
        knots, coefficients, error = storage.load(path)
        dtype = table_dtype(knots.dtype)
        if dtype != knots.dtype:
            warnings.warn(f"{path} holds a float64 table, read as float32 because jax_enable_x64 is off", stacklevel=2)
        return cls._from_host(knots, coefficients, error, dtype)

    @property
    def rows(self) -> int:
        """The number of intervals between knots, padding included."""
        return self.knots.shape[-1] - 1

    @property
    def width(self) -> int:
        """`M`, the number of outputs."""
        return self.coefficients.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self.coefficients.dtype

    def covers(self, x: ArrayLike, *, which: ArrayLike | None = None) -> Bool[Array, "..."]:
        """Whether each `x` lies between the end knots: of member `which`, or else of every member."""
        lower, upper, x = self.knots[..., 0], self.knots[..., -1], jnp.asarray(x, self.dtype)
        if which is None:
            return (x >= lower.max()) & (x <= upper.min())
        lower, upper = (end.at[which].get(mode="fill", wrap_negative_indices=False) for end in (lower, upper))
        return (x >= lower) & (x <= upper)

    def astype(self, dtype: DTypeLike) -> "Table":
        """The table in float32 or float64. `error` grows by what a cast adds, or is dropped if that is traced."""
        dtype = table_dtype(dtype)
        if dtype.itemsize >= self.dtype.itemsize:
            return jax.tree.map(lambda array: jnp.asarray(array, dtype), self)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            return Table(self.knots.astype(dtype), self.coefficients.astype(dtype))
        return self._from_host(*self._to_host(), dtype)

    def padded(self, rows: int) -> "Table":
        """The same function with `rows` rows, so that tables of different lengths share a compilation."""
        extra = static_int("rows", rows, minimum=self.rows) - self.rows
        if not extra:
            return self
        leading = [(0, 0)] * (self.knots.ndim - 1)
        knots = jnp.pad(self.knots, [*leading, (extra, 0)], mode="edge")
        return Table(knots, jnp.pad(self.coefficients, [*leading, (extra, 0), (0, 0), (0, 0)], mode="edge"), self.error)

    def with_function(self, fn: quintic.Function) -> "Table":
        """The table of `fn` on these knots, with no `error`. It works under `jit`, `grad` and `vmap`."""
        self._require_single("with_function")
        return self._through(fn, jax.lax.stop_gradient(self.knots), True)

    def measure(self, fn: quintic.Function) -> "Table":
        """The same table, with `error` measured against `fn`."""
        self._require_single("measure")
        knots, coefficients, _ = self._to_host()
        return self._from_host(knots, coefficients, measuring.measure(knots, coefficients, fn), self.dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the table and its `error` to exactly `path`, as a NumPy .npz archive with a format version."""
        storage.save(path, *self._to_host())

    def to_deepmd(self) -> tuple[Array, Array]:
        """`(table, table_info)` in DeePMD-kit's layout, which allows only even knots in up to three parts."""
        self._require_single("to_deepmd")
        knots = np.asarray(static("knots", self.knots))
        padding = int(np.sum(knots[1:] == knots[0]))
        return deepmd_layout.write(knots[padding:], self.coefficients[padding:])

    def __getitem__(self, member: int) -> "Table":
        if self.knots.ndim == 1:
            raise TypeError("only a stacked table has members")
        if not -len(self.knots) <= static_int("member", member) < len(self.knots):
            raise IndexError(f"the stack has {len(self.knots)} members, and so no member {member}")
        return jax.tree.map(lambda array: array[member], self)

    def __repr__(self) -> str:
        if not all(hasattr(array, "shape") and array.ndim for array in (self.knots, self.coefficients)):
            return f"Table({self.knots!r}, {self.coefficients!r}, {self.error!r})"  # a tree of axes or the like
        stack = f"stack={self.knots.shape[:-1]}, " if self.knots.ndim > 1 else ""
        return f"Table({stack}rows={self.rows}, width={self.width}, dtype={self.dtype})"

    @classmethod
    def _through(cls, fn: quintic.Function, knots: Array, increases: ArrayLike) -> "Table":
        samples = quintic.value_slope_curvature(fn, knots)
        rounded = knots.astype(table_dtype(samples.dtype))
        if rounded.dtype.itemsize < knots.dtype.itemsize:
            return cls._through(fn, rounded, jnp.diff(rounded) > 0)
        if not any(isinstance(a, jax.core.Tracer) for a in (knots, samples, increases)):
            measuring.require_finite(np.asarray(knots), np.asarray(samples))
            if not np.all(increases):
                _require_increasing(np.asarray(knots))
        # Traced knots cannot be refused.
        return cls(rounded, _interpolate(rounded, samples * jnp.where(jnp.all(increases), 1.0, jnp.nan)))

    @classmethod
    def _from_host(cls, knots: np.ndarray, coefficients: np.ndarray, error: np.ndarray | None, dtype: Any) -> "Table":
        if dtype != knots.dtype:
            members = [measuring.cast(knots[i], coefficients[i], dtype) for i in np.ndindex(knots.shape[:-1])]
            shapes = knots.shape, coefficients.shape, (*knots.shape[:-1], 3)
            knots, coefficients, added = (np.reshape(part, shape) for part, shape in zip(zip(*members), shapes))
            error = None if error is None else error + added
        errors = None if error is None else TableError(*np.moveaxis(error.astype(dtype), -1, 0))
        return jax.device_put(cls(knots, coefficients, errors))  # type: ignore[arg-type]

    def _to_host(self) -> storage.Arrays:
        error = None if static("the table", self).error is None else np.stack(jax.device_get(self.error), axis=-1)
        return np.asarray(self.knots), np.asarray(self.coefficients), error

    def _require_single(self, method: str) -> None:
        if self.knots.ndim != 1:
            raise ValueError(f"{method} needs a single table, but this one is stacked; take a member with table[i]")


_interpolate = jax.jit(quintic.interpolate)


def table_dtype(dtype: DTypeLike) -> np.dtype:
    """`dtype` as JAX will store it, which must be float32 or float64."""
    stored = jax.dtypes.canonicalize_dtype(dtype)
    if stored not in (np.float32, np.float64):
        raise TypeError(f"a table must be float32 or float64, but was {stored}")
    return stored


def _require_increasing(knots: np.ndarray) -> None:
    if knots.ndim != 1:
        return
    is_bad = ~np.isfinite(knots) | np.concatenate([[False], ~(knots[1:] > knots[:-1])])[: len(knots)]
    if is_bad.any():
        i = int(np.argmax(is_bad))
        after = f", after {knots[i - 1]}" if i else ""
        raise ValueError(f"knots must be finite and strictly increasing, but knot {i} was {knots[i]}{after}")
