"""How DeePMD-kit's files and inputs spell a descriptor. Each descriptor declares its own, beside its class."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from gradlib.atomistic.formats.dp.tree import Tree

COMMON_OPTIONS: Tree = {
    "rcut": 6.0,
    "rcut_smth": 0.5,
    "sel": None,
    "exclude_types": [],
    "env_protection": 0.0,
    "trainable": True,
    "set_davg_zero": False,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """One `type` of descriptor."""

    name: str
    """Its `type` in a model file."""
    input_names: tuple[str, ...] = ()
    """Its `type` in a training input, if that differs, and then any aliases."""
    options: Tree = dataclasses.field(default_factory=COMMON_OPTIONS.copy)
    """What a training input and a node share, with the defaults."""
    input_options: Tree = dataclasses.field(default_factory=dict)
    """What only a training input has."""
    implied: Tree = dataclasses.field(default_factory=dict)
    """The options at which DeePMD-kit computes, whatever the input said."""
    version: int = 2
    """The `@version` of a node that is not compressed."""
    newest_version: int = 3
    columns: int = 4
    """Of `davg` and `dstd`."""
    has_spin_key: bool = True
    torch_class: str = ""
    torch_block: str = ""
    """The module within that class that holds the networks."""
    from_tensors: Callable[[Tree, list[str], Callable[[str, bool], Any]], Tree] | None = None
    """For a kind without embedding networks: its node, from its options, the types, and `tensor(name, may_lack)`."""

    @property
    def input_name(self) -> str:
        return (*self.input_names, self.name)[0]

    @property
    def is_embedded(self) -> bool:
        """Whether it has `sel`, an environment matrix and embedding networks."""
        return "sel" in self.options

    @property
    def mixed(self) -> bool:
        """Whether all types share one block of slots, and are told apart by a type embedding."""
        return "tebd_dim" in self.options or not self.is_embedded

    def key_types(self, options: Mapping[str, Any]) -> int:
        """How many types of atom pick an embedding network: DeePMD's `ndim`."""
        is_one_sided = "type_one_side" in self.options and {**options, **self.implied}.get("type_one_side")
        return 0 if self.mixed else 1 if is_one_sided else 2


_DECLARED: dict[str, Schema] = {}


def declare(schema: Schema) -> None:
    _DECLARED[schema.name] = schema


def declared() -> list[Schema]:
    return list(_DECLARED.values())


def named(name: Any) -> Schema | None:
    """The schema that a file or an input calls `name`."""
    return next((schema for schema in declared() if name in (schema.name, *schema.input_names)), None)


def supported() -> str:
    """The end of a refusal of some other `type`."""
    return f"the descriptors that are: {', '.join(schema.input_name for schema in declared())}, hybrid"
