"""Which backend runs, and how a named one refuses."""

import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradlib.tabulate import contract, default_implementation, lookup, primitives
from gradlib.tabulate.kernels import cards
from tests.tabulate.kernels import oracle, public

FLOAT32 = np.dtype("float32")


@pytest.fixture(scope="module")
def small():
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(public.make_arguments(4, 2, 1, 3, "float32"))


@pytest.fixture
def cpu():
    with jax.default_device(device := jax.devices("cpu")[0]):
        yield device


def split_over_atoms(table, x, weights, gate):
    mesh = jax.make_mesh((4,), ("atoms",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return table, *jax.device_put((x, weights), NamedSharding(mesh, P("atoms"))), gate


def uses_mosaic(*arguments):
    return "mosaic_gpu" in public.lowered_for("cuda", public.contract_loss(None), *arguments)


@pytest.mark.parametrize(("name", "needs"), [("pallas_gpu", "a CUDA card"), ("pallas_tpu", "a TPU")])
def test_a_named_kernel_refuses_the_wrong_platform(cpu, small, name, needs):
    table, x, weights, _ = small
    with pytest.raises(ValueError, match=f"{name}.*needs {needs}.*cannot run on cpu"):
        contract(table, x, weights, implementation=name)
    with pytest.raises(ValueError, match=f"needs {needs}"):
        lookup(table, x[:0], implementation=name)
    with pytest.raises(ValueError, match=f"needs {needs}"):
        jax.jit(jax.grad(public.contract_loss(name), 1))(*small)


def test_the_tpu_kernel_refuses_float64(small):
    arguments = jax.tree.map(lambda array: array.astype("float64"), small)
    with pytest.raises(ValueError, match="float32, but its dtype was float64"):
        public.lowered_for("tpu", public.contract_loss("pallas_tpu"), *arguments)


def test_interpret_mode_must_cover_tracing_too(cpu, small):
    traced = jax.jit(public.contract_loss("pallas_tpu")).trace(*small)
    with pltpu.force_tpu_interpret_mode(), pytest.raises(ValueError, match="same side"):
        traced.lower()


@pytest.mark.parametrize(("name", "platform"), [("pallas_gpu", "cuda"), ("pallas_tpu", "tpu")])
def test_a_named_kernel_points_to_shard_map(small, name, platform):
    with pytest.raises(ValueError, match=r"jax\.shard_map"):
        public.lowered_for(platform, public.contract_loss(name), *split_over_atoms(*small))


@pytest.mark.parametrize(("shape", "reason"), [((1, 2**29, 4), r"2\*\*31"), ((1, 2, 10**6), "components")])
def test_sizes_beyond_the_kernels_indices_are_refused(small, pretend_card, shape, reason):
    arguments = small[0], jax.ShapeDtypeStruct(shape[:2], FLOAT32), jax.ShapeDtypeStruct(shape, FLOAT32), None
    with pytest.raises(ValueError, match=reason):
        public.lowered_for("cuda", public.contract_loss("pallas_gpu"), *arguments)
    pretend_card()
    assert not uses_mosaic(*arguments)


def test_the_default_on_a_cpu_and_on_a_tpu_is_xla(cpu, small):
    assert default_implementation() == "xla"
    assert "tpu_custom_call" not in public.lowered_for("tpu", jax.grad(public.contract_loss(None), (0, 1)), *small)


@pytest.mark.parametrize("capability", [(7, 0), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_only_hopper_gets_the_kernels_without_naming_them(small, pretend_card, capability):
    pretend_card(capability)
    expected = "pallas_gpu" if capability == (9, 0) else "xla"
    assert default_implementation() == default_implementation("float32") == expected
    assert uses_mosaic(*small) == (expected == "pallas_gpu")


@pytest.mark.parametrize(
    ("capability", "reason"),
    [((7, 0), "capability 8.0 or more, but this one has 7.0"), ((8, 6), "JAX 0.11 or newer .* capability 8.6")],
)
def test_a_card_that_jax_cannot_compile_for_is_refused_by_name(small, pretend_card, monkeypatch, capability, reason):
    pretend_card(capability)
    monkeypatch.setattr(cards, "_DEFAULT_CAPABILITIES", {capability})
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 1))
    assert default_implementation() == "xla"
    with pytest.raises(ValueError, match=reason):
        public.lowered_for("cuda", public.contract_loss("pallas_gpu"), *small)


def test_a_card_is_described_by_its_device():
    device = types.SimpleNamespace(compute_capability="12.0", core_count=170, shared_memory_per_block_optin=101376)
    assert cards.card_of(device) == ((12, 0), 170, 101376, 65536)
    assert cards.card_of(types.SimpleNamespace(compute_capability="gfx942")) is None


def test_the_default_is_xla_when_exported_or_split(small, pretend_card):
    pretend_card()
    assert not uses_mosaic(*split_over_atoms(*small))
    forces = jax.jit(lambda x, weights: jax.grad(public.contract_loss(None), 1)(small[0], x, weights, None))
    assert "mosaic_gpu" not in jax.export.export(forces, platforms=["cuda", "cpu"])(*small[1:3]).mlir_module()


def test_xla_takes_symbolic_shapes(cpu):
    case = oracle.make_case([1, 3], 4, 2, 3, (0,), False, "float32")

    def run(row, offset, weights):
        return primitives.contract(primitives.Locations(row, offset, None, None), case.table, {0: weights})

    arguments = case.row, case.offset, case.weights[0]
    exported = jax.export.export(jax.jit(run))(*jax.export.symbolic_args_specs(arguments, "atoms, slots, ..."))
    oracle.assert_close(exported.call(*arguments), oracle.contract(case), FLOAT32)


def test_importing_the_ops_does_not_import_pallas():
    code = "import sys, gradlib.tabulate; print([m for m in sys.modules if m.startswith('jax.experimental.pallas')])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
