"""Fixed block-sparse attention: each query sees its own block, and one stripe of every block."""

from gradlib.sparse.attention import fixed_sparse_attention
from gradlib.sparse.matmuls import dsd_matmul, matmul_dds

__all__ = ["dsd_matmul", "fixed_sparse_attention", "matmul_dds"]
