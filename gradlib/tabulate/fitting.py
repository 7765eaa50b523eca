"""Places knots by measured error."""

from typing import NamedTuple

import numpy as np

from gradlib.tabulate import measuring, quintic
from gradlib.tabulate.locating import locate_on_host

_FIRST_ROWS = 16
_SCAN_POINTS = 4096  # an even scan finds narrow features that the probes of a wide row would miss
_ACCEPT = 0.9  # of the tolerance: the error between the probes may be a little higher
_AIM = 0.55
_SPREADING_PASSES = 4
_SPLITTING_PASSES = 40


class Fit(NamedTuple):
    knots: np.ndarray
    coefficients: np.ndarray
    errors: np.ndarray
    """`[intervals, 3]`, relative."""


def fit(fn: quintic.Function, lower: float, upper: float, tol: float, max_rows: int, reserve: float) -> Fit:
    """A float64 table of `fn` within `tol - reserve`.

    Knots first move to even out the error. Rows that still fail are then split.
    """
    sample = measuring.Sampler(fn, upper - lower)
    scan = np.linspace(lower, upper, _SCAN_POINTS)
    scanned = sample(scan)

    def attempt(knots: np.ndarray) -> Fit:
        coefficients = quintic.interpolate(knots, sample(knots))
        x = measuring.probe_points(knots)
        errors = abs(measuring.at_probes(knots, coefficients, x) - sample(x)).max(axis=3).max(axis=1)
        interval = locate_on_host(knots, scan)[0] - 1
        is_wide = np.bincount(interval)[interval] > len(measuring.PROBES)
        missed = abs(measuring.at_points(knots, coefficients, scan[is_wide]) - scanned[is_wide]).max(axis=2)
        np.maximum.at(errors, interval[is_wide], missed)
        return Fit(knots, coefficients, sample.relative(errors))

    best = current = attempt(np.linspace(lower, upper, min(_FIRST_ROWS, max_rows) + 1))
    for step in range(_SPREADING_PASSES + _SPLITTING_PASSES):
        excess = current.errors.max(axis=1) / (tol - reserve)
        # The curvature's error, the slowest to fall, goes as the fourth power of a row's width.
        pieces = np.clip((excess / _AIM) ** 0.25, 0.25, 8)
        is_spreading = step < _SPREADING_PASSES
        if excess.max() <= _ACCEPT and (step == 0 or not is_spreading or pieces.mean() > 0.9):
            return current
        if is_spreading:
            knots = _spread(current.knots, pieces, max_rows)
        else:
            knots = _split(current.knots, np.where(excess > _ACCEPT, np.ceil(pieces), 1).astype(int))
        if len(knots) - 1 > max_rows or not (np.diff(knots) > 8 * np.spacing(max(-lower, upper))).all():
            break
        current = attempt(knots)
        best = min(best, current, key=lambda fit: fit.errors.max())
    if best.errors.max() <= _ACCEPT * (tol - reserve):
        return best
    raise ValueError(_failure(best, current, tol, max_rows))


def _spread(knots: np.ndarray, pieces: np.ndarray, max_rows: int) -> np.ndarray:
    """New knots, such that each old interval holds about its (fractional) number of `pieces`."""
    total = np.concatenate([[0], np.cumsum(pieces)])
    return np.interp(np.linspace(0, total[-1], min(int(np.ceil(total[-1])), max_rows) + 1), total, knots)


def _split(knots: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    total = np.concatenate([[0], np.cumsum(pieces)])
    return np.interp(np.arange(total[-1] + 1), total, knots)


def _failure(best: Fit, last: Fit, tol: float, max_rows: int) -> str:
    worst = np.argmax(last.errors.max(axis=1))
    quantity = measuring.TableError._fields[np.argmax(best.errors.max(axis=0))]
    return (
        f"cannot meet tol={tol:.3g} within max_rows={max_rows}: the best table had a {quantity} error of "
        f"{best.errors.max():.2g} with {len(best.errors)} rows, and the trouble is worst near "
        f"x = {last.knots[worst : worst + 2].mean():.6g}. Raise tol or max_rows. No table can follow a kink (as in "
        "relu) or a pole, and rounding puts a floor under tol: about 1e-9, if fn computes in float64"
    )
