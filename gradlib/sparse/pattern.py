"""Which keys a query sees: the L local slots of its own block, and the G global slots of its head's stripes."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from gradlib._core.arguments import static_int


class Pattern(NamedTuple):
    """The static sizes. Arrays here have four axes, [batch, head, row, column], and a mask's may have length 1."""

    heads: int
    length: int
    block_size: int
    num_patterns: int
    width: int

    @classmethod
    def checked(cls, shape: tuple[int, ...], block_size: Any, num_patterns: Any, global_width: Any) -> Self:
        """The pattern for arrays of `shape`, [B, H, S, D]."""
        _, heads, length, _ = shape
        size = static_int("block_size", block_size, minimum=1)
        count = static_int("num_patterns", num_patterns, minimum=1)
        if length % size:
            raise ValueError(f"block_size must divide the sequence length, {length}, but was {size}")
        if count > size:
            raise ValueError(f"num_patterns must be at most block_size, {size}, but was {count}")
        width = size // count if global_width is None else static_int("global_width", global_width, minimum=1)
        if count * width > size:
            raise ValueError(
                f"num_patterns * global_width must be at most block_size, {size}, but was {count} * {width}"
            )
        return cls(heads, length, size, count, width)

    @property
    def blocks(self) -> int:
        return self.length // self.block_size

    @property
    def global_slots(self) -> int:
        return self.blocks * self.width

    def stripes(self, x: jax.Array, axis: int = 2) -> jax.Array:
        """Each head's global keys: `axis` shrinks from S to G."""
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        blocks = x.reshape(*before, self.blocks, self.block_size, *after)

        def stripe(pattern: int) -> jax.Array:
            start = self._offset(pattern)
            columns = jax.lax.slice_in_dim(blocks, start, start + self.width, axis=axis + 1)
            return columns.reshape(*before, self.global_slots, *after)

        # Slices and selects fuse with their users, and keep the sharding of batch and heads. A gather does neither.
        picked = stripe(0)
        for pattern in range(1, min(self.num_patterns, self.heads)):
            picked = jnp.where(self._head_patterns() == pattern, stripe(pattern), picked)
        return picked

    def unstripe(self, x: jax.Array) -> jax.Array:
        """The transpose of `stripes`: [B, H, G, D] to [B, H, S, D], zero off the stripes."""
        batch, heads, _, depth = x.shape
        ours = self._head_patterns() == jnp.arange(self.num_patterns)[None, None, None, ::-1]
        stripes = x.reshape(batch, heads, self.blocks, self.width, depth)
        copies = jnp.where(ours[..., None, None], stripes[:, :, :, None], 0)
        striped = copies.reshape(batch, heads, self.blocks, self.num_patterns * self.width, depth)
        unused = self._offset(self.num_patterns - 1)
        return jnp.pad(striped, [(0, 0)] * 3 + [(unused, 0), (0, 0)]).reshape(batch, heads, self.length, depth)

    def slot_masks(self, mask: jax.Array | None, causal: bool) -> tuple[jax.Array, jax.Array]:
        """Which local and global slots are open, given a mask that broadcasts to [B, H, S, S]."""
        query = jnp.arange(self.length).reshape(1, 1, self.length, 1)
        query_block, key_block = query // self.block_size, _along_keys(self.global_slots) // self.width
        # The stripe of a query's own block is among its local slots already.
        distant = key_block < query_block if causal else key_block != query_block
        local = (_along_keys(self.block_size) <= query % self.block_size) | (not causal)
        if mask is None:
            return local, distant
        if mask.shape[3] == 1:
            return local & mask, distant & mask
        return local & self._diagonal_blocks(mask), distant & self.stripes(mask, axis=3)

    def _diagonal_blocks(self, mask: jax.Array) -> jax.Array:
        lead, blocks, size = mask.shape[:2], self.blocks, self.block_size
        if mask.shape[2] == 1:
            own = jnp.broadcast_to(mask.reshape(*lead, blocks, 1, size), (*lead, blocks, size, size))
        else:
            own = jnp.moveaxis(jnp.diagonal(mask.reshape(*lead, blocks, size, blocks, size), 0, 2, 4), -1, 2)
        return own.reshape(*lead, self.length, size)

    def _offset(self, pattern: int) -> int:
        return self.block_size - self.width * (1 + pattern)

    def _head_patterns(self) -> jax.Array:
        return (jnp.arange(self.heads) % self.num_patterns).reshape(1, self.heads, 1, 1)


def _along_keys(count: int) -> jax.Array:
    return jnp.arange(count).reshape(1, 1, 1, count)
