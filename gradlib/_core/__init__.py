"""What every op shares."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradlib._core.catalogue import op
    from gradlib._core.rules import apply

__all__ = ["apply", "op"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line can use `files` and `advice` without loading JAX."""
    if name not in __all__:
        raise AttributeError(f"module 'gradlib._core' has no attribute {name!r}")
    return getattr(importlib.import_module("gradlib._core." + ("catalogue" if name == "op" else "rules")), name)
