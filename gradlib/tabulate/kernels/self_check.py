"""Compares each GPU kernel with XLA before its first use, since the kernels lean on more than Pallas promises.

A kernel's code depends on the table's degree and width, the orders, the gate and more. So the check runs the very
kernel that a call needs, on made-up numbers, and a program pays only for the kernels that it uses.
"""

import concurrent.futures
import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradlib._core.implementations import use_implementation
from gradlib.tabulate.kernels import cards, xla_flat
from gradlib.tabulate.kernels.composed import kernel_of
from gradlib.tabulate.kernels.gating import Gate

SLOTS = 37  # more than a warp has lanes
_WARPS = 32  # the most that a block has
_MOST_NUMBERS = 2**21  # in one array of a check
_ROWS = 5

# What each kernel takes after `row` and `offset`. "parts" are weights for each order.
_OPERANDS = {
    "contract": ("gate", "table", "parts"),
    "expand": ("gate", "table", "y"),
    "spread": ("table", "y", "parts"),
    "push": ("gate", "table", "weights", "weights_dot", "offset_dot"),
    "pull": ("gate", "table", "weights", "y"),
}
_verdicts: dict[Hashable, str | None] = {}


class Call(NamedTuple):
    """All that a kernel's code depends on, apart from the number of atoms."""

    name: str
    dtype: np.dtype
    orders: tuple[int, ...]
    slots: int = SLOTS
    components: int = 4
    width: int = 100
    terms: int = 6
    lift: int | None = None
    """That of the gate, or None if there is no gate."""

    @classmethod
    def of(cls, name: str, operands: Sequence[Any], orders: tuple[int, ...]) -> "Call":
        """Long axes are shortened. They keep several passes of their loops, and the remainder in the last pass."""
        given = dict(zip(_OPERANDS[name], operands[2:], strict=True))
        (_, terms, width), gate = given["table"].shape, given.get("gate")
        weights = given["parts"][0] if "parts" in given else given.get("weights")
        components = given["y"].shape[1] if weights is None else weights.shape[2]
        sizes = min(operands[0].shape[1], SLOTS), min(components, 16 + components % 8), min(width, 2048 + width % 128)
        return cls(name, given["table"].dtype, orders, *sizes, terms, gate and gate.lift)


def failure_of(device: Any, call: Call) -> str | None:
    """Why the kernel for `call` must not run, or None. After one has failed, no kernel of its dtype is trusted."""
    if failure := _verdicts.get((device, call.dtype)):
        return failure
    per_atom = max(call.components, call.slots if call.lift is not None or call.name == "spread" else 0) * call.width
    check = functools.partial(run, functools.partial(_compare, call), device, call.dtype, per_atom, "GPU kernels")
    if failure := remembered((device, call), check):
        _verdicts[device, call.dtype] = failure
    return failure


def remembered(key: Hashable, check: Callable[[], str | None]) -> str | None:
    """The result of `check`, which runs only once for each `key`."""
    if key not in _verdicts:
        _verdicts[key] = check()
    return _verdicts[key]


def run(compare: Callable[[int], None], device: Any, dtype: np.dtype, per_atom: int, kernels: str) -> str | None:
    """Calls `compare(atoms)` on `device`, with more atoms than the grid has warps. Returns any failure.

    Where an array has many numbers `per_atom`, the grid uses fewer multiprocessors, so that the check stays small.
    """
    card = cards.target_card()
    blocks = max(1, min(card.multiprocessors, _MOST_NUMBERS // per_atom // _WARPS))

    def on_device() -> None:
        with (
            jax.enable_x64(dtype == np.float64),
            jax.default_device(device),
            cards.assuming(card._replace(multiprocessors=blocks)),
            use_implementation("xla"),  # for the ops in what the kernels are compared with
        ):
            compare(_WARPS * blocks + 6)

    # The caller is in the middle of lowering. A new thread is free of its traces, meshes and local settings.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(on_device).exception()
    heading = f"gradlib's {dtype} {kernels} failed their self-check under JAX {jax.__version__}"
    return None if error is None else f"{heading} ({type(error).__name__}: {error})"


def warn_once(failure: str) -> None:
    remembered(failure, lambda: warnings.warn(f"{failure}, so a slower form will run", stacklevel=1))


def require_agreement(name: str, got: Any, expected: Any, roundings: int = 100) -> None:
    for ours, theirs in zip(*map(jax.tree.leaves, jax.device_get((got, expected))), strict=True):
        error = abs(ours - theirs).max() / abs(theirs).max()
        if not error < roundings * np.finfo(theirs.dtype).eps:
            raise ArithmeticError(f"{name} differs from XLA's by {error:.1e} of its largest entry")


def _compare(call: Call, atoms: int) -> None:
    operands = _operands(call, atoms)
    got, expected = (
        jax.jit(functools.partial(kernel_of(backend, call.name), orders=call.orders))(*operands)
        for backend in (importlib.import_module("gradlib.tabulate.kernels.gpu"), xla_flat)
    )
    require_agreement(call.name, got, expected)


def _operands(call: Call, atoms: int) -> list[Any]:
    """The lists have every length, from only padding to none."""
    rng, by_slot = np.random.default_rng(0), (atoms, call.slots)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, call.dtype)

    makers: dict[str, Callable[[], Any]] = {
        "gate": lambda: None if call.lift is None else Gate(normal(*by_slot, call.width), call.lift),
        "table": lambda: normal(_ROWS, call.terms, call.width),
        "y": lambda: normal(atoms, call.components, call.width),
        "parts": lambda: [normal(*by_slot, call.components) for _ in call.orders],
        "weights": lambda: normal(*by_slot, call.components),
        "weights_dot": lambda: normal(*by_slot, call.components),
        "offset_dot": lambda: normal(*by_slot),
    }
    is_live = np.arange(call.slots) < np.arange(atoms)[:, None] % (call.slots + 1)
    row = np.where(is_live, rng.integers(_ROWS, size=by_slot), 1).astype("int32")
    offset = np.where(is_live, rng.random(by_slot), 0.5).astype(call.dtype)
    return [row, offset, *(makers[name]() for name in _OPERANDS[call.name])]
