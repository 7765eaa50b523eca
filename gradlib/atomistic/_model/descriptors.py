"""The five kinds of descriptor. Each is written once, and runs on its embedding networks or on their table."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib import tabulate
from gradlib.atomistic import _tuning as hardware
from gradlib.atomistic._model.environment import Environment, Segment, Settings, environment
from gradlib.atomistic._model.network import STATIC, Networks, at_scalar
from gradlib.tabulate.table import Table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Descriptor:
    """One descriptor. A hybrid model has several, which we call its parts."""

    embedding: Networks
    """In the order of `network_keys`."""
    table: Table | None
    """Stacked like `embedding`, which it stands in for."""
    type_embedding: Networks | None
    gate: Networks | None
    """DeePMD's `embeddings_strip`."""
    mean: Array
    """[types], `davg` of the first column. That of the others is zero."""
    deviation: Array
    """[types, 4], `dstd`."""
    settings: Settings = dataclasses.field(metadata=STATIC)

    def __call__(self, vectors: Array, filled: Array, centres: Array, widths: Sequence[int]) -> Array:
        """The features [atoms, size] of a block of atoms, all of one type if `needs_one_type`."""
        mean, deviation = jax.lax.stop_gradient((self.mean, self.deviation))
        with jax.named_scope(self.settings.kind):
            slots = environment(self.settings, mean, deviation, vectors, filled, centres, widths)
            features = _KINDS[self.settings.kind](self, slots, centres)
        if self.settings.appends_type:
            features = jnp.concatenate([features, _type_vectors(self)[centres]], axis=-1)
        return features

    @property
    def size(self) -> int:
        appended = self.type_embedding.outputs if self.type_embedding and self.settings.appends_type else 0
        return self.embedding.outputs * (self.settings.axis_neuron or 1) + appended

    @property
    def needs_one_type(self) -> bool:
        return self.settings.kind == "se_e2_a" and not self.settings.one_side

    @property
    def networks(self) -> dict[str, Networks]:
        named = {"embedding": self.embedding, "type_embedding": self.type_embedding, "gate": self.gate}
        return {name: networks for name, networks in named.items() if networks is not None}

    def with_weights(self, weights: dict[str, Any]) -> "Descriptor":
        changes: dict[str, Any] = {name: old.with_weights(weights[name]) for name, old in self.networks.items()}
        return dataclasses.replace(self, **changes)


def network_keys(settings: Settings) -> list[tuple[int, ...]]:
    """The types that each embedding network serves, as DeePMD keys them."""
    types = range(settings.type_count)
    if settings.mixed:
        return [()]
    if settings.kind == "se_e3":
        return list(itertools.combinations_with_replacement(types, 2))
    return [(b,) for b in types] if settings.one_side else [(a, b) for b in types for a in types]


def _radial_network(settings: Settings, centre: Any, neighbor: Any) -> Any:
    if settings.mixed:
        return 0 * neighbor
    return neighbor if settings.one_side else centre + settings.type_count * neighbor


def _contract(part: Descriptor, which: int | Array, x: Array, weights: Array) -> Array:
    """The sum over slots of `weights` [atoms, slots, C] times network `which` at `x`: [atoms, C, M]."""
    if part.table is None:
        return jnp.einsum("akc,akm->acm", weights, at_scalar(part.embedding[which], x), precision="highest")
    return tabulate.contract(part.table, x, weights, which=jnp.asarray(which, jnp.int32))


def _padding(part: Descriptor, slots: Environment, centres: Array) -> tuple[Array, Array]:
    """`s` of a padded slot [atoms], and the sum of the network's values over all padded slots [atoms, M]."""
    settings = part.settings
    s = jax.lax.stop_gradient(-part.mean * (1 / part.deviation[:, 0]))
    centre, neighbor = np.indices((settings.type_count, len(settings.sel)), np.int32)
    which = _radial_network(settings, centre, neighbor)
    if part.table is None:
        values = jax.vmap(jax.vmap(lambda i, x: at_scalar(part.embedding[i], x)))(which, s[centre])
    else:
        values = tabulate.lookup(part.table, s[centre], which=which)
    terms = [slots.padded[:, b, None] * values[centres, b] for b in range(len(settings.sel))]
    return s[centres], sum(terms[1:], terms[0])


def _se_e2_a(part: Descriptor, slots: Environment, centres: Array) -> Array:
    terms = [
        _contract(part, _radial_network(part.settings, centres[0], segment.type), segment.s, segment.rows)
        for segment in slots.segments
    ]
    return _invariants(part, slots, centres, terms)


def _se_atten(part: Descriptor, slots: Environment, centres: Array) -> Array:
    types = _type_vectors(part)
    terms = []
    for segment in slots.segments:
        neighbor = jnp.broadcast_to(types[segment.type], types.shape)
        gate = _gate(part, [neighbor] if part.settings.one_side else [neighbor, types])[centres, None]
        terms.append(_gated(part, segment.s, segment.rows, segment.switch, gate))
    return _invariants(part, slots, centres, terms)


def _se_r(part: Descriptor, slots: Environment, centres: Array) -> Array:
    total = _padding(part, slots, centres)[1]
    for segment in slots.segments:
        total += _contract(part, segment.type, segment.s, segment.taken[..., None].astype(total.dtype))[:, 0]
    return total / (5 * sum(part.settings.sel))


def _se_e3(part: Descriptor, slots: Environment, centres: Array) -> Array:
    sel, keys = part.settings.sel, network_keys(part.settings)
    total = jnp.zeros((len(centres), part.embedding.outputs), slots.padded.dtype)
    for a, b, q, weights, _ in _angles(part.settings, slots):
        total += _contract(part, keys.index((a, b)), q, weights)[:, 0] / (sel[a] * sel[b])
    return total


def _se_e3_tebd(part: Descriptor, slots: Environment, centres: Array) -> Array:
    types = _type_vectors(part)
    total = jnp.zeros((len(centres), part.embedding.outputs), slots.padded.dtype)
    for a, b, q, weights, switches in _angles(part.settings, slots):
        gate = _gate(part, [types[np.array([a, b])], types[np.array([b, a])]]).mean(0)  # q is symmetric
        total += (1 if a == b else 2) * _gated(part, q, weights, switches, gate)[:, 0]
    return total / sum(part.settings.sel) ** 2


_KINDS: dict[str, Callable[[Descriptor, Environment, Array], Array]] = {
    "se_e2_a": _se_e2_a,
    "se_atten": _se_atten,
    "se_r": _se_r,
    "se_e3": _se_e3,
    "se_e3_tebd": _se_e3_tebd,
}


def _invariants(part: Descriptor, slots: Environment, centres: Array, terms: list[Array]) -> Array:
    """Adds the padded slots to the sum A of `terms` [atoms, 4, M], and forms the products that no rotation changes."""
    s, values = _padding(part, slots, centres)
    first_row = np.eye(4, 1, dtype=values.dtype)
    a = sum(terms, first_row * (s[:, None] * values)[:, None]) / sum(part.settings.sel)
    axes = a[..., : part.settings.axis_neuron]
    if hardware.is_accelerator():  # a matrix product for each atom, over four terms, would be mostly padding
        products = (a[..., None] * axes[:, :, None]).sum(1)
    else:
        products = jnp.einsum("acm,acn->amn", a, axes, precision="highest")
    return products.reshape(len(a), -1)


def _type_vectors(part: Descriptor) -> Array:
    assert part.type_embedding is not None
    return part.type_embedding[0](jnp.eye(part.settings.type_count, dtype=part.mean.dtype))


def _gate(part: Descriptor, type_vectors: list[Array]) -> Array:
    assert part.gate is not None
    return part.gate[0](jnp.concatenate(type_vectors, axis=-1))


def _gated(part: Descriptor, x: Array, weights: Array, switch: Array, gate: Array) -> Array:
    """`_contract` with the factor 1 + switch * gate. One gate serves all these slots, so it comes out of the sum."""
    if not part.settings.smooth:
        return _contract(part, 0, x, weights) * (1 + gate)
    both = _contract(part, 0, x, jnp.concatenate([weights, weights * switch[..., None]], axis=-1))
    plain, switched = jnp.split(both, 2, axis=-2)
    return plain + switched * gate


def _angles(settings: Settings, slots: Environment) -> Iterator[tuple[int, int, Array, Array, Array]]:
    """For each pair of types a <= b, over its pairs of slots: q, the weight [..., 1] of q's term, and the switch."""
    segments = [_compacted(segment, settings.slots_by_type[segment.type]) for segment in slots.segments]
    for first, second in itertools.combinations_with_replacement(segments, 2):
        q = sum(first.rows[:, :, None, c] * second.rows[:, None, :, c] for c in (1, 2, 3))
        switches = first.switch[:, :, None] * second.switch[:, None, :]
        q, switches = (jnp.reshape(pairs, (len(first.s), -1)) for pairs in (q, switches))
        weights = q
        if first is second:  # a triangle will do, and this one has its padding at the end
            j, k = np.tril_indices(first.s.shape[1])
            q, switches = (
                pairs.at[:, j * first.s.shape[1] + k].get(unique_indices=True, indices_are_sorted=True)
                for pairs in (q, switches)
            )
            weights = q * np.where(j == k, 1, 2).astype(q.dtype)
        yield first.type, second.type, q, weights[..., None], switches


def _compacted(segment: Segment, width: int) -> Segment:
    """`segment` cut to the `width` slots that can be taken at most: worth a sort where the cost is their square."""
    if segment.s.shape[1] <= width:
        return segment
    chosen = np.arange(len(segment.s))[:, None], jnp.argsort(~segment.taken, axis=-1)[:, :width]
    return Segment(segment.type, *(array[chosen] for array in segment[1:]))
