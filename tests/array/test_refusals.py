"""Bad arguments raise, and the message names the argument."""

import jax
import numpy as np
import pytest

from gradlib import array as a

V, M, IMAGE, ONES = np.ones(3), np.ones((2, 3)), np.ones((1, 4, 4, 2)), [1, 1, 1, 1]
SCATTERS = [getattr(a, f"tensor_scatter_{name}") for name in ("update", "add", "sub", "max", "min")]

BAD_VALUES = [
    (a.stack, ([],), "values must hold at least one"),
    (a.stack, (M,), "values must be a list"),
    (a.stack, ([V, M],), "one shape"),
    (a.stack, ([V], 2), "axis must lie"),
    (a.stack, ([[[1], [2, 3]]],), r"values\[0\] must be a rectangular"),
    (a.unstack, (M, 3), "num must be"),
    (a.unstack, (1.0,), "value must have rank 1"),
    (a.concat, ([V, M], 0), "same rank"),
    (a.concat, ([1.0, 2.0], 0), "same rank, 1 or more"),
    (a.concat, ([M, M.T], 0), "except along axis 0"),
    (a.concat_offset, (2, [[1, 2]]), "concat_dim must lie"),
    (a.concat_offset, (0, [[1, 2], [1, 3]]), "except along axis 0"),
    (a.split, (V, 2), "must divide"),
    (a.split, (V, 0), "1 or more"),
    (a.split, (V, 1.5), "must be an integer"),
    (a.split, (V, [1, 1]), "add up"),
    (a.split, (V, [4, -1]), "add up"),
    (a.split, (V, [-1, -1]), "at most one -1"),
    (a.split, (V, [1, 2], 0, 3), "num must be"),
    (a.slice, (V, [-1], [1]), r"begin\[0\] must be 0 or more"),
    (a.slice, (V, [2], [2]), "stay inside"),
    (a.slice, (V, [4], [-1]), "stay inside"),
    (a.slice, (M, [0], [1]), "begin must have 2 entries"),
    (a.strided_slice, (V, [0], [1], [0]), "strides must not hold 0"),
    (a.strided_slice, (V, [0], [1, 1]), "equally long"),
    (a.strided_slice, (V, [0, 0], [1, 1]), "at most the 1 axes"),
    (a.strided_slice, (M, [0, 0], [1, 1], None, 0, 0, 3), "ellipsis_mask"),
    (a.strided_slice, (V, [3], [4], [1], 0, 0, 0, 0, 1), r"begin must lie in \[-3, 3\)"),
    (a.strided_slice, (V, [1], [0], [-1], 0, 0, 0, 0, 1), "must be positive"),
    (a.strided_slice_grad, ([4], [0], [2], [1], V), "dy must have the shape"),
    (a.tensor_strided_slice_update, (V, [0], [2], [1], V), "value must broadcast"),
    (a.diag, (1.0,), "diagonal must have rank 1"),
    (a.diag_part, (M,), "halves"),
    (a.diag_part, (np.ones((2, 2, 2)),), "halves"),
    (a.matrix_diag, (V, (1, 0)), "low <= high"),
    (a.matrix_diag, (M, (-1, 1)), r"diagonal must have shape \[..., 3, L\]"),
    (a.matrix_diag, (V, 0, 2), "at least 3 and 3"),
    (a.matrix_diag, (V, 0, 4, 4), "one of them exactly"),
    (a.matrix_diag, (V, 0, -1, -1, V), "padding_value must be a scalar"),
    (a.matrix_diag, (V, 0, -1, -1, 0, "LEFT"), "align must be one of"),
    (a.matrix_diag_part, (V,), "input must have rank 2"),
    (a.matrix_diag_part, (M, 3), "k must lie"),
    (a.matrix_diag_part, (M, (-2, 0)), "k must lie"),
    (a.matrix_set_diag, (M, V), r"diagonal must have shape \(2,\)"),
    (a.matrix_band_part, (M, 3, 0), "num_lower"),
    (a.matrix_band_part, (M, 0, 4), "num_upper"),
    (a.gather, (M, [0], 2), "axis must lie"),
    (a.gather, (M, [[0], [0]], 0, 1), "must not come before"),
    (a.gather, (M, [[0], [0]], None, -1), "axis must be given"),
    (a.gather, (M, [0, 0], 1, 2), "batch_dims must lie"),
    (a.gather, (M, [[0]], 1, 1), "must share"),
    (a.gather_nd, (M, [0, 0, 0]), "depth at most 2"),
    (a.gather_nd, (M, 0), "indices must have shape"),
    (a.gather_nd, (M, [[0]], 1), "must share"),
    (a.gather_nd, (M, [0], 0, "SKIP"), "bad_indices_policy"),
    (a.scatter_nd, ([[0]], V, [3]), "updates must have shape"),
    (a.scatter_nd, ([[0, 0]], [1.0], [3]), "depth at most"),
    (a.scatter_nd, ([[0]], [1.0], [-3]), "0 or more"),
    *((op, (M, [[0]], 1.0), "updates must have shape") for op in SCATTERS),
    (a.reshape, (M, [4, -1]), "6 elements"),
    (a.reshape, (M, [-1, -1]), "at most one -1"),
    (a.reshape, (M, [0, -1]), "6 elements"),
    (a.reshape, (M, [-2, 3]), "-1 or more"),
    (a.expand_dims, (V, 2), "axis must lie"),
    (a.squeeze, (M, 0), "length 1"),
    (a.transpose, (M, [0, -2]), "at most once"),
    (a.transpose, (M, [0]), "perm must have 2 entries"),
    (a.transpose, (M, None, "yes"), "conjugate must be True or False"),
    (a.tile, (M, [2]), "multiples must have 2 entries"),
    (a.tile, (V, [-1]), "0 or more"),
    (a.broadcast_to, (M, [3]), "must broadcast"),
    (a.broadcast_to, (V, [1]), "must broadcast"),
    (a.fill, ([3], V), "value must be a scalar"),
    (a.reverse, (M, [1, -1]), "at most once"),
    (a.reverse, (M, [False, True]), "boolean mask"),
    (a.reverse_sequence, (M, [1, 1]), "seq_axis must be an integer"),
    (a.reverse_sequence, (M, [1, 1], 0), "must differ"),
    (a.reverse_sequence, (M, [1], 1), "seq_lengths must have shape"),
    (a.reverse_sequence, (M, [1, 4], 1), "held 4"),
    (a.reverse_sequence, (M, [-1, 1], 1), "held -1"),
    (a.pad, (M, [[1, 1]]), "2 pairs"),
    (a.pad, (V, [[1, 1, 1]]), "1 pairs"),
    (a.pad, (V, [[-1, 1]]), "0 or more"),
    (a.pad, (V, [[1, 1]], "wrap"), "mode must be one of"),
    (a.pad, (V, [[1, 1]], "constant", V), "constant_values must be a scalar"),
    (a.pad, (V, [[3, 0]], "REFLECT"), r"at most \[2\]"),
    (a.pad, (V, [[0, 4]], "SYMMETRIC"), r"at most \[3\]"),
    (a.mirror_pad_grad, (V, [[1, 0]], "CONSTANT"), "mode must be one of"),
    (a.mirror_pad_grad, (V, [[2, 2]], "REFLECT"), "fit inside"),
    (a.mirror_pad_grad, (V, [[1, 1]], "REFLECT"), r"at most \[0\]"),
    (a.space_to_batch, (M, [2], [[0, 0]]), "must divide"),
    (a.space_to_batch, (M, 2, [[0, 0], [0, 0]]), "2 spatial axes"),
    (a.batch_to_space, (M, [3], [[0, 0]]), "divide the batch"),
    (a.batch_to_space, (M, [2], [[4, 3]]), "crops must fit"),
    (a.space_to_depth, (IMAGE, 1), "2 or more"),
    (a.space_to_depth, (IMAGE, 3), "must divide"),
    (a.space_to_depth, (M, 2), "4 axes"),
    (a.depth_to_space, (IMAGE, 2), "2 channels"),
    (a.depth_to_space, (IMAGE, 2, "NCHW_VECT_C"), "data_format"),
    (a.extract_image_patches, (M, ONES, ONES, ONES, "SAME"), "images must have rank 4"),
    (a.extract_image_patches, (IMAGE, [2, 1, 1, 1], ONES, ONES, "SAME"), "sizes must start and end with 1"),
    (a.extract_image_patches, (IMAGE, ONES, [1, 0, 1, 1], ONES, "SAME"), "1 or more"),
    (a.extract_image_patches, (IMAGE, ONES, ONES, ONES, "FULL"), "padding must be one of"),
    (a.extract_volume_patches, (IMAGE[None], ONES, ONES, "SAME"), "ksizes must have 5 entries"),
    (a.quantize_and_dequantize, (V, 0, 1, True, 0), "num_bits"),
    (a.quantize_and_dequantize, (V, 1, 0, True, 8, True), "input_min must not be above"),
    (a.quantize_and_dequantize, (V, V, V), r"input_min must have shape \(\)"),
    (a.quantize_and_dequantize, (V, 0, 1, True, 8, True, "UP"), "round_mode"),
    (a.fake_quant_with_min_max_args_gradient, (V, M), "shape of inputs"),
    (a.fake_quant_with_min_max_args_gradient, (V, V, 1, 1), "min must be below max"),
    (a.fake_quant_with_min_max_vars_gradient, (V, V, 0, 1, 17), "num_bits"),
    (a.fake_quant_with_min_max_vars_per_channel_gradient, (V, V, 0, 1), r"min must have shape \(3,\)"),
    (a.one_hot, ([0], -1), "depth"),
    (a.one_hot, ([0], 3, V), "on_value must be a scalar"),
    (a.constant, ([1, 2], None, [3]), "2 elements"),
    (a.shape, (V, "float32"), "out_type"),
    (a.invert_permutation, ([0, 0],), "lacked 1"),
    (a.invert_permutation, ([-1, 0],), "lacked 1"),
    (a.invert_permutation, ([[0]],), "vector"),
    (a.broadcast_gradient_args, ([2], [3]), "broadcast together"),
    (a.edit_distance, ([[1]], [1]), "all axes but the last"),
    (a.edit_distance, ([1], [1], True, 2), "hypothesis_lengths must lie"),
]

BAD_TYPES = [
    (a.gather, (V, [0.0]), "indices must hold integers"),
    (a.gather, (V, [True]), "indices must hold integers"),
    (a.identity, ("text",), "input must hold numbers"),
    (a.identity, (None,), "input must hold numbers"),
    (a.pad, (np.arange(3), [[1, 1]], "CONSTANT", 0.5), "constant_values must fit the dtype int64"),
    (a.pad, (np.uint8([1]), [[1, 1]], "CONSTANT", -1), "held -1"),
    (a.tensor_scatter_update, (np.int8([1]), [[0]], jax.device_put(np.array([300]))), "held 300"),
    (a.tensor_scatter_add, (V, [[0]], [1j]), "updates must fit the dtype float64"),
    (a.tensor_scatter_sub, (V > 0, [[0]], [True]), "bool"),
    (a.tensor_scatter_max, (V * 1j, [[0]], [1]), "real numbers"),
    (a.quantize_and_dequantize, (np.arange(3), 0, 1), "real floats"),
    (a.constant, (2.5, "int32"), "held 2.5"),
    (a.zeros_like, (V, "flaot"), "dtype must be a numeric dtype"),
]

TRACED_STATICS = {
    "axis": lambda n: a.concat([V], n),
    "multiples": lambda n: a.tile(V, [n]),
    "shape": lambda n: a.reshape(V, n[None]),
    "paddings": lambda n: a.pad(V, [[n, 0]]),
    "mode": lambda n: a.pad(V, [[0, 0]], n),
    "k": lambda n: a.matrix_diag(V, n),
    "begin_mask": lambda n: a.strided_slice(V, [0], [1], begin_mask=n),
    "num_or_size_splits": lambda n: a.split(V, n),
    "block_shape": lambda n: a.space_to_batch(IMAGE, n, [[0, 0], [0, 0]]),
    "conjugate": lambda n: a.transpose(V, conjugate=n),
    "depth": lambda n: a.one_hot([0], n),
    "value": lambda n: a.constant(n),
    "min": lambda n: a.fake_quant_with_min_max_args_gradient(V, V, min=n),
}


def name_of(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize(("op", "args", "message"), BAD_VALUES, ids=name_of)
def test_bad_values(op, args, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: op(*args))


@pytest.mark.parametrize(("op", "args", "message"), BAD_TYPES, ids=name_of)
def test_bad_types(op, args, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(lambda: op(*args))


@pytest.mark.parametrize("name", TRACED_STATICS)
def test_a_tracer_in_a_static_place(name):
    with pytest.raises(TypeError, match=f"{name} must be a static"):
        jax.eval_shape(TRACED_STATICS[name], 1)


@pytest.mark.parametrize("bad", [-1, 3, 2**32])
@pytest.mark.parametrize("wrap", [list, np.array, jax.device_put], ids=["list", "numpy", "jax"])
def test_a_concrete_index_out_of_range_raises_even_inside_a_trace(bad, wrap):
    indices = wrap(np.array([[0], [bad]]).tolist() if wrap is list else np.array([[0], [bad]]))
    calls = [lambda x: a.gather(x, indices), lambda x: a.scatter_nd(indices, x[:2], [3])]
    for policy in ("", "DEFAULT", "ERROR"):
        calls.append(lambda x, policy=policy: a.gather_nd(x, indices, 0, policy))
    calls += [lambda x, op=op: op(x, indices, x[:2]) for op in SCATTERS]
    for call in calls:
        with pytest.raises(IndexError, match=rf"indices\[1, 0\] must lie in \[0, 3\), but was {bad}"):
            jax.eval_shape(call, V)
