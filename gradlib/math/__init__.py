"""Arithmetic, elementwise functions, selection, reductions and the matrix product: the ops of tensor_stream.

Arguments broadcast and promote as in `jax.numpy`, and a Python scalar takes the dtype of the array beside it. Each
gradient has the shape and dtype of its argument. At a kink the choice is TensorFlow's, at every order.
"""

from gradlib.array import identity, pad, stop_gradient
from gradlib.math._arithmetic import add, div, mul, sub
from gradlib.math._matmul import matmul
from gradlib.math._power import pow
from gradlib.math._reductions import reduce_mean, reduce_sum
from gradlib.math._selection import cond, maximum, where
from gradlib.math._unary import abs, cos, exp, log, negate, sin, sqrt, square, tan, tanh

__all__ = [
    "abs",
    "add",
    "cond",
    "cos",
    "div",
    "exp",
    "identity",
    "log",
    "matmul",
    "maximum",
    "mul",
    "negate",
    "pad",
    "pow",
    "reduce_mean",
    "reduce_sum",
    "sin",
    "sqrt",
    "square",
    "stop_gradient",
    "sub",
    "tan",
    "tanh",
    "where",
]
