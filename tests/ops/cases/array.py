import jax
import numpy as np

from gradlib import array
from tests.ops.case import ALL, REAL, Call, Case, Diff, Held


def nothing(*shape):
    return Held(np.zeros(shape, np.int32))


def case(name, *calls, dtypes=ALL, **options):
    return Case(f"array.{name}", calls, dtypes=dtypes, **options)


def straight_through(x, *args, **kwargs):
    constant = jax.lax.stop_gradient(x)
    return x - constant + array.quantize_and_dequantize(constant, *args, **kwargs)


STATIC = "takes only static arguments"
ONES = [1, 1, 1, 1]
FLOATS, NO_FLOATS = Held([[0.5, -1.5, 2.0]]), Held(np.zeros((0, 2)))
INPUTS = Held([[-1.5, 0.25], [0.5, 1.75]])
ROWS = Held([[2], [0], [2], [-1], [3]])  # a duplicate, and one beyond each end
SCATTERS = Call(Diff(3, 2), ROWS, Diff(5, 2), "IGNORE"), Call(Diff(0, 2), Held([[0]]), Diff(1, 2), "IGNORE")

CASES = [
    case("stack", Call([Diff(3), Diff(3)], axis=-1), Call([Diff(0)])),
    case("unstack", Call(Diff(3, 2), axis=-1), Call(Diff(2, 0))),
    case("concat", Call([Diff(2, 1), Diff(2, 0), Diff(2, 2)], -1)),
    case("concat_offset", Call(-1, [[2, 3], [2, 0]]), never_empty=STATIC),
    case("split", Call(Diff(2, 3), [1, -1], axis=-1), Call(Diff(0), 2)),
    case("slice", Call(Diff(3, 3), [1, 0], [-1, 2]), Call(Diff(0, 2), [0, 1], [0, 1])),
    case("strided_slice", Call(Diff(2, 4), [1, -1], [0, 0], [1, -2], shrink_axis_mask=1), Call(Diff(0), [0], [1])),
    case("strided_slice_grad", Call([4], [-1], [0], [-2], Diff(2)), Call([2], [1], [1], None, Diff(0))),
    case(
        "tensor_strided_slice_update",
        Call(Diff(4, 2), [-1], [0], [-2], Diff(2)),
        Call(Diff(4), [1], [3], [1], Diff(2)),
        Call(Diff(0), [0], [1], [1], Diff()),
    ),
    case("diag", Call(Diff(2, 1)), Call(Diff(0))),
    case("diag_part", Call(Diff(2, 1, 2, 1)), Call(Diff(0, 0))),
    case("matrix_diag", Call(Diff(2, 2), (0, 1), padding_value=Diff()), Call(Diff(2, 0), 1, padding_value=Diff())),
    case("matrix_diag_part", Call(Diff(2, 3), (-1, 1), Diff()), Call(Diff(0, 2))),
    case("matrix_set_diag", Call(Diff(3, 2), Diff(2, 2), (0, 1)), Call(Diff(2, 0), Diff(0))),
    case("matrix_band_part", Call(Diff(3, 3), 1, 0), Call(Diff(0, 2), -1, 1)),
    case(
        "gather",
        Call(Diff(2, 3), Held([[2, 2], [1, 0]]), -1, 1),
        Call(Diff(0, 2), Held([0]), bad_indices_policy="IGNORE"),
    ),
    case("gather_nd", Call(Diff(3, 2), ROWS, 0, "IGNORE"), Call(Diff(2), nothing(2, 0))),
    case("scatter_nd", Call(ROWS, Diff(5, 2), [3, 2], "IGNORE"), Call(nothing(0, 1), Diff(0), [2])),
    case("tensor_scatter_update", *SCATTERS),
    case("tensor_scatter_add", *SCATTERS),
    case("tensor_scatter_sub", *SCATTERS),
    case("tensor_scatter_max", *SCATTERS, dtypes=REAL),
    case("tensor_scatter_min", *SCATTERS, dtypes=REAL),
    case("identity", Call(Diff(3)), Call(Diff(0))),
    case("identity_n", Call([Diff(3), Held([1]), Diff(0)])),
    case("stop_gradient", Call(FLOATS), Call(NO_FLOATS), dtypes=REAL),
    case("reshape", Call(Diff(2, 3), [3, -1]), Call(Diff(0, 2), [2, 0])),
    case("expand_dims", Call(Diff(3), -1), Call(Diff(0), 0)),
    case("squeeze", Call(Diff(1, 3, 1), [-1]), Call(Diff(1, 0))),
    case("transpose", Call(Diff(2, 1, 3), [-1, 0, 1], conjugate=True), Call(Diff(0, 2))),
    case("tile", Call(Diff(2, 2), [2, 3]), Call(Diff(2, 2), [6, 3]), Call(Diff(0, 2), [2, 0])),
    case("broadcast_to", Call(Diff(2, 1), [2, 2, 3]), Call(Diff(1, 0), [0, 0])),
    case("fill", Call([2, 3], Diff()), Call([0], Diff()), never_empty="takes a scalar"),
    case("reverse", Call(Diff(2, 3), [-1]), Call(Diff(0), [0])),
    case("reverse_sequence", Call(Diff(3, 2), Held([2, 3]), 0, -1), Call(Diff(1, 0), Held([0]), 1)),
    case(
        "pad",
        Call(Diff(2, 2), [[1, 0], [1, 2]], constant_values=Diff()),
        Call(Diff(0), [[1, 1]], constant_values=Diff()),
    ),
    case("pad", Call(Diff(3), [[2, 1]], "REFLECT")),
    case("mirror_pad_grad", Call(Diff(5), [[2, 1]], "SYMMETRIC"), Call(Diff(0), [[0, 0]], "REFLECT")),
    case("space_to_batch", Call(Diff(2, 3), [2], [[1, 0]]), Call(Diff(0, 2), [2], [[0, 0]])),
    case("batch_to_space", Call(Diff(4, 2), [2], [[1, 0]]), Call(Diff(0, 2), [2], [[0, 0]])),
    case("space_to_depth", Call(Diff(1, 2, 2, 4), 2, "NCHW"), Call(Diff(0, 2, 2, 1), 2)),
    case("depth_to_space", Call(Diff(1, 1, 2, 4), 2), Call(Diff(1, 0, 1, 1), 2, "NCHW")),
    case(
        "extract_image_patches",
        Call(Diff(1, 2, 3, 1), [1, 2, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
        Call(Diff(0, 2, 2, 1), [1, 2, 1, 1], ONES, ONES, "VALID"),
    ),
    case(
        "extract_volume_patches",
        Call(Diff(1, 3, 1, 2, 1), [1, 2, 1, 1, 1], [1, 1, 1, 2, 1], "VALID"),
        Call(Diff(1, 0, 1, 1, 1), [1, 2, 1, 1, 1], [1, *ONES], "SAME"),
    ),
    case(
        "quantize_and_dequantize",
        Call(Diff(2, 2), Held([-1.0, -2.0]), Held([1.0, 2.0]), num_bits=3, range_given=True, axis=-1),
        Call(Diff(0), 0, 0),
        dtypes=REAL,
        reference=straight_through,
    ),
    case(
        "fake_quant_with_min_max_args_gradient",
        Call(Diff(2, 2), INPUTS, -1, 1),
        Call(Diff(0, 2), NO_FLOATS),
        dtypes=REAL,
    ),
    case(
        "fake_quant_with_min_max_vars_gradient",
        Call(Diff(2, 2), INPUTS, Held(-1.0), Held(1.0)),
        Call(Diff(0, 2), NO_FLOATS, -1, 1),
        dtypes=REAL,
    ),
    case(
        "fake_quant_with_min_max_vars_per_channel_gradient",
        Call(Diff(2, 2), INPUTS, Held([-1.0, 0.0]), Held([1.0, 1.0])),
        Call(Diff(0, 2), NO_FLOATS, [0, 0], [1, 1]),
        dtypes=REAL,
    ),
    case("one_hot", Call(Held([2, -1, 0]), 3, Diff(), Diff(), axis=-2), Call(nothing(0), 2, Diff())),
    case("constant", Call([1, 2], "int32", [2, 1]), Call([], shape=[0, 2]), never_empty=STATIC),
    *(
        case(name, Call(FLOATS), Call(NO_FLOATS), dtypes=REAL)
        for name in ("zeros_like", "ones_like", "shape", "rank", "size")
    ),
    case("shape_n", Call([FLOATS, NO_FLOATS]), dtypes=REAL),
    case("invert_permutation", Call(Held([2, 0, 1])), Call(nothing(0))),
    case("broadcast_gradient_args", Call([2, 1], [0]), never_empty=STATIC),
    case(
        "edit_distance",
        Call(Held([[1, 2, 3]]), Held([[2, 3]]), True, Held([2]), Held([2])),
        Call(nothing(1, 0), nothing(1, 0)),
    ),
]
