"""How far a model's values are from the labels, over many frames."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from gradlib._core.averages import root_mean


@dataclasses.dataclass
class Errors:
    """The running sums for one quantity."""

    frames: int = 0
    count: int = 0
    absolute: float = 0.0
    squared: float = 0.0

    def add(self, labels: ArrayLike, values: ArrayLike) -> None:
        sizes = np.abs(np.subtract(values, labels))
        self.frames += 1
        self.count += sizes.size
        self.absolute += sizes.sum()
        self.squared += np.square(sizes).sum()

    @property
    def rmse(self) -> float:
        return root_mean(self.squared, self.count)

    @property
    def mae(self) -> float:
        return self.absolute / self.count
