"""Lets the TPU kernels run on a CPU inside `pltpu.force_tpu_interpret_mode()`. JAX has no public names for this.

The interpreter has one simulated memory, and takes turns on it through an ordered effect. Our kernels appear only at
lowering, too late for JAX to thread that effect's token to them. So the primitives declare an ordered effect up front,
and lend its token. It is the effect of ordered debug prints, which derivative rules and checkpoints allow.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import callback, config, debugging
from jax.interpreters import mlir


def effect() -> Any:
    return debugging.ordered_debug_effect


def is_on() -> bool:
    return type(config.pallas_tpu_interpret_mode_context_manager.value).__name__ == "InterpretParams"


def lower_in_turn(body: Callable[..., Any], ctx: Any, values: Sequence[Any]) -> Any:
    """Lowers `body` so that it runs after the interpreted kernels before it."""
    tokens, theirs = type(ctx.tokens_in), callback._OrderedIOEffect
    inner = ctx.replace(tokens_in=tokens({theirs: ctx.tokens_in.get(effect())}))
    results = mlir.lower_fun(body)(inner, *values)
    ctx.set_tokens_out(tokens({effect(): inner.tokens_out.get(theirs)}))
    return results
