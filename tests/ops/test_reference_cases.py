"""Values and gradients recorded from TensorFlow and from DeePMD-kit's kernels, with wrong gradients corrected."""

import json

import jax
import numpy as np
import pytest

import gradlib
from tests.quick import quick_jit

TOLERANCE = {"float64": (1e-9, 1e-11), "complex128": (1e-9, 1e-11), "float32": (1e-5, 1e-5)}
CASES_PER_PROGRAM = 12


def decode(entry):
    if "data" not in entry:
        return entry
    read = {"f": float, "c": lambda pair: complex(*pair)}.get(np.dtype(entry["dtype"]).kind, lambda x: x)
    return np.array([read(x) for x in entry["data"]], entry["dtype"]).reshape(entry["shape"])


def run(case):
    family, name = case["function"].split(".")
    function = getattr(getattr(gradlib, family), name)

    def call(*moving):
        given = dict(zip(case["wrt"], moving))
        result = function(*(given.get(i, x) for i, x in enumerate(case["args"])), **case["kwargs"])
        return list(result) if isinstance(result, tuple) else result

    if not case["wrt"]:
        return call(), []
    output, pull = jax.vjp(call, *(case["args"][i] for i in case["wrt"]))
    return output, list(pull(case["cotangent"]))


def run_traced(cases):
    """Runs `cases` as one program, whose arguments are all their arrays."""
    leaves, structure = jax.tree.flatten([{**case, "output": None, "grads": None} for case in cases])
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}

    def program(arrays):
        return [run(case) for case in structure.unflatten([arrays.get(i, leaf) for i, leaf in enumerate(leaves)])]

    return quick_jit(program)(arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "family", "count"),
    [("tensorflow", "array", 294), ("tensorflow", "math", 107), ("fusion", "tabulate", 32)],
)
def test_agrees_with_the_source(shared, source, family, count):
    cases = json.loads((shared / "reference" / f"{source}_cases.json").read_text(), object_hook=decode)
    cases = [case for case in cases if case["function"].startswith(f"{family}.")]
    assert len(cases) >= count
    for start in range(0, len(cases), CASES_PER_PROGRAM):
        batch = cases[start : start + CASES_PER_PROGRAM]
        for case, got in zip(batch, run_traced(batch), strict=True):
            want = case["output"], case["grads"]
            assert jax.tree.structure(got) == jax.tree.structure(want), case["id"]
            for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
                np.testing.assert_allclose(a, b, *TOLERANCE.get(b.dtype.name, (0, 0)), err_msg=case["id"], strict=True)
