"""What kind of device the code is for. Every choice between a CPU's formulation and an accelerator's asks here.

Each formulation is right on any device. Compiled functions remember the answer, so clear JAX's caches to change it.
"""

import jax


def platform() -> str:
    return jax.default_backend()


def is_accelerator() -> bool:
    """Whether few wide steps beat many that fit a cache."""
    return platform() != "cpu"


def is_accelerator_with_float64() -> bool:
    return platform() == "gpu"
