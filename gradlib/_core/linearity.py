"""Refuses a backward rule that is not linear in its cotangent. JAX would transpose `g + 1` as if it were `g`."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from gradlib._core import versions
from gradlib._core.tangents import transposed_rule


class _Kind(enum.IntEnum):
    ZERO = 0
    CONSTANT = 1
    LINEAR = 2


# The primitives whose result is a sum of, or a choice among, these operands.
_TERMS = dict.fromkeys(["add", "add_any", "sub", "concatenate", "stack", "pad", "complex"], slice(None))
_TERMS |= dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], slice(0, 3, 2))
_TERMS |= {"select_n": slice(1, None), "dynamic_update_slice": slice(2)}
_CALLS = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat", "checkpoint"
_PRODUCTS = "mul", "dot_general", "conv_general_dilated"
_KEEPS_ZERO = "broadcast_in_dim convert_element_type copy div dynamic_slice gather neg pvary reduce_sum reshape rev"
_KEEPS_ZERO += " slice squeeze stop_gradient transpose"


class _NotLinear(Exception):
    pass


def require_linear(name: str, rule: Any, known: Sequence[Any], types: tuple[Any, ...]) -> None:
    """`rule` is a jaxpr of the values `known` and then of cotangents of the given `types`."""
    try:
        if _Kind.CONSTANT in _walk(rule, [*map(_of_value, known), *[_Kind.LINEAR] * len(types)]):
            raise _NotLinear("gives a gradient that does not depend on g")
        try:
            operands = [var.aval for var in (*rule.invars[: len(known)], *rule.outvars)]
            jax.make_jaxpr(functools.partial(transposed_rule, rule=rule, types=types))(*operands)
        except Exception as error:  # JAX has no one class for this, and often merely asserts
            raise _NotLinear(f"cannot be transposed ({type(error).__name__}: {error})") from error
    except _NotLinear as fault:
        raise ValueError(
            f"the backward rule of {name} must be linear in its cotangent g, but it {fault}. "
            "To clip or otherwise change a gradient, use gradlib.debug.insert_gradient_of"
        ) from fault.__cause__


def _of_value(value: Any) -> _Kind:
    """NaN may stand where a zero could: it marks a result as absent, and is no term of it."""
    if isinstance(value, jax.core.Tracer) or not jax.dtypes.issubdtype(jax.typeof(value).dtype, np.number):
        return _Kind.CONSTANT
    value = np.asarray(value)
    return _Kind.ZERO if ((value == 0) | (value != value)).all() else _Kind.CONSTANT


def _walk(jaxpr: Any, given: Sequence[_Kind]) -> list[_Kind]:
    kinds = dict(zip(jaxpr.invars, given))

    def read(var: Any) -> _Kind:
        return _of_value(var.val) if isinstance(var, Literal) else kinds.get(var, _Kind.CONSTANT)

    for equation in jaxpr.eqns:
        kinds |= zip(equation.outvars, _results(equation, list(map(read, equation.invars))))
    return list(map(read, jaxpr.outvars))


def _results(equation: Any, given: list[_Kind]) -> list[_Kind]:
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if name == "cond":
        return list(map(_sum, zip(*(_walk(branch, given[1:]) for branch in inner))))
    if name == "scan":
        start, count = versions.scan_operands(equation)
        while True:
            found, carried = _walk(inner[0], given), given[start : start + count]
            if (joined := list(map(_sum, zip(carried, found)))) == carried:
                return found
            given = [*given[:start], *joined, *given[start + count :]]
    if name in _TERMS:
        return [_sum(given[_TERMS[name]])]
    if name.startswith(_CALLS):
        return _walk(inner[0], given)
    if name in _PRODUCTS and given.count(_Kind.LINEAR) > 1:
        raise _NotLinear("multiplies g by itself")
    if (name in _PRODUCTS and _Kind.ZERO in given) or (name in _KEEPS_ZERO.split() and given[0] == _Kind.ZERO):
        return [_Kind.ZERO]
    return [max([_Kind.CONSTANT, *given])] * len(equation.outvars)


def _sum(terms: Sequence[_Kind]) -> _Kind:
    if _Kind.LINEAR in terms and _Kind.CONSTANT in terms:
        raise _NotLinear("adds to g, or puts in its place, something that is not zero")
    return max(terms)
