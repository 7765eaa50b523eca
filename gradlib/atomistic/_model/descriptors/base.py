"""What every descriptor has, and what a new kind must state. Each runs on its networks or on their table."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradlib import tabulate
from gradlib.atomistic._model.bases import Basis, BasisChange, plain_change
from gradlib.atomistic._model.environment import Environment, Settings
from gradlib.atomistic._model.network import Curves, Trainable, at_scalar
from gradlib.atomistic._neighbors.slots import Slots, TypePairs
from gradlib.atomistic._runtime.tracing import STATIC, pytree
from gradlib.atomistic.formats.dp import schemas
from gradlib.atomistic.formats.dp.schemas import Schema
from gradlib.atomistic.formats.dp.tree import Tree
from gradlib.atomistic.formats.dp.typed_nodes import Node
from gradlib.tabulate.table import Table


class Context(NamedTuple):
    """What a descriptor takes from the rest of its file."""

    types: int
    pair_exclude_types: TypePairs = ()
    rules: str = ""
    """The backend that the model follows, if it is "tensorflow" or "pt-expt". Those two differ from the others."""


class Statistics(NamedTuple):
    """What a new descriptor takes from the neighbours in its training data."""

    sel: list[int]
    mean: np.ndarray
    """[types, 4], for the columns of the environment matrix."""
    deviation: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Descriptor:
    """One descriptor. A hybrid model has several, which we call its parts.

    Its options are static fields, named as in DeePMD's tree. `Trainable` fields are among the model's parameters.
    """

    name: ClassVar[str]
    schemas: ClassVar[tuple[Schema, ...]]
    """The first schema can express any descriptor of this class."""
    has_directions: ClassVar[bool] = False
    """Whether rows 1 to 3 of its `moments` turn like x, y and z. Dipoles and polarisabilities are made of those."""

    embedding: Any
    """The weights of `curves`. None for a compressed graph, which keeps only their table."""
    table: Table | None = None
    """Replaces `curves`, and is stacked in the same order."""
    type_pair_table: Array | None = None
    """Replaces `computed_by_pair`."""
    fingerprint: Array | None = None
    """The fingerprint of the weights that those two tables were built from."""
    table_bases: Array | None = None
    """[curves, the table's width, `width`]. Narrow tables may hold coordinates, each in a basis of its own."""
    settings: Settings = dataclasses.field(metadata=STATIC)

    # From slots to features

    def __call__(self, slots: Slots, centres: Array) -> Array:
        """[atoms, size], for a block of atoms of the types `centres`."""
        with jax.named_scope(self.name):
            return self.with_centre(self.features(self.environment(slots, centres), centres), centres)

    def with_centre(self, features: Array, centres: Array) -> Array:
        """`features`, followed by those that depend only on the centre's type."""
        return features

    def environment(self, slots: Slots, centres: Array) -> Environment:
        raise NotImplementedError

    def features(self, slots: Environment, centres: Array) -> Array:
        return self.invariants(self.moments(slots, centres))

    def moments(self, slots: Environment, centres: Array) -> Array:
        """The sums over slots [atoms, C, M], for a descriptor whose features are a function of such sums."""
        raise NotImplementedError

    def invariants(self, moments: Array) -> Array:
        raise NotImplementedError

    @property
    def is_sum_over_slots(self) -> bool:
        """Whether there are `moments`, with one term for each slot. That makes Hessians cheap."""
        return False

    @property
    def is_isotropic(self) -> bool:
        """Whether no rotation changes the features."""
        return True

    @property
    def size(self) -> int:
        return self.width

    @property
    def takes_pooled_slots(self) -> bool:
        """Whether `features` accepts a `Segment.type` that differs from slot to slot."""
        return False

    @property
    def scratch_factor(self) -> int:
        """Memory per atom, relative to se_e2_a. Blocks shrink by this factor."""
        return 1

    @property
    def keyed_by_centre(self) -> bool:
        """Whether the centre's type picks a network, so that a block must be of one type."""
        return False

    # What tables stand in for

    @property
    def curves(self) -> Curves:
        """The functions of one variable, in the order of `curve_keys`."""
        return self.embedding

    @property
    def curve_keys(self) -> list[tuple[int, ...]]:
        """The types that each curve serves."""
        return [()]

    def table_ranges(self, min_distance: Any, xp: Any) -> tuple[Any, Any]:
        """The least and greatest input of each curve, while no atoms are closer than `min_distance`."""
        raise NotImplementedError

    def computed_by_pair(self) -> Array | None:
        """The outputs of networks that depend only on two types: [centre's type, neighbour's type, ...]."""
        return None

    def by_pair(self) -> Any:
        return self.computed_by_pair() if self.type_pair_table is None else self.type_pair_table

    @property
    def width(self) -> int:
        """The number of outputs of a network, or of the coordinates that narrow tables give in their place."""
        if self.table_bases is not None:
            return self.table_bases.shape[-1]
        return self.embedding.outputs if self.table is None else self.table.width

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves((self.embedding, self.table))[0].dtype

    def lookup(self, which: Any, x: Array, outputs: slice | None = None) -> Array:
        """Curve `which` at `x`: [..., M]. `which` may differ from slot to slot."""
        if self.table is None:
            values = self._of_pooled(which, x) if np.ndim(which) else at_scalar(self.curves[which], x)
            return values[..., outputs or slice(None)]
        values = tabulate.lookup(_columns(self.table, outputs), x, which=jnp.asarray(which, jnp.int32))
        return self._from_own_basis(which, values)

    def contract(
        self, which: Any, x: Array, weights: Array, gate: Array | None = None, outputs: slice | None = None
    ) -> Array:
        """The sum over slots of `weights` [atoms, slots, C] times `lookup` times `gate`: [atoms, C, M]."""
        if self.table is None:
            values = self.lookup(which, x, outputs)
            return jnp.einsum("akc,akm->acm", weights, values if gate is None else values * gate, precision="highest")
        table = _columns(self.table, outputs)
        sums = tabulate.contract(table, x, weights, gate=gate, which=jnp.asarray(which, jnp.int32))
        return self._from_own_basis(which, sums)

    def _of_pooled(self, which: Array, x: Array) -> Array:
        of_slots = jax.vmap(lambda which, x: at_scalar(self.embedding.picked(which), x))
        return of_slots(jnp.broadcast_to(which, x.shape).ravel(), x.ravel()).reshape(*x.shape, self.width)

    def _from_own_basis(self, which: Any, coordinates: Array) -> Array:
        if self.table_bases is None:
            return coordinates
        return jnp.einsum("...r,...rm->...m", coordinates, self.table_bases[which], precision="highest")

    # Faster forms

    def output_factors(self) -> np.ndarray | None:
        """[count, M]: the sums over slots hold the curves' outputs times these. None if they cannot be narrowed."""
        return None

    @property
    def has_gates(self) -> bool:
        """Whether some of those factors are not 1."""
        return False

    @property
    def takes_table_bases(self) -> bool:
        """Whether `table_bases` may be set. Then each call of `contract` must name one curve, and have no gate."""
        return False

    @property
    def features_per_output(self) -> int:
        """Narrow tables need this many features for each output, in the order of the outputs. Any others come last."""
        return 1

    def in_basis(self, basis: Basis) -> BasisChange:
        """How to compute the same energies if the sums over slots lie in the span of `basis`."""
        return plain_change(basis)

    @property
    def fused_order(self) -> np.ndarray | None:
        """The order in which `fused` returns the features, or None if this descriptor has no fused GPU kernels."""
        return None

    def fused(self, slots: Slots, centres: Array) -> Array:
        """The features from those kernels, for atoms of any types. It has one derivative, in the vectors."""
        raise NotImplementedError

    # Weights and options

    @property
    def networks(self) -> dict[str, Trainable]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Trainable)}

    @property
    def options(self) -> dict[str, Any]:
        """The static fields that this kind adds."""
        names = (field.name for field in dataclasses.fields(self) if field.metadata == STATIC)
        return {name: getattr(self, name) for name in names if name != "settings"}

    def with_weights(self, weights: dict[str, Any]) -> Self:
        changes: dict[str, Any] = {name: old.with_weights(weights[name]) for name, old in self.networks.items()}
        return dataclasses.replace(self, **changes)

    # Its node in DeePMD's tree

    @classmethod
    def read(cls, node: Node, schema: Schema, context: Context) -> Self:
        """The descriptor in `node`, in NumPy arrays."""
        raise NotImplementedError

    @classmethod
    def random_node(
        cls, schema: Schema, options: Node, type_map: list[str], data: Statistics, rng: np.random.Generator
    ) -> Tree:
        """A new node for a training input's `options`, with random weights drawn as DeePMD-kit draws them."""
        raise NotImplementedError

    def calibrated(self, sample: Callable[[], np.ndarray]) -> Self:
        """A new descriptor, adjusted to its own features [atoms, size] on a `sample` of the training data."""
        return self

    def new_node(self, type_map: list[str]) -> Tree:
        """A node for `write` to fill in, where there is no file to take it from."""
        raise NotImplementedError

    def write(self, node: Tree) -> None:
        """Puts this descriptor's numbers, which are in NumPy arrays, into its node."""
        raise NotImplementedError

    def beyond_deepmd(self) -> str:
        """The reason why DeePMD-kit's .dp files cannot express this descriptor, or an empty text."""
        return ""

    def excludes_unlike_graph(self) -> bool:
        """Whether removing an excluded type's whole block of slots differs from zeroing its neighbours' rows."""
        return False


def _columns(table: Table, outputs: slice | None) -> Table:
    return table if outputs is None else Table(table.knots, table.coefficients[..., outputs])


Kind = TypeVar("Kind", bound=type[Descriptor])
_CLASSES: dict[str, type[Descriptor]] = {}


def register(kind: Kind) -> Kind:
    """Makes a dataclass a pytree, and known to `load`, `create` and the readers of files."""
    for schema in kind.schemas:
        schemas.declare(schema)
        _CLASSES[schema.name] = kind
    return pytree(kind)


def class_of(schema: Schema) -> type[Descriptor]:
    return _CLASSES[schema.name]


def read_descriptor(node: Node, context: Context) -> Descriptor:
    """The descriptor of a node of DeePMD's tree, in NumPy arrays."""
    if (schema := schemas.named(node.text("type"))) is None:
        node.refuse("type", schemas.supported())
    node.require_version(schema.newest_version)
    node.refuse_if_set("spin")
    return class_of(schema).read(node, schema, context)
