"""Refuses a backward rule that is not linear in its cotangent. JAX would transpose `g + 1` as if it were `g`."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters import ad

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
_CALLS = "jit", "closed_call", "remat", "checkpoint"
_OPAQUE = "while", "pure_callback", "io_callback", "buffer_callback", "ffi_call", "pallas_call"
_PRODUCTS = "mul", "dot_general", "conv_general_dilated"
_KEEPS_ZERO = "broadcast_in_dim convert_element_type copy div dynamic_slice gather neg pvary reduce_sum reshape rev"
_KEEPS_ZERO += " slice squeeze stop_gradient transpose"


def is_transposable(name: str, rule: Any, known: Sequence[Any], types: tuple[Any, ...]) -> bool:
    """Whether a rule serves forward mode too. It raises for one that is seen not to be linear.

    `rule` is a jaxpr of the values `known` and then of cotangents of the given `types`.
    """
    walk, cause = _Walk(), None
    if _Kind.CONSTANT in walk.through(rule, [*map(_of_value, known), *[_Kind.LINEAR] * len(types)]):
        walk.faults.append("gives a gradient that does not depend on g")
    try:
        operands = [var.aval for var in (*rule.invars[: len(known)], *rule.outvars)]
        jax.make_jaxpr(functools.partial(transposed_rule, rule=rule, types=types))(*operands)
    except Exception as error:  # JAX has no one class for this, and often merely asserts
        # An iterative solver is linear as a whole, though its steps are not. So the faults prove nothing here.
        if walk.met_opaque_step:
            return False
        walk.faults.append(f"cannot be transposed ({type(error).__name__}: {error})")
        cause = error
    if walk.faults:
        raise ValueError(
            f"the backward rule of {name} must be linear in its cotangent g, but it {walk.faults[0]}. "
            "To clip or otherwise change a gradient, use gradlib.debug.insert_gradient_of"
        ) from cause
    return True


def _of_value(value: Any) -> _Kind:
    """NaN may stand where a zero could: it marks a result as absent, and is no term of it."""
    if isinstance(value, jax.core.Tracer) or not jax.dtypes.issubdtype(jax.typeof(value).dtype, np.number):
        return _Kind.CONSTANT
    value = np.asarray(value)
    return _Kind.ZERO if ((value == 0) | (value != value)).all() else _Kind.CONSTANT


class _Walk:
    """Follows the cotangent through a jaxpr, and notes what is not linear in it."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.met_opaque_step = False

    def through(self, jaxpr: Any, given: Sequence[_Kind]) -> list[_Kind]:
        kinds = dict(zip(jaxpr.invars, given))

        def read(var: Any) -> _Kind:
            return _of_value(var.val) if isinstance(var, Literal) else kinds.get(var, _Kind.CONSTANT)

        for equation in jaxpr.eqns:
            kinds |= zip(equation.outvars, self._results(equation, list(map(read, equation.invars))))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: Any, given: list[_Kind]) -> list[_Kind]:
        name, inner = equation.primitive.name, versions.inner_jaxprs(equation)
        if _Kind.LINEAR in given and equation.outvars and _is_opaque(equation):
            self.met_opaque_step = True
        if name == "cond":
            return list(map(self._sum, zip(*(self.through(branch, given[1:]) for branch in inner))))
        if name == "scan":
            start, count = versions.scan_operands(equation)
            while True:
                found, carried = self.through(inner[0], given), given[start : start + count]
                if (joined := list(map(self._sum, zip(carried, found)))) == carried:
                    return found
                given = [*given[:start], *joined, *given[start + count :]]
        if name in _TERMS:
            return [self._sum(given[_TERMS[name]])]
        if name.startswith(_CALLS) or versions.is_custom_jvp(equation) or versions.is_custom_vjp(equation):
            return self.through(inner[0], given)
        if name in _PRODUCTS and given.count(_Kind.LINEAR) > 1:
            self.faults.append("multiplies g by itself")
        if (name in _PRODUCTS and _Kind.ZERO in given) or (name in _KEEPS_ZERO.split() and given[0] == _Kind.ZERO):
            return [_Kind.ZERO]
        return [max([_Kind.CONSTANT, *given])] * len(equation.outvars)

    def _sum(self, terms: Sequence[_Kind]) -> _Kind:
        if _Kind.LINEAR in terms and _Kind.CONSTANT in terms:
            self.faults.append("adds to g, or puts in its place, something that is not zero")
        return max(terms)


def _is_opaque(equation: Any) -> bool:
    """Whether a step may well be linear, though JAX cannot transpose it."""
    if equation.primitive.name == "scatter":
        return not equation.params["unique_indices"]
    is_foreign = equation.primitive not in ad.primitive_jvps and not versions.inner_jaxprs(equation)
    return is_foreign or equation.primitive.name in _OPAQUE or versions.is_custom_vjp(equation)
