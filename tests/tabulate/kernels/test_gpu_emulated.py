"""The GPU kernels' arithmetic, in an emulated warp."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gradlib.tabulate.kernels import gpu
from tests.tabulate.kernels import oracle
from tests.tabulate.kernels.emulator import emulated
from tests.tabulate.kernels.suite import SHAPES, KernelSuite

pytestmark = pytest.mark.usefixtures("quick_compilation")


class TestEmulatedWarp(KernelSuite):
    def contract(self, case):
        with emulated():
            return oracle.run_contract(gpu, case)

    def expand(self, case):
        with emulated():
            return oracle.run_expand(gpu, case)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("name", SHAPES)
    def test_matches_the_plain_sum(self, name, dtype):
        self.check(oracle.make_case(*SHAPES[name], dtype))

    @settings(max_examples=10)
    @given(
        live=st.lists(st.integers(0, 36), min_size=2, max_size=2),
        slots=st.sampled_from([1, 2, 5, 36]),
        components=st.integers(1, 12),
        width=st.integers(1, 140),
        orders=st.lists(st.integers(0, 5), min_size=1, max_size=4, unique=True),
        gated=st.booleans(),
        dtype=st.sampled_from(["float32", "float64"]),
    )
    def test_any_shape(self, live, slots, components, width, orders, gated, dtype):
        self.check(oracle.make_case(live, slots, components, width, orders, gated, dtype))

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("name", ["water", "two_orders", "one_channel", "every_order", "wide", "lookup"])
    def test_spread_matches_the_plain_sum(self, name, dtype):
        case = oracle.make_case(*SHAPES[name], dtype)
        with emulated():
            oracle.assert_close(oracle.run_spread(gpu, case), oracle.spread(case), dtype)

    @settings(max_examples=12)
    @given(
        live=st.lists(st.integers(0, 44), min_size=2, max_size=2),
        slots=st.sampled_from([1, 3, 44]),
        components=st.integers(1, 5),
        width=st.sampled_from([1, 7, 100, 130]),
        order=st.integers(0, 4),
        gated=st.booleans(),
        dtype=st.sampled_from(["float32", "float64"]),
    )
    @pytest.mark.slow
    @example([0, 11], 44, 4, 128, 0, False, "float64")
    @example([9, 44], 44, 3, 260, 2, False, "float32")
    @example([2, 3], 3, 2, 131, 0, True, "float32")
    def test_push_and_pull_match_the_long_way(self, live, slots, components, width, order, gated, dtype):
        case = oracle.make_case(live, slots, components, width, (order, order + 1), gated, dtype)
        with emulated():
            found = [oracle.run_push(gpu, case), *oracle.run_pull(gpu, case)]
        for got, expected in zip(found, [oracle.push(case), *oracle.pull(case)], strict=True):
            oracle.assert_close(np.asarray(got), expected, dtype)

    def test_extreme_offsets_in_a_lookup(self):
        self.check_extreme_offsets(slots=1)

    def test_a_warp_takes_several_atoms(self):
        self.check(oracle.make_case([0, 1, 2] * 23, 2, 1, 2, (0,), False, "float32"))

    @pytest.mark.parametrize("slots", [1, 5])
    def test_rows_out_of_range_are_clamped(self, slots):
        case = oracle.make_case([slots] * 2, slots, 1, 2, (0,), False, "float32")
        case.row[0], case.row[1] = 0, 4
        wild = case._replace(row=case.row * 10**8 - 7)
        oracle.assert_close(self.contract(wild), oracle.contract(case), "float32")
        oracle.assert_close(self.expand(wild)[0], oracle.expand(case)[0], "float32")

    def test_every_slot_of_the_last_run_gets_the_same_bits(self):
        [out] = self.expand(oracle.make_case([3], 70, 4, 100, (1,), False, "float32"))
        np.testing.assert_array_equal(out[0, 3:], np.broadcast_to(out[0, 3], (67, 4)))


@pytest.mark.parametrize("run", [oracle.run_contract, oracle.run_expand])
def test_padding_is_not_evaluated(run, monkeypatch):
    evaluations, evaluate = [], gpu.warps.evaluate
    monkeypatch.setattr(gpu.warps, "evaluate", lambda *arguments: evaluations.append(1) or evaluate(*arguments))
    with emulated():
        run(gpu, oracle.make_case([7], 500, 4, 8, (0,), False, "float32"))
    assert len(evaluations) == 8
