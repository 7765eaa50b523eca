"""Forward mode from a backward rule: the tangent is that rule's transpose."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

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


def pruned(traced: Any, leading: list[Any]) -> tuple[Any, list[Any]]:
    """A closed jaxpr without dead code or constants, and the values that it then takes before its remaining inputs.

    Those are its constants, and what is still used of `leading`, the values of its first inputs.
    """
    jaxpr, known = traced.jaxpr, [*traced.consts, *leading]
    if jaxpr.constvars:
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    kept = [i >= len(known) for i in range(len(jaxpr.invars))]
    jaxpr, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), kept)
    return jaxpr, list(itertools.compress(known, is_used))


def in_both_modes(function: jax.custom_vjp, check: Callable[..., bool] | None = None) -> Callable[..., Any]:
    """`function`, with the transpose of its backward rule as its tangent.

    The rule is traced once, into a primitive whose transpose simply runs it. So reverse mode transposes nothing twice.

    Args:
        function: its backward rule gives a pytree like the arguments, with None in place of any part that is zero.
        check: is shown the traced rule, what it closes over and saves, and the types of its cotangents. It says
            whether the rule can be transposed. If not, only reverse mode works.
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
        rule, known = pruned(jax.make_jaxpr(_signed(pull))(saved, results), jax.tree.leaves(saved))
        types = tuple(jax.typeof(result).to_tangent_aval() for result in results)
        primitive = _tangent_p if check is None or check(rule, known, types) else _reverse_only_p
        if not reached:
            return out, complete(list(map(jnp.zeros_like, results)))
        return out, complete(primitive.bind(*known, *(directions[i] for i in reached), rule=rule, types=types))

    both = jax.custom_jvp(_signed(lambda *args: function.fun(*args)))
    both.defjvp(_signed(tangent_rule), symbolic_zeros=True)
    return both


def _signed(function: Any) -> Any:
    """JAX asks for each function's signature several times, and working it out is a tenth of the time to trace."""
    function.__signature__ = _ANY_ARGUMENTS
    return function


def jvp_of_moving(function: Callable[..., Any], operands: Sequence[Any], moving: dict[int, Any]) -> Any:
    """`jax.jvp` of `function(*operands)` in only those operands that have a tangent in `moving`."""

    def of_moving(values: dict[int, Any]) -> Any:
        return function(*(values.get(i, operand) for i, operand in enumerate(operands)))

    return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))


def stand_for(primitive: Primitive, long_way: Callable[..., list[Any]]) -> None:
    """Has a primitive run eagerly, differentiate and batch as `long_way(*operands, **params)` does."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
        moving = {i: tangent for i, tangent in moving.items() if is_inexact(primals[i])}
        return jvp_of_moving(functools.partial(long_way, **params), primals, moving)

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


def _refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "forward mode needs the transpose of a custom_op's backward rule, but JAX cannot transpose this one, as when g "
        "goes through a callback or a while_loop. Use reverse mode (jax.grad, jax.vjp or jax.jacrev)"
    )


def _batch_the_rule(
    operands: Sequence[Any], axes: Sequence[int | None], *, rule: Any, types: tuple[Any, ...]
) -> tuple[list[Any], list[int]]:
    """Batches a tangent without transposing its rule, by batching the rule itself."""
    count = len(operands) - len(rule.outvars)

    def one_lane(*operands: Any) -> tuple[Any, list[Any]]:
        return operands[count:], [ad.instantiate_zeros(ad.Zero(like)) for like in types]

    directions, cotangents = jax.vmap(one_lane, tuple(axes))(*operands)
    in_lanes = jax.vmap(functools.partial(jax.core.eval_jaxpr, rule, ()), (*axes[:count], *[0] * len(types)))
    rule, known = pruned(jax.make_jaxpr(in_lanes)(*operands[:count], *cotangents), list(operands[:count]))
    results = _reverse_only_p.bind(*known, *directions, rule=rule, types=tuple(map(jax.typeof, cotangents)))
    return results, [0] * len(results)


def _tangent_primitive(name: str, forward_mode: Callable[..., list[Any]]) -> Primitive:
    """A primitive that stands for an op's tangent, and whose transpose runs the op's backward rule."""
    primitive = Primitive(name)
    stand_for(primitive, forward_mode)
    primitive.def_effectful_abstract_eval(lambda *_, rule, types: (list(types), rule.effects))
    ad.primitive_transposes[primitive] = _run_rule
    mlir.register_lowering(primitive, mlir.lower_fun(forward_mode))
    # With JAX_CUSTOM_JVP3, a rule that holds a `custom_jvp` is expanded before it is lowered.
    primitive.to_lojax = forward_mode  # type: ignore[method-assign]
    return primitive


_tangent_p = _tangent_primitive("transposed_backward_rule", transposed_rule)
_reverse_only_p = _tangent_primitive("reverse_only_rule", _refuse_forward_mode)
batching.primitive_batchers[_reverse_only_p] = _batch_the_rule
