"""Pure JAX ops with derivatives that are right at every order, and tabulated DeePMD potentials built on them."""

import importlib
from typing import Any

from gradlib._core.catalogue import catalogue
from gradlib._core.transforms import forward_mode, hvp

_LAZY = {
    "Table": "gradlib.tabulate.table",
    "check_gradients": "gradlib._core.check_gradients",
    "derivative": "gradlib._core.derivative",
}

__all__ = ["catalogue", "forward_mode", "hvp"]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in ("array", "atomistic", "compat", "debug", "math", "sparse", "tabulate"):
        return importlib.import_module(f"gradlib.{name}")
    raise AttributeError(f"module 'gradlib' has no attribute {name!r}")
