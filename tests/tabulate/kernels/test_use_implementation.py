"""`use_implementation` and GRADLIB_IMPLEMENTATION. On a CPU, a refusal shows that the GPU kernels were chosen."""

import concurrent.futures
import contextlib

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradlib import atomistic, use_implementation
from gradlib.atomistic._api.loading import from_tree
from gradlib.atomistic._runtime.tuning import GPU, tuned
from gradlib.cli import main
from gradlib.tabulate import default_implementation, lookup, segment_contract
from tests.atomistic.mliap import computed
from tests.atomistic.trees import model_tree, random_structure
from tests.tabulate.kernels import public

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the GPU kernels would run")

STRUCTURE = POSITIONS, _, CELL = random_structure(3)


def refusal():
    return pytest.raises(ValueError, match=r"use_implementation or GRADLIB_IMPLEMENTATION has set, needs a CUDA card")


@pytest.fixture(scope="module")
def small():
    return public.make_arguments(4, 2, 1, 3, "float32")


@pytest.fixture(scope="module")
def model():
    return from_tree(model_tree(neuron=[2], type_one_side=True, fitting={"neuron": [2]})).tabulated(1e-2, 0.8)


def test_ops_follow_the_choice_though_they_were_compiled_before(small):
    table, x, weights, _ = small
    slopes = jax.jit(jax.grad(public.contract_loss(None), 1))
    for call in (
        lambda: lookup(table, x),
        lambda: slopes(*small),
        lambda: segment_contract(table, x[0], weights[0], np.array([0, 0]), 1),
    ):
        before = call()
        with use_implementation("pallas_gpu"), refusal():
            call()
        np.testing.assert_array_equal(call(), before)
    with use_implementation("pallas_gpu"):
        named = lookup(table, x, implementation="xla")
    np.testing.assert_array_equal(named, lookup(table, x))


def test_a_block_inside_a_jitted_function_covers_its_derivatives(small, model, pretend_card, monkeypatch):
    monkeypatch.setenv("GRADLIB_IMPLEMENTATION", "pallas_gpu")
    pretend_card()

    def both(x, positions):
        with use_implementation("xla"):
            return public.contract_loss(None)(small[0], x, *small[2:]) + model.energy(positions, CELL, neighbors)

    with tuned(GPU):  # there the forces come from a rule of their own, and from the fused descriptor
        neighbors = model.neighbors(*STRUCTURE)
        assert "mosaic_gpu" not in public.lowered_for("cuda", jax.grad(jax.jit(both), (0, 1)), small[1], POSITIONS)
    assert "mosaic_gpu" in public.lowered_for("cuda", public.contract_loss(None), *small)


def test_host_functions_follow_the_choice_though_they_were_compiled_before(model):
    unified = atomistic.to_lammps(model)
    for call in lambda: model.evaluate(*STRUCTURE), lambda: computed(unified, *STRUCTURE):
        before = call().forces
        with use_implementation("pallas_gpu"), refusal():
            call()
        np.testing.assert_array_equal(call().forces, before)


@given(st.lists(st.sampled_from([None, "xla", "pallas_gpu", "pallas_tpu"]), max_size=4))
def test_blocks_nest_keep_to_their_thread_and_end_with_an_error(names):
    def enter(names):
        before = default_implementation()
        with contextlib.suppress(KeyError), use_implementation(names[0]):
            assert default_implementation() == (names[0] or "xla")
            assert pool.submit(default_implementation).result() == "pallas_tpu"
            if names[1:]:
                enter(names[1:])
            raise KeyError
        assert default_implementation() == before

    with pytest.MonkeyPatch.context() as patch, concurrent.futures.ThreadPoolExecutor(1) as pool:
        patch.setenv("GRADLIB_IMPLEMENTATION", "pallas_tpu")
        enter([*names, None])


def test_an_unknown_name_is_an_error(small, monkeypatch, capsys):
    with pytest.raises(ValueError, match=r"must be one of None, 'xla', .* but was 'cuda'"):
        use_implementation("cuda")
    monkeypatch.setenv("GRADLIB_IMPLEMENTATION", "XLA")
    with pytest.raises(ValueError, match=r"GRADLIB_IMPLEMENTATION must be one of 'xla', .* but was 'XLA'"):
        lookup(*small[:2])
    assert main(["train", "input.json", "-o", "model.dp"]) == 1
    assert "error: GRADLIB_IMPLEMENTATION must be" in capsys.readouterr().err
    monkeypatch.setenv("GRADLIB_IMPLEMENTATION", "")
    assert default_implementation() == "xla"
