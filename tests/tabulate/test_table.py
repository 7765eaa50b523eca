import shutil
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import BPoly

import gradlib
from gradlib import Table
from gradlib.tabulate import lookup
from tests.quick import quick_jit
from tests.tabulate.oracle import KNOTS, assert_close, random_table

DATA = Path(__file__).parent.parent / "data"


def wave(x):
    return jnp.stack([jnp.sin(3 * x), jnp.exp(-x)])


def wave_derivative(x, order):
    return np.stack([3**order * np.sin(3 * x + order * np.pi / 2), (-1) ** order * np.exp(-x)], -1)


def test_rows_are_scipys_quintic_hermite_interpolant():
    table, x = Table.from_function(wave, KNOTS), np.linspace(-1, 2, 41)
    samples = np.stack([wave_derivative(KNOTS, order) for order in range(3)], 1)
    want = np.stack([BPoly.from_derivatives(KNOTS, samples[..., m])(x) for m in range(2)], -1)
    assert_close(lookup(table, x), want)
    assert table.error is None


def test_beyond_the_ends_it_follows_the_tangent():
    table, ends, x = Table.from_function(wave, KNOTS), KNOTS[[0, -1]], np.array([-4.0, 7.0])
    assert_close(lookup(table, x), wave_derivative(ends, 0) + (x - ends)[:, None] * wave_derivative(ends, 1))
    assert_close(lookup(table, ends, order=2), wave_derivative(ends, 2), 1e-11)
    assert not lookup(table, x, order=2).any()
    assert table.covers(jnp.array([-1.1, -1, 2, 2.1, np.nan])).tolist() == [False, True, True, False, False]


def test_a_function_with_a_custom_vjp():
    table = Table.from_function(lambda x: gradlib.math.sin(x)[None], KNOTS)
    assert_close(table, Table.from_function(lambda x: jnp.sin(x)[None], KNOTS))


def test_traced_knots_that_do_not_increase_give_nan():
    run = quick_jit(lambda knots: lookup(Table.from_function(wave, knots), 0.5))
    assert_close(run(KNOTS), lookup(Table.from_function(wave, KNOTS), 0.5))
    assert np.isnan(run(KNOTS[::-1])).all()


def test_stack_pads_and_keeps_each_members_function_and_error():
    short, long = (Table.from_function(wave, knots).measure(wave) for knots in (KNOTS[1:4], KNOTS))
    stack, x = Table.stack([short, long]), np.linspace(-1, 2, 41)
    assert (stack.rows, stack.width, len(list(stack))) == (5, 2, 2)
    assert_close(lookup(stack[0], x), lookup(short, x))
    assert_close(stack[0].with_function(wave).measure(wave).error, short.error, 1e-6)
    assert stack.error.slope.tolist() == [short.error.slope, long.error.slope]
    assert stack.covers(1.0, which=jnp.array([0, 1, 2])).tolist() == [False, True, False]
    assert not stack.covers(1.0)
    assert Table.stack([short, Table.from_function(wave, KNOTS)]).error is None


def test_tables_with_other_errors_share_a_compilation():
    first, second = (Table.from_function(wave, KNOTS * scale).measure(wave) for scale in (1, 2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert first.error.value != second.error.value


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Table.from_function(wave, [0.0, 1.0, 1.0]), ValueError, "knot 2 was 1.0, after 1.0"),
        (lambda: Table.from_function(wave, [0.0, np.inf]), ValueError, "knot 1 was inf"),
        (lambda: Table.from_function(wave, [0.0]), ValueError, "2 or more"),
        (lambda: Table.from_function(lambda x: x[None, None], KNOTS), ValueError, "a scalar or a vector"),
        (lambda: Table.from_function(lambda x: 1j * x[None], KNOTS), TypeError, "real floats"),
        (lambda: Table.from_function(lambda x: 1 / x[None], KNOTS), ValueError, "value is inf at x = 0 "),
        (lambda: Table.from_function(wave, KNOTS).astype("bfloat16"), TypeError, "float32 or float64"),
        (lambda: Table.from_function(wave, KNOTS * 1e-9 + 1).astype("float32"), ValueError, "stay apart"),
        (lambda: Table.stack([]), ValueError, "one or more"),
        (lambda: Table.stack([random_table(np.random.default_rng(0), m) for m in (1, 2)]), ValueError, "one width"),
        (lambda: Table.stack([t := Table.from_function(wave, KNOTS), t.astype("float32")]), TypeError, "one dtype"),
        (lambda: Table.stack([Table.from_function(wave, KNOTS)]).to_deepmd(), ValueError, "single table"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("kind", ["plain", "measured", "stacked float32"])
def test_save_and_load(tmp_path, kind):
    table = Table.from_function(wave, KNOTS)
    table = table if kind == "plain" else table.measure(wave)
    table = Table.stack([table, table.padded(7)]).astype("float32") if "stacked" in kind else table
    table.save(tmp_path / "my tablé")
    loaded = Table.load(tmp_path / "my tablé")
    assert jax.tree.structure(loaded) == jax.tree.structure(table)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, table)


def test_a_file_of_format_version_1_opens():
    table = Table.load(DATA / "table_v1.npz")
    assert_close(lookup(table, KNOTS, order=1), wave_derivative(KNOTS, 1))
    np.testing.assert_array_equal(table.error, np.load(DATA / "table_v1.npz")["error"])


def test_a_file_of_format_version_2_opens_and_is_written_only_for_other_orders(tmp_path):
    table = Table.load(DATA / "table_v2.npz")
    assert table.order == 3 and table.error is not None
    assert_close(lookup(table, KNOTS, order=3), wave_derivative(KNOTS, 3))
    for version, each in (2, table), (1, Table.from_function(wave, KNOTS)):
        each.save(tmp_path / "table")
        assert np.load(tmp_path / "table")["format_version"] == version


def test_a_file_of_format_version_3_opens_and_is_written_only_for_another_outside(tmp_path):
    stack = Table.load(DATA / "table_v3.npz")
    assert stack.outside == [("clamp", "zero"), "nan", "tangent"] and stack.error is not None
    assert_close(
        lookup(stack[0], np.array([-9, *KNOTS, 9])),
        wave_derivative(np.array([-1, *KNOTS, 2]), 0) * np.c_[[1] * 7 + [0]],
    )
    for version, each in (3, stack), (3, stack[1]), (1, stack[2]):
        each.save(tmp_path / "table")
        assert np.load(tmp_path / "table")["format_version"] == version
        assert jax.tree.structure(Table.load(tmp_path / "table")) == jax.tree.structure(each)


def test_a_file_with_the_stray_entry_of_numpy_2_0_opens(tmp_path):
    shutil.copy(DATA / "table_v1.npz", tmp_path)
    with zipfile.ZipFile(tmp_path / "table_v1.npz", "a") as archive, archive.open("allow_pickle.npy", "w") as member:
        np.save(member, False)
    np.testing.assert_array_equal(Table.load(tmp_path / "table_v1.npz").knots, KNOTS)


def test_a_float64_file_with_x64_off_warns():
    with jax.enable_x64(False), pytest.warns(UserWarning, match="jax_enable_x64"):
        assert Table.load(DATA / "table_v1.npz").dtype == "float32"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format version is 4"),
        ({"format_version": 3}, "must hold .* outside"),
        ({"format_version": 3, "outside": ["zero", "periodic"]}, "outside must be one of"),
        ({"format_version": 3, "outside": [["zero", "nan"]]}, "do not go with an outside"),
        ({"format": "other"}, "not written by Table.save"),
        ({"knots": KNOTS[::-1]}, "do not increase"),
        ({"knots": KNOTS[1:]}, "do not go with"),
        ({"knots": KNOTS * np.nan}, "NaN"),
        ({"knots": np.array([{}])}, "pickle"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, change, message):
    np.savez(tmp_path / "bad.npz", **(dict(np.load(DATA / "table_v1.npz")) | change))
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        Table.load(tmp_path / "bad.npz")


def test_a_header_that_claims_too_much_is_refused_before_allocating(tmp_path):
    with zipfile.ZipFile(tmp_path / "bad.npz", "w") as archive, archive.open("knots.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)})
    with pytest.raises(ValueError, match="too short"):
        Table.load(tmp_path / "bad.npz")


@settings(max_examples=150)
@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_a_damaged_file_loads_unchanged_or_is_refused(tmp_path_factory, place, flip):
    data, path = bytearray((DATA / "table_v1.npz").read_bytes()), tmp_path_factory.getbasetemp() / "damaged.npz"
    data[int(place * len(data))] ^= flip
    path.write_bytes(data if flip else data[: int(place * len(data))])
    try:
        table = Table.load(path)
    except ValueError as error:
        assert "damaged.npz" in str(error)
    else:
        np.testing.assert_array_equal(table.coefficients, Table.load(DATA / "table_v1.npz").coefficients)
