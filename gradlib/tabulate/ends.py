"""What a table gives beyond its end knots: the argument `outside` of its builders.

`"zero"` and `"clamp"` are other contents of the two end rows. `"nan"` and `"periodic"` act when a point's row is found.
So no kernel knows about any of them, and a table's own numbers are always finite.
"""

from typing import Any, Literal, get_args

import jax
import numpy as np

from gradlib._core.arguments import static
from gradlib.tabulate import hermite
from gradlib.tabulate.hermite import AnyArray

End = Literal["tangent", "zero", "clamp", "nan"]
Outside = End | tuple[End, End] | Literal["periodic"]

Ends = tuple[Any, ...]
"""The names of the lower and the upper end. A stack whose members differ has a tuple of its members' `Ends`."""

TANGENTS: Ends = "tangent", "tangent"
PERIODIC: Ends = "periodic", "periodic"

_KEPT_TERMS = {"zero": 0, "clamp": 1}  # of an end row's value and slope
_SEAM_TOLERANCE = 1e-4  # relative; a period of 6.2832 passes for 2 pi


def checked(outside: Any) -> Ends:
    """The `Ends` that the argument `outside` names."""
    pair = (outside, outside) if isinstance(static("outside", outside), str) else outside
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(end, str) for end in pair)
    if is_pair and (tuple(pair) == PERIODIC or set(pair) <= set(get_args(End))):
        return tuple(pair)
    names = ", ".join(map(repr, get_args(End)))
    raise ValueError(f"outside must be one of {names}, a pair of those, or 'periodic', but was {outside!r}")


def differ(ends: Ends) -> bool:
    """Whether these are the ends of a stack whose members differ."""
    return not isinstance(ends[0], str)


def of_stack(members: list[Ends], shape: tuple[int, ...]) -> Ends:
    """The ends of a stack of `members`, which are themselves stacks of that `shape`."""
    if len(set(members)) == 1 and not differ(members[0]):
        return members[0]
    return _tuples([np.broadcast_to(np.array(member), (*shape, 2)).tolist() for member in members])


def of_member(ends: Ends, member: int) -> Ends:
    return from_names(np.array(ends[member])) if differ(ends) else ends


def from_names(names: np.ndarray) -> Ends:
    """The ends for an array of names of shape `[2]` or `[*stack, 2]`."""
    pairs = {checked(pair) for pair in names.reshape(-1, 2).tolist()}
    return pairs.pop() if len(pairs) == 1 else _tuples(names.tolist())


def as_argument(ends: Ends) -> Any:
    """`ends` as a user would write `outside`, or a list of that for each member."""
    if differ(ends):
        return [as_argument(member) for member in ends]
    return ends[0] if ends[0] == ends[1] else ends


def are(ends: Ends, *names: str) -> np.ndarray:
    """Whether each end has one of these names. The shape is `[2]`, unless a stack's members differ in that."""
    found = np.isin(np.array(ends), names)
    first = found.reshape(-1, 2)[0]
    return first if (found == first).all() else found


def with_end_rows(coefficients: AnyArray, ends: Ends) -> AnyArray:
    """`coefficients` of one table, whose end rows hold the tangents, with the end rows that `ends` asks for."""
    if not are(ends, *_KEPT_TERMS).any():
        return coefficients
    xp, terms = hermite.namespace(coefficients), np.arange(coefficients.shape[1])[None, :, None]
    first, last = (
        xp.where(terms < _KEPT_TERMS.get(end, 2), row, 0 * row)  # a table that is NaN stays NaN
        for end, row in zip(ends, (coefficients[:1], coefficients[-1:]))
    )
    return xp.concatenate([first, coefficients[1:-1], last])


def joined(samples: AnyArray) -> AnyArray:
    """`samples` at the knots of a periodic table, with their mean at both ends, since those are the same point."""
    seam = (samples[:1] + samples[-1:]) / 2
    return hermite.namespace(samples).concatenate([seam, samples[1:-1], seam])


def closed(knots: AnyArray, samples: AnyArray) -> AnyArray:
    """`samples = [knots, derivatives, M]` of a periodic function, made exactly equal at both ends.

    The small gap between the ends is spread over the whole period. In the last row alone it would be divided by powers
    of that row's width.
    """
    xp, period, count = hermite.namespace(knots, samples), knots[-1] - knots[0], samples.shape[1]
    per_period = xp.stack([period**d for d in range(count)])[None, :, None]
    gap = (samples[-1:] - samples[:1]) * per_period
    bridge = hermite.interpolate(np.array([0, 1], knots.dtype), xp.concatenate([0 * gap, gap]), is_exact=True)[1]
    samples = samples - hermite.derivatives(bridge, (knots - knots[0]) / period, count) / per_period
    return xp.concatenate([samples[:-1], samples[:1]])


def is_open(knots: AnyArray, samples: AnyArray) -> AnyArray:
    """`[derivatives, M]`: whether the samples at the two ends differ by too much for a periodic function."""
    xp = hermite.namespace(knots, samples)
    if xp is not np:
        knots, samples = jax.lax.stop_gradient((knots, samples))
    largest = abs(samples).max(0)
    sizes = xp.concatenate([xp.ptp(samples[:, :1], axis=0), largest[1:]])
    # A derivative can be zero at every knot, so the derivatives next to it count towards its size.
    beside = xp.pad(sizes, ((1, 1), (0, 0)))
    sizes = sizes + beside[2:] * xp.diff(knots).max() + beside[:-2] / (knots[-1] - knots[0])
    return abs(samples[-1] - samples[0]) > _SEAM_TOLERANCE * sizes + 64 * float(np.finfo(samples.dtype).eps) * largest


def _tuples(nested: Any) -> Any:
    return tuple(map(_tuples, nested)) if isinstance(nested, list) else nested
