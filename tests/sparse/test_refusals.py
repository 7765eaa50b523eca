import jax
import numpy as np
import pytest

from gradlib.sparse import dsd_matmul, fixed_sparse_attention, matmul_dds

X = np.zeros((2, 3, 8, 4), np.float32)
ARGUMENTS = {
    matmul_dds: {"q": X, "k": X},
    dsd_matmul: {"local_prob": X, "global_prob": X, "v": X},
    fixed_sparse_attention: {"q": X, "k": X, "v": X},
}


def call(function, **changes):
    return function(**{**ARGUMENTS[function], "block_size": 4, "num_patterns": 2, **changes})


@pytest.mark.parametrize("function", ARGUMENTS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": 3}, "block_size must divide the sequence length, 8, but was 3"),
        ({"block_size": 0}, "block_size must be 1 or more"),
        ({"block_size": 4.0}, "block_size must be an integer"),
        ({"num_patterns": 0}, "num_patterns must be 1 or more"),
        ({"num_patterns": 5}, "num_patterns must be at most block_size"),
        ({"global_width": 0}, "global_width must be 1 or more"),
        ({"global_width": 3}, r"at most block_size, 4, but was 2 \* 3"),
    ],
)
def test_wrong_sizes(function, changes, message):
    with pytest.raises(ValueError, match=message):
        call(function, **changes)


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (matmul_dds, {"q": X[0]}, ValueError, "q must have 4 axes"),
        (matmul_dds, {"k": X[:1]}, ValueError, "k must have shape"),
        (matmul_dds, {"k": X.astype("float16")}, TypeError, "one floating dtype, but were float32, float16"),
        (matmul_dds, {"q": X.astype(int), "k": X.astype(int)}, TypeError, "one floating dtype"),
        (matmul_dds, {"q": X + 0j, "k": X + 0j}, TypeError, "one floating dtype"),
        (matmul_dds, {"local_mask": np.zeros(4, int)}, TypeError, "local_mask must be boolean or floating"),
        (matmul_dds, {"global_mask": np.zeros(5)}, ValueError, "global_mask must broadcast"),
        (matmul_dds, {"local_mask": X[None]}, ValueError, "local_mask must broadcast"),
        (matmul_dds, {"scale": np.nan}, ValueError, "scale must be a finite number"),
        (matmul_dds, {"scale": "1"}, ValueError, "scale must be a finite number"),
        (dsd_matmul, {"local_prob": X[..., :3]}, ValueError, "local_prob must have shape"),
        (dsd_matmul, {"global_prob": X[:, :1]}, ValueError, "global_prob must have shape"),
        (dsd_matmul, {"v": X.astype(float)}, TypeError, "one floating dtype"),
        (fixed_sparse_attention, {"k": X[..., :3]}, ValueError, "k must have shape"),
        (fixed_sparse_attention, {"v": X[:, :, :4]}, ValueError, "v must have shape"),
        (fixed_sparse_attention, {"mask": np.ones((2, 8))}, TypeError, "mask must be boolean"),
        (fixed_sparse_attention, {"mask": np.ones((8, 8), bool)}, ValueError, "mask must have shape"),
        (fixed_sparse_attention, {"mask": np.ones((3, 8, 8), bool)}, ValueError, "mask must have shape"),
        (fixed_sparse_attention, {"mask": np.ones((2, 2, 8, 8), bool)}, ValueError, "mask must have shape"),
        (fixed_sparse_attention, {"causal": "no"}, ValueError, "causal must be one of"),
    ],
)
def test_wrong_arguments(function, changes, error, message):
    with pytest.raises(error, match=message):
        call(function, **changes)


@pytest.mark.parametrize("keyword", ["block_size", "scale", "causal"])
def test_keywords_are_static(keyword):
    with pytest.raises(TypeError, match=f"{keyword} must be a static"):
        jax.jit(lambda value: call(fixed_sparse_attention, **{keyword: value}))(4)
