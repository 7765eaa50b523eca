"""Checks, printing, gradient hooks and TensorBoard summaries that work inside `jit`, `grad`, `vmap` and `scan`."""

from gradlib.debug._hooks import insert_gradient_of, prevent_gradient
from gradlib.debug._numerics import check_numerics
from gradlib.debug._printing import print
from gradlib.debug._summaries import histogram_summary, image_summary, scalar_summary, tensor_summary
from gradlib.debug._writer import SummaryWriter

__all__ = [
    "SummaryWriter",
    "check_numerics",
    "histogram_summary",
    "image_summary",
    "insert_gradient_of",
    "prevent_gradient",
    "print",
    "scalar_summary",
    "tensor_summary",
]
