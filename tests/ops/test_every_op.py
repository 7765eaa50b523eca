"""The same checks for every op in the catalogue. tests/ops/case.py says how to add one."""

import gc
import importlib
import inspect
import os
import pkgutil

import numpy as np
import pytest
from jax.tree import leaves

import gradlib
from tests.ops import cases
from tests.ops.case import Diff, Held
from tests.ops.checks import (
    check_case,
    check_for_nan_on_the_way,
    check_strictly,
    check_with_a_sharded_batch,
    trace_with_a_sharded_batch,
)

CATALOGUE = gradlib.catalogue()
CASES = [
    case
    for family in pkgutil.iter_modules(cases.__path__)
    for case in importlib.import_module(f"{cases.__name__}.{family.name}").CASES
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_op(case):
    check_case(case, CATALOGUE[case.op].function)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_op_under_strict_settings(case):
    gc.freeze()  # the leak checker collects garbage after every trace
    try:
        check_strictly(case, CATALOGUE[case.op].function)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_op_traces_with_a_sharded_batch(case):
    trace_with_a_sharded_batch(case, CATALOGUE[case.op].function)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_op_with_a_sharded_batch(case):
    check_with_a_sharded_batch(case, CATALOGUE[case.op].function)


@pytest.mark.skipif(not os.environ.get("GRADLIB_ALL_MODELS"), reason="slow to compile; set GRADLIB_ALL_MODELS=1")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_op_under_debug_nans(case):
    check_for_nan_on_the_way(case, CATALOGUE[case.op].function)


@pytest.mark.parametrize("name", CATALOGUE)
def test_cases_cover(name):
    own = [case for case in CASES if case.op == name]
    assert own, f"{name} has no case in tests/ops/cases"

    calls = [call for case in own for call in case.calls]
    shapes = [x.shape for call in calls for x in leaves((call.args, call.kwargs)) if isinstance(x, Diff | Held)]
    assert any(0 in shape for shape in shapes) or any(case.never_empty for case in own), "no call has an empty array"

    signature = inspect.signature(CATALOGUE[name].function)
    if "axis" in signature.parameters:
        axes = [signature.bind_partial(*call.args, **call.kwargs).arguments.get("axis") for call in calls]
        assert np.less(leaves(axes), 0).any(), "no call has a negative axis"
