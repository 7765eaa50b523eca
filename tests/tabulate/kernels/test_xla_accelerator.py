"""The XLA formulations for accelerators and for several devices."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradlib.tabulate.kernels import xla_flat, xla_sorted
from tests.tabulate.kernels import oracle, public
from tests.tabulate.kernels.suite import SHAPES, CompiledSuite

CASES = [("two_orders", "float32"), ("gated", "float64"), ("gated_lookup", "float32")]


class TestFlat(CompiledSuite):
    kernels = xla_flat

    @pytest.mark.parametrize(("name", "dtype"), [*CASES, ("every_order", "float64")])
    def test_matches_the_plain_sum(self, name, dtype):
        self.check(oracle.make_case(*SHAPES[name], dtype))


@pytest.mark.parametrize("kernels", [xla_flat, xla_sorted])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_deposit_matches_the_plain_sum(kernels, name, dtype):
    case = oracle.make_case(*SHAPES[name], dtype)
    oracle.assert_close(oracle.compiled(oracle.run_deposit, kernels, case), oracle.deposit(case), dtype)


def test_sorted_deposit_in_many_tiles_keeps_a_nan_in_its_row(monkeypatch):
    monkeypatch.setattr(xla_sorted, "_TILE_ELEMENTS", 300)
    case = oracle.make_case([0, 9, 20, 20], 20, 2, 3, (1,), False, "float64", rows=8)
    case.row[case.row == 3] = 4  # a row that no slot reads, and one that most do
    case.row[2] = 4
    case.row[3, 5], case.offset[3, 5] = 7, np.nan
    got, expected = oracle.compiled(oracle.run_deposit, xla_sorted, case), oracle.deposit(case)
    assert np.isnan(got[7, 1:]).all() and not got[3].any()
    oracle.assert_close(got[:7], expected[:7], "float64")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "kernels"),
    [
        (oracle.run_contract, xla_flat),
        (oracle.run_expand, xla_flat),
        (oracle.run_deposit, xla_flat),
        (oracle.run_deposit, xla_sorted),
    ],
)
def test_memory_is_a_few_times_the_operands(run, kernels):
    atoms, slots, components, width = 100_000, 1000, 1, 128  # K * M is 113 times K * C + C * M
    one = oracle.make_case([slots], slots, components, width, (0,), False, "float32")
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((atoms, *a.shape[1:]), a.dtype), one[:-1])
    function = jax.jit(lambda arrays: run(kernels, oracle.Case(*arrays, one.orders)))
    compiled = function.lower((*shapes[:3], one.table, *shapes[4:])).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * atoms * components * (slots + width) * 4


def test_no_product_may_drop_to_tf32():
    gradient = jax.grad(public.contract_loss("xla"), (0, 1, 2))
    text = public.lowered_for("cuda", gradient, *public.make_arguments(4, 2, 1, 3, "float32"))
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) >= 4 and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.slow
def test_jit_over_several_devices_gathers_nothing():
    mesh = jax.make_mesh((4,), ("atoms",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    table, x, weights, _ = public.make_arguments(8, 13, 2, 16, "float64")
    loss = public.contract_loss(None)
    function = jax.jit(lambda *arguments: (public.to_second_order(loss)(*arguments), jax.grad(loss)(*arguments)))
    arguments = (
        jax.device_put(table, NamedSharding(mesh, P())),
        *jax.device_put((x, weights), NamedSharding(mesh, P("atoms"))),
        None,
    )
    compiled = function.lower(*arguments).compile()
    text = compiled.as_text()
    assert "all-reduce" in text and "while" in text
    assert not [name for name in ("all-gather", "all-to-all", "collective-permute") if name in text]
    expected = function(table, x, weights, None)
    jax.tree.map(lambda a, b: oracle.assert_close(a, b, "float64"), compiled(*arguments), expected)
