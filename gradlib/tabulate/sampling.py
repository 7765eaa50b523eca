"""A function's derivatives at given points, by autodiff."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core.arguments import is_traced
from gradlib._core.transforms import fit_for_jvp
from gradlib.tabulate.ends import is_open
from gradlib.tabulate.hermite import AnyArray, namespace

Function = Callable[[jax.Array], Any]
QUANTITIES = "value", "slope", "curvature", "third derivative", "fourth derivative"

_BATCH = 512


def derivatives_of(fn: Function, x: jax.Array, order: int) -> jax.Array:
    """`fn` and its first `order` derivatives at each of `x`, as `[len(x), order + 1, M]`."""

    def checked(point: jax.Array) -> jax.Array:
        value = jnp.asarray(fn(point))
        if value.ndim > 1 or value.size == 0:
            raise ValueError(f"fn must map a scalar to a scalar or a vector, but its result had shape {value.shape}")
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"fn must return real floats, but returned {value.dtype}")
        return jnp.atleast_1d(value)

    def up_to(order: int, point: jax.Array) -> list[jax.Array]:
        if not order:
            return [fit_for_jvp(checked)(point)]
        lower, higher = jax.jvp(functools.partial(up_to, order - 1), (point,), (jnp.ones_like(point),))
        return [*lower, higher[-1]]

    return jax.vmap(lambda point: jnp.stack(up_to(order, point)))(x)


def from_inside(fn: Function, knots: jax.Array, order: int) -> AnyArray:
    """`derivatives_of` at the knots. If `fn` changes its formula at an end, like a cutoff, the inner one counts."""
    knots = _on_host_if_known(knots)
    xp, fixed = namespace(knots), _without_gradient(knots)
    second = xp.where(fixed > fixed[0], fixed, fixed[-1]).min()  # a padded table repeats its first knot
    ends = xp.stack([knots[0], knots[-1]])
    near = _near_ends(ends, xp.stack([second - fixed[0], fixed[-2] - fixed[-1]]))
    found = _on_host_if_known(derivatives_of(fn, jnp.asarray(xp.concatenate([knots, near.reshape(-1)])), order))
    samples = found[: -near.size]
    limits, jumps = _limits(near, found[-near.size :].reshape(*near.shape, *found.shape[1:]))
    for side, end in enumerate((fixed[0], fixed[-1])):
        samples = namespace(found).where((fixed == end)[:, None, None] & jumps[side][None], limits[side][None], samples)
    return samples


def _near_ends(ends: AnyArray, inward: AnyArray) -> AnyArray:
    """`[2, 4]`: each end, a point a few roundings inside it, and two points well inside the `inward` row."""
    xp, fixed = namespace(ends, inward), _without_gradient(ends)
    hair = xp.sign(inward) * 4 * float(np.finfo(ends.dtype).eps) * xp.maximum(abs(fixed), abs(inward))
    return ends[:, None] + xp.stack([0 * hair, hair, inward / 16, inward / 8], axis=1)


@np.errstate(all="ignore")
def _limits(points: AnyArray, samples: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The limits `[2, derivatives, M]` from inside, and whether `[2, 1, M]` they should replace the ends' samples.

    `samples` are those at `_near_ends`. The ones just inside an end can be all rounding error, as for `sin(x) / x` at
    0. So they count only if they agree better than the end's own with the trend of the two points further in.
    """
    xp = namespace(samples)
    at_end, inside, near, far = (_without_gradient(samples)[:, i] for i in range(4))
    trend, size, is_finite = 2 * near - far, xp.maximum(abs(near), abs(far)), xp.isfinite(at_end)
    # An end that is not finite, like that of `exp(-1 / x)`, gives way to a limit that continues the trend.
    end_miss = xp.where(is_finite, abs(at_end - trend), 8 * abs(far - near) + 1e-3 * size)
    inside_miss = abs(inside - trend)
    differs = ~(abs(inside - at_end) <= float(np.finfo(samples.dtype).eps) ** 0.5 * size) | ~is_finite
    is_better = (differs & (4 * inside_miss <= end_miss)).any(1, keepdims=True)
    is_sound = (inside_miss <= end_miss + xp.where(is_finite, size, 0)).all(1, keepdims=True)
    hair = _without_gradient(points[:, 1] - points[:, 0]).astype(samples.dtype)[:, None, None]
    return samples[:, 1] - hair * xp.pad(inside[:, 1:], ((0, 0), (0, 1), (0, 0))), is_better & is_sound


def _on_host_if_known(array: AnyArray) -> AnyArray:
    """NumPy needs no compilation for the small steps that follow."""
    return array if is_traced(array) else np.asarray(array)


def _without_gradient(array: AnyArray) -> AnyArray:
    return jax.lax.stop_gradient(array) if is_traced(array) else array


_of_partial = jax.jit(derivatives_of, static_argnums=2)


class Sampler:
    """`derivatives_of` on the host, in float64 and with one compilation. Those up to `order` must be finite.

    At `lower` and `upper` they are those from inside the range.
    """

    def __init__(self, fn: Function, order: int, lower: float, upper: float) -> None:
        self._order, highest = order, max(order, 2)  # the curvature's error is reported at any order
        leaves = jax.tree.leaves(fn)
        if isinstance(fn, jax.tree_util.Partial) and all(isinstance(a, jax.Array | np.ndarray) for a in leaves):
            self._batch = lambda x: _of_partial(fn, x, highest)  # functions that differ only in arrays share it
        else:
            self._batch = jax.jit(lambda x: derivatives_of(fn, x, highest))
        self._ends = np.array([lower, upper], "float64")
        near = _near_ends(self._ends, (self._ends[::-1] - self._ends) / 256)
        self._limits = _limits(near, self._unchecked(near))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """`[*x.shape, derivatives, M]`"""
        samples = self._unchecked(x.ravel())
        for end, limit, jumps in zip(self._ends, *self._limits):
            is_end = x.ravel() == end
            samples[is_end] = np.where(jumps, limit, samples[is_end])
        require_finite(x.ravel(), samples[:, : self._order + 1])
        samples[~np.isfinite(samples)] = 0
        return samples.reshape(*x.shape, *samples.shape[1:])

    def _unchecked(self, x: np.ndarray) -> np.ndarray:
        points = np.pad(x.astype("float64").ravel(), (0, -x.size % _BATCH), mode="edge")
        with jax.enable_x64(True):
            batches = [self._batch(batch) for batch in points.reshape(-1, _BATCH)]
        if is_traced(batches[0]):
            raise TypeError("errors cannot be measured under jit, grad or vmap; use Table.from_function there")
        return np.concatenate(batches, dtype="float64")[: x.size].reshape(*x.shape, *batches[0].shape[1:])


def require_finite(x: np.ndarray, samples: np.ndarray, name: str = "fn") -> None:
    """Refuses samples `[len(x), derivatives, M]` with NaN or inf in them, naming the first such place."""
    if not np.isfinite(samples).all():
        point, order, output = np.argwhere(~np.isfinite(samples))[0]
        raise ValueError(
            f"{name} must be finite over the whole range, but its {QUANTITIES[order]} is "
            f"{samples[point, order, output]} at x = {x[point]:.9g} (output {output})"
        )


def require_periodic(knots: np.ndarray, samples: np.ndarray, name: str = "fn") -> None:
    """Refuses samples `[len(knots), derivatives, M]` whose two ends are not the same point of a periodic function."""
    if (differs := is_open(knots, samples)).any():
        order, output = np.argwhere(differs)[0]
        raise ValueError(
            f"{name} must be the same at both ends for outside='periodic', but its {QUANTITIES[order]} is "
            f"{samples[0, order, output]:.9g} at x = {knots[0]:.9g} and {samples[-1, order, output]:.9g} at "
            f"x = {knots[-1]:.9g} (output {output})"
        )
