"""The `Table`: a piecewise polynomial from one scalar to a vector."""

import dataclasses
import json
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

from gradlib._core.advice import offering
from gradlib._core.arguments import is_traced, one_of, static, static_int
from gradlib._core.meshes import under_any_sharding
from gradlib.tabulate import building, deepmd_layout, ends, hermite, measuring, ops, storage
from gradlib.tabulate.ends import Ends, Outside
from gradlib.tabulate.record import TableRecord, table_dtype, with_error
from gradlib.tabulate.sampling import Function


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table(TableRecord):
    """A piecewise polynomial `G` from one scalar to `M` values. A pytree; build it with one of the class methods.

    It matches a function's value and first `order` derivatives at each knot, in pieces of degree `2 order + 1`. Higher
    derivatives jump there. A stacked table has one more leading axis on every array, and `table[i]` is a member.

    Both end knots are inside the table. Every builder takes `outside`, which says what the table gives beyond them:
    `"tangent"` continues along the tangent, `"clamp"` keeps the end's value, `"zero"` gives 0 and `"nan"` gives NaN.
    A pair of these names the lower and the upper end. `"periodic"` repeats the table, whose two end knots are then the
    same point.

    An optimiser's step on a table itself tears it at the knots. Learn the arguments of `from_values` instead.

    >>> import gradlib, jax.numpy as jnp
    >>> table = gradlib.Table.fit(lambda x: jnp.stack([jnp.sin(x), jnp.exp(x)]), 0.0, 2.0, tol=1e-6)
    >>> table(1.0).round(5).tolist()
    [0.84147, 2.71828]

    Attributes:
        knots: the ends of the rows. A padded table repeats its first knot.
        coefficients: entry `[1 + i, p]` multiplies `(x - knots[i]) ** p`. The first and last rows serve the points
            outside.
    """

    @classmethod
    def from_function(
        cls, fn: Function, knots: ArrayLike | Sequence[float], *, order: int = 2, outside: Outside = "tangent"
    ) -> "Table":
        """The table of `fn`, a function from a scalar to a scalar or to shape `(M,)`, on any increasing `knots`.

        It works under `jit` and `grad`, so gradients reach the knots and whatever `fn` closes over. The table has the
        dtype of `fn`'s result. In rows built in float32, derivatives above `order` are coarse; `fit` avoids that.
        """
        points, order, names = building.checked_knots(knots), _checked_order(order), ends.checked(outside)
        return cls(*building.from_function(fn, points, order, names, may_jump=True), ends=names)

    @classmethod
    def from_values(
        cls,
        knots: ArrayLike | Sequence[float],
        values: ArrayLike,
        slopes: ArrayLike | None = None,
        curvatures: ArrayLike | None = None,
        *,
        outside: Outside = "tangent",
    ) -> "Table":
        """The table of order 2 through `values`, of shape `[len(knots), M]` or `[len(knots)]`.

        It has two continuous derivatives whatever the values, and is pure and linear in them: the way to learn a table.
        `slopes` and `curvatures` have the same shape. By default they are those of the quartic through the nearest
        five knots, so that each value moves only the rows around it. The two ends of a periodic table are one point,
        which takes the mean of the first and the last value. For rounded or noisy values, use `from_data`.
        """
        names = ends.checked(outside)
        return cls(*building.from_values(building.checked_knots(knots), values, slopes, curvatures, names), ends=names)

    @classmethod
    def from_data(
        cls,
        x: ArrayLike | Sequence[float],
        y: ArrayLike | Sequence[float],
        *,
        noise: ArrayLike | None = None,
        outside: Outside = "tangent",
    ) -> "Table":
        """A smooth table of order 2 through rounded or noisy samples, such as those of a file or a measurement.

        It is a least-squares spline with only as many knots as the samples justify, so their noise stays out of its
        slope and curvature. It is fitted on the host, and so not under `jit` or `grad`.

        >>> import gradlib, numpy as np
        >>> x = np.linspace(0, 3, 1000)
        >>> table = gradlib.Table.from_data(x, np.sin(x).round(6))
        >>> gradlib.tabulate.lookup(table, np.pi / 2, order=2).round(3).tolist()
        [-1.0]

        Args:
            x: shape `[n]`, in any order and perhaps with repeats. The table spans them, and that is its period if it
                is periodic.
            y: shape `[n]` or `[n, M]`. The table has its dtype.
            noise: the standard deviation of `y`: a number, one for each column, or an array like `y`. If it is None, it
                is estimated along each column, from the digits of the samples and from their scatter.
            outside: what the table gives beyond the least and the greatest `x`.
        """
        from gradlib.tabulate import smoothing  # SciPy's splines are slow to import

        names = ends.checked(outside)
        knots, coefficients = smoothing.fitted(x, y, noise, names == ends.PERIODIC)
        dtype = table_dtype("float32" if np.asarray(y).dtype == np.float32 else float)
        return cls._from_host(knots, ends.with_end_rows(coefficients, names), None, dtype, names)

    @classmethod
    @offering("max_rows")
    def fit(
        cls,
        fn: Function,
        lower: float,
        upper: float,
        *,
        tol: float = 1e-7,
        rtol: float | None = None,
        atol: float | None = None,
        order: int = 2,
        max_rows: int = 8192,
        dtype: DTypeLike | None = None,
        outside: Outside = "tangent",
    ) -> "Table":
        """The table of `fn` on `[lower, upper]`, with knots placed by measured error.

        The fit runs in float64, even when x64 is off, and is then cast; `error` includes what the cast adds.

        Args:
            fn: a smooth function from a scalar to a scalar or to shape `(M,)`. `jax.tree_util.Partial`s that differ
                only in their arrays share one compilation.
            lower: the first knot.
            upper: the last knot.
            tol: bounds the error of the value and of `order` derivatives, each relative to its largest magnitude over
                the range and the outputs; or, away from a steep wall, to 16 times its magnitude nearby. Rounding puts
                a floor under it, at about 1e-9.
            rtol: with this or `atol`, in place of `tol`, each output and derivative is held to
                `atol + rtol * |its value there|`. The one that is not given is 0. A function needs `atol` if it or one
                of those derivatives passes through zero.
            atol: see `rtol`.
            order: from 1 to 4, the number of derivatives that are matched, continuous, and held to the tolerance.
            max_rows: the most rows allowed.
            dtype: float32 or float64. The default is JAX's.
            outside: what the table gives below `lower` and above `upper`.

        Raises:
            ValueError: if `fn` is not finite somewhere, or the tolerance cannot be met. Both name the place.
        """
        order, max_rows = _checked_order(order), static_int("max_rows", max_rows, minimum=1)
        dtype, names = table_dtype(float if dtype is None else dtype), ends.checked(outside)
        knots, coefficients, error = building.fitted(
            fn, (lower, upper), (tol, rtol, atol), order, max_rows, dtype, names == ends.PERIODIC
        )
        return cls._from_host(knots, ends.with_end_rows(coefficients, names), error, dtype, names)

    @classmethod
    def from_deepmd(
        cls,
        table: ArrayLike,
        table_info: ArrayLike | Sequence[float],
        *,
        angular: bool = False,
        outside: Outside = "tangent",
    ) -> "Table":
        """A table in DeePMD-kit's layout. It is differentiable in `table`; `table_info` must be concrete.

        Args:
            table: shape `(rows, 6 M)`. Spare rows at the end are dropped.
            table_info: `[lower, upper, max, stride0, stride1, check_frequency]`.
            angular: whether the rows start at `-max`, as those of the three-body descriptors do.
            outside: what the table gives beyond its ends. DeePMD-kit follows the tangents.
        """
        table, names = jnp.asarray(table), ends.checked(outside)
        table_dtype(table.dtype)
        knots, coefficients = deepmd_layout.read(table, static("table_info", table_info), bool(angular))
        return cls(*building.with_ends(knots, coefficients, names), ends=names)

    @classmethod
    def stack(cls, tables: Sequence["Table"]) -> "Table":
        """Tables of one width and dtype as one, whose members `which` picks. Each keeps its `outside`.

        Shorter ones are padded.
        """
        tables = list(tables)
        if not tables or not all(isinstance(table, Table) for table in tables):
            raise ValueError(f"tables must be one or more Tables, but was {tables!r}")
        if len(dtypes := {table.dtype.name for table in tables}) > 1:
            raise TypeError(f"tables must have one dtype, but had {sorted(dtypes)}")
        if len(shapes := {(*table.knots.shape[:-1], table.width) for table in tables}) > 1:
            raise ValueError(f"tables must have one width and one stack shape, but had {sorted(shapes)}")
        if len(orders := {table.order for table in tables}) > 1:
            raise ValueError(f"tables must have one order, but had {sorted(orders)}")
        rows = max(table.rows for table in tables)
        names = ends.of_stack([table.ends for table in tables], tables[0].knots.shape[:-1])
        members = (dataclasses.replace(table.padded(rows), ends=names) for table in tables)
        return jax.tree.map(lambda *parts: under_any_sharding(jnp.stack)(parts), *members)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Table":
        """The table that `save` wrote. A float64 file is cast, with a warning, while x64 is off."""
        (knots, coefficients, error), names = storage.load(path)
        dtype = table_dtype(knots.dtype)
        if dtype != knots.dtype:
            warnings.warn(f"{path} holds a float64 table, read as float32 because jax_enable_x64 is off", stacklevel=2)
        return cls._from_host(knots, coefficients, error, dtype, names)

    def __call__(self, x: ArrayLike, *, which: ArrayLike | None = None) -> Float[Array, "... M"]:
        """`lookup(table, x, which=which)`."""
        return ops.lookup(self, x, which=which)

    def covers(self, x: ArrayLike, *, which: ArrayLike | None = None) -> Bool[Array, "..."]:
        """Whether each `x` lies between the end knots: of member `which`, or else of every member.

        A periodic table covers every finite `x`.
        """
        lower, upper, x = self.knots[..., 0], self.knots[..., -1], jnp.asarray(x, self.dtype)
        if (is_periodic := ends.are(ops.ends_for_points(self), "periodic")[..., 0]).any():
            largest = jnp.finfo(self.dtype).max
            lower, upper = jnp.where(is_periodic, -largest, lower), jnp.where(is_periodic, largest, upper)
        if which is None:
            return (x >= lower.max()) & (x <= upper.min())
        lower, upper = (end.at[which].get(mode="fill", wrap_negative_indices=False) for end in (lower, upper))
        return (x >= lower) & (x <= upper)

    def astype(self, dtype: DTypeLike) -> "Table":
        """The table in float32 or float64. `error` grows by what a cast adds, or is dropped if that is traced."""
        dtype = table_dtype(dtype)
        if dtype.itemsize >= self.dtype.itemsize or is_traced(self):
            cast = Table(jnp.asarray(self.knots, dtype), jnp.asarray(self.coefficients, dtype), ends=self.ends)
            return with_error(cast, self.error if dtype.itemsize >= self.dtype.itemsize else None)
        return self._from_host(*self._to_host(), dtype, self.ends)

    def padded(self, rows: int) -> "Table":
        """The same function with `rows` rows, so that tables of different lengths share a compilation."""
        extra = static_int("rows", rows, minimum=self.rows) - self.rows
        if not extra:
            return self
        leading, xp = [(0, 0)] * (self.knots.ndim - 1), hermite.namespace(self.knots, self.coefficients)
        knots = xp.pad(self.knots, [*leading, (extra, 0)], mode="edge")
        coefficients = xp.pad(self.coefficients, [*leading, (extra, 0), (0, 0), (0, 0)], mode="edge")
        return with_error(Table(knots, coefficients, ends=self.ends), self.error)

    def with_function(self, fn: Function) -> "Table":
        """The table of `fn` with these knots, this order and this `outside`, and with no `error`.

        It works under `jit`, `grad` and `vmap`.
        """
        self._require_single("with_function")
        if ends.differ(self.ends):
            raise ValueError(
                f"with_function needs one outside, but this table is mapped over a stack with outside={self.outside}; "
                "take each member with table[i]"
            )
        built = building.from_function(fn, self.knots, self.order, self.ends, is_padded=True, may_jump=True)
        return Table(*built, ends=self.ends)

    def measure(self, fn: Function) -> "Table":
        """The same table, with `error` measured against `fn`."""
        self._require_single("measure")
        knots, coefficients, _ = self._to_host()
        return self._from_host(knots, coefficients, measuring.measure(knots, coefficients, fn), self.dtype, self.ends)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the table and its `error` to exactly `path`, as a NumPy .npz archive with a format version."""
        storage.save(path, self._to_host(), self.ends)

    def to_deepmd(self) -> tuple[Array, Array]:
        """`(table, table_info)` in DeePMD-kit's layout, which allows only even knots in up to three parts."""
        self._require_single("to_deepmd")
        if self.order != 2:
            raise ValueError(f"the table must have order 2 for DeePMD's layout, but had order {self.order}")
        if self.ends != ends.TANGENTS:
            raise ValueError(f"the table must have outside='tangent' for DeePMD's layout, but had {self.outside!r}")
        knots = np.asarray(static("knots", self.knots))
        padding = int(np.sum(knots[1:] == knots[0]))
        return deepmd_layout.write(knots[padding:], self.coefficients[padding:])

    def __getitem__(self, member: int) -> "Table":
        if self.knots.ndim == 1:
            raise TypeError("only a stacked table has members")
        if not -len(self.knots) <= static_int("member", member) < len(self.knots):
            raise IndexError(f"the stack has {len(self.knots)} members, and so no member {member}")
        own = jax.tree.map(lambda array: array[member], self)
        return dataclasses.replace(own, ends=ends.of_member(self.ends, member))

    def __repr__(self) -> str:
        if not all(hasattr(array, "shape") and array.ndim for array in (self.knots, self.coefficients)):
            return f"Table({self.knots!r}, {self.coefficients!r}, {self.seal!r})"  # a tree of axes or the like
        stack = f"stack={self.knots.shape[:-1]}, " if self.knots.ndim > 1 else ""
        outside = "" if self.ends == ends.TANGENTS else f", outside={self.outside!r}"
        return f"Table({stack}rows={self.rows}, width={self.width}, dtype={self.dtype}{outside})"

    @classmethod
    def _from_host(
        cls, knots: np.ndarray, coefficients: np.ndarray, error: np.ndarray | None, dtype: Any, names: Ends
    ) -> "Table":
        if dtype != knots.dtype:
            members = [measuring.cast(knots[i], coefficients[i], dtype) for i in np.ndindex(knots.shape[:-1])]
            shapes = knots.shape, coefficients.shape, (*knots.shape[:-1], 3)
            knots, coefficients, added = (np.reshape(part, shape) for part, shape in zip(zip(*members), shapes))
            error = None if error is None else error + added
        errors = None if error is None else list(np.moveaxis(error, -1, 0))
        return jax.device_put(with_error(cls(knots, coefficients, ends=names), errors))  # type: ignore[arg-type]

    def _to_host(self) -> storage.Arrays:
        error = static("the table", self).error
        return np.asarray(self.knots), np.asarray(self.coefficients), None if error is None else np.stack(error, -1)

    def _require_single(self, method: str) -> None:
        if self.knots.ndim != 1:
            raise ValueError(f"{method} needs a single table, but this one is stacked; take a member with table[i]")


jax.export.register_pytree_node_serialization(
    Table,
    serialized_name="gradlib.Table",
    serialize_auxdata=lambda static_fields: json.dumps(static_fields[0]).encode(),
    deserialize_auxdata=lambda data: (ends.from_names(np.array(json.loads(bytes(data)))),),
)


def _checked_order(order: Any) -> int:
    return one_of("order", static_int("order", order), hermite.ORDERS)
