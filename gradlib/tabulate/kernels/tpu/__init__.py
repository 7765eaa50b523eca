"""Pallas TPU kernels, in float32. Importing this package imports Pallas."""

from gradlib.tabulate.kernels.tpu.calls import contract, expand
from gradlib.tabulate.kernels.xla_sorted import deposit

__all__ = ["contract", "deposit", "expand"]
