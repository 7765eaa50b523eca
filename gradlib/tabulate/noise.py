"""Estimates the noise in samples of a smooth function, for `Table.from_data`."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

_DIFFERENCE_ORDER = 8
_WINDOW = 201  # samples
_NORMAL_PERCENTILES = (50, 0.6745), (90, 1.645)  # of the magnitude of a standard normal number
_MOST_DIGITS = 13  # a float64 cannot show whether it was rounded to more


def estimated(x: np.ndarray, y: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The standard deviation of each of `y`, at strictly increasing `x`, where the floats are `spacing` apart.

    It may change along `x`, as it does when numbers are written with a fixed count of significant digits.
    """
    rounding, scatter = _rounding(y, spacing), _scatter(x, y)
    return np.where(scatter > 1.5 * rounding, scatter, rounding)


def evident_rounding(x: np.ndarray, y: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The deviation that both the digits and the scatter of `y` show. Digits alone mislead if the numbers are exact."""
    return np.minimum(_rounding(y, spacing), 2 * _scatter(x, y))


def unrounded(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`x`, or the even grid that it was rounded from, if `y` is clearly smoother on that.

    A rounded grid is off in a slow sawtooth, which a fit would take for a part of the function.
    """
    even = np.linspace(x[0], x[-1], len(x))
    if len(x) <= 2 * _DIFFERENCE_ORDER or not 0 < abs(even - x).max() < 0.1 * (even[1] - even[0]):
        return x
    on_even, on_own = (_differences(points, y, _DIFFERENCE_ORDER).sum() for points in (even, x))
    return even if on_even < on_own else x


def _rounding(y: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    steps = np.maximum.reduce([spacing, _decimal_steps(y), _stair_steps(y)])
    # A sample that happens to be near zero has more decimals, but is no better known than those around it.
    return ndimage.maximum_filter1d(steps, 3) / np.sqrt(12)


def _scatter(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """From running percentiles of high differences, which a kink or a narrow peak does not mislead.

    The higher percentile is for rounding errors, which can be the same for many samples and then jump. In a short
    series, one kink would reach it.
    """
    order = min(_DIFFERENCE_ORDER, (len(x) - 4) // 2 * 2)
    if order < 4:
        return np.zeros_like(y)
    levels = []
    highest, lower = _differences(x, y, order), _differences(x, y, order - 2)[1:-1]
    for percentile, of_normal in _NORMAL_PERCENTILES[: 1 if len(x) < _WINDOW else 2]:
        level, lower_level = (
            ndimage.percentile_filter(each, percentile, min(_WINDOW, len(each)), mode="mirror")
            for each in (highest, lower)
        )
        # Noise is as large in differences of every order. What still falls with the order is the function itself.
        share = np.minimum(1, 1.5 * level / np.maximum(lower_level, 1e-300)) ** 2
        levels.append(share * level / of_normal)
    return np.pad(np.max(levels, axis=0), order // 2, mode="edge")


def _differences(x: np.ndarray, y: np.ndarray, order: int) -> np.ndarray:
    """The magnitudes of divided differences, scaled so that noise keeps its standard deviation."""
    places = sliding_window_view(x, order + 1)
    places = (places - places[:, :1]) / (places[:, -1:] - places[:, :1])
    weights = np.stack([1 / np.delete(places[:, [j]] - places, j, 1).prod(1) for j in range(order + 1)], 1)
    return abs((weights * sliding_window_view(y, order + 1)).sum(1)) / np.linalg.norm(weights, axis=1)


def _decimal_steps(y: np.ndarray) -> np.ndarray:
    """The unit of each sample's last digit, if all were written with the same decimals or significant digits."""
    steps, is_shown = np.zeros_like(y), abs(y) > 1e-280
    shown = y[is_shown]
    if not shown.size:
        return steps
    exponents = np.floor(np.log10(abs(shown)))
    digits = np.full(len(shown), _MOST_DIGITS + 1)
    for count in range(_MOST_DIGITS, 0, -1):
        units = shown / 10.0 ** (exponents + 1 - count)
        digits[abs(units - units.round()) <= 4 * np.spacing(abs(units))] = count
    if digits.max() <= _MOST_DIGITS:
        steps[is_shown] = 10.0 ** (exponents + 1 - digits.max())
        steps = steps.clip(10.0 ** (exponents + 1 - digits).min())
    return steps


def _stair_steps(y: np.ndarray) -> np.ndarray:
    """Rounding turns a flat stretch into stairs, whose height still shows after a change of units."""
    rises = abs(np.diff(y))
    stair = np.concatenate([[0], np.cumsum(rises > 0)])
    heights = np.pad(rises[rises > 0], 1, constant_values=np.inf)
    is_long = np.bincount(stair) > 1
    # One flat stretch alone, such as the zeros beyond a cutoff, is no sign of rounding.
    is_stairs = is_long & (np.convolve(is_long, [1, 0, 1])[1:-1] > 0)
    return np.where(is_stairs, np.minimum(heights[:-1], heights[1:]), 0)[stair]
