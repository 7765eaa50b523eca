"""The three kernels as plain NumPy sums in float64, and inputs that are awkward for them."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.polynomial import polynomial

from gradlib.tabulate.kernels.gating import Gate


class Case(NamedTuple):
    row: np.ndarray
    offset: np.ndarray
    gate: Gate | None
    table: np.ndarray
    weights: list
    y: np.ndarray
    orders: tuple


def make_case(live, slots, components, width, orders, gated, dtype, rows=5, seed=0, terms=6):
    """An atom for each of `live`. Its other slots share a row and an offset, but have weights of their own."""
    rng = np.random.default_rng(seed)
    shape = len(live), slots
    is_live = np.arange(slots) < np.array(live)[:, None]
    row = np.where(is_live, rng.integers(rows, size=shape), rng.integers(rows, size=(len(live), 1))).astype("int32")
    offset = np.where(is_live, rng.uniform(-1, 1, shape), 0.375).astype(dtype)
    # Decoys, which must not count as part of the last run: its twin, and slots that share only its row or its offset.
    for atom, count in enumerate(np.minimum(live, slots)):
        if count >= 3:
            row[atom, 0], offset[atom, 0] = row[atom, -1], offset[atom, -1]
        if 1 <= count < slots and atom % 2:
            row[atom, count - 1] = row[atom, -1]
        elif 1 <= count < slots:
            row[atom, count - 1], offset[atom, count - 1] = (row[atom, -1] + 1) % rows, offset[atom, -1]

    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    gate = Gate(normal(*shape, width), lift=width % 2) if gated else None
    weights = [normal(*shape, components) for _ in orders]
    return Case(
        row, offset, gate, normal(rows, terms, width), weights, normal(len(live), components, width), tuple(orders)
    )


def values(case, order):
    """`[N, K, M]`."""
    derivative = polynomial.polyder(np.moveaxis(case.table.astype(float)[case.row], 2, 0), order)
    result = polynomial.polyval(case.offset.astype(float)[..., None], derivative, tensor=False)
    return result if case.gate is None else result * (case.gate.values.astype(float) + case.gate.lift)


def contract(case):
    return sum(np.einsum("nkc,nkm->ncm", part, values(case, d)) for d, part in zip(case.orders, case.weights))


def expand(case):
    return [np.einsum("ncm,nkm->nkc", case.y, values(case, order)) for order in case.orders]


def deposit(case):
    """`contract` is linear in the table, so a table of one power gives that power's gradient."""
    result = np.zeros(case.table.shape)
    for power in range(case.table.shape[1]):
        monomial = np.zeros(case.table.shape)
        monomial[:, power] = 1
        for order, part in zip(case.orders, case.weights):
            each = np.einsum("nkc,ncm,nkm->nkm", part, case.y, values(case._replace(table=monomial), order))
            np.add.at(result[:, power], case.row, each)
    return result


def spread(case):
    return sum(part @ case.y * values(case._replace(gate=None), d) for d, part in zip(case.orders, case.weights))


def push(case):
    """The first of the case's two weights is the tangent of the second, and the offsets are their own tangent."""
    return contract(case._replace(weights=[case.weights[0], case.weights[1] * case.offset[..., None]]))


def pull(case):
    values, slopes = expand(case)
    return [values, (slopes * case.weights[1]).sum(-1)]


def run_spread(kernels, case):
    return kernels.spread(case.row, case.offset, case.table, case.y, case.weights, orders=case.orders)


def run_push(kernels, case):
    return kernels.push(*case[:4], *case.weights[::-1], case.offset, orders=case.orders)


def run_pull(kernels, case):
    return kernels.pull(*case[:4], case.weights[1], case.y, orders=case.orders)


def run_contract(kernels, case):
    return kernels.contract(case.row, case.offset, case.gate, case.table, case.weights, orders=case.orders)


def run_expand(kernels, case):
    return kernels.expand(case.row, case.offset, case.gate, case.table, case.y, orders=case.orders)


def run_deposit(kernels, case):
    return kernels.deposit(
        case.row,
        case.offset,
        case.gate,
        case.y,
        case.weights,
        orders=case.orders,
        rows=len(case.table),
        terms=case.table.shape[1],
    )


def compiled(run, kernels, case):
    """`run(kernels, case)` under `jit`, as NumPy arrays."""
    function = jax.jit(lambda arrays: run(kernels, Case(*arrays, case.orders)))
    return jax.device_get(function(case[:-1]))


def assert_close(got, expected, dtype):
    """Entry by entry, within rounding of the largest one."""
    assert got.dtype == dtype and got.shape == expected.shape
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(got, expected, rtol=0, atol=64 * np.finfo(dtype).eps * abs(expected).max())
