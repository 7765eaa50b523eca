"""Places knots by measured error."""

import functools
from typing import NamedTuple

import numpy as np

from gradlib._core.advice import or_option
from gradlib.tabulate import ends, hermite, measuring
from gradlib.tabulate.locating import locate_on_host
from gradlib.tabulate.measuring import Bounds, Sizes
from gradlib.tabulate.sampling import QUANTITIES, Function, Sampler, require_periodic

_FIRST_ROWS = 16
_OUTPUTS_TOGETHER = 16  # interpolating takes several times the memory of its result
_ACCEPT = 0.9  # of the tolerance: the error between the probes may be a little higher
_AIM = 0.55
_SHARE_IN_NARROW_ROWS = 1e-3
_NARROW = 1 / 2048  # of the range
_SPREADING_PASSES = 4
_SPLITTING_PASSES = 40


class _Attempt(NamedTuple):
    knots: np.ndarray
    errors: np.ndarray
    """[intervals, derivatives], as `Sizes.relative` gives them."""
    excess: np.ndarray
    """[intervals, order + 1], over what is allowed."""

    @property
    def worst(self) -> float:
        return float(self.excess.max())


class Fitter:
    """Makes float64 tables of `fn` within a `target`: `Bounds`, or a bound on what `Sizes.relative` gives."""

    def __init__(
        self, fn: Function, lower: float, upper: float, order: int, target: float | Bounds, is_periodic: bool
    ) -> None:
        self._sample, self._order, self._target = Sampler(fn, order, lower, upper), order, target
        self._scan = np.linspace(lower, upper, measuring.SCAN_POINTS)
        self._scanned = self._sample(self._scan)
        self._sizes = Sizes(self._scanned, upper - lower)
        self._narrow_sizes: Sizes | None = None
        self._is_periodic = is_periodic
        if is_periodic:
            require_periodic(self._scan, self._scanned[:, : order + 1])

    def fit(self, max_rows: int, asked: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Knots, coefficients and the three errors."""
        attempts = self._attempts(max_rows)
        if not isinstance(self._target, Bounds) and _have_stalled(attempts):
            # No knots cure a kink far below a wall, or a tail that is all cancellation, like that of 1 - tanh.
            self._narrow_sizes = Sizes(self._scanned, np.ptp(self._scan), _SHARE_IN_NARROW_ROWS)
            attempts = self._attempts(max_rows)
        best = attempts[-1] if attempts[-1].worst <= _ACCEPT else min(attempts, key=lambda attempt: attempt.worst)
        if best.worst > _ACCEPT:
            raise ValueError(self._obstacle(attempts[-1], asked) or _failure(best, attempts[-1], asked, max_rows))
        return best.knots, self._rows(best.knots, self._sample(best.knots)), best.errors[:, :3].max(0)

    def excess_of(self, knots: np.ndarray, coefficients: np.ndarray) -> float:
        """The largest error of a table of any dtype, over what is allowed."""
        return self._judged(knots, coefficients, self._sample(knots), self._sizes).worst

    def _obstacle(self, last: _Attempt, asked: str) -> str | None:
        """Why no number of rows could meet the target, if that is known."""
        if isinstance(self._target, Bounds) and not self._target.atol:
            points = np.union1d(last.knots, self._scan)
            signs = np.sign(self._sample(points)[:, : self._order + 1])
            is_failing = last.excess[locate_on_host(last.knots, points[:-1])[0] - 1] > _ACCEPT
            if (crossings := np.argwhere((signs[1:] != signs[:-1]) & is_failing[..., None])).size:
                point, order, output = crossings[0]
                return (
                    f"cannot meet {asked}: the {QUANTITIES[order]} of fn passes through zero near "
                    f"x = {points[point]:.6g} (output {output}), where rtol alone allows no error at all. Give atol as "
                    "well, or tol in place of rtol"
                )
        if self._is_periodic:
            gap, at_end = abs(self._scanned[-1] - self._scanned[0]), self._scanned[None, -1:]
            if isinstance(self._target, Bounds):
                excess = self._target.excess(gap[None, None], at_end, at_end)[0, : self._order + 1]
            else:
                excess = self._sizes.relative(gap, self._scanned[-1])[: self._order + 1] / self._target
            if excess.max() > _ACCEPT:
                return (
                    f"cannot meet {asked} with outside='periodic': the {QUANTITIES[excess.argmax()]} of fn differs by "
                    f"{gap[excess.argmax()].max():.2g} between the ends. Give the period exactly"
                )
        return None

    def _attempts(self, max_rows: int) -> list[_Attempt]:
        """Knots first move to even out the error. Rows that still fail are then split."""
        lower, upper = self._scan[[0, -1]]
        attempts = [self._attempt(np.linspace(lower, upper, min(_FIRST_ROWS, max_rows) + 1))]
        for step in range(_SPREADING_PASSES + _SPLITTING_PASSES):
            knots, excess = attempts[-1].knots, attempts[-1].excess.max(axis=1)
            # The highest derivative's error is the slowest to fall, as this power of a row's width.
            pieces = np.clip((excess / _AIM) ** (1 / (self._order + 2)), 0.25, 8)
            is_spreading = step < _SPREADING_PASSES
            if excess.max() <= _ACCEPT and (step == 0 or not is_spreading or pieces.mean() > 0.9):
                break
            if is_spreading:
                knots = _spread(knots, pieces, max_rows)
            else:
                knots = _split(knots, np.where(excess > _ACCEPT, np.ceil(pieces), 1).astype(int))
            if len(knots) - 1 > max_rows or not (np.diff(knots) > 8 * np.spacing(max(-lower, upper))).all():
                break
            attempts.append(self._attempt(knots))
        return attempts

    def _attempt(self, knots: np.ndarray) -> _Attempt:
        samples = self._sample(knots)
        judged = functools.partial(self._judged, knots, self._rows(knots, samples), samples)
        if self._narrow_sizes is None:
            return judged(self._sizes)
        is_narrow = np.diff(knots)[:, None] <= _NARROW * np.ptp(self._scan)
        pairs = zip(judged(self._narrow_sizes)[1:], judged(self._sizes)[1:])
        return _Attempt(knots, *(np.where(is_narrow, lenient, strict) for lenient, strict in pairs))

    def _rows(self, knots: np.ndarray, samples: np.ndarray) -> np.ndarray:
        rows = np.empty((len(knots) + 1, hermite.terms_for(self._order), samples.shape[-1]))
        samples = samples[:, : self._order + 1]
        samples = ends.closed(knots, samples) if self._is_periodic else samples
        for first in range(0, rows.shape[-1], _OUTPUTS_TOGETHER):
            some = slice(first, first + _OUTPUTS_TOGETHER)
            rows[..., some] = hermite.interpolate(knots, samples[..., some])
        return rows

    def _judged(self, knots: np.ndarray, coefficients: np.ndarray, at_knots: np.ndarray, sizes: Sizes) -> _Attempt:
        def judge(errors: np.ndarray, exact: np.ndarray, at_ends: np.ndarray) -> np.ndarray:
            relative = sizes.relative(errors, exact).max(1)
            if isinstance(self._target, Bounds):
                return np.stack([relative, self._target.excess(errors, exact, at_ends)], 1)
            return np.stack([relative, relative / self._target], 1)

        def at_probes(errors: np.ndarray, exact: np.ndarray, rows: slice) -> np.ndarray:
            return judge(errors, exact, np.stack([at_knots[rows][:-1], at_knots[rows][1:]], axis=1))

        found = measuring.by_row(knots, coefficients, self._sample, at_probes)
        interval = locate_on_host(knots, self._scan)[0] - 1
        is_wide = np.bincount(interval)[interval] > len(measuring.probes(self._order))
        exact = self._scanned[is_wide, None]
        missed = abs(measuring.at_points(knots, coefficients, self._scan[is_wide], exact.shape[2])[:, None] - exact)
        np.maximum.at(found, interval[is_wide], judge(missed, exact, exact))
        return _Attempt(knots, found[:, 0], found[:, 1, : self._order + 1])


def _have_stalled(attempts: list[_Attempt]) -> bool:
    """Whether all failed, and doubling the rows did not help as it does a smooth function."""
    last = attempts[-1]
    coarser = [attempt.worst for attempt in attempts if 2 * len(attempt.knots) <= len(last.knots)]
    return all(attempt.worst > _ACCEPT for attempt in attempts) and min(coarser, default=np.inf) < 4 * last.worst


def _spread(knots: np.ndarray, pieces: np.ndarray, max_rows: int) -> np.ndarray:
    """New knots, such that each old interval holds about its (fractional) number of `pieces`."""
    total = np.concatenate([[0], np.cumsum(pieces)])
    return np.interp(np.linspace(0, total[-1], min(int(np.ceil(total[-1])), max_rows) + 1), total, knots)


def _split(knots: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    total = np.concatenate([[0], np.cumsum(pieces)])
    return np.interp(np.arange(total[-1] + 1), total, knots)


def _failure(best: _Attempt, last: _Attempt, asked: str, max_rows: int) -> str:
    worst = np.argmax(last.excess.max(axis=1))
    quantity = QUANTITIES[np.argmax(best.excess.max(axis=0))]
    option = or_option("max_rows", 2 * max_rows)
    return (
        f"cannot meet {asked} within max_rows={max_rows}: the best table had a {quantity} error of "
        f"{best.worst:.2g} times that with {len(best.errors)} rows, and the trouble is worst near "
        f"x = {last.knots[worst : worst + 2].mean():.6g}. Raise the tolerance{option}. No table can follow a kink "
        "(as in relu) or a pole, and rounding puts a floor under tol: about 1e-9, if fn computes in float64"
    )
