"""MindSpore's layouts, which cut arrays into 16 x 16 tiles, to and from [B, H, S, ...].

Each map is one reshape and one transpose. In the comments, an index x is 16 * x1 + x0, and query i is 64 * n + r.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

TILE = 16
BLOCK_SIZE = 64
NUM_PATTERNS = 4
GLOBAL_WIDTH = 16
_TILES_IN_A_BLOCK = BLOCK_SIZE // TILE


def untile_queries(name: str, x: ArrayLike, batch: int, heads: int) -> jax.Array:
    """Queries or keys, (H·D/16, B·S/16, 16, 16), as [B, H, S, D]."""
    x = jnp.asarray(x)
    if x.ndim != 4 or x.shape[2:] != (TILE, TILE) or x.shape[0] % heads or x.shape[1] % (batch * _TILES_IN_A_BLOCK):
        raise ValueError(
            f"{name} must have shape (H·D/16, B·S/16, 16, 16) with B = {batch}, H = {heads}, S a multiple of 64 and D "
            f"a multiple of 16, but had {x.shape}"
        )
    depth, length = x.shape[0] // heads, x.shape[1] // batch
    tiles = x.reshape(heads, depth, batch, length, TILE, TILE)  # h d1 b i1 i0 d0
    return tiles.transpose(2, 0, 3, 4, 1, 5).reshape(batch, heads, length * TILE, depth * TILE)


def untile_values(v: ArrayLike, batch: int, heads: int, length: int) -> jax.Array:
    """Values, (B·S/16, H·D/16, 16, 16), as [B, H, S, D]."""
    v = jnp.asarray(v)
    depth = v.shape[1] // heads if v.ndim == 4 and heads else 0
    if v.shape != (batch * length // TILE, heads * depth, TILE, TILE):
        raise ValueError(
            f"v must have shape (B·S/16, H·D/16, 16, 16) with B = {batch}, H = {heads}, S = {length} and D a multiple "
            f"of 16, but had {v.shape}"
        )
    tiles = v.reshape(batch, length // TILE, heads, depth, TILE, TILE)  # b i1 h d1 d0 i0
    return tiles.transpose(0, 2, 1, 5, 3, 4).reshape(batch, heads, length, depth * TILE)


def untile_local_mask(mask: ArrayLike, batch: int, length: int) -> jax.Array:
    """(S/16, B·L/16, 16, 16) as [B, 1, S, L]."""
    mask = _tiled("local_mask", mask, "(S/16, B·4, 16, 16)", length // TILE, batch * _TILES_IN_A_BLOCK)
    tiles = mask.reshape(length // BLOCK_SIZE, _TILES_IN_A_BLOCK, batch, BLOCK_SIZE, TILE)  # n c1 b r c0
    return tiles.transpose(2, 0, 3, 1, 4).reshape(batch, 1, length, BLOCK_SIZE)


def untile_global_mask(mask: ArrayLike, batch: int, length: int) -> jax.Array:
    """(B·G/16, S/16, 16, 16) as [B, 1, S, G]."""
    blocks = length // BLOCK_SIZE  # a stripe is one tile wide
    mask = _tiled("global_mask", mask, "(B·S/64, S/16, 16, 16)", batch * blocks, length // TILE)
    tiles = mask.reshape(batch, blocks, length, TILE)  # b g1 i g0
    return tiles.transpose(0, 2, 1, 3).reshape(batch, 1, length, blocks * TILE)


def untile_weights(w1: ArrayLike, w2: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Local and global weights, (B, H, N, slots/16, 4, 16, 16), as [B, H, S, slots]."""
    if len(shape := jnp.shape(w1)) != 7:
        raise ValueError(f"w1 must have shape (B, H, S/64, 4, 4, 16, 16), but had {shape}")
    batch, heads, blocks = shape[:3]

    def untile(name: str, w: ArrayLike, meaning: str, columns: int) -> jax.Array:
        w = _tiled(name, w, meaning, batch, heads, blocks, columns, _TILES_IN_A_BLOCK)  # b h n c1 r1 r0 c0
        return w.transpose(0, 1, 2, 4, 5, 3, 6).reshape(batch, heads, blocks * BLOCK_SIZE, columns * TILE)

    return (
        untile("w1", w1, "(B, H, S/64, 4, 4, 16, 16)", _TILES_IN_A_BLOCK),
        untile("w2", w2, "(B, H, S/64, S/64, 4, 16, 16)", blocks),
    )


def tile_weights(w: jax.Array) -> jax.Array:
    """[B, H, S, slots] as (B, H, N, slots/16, 4, 16, 16)."""
    batch, heads, length, slots = w.shape
    tiles = w.reshape(batch, heads, length // BLOCK_SIZE, _TILES_IN_A_BLOCK, TILE, slots // TILE, TILE)
    return tiles.transpose(0, 1, 2, 5, 3, 4, 6)  # b h n c1 r1 r0 c0


def tile_output(out: jax.Array) -> jax.Array:
    """[B, H, S, D] as (B, H, D/16, S/16, 16, 16)."""
    batch, heads, length, depth = out.shape
    tiles = out.reshape(batch, heads, length // TILE, TILE, depth // TILE, TILE)
    return tiles.transpose(0, 1, 4, 2, 3, 5)  # b h d1 i1 i0 d0


def _tiled(name: str, x: ArrayLike, meaning: str, *counts: int) -> jax.Array:
    x, shape = jnp.asarray(x), (*counts, TILE, TILE)
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {meaning} = {shape}, but had {x.shape}")
    return x
