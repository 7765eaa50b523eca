"""The attention layers of se_atten, in which the neighbours of an atom attend to each other."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.network import Trainable
from gradlib.atomistic._runtime.tracing import STATIC, pytree
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node

_SHIFT = 20.0  # in a smooth model, the score of a pair falls to minus this as either goes out of the cutoff
_SHORTEST_IN_GRAPH = 1e-6


@pytree
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Trainable):
    """The first axis of each array picks the layer."""

    in_w: Array
    """[layers, M, 3 H], to queries, keys and values."""
    in_b: Array
    out_w: Array
    out_b: Array
    norm_w: Array
    norm_b: Array
    factor: float = dataclasses.field(metadata=STATIC)
    """The factor on the attention scores."""
    normalize: bool = dataclasses.field(metadata=STATIC)
    attn_dotr: bool = dataclasses.field(metadata=STATIC)
    attn_mask: bool = dataclasses.field(metadata=STATIC)
    ln_eps: float = dataclasses.field(metadata=STATIC)
    shortest: float = dataclasses.field(metadata=STATIC)
    """Vectors are normalised by their length, or by this number if that is larger."""

    def __call__(self, x: Array, live: Array, directions: Array, switch: Array | None, others: Any) -> Array:
        """The slots' features `x` [atoms, slots, M] after all layers.

        Only the `live` slots see and are seen. A smooth model has a `switch`, and `others` [atoms] more terms in each
        denominator.
        """
        weight = live.astype(x.dtype) if switch is None else switch
        both = weight[:, :, None] * weight[:, None]
        factors = both
        if self.attn_dotr:
            factors = both * sum(axis[:, :, None] * axis[:, None] for axis in jnp.unstack(directions, axis=-1))
        if self.attn_mask:
            factors = factors * (1 - np.eye(x.shape[1], dtype=x.dtype))
        for i in range(len(self.in_w)):
            thirds = zip(jnp.split(self.in_w[i], 3, axis=1), jnp.split(self.in_b[i], 3))
            queries, keys, values = (self._scaled(jnp.matmul(x, w, precision="highest") + b) for w, b in thirds)
            scores = self.factor * jnp.einsum("ajh,akh->ajk", queries, keys, precision="highest")
            terms, total = _softmax(scores if switch is None else (scores + _SHIFT) * both, live, others)
            seen = jnp.matmul(terms * factors, values, precision="highest") / total
            x = self._finished(i, x + jnp.matmul(seen, self.out_w[i], precision="highest"))
        return x

    def alone(self, x: Array) -> Array:
        """The layers' output for a slot that attends to no other slot."""
        for i in range(len(self.in_w)):
            x = self._finished(i, x)
        return x

    def _scaled(self, vectors: Array) -> Array:
        if not self.normalize:
            return vectors
        return vectors * jax.lax.rsqrt(jnp.maximum((vectors * vectors).sum(-1, keepdims=True), self.shortest**2))

    def _finished(self, layer: int, x: Array) -> Array:
        x = x + self.out_b[layer]
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.ln_eps)
        return x * self.norm_w[layer] + self.norm_b[layer]

    def beyond_deepmd(self) -> str:
        if self.attn_dotr and self.shortest == _SHORTEST_IN_GRAPH:
            return "it follows a TensorFlow graph, in whose attention a direction fades before the cutoff"
        return "only a TensorFlow graph has attn_mask" * self.attn_mask

    @property
    def options(self) -> Tree:
        """The options of the layers, in the form that a descriptor's node stores."""
        own = {name: getattr(self, name) for name in ("normalize", "attn_dotr", "attn_mask", "ln_eps")}
        return own | {"attn_layer": len(self.in_w), "attn": self.out_w.shape[1], "temperature": self.factor}


def _softmax(scores: Array, live: Array, others: Any) -> tuple[Array, Array]:
    """The numerators [atoms, slots, slots] and denominators, over the `live` slots and `others` with a score of 0."""
    scores = jnp.where(live[:, None], scores, -jnp.inf)
    beside = jnp.where(others > 0, 0, -jnp.inf).astype(scores.dtype)[:, None, None]
    largest = jnp.maximum(jax.lax.stop_gradient(scores).max(-1, keepdims=True), beside)
    largest = jnp.where(largest == -jnp.inf, 0, largest)
    terms = jnp.exp(scores - largest)
    total = terms.sum(-1, keepdims=True) + others[:, None, None] * jnp.exp(beside - largest)
    return terms, jnp.where(total == 0, 1, total)


def read_attention(node: Node, width: int, is_graph: bool) -> Attention | None:
    """The layers of a descriptor's node, whose slots have `width` features. In NumPy arrays."""
    if not (count := node.integer("attn_layer", 0)):
        return None
    holder, hidden = node.child("attention_layers"), node.integer("attn", minimum=1)
    if len(layers := holder.children("attention_layers")) != count:
        holder.fail("attention_layers", f"{count} layers, as attn_layer says")
    if not is_graph:
        node.refuse_if_set("attn_mask")
    arrays = []
    for layer in layers:
        inner = layer.child("attention_layer")
        if inner.integer("num_heads", 1) != 1:
            inner.refuse("num_heads", "it must be 1")
        if not is_graph:
            inner.refuse_if_set("do_mask")
        found: dict[str, Any] = {}
        for name, holder, shape in [
            ("in", inner.child("in_proj"), (width, 3 * hidden)),
            ("out", inner.child("out_proj"), (hidden, width)),
            ("norm", layer.child("attn_layer_norm"), (width,)),
        ]:
            variables = holder.child("@variables")
            found |= {f"{name}_w": variables.array("w", shape), f"{name}_b": variables.array("b", shape[-1:])}
        arrays.append(found)
    for key, default in ("scaling_factor", 1.0), ("ln_eps", 1e-5):
        if node.number(key, default) <= 0:
            node.fail(key, "positive")
    return Attention(
        **jax.tree.map(lambda *each: np.stack(each), *arrays),
        factor=node.number("temperature", (hidden * node.number("scaling_factor", 1.0)) ** -0.5),
        normalize=node.flag("normalize", True),
        attn_dotr=node.flag("attn_dotr"),
        attn_mask=node.flag("attn_mask", False),
        ln_eps=node.number("ln_eps", 1e-5),
        shortest=_SHORTEST_IN_GRAPH if is_graph else 1e-12,
    )


def random_layer(width: int, hidden: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    arrays = {"norm_w": np.ones(width), "norm_b": np.zeros(width)}
    for name, shape in ("in", (width, 3 * hidden)), ("out", (hidden, width)):
        arrays |= {f"{name}_w": rng.normal(0, sum(shape) ** -0.5, shape), f"{name}_b": rng.normal(0, 1, shape[1])}
    return arrays
