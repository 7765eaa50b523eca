"""MindSpore's layouts and signatures, for code that is being ported."""

from gradlib.compat.attention import dsd_matmul, fixed_sparse_attention, matmul_dds
from gradlib.compat.diagonal import matrix_diag, matrix_diag_part, matrix_set_diag

__all__ = [
    "dsd_matmul",
    "fixed_sparse_attention",
    "matmul_dds",
    "matrix_diag",
    "matrix_diag_part",
    "matrix_set_diag",
]
