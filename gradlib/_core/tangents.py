"""Forward mode from a backward rule: the tangent is that rule's transpose."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradlib._core import versions

_ANY_ARGUMENTS = inspect.signature(lambda *args: None)


def is_inexact(x: Any) -> bool:
    """Whether `x` holds floats or complex numbers, the only values that have derivatives."""
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def inexact_leaves(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Those leaves, and a function that makes a tangent or cotangent of the whole `tree` from one for each of them."""
    leaves, structure = jax.tree.flatten(tree)
    zeros = [None if is_inexact(leaf) else np.zeros(np.shape(leaf), jax.dtypes.float0) for leaf in leaves]

    def complete(parts: Sequence[Any]) -> Any:
        given = iter(parts)
        return structure.unflatten([next(given) if zero is None else zero for zero in zeros])

    return [leaf for leaf, zero in zip(leaves, zeros) if zero is None], complete


def moving_leaves(args: Any, tangents: Any) -> dict[int, Any]:
    """The tangents that are not known to be zero, by the number of their leaf of `args`."""
    leaves, structure = jax.tree.flatten(args)
    numbered = enumerate(structure.flatten_up_to(tangents))
    return {i: tangent for i, tangent in numbered if type(tangent) is not SymbolicZero and is_inexact(leaves[i])}


def in_both_modes(function: jax.custom_vjp, check: Callable[..., None] | None = None) -> Callable[..., Any]:
    """`function`, with the transpose of its backward rule as its tangent.

    The rule is traced once, into a primitive whose transpose simply runs it. So reverse mode transposes nothing twice.

    Args:
        function: its backward rule gives a pytree like the arguments, with None in place of any part that is zero.
        check: is shown the traced rule, what it closes over and saves, and the types of its cotangents.
    """

    def tangent_rule(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        out, saved = function.fwd(*args)  # type: ignore[misc]
        (results, complete), directions = inexact_leaves(out), moving_leaves(args, tangents)
        structure = jax.tree.structure(args)
        reached: list[int] = []

        def pull(saved: Any, cotangents: list[Any]) -> list[Any]:
            gradients = structure.flatten_up_to(function.bwd(saved, complete(cotangents)))  # type: ignore[misc]
            reached.extend(i for i in directions if gradients[i] is not None)
            return [gradients[i] for i in reached]

        if not results or not directions:
            return out, complete(list(map(jnp.zeros_like, results)))
        rule, known = versions.pruned(jax.make_jaxpr(_signed(pull))(saved, results), jax.tree.leaves(saved))
        types = tuple(jax.typeof(result).to_tangent_aval() for result in results)
        if check is not None:
            check(rule, known, types)
        if not reached:
            return out, complete(list(map(jnp.zeros_like, results)))
        return out, complete(_tangent_p.bind(*known, *(directions[i] for i in reached), rule=rule, types=types))

    both = jax.custom_jvp(_signed(lambda *args: function.fun(*args)))
    both.defjvp(_signed(tangent_rule), symbolic_zeros=True)
    return both


def _signed(function: Any) -> Any:
    """JAX asks for each function's signature several times, and working it out is a tenth of the time to trace."""
    function.__signature__ = _ANY_ARGUMENTS
    return function


def stand_for(primitive: Primitive, long_way: Callable[..., list[Any]]) -> None:
    """Has a primitive run eagerly, differentiate and batch as `long_way(*operands, **params)` does."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
        moving = {i: tangent for i, tangent in moving.items() if is_inexact(primals[i])}

        def of_moving(values: dict[int, Any]) -> list[Any]:
            return long_way(*(values.get(i, operand) for i, operand in enumerate(primals)), **params)

        return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))

    def batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[list[Any], list[int]]:
        results = jax.vmap(functools.partial(long_way, **params), tuple(axes))(*operands)
        return results, [0] * len(results)

    primitive.multiple_results = True
    primitive.def_impl(long_way)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch


def transposed_rule(*operands: Any, rule: Any, types: tuple[Any, ...]) -> list[Any]:
    """The tangents of an op's results. The operands are what its `rule` knows, and then its arguments' tangents."""
    known, directions = operands[: -len(rule.outvars)], list(operands[-len(rule.outvars) :])
    # With effects in the rule, `linear_transpose` trips the leak checker over tracers that it holds itself.
    with jax.check_tracer_leaks(False) if rule.effects else contextlib.nullcontext():
        return list(jax.linear_transpose(lambda *g: jax.core.eval_jaxpr(rule, (), *known, *g), *types)(directions))


def _run_rule(cotangents: Sequence[Any], *operands: Any, rule: Any, types: tuple[Any, ...]) -> list[Any]:
    if all(type(g) is ad.Zero for g in cotangents):
        return [None] * len(operands)
    known, directions = operands[: -len(rule.outvars)], operands[-len(rule.outvars) :]
    gradients = jax.core.eval_jaxpr(rule, (), *known, *map(ad.instantiate_zeros, cotangents))
    return [None] * len(known) + [g if ad.is_undefined_primal(d) else None for d, g in zip(directions, gradients)]


_tangent_p = Primitive("transposed_backward_rule")
stand_for(_tangent_p, transposed_rule)
_tangent_p.def_effectful_abstract_eval(lambda *_, rule, types: (list(types), rule.effects))
ad.primitive_transposes[_tangent_p] = _run_rule
mlir.register_lowering(_tangent_p, mlir.lower_fun(transposed_rule))
