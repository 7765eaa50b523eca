"""se_atten and se_atten_v2 (DPA-1): se_e2_a with one network, a type embedding, and perhaps attention."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib.atomistic._model.attention import Attention, random_layer, read_attention
from gradlib.atomistic._model.bases import Basis, BasisChange, change_keeping_axes
from gradlib.atomistic._model.descriptors import radial
from gradlib.atomistic._model.descriptors.base import Context, Statistics, register
from gradlib.atomistic._model.descriptors.embedded import Embedded, type_keys
from gradlib.atomistic._model.descriptors.gated import GATED_OPTIONS, Gated, input_mode, sides
from gradlib.atomistic._model.environment import Environment, Segment
from gradlib.atomistic._model.harmonics import solid_harmonics
from gradlib.atomistic._model.network import Layer, Networks, Trainable
from gradlib.atomistic._neighbors.slots import Slots, squared_lengths
from gradlib.atomistic._runtime.tracing import STATIC, pytree
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node

_SMOOTH = "smooth_type_embedding"
_WIDEST_FUSED = 128  # with a gate, a warp's registers hold no more
_OPTIONS = GATED_OPTIONS | {
    "axis_neuron": 4,
    "type_one_side": False,
    "use_tebd_bias": False,
    "attn": 128,
    "attn_layer": 2,
    "attn_dotr": True,
    "attn_mask": False,
    "scaling_factor": 1.0,
    "normalize": True,
    "temperature": None,
    "trainable_ln": True,
    "ln_eps": 1e-5,
}
_SHARED: dict[str, Any] = {"newest_version": 4, "torch_block": "se_atten."}


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Degrees(Trainable):
    gains: Array
    """[lmax - 1], the factors on the moments of degree 2 and above."""


@register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SeAtten(Gated):
    name = "se_atten"
    has_directions = True
    schemas = (
        Schema(
            "dpa1",
            ("se_atten",),
            _OPTIONS | {"tebd_input_mode": "concat", _SMOOTH: False},
            input_options={"lmax": 1, "stripped_type_embedding": None},
            torch_class="DescrptDPA1",
            **_SHARED,
        ),
        Schema(
            "se_atten_v2",
            options=_OPTIONS | {"set_davg_zero": False},
            input_options={"lmax": 1},
            torch_class="DescrptSeAttenV2",
            **_SHARED,
        ),
    )

    attention: Attention | None
    degrees: Degrees | None
    axis_neuron: int = dataclasses.field(metadata=STATIC)
    type_one_side: bool = dataclasses.field(metadata=STATIC)
    graph_switch: float | None = dataclasses.field(metadata=STATIC)
    """A smooth TensorFlow graph has a switch function of its own. This is its `rcut_smth`."""

    def environment(self, slots: Slots, centres: Array) -> Environment:
        found = super().environment(slots, centres)
        if (start := self.graph_switch) is None:
            return found
        mean, deviation = jax.lax.stop_gradient((self.mean[centres, None], self.deviation[centres, :1]))

        def as_in_graph(segment: Segment) -> Segment:
            left = 1 - start * (segment.s * deviation + mean)
            switch, excluded = jnp.where(segment.live, (1 - left**3).clip(0, 1), 0), segment.taken & ~segment.live
            s, rows = (
                jnp.where(excluded, mean, segment.s),
                jnp.where(excluded[..., None], mean[..., None], segment.rows),
            )
            return segment._replace(s=s, rows=rows, switch=switch)

        return found._replace(segments=list(map(as_in_graph, found.segments)))

    def moments(self, slots: Environment, centres: Array) -> Array:
        gates = self.by_pair()
        s, padding = self._padding(gates, centres)
        if self.attention is None:
            terms = [self._sum(segment, gates, centres) for segment in slots.segments]
        else:
            terms = [self._attended_sum(slots, gates, centres)] if slots.segments else []
            padding = self.attention.alone(padding)
        first_row = np.eye((self.lmax + 1) ** 2, 1, dtype=s.dtype)
        return sum(terms, first_row * (slots.padded * s * padding)[:, None]) / self.settings.slot_count

    def invariants(self, moments: Array) -> Array:
        if self.degrees is not None:
            by_row = self.degrees.gains[np.repeat(np.arange(self.lmax - 1), 2 * np.arange(2, self.lmax + 1) + 1)]
            moments = moments * jnp.pad(by_row, (4, 0), constant_values=1)[:, None]
        return radial.with_axes(self.projected(moments), moments[..., : self.axis_neuron])

    def _sum(self, segment: Segment, gates: Any, centres: Array) -> Array:
        weights = self._weights(segment, centres)
        if self.is_stripped:
            contract = self.contract_pooled if jnp.ndim(segment.type) else self.contract_gated
            return contract(segment.s, weights, segment.switch, gates[centres[:, None], segment.type])
        if self.table is not None:
            return self.contract(self._curve_of(segment.type, centres), segment.s, weights)
        return jnp.einsum("akc,akm->acm", weights, self._values(segment, gates, centres), precision="highest")

    def _attended_sum(self, slots: Environment, gates: Any, centres: Array) -> Array:
        assert self.attention is not None
        segment = slots.pooled().compacted(sum(self.settings.sel))
        others = jnp.zeros_like(segment.s[:, 0])
        if self.smooth and not self.settings.unpadded:
            others = self.settings.slot_count - segment.live.sum(-1, dtype=others.dtype)
        x, switch = self._values(segment, gates, centres), segment.switch if self.smooth else None
        x = self.attention(x, segment.live, self._directions(segment, centres, self.attention.shortest), switch, others)
        return jnp.einsum("akc,akm->acm", self._weights(segment, centres), x, precision="highest")

    def _values(self, segment: Segment, gates: Any, centres: Array) -> Array:
        """The embedding of each slot: [atoms, slots, M]."""
        if self.is_stripped:
            return self.lookup(0, segment.s) * self.factors(segment.switch, gates[centres[:, None], segment.type])
        if self.table is not None:
            return self.lookup(self._curve_of(segment.type, centres), segment.s)
        return self._concatenated(segment.s, segment.type, centres)

    def _padding(self, gates: Any, centres: Array) -> tuple[Array, Array]:
        """`s` [atoms, 1] and the values [atoms, M] of a padded slot. Its type's vector is zero."""
        s, no_type = radial.padded_input(self)[:, None], self.settings.type_count
        if not self.is_stripped:
            # Tables in this mode are narrowed only if `s` is 0, and then any values will do.
            values = self._concatenated(s, no_type, jnp.arange(no_type))[:, 0, : self.width]
        else:
            values = self.lookup(0, s[:, 0]) * (1 if self.smooth else 1 + gates[:, no_type])
        return s[centres], values[centres]

    def _weights(self, segment: Segment, centres: Array) -> Array:
        """[atoms, slots, (lmax + 1)²]"""
        if self.degrees is None:
            return segment.rows
        inverse = 1 / (segment.r + self.settings.protection)
        size = segment.switch * inverse / jax.lax.stop_gradient(self.deviation[centres, :1])
        _, *higher = solid_harmonics(jnp.unstack(segment.vectors * inverse[..., None], axis=-1), self.lmax)
        columns = jnp.stack([column for degree in higher for column in degree], axis=-1)
        return jnp.concatenate([segment.rows, jnp.where(segment.live[..., None], size[..., None] * columns, 0)], -1)

    def _directions(self, segment: Segment, centres: Array, shortest: float) -> Array:
        """The last three columns of `rows` as unit vectors. They vanish at the cutoff, so we do not divide by them."""
        scaled = segment.vectors / jax.lax.stop_gradient(self.deviation[centres, None, 1:])
        scaled = jnp.where(segment.live[..., None], scaled, 1)
        unit = scaled * jax.lax.rsqrt(squared_lengths(scaled))[..., None]
        return unit * jnp.minimum((unit * segment.rows[..., 1:]).sum(-1, keepdims=True) / shortest, 1)

    def _type_inputs(self, neighbors: Any, centres: Any) -> Array:
        """The types' vectors as a network takes them. Padded slots have the type after the last one."""
        vectors = jnp.pad(self.type_vectors(), ((0, 1), (0, 0)))
        both = jnp.broadcast_arrays(vectors[neighbors], vectors[centres])
        return both[0] if self.type_one_side else jnp.concatenate(both, axis=-1)

    def _concatenated(self, s: Array, neighbors: Any, centres: Array) -> Array:
        types = self._type_inputs(jnp.broadcast_to(neighbors, s.shape), centres[:, None])
        return self.embedding[0](jnp.concatenate([s[..., None], types], axis=-1))

    def computed_by_pair(self) -> Array | None:
        if self.gate is None:
            return self.stored_gates
        types = np.arange(self.settings.type_count + 1)
        return self.gate[0](self._type_inputs(types[None], types[:-1, None]))

    @property
    def curve_keys(self) -> list[tuple[int, ...]]:
        return type_keys(self.settings.type_count, 0 if self.is_stripped else 2 - self.type_one_side)

    def _curve_of(self, neighbors: Any, centres: Array) -> Any:
        return neighbors if self.type_one_side else centres[:, None] + self.settings.type_count * neighbors

    @property
    def curves(self) -> Networks:
        """In concat mode there is one curve for each key. An added first layer supplies that key's type vectors."""
        if self.is_stripped:
            return self.embedding
        keys = np.array(self.curve_keys)
        b = jnp.pad(self._type_inputs(keys[:, -1], keys[:, 0]), ((0, 0), (1, 0)))
        w = jnp.broadcast_to(jnp.eye(1, b.shape[1], dtype=b.dtype), (len(b), 1, b.shape[1]))
        return Networks((Layer(w, b, None, "none", False), *self.embedding.layers))

    @property
    def lmax(self) -> int:
        return 1 if self.degrees is None else self.degrees.gains.shape[-1] + 1

    @property
    def size(self) -> int:
        return self.width * self.axis_neuron + self.appended_size

    def output_factors(self) -> np.ndarray | None:
        if self.attention is not None or (self.mean.any() and not self.is_stripped):
            return None
        return super().output_factors() if self.is_stripped else np.ones((1, self.width))

    @property
    def features_per_output(self) -> int:
        return self.axis_neuron

    def in_basis(self, basis: Basis) -> BasisChange:
        return super().in_basis(basis) if self.is_stripped else change_keeping_axes(basis, self.axis_neuron)

    @property
    def is_sum_over_slots(self) -> bool:
        return self.attention is None

    @property
    def fused_order(self) -> np.ndarray | None:
        is_plain = self.attention is None and self.degrees is None and self.graph_switch is None
        can_fuse = is_plain and self.is_stripped and self.smooth and self.projection is None
        return radial.fused_order(self, self.axis_neuron, _WIDEST_FUSED) if can_fuse else None

    def fused(self, slots: Slots, centres: Array) -> Array:
        from gradlib.atomistic._model.descriptors import se_e2_a_gpu

        return self.with_centre(se_e2_a_gpu.features(self, self.axis_neuron, slots, centres, self.by_pair()), centres)

    @property
    def scratch_factor(self) -> int:
        return 1 if self.attention is None else 32

    @property
    def is_isotropic(self) -> bool:
        """In a smooth graph an excluded neighbour has a fixed direction."""
        is_fixed = self.graph_switch is not None and self.settings.exclude_types and np.any(self.mean)
        return super().is_isotropic and not is_fixed

    @property
    def takes_pooled_slots(self) -> bool:
        return super().takes_pooled_slots or self.attention is not None or not self.is_stripped

    @classmethod
    def input_count(cls, node: Node) -> int:
        return 1 + (input_mode(node) == "concat") * sides(node) * node.integer("tebd_dim", 0)

    @classmethod
    def read_fields(cls, node: Node, common: Embedded, context: Context) -> dict[str, Any]:
        smooth, is_graph = node.text("type") == "se_atten_v2" or node.flag(_SMOOTH), context.rules == "tensorflow"
        if common.mean.any() and not context.rules and (input_mode(node) == "concat" or not smooth):
            key = "tebd_input_mode" if smooth else _SMOOTH
            node.refuse(key, "with a davg that is not zero, the energy would depend on the atoms' order")
        if common.embedding is None and input_mode(node) == "concat":
            node.fail("tebd_input_mode", "'strip' beside stored tables")
        lmax = _read_lmax(node)
        gains: Any = None if lmax == 1 else node.child("@variables").array("degree_gain_raw", (lmax - 1,))
        return cls.read_gate(node, common) | {
            "settings": common.settings.without_padding() if context.rules == "pt-expt" else common.settings,
            "attention": read_attention(node, common.width, is_graph),
            "degrees": None if gains is None else Degrees(gains),
            "axis_neuron": radial.read_axis_neuron(node, common),
            "type_one_side": node.flag("type_one_side"),
            "smooth": smooth,
            "graph_switch": node.number("graph_switch", common.settings.rcut_smth) if smooth and is_graph else None,
        }

    @classmethod
    def random_node(
        cls, schema: Schema, options: Node, type_map: list[str], data: Statistics, rng: np.random.Generator
    ) -> Tree:
        node, count = super().random_node(schema, options, type_map, data, rng), options.integer("attn_layer")
        hidden = options.integer("attn", minimum=min(count, 1))
        layers = [random_layer(node["neuron"][-1], hidden, rng) for _ in range(count)]
        nodes.add_attention(node, layers, rng.normal(0, 0.1, _read_lmax(options) - 1))
        return node

    def new_node(self, type_map: list[str], **more_options: Any) -> Tree:
        own = {"attn_layer": 0} if self.attention is None else self.attention.options
        node = super().new_node(type_map, smooth_type_embedding=self.smooth, **own, **more_options)
        nodes.add_attention(node, [], None)
        return node

    def write(self, node: Tree) -> None:
        super().write(node)
        if self.attention is not None or self.degrees is not None:
            stacks = {} if self.attention is None else self.attention.weights
            layers = [dict(zip(stacks, arrays)) for arrays in zip(*stacks.values())]
            nodes.add_attention(node, layers, None if self.degrees is None else self.degrees.gains)
        if self.graph_switch is not None and self.beyond_deepmd():
            node["graph_switch"] = self.graph_switch
        else:
            node.pop("graph_switch", None)

    def beyond_deepmd(self) -> str:
        settings, has_attention = self.settings, self.attention is not None
        if cause := super().beyond_deepmd():
            return cause
        if settings.unpadded and (self.mean.any() or (self.smooth and has_attention)):
            return "it was trained by DeePMD-kit's pt-expt backend, which alone leaves out padded slots"
        if self.graph_switch is not None and (self.is_stripped or has_attention or settings.exclude_types):
            return "it follows a smooth TensorFlow graph, which has a switch of its own"
        if self.mean.any() and not (self.smooth and self.is_stripped):
            return "it follows a TensorFlow graph, whose padded slots have a type of their own"
        return "" if self.attention is None else self.attention.beyond_deepmd()


def _read_lmax(node: Node) -> int:
    if (lmax := node.integer("lmax", 1, minimum=1)) > 4:
        node.fail("lmax", "from 1 to 4")
    return lmax
