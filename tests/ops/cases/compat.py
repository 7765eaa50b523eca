import numpy as np

from tests.ops.case import ALL, Call, Case, Diff, Held


def tiles(*counts):
    return Diff(*counts, 16, 16, low=-0.5, high=0.5)


def held(*shape):
    return Held(np.arange(np.prod(shape)).reshape(shape) % 5 / 2 - 0.5)


def tokens(length):
    return Diff(1, length, 2, low=-1.0, high=1.0)


PADDED = np.broadcast_to(np.arange(64) < 50, (1, 64, 64)).astype(float)

CASES = [
    Case(
        "compat.matmul_dds",
        [
            Call(tiles(1, 4), tiles(1, 4), held(4, 4, 16, 16), held(1, 4, 16, 16), bs=1, heads=1),
            Call(tiles(1, 0), tiles(1, 0), None, None, bs=1, heads=1),
        ],
    ),
    Case(
        "compat.dsd_matmul",
        [
            Call(tiles(1, 1, 1, 4, 4), tiles(1, 1, 1, 1, 4), tiles(4, 1)),
            Call(tiles(1, 1, 0, 4, 4), tiles(1, 1, 0, 0, 4), tiles(0, 1)),
        ],
    ),
    Case(
        "compat.fixed_sparse_attention",
        [
            Call(tokens(64), tokens(64), tokens(64), Held(PADDED), num_heads=1),
            Call(tokens(0), tokens(0), tokens(0), held(1, 0, 0), num_heads=2),
        ],
    ),
    Case("compat.matrix_diag", [Call(Diff(2, 3)), Call(Diff(3), held(2, 3, 3)), Call(Diff(2, 0))], dtypes=ALL),
    Case("compat.matrix_diag_part", [Call(Diff(2, 3, 2)), Call(Diff(2, 3), held(2, 3)), Call(Diff(0, 2))], dtypes=ALL),
    Case(
        "compat.matrix_set_diag",
        [Call(Diff(2, 2, 3), Diff(2, 2)), Call(Diff(3, 2), Diff(2), held(3, 2)), Call(Diff(0, 2), Diff(0))],
        dtypes=ALL,
    ),
]
