"""A function's derivatives at given points: by autodiff, or from its values by finite differences."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradlib._core.transforms import fit_for_jvp

Function = Callable[[jax.Array], Any]
QUANTITIES = "value", "slope", "curvature", "third derivative", "fourth derivative"

_BATCH = 512
_STENCIL = 5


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


_of_partial = jax.jit(derivatives_of, static_argnums=2)


class Sampler:
    """`derivatives_of` on the host, in float64 and with one compilation. Those up to `order` must be finite."""

    def __init__(self, fn: Function, order: int) -> None:
        self._order, highest = order, max(order, 2)  # the curvature's error is reported at any order
        leaves = jax.tree.leaves(fn)
        if isinstance(fn, jax.tree_util.Partial) and all(isinstance(a, jax.Array | np.ndarray) for a in leaves):
            self._batch = lambda x: _of_partial(fn, x, highest)  # functions that differ only in arrays share it
        else:
            self._batch = jax.jit(lambda x: derivatives_of(fn, x, highest))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """`[*x.shape, derivatives, M]`"""
        points = np.pad(x.astype("float64").ravel(), (0, -x.size % _BATCH), mode="edge")
        with jax.enable_x64(True):
            batches = [self._batch(batch) for batch in points.reshape(-1, _BATCH)]
        if isinstance(batches[0], jax.core.Tracer):
            raise TypeError("errors cannot be measured under jit, grad or vmap; use Table.from_function there")
        samples = np.concatenate(batches, dtype="float64")[: x.size]
        require_finite(points, samples[:, : self._order + 1])
        samples[~np.isfinite(samples)] = 0
        return samples.reshape(*x.shape, *samples.shape[1:])


def require_finite(x: np.ndarray, samples: np.ndarray, name: str = "fn") -> None:
    """Refuses samples `[len(x), derivatives, M]` with NaN or inf in them, naming the first such place."""
    if not np.isfinite(samples).all():
        point, order, output = np.argwhere(~np.isfinite(samples))[0]
        raise ValueError(
            f"{name} must be finite over the whole range, but its {QUANTITIES[order]} is "
            f"{samples[point, order, output]} at x = {x[point]:.9g} (output {output})"
        )


@jax.jit
def differences(knots: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """At each knot, the slope and the curvature of the polynomial through the nearest five of `values` [knots, M]."""
    size = min(_STENCIL, len(knots))
    stencil = (np.arange(len(knots)) - size // 2).clip(0, len(knots) - size)[:, None] + np.arange(size)
    span = knots[stencil[:, -1]] - knots[stencil[:, 0]]
    places = jnp.unstack((knots[stencil] - knots[:, None]) / span[:, None], axis=1)
    slopes = curvatures = jnp.zeros_like(values)
    for j, own in enumerate(places):
        basis: Any = 1, 0, 0  # the lowest terms of Lagrange's polynomial, about the knot
        for other in places[:j] + places[j + 1 :]:
            basis = [(lower - other * term) / (own - other) for lower, term in zip([0, *basis], basis)]
        rise = values[stencil[:, j]] - values
        slopes += (basis[1] / span)[:, None] * rise
        curvatures += (2 * basis[2] / span / span)[:, None] * rise
    return slopes, curvatures
