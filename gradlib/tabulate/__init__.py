"""Tables of functions of one variable, and the fused ops that evaluate them."""

from gradlib.tabulate.deepmd_ops import (
    tabulate_fusion_se_a,
    tabulate_fusion_se_atten,
    tabulate_fusion_se_r,
    tabulate_fusion_se_t,
    tabulate_fusion_se_t_tebd,
)
from gradlib.tabulate.kernels.dispatch import default_implementation
from gradlib.tabulate.ops import contract, lookup
from gradlib.tabulate.record import TableError
from gradlib.tabulate.segments import segment_contract
from gradlib.tabulate.table import Table

__all__ = [
    "Table",
    "TableError",
    "contract",
    "default_implementation",
    "lookup",
    "segment_contract",
    "tabulate_fusion_se_a",
    "tabulate_fusion_se_atten",
    "tabulate_fusion_se_r",
    "tabulate_fusion_se_t",
    "tabulate_fusion_se_t_tebd",
]
