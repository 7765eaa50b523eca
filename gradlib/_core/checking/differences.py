"""Slopes along one line by finite differences, each with a bound on its own error.

No one step suits every function, so steps form a ladder from the size of the point down to its rounding. The lowest
rungs show the noise in the function. The answer is the most precise rung that agrees with all the rungs below it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SAFETY = 8.0  # how many times an estimated error is taken as its bound
RATIO = 3.3  # of one step to the next; not round, so that no period or grid lines up with the ladder
NEARBY = 2.0**-5  # of the scale: a function that is constant this far is flat, and not merely rounded
MINUTE = 2.0**-17  # of the scale: what happens only below this may be the grid of a hidden float32


class Samples(NamedTuple):
    """A function's changes from the centre. Each array is `[steps, outputs]`, or broadcasts to that."""

    step: np.ndarray
    up: np.ndarray
    down: np.ndarray
    size: np.ndarray
    """The magnitude of the values that changed, whose rounding is the least possible noise."""


class Slopes(NamedTuple):
    """One measurement for each output."""

    value: np.ndarray
    error: np.ndarray
    kink: np.ndarray
    """Half the gap between the slopes to the left and to the right, or 0."""
    ambiguous: np.ndarray
    """Whether the samples can also be read in a way that bears the claimed slope out."""
    nearby: np.ndarray
    """The steeper secant to a point nearby, which gives a scale where the slope itself vanishes."""

    def miss(self, claimed: np.ndarray) -> np.ndarray:
        """How far `claimed` lies outside the one-sided slopes."""
        return np.abs(claimed - self.value) - self.kink

    def refute(self, claimed: np.ndarray, rtol: float) -> np.ndarray:
        """Where `claimed` is off by more than the error and the tolerance."""
        return self.miss(claimed) > self.error + rtol * np.abs(claimed)

    def replaced(self, where: np.ndarray, other: "Slopes") -> "Slopes":
        """`other` at `where`, and these elsewhere."""
        return Slopes(*(np.where(where, new, old) for new, old in zip(other, self)))


class Line(NamedTuple):
    """A function along one direction."""

    sample: Callable[[np.ndarray], Samples]
    position: float
    """The magnitude of the input that moves."""
    extent: float
    """The largest magnitude in the array that it belongs to."""
    size: np.ndarray
    """The magnitude of each output at the centre."""
    eps: float


def measure(line: Line, claimed: np.ndarray, rtol: float) -> Slopes:
    """The slopes along `line`. `claimed` decides how hard to look, and between readings that are equally good."""
    quick = _quick_look(line, claimed)
    confirmed = np.abs(claimed - quick.value) + quick.error <= rtol * np.abs(claimed)
    if confirmed.all():
        return quick
    slopes = _climb(line, max(line.position, 1.0), claimed)
    if line.extent > 1000 * max(line.position, 1.0):
        # A small entry among huge ones may need their steps to show any change at all.
        wider = _climb(line, line.extent, claimed)
        sharper = (wider.error < slopes.error) & (np.abs(wider.value - slopes.value) <= slopes.error)
        slopes = slopes.replaced(sharper, wider)
    if line.position < 1 / 8:
        # A small input may be on the function's own scale, as in log(x), or nowhere near it, as in exp(x).
        slopes = _reconciled(slopes, _climb(line, line.position or line.eps, claimed), line, claimed, rtol)
    return slopes.replaced(confirmed, quick)


def _quick_look(line: Line, claimed: np.ndarray) -> Slopes:
    """Four steps that suit most functions. The result counts only where it confirms the claim."""
    small = (line.position or 1.0) * line.eps**0.25 * RATIO ** np.array([1.0, 0.0, -1.0])
    step, up, down, size = line.sample(np.r_[max(line.position, 1.0) * NEARBY, small])
    coarse, fine = _extrapolated((up - down)[1:] / (2 * step[1:]), step[1:], power=2)
    error = np.abs(coarse - fine) + line.eps * size[-1] / step[-1]
    error = np.where((claimed == 0) & ((up != 0) | (down != 0)).any(0), np.inf, error)
    nothing = np.zeros_like(fine)
    return Slopes(fine, error, nothing, nothing.astype(bool), _secant(up[0], down[0], step[0]))


def _climb(line: Line, scale: float, claimed: np.ndarray) -> Slopes:
    top, bottom = 0.47, min(4 * line.eps, 1 / 64)
    rungs = max(8, math.ceil(math.log(top / bottom, RATIO)))
    samples = step, up, down, _ = line.sample(scale * np.geomspace(top, bottom, rungs))
    estimates = _extrapolated((up - down) / (2 * step), step, power=2)
    noise = _noise(samples, estimates, line.eps)
    value, error, best_step = _limit(estimates, step, noise)
    gap, gap_error, _ = _limit(_extrapolated((up + down) / step, step, power=1), step, 4 * noise)
    has_kink = np.abs(gap) > 2 * gap_error
    error = np.where(has_kink, error + gap_error, error)

    # Where a function is constant, its distance to the next step or corner is no measure of its noise.
    still = _reach(step, (up == 0) & (down == 0))
    flat = (still > 0) & (np.maximum(_reach(step, up == 0), _reach(step, down == 0)) >= NEARBY * scale)
    rounding = max(MINUTE, 16 * line.eps) * line.size
    on_a_stair = (claimed == 0) & (np.abs(value) * still > rounding) & (still > MINUTE * scale / 16)
    flat |= on_a_stair & (still > line.eps ** (1 / 3) * scale)
    unseen = SAFETY * line.eps * np.maximum(line.size, 1.0) / still
    error = np.where(flat, np.where((claimed == 0) & (scale >= 1), 0, unseen), error)
    value = np.where(flat, 0, value)

    # Beside a narrow stair, there are two more readings that finite differences cannot rule out.
    swing = np.fmax.reduce(np.fmax(np.abs(up), np.abs(down)))
    too_fast = (noise[-1] > swing / 16) & (np.abs(claimed) < SAFETY * noise[-1] / step[-1])
    closest = np.fmin.reduce(np.abs(estimates[:-1] - claimed) + np.abs(np.diff(estimates, axis=0)))
    on_a_grid = (best_step < MINUTE * scale) & (closest < 1e-2 * np.abs(claimed - value))

    near = np.argmin(np.abs(step[:, 0] - NEARBY * scale))
    kink = np.where(has_kink & ~flat, np.abs(gap) / 2, 0)
    return Slopes(
        value, error, kink, ~flat & (on_a_stair | too_fast | on_a_grid), _secant(up[near], down[near], step[near])
    )


def _reconciled(unit: Slopes, own: Slopes, line: Line, claimed: np.ndarray, rtol: float) -> Slopes:
    """One answer from the ladders on the scale of 1 and on the input's own scale, which has the last word."""
    unit_refutes, own_refutes = unit.refute(claimed, rtol), own.refute(claimed, rtol)
    own_is_better = own.error < np.where(unit_refutes, unit.miss(claimed) / 10, unit.error)
    disputed = own_refutes & ~unit_refutes & (unit.error < own.miss(claimed) / 10)
    own = own._replace(ambiguous=own.ambiguous | disputed, nearby=np.fmax(own.nearby, unit.nearby))
    # Zero has no scale of its own: the tiny ladder there may bear a claim out, but not refute it.
    return unit.replaced(np.where(own_refutes, line.position > 0, own_is_better), own)


def _extrapolated(values: np.ndarray, step: np.ndarray, power: int) -> np.ndarray:
    """Richardson's extrapolation of each pair of rungs, which cancels the error in `step**power`."""
    ratio = (step[:-1] / step[1:]) ** power
    return values[1:] + (values[1:] - values[:-1]) / (ratio - 1)


def _noise(samples: Samples, estimates: np.ndarray, eps: float) -> np.ndarray:
    """The noise in the function's values. On the lowest rungs, all that is not a straight line is noise."""
    step, up, down, size = samples
    lowest = min(4, len(step) // 4)
    scatter = (np.abs(np.diff(estimates, axis=0)) * step[2:])[-lowest:]
    bend = np.abs(up + down)[-min(lowest, 3) :] / 2
    # A function that sometimes does not move at all moves in jumps, of which the smallest is its resolution.
    moves = np.abs(np.concatenate([up, down]))
    smallest = np.where(moves > 0, moves, np.inf).min(0)
    resolution = np.where((moves == 0).any(0) & np.isfinite(smallest), smallest, 0) / 2
    return np.fmax(np.fmax.reduce([*scatter, *bend, resolution]), eps * size / 4)


def _limit(estimates: np.ndarray, step: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best of `estimates` that all lower rungs allow, with its error and its step."""
    change = np.abs(np.diff(estimates, axis=0))
    estimates, step = estimates[1:-1], step[2:-1]
    # Two rungs can agree by chance, so the one above has a say too, though it is expected to be worse.
    error = np.maximum(2 * change[1:], change[:-1] / 4) + SAFETY * noise[2:-1] / step
    error = np.where(np.isfinite(error + estimates), error, np.inf)
    lower = np.fmax.accumulate((estimates - 2 * error)[::-1])[::-1]
    upper = np.fmin.accumulate((estimates + 2 * error)[::-1])[::-1]
    best = np.where(lower > upper, np.inf, error).argmin(0), np.arange(error.shape[1])
    return np.where(np.isfinite(error[best]), estimates[best], 0), error[best], step[best[0], 0]


def _reach(step: np.ndarray, holds: np.ndarray) -> np.ndarray:
    """The largest step up to which `holds` is true throughout, or 0."""
    return np.where(np.logical_and.accumulate(holds[::-1])[::-1], step, 0).max(0)


def _secant(up: np.ndarray, down: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.fmax(np.abs(up), np.abs(down)) / step, nan=0, posinf=0)
