"""The names and options of a descriptor in DeePMD-kit's files and inputs. Each descriptor class declares its schema."""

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
    """The options that both a training input and a model file have, with their defaults."""
    input_options: Tree = dataclasses.field(default_factory=dict)
    """The options that only a training input has."""
    implied: Tree = dataclasses.field(default_factory=dict)
    """Options that DeePMD-kit always sets to these values, whatever the input says."""
    version: int = 2
    """The `@version` of a node that is not compressed."""
    newest_version: int = 3
    columns: int = 4
    """The number of columns of `davg` and `dstd`."""
    has_spin_key: bool = True
    torch_class: str = ""
    torch_block: str = ""
    """The module within that class that holds the networks."""
    from_tensors: Callable[[Tree, list[str], Callable[[str, bool], Any]], Tree] | None = None
    """Only without embedding networks: makes the node from the options, the types and `tensor(name, optional)`."""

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
        """How many atom types select an embedding network: none, the neighbour's, or both. DeePMD's `ndim`."""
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
    """The end of an error message, which lists the supported descriptors."""
    return f"the descriptors that are: {', '.join(schema.input_name for schema in declared())}, hybrid"
