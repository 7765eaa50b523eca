import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradlib import Table, tabulate
from tests.quick import quick_jit, slow_unless
from tests.tabulate.oracle import assert_close, plain_deepmd

INFO = np.array([-1, 1, 3, 0.25, 1, -1])
RADIAL = np.array([*np.arange(-1, 1, 0.25), 1, 2, 3])
ANGULAR = np.array([-3, -2, *RADIAL])


OPS = {
    "se_a": (RADIAL, [(12, 1), (2, 6, 4)], lambda g, x, em: jnp.einsum("nkc,nkm->ncm", em, g(x.reshape(2, 6)))),
    "se_atten": (
        RADIAL,
        [(2, 6), (2, 6, 9), (12, 3)],
        lambda g, x, em, z: jnp.einsum("nkc,nkm->ncm", em, g(x) * (1 + z.reshape(2, 6, 3))),
    ),
    "se_t": (ANGULAR, [(2, 6), (2, 2, 3)], lambda g, x, em: jnp.einsum("nk,nkm->nm", em.reshape(2, 6), g(x))),
    "se_t_tebd": (ANGULAR, [(12, 1), (2, 2, 3)], lambda g, x, em: g(x.reshape(em.shape))),
    "se_r": (RADIAL, [(2, 6)], lambda g, em: g(em)),
}


@pytest.mark.parametrize("name", slow_unless(["se_a", "se_t"], OPS))
def test_second_derivatives_are_complete_with_traced_info_and_spare_rows(name):
    rng, (knots, shapes, formula) = np.random.default_rng(0), OPS[name]
    point = [rng.normal(size=(len(knots) + 2, 18)), *(rng.normal(size=shape) for shape in shapes)]
    point[1].flat[:6] = -4, 3.5, 0.25, -0.4, -0.4, -0.4
    direction = [rng.normal(size=a.shape) for a in point]

    def derivatives(op, info):
        return jax.jvp(jax.value_and_grad(lambda p: jnp.sin(op(p[0], info, *p[1:])).sum()), (point,), (direction,))

    got = quick_jit(lambda info: derivatives(getattr(tabulate, f"tabulate_fusion_{name}"), info))(INFO)
    want = quick_jit(
        lambda: derivatives(lambda t, _, *args: formula(lambda x: plain_deepmd(t, knots, x), *args), None)
    )()
    assert_close(got, want, 1e-11)


@pytest.mark.parametrize(
    ("info", "angular", "rows", "dtype"),
    [
        ([-1, 9, 45, 0.01, 0.1, -1], False, 1360, "float64"),
        ([-1, 9, 45, 0.01, 0.1, -1], False, 1360, "float32"),
        ([-2, 2, 10, 0.01, 0.1, -1], True, 560, "float64"),
        ([0, 1, 5, 0.3, 0.7, -1], False, 9, "float64"),
        ([0, 2, 2, 0.5, 0.5, -1], False, 4, "float64"),
    ],
)
def test_the_layout_goes_both_ways(info, angular, rows, dtype):
    data = np.random.default_rng(0).normal(size=(rows + 2, 12)).astype(dtype)
    table, table_info = Table.from_deepmd(data, info, angular=angular).padded(rows + 1).to_deepmd()
    np.testing.assert_array_equal(table, data[:rows], strict=True)
    np.testing.assert_array_equal(table_info, np.array(info, dtype), strict=True)


def test_graded_knots_have_no_deepmd_layout():
    with pytest.raises(ValueError, match="evenly spaced"):
        Table.from_function(lambda x: x[None], np.geomspace(1, 9, 20)).to_deepmd()


TABLE, X, EM = np.zeros((10, 12)), np.zeros(6), np.zeros((2, 3, 4))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((TABLE[:9], INFO, X, EM), ValueError, "the 10 rows"),
        ((TABLE[:, :7], INFO, X, EM), ValueError, r"\(rows, 6 M\)"),
        ((TABLE, INFO[:3], X, EM), ValueError, "table_info must be"),
        ((TABLE, INFO * [1, 1, 1, 0, 1, 1], X, EM), ValueError, "positive strides"),
        ((TABLE, INFO, X[:5], EM), ValueError, "em_x must hold"),
        ((TABLE, INFO, X, EM[0]), ValueError, "em must have 3 axes"),
        ((TABLE, INFO, X, EM, 3), ValueError, "last_layer_size must be the table's width, 2"),
        ((TABLE, INFO, X.astype("float32"), EM), TypeError, "em_x must have the table's dtype"),
    ],
)
def test_refusals(args, error, message):
    with pytest.raises(error, match=message):
        tabulate.tabulate_fusion_se_a(*args)


def test_traced_info_that_does_not_fit_gives_nan_and_from_deepmd_refuses_it():
    assert np.isnan(jax.jit(tabulate.tabulate_fusion_se_a)(TABLE[:9], INFO, X, EM)).all()
    with pytest.raises(TypeError, match="table_info must be a static"):
        jax.jit(Table.from_deepmd)(TABLE, INFO)
