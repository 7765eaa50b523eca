"""The register of ops, and of the names in other libraries that each one covers."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from gradlib._core.compiling import compiled
from gradlib._core.meshes import under_any_sharding

F = TypeVar("F", bound=Callable[..., Any])

LIBRARIES = ("tensorflow", "tensor_stream", "mindspore", "deepmd")

# The table ops compile and shard themselves, and the debugging ops must act on every call.
_RUN_AS_WRITTEN = ("tabulate", "debug")


class CatalogueEntry(NamedTuple):
    """One op of `gradlib.catalogue()`."""

    name: str
    """Its path below `gradlib`, such as `"array.gather"`."""
    function: Callable[..., Any]
    summary: str
    """The first line of its docstring."""
    covers: tuple[str, ...]
    """The ops of other libraries that it replaces, such as `"tensorflow:GatherV2"`."""


_ENTRIES: dict[str, CatalogueEntry] = {}


def op(*covers: str, checks_values: bool = False) -> Callable[[F], F]:
    """Enters a function in the catalogue, lets it take sharded arrays, and compiles it where that loses no check.

    Args:
        covers: the ops that it replaces, each as `"library:Name"`.
        checks_values: whether it looks at the values of floats, or of its only array.
    """
    for source in covers:
        if source.partition(":")[0] not in LIBRARIES:
            raise ValueError(f"a source name must be 'library:Name' with a library in {LIBRARIES}, but was {source!r}")

    def register(function: F) -> F:
        family = function.__module__.split(".")[1]
        name = f"{family}.{function.__name__}"
        if family not in _RUN_AS_WRITTEN:
            function = cast(F, compiled(under_any_sharding(function), checks_values=checks_values))
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        _ENTRIES[name] = CatalogueEntry(name, function, summary, covers)
        return function

    return register


def catalogue() -> dict[str, CatalogueEntry]:
    """Every op by name, with the TensorFlow, tensor_stream, MindSpore and DeePMD names that it covers.

    A `...Grad` or `...GradGrad` name is covered by its op's backward rule.

    >>> import gradlib
    >>> gradlib.catalogue()["array.gather"].covers
    (...'tensorflow:GatherV2'...)
    """
    for family in ("array", "compat", "debug", "math", "sparse", "tabulate"):
        importlib.import_module(f"gradlib.{family}")  # its ops enter themselves
    return dict(sorted(_ENTRIES.items()))
