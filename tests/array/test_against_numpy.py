"""Random shapes, indices and masks, against NumPy and plain loops."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gradlib import array
from tests.quick import quick_jit

ints = st.integers


def shapes(min_dims=1, max_dims=3, min_side=0, max_side=4):
    return hnp.array_shapes(min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side)


def values(*shape):
    """Small integers as floats, so that every sum is exact."""
    return np.random.default_rng(shape).integers(1, 99, shape).astype(float)


def check_linear(ours, oracle, floats, *integers):
    """For an op that is linear in `floats`, NumPy's gradient is its response to each unit array."""
    want = np.asarray(oracle(*floats, *integers), float)
    cotangent = values(*want.shape) - 50
    gradients = [np.zeros_like(x) for x in floats]
    for i, gradient in enumerate(gradients):
        for place in np.ndindex(gradient.shape):
            units = [np.zeros_like(x) for x in floats]
            units[i][place] = 1
            gradient[place] = np.sum(oracle(*units, *integers) * cotangent)
    check(ours, floats, integers, cotangent, want, gradients)


def check(ours, floats, integers, cotangent, want, gradients):
    def program(floats, integers, cotangent):
        out, pull = jax.vjp(lambda *xs: ours(*xs, *integers), *floats)
        return out, *pull(cotangent)

    for got, expected in zip(quick_jit(program)(floats, integers, cotangent), [want, *gradients], strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-14, atol=1e-12, strict=True)


def inside(place, shape):
    return all(0 <= i < n for i, n in zip(place, shape))


@given(st.data(), shapes(0))
def test_strided_slices(data, shape):
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    items = index if isinstance(index, tuple) else (index,)
    ignored = data.draw(ints(-9, 9))
    slices = [
        item if isinstance(item, slice) else slice(item if isinstance(item, int) else None, None) for item in items
    ]
    lists = [
        [ignored if s.start is None else s.start for s in slices],
        [ignored if s.stop is None else s.stop for s in slices],
        [s.step or 1 for s in slices],
    ]
    bits = [
        [s.start is None for s in slices],
        [s.stop is None for s in slices],
        [item is ... for item in items],
        [item is None or item is ... for item in items],  # where bits overlap, the earlier mask wins
        [not isinstance(item, slice) for item in items],
    ]
    masks = [sum(bit << i for i, bit in enumerate(row)) for row in bits]

    def ours(x, part):
        updated = array.tensor_strided_slice_update(x, *lists, 2 * part, *masks)
        embedded = array.strided_slice_grad(shape, *lists, array.strided_slice(x, *lists, *masks), *masks)
        return array.stack([updated, embedded])

    def oracle(x, part):
        updated, embedded = x.copy(), np.zeros(shape)
        updated[index], embedded[index] = 2 * part, x[index]
        return np.stack([updated, embedded])

    check_linear(ours, oracle, [values(*shape), values(*np.shape(np.zeros(shape)[index]))])


@given(st.data(), shapes(), shapes(0, 2, max_side=2))
def test_gather(data, shape, outer):
    axis = data.draw(ints(0, len(shape) - 1))
    batch = data.draw(ints(0, axis))
    indices = data.draw(hnp.arrays(np.int64, shape[:batch] + outer, elements=ints(-2, shape[axis] + 1)))

    def oracle(x, indices):
        out = np.zeros(shape[:axis] + outer + shape[axis + 1 :])
        for lead, place in itertools.product(np.ndindex(shape[:axis]), np.ndindex(outer)):
            if 0 <= (i := indices[lead[:batch] + place]) < shape[axis]:
                out[lead + place] = x[(*lead, i)]
        return out

    check_linear(lambda x, i: array.gather(x, i, axis - len(shape), batch, "IGNORE"), oracle, [values(*shape)], indices)


@given(st.data(), shapes(), shapes(0, 1))
@settings(max_examples=10)
def test_gather_nd(data, shape, outer):
    batch = data.draw(ints(0, len(shape) - 1))
    depth = data.draw(ints(0, len(shape) - batch))
    indices = data.draw(hnp.arrays(np.int32, (*shape[:batch], *outer, depth), elements=ints(-1, 3)))

    def oracle(x, indices):
        out = np.zeros(indices.shape[:-1] + shape[batch + depth :])
        for row in np.ndindex(indices.shape[:-1]):
            if inside(place := (*row[:batch], *indices[row]), shape):
                out[row] = x[place]
        return out

    check_linear(lambda x, i: array.gather_nd(x, i, batch, "IGNORE"), oracle, [values(*shape)], indices)


@st.composite
def scatters(draw):
    shape, outer = draw(shapes(1, 2, max_side=3)), draw(shapes(0, 2, max_side=3))
    depth = draw(ints(0, len(shape)))
    indices = draw(hnp.arrays(np.int32, (*outer, depth), elements=ints(-1, 2)))
    return values(*shape), indices, values(*outer, *shape[depth:]) + 1


def scattered(combine, x, indices, updates):
    out = x.copy()
    for row in np.ndindex(indices.shape[:-1]):
        if inside(place := tuple(indices[row]), x.shape):
            out[place] = combine(out[place], updates[row])
    return out


@given(scatters())
def test_linear_scatters(arguments):
    x, indices, updates = arguments
    ops = array.tensor_scatter_update, array.tensor_scatter_add, array.tensor_scatter_sub

    def ours(x, updates, indices):
        found = [op(x, indices, updates, "IGNORE") for op in ops]
        return array.stack([*found, array.scatter_nd(indices, updates, x.shape, "IGNORE")])

    def oracle(x, updates, indices):
        steps = [(lambda old, new: new, x), (np.add, x), (np.subtract, x), (np.add, 0 * x)]
        return np.stack([scattered(combine, np.asarray(start), indices, updates) for combine, start in steps])

    check_linear(ours, oracle, [x, updates], indices)


@given(scatters(), st.sampled_from([(array.tensor_scatter_max, np.maximum), (array.tensor_scatter_min, np.minimum)]))
def test_ties_in_extreme_scatters_share_equally(arguments, pair):
    (x, indices, updates), (op, combine) = arguments, pair
    x, updates = x % 2, np.asarray(updates % 3 - 1)
    want, cotangent = scattered(combine, x, indices, updates), values(*x.shape)
    gradients = np.zeros_like(x), np.zeros_like(updates)
    for place in np.ndindex(x.shape):
        depth = indices.shape[-1]
        rows = [row for row in np.ndindex(indices.shape[:-1]) if tuple(indices[row]) == place[:depth]]
        rivals = [(0, place), *((1, row + place[depth:]) for row in rows)]
        winners = [(i, at) for i, at in rivals if (x, updates)[i][at] == want[place]]
        for i, at in winners:
            gradients[i][at] = cotangent[place] / len(winners)
    check(lambda x, u, i: op(x, i, u, "IGNORE"), [x, updates], [indices], cotangent, want, gradients)


@given(st.data(), shapes(2, 3, min_side=1), st.sampled_from(["LEFT", "RIGHT"]), st.sampled_from(["LEFT", "RIGHT"]))
def test_bands(data, shape, above, below):
    *batch, rows, columns = shape
    low, high = k = sorted(data.draw(st.lists(ints(1 - rows, columns - 1), min_size=2, max_size=2)))
    align = f"{above}_{below}"
    entries = {d: [(i, i + d) for i in range(rows) if 0 <= i + d < columns] for d in range(high, low - 1, -1)}
    longest = max(map(len, entries.values()))
    slots = {}
    for d, places in entries.items():
        first = longest - len(places) if (above if d >= 0 else below) == "RIGHT" else 0
        slots |= {(*[high - d] * (low < high), first + i): place for i, place in enumerate(places)}
    packed_shape = (*batch, *[high - low + 1] * (low < high), longest)

    def ours(x, packed, padding):
        results = [
            array.matrix_diag_part(x, k, padding, align),
            array.matrix_set_diag(x, packed, k, align),
            array.matrix_diag(packed, k, rows, columns, padding, align),
        ]
        return array.concat([y.ravel() for y in results], 0)

    def oracle(x, packed, padding):
        part, replaced, made = np.full(packed_shape, padding), x.copy(), np.full(shape, padding)
        for slot, place in slots.items():
            part[..., *slot] = x[..., *place]
            replaced[..., *place] = made[..., *place] = packed[..., *slot]
        return np.concatenate([part, replaced, made], None)

    check_linear(ours, oracle, [values(*shape), values(*packed_shape), values()])


@given(st.data(), shapes(0), st.sampled_from(["constant", "reflect", "symmetric"]))
def test_pad(data, shape, mode):
    limits = [{"constant": 3, "reflect": max(n - 1, 0), "symmetric": n}[mode] for n in shape]
    paddings = [[data.draw(ints(0, limit)) for _ in range(2)] for limit in limits]

    def oracle(x, constant):
        return (
            np.pad(x, paddings, mode, **({"constant_values": constant} if mode == "constant" else {})) if shape else x
        )

    check_linear(lambda x, constant: array.pad(x, paddings, mode, constant), oracle, [values(*shape), values()])


@given(st.data(), st.sampled_from([2, 3]), st.sampled_from(["SAME", "VALID"]), ints(1, 2), ints(1, 2))
def test_patches(data, rank, padding, batch, channels):
    space = data.draw(shapes(rank, rank, 1, 7 - 2 * rank + 2))
    sizes, strides, rates = (data.draw(shapes(rank, rank, 1, top)) for top in (5 - rank, 3, 4 - rank))
    spans = (np.array(sizes) - 1) * rates + 1

    def oracle(x):
        if padding == "SAME":
            extra = np.maximum((np.ceil(np.divide(space, strides)).astype(int) - 1) * strides + spans - space, 0)
            x = np.pad(x, [(0, 0), *((n // 2, n - n // 2) for n in extra), (0, 0)])
        corners = [range(0, n - span + 1, stride) for n, span, stride in zip(x.shape[1:], spans, strides)]
        out = np.zeros((batch, *map(len, corners), math.prod(sizes) * channels))
        for place in np.ndindex(out.shape[1:-1]):
            window = [slice(c[i], c[i] + span, rate) for c, i, span, rate in zip(corners, place, spans, rates)]
            out[:, *place] = x[:, *window].reshape(batch, -1)
        return out

    def ours(x):
        lists = [[1, *numbers, 1] for numbers in (sizes, strides, rates)]
        if rank == 2:
            return array.extract_image_patches(x, *lists, padding)
        return array.extract_volume_patches(x, *lists[:2], padding)

    check_linear(ours, oracle, [values(batch, *space, channels)])


@given(st.data(), shapes(1, 2, 1, 3), ints(1, 2), shapes(0, 1, 1, 2))
@settings(max_examples=10)
def test_space_to_batch_and_back(data, block, batch, rest):
    space = data.draw(shapes(len(block), len(block)))
    before = [data.draw(ints(0, 2)) for _ in block]
    paddings = [[first, -(n + first) % b] for first, n, b in zip(before, space, block)]

    def ours(x):
        moved = array.space_to_batch(x, block, paddings)
        return array.concat([moved.ravel(), array.batch_to_space(moved, block, paddings).ravel()], 0)

    def oracle(x):
        padded = np.pad(x, [[0, 0], *paddings, *[[0, 0]] * len(rest)])
        parts = [padded[:, *(slice(i, None, b) for i, b in zip(offset, block))] for offset in np.ndindex(block)]
        return np.concatenate([*parts, x], None)

    check_linear(ours, oracle, [values(batch, *space, *rest)])


@given(st.data(), shapes(2, 3))
@settings(max_examples=10)
def test_reverse_sequence(data, shape):
    along, batch = data.draw(st.permutations(range(len(shape))))[:2]
    lengths = data.draw(hnp.arrays(np.int32, shape[batch], elements=ints(0, shape[along])))

    def oracle(x, lengths):
        out = x.copy()
        for sequence, length in zip(np.moveaxis(out, (batch, along), (0, 1)), lengths):
            sequence[:length] = sequence[:length][::-1].copy()
        return out

    check_linear(lambda x, n: array.reverse_sequence(x, n, along, batch), oracle, [values(*shape)], lengths)


@given(st.data(), shapes(max_side=3))
@settings(max_examples=10)
def test_a_chain_of_rearrangements(data, shape):
    rank = len(shape)
    perm, multiples = data.draw(st.permutations(range(rank))), data.draw(shapes(rank, rank, 1, 3))
    axis, flipped = data.draw(ints(-rank, rank - 1)), data.draw(st.lists(ints(-rank, -1), unique=True))
    cut = data.draw(ints(0, np.tile(np.zeros(shape), multiples).shape[axis]))

    def ours(x):
        pieces = array.split(array.tile(x, multiples), [cut, -1], axis)
        return array.transpose(array.reverse(array.concat(pieces[::-1], axis), flipped), perm)

    def oracle(x):
        return np.flip(np.roll(np.tile(x, multiples), -cut, axis), flipped).transpose(perm)

    check_linear(ours, oracle, [values(*shape)])


@functools.cache
def levenshtein(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(levenshtein(a[1:], b) + 1, levenshtein(a, b[1:]) + 1, levenshtein(a[1:], b[1:]) + (a[0] != b[0]))


traced_edit_distance = jax.jit(array.edit_distance, static_argnums=2)


@given(
    hnp.arrays(np.int32, (2, 8, 6), elements=ints(0, 2), fill=st.nothing()),
    hnp.arrays(np.int32, (2, 8), elements=ints(-1, 7), fill=st.nothing()),
)
def test_edit_distance(tokens, lengths):
    pairs = [[tuple(tokens[side, i, : max(lengths[side, i], 0)]) for side in (0, 1)] for i in range(8)]
    want = [levenshtein(a, b) / len(b) if b else np.inf if a else 0 for a, b in pairs]
    want = np.where(((lengths < 0) | (lengths > 6)).any(0), np.nan, want)
    np.testing.assert_allclose(traced_edit_distance(*tokens, True, *lengths), want, rtol=1e-6)


@given(ints(2, 9), st.booleans(), st.booleans(), st.booleans(), st.floats(-3, 0.5), st.floats(0.6, 3))
@settings(max_examples=10)
def test_quantize_and_dequantize(bits, signed, narrow, range_given, low, high):
    x = np.random.default_rng(bits).normal(size=40)
    got = quick_jit(lambda *xs: array.quantize_and_dequantize(*xs, signed, bits, range_given, narrow_range=narrow))
    bottom, top = (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    ends = (low, high) if range_given else (x.min(), x.max())
    scale = min(level / end for level, end in zip((bottom, top), ends) if level * end > 0)
    clipped = np.clip(x, bottom / scale, top / scale) if range_given else x
    np.testing.assert_allclose(got(x, low, high), np.round(clipped * scale) / scale, rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fake_quant_nudges_symmetric_ranges_as_ieee_arithmetic_does(dtype):
    """Zero falls halfway between two levels, so one rounding in the step moves the range by a whole level."""
    high = np.linspace(0.1, 9, 200, dtype=dtype)
    step = 2 * high / dtype(255)
    zero = np.floor(high / step + dtype(0.5))
    assert set(zero) == {127, 128}
    passed, _, _ = jax.jit(array.fake_quant_with_min_max_vars_per_channel_gradient)(
        np.ones_like(high), high, -high, high
    )
    np.testing.assert_array_equal(passed, high <= (255 - zero) * step)
