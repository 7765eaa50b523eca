"""How to describe an op to the suite in test_every_op.py.

Each file in cases/ exports `CASES`, a list with at least one `Case` for each catalogued op of its family:

    Case(
        "array.gather",
        [
            Call(Diff(3, 4), Held([2, 0, 2]), axis=-1),  # the first call gets every check
            Call(Diff(0, 4), Held([1]), axis=1),  # further calls: value and gradient, in float64
        ],
        dtypes=ALL,
    )

The first call is checked against the oracle in value and at orders 1 to 3, in forward mode, eagerly, under `jit`,
`vmap` and `shard_map`, with its first axis sharded over an explicit mesh axis, and in each of `dtypes`. The oracle is
JAX's own derivative of the op's body: the op, traced with `apply` replaced by a plain call. An op that does not go
through `apply`, or whose gradient is by definition not its body's, gives a `reference`. Among its calls each op needs
one with an empty array and, if it has a parameter named `axis`, one with a negative axis. Compilation is the cost, so
keep the calls few and the shapes tiny.

Run one family with `pytest tests/ops -k "math."`.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

REAL = ("float32", "bfloat16")
ALL = (*REAL, "complex128")


class Diff:
    """A float array that receives a gradient, drawn at random from (low, high).

    Entries are exact in bfloat16, never 0 and, while the range has room, distinct across the whole call, which keeps
    them away from ties. Use `low` and `high` to stay inside a domain, or `Diff.of(values)` to give the entries.
    """

    def __init__(self, *shape, low=-2.0, high=2.0):
        self.shape, self.low, self.high, self.values = shape, low, high, None

    @classmethod
    def of(cls, values):
        made = cls(*np.shape(values))
        made.values = np.asarray(values, np.float64)
        return made


class Held:
    """An array that is traced but receives no gradient: indices, a mask, a range.

    Floats are cast to the dtype under test (the real one, for complex), and their gradient must be exactly zero. So an
    op with no gradient, such as `stop_gradient`, `shape` or a summary, is a call with `Held` arrays alone.
    """

    def __init__(self, values):
        self.values = np.asarray(values)
        self.shape = self.values.shape


class Call:
    """The arguments of one call. `Diff` and `Held` may sit inside lists, tuples and dicts; the rest is static."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs


@dataclass(frozen=True)
class Case:
    op: str
    """The name in `gradlib.catalogue()`."""
    calls: Sequence[Call]
    _: KW_ONLY
    dtypes: Sequence[str] = REAL
    """What to check besides float64: `ALL` if the op takes complex numbers, or a shorter list."""
    keeps_dtype: bool = True
    """False if a float result has a dtype of its own, like a summary's float32 zero."""
    adapter: Callable | None = None
    """`adapter(op, *args, **kwargs)` makes the call, for arguments that must be built first, such as a `Table`."""
    reference: Callable | None = None
    """The oracle in place of the body: plain JAX that takes a call's arguments and has the op's value and derivatives.

    For a straight-through op that is `x + stop_gradient(op(x) - x)`.
    """
    order: int = 3
    """The highest order to check. Lower it only where higher ones are undefined, and say why in a comment."""
    is_hook: bool = False
    """True for an op that acts on the backward pass alone, so that forward mode needs `forward_mode`."""
    backward_raises: type[Exception] | None = None
    """For an op that refuses to be differentiated. Its values are checked, and that `jax.grad` raises this."""
    never_empty: str = ""
    """Why no call has an empty array, such as "takes a scalar"."""
