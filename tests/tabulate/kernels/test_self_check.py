"""The self-check finds faults that are planted in the emulated warp, and a failure keeps the kernels from running."""

import functools

import jax
import numpy as np
import pytest

from gradlib.tabulate import default_implementation
from gradlib.tabulate.kernels import cards, gpu, self_check
from gradlib.tabulate.kernels.gpu import warps
from gradlib.tabulate.kernels.self_check import Call
from tests.tabulate.kernels import public
from tests.tabulate.kernels.emulator import emulated

FLOAT32 = np.dtype("float32")
PLAIN = Call("contract", FLOAT32, (0,), slots=2, components=1, width=2)


def failure_of(call):
    with emulated():
        return self_check.failure_of(cards.default_device(), call)


def wrapping(owner, name):
    """Makes a fault of a function that takes the right function first."""

    def fault(wrong):
        right = getattr(owner, name)
        return owner, name, functools.wraps(wrong)(lambda *arguments, **options: wrong(right, *arguments, **options))

    return fault


@wrapping(warps, "read_run_start")
def second_atom(right, ref, atom):
    return right(ref, atom % 32)  # a block has 32 warps


@wrapping(warps, "read_gate")
def gate(right, given, select):
    return right(given and type(given)(given.values), select)


@wrapping(warps, "taylor_terms")
def curvature(right, *arguments):
    return [term * (1.001 if order == 2 else 1) for term, order in zip(right(*arguments), arguments[-1])]


@wrapping(warps, "taylor_terms")
def other_degrees(right, coefficients, *arguments):
    return right([*coefficients, *coefficients][:6], *arguments)


@wrapping(warps.Channels, "clamp")
def second_vector(right, channels, start):
    return right(channels, start % (32 * channels.vector))


@wrapping(warps.Channels, "clamp")
def second_slice(right, channels, start):
    return right(channels, start % (32 * channels.per_lane))


@wrapping(warps, "dot")
def not_a_number(right, *arguments):
    return right(*arguments) * np.float32("nan")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "changes"),
    [
        (second_atom, {}),
        (gate, {"lift": 1}),
        (curvature, {"name": "pull", "orders": (1, 2)}),
        *((other_degrees, {"terms": terms}) for terms in (4, 8, 10)),
        (second_vector, {"name": "expand", "width": 35}),
        (second_slice, {"name": "spread", "width": 132}),
        (not_a_number, {"name": "push", "orders": (0, 1)}),
    ],
    ids=lambda value: value[2].__name__ if isinstance(value, tuple) else "-".join(map(str, value.values())),
)
def test_the_check_passes_the_kernels_and_finds_a_planted_fault(pretend_card, monkeypatch, fault, changes):
    pretend_card(is_checked=True)
    call = PLAIN._replace(**changes)
    assert failure_of(call) is None
    self_check._verdicts.clear()
    monkeypatch.setattr(*fault)
    assert f"{call.name} differs from XLA's" in failure_of(call)


def test_the_check_is_of_the_kernel_that_the_call_needs(pretend_card, monkeypatch):
    calls = []
    pretend_card(is_checked=True)
    monkeypatch.setattr(self_check, "_compare", lambda call, atoms: calls.append(call))
    for name in "contract", "pull", "spread":  # only the choice matters here
        monkeypatch.setattr(gpu, name, self_check.kernel_of(self_check.xla_flat, name))
    arguments = public.make_arguments(3, 40, 21, 2310, "float32", gated=True)
    for name in None, "pallas_gpu":
        public.lowered_for("cuda", jax.grad(public.contract_loss(name), (1, 2, 3)), *arguments)
    sizes = {"slots": 37, "components": 21, "width": 2054}
    assert sorted(calls) == [
        Call("contract", FLOAT32, (0,), lift=0, **sizes),
        Call("pull", FLOAT32, (0, 1), lift=0, **sizes),
        Call("spread", FLOAT32, (0,), **sizes),
    ]


def test_a_failure_warns_once_in_the_middle_of_lowering_or_raises_if_the_kernels_were_named(pretend_card):
    """Mosaic GPU kernels do fail on a CPU."""
    pretend_card(is_checked=True)
    arguments = public.make_arguments(4, 2, 1, 3, "float32")
    with pytest.raises(ValueError, match=r"cannot run: .*float32 GPU kernels failed their self-check"):
        public.lowered_for("cuda", public.contract_loss("pallas_gpu"), *arguments)
    with pytest.warns(UserWarning, match="float32 GPU kernels failed their self-check") as caught:
        assert "mosaic_gpu" not in public.lowered_for("cuda", jax.grad(public.contract_loss(None), 1), *arguments)
        assert default_implementation("float32") == "xla"
    assert len(caught) == 1
