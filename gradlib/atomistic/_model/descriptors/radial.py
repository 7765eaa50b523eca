"""Helpers for descriptors whose networks take a distance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.descriptors.embedded import Embedded
from gradlib.atomistic._model.environment import Settings
from gradlib.atomistic._model.network import Networks
from gradlib.atomistic._runtime.tuning import tuning
from gradlib.atomistic.formats.dp.typed_nodes import Node

_MOST_FUSED_AXES = 32  # one for each lane


def network_of(settings: Settings, centre: Any, neighbor: Any) -> Any:
    """The number of the network for these types."""
    return (0 * neighbor, neighbor, centre + settings.type_count * neighbor)[settings.key_types]


def padded_input(part: Embedded) -> Array:
    """[types], `s` of a padded slot."""
    return jax.lax.stop_gradient(-part.mean * (1 / part.deviation[:, 0]))


def over_blocks(part: Embedded, s: Array, counts: Array, centres: Array) -> Array:
    """[atoms, M]: the networks' values at `s` [types], summed over `counts` [atoms, types] slots of each block."""
    centre, neighbor = np.indices((part.settings.type_count,) * 2, np.int32)
    which = network_of(part.settings, centre, neighbor)
    values = (part.lookup if part.table is not None else jax.vmap(jax.vmap(part.lookup)))(which, s[centre])
    terms = [counts[:, b, None] * values[centres, b] for b in range(len(centre))]
    return sum(terms[1:], terms[0])


def with_axes(a: Array, axes: Array) -> Array:
    """The products of the moments [atoms, C, M] with a few of them, which no rotation changes."""
    if tuning().small_matrix_products:
        products = jnp.einsum("acm,acn->amn", a, axes, precision="highest")
    else:
        products = (a[..., None] * axes[:, :, None]).sum(1)
    return products.reshape(len(a), -1)


def fused_order(part: Embedded, axis_neuron: int, widest: int) -> np.ndarray | None:
    """`Descriptor.fused_order` for the kernels of `se_e2_a_gpu`, whose registers hold a table up to `widest`."""
    if part.table is None or part.table_bases is not None or part.width > widest or axis_neuron > _MOST_FUSED_AXES:
        return None
    order, products = np.arange(part.size, dtype=np.int32), part.width * axis_neuron
    return np.append(order[:products].reshape(part.width, -1).T, order[products:])


def read_axis_neuron(node: Node, part: Embedded) -> int:
    if (count := node.integer("axis_neuron", minimum=1)) > part.width:
        node.fail("axis_neuron", f"at most the embedding's width, {part.width}")
    return count


def excluded_padding_counts(part: Embedded, by_centre: np.ndarray) -> bool:
    """Whether an excluded type's padded slots add anything, around the types of centre flagged in `by_centre`."""
    settings = part.settings
    return any(
        by_centre[centre] and settings.sel[b] and not _is_zero(part.embedding, network_of(settings, centre, b))
        for centre, b in np.argwhere(settings.pair_matrix(settings.exclude_types)).tolist()
    )


def _is_zero(networks: Networks, index: int) -> bool:
    """Whether a network gives zero for every input, as it does after DeePMD-kit has cleared it."""
    network = jax.tree.map(lambda array: np.asarray(array)[index], networks)
    if any(array.any() for layer in network.layers for array in (layer.w, layer.b) if array is not None):
        return False
    return not all(layer.skip for layer in network.layers) and not np.asarray(network(np.zeros(1, "float32"))).any()
