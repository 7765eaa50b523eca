"""Compares the Jacobian that a backward pass gives with the one that finite differences give.

Small arrays are compared entry by entry. Large ones are cut into groups whose entries move together with random
weights; a group that disagrees is cut again, until one output and one input are left.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradlib._core.checking.differences import Line, Samples, Slopes, measure
from gradlib._core.checking.flat import FlatFunction, FlatLayout

SINGLE_ENTRIES = 256  # about how many inputs, and how many outputs, are taken one by one
GROUPS = 16  # into how many parts a larger array is cut
LEADS = 3  # how many groups that disagree are followed up at each level


class Tolerance(NamedTuple):
    """How closely to compare."""

    rtol: float
    """A slope that is off by more than this share, beyond the error of its measurement, is wrong."""
    wobble: float
    """The relative change of the inputs that counts as rounding, and so may change the rule's result."""
    eps: float
    """The rounding of the coarsest float in either pass."""
    spares_small_slopes: bool = False
    """Whether even an elementwise slope may be off by the rounding of the largest in its array."""

    @property
    def resolution(self) -> float:
        """An argument is checked if its slopes are known to this share of the largest."""
        return max(3e-3, 2 * self.rtol)


class Finding(NamedTuple):
    """The slope of one output in one input, which is wrong or could not be checked."""

    output: int
    input: int
    claimed: float
    measured: float
    error: float
    severity: float
    at_kink: bool = False


class Comparison(NamedTuple):
    """What is wrong and what is in doubt, the worst first."""

    wrong: list[Finding]
    doubts: list[Finding]


class Groups:
    """Disjoint sets of entries of a vector, each entry with a weight."""

    def __init__(self, members: list[np.ndarray], weights: np.ndarray) -> None:
        self.members, self.weights = members, weights
        self.counts = np.array([len(group) for group in members])
        self._labels = np.full(len(weights), len(members))
        for label, group in enumerate(members):
            self._labels[group] = label

    @classmethod
    def covering(cls, layout: FlatLayout, values: np.ndarray, weights: np.ndarray) -> "Groups":
        """Every finite entry. A group stays within one leaf, and holds values of like magnitude."""
        allowance = max(4, SINGLE_ENTRIES // len(layout.leaves))
        members: list[np.ndarray] = []
        for _, span in layout.spans():
            entries = span.start + np.flatnonzero(np.isfinite(values[span]))
            if len(entries) <= allowance:
                members += list(entries[:, None])
            else:
                members += np.array_split(entries[np.argsort(np.abs(values[entries]))], min(allowance, GROUPS))
        return cls(members, weights)

    def split(self, label: int) -> "Groups":
        """The parts of one group."""
        return Groups(np.array_split(self.members[label], min(self.counts[label], GROUPS)), self.weights)

    def vector(self, label: int) -> np.ndarray:
        """The weights of one group, and zeros."""
        return np.where(self._labels == label, self.weights, 0)

    def sums(self, values: np.ndarray, at: np.ndarray | slice = slice(None), absolute: bool = False) -> np.ndarray:
        """Each group's weighted sum of `values`, which are the entries `at`."""
        terms = self.weights[at] * values
        return np.bincount(self._labels[at], np.abs(terms) if absolute else terms, len(self.members) + 1)[:-1]


def random_weights(rng: np.random.Generator, size: int) -> np.ndarray:
    """Weights that are exact in bfloat16. None is 1 and the first is negative, to expose a rule that mistreats `g`."""
    signs = rng.choice([-1.0, 1.0], size)
    signs[:1] = -1
    return signs * rng.integers(70, 122, size) / 64


class Jacobians:
    """The two Jacobians of `function` at `x`."""

    def __init__(self, function: FlatFunction, x: np.ndarray, tolerance: Tolerance, seed: int) -> None:
        self.function, self.x, self.tolerance = function, x, tolerance
        self.value = self._evaluate(x)
        self._rng = np.random.default_rng(seed)
        self.cotangent = random_weights(self._rng, function.outputs.size)
        sizes = np.where(np.isfinite(x), np.abs(x), 0)
        self._extents = [sizes[span].max(initial=0) for _, span in function.inputs.spans()]
        self._direction = random_weights(self._rng, function.inputs.size)

    def compare(self) -> Comparison:
        """Compares all entries."""
        rows = Groups.covering(self.function.outputs, self.value, self.cotangent)
        columns = Groups.covering(self.function.inputs, self.x, self._direction)
        found = self._compare(rows, columns) if rows.members else ([], [])
        return Comparison(*(sorted(findings, key=lambda finding: -finding.severity) for findings in found))

    def claimed(self, output: int, input: int) -> float:
        """One slope by the backward pass."""
        rows = Groups([np.array([output])], self.cotangent)
        return self.function.backward(self.x, rows.vector(0))[1][input] / self.cotangent[output]

    def measured(self, output: int, input: int) -> float:
        """One slope by finite differences."""
        rows, weight = Groups([np.array([output])], self.cotangent), self.cotangent[output] * self._direction[input]
        claimed = np.array([self.claimed(output, input) * weight])
        return measure(self._line(rows, np.array([input])), claimed, 0.0).value[0] / weight

    def _compare(self, rows: Groups, columns: Groups, leaf_scale: float | None = None) -> Comparison:
        """Compares each group of outputs with each group of inputs, and looks closer at those that disagree."""
        claimed = self._claimed(self.x, rows, columns)
        dilution = np.sqrt(columns.counts)  # one entry is about this many times smaller than its group
        rtol = self.tolerance.rtol / dilution
        lines = [measure(self._line(rows, group), claimed[:, c], rtol[c]) for c, group in enumerate(columns.members)]
        slopes = Slopes(*(np.stack(field, axis=1) for field in zip(*lines)))
        wobble = functools.cache(lambda: self._wobble(rows, columns, claimed))

        miss, allowed = np.abs(claimed - slopes.value), slopes.error + rtol * np.abs(claimed)
        wrong = (slopes.miss(claimed) > allowed) & ~slopes.ambiguous
        cancelled = np.zeros_like(wrong)
        if wrong.any():
            wrong &= slopes.miss(claimed) > allowed + 3 * wobble()
            rounding, elementwise = self._cancellation(columns, claimed)
            cancelled = wrong & (miss <= rounding)
            wrong &= ~cancelled
            cancelled &= elementwise
        uncertainty = np.where(miss <= allowed, slopes.error, miss + slopes.error) * dilution
        scale = (
            np.full(len(lines), leaf_scale)
            if leaf_scale
            else self._scales(columns, claimed, slopes, uncertainty, wobble)
        )
        doubtful = cancelled | ~(uncertainty <= self.tolerance.resolution * scale)

        def finding(r: Any, c: Any, severity: float) -> Finding:
            output, input = rows.members[r][0], columns.members[c][0]
            weight = rows.weights[output] * columns.weights[input]
            numbers = claimed[r, c] / weight, slopes.value[r, c] / weight, slopes.error[r, c] / abs(weight)
            return Finding(
                int(output), int(input), *numbers, severity, bool(slopes.kink[r, c] > 4 * slopes.error[r, c])
            )

        single = (rows.counts == 1)[:, None] & (columns.counts == 1)
        severity = miss / (np.abs(slopes.value) + scale / 100)  # relative, but not for slopes too small to matter
        found = Comparison([finding(r, c, severity[r, c]) for r, c in np.argwhere(wrong & single)], [])
        leads = np.argwhere(wrong & ~single)[np.argsort(-(miss / scale)[wrong & ~single])]
        for r, c in leads[:LEADS]:
            closer = self._compare(rows.split(r), columns.split(c), leaf_scale or scale[c] / dilution[c])
            found.wrong.extend(closer.wrong)
            found.doubts.extend(closer.doubts)
            if closer.wrong:
                break
        for c in np.flatnonzero(doubtful.any(0)):
            r = np.where(doubtful[:, c], uncertainty[:, c], -1).argmax()
            found.doubts.append(finding(r, c, float(single[r, c])))  # a single entry makes the better example
        return found

    def _scales(
        self, columns: Groups, claimed: np.ndarray, slopes: Slopes, uncertainty: np.ndarray, wobble: Callable[[], Any]
    ) -> np.ndarray:
        """For each group of inputs, the size of the slopes in its whole leaf, beside which an uncertainty is judged."""
        scales = np.zeros(len(columns.members))
        for own, typical in self._by_leaf(columns):
            largest = np.abs(claimed[:, own]).max()
            scale = max(largest, slopes.nearby[:, own].max() / 100)
            unresolved = uncertainty[:, own].max() > self.tolerance.resolution * scale
            # Slopes that are nothing but rounding claim to be zero, which only the function's size can measure.
            if unresolved and largest <= 64 * self.function.eps * typical and largest <= 4 * wobble()[:, own].max():
                scale = max(scale, typical)
            scales[own] = scale
        return scales

    def _cancellation(self, columns: Groups, claimed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The error that a right rule may have where large terms cancel, and which slopes have no such neighbours."""
        rounding, elementwise = np.zeros_like(claimed), np.zeros(claimed.shape, bool)
        rtol, _, eps, spares_small_slopes = self.tolerance
        for own, typical in self._by_leaf(columns):
            present = claimed[:, own] != 0
            rounding[:, own] = min(256 * eps, rtol) * max(np.abs(claimed[:, own]).max(), typical)
            elementwise[:, own] = (
                (present.sum(0) <= 1) & (present.sum(1, keepdims=True) <= 1) & (not spares_small_slopes)
            )
        return np.where(elementwise, np.minimum(rounding, 8 * eps), rounding), elementwise

    def _by_leaf(self, columns: Groups) -> Iterator[tuple[np.ndarray, float]]:
        """The groups of each leaf, and the slope that the sizes of the function and of that leaf suggest."""
        leaves = np.array([self.function.inputs.leaf_number(group[0]) for group in columns.members])
        for leaf in np.unique(leaves):
            yield np.flatnonzero(leaves == leaf), self.function.magnitude / max(self._extents[leaf], 1.0)

    def _claimed(self, x: np.ndarray, rows: Groups, columns: Groups) -> np.ndarray:
        return np.stack([columns.sums(self.function.backward(x, rows.vector(r))[1]) for r in range(len(rows.members))])

    def _wobble(self, rows: Groups, columns: Groups, claimed: np.ndarray) -> np.ndarray:
        """How much the backward pass changes when the inputs change by rounding: its own noise."""
        changes = [np.zeros_like(claimed)]
        for _ in range(4):
            x = self.x * (1 + self.tolerance.wobble * self._rng.choice([-2, -1, 1, 2], self.x.size))
            try:
                changes.append(np.abs(self._claimed(x, rows, columns) - claimed))
            except Exception:  # outside the function's domain
                continue
        return np.nan_to_num(changes, nan=0, posinf=0).max(0)

    def _line(self, rows: Groups, entries: np.ndarray) -> Line:
        """The groups of outputs along the direction in which `entries` move."""
        centre, direction = self.x[entries], self._direction[entries] / 2

        def change(moved: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x = self.x.copy()
            x[entries] = moved
            value = self._evaluate(x)
            at = np.flatnonzero(value != self.value)  # outputs that stay put add no noise
            return rows.sums(value[at] - self.value[at], at), rows.sums(value[at], at, absolute=True)

        def rung(step: float) -> tuple[np.ndarray, ...]:
            # The step that the dtype can really take, away from zero where its grid is coarser.
            taken = self.function.inputs.rounded(np.abs(centre) + step * np.abs(direction), entries[0]) - np.abs(centre)
            shift = np.copysign(taken, direction)
            (up, size), (down, other_size) = change(centre + shift), change(centre - shift)
            return np.mean(shift / direction, keepdims=True) / 2, up, down, np.fmax(size, other_size)

        def sample(steps: np.ndarray) -> Samples:
            return Samples(*map(np.stack, zip(*map(rung, steps))))

        position, extent = np.abs(centre).max(), self._extents[self.function.inputs.leaf_number(entries[0])]
        return Line(sample, position, extent, rows.sums(self.value, absolute=True), self.function.eps)

    def _evaluate(self, x: np.ndarray) -> np.ndarray:
        try:
            return self.function(x)
        except Exception:  # a step may leave the domain of a function that checks its arguments
            return np.full(self.function.outputs.size, np.nan)
