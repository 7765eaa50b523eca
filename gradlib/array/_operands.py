"""Turns what callers pass into arrays, and refuses what would change a value on the way."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from gradlib._core import arguments
from gradlib._core.arguments import is_traced, static, static_axis, static_ints
from gradlib._core.compiling import ONLY_INTEGERS, report_fault

Operand: TypeAlias = ArrayLike | Sequence[Any]
"""An array, a Python scalar or a nested list of them."""

Integers: TypeAlias = Annotated[Operand, ONLY_INTEGERS]
"""The same, for indices, lengths and tokens."""

Shape: TypeAlias = tuple[int, ...]

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def as_array(name: str, value: Operand, *, min_rank: int = 0) -> jax.Array:
    """`value` as a JAX array with at least `min_rank` axes."""
    if not isinstance(value, jax.Array | int | float | complex):
        value = _read(name, value)
    array = arguments.as_array(name, value)
    if array.ndim < min_rank:
        raise ValueError(f"{name} must have rank {min_rank} or more, but had shape {array.shape}")
    return array


def as_dtype(name: str, value: Operand, dtype: DTypeLike) -> jax.Array:
    """`value` in `dtype`. Floats may be rounded, but no fraction or imaginary part is cut off."""
    known, dtype = _read(name, value), jnp.dtype(dtype)
    if not isinstance(known, jax.core.Tracer) and _kind(dtype) <= 1 and _kind(known.dtype) <= 2:
        arguments.require_exact(name, known, jax.dtypes.canonicalize_dtype(dtype))
    elif _kind(known.dtype) > _kind(dtype):
        raise TypeError(f"{name} must fit the dtype {dtype}, but was {known.dtype}")
    elif _kind(known.dtype) == _kind(dtype) == 1 and not np.can_cast(known.dtype, dtype):
        cast = jnp.asarray(known, dtype)  # it is traced, so an integer that wraps cannot be refused
        return spoiled(cast, (cast.astype(known.dtype) != known) | ((cast < 0) != (known < 0)))
    return jnp.asarray(known, dtype)


def as_floats(name: str, value: Operand) -> jax.Array:
    """`value`, which must hold real floats. Python's integers count as such."""
    array = as_array(name, value)
    if _is_python(value) and _kind(array.dtype) == 1:
        return array.astype(float)
    if _kind(array.dtype) != 2:
        raise TypeError(f"{name} must hold real floats, but was {array.dtype}")
    return array


def as_integers(name: str, value: Operand) -> jax.Array | np.ndarray:
    """`value`, which must hold integers: a NumPy array if they are known, so that they can be checked."""
    array = _read(name, value)
    if array.size == 0 and _is_python(value):
        return array.astype(np.int32)
    if _kind(array.dtype) != 1:
        raise TypeError(f"{name} must hold integers, but was {array.dtype}")
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def as_lengths(name: str, value: Operand, shape: Shape, limit: int) -> tuple[jax.Array, jax.Array | None]:
    """Sequence lengths in [0, `limit`]. Traced ones cannot be refused, so it also says which of them it clipped."""
    lengths = as_integers(name, value)
    if lengths.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but had {lengths.shape}")
    if isinstance(lengths, np.ndarray):
        if (bad := lengths[(lengths < 0) | (lengths > limit)]).size:
            raise ValueError(f"{name} must lie in [0, {limit}], but held {bad[0]}")
        return jnp.asarray(lengths.astype(np.int32)), None
    most: Any = limit if jax.export.is_symbolic_dim(limit) else min(limit, jnp.iinfo(lengths.dtype).max)
    clipped = jnp.clip(lengths, 0, jnp.asarray(most, lengths.dtype))
    return clipped.astype(jnp.int32), clipped != lengths


def missing_value(dtype: DTypeLike) -> Any:
    """What stands for a result that compiled code could not refuse: NaN, or for integers what `jnp.take` fills in."""
    if _kind(dtype) != 1:
        return True if _kind(dtype) == 0 else np.nan
    return jnp.iinfo(dtype).min or jnp.iinfo(dtype).max


def spoiled(result: jax.Array, is_bad: jax.Array | None) -> jax.Array:
    """`result`, with the `missing_value` where `is_bad`. The derivatives of floats are NaN there too."""
    if is_bad is None:
        return result
    report_fault(lambda: is_bad)
    if _kind(result.dtype) <= 1:
        return jnp.where(is_bad, result.dtype.type(missing_value(result.dtype)), result)
    factor = jnp.where(is_bad, np.nan, 1).astype(result.real.dtype)
    if jnp.iscomplexobj(result):
        return jax.lax.complex(result.real * factor, result.imag * factor)
    return result * factor


def alike(**operands: Operand) -> list[jax.Array]:
    """The operands in the dtype of the first, unless that is a Python value, which adapts to the others."""
    name, first = next(iter(operands.items()))
    adapts = _is_python(first) or getattr(first, "weak_type", False)
    dtype = common_dtype(operands if adapts else {name: first})
    return [as_dtype(name, value, dtype) for name, value in operands.items()]


def promoted(name: str, values: Sequence[Operand]) -> list[jax.Array]:
    """A list of one or more operands, in their common dtype."""
    operands = named_items(name, values)
    if not operands:
        raise ValueError(f"{name} must hold at least one array, but was empty")
    dtype = common_dtype(operands)
    return [as_dtype(name, value, dtype) for name, value in operands.items()]


def named_items(name: str, values: Any) -> dict[str, Any]:
    """The items of a list or tuple, each under the name by which an error should call it."""
    if not isinstance(values, list | tuple):
        raise ValueError(f"{name} must be a list, but was a {type(values).__name__}")
    return {f"{name}[{i}]": value for i, value in enumerate(values)}


def common_dtype(operands: dict[str, Operand]) -> np.dtype:
    """JAX's promotion, with a list of Python numbers as weak as a single one."""
    arrays = [(_is_python(value), _read(name, value)) for name, value in operands.items()]
    return jnp.result_type(*((False, 0, 0.0, 0j)[_kind(x.dtype)] if weak else x for weak, x in arrays))


def require_scalar(name: str, value: jax.Array) -> None:
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, but had shape {value.shape}")


def require_broadcast(name: str, shape: Shape, target: Shape) -> None:
    if len(shape) > len(target) or any(n not in (1, m) for n, m in zip(shape[::-1], target[::-1])):
        raise ValueError(f"{name} must broadcast to shape {target}, but had shape {shape}")


def per_axis(name: str, values: Any, rank: int, *, minimum: int | None = None) -> tuple[int, ...]:
    """One static integer for each of `rank` axes."""
    numbers = static_ints(name, values, minimum=minimum)
    if len(numbers) != rank:
        raise ValueError(f"{name} must have {rank} entries, one for each axis, but was {list(numbers)}")
    return numbers


def pairs_per_axis(name: str, values: Any, rank: int) -> tuple[Shape, ...]:
    """One static `[before, after]` for each of `rank` axes, with nothing negative."""
    rows = np.asarray(values).tolist() if isinstance(static(name, values), np.ndarray | jax.Array) else values
    pairs = tuple(static_ints(item, row, minimum=0) for item, row in named_items(name, rows).items())
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{name} must be {rank} pairs [before, after], but was {values!r}")
    return pairs


def distinct_axes(name: str, values: Any, rank: int) -> tuple[int, ...]:
    """A static axis or list of axes, counted from the front."""
    numbers = [values] if is_single(name, values) else static_ints(name, values)
    axes = tuple(static_axis(name, number, rank) for number in numbers)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name} must name each axis at most once, but was {values!r}")
    return axes


def is_single(name: str, value: Any) -> bool:
    """Whether a static argument is one value, and not a list of them."""
    return not isinstance(static(name, value), Sequence) and np.ndim(value) == 0


def static_dtype(name: str, value: DTypeLike) -> np.dtype:
    static(name, value)
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = np.dtype(object)
    if _kind(dtype) == len(_KINDS):
        raise TypeError(f"{name} must be a numeric dtype or its name, but was {value!r}")
    return dtype


def static_flag(name: str, value: Any) -> bool:
    if not is_single(name, value) or value not in (False, True):
        raise ValueError(f"{name} must be True or False, but was {value!r}")
    return bool(value)


def _read(name: str, value: Any) -> jax.Array | np.ndarray:
    """An array that stays on the host unless it holds JAX arrays: inside `jit`, JAX would turn it into a tracer."""
    if isinstance(value, jax.Array):
        return value
    try:
        traced = is_traced(value)
        array = jnp.asarray(value) if traced else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if _kind(array.dtype) == len(_KINDS):
        raise TypeError(f"{name} must hold numbers, but was {value!r:.80}")
    return array


def _is_python(value: Any) -> bool:
    return all(type(leaf) in (bool, int, float, complex) for leaf in jax.tree.leaves(value))


def _kind(dtype: DTypeLike) -> int:
    """0 for booleans, 1 for integers, 2 for floats, 3 for complex numbers and 4 for the rest."""
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))
