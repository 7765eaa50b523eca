import numpy as np

from gradlib import Table
from tests.ops.case import Call, Case, Diff, Held

INFO = Held([-1, 1, 3, 1, 2, -1])
ANGULAR_INFO = Held([-1, 1, 3, 2, 2, -1])


def with_table(op, rows, *args, **kwargs):
    return op(Table.from_deepmd(rows, np.asarray(INFO.values)), *args, **kwargs)


def tabulated(name, *calls, **options):
    # tests/tabulate checks third derivatives against a plain evaluation. Here the oracle would be the same primitives.
    return Case(f"tabulate.{name}", calls, dtypes=("float32",), order=1, **options)


CASES = [
    tabulated("lookup", Call(Diff(3, 6), Diff(2), order=1), Call(Diff(3, 6), Diff(0)), adapter=with_table),
    tabulated(
        "contract",
        Call(Diff(3, 6), Diff(2), Diff(2, 2)),
        Call(Diff(3, 6), Diff(0), Diff(0, 2)),
        adapter=with_table,
    ),
    *(
        tabulated(f"tabulate_fusion_{name}", *(Call(Diff(3, 6), info, *operands(n)) for n in (1, 0)))
        for name, info, operands in [
            ("se_a", INFO, lambda n: (Diff(n, 2), Diff(n, 2, 2))),
            ("se_atten", INFO, lambda n: (Diff(n, 2), Diff(n, 2, 2), Diff(n, 2))),
            ("se_t", ANGULAR_INFO, lambda n: (Diff(n, 2), Diff(n, 1, 2))),
            ("se_t_tebd", ANGULAR_INFO, lambda n: (Diff(n, 2), Diff(n, 1, 2))),
            ("se_r", INFO, lambda n: (Diff(n, 2),)),
        ]
    ),
]
