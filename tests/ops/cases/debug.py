import numpy as np

from tests.ops.case import ALL, Call, Case, Diff, Held


def summary(name, shape, empty=None, **options):
    calls = [Call("tag", Held(np.ones(shape))), Call("tag", Held(np.ones(empty or shape)), step=Held(3))]
    return Case(f"debug.{name}", calls, keeps_dtype=False, **options)


CASES = [
    Case(
        "debug.check_numerics",
        [Call(Diff(2, 3), "checked"), Call(Diff(0), "checked")],
        dtypes=ALL,
        reference=lambda tensor, message: tensor,
    ),
    Case("debug.prevent_gradient", [Call(Diff(3), "no"), Call(Diff(0))], dtypes=ALL, backward_raises=LookupError),
    Case(
        "debug.print",
        [Call(Diff(3), [Held([1.0, 2.0])], "values:"), Call(Diff(0))],
        dtypes=ALL,
        reference=lambda input, data=(), message="": input,
    ),
    Case(
        "debug.insert_gradient_of",
        [Call(lambda g, one: g * one, Diff(3), Held(1)), Call(lambda g: None, {"a": Diff(0), "b": Diff(2)})],
        dtypes=ALL,
        reference=lambda f, x, *args: x,
        is_hook=True,
    ),
    summary("scalar_summary", (1,), never_empty="takes one element"),
    summary("tensor_summary", (2, 3), empty=(0, 3)),
    summary("histogram_summary", (5,), empty=(0,)),
    summary("image_summary", (2, 1, 2, 2), never_empty="refuses an empty batch"),
]
