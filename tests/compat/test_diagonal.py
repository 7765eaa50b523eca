import jax
import numpy as np
import pytest

from gradlib.compat import matrix_diag, matrix_diag_part, matrix_set_diag
from tests.quick import quick_jit
from tests.sparse.oracle import assert_same_derivatives, normals


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1), (2, 3)])
def test_matrix_diag_sums_its_gradient_over_broadcast_axes(shape):
    x, assist = normals(0, shape, (2, 3, 3))
    assert_same_derivatives(
        lambda x: matrix_diag(x, assist), lambda x: (x + np.zeros((2, 3)))[:, None, :] * assist, (np.asarray(x),)
    )


@pytest.mark.parametrize(("m", "n"), [(2, 3), (3, 3), (3, 2)])
def test_any_assist_follows_the_forward_formula(m, n):
    x, d, assist = normals(0, (2, m, n), (2, min(m, n)), (2, m, n))

    def formulas(x, d):
        spread = d[:, :, None] if m <= n else d[:, None, :]
        return (x * assist).sum(2 if m < n else 1), x * abs(assist - 1) + spread * assist

    assert_same_derivatives(lambda x, d: (matrix_diag_part(x, assist), matrix_set_diag(x, d, assist)), formulas, (x, d))


@pytest.mark.parametrize("dtype", ["float16", "int32", "int8", "uint8", "bool", "complex64"])
def test_an_identity_assist_is_the_default_in_every_dtype(dtype):
    x, d = np.arange(6).reshape(2, 3).astype(dtype), np.array([100, 0]).astype(dtype)
    replaced = x.copy()
    np.fill_diagonal(replaced, d)

    def all_three(square, wide):
        return matrix_diag(d, square), matrix_diag_part(x, wide), matrix_set_diag(x, d, wide)

    both = quick_jit(lambda *eyes: all_three(*eyes) + all_three(None, None))
    results = both(np.eye(2, dtype=dtype), np.eye(2, 3, dtype=dtype))
    for got, want in zip(results, [np.diag(d), np.diagonal(x), replaced] * 2, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_without_an_assist_nan_and_infinity_do_not_spread():
    x = np.array([[1.0, np.nan], [np.inf, 2.0]])
    np.testing.assert_array_equal(matrix_diag_part(x), [1, 2])
    np.testing.assert_array_equal(matrix_diag(x[0]), [[1, 0], [0, np.nan]])
    np.testing.assert_array_equal(matrix_set_diag(x[::-1], x[0]), [[1, 2], [1, np.nan]])
    dx, dd = jax.vjp(matrix_set_diag, x, x[0])[1](x)
    np.testing.assert_array_equal(dx, [[0, np.nan], [np.inf, 0]])
    np.testing.assert_array_equal(dd, [1, 2])


def test_the_assist_is_a_constant_at_the_first_and_second_order():
    def loss(x, assist):
        return (matrix_set_diag(matrix_diag(x, assist), matrix_diag_part(assist * 0 + x, assist), assist) ** 2).sum()

    def orders(x, assist):
        return jax.grad(loss, 1)(x, assist), jax.grad(lambda assist: jax.grad(loss)(x, assist).sum())(assist)

    np.testing.assert_array_equal(quick_jit(orders)(*normals(0, (2,), (2, 2))), 0)


ONES = np.ones((2, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (matrix_diag, (1.0,), ValueError, "x must have 1 axis or more"),
        (matrix_diag, (ONES[0, 0], ONES[:, :2]), ValueError, r"assist must have shape \[..., n, n\]"),
        (matrix_diag, (ONES[0], ONES), ValueError, r"x must broadcast to \(2, 3\)"),
        (matrix_diag, (ONES[:, 0], ONES[0]), ValueError, r"x must broadcast to \(3,\)"),
        (matrix_diag, (ONES[0, 0], ONES.astype("int32")), TypeError, "one dtype, but were float32, int32"),
        (matrix_diag_part, (ONES[0, 0],), ValueError, "x must have 2 axes or more"),
        (matrix_diag_part, (ONES, ONES[0]), ValueError, "assist must have the shape of x"),
        (matrix_set_diag, (ONES, ONES[0, 0]), ValueError, r"diagonal must have shape \(2, 3\)"),
        (matrix_set_diag, (ONES, np.ones((2, 3))), TypeError, "x, diagonal must share one dtype"),
    ],
)
def test_refusals(function, args, error, message):
    with pytest.raises(error, match=message):
        function(*args)
