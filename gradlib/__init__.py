"""Pure JAX ops with derivatives that are right at every order, and tabulated DeePMD potentials built on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradlib import array, atomistic, compat, debug, math, sparse, tabulate
    from gradlib._core.catalogue import catalogue
    from gradlib._core.check_gradients import check_gradients
    from gradlib._core.custom import custom_op
    from gradlib._core.derivative import derivative
    from gradlib._core.implementations import use_implementation
    from gradlib._core.transforms import forward_mode, hvp
    from gradlib.tabulate.table import Table

__all__ = [
    "Table",
    "array",
    "atomistic",
    "catalogue",
    "check_gradients",
    "compat",
    "custom_op",
    "debug",
    "derivative",
    "forward_mode",
    "hvp",
    "math",
    "sparse",
    "tabulate",
    "use_implementation",
]

# Nothing is imported until it is used, so that the command line starts without JAX.
_HOMES = {
    "Table": "tabulate.table",
    "catalogue": "_core.catalogue",
    "check_gradients": "_core.check_gradients",
    "custom_op": "_core.custom",
    "derivative": "_core.derivative",
    "forward_mode": "_core.transforms",
    "hvp": "_core.transforms",
    "use_implementation": "_core.implementations",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("gradlib")
    if name not in __all__:
        raise AttributeError(f"module 'gradlib' has no attribute {name!r}")
    module = importlib.import_module(f"gradlib.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
