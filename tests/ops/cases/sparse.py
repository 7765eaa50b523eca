import numpy as np

from tests.ops.case import Call, Case, Diff, Held

SIZES = {"block_size": 2, "num_patterns": 2}
VALID_KEYS = [[False, True, True, True]]  # the first query is left with nothing to attend to
BIAS = [[0.5, -np.inf], [0.0, 1.0], [-np.inf, -np.inf], [-1.0, 0.25]]
OPEN = [[True, False], [True, True], [False, False], [False, True]]


def heads(length, depth):
    return Diff(1, 2, length, depth, low=-1.0, high=1.0)


CASES = [
    Case(
        "sparse.matmul_dds",
        [
            Call(heads(4, 2), heads(4, 2), Held(BIAS), Held(OPEN), scale=0.5, **SIZES),
            Call(heads(0, 2), heads(0, 2), **SIZES),
        ],
    ),
    Case(
        "sparse.dsd_matmul",
        [Call(heads(4, 2), heads(4, 2), heads(4, 3), **SIZES), Call(heads(0, 2), heads(0, 0), heads(0, 3), **SIZES)],
    ),
    Case(
        "sparse.fixed_sparse_attention",
        [
            Call(heads(4, 2), heads(4, 2), heads(4, 3), Held(VALID_KEYS), **SIZES),
            Call(heads(0, 2), heads(0, 2), heads(0, 3), causal=False, **SIZES),
        ],
    ),
]
