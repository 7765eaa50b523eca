"""What every descriptor has, and what a new kind must state. Each runs on its embedding networks or on their table."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib import tabulate
from gradlib.atomistic._model import network_nodes
from gradlib.atomistic._model.environment import Environment, Settings, TypePairs, environment, switch
from gradlib.atomistic._model.network import Networks, at_scalar
from gradlib.atomistic._neighbors.slots import Slots
from gradlib.atomistic._tracing import STATIC
from gradlib.atomistic.formats import nodes, schemas
from gradlib.atomistic.formats.schemas import Schema
from gradlib.atomistic.formats.tree import Tree
from gradlib.atomistic.formats.typed_nodes import Node, is_integer
from gradlib.tabulate.table import Table

Fold = Callable[[np.ndarray], np.ndarray]
"""From the first fitting layer's weights [networks, features, outputs] to those for other features."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Descriptor:
    """One descriptor. A hybrid model has several, which we call its parts.

    A kind states `name`, `schemas` and `features`. Its options are static fields, named as in DeePMD's tree, which
    `read_fields` reads. Fields that hold `Networks` are among the model's parameters.
    """

    name: ClassVar[str]
    schemas: ClassVar[tuple[Schema, ...]]
    """The first can express any descriptor of this class."""

    embedding: Networks
    """In the order of `network_keys`."""
    mean: Array
    """[types], `davg` of the first column. That of the others is zero."""
    deviation: Array
    """[types, 4], `dstd`."""
    table: Table | None = None
    """Stacked like `embedding`, which it stands in for."""
    settings: Settings = dataclasses.field(metadata=STATIC)

    def features(self, slots: Environment, centres: Array) -> Array:
        """[atoms, size], for a block of atoms of the types `centres`."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The number of outputs of a network, or of a table, which has fewer if it is narrowed."""
        return self.embedding.outputs if self.table is None else self.table.width

    @property
    def size(self) -> int:
        return self.width

    @property
    def takes_pooled_slots(self) -> bool:
        """Whether `features` copes with a `Segment.type` for each slot."""
        return False

    def in_basis(self, basis: np.ndarray) -> "tuple[np.ndarray, Fold] | None":
        """For tables whose outputs lie in the span of the rows of `basis`, if this kind can then be narrowed.

        Returns the orthonormal basis of that span to evaluate in, and what that makes of the fitting net's weights.
        """
        return None

    @property
    def fused_order(self) -> np.ndarray | None:
        """If GPU kernels can compute this descriptor whole: the numbers of its features, as `fused` orders them."""
        return None

    def fused(self, slots: Slots, centres: Array) -> Array:
        """The features from those kernels, for atoms of any types. It has one derivative, in the vectors."""
        raise NotImplementedError

    @property
    def keyed_by_centre(self) -> bool:
        """Whether the centre's type picks a network, so that a block must be of one type."""
        return False

    @staticmethod
    def network_keys(settings: Settings) -> list[tuple[int, ...]]:
        """The types that each embedding network serves, as DeePMD keys them."""
        return [key[::-1] for key in itertools.product(range(settings.type_count), repeat=settings.key_types)]

    def input_ranges(self, peak: Any, xp: Any) -> tuple[Any, Any]:
        """The least and greatest input [types] around each type of centre, while `switch / r` is at most `peak`."""
        lower, upper = -self.mean / self.deviation[:, 0], (peak - self.mean) / self.deviation[:, 0]
        return (xp.minimum(lower, 0), xp.maximum(upper, 0)) if self.settings.excluded else (lower, upper)

    @classmethod
    def read_fields(cls, node: Node, embedding: Networks, mean: np.ndarray) -> dict[str, Any]:
        """The fields that this kind adds."""
        return {}

    @classmethod
    def refuse_options(cls, node: Node) -> None:
        """Raises for what is not supported, before any network is read."""

    def unlike_graph(self) -> str:
        """The option that a TensorFlow graph follows in a way that `tensorflow_rules` does not, if there is one."""
        return "exclude_types" if self.settings.excluded else ""

    def excludes_unlike_graph(self) -> bool:
        """Whether removing an excluded type's whole block of slots differs from zeroing its neighbours' rows."""
        return False

    def __call__(self, slots: Slots, centres: Array) -> Array:
        with jax.named_scope(self.name):
            return self.features(self.environment(slots, centres), centres)

    def environment(self, slots: Slots, centres: Array) -> Environment:
        mean, deviation = jax.lax.stop_gradient((self.mean, self.deviation))
        return environment(self.settings, mean, deviation, slots, centres)

    def contract(self, which: int | Array, x: Array, weights: Array) -> Array:
        """The sum over slots of `weights` [atoms, slots, C] times network `which` at `x`: [atoms, C, M].

        With a table, `which` may differ from slot to slot.
        """
        if self.table is None:
            return jnp.einsum("akc,akm->acm", weights, at_scalar(self.embedding[which], x), precision="highest")
        return tabulate.contract(self.table, x, weights, which=jnp.asarray(which, jnp.int32))

    def table_ranges(self, min_distance: Any, xp: Any) -> tuple[Any, Any]:
        """The least and greatest input of each network, while no atoms are closer than `min_distance`."""
        peak = switch(self.settings, xp.asarray(min_distance)) / (min_distance + self.settings.protection)
        (lower, upper), keys = self.input_ranges(peak, xp), self.network_keys(self.settings)
        if self.keyed_by_centre:
            centres = np.array([key[0] for key in keys])
            return lower[centres], upper[centres]
        return xp.full(len(keys), lower.min()), xp.full(len(keys), upper.max())

    @property
    def networks(self) -> dict[str, Networks]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Networks)}

    @property
    def options(self) -> dict[str, Any]:
        """The static fields that this kind adds."""
        names = (field.name for field in dataclasses.fields(self) if field.metadata == STATIC)
        return {name: getattr(self, name) for name in names if name != "settings"}

    def with_weights(self, weights: dict[str, Any]) -> Self:
        changes: dict[str, Any] = {name: old.with_weights(weights[name]) for name, old in self.networks.items()}
        return dataclasses.replace(self, **changes)

    def new_node(self, type_map: list[str], **more_options: Any) -> Tree:
        """A node of DeePMD's tree for `write` to fill in, where there is no file to take it from."""
        settings = self.settings
        options = {
            "rcut": settings.rcut,
            "rcut_smth": settings.rcut_smth,
            "sel": settings.sel,
            "env_protection": settings.protection,
            "exclude_types": settings.excluded,
            "set_davg_zero": not self.mean.any(),
            "type_one_side": settings.key_types == 1,
        }
        first = nodes.embedding_network(network_nodes.new_layers(self.embedding))
        embeddings = nodes.collection([first], settings.key_types, settings.type_count)
        options |= self.options | more_options
        return nodes.descriptor(self.schemas[0], options, type_map, embeddings, *self._statistics())

    def write(self, node: Tree) -> None:
        """Puts this descriptor's numbers, which are in NumPy arrays, into its node."""
        schema = self.schemas[0]
        cutoffs = {"rcut": self.settings.rcut, "rcut_smth": self.settings.rcut_smth}
        node |= {"@version": min(node.get("@version") or 1, schema.version), **schema.implied, **cutoffs}
        if node.get("env_mat"):
            node["env_mat"] |= cutoffs
        node["@variables"] |= dict(zip(("davg", "dstd"), self._statistics()))
        keys = self.network_keys(self.settings)
        network_nodes.write_collection(node["embeddings"], self.embedding, keys, self.settings.type_count)

    def _statistics(self) -> tuple[np.ndarray, np.ndarray]:
        shape = self.settings.type_count, sum(self.settings.sel), self.schemas[0].columns
        mean = np.zeros(shape, self.mean.dtype)
        mean[..., 0] = self.mean[:, None]
        return mean, np.broadcast_to(self.deviation[:, None, : shape[2]], shape).copy()


Kind = TypeVar("Kind", bound=type[Descriptor])
_CLASSES: dict[str, type[Descriptor]] = {}


def register(kind: Kind) -> Kind:
    """Makes a dataclass a pytree, and known to `load`, `create` and the readers of files."""
    for schema in kind.schemas:
        schemas.declare(schema)
        _CLASSES[schema.name] = kind
    return jax.tree_util.register_dataclass(kind)


def read_descriptor(node: Node, types: int, dropped: TypePairs = (), tensorflow_rules: bool = False) -> Descriptor:
    """The descriptor of a node of DeePMD's tree, in NumPy arrays."""
    if (schema := schemas.named(node.text("type"))) is None:
        node.refuse("type", schemas.supported())
    kind = _CLASSES[schema.name]
    node.require_version(schema.newest_version)
    node.refuse_if_set("spin")
    node.child("env_mat", {}).refuse_if_set("use_exp_switch")
    kind.refuse_options(node)
    settings = _read_settings(node, schema, types, dropped, tensorflow_rules)
    embedding = network_nodes.read_collection(node.child("embeddings"), kind.network_keys(settings), types, 1)
    mean, deviation = _read_statistics(node.child("@variables"), (types, sum(settings.sel), schema.columns))
    fields = kind.read_fields(node, embedding, mean)
    part = kind(embedding=embedding, mean=mean, deviation=deviation, settings=settings, **fields)
    if tensorflow_rules and (option := part.unlike_graph()):
        node.refuse(option, "the file was converted from a TensorFlow graph, which computes this otherwise")
    return part


def _read_settings(node: Node, schema: Schema, types: int, dropped: TypePairs, tensorflow_rules: bool) -> Settings:
    rcut, rcut_smth, protection = node.number("rcut"), node.number("rcut_smth"), node.number("env_protection", 0.0)
    if not max(rcut_smth, 0) < rcut:
        node.fail("rcut", f"positive and above rcut_smth, which is {rcut_smth}")
    if protection < 0:
        node.fail("env_protection", "0 or more")
    sel = [node.get("sel")] if is_integer(node.get("sel")) else node.items("sel")
    if not all(is_integer(count) and count >= 0 for count in sel) or not sum(sel):
        node.fail("sel", "counts of neighbours, not all zero")
    if not schema.mixed and len(sel) != types:
        node.fail("sel", f"one count for each of the {types} types")
    sides = (
        {"type_one_side": node.flag("type_one_side")}
        if "type_one_side" in schema.options.keys() - schema.implied
        else {}
    )
    excluded = node.type_pairs("exclude_types", types)
    rules_matter = not schema.mixed and (types > 1 or bool(excluded))
    return Settings(
        types,
        rcut,
        rcut_smth,
        tuple(map(int, [sum(sel)] if schema.mixed else sel)),
        schema.key_types(sides),
        protection,
        excluded,
        dropped,
        tensorflow_rules and rules_matter,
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
