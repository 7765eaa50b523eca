from tests.ops.case import ALL, Call, Case, Diff, Held


def unary(name, keeps_dtype=True, **domain):
    return Case(f"math.{name}", [Call(Diff(2, 3, **domain)), Call(Diff(0, 2))], dtypes=ALL, keeps_dtype=keeps_dtype)


def binary(name, x=None, y=None, **options):
    x, y = x or {}, y or {}
    calls = [Call(Diff(2, 1, **x), Diff(3, **y)), Call(Diff(0, 2, **x), Diff(**y)), Call(Diff(2, **x), 3)]
    return Case(f"math.{name}", calls, **({"dtypes": ALL} | options))


def reduction(name):
    calls = [
        Call(Diff(2, 3, 2), axis=[0, -1]),
        Call(Diff(2, 3), axis=-1, keepdims=True),
        Call(Diff(2), axis=[]),
        Call(Diff(2, 2)),
        Call(Diff(0, 3), axis=1),
    ]
    return Case(f"math.{name}", calls, dtypes=ALL)


def with_closures(cond, pred, x, y):
    return cond(pred, lambda: x * y, lambda: x - y)


POSITIVE = {"low": 0.5, "high": 2.0}

CASES = [
    *map(unary, ["negate", "square", "exp", "sin", "cos", "tanh"]),
    unary("abs", keeps_dtype=False),
    unary("tan", low=-1.0, high=1.0),
    unary("log", **POSITIVE),
    unary("sqrt", **POSITIVE),
    *map(binary, ["add", "sub", "mul"]),
    binary("div", y=POSITIVE),
    binary("pow", x=POSITIVE),
    binary("maximum", dtypes=("float32", "bfloat16")),
    Case(
        "math.where",
        [Call(Held([[True], [False]]), Diff(3), Diff(2, 3)), Call(Held([True, False]), Diff(0, 2), Diff())],
        dtypes=ALL,
    ),
    Case("math.cond", [Call(Held(False), Diff(3), Diff(3)), Call(Held(True), Diff(0), Diff(0))], dtypes=ALL),
    Case(
        "math.cond",
        [Call(Held(True), Diff(3), Diff(3))],
        adapter=with_closures,
        reference=lambda pred, x, y: pred * (x * y) + ~pred * (x - y),
    ),
    reduction("reduce_sum"),
    reduction("reduce_mean"),
    Case(
        "math.matmul",
        [
            Call(Diff(2, 1, 3, 2), Diff(2, 3, 2), transpose_a=True),
            Call(Diff(2, 3), Diff(2, 4, 3), transpose_b=True),
            Call(Diff(2, 0), Diff(0, 3)),
            Call(Diff(0, 2, 2), Diff(1, 2, 2)),
        ],
        dtypes=ALL,
    ),
]
