"""From neighbour vectors to the environment matrix: which slots count, and what they hold."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._neighbors.pairs import MAX_NEIGHBORS
from gradlib.atomistic._neighbors.slots import Slots, TypePairs, pair_matrix, spans, squared_lengths
from gradlib.atomistic._runtime.fusion_barrier import fusion_barrier
from gradlib.atomistic._runtime.tracing import when


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static settings that every descriptor has: its cutoff, its slots and its excluded types."""

    type_count: int
    rcut: float
    rcut_smth: float
    sel: tuple[int, ...]
    """One number for each type, or a single total if `mixed`."""
    key_types: int
    """How many types pick an embedding network: none, the neighbour's, or two."""
    protection: float = 0.0
    exclude_types: TypePairs = ()
    """The descriptor's `exclude_types`: such a neighbour takes a slot, which holds zeros."""
    pair_exclude_types: TypePairs = ()
    """The model's `pair_exclude_types`: such a neighbour takes no slot."""
    tensorflow_rules: bool = False
    """Whether to treat `exclude_types` and a `sel` that is too small as a frozen TensorFlow graph does."""
    unpadded: int = 0
    """For a model that drops no neighbour and pads no slot, the `sel` that it was made with. Otherwise 0."""

    def without_padding(self) -> "Settings":
        return dataclasses.replace(self, sel=(MAX_NEIGHBORS,), unpadded=self.slot_count)

    @property
    def slot_count(self) -> int:
        """The divisor of sums over slots."""
        return self.unpadded or sum(self.sel)

    @property
    def mixed(self) -> bool:
        """Whether all types share one block of slots."""
        return self.key_types == 0

    @property
    def slots_by_type(self) -> tuple[int, ...]:
        """The most neighbours of each type that can count."""
        return self.sel * self.type_count if self.mixed else self.sel

    def pair_matrix(self, pairs: TypePairs) -> np.ndarray:
        return pair_matrix(pairs, self.type_count)


class Segment(NamedTuple):
    """Some slots of a block of atoms. A slot that does not count holds zero weights."""

    type: Any
    """The neighbours' type: one integer, or [atoms, slots] if they are pooled."""
    s: Array
    """[atoms, slots], the input of a radial network."""
    rows: Array
    """[atoms, slots, 4], the rows of the environment matrix."""
    switch: Array
    """[atoms, slots]"""
    taken: Array
    """[atoms, slots], whether a neighbour takes the slot, even one of an excluded type."""
    live: Array
    """[atoms, slots], whether the slot is taken by a neighbour that is not excluded."""
    r: Array
    """[atoms, slots], the distance, where the slot is live."""
    vectors: Array

    def compacted(self, width: int) -> "Segment":
        """The segment with its taken slots first, cut to `width`. The sort pays if the cost is quadratic in slots."""
        if self.s.shape[1] <= width:
            return self
        chosen = np.arange(len(self.s))[:, None], jnp.argsort(~self.taken, axis=-1)[:, :width]
        return Segment(*(array[chosen] if np.ndim(array) else array for array in self))


class Environment(NamedTuple):
    """The environment matrix of a block of atoms. Padded slots are all equal, so only their number is kept."""

    segments: list[Segment]
    padded: Array
    """[atoms, len(sel)], the number of padded slots."""

    def pooled(self) -> Segment:
        """All segments as one."""
        typed = (each._replace(type=jnp.broadcast_to(jnp.int32(each.type), each.s.shape)) for each in self.segments)
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *typed)


def switch(settings: Settings, r: Any) -> Any:
    """Falls smoothly from 1 at `rcut_smth` to 0 at `rcut`. Takes JAX or NumPy values."""
    left = ((settings.rcut - r) / (settings.rcut - settings.rcut_smth)).clip(0, 1)
    return left**3 * (10 + left * (6 * left - 15))  # in this form nothing cancels near rcut, where most neighbours are


def environment(settings: Settings, mean: Array, deviation: Array, slots: Slots, centres: Array) -> Environment:
    """The environment of a block of atoms of the types `centres`."""
    # Separate arrays, since XLA does not vectorise an axis of three.
    x, y, z = fusion_barrier(*jnp.unstack(slots.vectors, axis=-1))
    squares = x * x + y * y + z * z
    taken, live, padded = occupancy(settings, slots, centres)
    r = jnp.sqrt(jnp.where(live, squares, 1))
    w = jnp.where(live, switch(settings, r), 0)
    inverse = 1 / (r + settings.protection)
    scale = 1 / deviation[centres]
    s = (w * inverse - mean[centres, None]) * scale[:, :1]
    s = jnp.where(taken & ~live, 0, s) if settings.exclude_types else s
    length = w * inverse * inverse
    directions = (length * scale[:, i, None] * axis for i, axis in enumerate((x, y, z), 1))
    rows = jnp.stack(fusion_barrier(*(jnp.where(live, column, 0) for column in (s, *directions))), axis=-1)
    whole = Segment(None, s, rows, w, taken, live, r, slots.vectors)
    return Environment(in_segments(settings, slots, whole), padded.astype(s.dtype))


def in_segments(settings: Settings, slots: Slots, whole: Segment) -> list[Segment]:
    """Cuts the arrays in `whole` into the segments of `slots`, and gives each segment its type."""
    if slots.pooled_types is not None:  # unused slots get equal values, so that the kernels skip them
        return [whole._replace(type=jnp.where(whole.taken, slots.pooled_types, 0))]
    return [
        Segment(b, *(array[:, span] for array in whole[1:]))
        for b, span in enumerate(spans(slots.widths))
        if slots.widths[b] and settings.slots_by_type[b]
    ]


def occupancy(settings: Settings, slots: Slots, centres: Array) -> tuple[Array, Array, Array]:
    """Which candidates take a slot, which of those are not excluded, and the number of padded slots by type."""
    live = taken = taken_slots(settings, slots, centres)
    counts = (
        taken.sum(-1, jnp.int32, keepdims=True) if settings.mixed else slots.count_by_type(taken, len(settings.sel))
    )
    padded = jnp.zeros_like(counts) if settings.unpadded else jnp.array(settings.sel, np.int32) - counts
    if settings.exclude_types:
        excluded = settings.pair_matrix(settings.exclude_types)
        live = taken & ~slots.of_pairs(excluded, centres)
        if settings.tensorflow_rules and not settings.mixed:
            taken, padded = live, jnp.where(jnp.asarray(excluded)[centres], 0, padded)
    return taken, live, padded


def taken_slots(settings: Settings, slots: Slots, centres: Array) -> Array:
    """Which candidates take a slot. If slots are pooled, the caller must check that no type exceeds its `sel`."""
    squares = squared_lengths(jax.lax.stop_gradient(slots.vectors))
    inside = slots.filled & ~(squares > settings.rcut**2)  # NaN is inside, so that it reaches the energy
    allowed = (
        inside & ~slots.of_pairs(settings.pair_matrix(settings.pair_exclude_types), centres)
        if settings.pair_exclude_types
        else inside
    )
    total, limits, widths = sum(settings.sel), settings.slots_by_type, slots.widths
    all_fit = sum(widths) <= total and all(width <= limit for width, limit in zip(widths, limits))
    if all_fit or (slots.pooled_types is not None and not settings.mixed):
        return allowed

    def nearest() -> Array:
        keys = jnp.where(inside, jnp.where(jnp.isnan(squares), -1, squares), jnp.inf)
        kept = allowed if settings.tensorflow_rules and not settings.mixed else allowed & _among_smallest(keys, total)
        if settings.mixed:
            return kept
        by_type = [_among_smallest(keys[:, span], limit) for span, limit in zip(spans(widths), limits)]
        return kept & jnp.concatenate(by_type, axis=-1)

    # Sorting is slow and seldom needed: a list with a skin often has more slots than `sel`, but few are in the cutoff.
    counts = inside.sum(-1, jnp.int32, keepdims=True) if settings.mixed else slots.count_by_type(inside, len(limits))
    exceeds_sel = (counts > np.array(settings.sel, np.int32)).any() | (counts.sum(-1) > total).any()
    return when(exceeds_sel, lambda _: nearest(), allowed, squares)


def _among_smallest(keys: Array, count: int) -> Array:
    """Which are the `count` smallest keys of each row. Of equal keys the first wins."""
    if count == 0 or count >= keys.shape[-1]:
        return jnp.full_like(keys, count > 0, dtype=bool)
    last = jnp.sort(keys, axis=-1)[:, count - 1 : count]
    below, tied = keys < last, keys == last
    return below | (tied & (below.sum(-1, keepdims=True) + tied.cumsum(-1) <= count))
