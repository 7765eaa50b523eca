"""TensorFlow's array ops, each with a hand-written gradient that is right at every order."""

from gradlib.array.blocks import batch_to_space, depth_to_space, space_to_batch, space_to_depth
from gradlib.array.copying import broadcast_to, fill, identity, identity_n, stop_gradient, tile
from gradlib.array.creating import constant, one_hot, ones_like, zeros_like
from gradlib.array.diagonals import diag, diag_part, matrix_band_part, matrix_diag, matrix_diag_part, matrix_set_diag
from gradlib.array.gathering import gather, gather_nd
from gradlib.array.joining import concat, concat_offset, split, stack, unstack
from gradlib.array.measuring import broadcast_gradient_args, rank, shape, shape_n, size
from gradlib.array.padding import mirror_pad_grad, pad
from gradlib.array.patches import extract_image_patches, extract_volume_patches
from gradlib.array.quantization import (
    fake_quant_with_min_max_args_gradient,
    fake_quant_with_min_max_vars_gradient,
    fake_quant_with_min_max_vars_per_channel_gradient,
    quantize_and_dequantize,
)
from gradlib.array.reordering import expand_dims, reshape, reverse, reverse_sequence, squeeze, transpose
from gradlib.array.scattering import (
    scatter_nd,
    tensor_scatter_add,
    tensor_scatter_max,
    tensor_scatter_min,
    tensor_scatter_sub,
    tensor_scatter_update,
)
from gradlib.array.sequences import edit_distance, invert_permutation
from gradlib.array.slicing import slice, strided_slice, strided_slice_grad, tensor_strided_slice_update

__all__ = [
    "batch_to_space",
    "broadcast_gradient_args",
    "broadcast_to",
    "concat",
    "concat_offset",
    "constant",
    "depth_to_space",
    "diag",
    "diag_part",
    "edit_distance",
    "expand_dims",
    "extract_image_patches",
    "extract_volume_patches",
    "fake_quant_with_min_max_args_gradient",
    "fake_quant_with_min_max_vars_gradient",
    "fake_quant_with_min_max_vars_per_channel_gradient",
    "fill",
    "gather",
    "gather_nd",
    "identity",
    "identity_n",
    "invert_permutation",
    "matrix_band_part",
    "matrix_diag",
    "matrix_diag_part",
    "matrix_set_diag",
    "mirror_pad_grad",
    "one_hot",
    "ones_like",
    "pad",
    "quantize_and_dequantize",
    "rank",
    "reshape",
    "reverse",
    "reverse_sequence",
    "scatter_nd",
    "shape",
    "shape_n",
    "size",
    "slice",
    "space_to_batch",
    "space_to_depth",
    "split",
    "squeeze",
    "stack",
    "stop_gradient",
    "strided_slice",
    "strided_slice_grad",
    "tensor_scatter_add",
    "tensor_scatter_max",
    "tensor_scatter_min",
    "tensor_scatter_sub",
    "tensor_scatter_update",
    "tensor_strided_slice_update",
    "tile",
    "transpose",
    "unstack",
    "zeros_like",
]
