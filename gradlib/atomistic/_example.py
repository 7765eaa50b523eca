"""The model that ships with the package."""

from importlib import resources

import jax
from jax.typing import DTypeLike

from gradlib.atomistic._model.reading import load
from gradlib.atomistic._potential import Potential


def demo_model(dtype: DTypeLike | None = None) -> Potential:
    """A small se_e2_a model of copper, on its networks, for trying things out without a download.

    It was trained on ASE's EMT: on strained and shaken fcc crystals near a = 3.59 Å, some with a vacancy or a surface.
    It is no model for research.

    Args:
        dtype: float32 or float64. The default is JAX's default float.
    """
    with resources.as_file(resources.files("gradlib") / "data" / "copper.dp") as path:
        return load(path, jax.dtypes.canonicalize_dtype(float) if dtype is None else dtype)
