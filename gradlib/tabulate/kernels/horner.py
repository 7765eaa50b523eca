"""Horner's rule for a row and its derivatives, on whatever a kernel holds in its registers."""

import math
from collections.abc import Sequence
from typing import Any


def taylor_terms(coefficients: Sequence[Any], offset: Any, finite: Any, orders: Sequence[int]) -> list[Any]:
    """For each of `orders`, that derivative over its factorial. Callers put the factorial where it costs least.

    Args:
        coefficients: those of the powers from `min(orders)` to the degree. Lower ones do not matter.
        offset: where to evaluate.
        finite: `offset` with 0 in place of infinity, which would turn a straight row's zeros into NaN.
        orders: distinct, between 0 and the degree.
    """
    lowest = min(orders)
    degree = lowest + len(coefficients) - 1
    terms = dict(enumerate(coefficients, lowest))
    for division in range(max(orders) + 1):
        for power in reversed(range(max(division, lowest), degree)):
            terms[power] = terms[power + 1] * (finite if power else offset) + terms[power]
    # The last term is constant, and has yet to learn of a NaN.
    return [terms[order] + 0 * finite if order == degree else terms[order] for order in orders]


def times_factorial(value: Any, order: int) -> Any:
    return value if order < 2 else value * math.factorial(order)
