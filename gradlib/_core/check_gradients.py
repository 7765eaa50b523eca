"""Checks a function's derivatives against finite differences."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gradlib._core.arguments import is_traced, static_int
from gradlib._core.checking.flat import FlatFunction
from gradlib._core.checking.jacobians import Finding, Jacobians, Tolerance
from gradlib._core.derivative import positions, within

EPS_32 = float(np.finfo(np.float32).eps)


def check_gradients(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    *,
    wrt: int | Sequence[int] | None = None,
    rtol: float | None = None,
    seed: int = 0,
) -> None:
    """Checks the reverse-mode derivatives of `f` at `args` against finite differences, at each order up to `order`.

    The slope of every output in every input is compared, and each finds its own step and knows its own error, so there
    is nothing to tune for the dtype or the scale. Large arrays are compared in random combinations that are narrowed
    down to one entry. Arguments in float32 or narrower are checked twice: widened to float64, if `f` allows it, whether
    or not x64 is on, and as they are.

    Args:
        f: a pure function of `*args` that returns a pytree. It is called many times, near `args` and up to half their
            size (or 0.5) away. It need not work under `jit`, but is much slower to check if it does not.
        args: a tuple of pytrees. Floats and complex numbers are differentiated, and all else is passed on unchanged.
        order: the highest order to check.
        wrt: the positions of the arguments to check. None means all.
        rtol: the relative error allowed in each slope, beyond the error of its measurement. The default is 1e-6 for
            float64, 1e-4 for float32 and the dtype's epsilon for narrower ones. Raise it for a rule that approximates.
        seed: for the random cotangents and directions.

    Raises:
        AssertionError: if a derivative is wrong, is not finite or cannot be taken. The message names the order, the
            argument and the worst entry.
        ValueError: if there is nothing to check, because the arguments or the results hold no floats.

    Warns:
        RuntimeWarning: if an argument could not be checked, because it sits on a kink or a jump, or because rounding
            hides its slopes. A slope outside the two one-sided ones at a kink is still an error.

    >>> import gradlib, jax, jax.numpy as jnp
    >>> gradlib.check_gradients(lambda x: jnp.sin(300 * x), (0.5,), order=3)
    >>> @jax.custom_vjp
    ... def square(x):
    ...     return x**2
    >>> square.defvjp(lambda x: (x**2, x), lambda x, g: (2 * g * jnp.abs(x),))
    >>> gradlib.check_gradients(square, (jnp.array([1.0, -3.0]),))
    Traceback (most recent call last):
    AssertionError: order 1, argument 0: the derivative is wrong, and worst at args[0][1]. The slope of f(*args)[1]
    there is 6 by the backward pass, but -6 (± ...) by finite differences.
    """
    chosen = _checked_positions(f, args, wrt)
    order, seed = static_int("order", order, minimum=1), static_int("seed", seed, minimum=0)
    if rtol is not None and not 0 < rtol < 1:
        raise ValueError(f"rtol must lie between 0 and 1, but was {rtol}")

    given = FlatFunction.of(f, args, chosen)
    if not given.outputs.size:
        raise ValueError("there is nothing to check: the results of f hold no floats")
    if not np.isfinite(given.point).any():
        raise ValueError("there is nothing to check: none of the floats in the arguments is finite")
    # Steps leave the function's domain and overflow. Each such result is found and set aside.
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
        doubts = _check_orders(given, _widened(f, args, chosen, given), order, rtol, seed)
    for doubt in doubts:
        warnings.warn(doubt, RuntimeWarning, stacklevel=2)


def _checked_positions(f: Any, args: Any, wrt: int | Sequence[int] | None) -> Sequence[int]:
    if not callable(f):
        raise TypeError(f"f must be a function, but was {type(f).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, such as (x,), but was {type(args).__name__}")
    if is_traced(args):
        raise TypeError("args must be concrete, but were traced; call check_gradients outside jit, grad and vmap")
    return range(len(args)) if wrt is None else within("wrt", positions("wrt", wrt), len(args))


def _widened(f: Callable[..., Any], args: Any, chosen: Sequence[int], given: FlatFunction) -> FlatFunction | None:
    """`f` on the same numbers in float64, unless that is no wider, or `f` insists on its dtypes."""
    if given.inputs.eps < EPS_32:
        return None
    try:
        wide = FlatFunction.of(f, args, chosen, widened=True)
    except Exception:
        return None
    return wide if wide.outputs.size == given.outputs.size and np.isfinite(wide.value).all() else None


def _check_orders(
    given: FlatFunction, wide: FlatFunction | None, highest: int, rtol: float | None, seed: int
) -> list[str]:
    """Raises at the first order that is wrong. Returns what could not be checked."""
    doubts: dict[int, str] = {}
    for order in range(1, highest + 1):
        native = _prepared(given, order, rtol, seed)
        try:
            sharp = wide and _prepared(wide, order, rtol, seed, stated_eps=given.inputs.eps)
        except AssertionError:  # the backward pass insists on its dtypes
            sharp = wide = None

        found = (sharp or native).compare()
        _refuse(given, order, found.wrong)
        unchecked = found.doubts
        if sharp:
            # The mathematics is right. What is left to find is a rule that differs in the narrow dtype.
            native.tolerance = native.tolerance._replace(spares_small_slopes=True)
            again = native.compare()
            _refuse(given, order, [finding for finding in again.wrong if _sides_with_measurement(sharp, finding)])
            still = {given.inputs.leaf_number(finding.input) for finding in again.doubts + again.wrong}
            unchecked = [finding for finding in unchecked if given.inputs.leaf_number(finding.input) in still]
        for finding in unchecked:
            if not (given.inputs.leaf(finding.input).is_cotangent and doubts):
                doubts.setdefault(given.inputs.leaf_number(finding.input), _doubt(given, order, finding))

        if order < highest:
            _check_around(sharp or native, order, highest, seed)
            given, wide = given.gradient(native.cotangent), wide and wide.gradient(native.cotangent)
    return list(doubts.values())


def _prepared(function: FlatFunction, order: int, rtol: float | None, seed: int, stated_eps: float = 0.0) -> Jacobians:
    """The Jacobians to compare, once the value and the gradient are known to exist and be finite."""
    for index in np.flatnonzero(~np.isfinite(function.value))[:1]:
        entry = function.outputs.entry(index)
        raise AssertionError(f"order {order}: {entry} is {function.value[index]}, so it has no derivative to check")

    eps = max(function.eps, function.backward.eps)
    if rtol is None:
        rtol = max(1e-6 if max(eps, stated_eps) < EPS_32 else 1e-4, stated_eps, 8 * eps)
    tolerance = Tolerance(rtol, wobble=max(1e-11, eps, min(stated_eps, EPS_32)), eps=eps)
    jacobians = Jacobians(function, function.point, tolerance, seed + order)
    try:
        value, gradient = function.backward(function.point, jacobians.cotangent)
    except Exception as error:
        raise AssertionError(
            f"order {order}: the derivative cannot be taken: {type(error).__name__}: {error}"
        ) from error

    for index in np.flatnonzero(~np.isfinite(gradient))[:1]:
        entry, kind = function.inputs.entry(index), "NaN" if np.isnan(gradient[index]) else gradient[index]
        raise AssertionError(
            f"{_heading(function, order, index)}: the derivative is not finite: it is {kind} at {entry}"
        )
    if order == 1:
        _check_forward_rule(function, value, tolerance)
    return jacobians


def _check_forward_rule(function: FlatFunction, value: np.ndarray, tolerance: Tolerance) -> None:
    """A forward rule that computes another value spoils the gradient of whatever comes after it."""
    inputs = np.abs(function.point[np.isfinite(function.point)]).max()
    allowed = tolerance.resolution * function.magnitude + 64 * function.eps * inputs
    difference = np.nan_to_num(np.abs(value - function.value), nan=np.inf)
    if difference.max() > allowed:
        index = int(difference.argmax())
        raise AssertionError(
            f"order 1: the forward rule is wrong: {function.outputs.entry(index)} is {function.value[index]:.8g}, "
            f"but {value[index]:.8g} while it is being differentiated"
        )


def _check_around(at_point: Jacobians, order: int, highest: int, seed: int) -> None:
    """Catches a rule that is right at the point alone, like `3 * x` for the slope of `x**3` at 1.

    The next order compares the rule's derivative with differences of the rule itself, which cannot show that. The
    error grows as a power of the distance, and that power says which order is wrong.
    """
    function, x, tolerance = at_point.function, at_point.x, at_point.tolerance
    size = np.where(np.isfinite(x), np.where(x == 0, 1, np.abs(x)), 0)
    shift = size * min(max(2.0**-7, 8 * tolerance.rtol), 1 / 8) * np.random.default_rng(seed).uniform(0.5, 1, x.size)
    far, near = (Jacobians(function, function.inputs.rounded(x + share * shift), tolerance, seed) for share in (1, 0.5))
    if not np.isfinite([far.value, near.value]).all():
        return
    for finding in far.compare().wrong[:1]:
        entry = finding.output, finding.input
        growth = np.abs((finding.claimed - finding.measured) / (near.claimed(*entry) - near.measured(*entry)))
        if 2**0.5 < growth < 2 ** (highest - order + 0.5):
            heading = _heading(function, order + round(math.log2(growth)), finding.input, finding.output)
            raise AssertionError(
                f"{heading}: the derivative is wrong, and worst at {function.inputs.entry(finding.input)}. The rule is "
                f"right at that very point, but drifts off beside it: at {far.x[finding.input]:.8g}, the slope of "
                f"{_both_slopes(function, finding)}"
            )


def _sides_with_measurement(sharp: Jacobians, finding: Finding) -> bool:
    """Whether the slope in float64 bears out a narrow dtype's finite differences, which alone are easily fooled."""
    truth = sharp.claimed(finding.output, finding.input)
    return abs(truth - finding.measured) < abs(truth - finding.claimed) / 4


def _refuse(function: FlatFunction, order: int, wrong: list[Finding]) -> None:
    if not wrong:
        return
    worst = min(wrong, key=lambda finding: function.inputs.leaf(finding.input).is_cotangent)
    others = len({finding.input for finding in wrong}) - 1
    raise AssertionError(
        f"{_heading(function, order, worst.input, worst.output)}: the derivative is wrong, and worst at "
        f"{function.inputs.entry(worst.input)}. The slope of {_both_slopes(function, worst)}"
        + (f" Other entries found wrong: {others}." if others else "")
    )


def _doubt(function: FlatFunction, order: int, finding: Finding) -> str:
    reason = (
        "the function has a kink there, and the rule's slope is only known to lie between those on either side"
        if finding.at_kink
        else "the function jumps or ends there, or rounding hides its slope"
    )
    where = f"{_heading(function, order, finding.input, finding.output)}: {function.inputs.entry(finding.input)}"
    return f"{where} could not be checked: {reason}. Try another point."


def _heading(function: FlatFunction, order: int, input: int, output: int | None = None) -> str:
    argument = function.inputs.leaf(input).argument
    if argument is None and output is not None:
        argument = function.outputs.leaf(output).argument
    return f"order {order}" + ("" if argument is None else f", argument {argument}")


def _both_slopes(function: FlatFunction, finding: Finding) -> str:
    return (
        f"{function.outputs.entry(finding.output)} there is {finding.claimed + 0:.8g} by the backward pass, "
        f"but {finding.measured + 0:.8g} (± {finding.error:.1g}) by finite differences."
    )
