"""Broadcasting, axes and flags, against NumPy. Each op here is linear in each argument, so its gradient is exact."""

import hypothesis
import jax
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gradlib import math
from tests.quick import quick_jit


def compare_with_numpy(ours, theirs, *shapes):
    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape) for shape in shapes]
    expected = np.asarray(theirs(*args))
    cotangent = rng.normal(size=expected.shape)

    def run(args, cotangent):
        out, pull = jax.vjp(ours, *args)
        return out, pull(cotangent)

    out, gradients = quick_jit(run)(args, cotangent)
    np.testing.assert_allclose(out, expected, atol=1e-12, strict=True)
    for i, (x, gradient) in enumerate(zip(args, gradients)):
        slopes = np.zeros(x.shape)
        for index in np.ndindex(x.shape):
            moved = x.copy()
            moved[index] += 1
            slopes[index] = np.sum(cotangent * (theirs(*args[:i], moved, *args[i + 1 :]) - expected))
        np.testing.assert_allclose(gradient, slopes, atol=1e-11, strict=True)


@hypothesis.given(hnp.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=3, max_dims=3))
def test_broadcasting(shapes):
    mask_shape, *operands = shapes.input_shapes
    mask = np.random.default_rng(1).random(mask_shape) < 0.5
    compare_with_numpy(
        lambda x, y: math.sub(math.where(mask, math.mul(x, y), math.add(x, y)), math.div(y, 4)),
        lambda x, y: np.where(mask, x * y, x + y) - y / 4,
        *operands,
    )


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    hnp.mutually_broadcastable_shapes(signature="(m,k),(k,n)->(m,n)", min_side=1, max_side=3, max_dims=3),
    st.booleans(),
    st.booleans(),
)
def test_matmul(shapes, transpose_a, transpose_b):
    flags = transpose_a, transpose_b
    given = [(*shape[:-2], shape[-1], shape[-2]) if flag else shape for shape, flag in zip(shapes.input_shapes, flags)]
    compare_with_numpy(
        lambda a, b: math.matmul(a, b, *flags),
        lambda a, b: (a.mT if transpose_a else a) @ (b.mT if transpose_b else b),
        *given,
    )


@hypothesis.given(hnp.array_shapes(min_dims=0, max_dims=4, max_side=3), st.booleans(), st.data())
def test_reductions(shape, keepdims, data):
    axes = data.draw(st.none() | hnp.valid_tuple_axes(len(shape)))
    listed = axes if axes is None else list(axes)
    compare_with_numpy(
        lambda x: math.reduce_sum(x, listed, keepdims) + 10 * math.reduce_mean(x, listed, keepdims),
        lambda x: np.sum(x, axes, keepdims=keepdims) + 10 * np.mean(x, axes, keepdims=keepdims),
        shape,
    )
