"""Keeps an op's rules from being lost in the derivative of a `scan`, before JAX 0.12.

There that derivative replaces each `custom_jvp` by its body, so the next order follows JAX's own derivative of the
body. It does not look inside a primitive.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from gradlib._core import versions
from gradlib._core.tangents import pruned, stand_for


def sealed(op: Callable[..., Any], *args: Any) -> Any:
    """`op(*args)`, inside one primitive if this version of JAX needs that."""
    if versions.SCAN_KEEPS_RULES or all(map(_is_concrete, jax.tree.leaves(args))):
        return op(*args)
    traced, types = jax.make_jaxpr(lambda: op(*args), return_shape=True)()
    jaxpr, operands = pruned(traced, [])
    return jax.tree.structure(types).unflatten(_sealed_p.bind(*operands, call=jaxpr))


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) or value.to_concrete_value() is not None


def _run(*operands: Any, call: Any) -> list[Any]:
    return jax.core.eval_jaxpr(call, (), *operands)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Any) -> tuple[list[Any], list[int]]:
    results = sealed(jax.vmap(functools.partial(_run, call=call), tuple(axes)), *operands)
    return results, [0] * len(results)


_sealed_p = Primitive("sealed_op")
stand_for(_sealed_p, _run)
_sealed_p.def_effectful_abstract_eval(lambda *_, call: ([var.aval for var in call.outvars], call.effects))
batching.primitive_batchers[_sealed_p] = _batch
mlir.register_lowering(_sealed_p, mlir.lower_fun(_run))
