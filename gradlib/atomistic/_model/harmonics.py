"""Real solid harmonics, and the integrals that couple three of them to a number that no rotation changes."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np


def solid_harmonics(axes: Iterable[Any], lmax: int) -> list[list[Any]]:
    """For each degree l from 1: 2l + 1 polynomials with `Y(a) . Y(b) = |a|^l |b|^l P_l(cos)`. Takes JAX or NumPy."""
    x, y, z = axes
    square = x * x + y * y + z * z
    # By degree, then by order m: the parts that go with cos(m phi) and, from m = 1, with sin(m phi).
    found: list[list[tuple[Any, ...]]] = [[(1.0,)], [(z,), (x, y)]]
    for n in range(1, lmax):
        degree = []
        for m, parts in enumerate(found[n]):
            up, down = (2 * n + 1) * z, math.sqrt((n + m) * (n - m))
            lower = [down * square * part for part in found[n - 1][m]] if m < n else [0.0, 0.0]
            degree.append(tuple((up * a - b) / math.sqrt((n + m + 1) * (n - m + 1)) for a, b in zip(parts, lower)))
        (cosine, sine), scale = found[n][n], math.sqrt((2 * n + 1) / (2 * n + 2))
        found.append([*degree, (scale * (x * cosine - y * sine), scale * (y * cosine + x * sine))])
    return [[part for parts in degree for part in parts] for degree in found[1 : lmax + 1]]


@functools.cache
def coupling(degrees: tuple[int, int, int]) -> np.ndarray:
    """The integrals of the products of three degrees' harmonics over the sphere, scaled so that their norm is 1."""
    count = sum(degrees) + 1  # so many points integrate these polynomials exactly
    heights, weights = np.polynomial.legendre.leggauss(count)
    z, angle = np.meshgrid(heights, np.linspace(0, 2 * np.pi, count, endpoint=False))
    radius = np.sqrt(1 - z**2)
    values = solid_harmonics([radius * np.cos(angle), radius * np.sin(angle), z], max(degrees))
    integrals = np.einsum("q,ipq,jpq,kpq->ijk", weights, *(values[degree - 1] for degree in degrees))
    return np.where(np.abs(integrals) > 1e-12, integrals / np.linalg.norm(integrals), 0)
