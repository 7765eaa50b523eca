"""The base of descriptors that pass DeePMD's environment matrix through embedding networks."""

import dataclasses
import itertools
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from gradlib.atomistic._model import network_nodes, stored_tables
from gradlib.atomistic._model.descriptors.base import Context, Descriptor, Statistics
from gradlib.atomistic._model.environment import Environment, Settings, environment, switch
from gradlib.atomistic._neighbors.slots import FEW_TYPES, Slots
from gradlib.atomistic.formats.dp import nodes
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node, is_integer


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Embedded(Descriptor):
    """A subclass defines `name`, `schemas`, perhaps `read_fields`, and `features` or `moments` with `invariants`.

    Its `embedding` holds `Networks`, in the order of `network_keys`.
    """

    mean: Array
    """[types], `davg` of the first column. The other columns have a mean of zero."""
    deviation: Array
    """[types, 4], `dstd`."""

    def environment(self, slots: Slots, centres: Array) -> Environment:
        mean, deviation = jax.lax.stop_gradient((self.mean, self.deviation))
        return environment(self.settings, mean, deviation, slots, centres)

    @property
    def has_few_types(self) -> bool:
        """Whether a segment of slots for each type is cheap, even if the structure lacks some of the types."""
        return self.settings.type_count <= FEW_TYPES

    @property
    def takes_pooled_slots(self) -> bool:
        return not self.has_few_types

    @property
    def takes_table_bases(self) -> bool:
        return self.has_few_types

    @property
    def is_isotropic(self) -> bool:
        """A file may scale the three directions differently, although training never does."""
        return not np.ptp(np.asarray(self.deviation)[:, 1:], axis=1).any()

    @staticmethod
    def network_keys(settings: Settings) -> list[tuple[int, ...]]:
        """The types that each embedding network serves, as DeePMD keys them."""
        return type_keys(settings.type_count, settings.key_types)

    @property
    def curve_keys(self) -> list[tuple[int, ...]]:
        return self.network_keys(self.settings)

    def input_ranges(self, peak: Any, xp: Any) -> tuple[Any, Any]:
        """The least and greatest input [types] around each type of centre, while `switch / r` is at most `peak`."""
        lower, upper = -self.mean / self.deviation[:, 0], (peak - self.mean) / self.deviation[:, 0]
        return (xp.minimum(lower, 0), xp.maximum(upper, 0)) if self.settings.exclude_types else (lower, upper)

    def table_ranges(self, min_distance: Any, xp: Any) -> tuple[Any, Any]:
        peak = switch(self.settings, xp.asarray(min_distance)) / (min_distance + self.settings.protection)
        (lower, upper), keys = self.input_ranges(peak, xp), self.curve_keys
        if self.keyed_by_centre:
            centres = np.array([key[0] for key in keys])
            return lower[centres], upper[centres]
        return xp.full(len(keys), lower.min()), xp.full(len(keys), upper.max())

    @classmethod
    def read(cls, node: Node, schema: Schema, context: Context) -> Self:
        node.child("env_mat", {}).refuse_if_set("use_exp_switch")
        cls.refuse_options(node, context)
        settings, types = _read_settings(node, schema, context), context.types
        keys, embedding, table = cls.network_keys(settings), None, None
        if node.get("stored_tables", None) is None:
            embedding = network_nodes.read_collection(node.child("embeddings"), keys, types, cls.input_count(node))
        else:
            table = stored_tables.read(node.child("stored_tables"), len(keys))
        mean, deviation = _read_statistics(node.child("@variables"), (types, sum(settings.sel), schema.columns))
        common = Embedded(embedding=embedding, table=table, mean=mean, deviation=deviation, settings=settings)
        return cls(**vars(common) | cls.read_fields(node, common, context))

    @classmethod
    def refuse_options(cls, node: Node, context: Context) -> None:
        """Raises for what is not supported, before any network is read."""

    @classmethod
    def input_count(cls, node: Node) -> int:
        """The number of inputs of an embedding network."""
        return 1

    @classmethod
    def read_fields(cls, node: Node, common: "Embedded", context: Context) -> dict[str, Any]:
        """The fields that this kind adds to those of `common`."""
        return {}

    @classmethod
    def random_node(
        cls, schema: Schema, options: Node, type_map: list[str], data: Statistics, rng: np.random.Generator
    ) -> Tree:
        ndim, types = schema.key_types(options.entries), len(type_map)
        layers = [network_nodes.random_layers(options, cls.input_count(options), rng) for _ in range(types**ndim)]
        mean = np.zeros_like(data.mean) if options.flag("set_davg_zero") else data.mean
        davg, dstd = (np.repeat(x[:, None, : schema.columns], sum(data.sel), axis=1) for x in (mean, data.deviation))
        embeddings = nodes.collection(list(map(nodes.embedding_network, layers)), ndim, types)
        return nodes.descriptor(schema, options.entries | {"sel": data.sel}, type_map, embeddings, davg, dstd)

    def new_node(self, type_map: list[str], **more_options: Any) -> Tree:
        settings = self.settings
        options = {
            "rcut": settings.rcut,
            "rcut_smth": settings.rcut_smth,
            "sel": (settings.slot_count,) if settings.mixed else settings.sel,
            "env_protection": settings.protection,
            "exclude_types": settings.exclude_types,
            "set_davg_zero": not self.mean.any(),
            "type_one_side": settings.key_types == 1,
        }
        first = None if self.embedding is None else nodes.embedding_network(network_nodes.new_layers(self.embedding))
        embeddings = nodes.collection([first], settings.key_types, settings.type_count)
        options |= self.options | more_options
        return nodes.descriptor(self.schemas[0], options, type_map, embeddings, *self._statistics())

    def write(self, node: Tree) -> None:
        schema = self.schemas[0]
        cutoffs = {"rcut": self.settings.rcut, "rcut_smth": self.settings.rcut_smth}
        node |= {"@version": min(node.get("@version") or 1, schema.version), **schema.implied, **cutoffs}
        if node.get("env_mat"):
            node["env_mat"] |= cutoffs
        node["@variables"] |= dict(zip(("davg", "dstd"), self._statistics()))
        if self.embedding is None:
            node["stored_tables"] = stored_tables.node_of(self.table)
        else:
            keys = self.network_keys(self.settings)
            network_nodes.write_collection(node["embeddings"], self.embedding, keys, self.settings.type_count)

    def beyond_deepmd(self) -> str:
        if self.embedding is None:
            return "it comes from a compressed TensorFlow graph, which holds tables and no networks"
        if self.settings.tensorflow_rules and self.excludes_unlike_graph():
            return "it follows a TensorFlow graph, whose exclude_types also removes padded slots"
        return ""

    def _statistics(self) -> tuple[np.ndarray, np.ndarray]:
        shape = self.settings.type_count, self.settings.slot_count, self.schemas[0].columns
        mean = np.zeros(shape, self.mean.dtype)
        mean[..., 0] = self.mean[:, None]
        return mean, np.broadcast_to(self.deviation[:, None, : shape[2]], shape).copy()


def type_keys(types: int, length: int) -> list[tuple[int, ...]]:
    """All tuples of so many types, the first changing fastest."""
    return [key[::-1] for key in itertools.product(range(types), repeat=length)]


def _read_settings(node: Node, schema: Schema, context: Context) -> Settings:
    rcut, rcut_smth, protection = node.number("rcut"), node.number("rcut_smth"), node.number("env_protection", 0.0)
    if not max(rcut_smth, 0) < rcut:
        node.fail("rcut", f"positive and above rcut_smth, which is {rcut_smth}")
    if protection < 0:
        node.fail("env_protection", "0 or more")
    sel = [node.get("sel")] if is_integer(node.get("sel")) else node.items("sel")
    if not all(is_integer(count) and count >= 0 for count in sel) or not sum(sel):
        node.fail("sel", "counts of neighbours, not all zero")
    if not schema.mixed and len(sel) != context.types:
        node.fail("sel", f"one count for each of the {context.types} types")
    has_sides, is_graph = "type_one_side" in schema.options.keys() - schema.implied, context.rules == "tensorflow"
    key_types = schema.key_types({"type_one_side": node.flag("type_one_side")} if has_sides else {})
    may_have_two_sides = is_graph or node.get("type_one_side", None) is False
    if may_have_two_sides and key_types == 1 and node.child("embeddings").integer("ndim") == 2:
        key_types = 2  # an se_e2_r from TensorFlow or from `create`
    excluded = node.type_pairs("exclude_types", context.types)
    return Settings(
        context.types,
        rcut,
        rcut_smth,
        tuple(map(int, [sum(sel)] if schema.mixed else sel)),
        key_types,
        protection,
        excluded,
        context.pair_exclude_types,
        is_graph and (schema.mixed or context.types > 1 or bool(excluded)),
    )


def _read_statistics(variables: Node, shape: tuple[int, int, int]) -> tuple[Any, Any]:
    mean, deviation = variables.array("davg", shape), variables.array("dstd", shape)
    for key, values in ("davg", mean), ("dstd", deviation):
        if (values != values[:, :1]).any():
            raise ValueError(f"{variables.name(key)} differs between the slots of one type, which is not supported")
    if mean[..., 1:].any():
        raise ValueError(f"{variables.name('davg')} is not zero for the three directions, which is not supported")
    if (deviation <= 0).any():
        raise ValueError(f"{variables.name('dstd')} must be positive, but held {deviation.min()}")
    return mean[:, 0, 0], np.broadcast_to(deviation[:, 0], (shape[0], 4))
