"""What every backend must do. A subclass gives `contract` and `expand`, which take a case and return NumPy arrays."""

import numpy as np
import pytest

from tests.tabulate.kernels import oracle

# live, slots, components, width, orders, gated
SHAPES = {
    "water": ([0, 1, 32, 33, 40], 40, 4, 100, (0,), False),
    "two_orders": ([0, 7, 8, 35], 43, 4, 128, (0, 1), False),
    "one_channel": ([0, 31, 70], 70, 1, 1, (1,), False),
    "every_order": ([2, 9], 11, 5, 7, (0, 1, 2, 3, 4, 5), False),
    "gated": ([0, 33], 34, 9, 129, (2, 0), True),
    "wide": ([1, 3], 12, 2, 1030, (5, 3), False),
    "hessian": ([2], 3, 203, 6, (1, 2), False),
    "long_list": ([700], 2100, 1, 16, (0,), False),
    "lookup": ([1] * 37, 1, 1, 100, (0, 1), False),
    "gated_lookup": ([1] * 3, 1, 3, 7, (4,), True),
}


class KernelSuite:
    def check(self, case):
        dtype = case.table.dtype
        oracle.assert_close(self.contract(case), oracle.contract(case), dtype)
        for got, expected in zip(self.expand(case), oracle.expand(case), strict=True):
            oracle.assert_close(got, expected, dtype)

    def check_extreme_offsets(self, slots):
        """NaN spreads to its own atom at every order, whatever its weight. Far along a straight row nothing breaks."""
        case = oracle.make_case([slots] * 4, slots, 1, 2, (0, 1, 5), False, "float32")
        case.table[0] = [[1, 2], [0.5, 0.25], *[[0, 0]] * 4]
        case.row[:3, 0], case.offset[:3, 0], case.y[:] = 0, (np.nan, 1e30, np.inf), 1
        for part in case.weights:
            part[:3, 0, 0] = 0, 1, 1
        out, (value, slope, fifth) = self.contract(case), self.expand(case)
        assert np.isnan(out[0]).all() and np.isnan([value[0, 0], slope[0, 0], fifth[0, 0]]).all()
        np.testing.assert_allclose(out[1], [[0.5e30, 0.25e30]], rtol=1e-6)
        np.testing.assert_allclose(value[1, 0], 0.75e30, rtol=1e-6)
        assert (out[2] == np.inf).all() and not np.isfinite(value[2, 0])
        assert (slope[1:3, 0] == 0.75).all() and (fifth[1:3, 0] == 0).all()
        assert np.isfinite(out[3]).all() and np.isfinite(value[:, 1:]).all()

    @pytest.mark.parametrize("terms", [4, 10])
    def test_tables_of_other_orders(self, terms):
        self.check(oracle.make_case([0, 7], 9, 2, 3, (1, terms - 1), False, "float32", terms=terms))

    def test_extreme_offsets_in_a_list(self):
        self.check_extreme_offsets(slots=3)


class CompiledSuite(KernelSuite):
    """For a backend that runs under `jit`. A subclass names the module, as `kernels`."""

    def contract(self, case):
        return oracle.compiled(oracle.run_contract, self.kernels, case)

    def expand(self, case):
        return oracle.compiled(oracle.run_expand, self.kernels, case)
