"""The text file of short-range pair energies, such as ZBL's, that a training input names in `use_srtab`."""

import math

import numpy as np

_UNEVENNESS = 0.01  # as a fraction of the step; distances are often printed with few digits


def read_short_range_table(path: str, types: int, rcut: float) -> tuple[float, float, np.ndarray]:
    """The first distance, the step, and the coefficients of a cubic spline for each pair: [types, types, rows, 4]."""
    from scipy.interpolate import CubicHermiteSpline, CubicSpline  # slow to import, and seldom needed

    try:
        columns = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise ValueError(f"the pair table {path} must be columns of numbers: {error}") from None
    if len(columns) < 2 or columns.shape[1] != 1 + math.comb(types + 1, 2) or not np.isfinite(columns).all():
        raise ValueError(
            f"the pair table {path} must have two rows or more of finite numbers: a distance, and an energy for each "
            f"of the {math.comb(types + 1, 2)} pairs of types. It had {len(columns)} rows of {columns.shape[1]}"
        )
    distances, energies = columns[:, 0], columns[:, 1:]
    start, step = float(distances[0]), float(distances[-1] - distances[0]) / (len(columns) - 1)
    if step <= 0 or np.abs(distances - start - step * np.arange(len(columns))).max() > _UNEVENNESS * step:
        raise ValueError(f"the distances in the pair table {path} must rise in even steps")

    if (missing := math.ceil((rcut - distances[-1]) / step - _UNEVENNESS)) > 0:
        # A table that stops short falls to zero before the cutoff, on the curve that DeePMD-kit gives it.
        slopes = [step * (energies[-1] - energies[-2]) * energies[-1].any(), 0 * energies[-1]]
        last = max(missing - 1, 1)
        tail = CubicHermiteSpline([0, last], [energies[-1], 0 * energies[-1]], slopes)
        energies = np.vstack([energies, tail(np.arange(last if energies[-1].any() else missing) + 1)])
    by_pair = CubicSpline(np.arange(len(energies)), energies, bc_type="clamped").c.transpose(2, 1, 0)
    rows, (first, second) = np.empty((types, types, *by_pair.shape[1:])), np.triu_indices(types)
    rows[first, second] = rows[second, first] = by_pair
    return start, step, rows
