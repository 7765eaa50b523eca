"""The CPU's kernels. The size of an input and the version of JAX choose among them, so here each is forced."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib._core import versions
from gradlib.tabulate import contract, lookup, tabulate_fusion_se_atten
from gradlib.tabulate.kernels import cpu
from gradlib.tabulate.kernels.cpu import fused, products
from tests.tabulate.kernels import oracle, public
from tests.tabulate.kernels.suite import SHAPES, CompiledSuite

# live, slots, components, width, orders, gated
FUSED_SHAPES = {
    "blocks": ([0, 1, 8, 7, 5, 30, 43], 43, 4, 10, (0, 1), False),
    "short_lists": ([0, 12, 3], 50, 3, 7, (2,), False),
    "long_list": ([700], 2100, 1, 16, (0,), False),
    "gated": ([0, 33], 34, 2, 9, (5, 0), True),
    "lookup": SHAPES["lookup"],
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


class CpuSuite(CompiledSuite):
    kernels = cpu

    def test_wherever_the_padding_starts(self):
        cases = [oracle.make_case([0, live], 27, 1, 3, (1,), False, "float64", seed=live) for live in range(28)]

        def run(arrays):
            case = oracle.Case(*arrays, (1,))
            return oracle.run_contract(cpu, case), oracle.run_expand(cpu, case)[0]

        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(case[:-1] for case in cases))
        for case, out, expanded in zip(cases, *jax.lax.map(run, stacked), strict=True):
            oracle.assert_close(out, oracle.contract(case), "float64")
            oracle.assert_close(expanded, oracle.expand(case)[0], "float64")


class TestPerAtom(CpuSuite):
    @pytest.fixture(autouse=True)
    def loop_over_atoms(self, monkeypatch):
        monkeypatch.setattr(cpu, "_goes_per_atom", lambda *_: True)

    @pytest.mark.parametrize(
        ("live", "slots", "components", "width", "dtype"),
        [([0, 1, 8, 7, 5, 30, 43], 43, 4, 10, "float64"), ([0, 8, 3], 8, 1, 5, "float32")],
        ids=["padded_width", "whole_groups"],
    )
    def test_matches_the_plain_sum(self, live, slots, components, width, dtype):
        case = oracle.make_case(live, slots, components, width, (1, 2), False, dtype)
        self.check(case)
        for got, expected in zip(oracle.compiled(oracle.run_pull, cpu, case), oracle.pull(case), strict=True):
            oracle.assert_close(got, expected, dtype)

    @pytest.mark.skipif(not versions.COMPILES_WHOLE_LOOPS, reason="this JAX calls each step of a loop by itself")
    @pytest.mark.parametrize("run", [oracle.run_contract, oracle.run_pull])
    def test_xla_makes_one_function_of_the_loops(self, run):
        """Otherwise they are several times slower. XLA names such a function after the call that holds the loops."""
        case = oracle.make_case([30] * 16, 46, cpu._PER_ATOM_EXPAND.components, 8, (0, 1), False, "float64")
        compiled = jax.jit(lambda arrays: run(cpu, oracle.Case(*arrays, case.orders))).lower(case[:-1]).compile()
        assert len(set(re.findall(rb"call[.\d]*_kernel", compiled.runtime_executable().serialize()))) == 1


class TestFused(CpuSuite):
    @pytest.fixture(autouse=True)
    def fuse_everything(self, monkeypatch):
        monkeypatch.setattr(cpu, "_goes_per_atom", lambda *_: False)
        monkeypatch.setattr(cpu, "_LEAST_FUSED_CONTRACT", 0)
        monkeypatch.setattr(cpu, "_LEAST_FUSED_EXPAND", 0)
        monkeypatch.setattr(fused, "core_count", lambda: 1)
        monkeypatch.setattr(fused, "_SUM_BYTES_PER_CORE", 1000)

    @pytest.mark.parametrize(("name", "dtype"), list(zip(FUSED_SHAPES, itertools.cycle(["float64", "float32"]))))
    def test_matches_the_plain_sum(self, name, dtype):
        self.check(oracle.make_case(*FUSED_SHAPES[name], dtype))

    def test_extreme_offsets_in_a_list(self):
        self.check_extreme_offsets(slots=fused.LEAST_SLOTS)

    def test_spread_matches_the_plain_sum(self):
        case = oracle.make_case(*SHAPES["two_orders"], "float64")
        oracle.assert_close(oracle.compiled(oracle.run_spread, cpu, case), oracle.spread(case), "float64")


def test_the_products_match_the_plain_sum_over_padded_lists():
    case = oracle.make_case(*SHAPES["two_orders"], "float64")
    oracle.assert_close(oracle.compiled(oracle.run_contract, products, case), oracle.contract(case), "float64")
    for got, expected in zip(oracle.compiled(oracle.run_expand, products, case), oracle.expand(case), strict=True):
        oracle.assert_close(got, expected, "float64")


def forward_and_backward(op):
    def run(table, *arguments):
        out, pull = jax.vjp(lambda *moved: op(table, *moved), *arguments[:-1])
        return out, pull(arguments[-1])

    return run


def se_atten(table, x, weights, gate):
    flat = table.coefficients[1:-1].swapaxes(1, 2).reshape(4, -1)
    return tabulate_fusion_se_atten(flat, [0, 1, 1, 0.25, 0.25, -1], x, weights, gate)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (contract, [(), (2,)]),
        (se_atten, [(), (2,), (256,)]),
        (lambda table, x: jnp.stack([lookup(table, x, order=order)[..., 0] for order in (0, 1)]), [()]),
    ],
    ids=["contract", "se_atten", "lookups"],
)
def test_no_gathered_row_or_copy_of_the_gate_is_stored(op, shapes):
    """XLA's fusion decides this, so it is checked at a size that takes the fused loops."""
    atoms, slots, width = 512, 24, 256
    table = public.make_arguments(1, 2, 1, width, "float32")[0]
    arguments = [jax.ShapeDtypeStruct((atoms, slots, *shape), "float32") for shape in shapes]
    compiled = (
        jax.jit(forward_and_backward(op)).lower(table, *arguments, jax.eval_shape(op, table, *arguments)).compile()
    )
    whole_arrays = compiled.memory_analysis().temp_size_in_bytes / (atoms * slots * width * 4)
    assert whole_arrays < (4.5 if len(shapes) == 1 else 0.9)  # each lookup has a result and a cotangent
