"""The root mean square, from sums that were gathered over many frames."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def root_mean(sums_of_squares: ArrayLike, counts: ArrayLike) -> Any:
    """The root of each sum over its count. NaN where the count is 0, as for a label that no frame has."""
    return np.sqrt(np.divide(sums_of_squares, np.where(np.greater(counts, 0), counts, np.nan)))
