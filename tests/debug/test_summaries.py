import io

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.plugins.text import text_plugin
from tensorboard.util.tensor_util import make_ndarray

from gradlib import debug
from gradlib.debug import _records


def picture(log, tag):
    (event,) = log.read().Images(tag)
    image = Image.open(io.BytesIO(event.encoded_image_string))
    assert (image.mode, image.format, image.size) == ("RGB", "PNG", (event.width, event.height))
    return np.asarray(image)


@pytest.mark.parametrize("tag", ["loss {0} %s", " é 損失 🙂 ", "../a//b", "line\nbreak\0", "1e5"])
def test_a_tag_is_any_text(log, tag):
    result = debug.scalar_summary(tag, [[0.25]], step=2**40)
    assert (result.dtype, result.shape, result) == ("float32", (), 0)
    assert log.scalars() == {tag: [(2**40, 0.25)]}


def test_scalars_of_every_real_kind(log):
    for step, value in enumerate([True, 3, jnp.bfloat16(1.5), np.inf, 1e300]):
        debug.scalar_summary("s", value, step=np.int8(step))
    assert log.scalars() == {"s": list(enumerate([1, 3, 1.5, np.inf, np.inf]))}


def test_tensors_keep_dtype_shape_and_values(log):
    values = np.arange(6).reshape(2, 3).T
    for name in [*_records.DTYPE_CODES, "bfloat16"]:
        debug.tensor_summary(name, values.astype(jnp.dtype(name)))
    debug.tensor_summary("empty", np.zeros((0, 2)))
    debug.tensor_summary("digits", np.array([np.pi, np.nan]))
    events = log.read()
    found = {tag: make_ndarray(events.Tensors(tag)[0].tensor_proto) for tag in events.Tags()["tensors"]}
    for name in _records.DTYPE_CODES:
        np.testing.assert_array_equal(found[name], values.astype(name), strict=True)
    np.testing.assert_array_equal(found["bfloat16"], values.astype("float32"), strict=True)
    np.testing.assert_array_equal(found["digits"], [np.pi, np.nan])
    assert found["empty"].shape == (0, 2)


@pytest.mark.parametrize(("size", "buckets"), [(2, 2), (5, 2), (6, 3), (10, 3), (11, 2), (880, 89), (881, 90)])
def test_histograms_match_numpy(log, size, buckets):
    x = np.random.default_rng(size).normal(size=size)
    debug.histogram_summary("h", x)
    found = log.read().Histograms("h")[0].histogram_value
    counts, edges = np.histogram(x, buckets)
    assert found.bucket == counts.tolist()
    np.testing.assert_allclose(found.bucket_limit, edges[1:], rtol=1e-12)
    np.testing.assert_allclose(
        [found.min, found.max, found.num, found.sum, found.sum_squares],
        [x.min(), x.max(), size, x.sum(), x @ x],
        rtol=1e-12,
    )
    assert log.scalars() == {}


def test_histograms_count_what_is_not_finite(log):
    debug.histogram_summary("some", np.array([np.nan, 2, np.nan, 2, -np.inf]))
    debug.histogram_summary("none", np.array([np.inf]))
    some, none = (log.read().Histograms(tag)[0].histogram_value for tag in ("some", "none"))
    assert (some.min, some.max, some.num, some.bucket_limit, some.bucket) == (2, 2, 2, [2, 2.5], [0, 2])
    assert (none.num, none.bucket) == (0, [0])
    assert log.scalars() == {"some/nan": [(0, 2)], "some/neginf": [(0, 1)], "none/posinf": [(0, 1)]}


@hypothesis.settings(max_examples=100)
@hypothesis.given(hnp.arrays(float, st.integers(0, 30)))
@hypothesis.example(np.array([-1.7e308, 1.7e308]))
@hypothesis.example(np.array([1e300, 1e300]))
def test_a_histogram_loses_no_value_whatever_the_range(x):
    histogram, *others = _records.histogram("h", x)
    assert sum(histogram["histo"]["bucket"]) + sum(other["simple_value"] for other in others) == x.size
    limits = histogram["histo"]["bucket_limit"]
    assert np.isfinite(limits).all() and limits == sorted(limits)


def test_images_are_laid_out_in_rows_of_eight(log):
    x = np.random.default_rng(0).integers(1, 256, (10, 3, 2, 4), np.uint8)
    debug.image_summary("first", x)
    debug.image_summary("last", x.transpose(0, 2, 3, 1), layout="NHWC")
    expected = np.zeros((4, 32, 3), np.uint8)
    for i, image in enumerate(x):
        expected[i // 8 * 2 :, i % 8 * 4 :][:2, :4] = image.transpose(1, 2, 0)
    np.testing.assert_array_equal(picture(log, "first"), expected)
    np.testing.assert_array_equal(picture(log, "last"), expected)


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (np.array([0, 0.5, 1]), [0, 127, 255]),
        (np.arange(256, dtype="float32") / 255, range(256)),
        (np.array([0, 1], "uint8"), [0, 1]),
        (np.array([False, True]), [0, 255]),
        (np.array([-1, 0, 3]), [0, 51, 204]),
        (np.array([7.0, 7.0]), [0, 0]),
        (np.array([-1, 0, 1]) * 2.0**1023, [0, 127, 255]),
        (np.array([np.nan, -np.inf, 0.2, np.inf], jnp.bfloat16), [0, 0, 51, 255]),
    ],
)
def test_grey_levels(log, values, levels):
    debug.image_summary("grey", values.reshape(1, 1, 1, -1))
    np.testing.assert_array_equal(picture(log, "grey")[0], np.stack([levels] * 3, axis=1))


def test_every_kind_under_vmap_with_x64_off(log):
    def f(x):
        return debug.image_summary("i", x) + debug.tensor_summary("t", x) + debug.histogram_summary("h", x, step=2**40)

    with jax.enable_x64(False):
        gradient = jax.jit(jax.vmap(jax.grad(f)))(jnp.ones((2, 1, 1, 2, 2)))
    np.testing.assert_array_equal(gradient, np.zeros((2, 1, 1, 2, 2), "float32"), strict=True)
    tags = log.read().Tags()
    assert [tags[kind] for kind in ("images", "histograms")] == [[f"{t}/0", f"{t}/1"] for t in "ih"]
    assert tags["tensors"] == ["t/0", "t/0/text", "t/1", "t/1/text"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: debug.scalar_summary(b"tag", 1.0), TypeError, "tag must be a string"),
        (lambda: debug.scalar_summary("", 1.0), ValueError, "must not be empty"),
        (lambda: debug.scalar_summary("\ud800", 1.0), ValueError, "UTF-8"),
        (lambda: debug.scalar_summary("t", np.ones(2)), ValueError, r"one element, but had shape \(2,\)"),
        (lambda: debug.scalar_summary("t", 1j), TypeError, "must be real"),
        (lambda: debug.scalar_summary("t", 1.0, step=1.5), TypeError, "step must be an integer"),
        (lambda: debug.scalar_summary("t", 1.0, step=jnp.ones(2, int)), ValueError, "step must be a scalar"),
        (lambda: debug.scalar_summary("t", 1.0, step=2**63), ValueError, "64 bits"),
        (lambda: debug.tensor_summary("t", 1.0), ValueError, "one axis or more"),
        (lambda: debug.tensor_summary("t", jax.random.key(0)[None]), TypeError, "must hold numbers"),
        (lambda: debug.histogram_summary("t", 1.0), ValueError, "one axis or more"),
        (lambda: debug.image_summary("t", np.ones((1, 2, 3, 3))), ValueError, "C = 1 or 3"),
        (lambda: debug.image_summary("t", np.ones((0, 1, 3, 3))), ValueError, "non-empty"),
        (lambda: debug.image_summary("t", np.ones((3, 3))), ValueError, r"\[N, C, H, W\]"),
        (lambda: debug.image_summary("t", np.ones((1, 1, 1, 1)), layout="HWC"), ValueError, "layout must be one of"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_the_text_dashboard_shows_a_tensor(log):
    debug.tensor_summary("weights", np.array([[1.5, -2.25]]))
    reader = plugin_event_accumulator.EventAccumulator(str(log.read().path)).Reload()
    [tag] = reader.PluginTagToContent("text")
    assert "-2.25" in text_plugin.text_array_to_html(make_ndarray(reader.Tensors(tag)[0].tensor_proto), True)
    assert "weights" in reader.PluginTagToContent("tensors")


def test_an_image_that_overshoots_a_little_keeps_its_brightness(log):
    debug.image_summary("i", np.array([-0.01, 0.5, 1.000001]).reshape(1, 1, 1, 3))
    assert picture(log, "i")[0, :, 0].tolist() == [0, 127, 255]
