"""Dense attention, with the pattern written out index by index. It shares no code with gradlib.sparse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.quick import quick_jit


class Sizes(NamedTuple):
    heads: int
    length: int
    block: int
    patterns: int
    width: int

    @property
    def keywords(self):
        return {"block_size": self.block, "num_patterns": self.patterns, "global_width": self.width}

    def local_keys(self):
        """[S, L]: the key in each local slot."""
        return np.arange(self.length)[:, None] // self.block * self.block + np.arange(self.block)

    def global_keys(self):
        """[H, G]: the key in each global slot."""
        g = np.arange(self.length // self.block * self.width)
        offset = self.block - self.width * (1 + np.arange(self.heads)[:, None] % self.patterns)
        return g // self.width * self.block + offset + g % self.width

    def visible(self, causal):
        """[H, S, S]: the pairs that attention may use."""
        j = np.arange(self.length)
        seen = (self.local_keys()[..., None] == j).any(1) | (self.global_keys()[..., None] == j).any(1)[:, None]
        return seen & (j <= j[:, None]) if causal else seen

    def scatter(self, local, distant, fill):
        """Two [B, H, S, S] arrays with each slot's number in its key's column."""
        h, i = np.arange(self.heads)[:, None, None], np.arange(self.length)[:, None]
        empty = jnp.full((len(local), self.heads, self.length, self.length), fill, local.dtype)
        columns = self.local_keys(), self.global_keys()[:, None]
        return [empty.at[:, h, i, j].set(slots) for j, slots in zip(columns, (local, distant))]


def dense_probabilities(q, k, bias, scale):
    closed = jnp.isneginf(bias).all(-1, keepdims=True)
    scores = scale * q @ k.swapaxes(2, 3) + jnp.where(closed, 0, bias)
    return jnp.where(closed, 0, jax.nn.softmax(scores))


def dense_attention(q, k, v, allowed, scale):
    return dense_probabilities(q, k, jnp.where(allowed, 0, -jnp.inf), scale) @ v


def normals(seed, *shapes):
    rng = np.random.default_rng(seed)
    return tuple(rng.normal(size=shape) for shape in shapes)


def derivatives(f, args, order=2):
    """The value of `f`, the gradient of a loss on it, and (at order 2) that loss's Hessian times a vector."""
    direction = normals(99, *(x.shape for x in args))

    def loss(args):
        return sum(jnp.sin(out + 1).sum() for out in jax.tree.leaves(f(*args)))

    if order == 1:
        return f(*args), jax.grad(loss)(args)
    return f(*args), jax.jvp(jax.grad(loss), (args,), (direction,))


def assert_same_derivatives(f, oracle, args, order=2):
    got, want = quick_jit(lambda args: [derivatives(g, args, order) for g in (f, oracle)])(args)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10, equal_nan=False)
