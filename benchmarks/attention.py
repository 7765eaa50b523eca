"""Block-sparse attention against dense attention, forward plus backward: `python -m benchmarks.attention`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import peak_bytes, print_table, race, require_agreement
from gradlib.sparse import fixed_sparse_attention

LENGTHS = (1024, 4096)
DEPTH, BLOCK, PATTERNS = 64, 64, 4


def pattern_mask(heads: int, length: int, causal: bool) -> jax.Array:
    """The default pattern as a dense mask, [1, H, S, S]."""
    h, i, j = np.ogrid[:heads, :length, :length]
    seen = (i // BLOCK == j // BLOCK) | (j % BLOCK // (BLOCK // PATTERNS) == PATTERNS - 1 - h % PATTERNS)
    return jnp.asarray(seen & (j <= i) if causal else seen)[None]


def with_backward(attend: Callable[..., jax.Array], **options: Any) -> Callable[..., Any]:
    """The output and three gradients. A mask is an argument, so that it is no part of the compiled program."""

    def step(q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, mask: jax.Array | None = None) -> Any:
        out, pull = jax.vjp(functools.partial(attend, mask=mask, **options), q, k, v)
        return out, *pull(g)

    return step


def compare(batch: int, heads: int, length: int, causal: bool, dtype: Any, cudnn: bool) -> list[list[object]]:
    """One row for each contestant. Each gets the arrays in its own layout, and pays for no transposition."""
    ours = [jnp.asarray(x, dtype) for x in np.random.default_rng(0).normal(size=(4, batch, heads, length, DEPTH))]
    theirs = [x.swapaxes(1, 2) for x in ours]
    dense = jax.nn.dot_product_attention
    contestants = {
        "gradlib": (with_backward(fixed_sparse_attention, causal=causal), ours),
        "masked dense, XLA": (with_backward(dense), [*theirs, pattern_mask(heads, length, causal)]),
    }
    got, want = (jax.jit(step)(*args) for step, args in contestants.values())
    require_agreement("attention", [x.swapaxes(1, 2) for x in got], want, 1e-5 if dtype == jnp.float32 else 3e-2)
    if cudnn:
        # Attention over all keys: another function, but the one that a sparse pattern is meant to undercut.
        fused = with_backward(dense, is_causal=causal, implementation="cudnn")
        plain = with_backward(dense, is_causal=causal)
        require_agreement("cuDNN", jax.jit(fused)(*theirs), jax.jit(plain)(*theirs), 3e-2)
        contestants["unmasked dense, cuDNN"] = (fused, theirs)

    calls = {name: functools.partial(jax.jit(step), *args) for name, (step, args) in contestants.items()}
    times = race(calls, repeats=3)
    memory = {name: peak_bytes(step, *args) for name, (step, args) in contestants.items()}
    return [
        [
            length,
            "yes" if causal else "no",
            name,
            times[name],
            f"{times[name].seconds / times['gradlib'].seconds:.2f}",
            f"{memory[name] / 2**20:.0f} MiB",
            f"{memory[name] / memory['gradlib']:.2f}",
        ]
        for name in contestants
    ]


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    batch, heads, dtype = (2, 16, jnp.bfloat16) if on_gpu else (1, 4, jnp.float32)
    print_table(
        f"Attention, forward plus backward: B = {batch}, H = {heads}, D = {DEPTH}, {jnp.dtype(dtype)}",
        ["S", "causal", "implementation", "time", "time / gradlib", "peak memory", "memory / gradlib"],
        [
            row
            for length in LENGTHS
            for causal in (True, False)
            for row in compare(batch, heads, length, causal, dtype, cudnn=on_gpu)
        ],
    )


if __name__ == "__main__":
    main()
