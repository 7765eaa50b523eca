"""What the descriptors share whose networks take a distance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib import tabulate
from gradlib.atomistic._model.descriptors.base import Descriptor
from gradlib.atomistic._model.environment import Environment, Settings
from gradlib.atomistic._model.network import Networks, at_scalar
from gradlib.atomistic._tuning import tuning
from gradlib.atomistic.formats.typed_nodes import Node


class Radial(Descriptor):
    """Its features are a function of a sum with one term for each slot. That makes its Hessians cheap."""

    def moments(self, slots: Environment, centres: Array) -> Array:
        """That sum: [atoms, C, M]."""
        raise NotImplementedError

    def invariants(self, moments: Array) -> Array:
        raise NotImplementedError

    def features(self, slots: Environment, centres: Array) -> Array:
        return self.invariants(self.moments(slots, centres))


def network_of(settings: Settings, centre: Any, neighbor: Any) -> Any:
    """The number of the network for these types."""
    return (0 * neighbor, neighbor, centre + settings.type_count * neighbor)[settings.key_types]


def padding(part: Descriptor, slots: Environment, centres: Array) -> tuple[Array, Array]:
    """`s` of a padded slot [atoms], and the sum of the network's values over all padded slots [atoms, M]."""
    settings = part.settings
    s = jax.lax.stop_gradient(-part.mean * (1 / part.deviation[:, 0]))
    centre, neighbor = np.indices((settings.type_count, len(settings.sel)), np.int32)
    which = network_of(settings, centre, neighbor)
    if part.table is None:
        values = jax.vmap(jax.vmap(lambda i, x: at_scalar(part.embedding[i], x)))(which, s[centre])
    else:
        values = tabulate.lookup(part.table, s[centre], which=which)
    terms = [slots.padded[:, b, None] * values[centres, b] for b in range(len(settings.sel))]
    return s[centres], sum(terms[1:], terms[0])


def mean_over_slots(part: Descriptor, slots: Environment, centres: Array, terms: list[Array]) -> Array:
    """Adds the padded slots to the sum of `terms` [atoms, 4, M]."""
    s, values = padding(part, slots, centres)
    first_row = np.eye(4, 1, dtype=values.dtype)
    return sum(terms, first_row * (s[:, None] * values)[:, None]) / sum(part.settings.sel)


def with_axes(a: Array, axis_neuron: int) -> Array:
    """The products of moments that no rotation changes."""
    axes = a[..., :axis_neuron]
    if tuning().small_matrix_products:
        products = jnp.einsum("acm,acn->amn", a, axes, precision="highest")
    else:
        products = (a[..., None] * axes[:, :, None]).sum(1)
    return products.reshape(len(a), -1)


def read_axis_neuron(node: Node, embedding: Networks) -> int:
    if (count := node.integer("axis_neuron", minimum=1)) > embedding.outputs:
        node.fail("axis_neuron", f"at most the embedding's width, {embedding.outputs}")
    return count


def excluded_padding_counts(part: Descriptor, by_centre: np.ndarray) -> bool:
    """Whether an excluded type's padded slots add anything, around the types of centre flagged in `by_centre`."""
    settings = part.settings
    return any(
        by_centre[centre] and settings.sel[b] and not _is_zero(part.embedding, network_of(settings, centre, b))
        for centre, b in np.argwhere(settings.pair_matrix(settings.excluded)).tolist()
    )


def _is_zero(networks: Networks, index: int) -> bool:
    """Whether a network gives zero for every input, as one does that DeePMD-kit has cleared."""
    network = jax.tree.map(lambda array: np.asarray(array)[index], networks)
    if any(array.any() for layer in network.layers for array in (layer.w, layer.b) if array is not None):
        return False
    return not all(layer.skip for layer in network.layers) and not np.asarray(network(np.zeros(1, "float32"))).any()
