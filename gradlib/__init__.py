"""Pure JAX ops with derivatives that are right at every order, and tabulated DeePMD potentials built on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradlib._core.catalogue import catalogue
    from gradlib._core.transforms import forward_mode, hvp

# Nothing is imported until it is used, so that the command line starts without JAX.
_LAZY = {
    "Table": "gradlib.tabulate.table",
    "catalogue": "gradlib._core.catalogue",
    "check_gradients": "gradlib._core.check_gradients",
    "derivative": "gradlib._core.derivative",
    "forward_mode": "gradlib._core.transforms",
    "hvp": "gradlib._core.transforms",
}

__all__ = ["catalogue", "forward_mode", "hvp"]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in ("array", "atomistic", "compat", "debug", "math", "sparse", "tabulate"):
        return importlib.import_module(f"gradlib.{name}")
    raise AttributeError(f"module 'gradlib' has no attribute {name!r}")
