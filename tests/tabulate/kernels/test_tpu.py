"""The TPU kernels, in Pallas's TPU interpret mode. It fills unwritten memory with NaN, and checks bounds."""

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from gradlib.tabulate.kernels import tpu
from tests.tabulate.kernels import oracle, public
from tests.tabulate.kernels.suite import CompiledSuite

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def interpreted():
    with pltpu.force_tpu_interpret_mode(), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.usefixtures("interpreted")
@pytest.mark.slow
class TestInterpreted(CompiledSuite):
    kernels = tpu

    def test_several_blocks_of_atoms(self):
        self.check(oracle.make_case([0, 1, 0, 0, 2, 0, 0, 0, 3], 4, 2, 3, (1, 3), False, "float32"))

    def test_several_blocks_of_channels_and_components_with_a_gate(self):
        self.check(oracle.make_case([3], 9, 33, 129, (2,), True, "float32"))

    def test_several_tiles_of_slots(self):
        self.check(oracle.make_case([129], 140, 1, 7, (0,), False, "float32"))

    def test_a_table_too_large_for_vmem(self):
        rows = tpu.calls.RESIDENT_TABLE_BYTES // (2 * 8 * 128 * 4) + 1
        self.check(oracle.make_case([0, 5], 9, 1, 130, (0,), False, "float32", rows=rows))

    def test_several_tiles_of_points(self):
        case = oracle.make_case([1] * 130, 1, 2, 3, (1,), True, "float32")
        self.check(case)


def assert_trees_close(got, expected):
    jax.tree.map(lambda a, b: oracle.assert_close(a, b, "float32"), got, expected)


@pytest.mark.slow
def test_second_order_under_jit(interpreted):
    """It holds kernels that do not depend on each other, and must still take turns in the interpreter."""
    arguments = public.make_arguments(2, 4, 2, 3, "float32", gated=True)
    got, expected = (jax.jit(public.to_second_order(public.contract_loss(name))) for name in ("pallas_tpu", "xla"))
    assert_trees_close(got(*arguments), expected(*arguments))


@pytest.mark.slow
def test_eager_gradient_with_x64_off(interpreted):
    with jax.enable_x64(False):
        arguments = public.make_arguments(2, 4, 2, 3, "float32")
        got, expected = (jax.grad(public.contract_loss(name), (0, 1, 2)) for name in ("pallas_tpu", "xla"))
        assert_trees_close(got(*arguments), jax.jit(expected)(*arguments))


def test_lowers_for_a_tpu_to_second_order():
    arguments = public.make_arguments(2, 4, 2, 3, "float32")
    text = public.lowered_for("tpu", jax.hessian(public.contract_loss("pallas_tpu"), 1), *arguments)
    assert "tpu_custom_call" in text and "table_contract" in text and "table_expand" in text
