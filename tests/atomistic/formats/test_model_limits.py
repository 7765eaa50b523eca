import gzip
import json
import sys
import zipfile

import h5py
import numpy as np
import pytest

from gradlib.atomistic import formats
from gradlib.atomistic.formats import limits
from tests.atomistic.formats.model_files import MODELS, assert_refused, members, write_archive

NAMES_ONE_ARRAY = json.dumps({"model": {"@variables": {"w": "/w"}}})


def external_link(file, other):
    file["w"] = h5py.ExternalLink(other, "/secret")


def soft_link_to_external_link(file, other):
    file["x"] = h5py.ExternalLink(other, "/secret")
    file["w"] = h5py.SoftLink("/x")


def external_storage(file, other):
    file.create_dataset("w", (2,), "f8", external=[(other, 0, 16)])


def virtual_dataset(file, other):
    layout = h5py.VirtualLayout((2,), "f8")
    layout[:] = h5py.VirtualSource(other, "secret", (2,))
    file.create_virtual_dataset("w", layout)


def huge_dataset(file, other):
    file.create_dataset("w", (2**40, 2**40), "f8", chunks=(4, 4))


def unwritten_dataset(file, other):
    file.create_dataset("w", (2**20,), "f8")


def text_dataset(file, other):
    file["w"] = "text"


def no_dataset(file, other):
    pass


def no_tree(file, other):
    del file.attrs["json"]


def deep_tree(file, other):
    file.attrs["json"] = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("fill", "cause"),
    [
        (external_link, "external link"),
        (soft_link_to_external_link, "soft link"),
        (external_storage, "external storage"),
        (virtual_dataset, "virtual dataset"),
        (huge_dataset, "size limit"),
        (unwritten_dataset, "never written"),
        (text_dataset, "no array of real numbers"),
        (no_dataset, "lacks the dataset '/w'"),
        (no_tree, "no DeePMD model"),
        (deep_tree, "nesting"),
    ],
)
def test_hdf5_that_no_model_needs_is_refused(tmp_path, fill, cause):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["secret"] = np.ones(2)
    with h5py.File(tmp_path / "model.dp", "w") as file:
        file.attrs["json"] = NAMES_ONE_ARRAY
        fill(file, str(tmp_path / "other.h5"))
    assert_refused(tmp_path / "model.dp", cause)


def test_one_dataset_named_many_times_counts_many_times(tmp_path):
    with h5py.File(tmp_path / "model.dp", "w") as file:
        file.attrs["json"] = json.dumps({"model": {"@variables": {"w": ["/w"] * 4096}}})
        file["w"] = np.ones(2**17)
    assert_refused(tmp_path / "model.dp", "size limit")


def test_a_reader_that_cannot_start_does_not_blame_the_file(tmp_path, monkeypatch):
    formats.write_model(tmp_path / "model.dp", {"model": {}})
    (tmp_path / "h5py.py").write_text("raise ImportError('broken installation')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(ChildProcessError, match="broken installation"):
        formats.read_model(tmp_path / "model.dp")


def doubling_aliases():
    return "a0: &a0 [1, 1]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (doubling_aliases(), "aliases"),
        ("model: &self {model: *self}", "aliases"),
        ("a0: &a0 {}\n" + "".join(f"a{i}: &a{i} {{<<: [*a{i - 1}, *a{i - 1}]}}\n" for i in range(1, 60)), "aliases"),
        ("model: " + "[" * 200_000, "nesting"),
        ("- " * 200_000 + "1", "nesting"),
        ("a0: &a0 []\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 100)), "nesting"),
    ],
    ids=["doubling", "endless", "merges", "flow", "block", "deep through aliases"],
)
def test_yaml_past_the_limits_is_refused(tmp_path, text, cause):
    (tmp_path / "model.yaml").write_text(text)
    assert_refused(tmp_path / "model.yaml", cause)


def test_a_huge_file_is_refused_unread(tmp_path):
    for size in limits.MAX_TEXT_BYTES + 1, limits.MAX_UNPACKED_BYTES + 1:
        with open(tmp_path / "model.yaml", "wb") as file:
            file.truncate(size)  # a hole, which takes no room
        assert_refused(tmp_path / "model.yaml", f"size limit of {size >> 20} MiB")


def test_gzip_is_limited_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2**21)
    (tmp_path / "model.gz").write_bytes(gzip.compress(b"model: {}" + b"\n" * 2**21))
    assert_refused(tmp_path / "model.gz", "unpacked, is past the size limit of 2 MiB")


def test_an_archive_is_limited_by_its_unpacked_size(tmp_path):
    with zipfile.ZipFile(write_archive(tmp_path / "model.pth", members("se_a.pth")), "a") as archive:
        archive.writestr("model/data/extra", b"")
        archive.getinfo("model/data/extra").file_size = 2**40
    assert_refused(tmp_path / "model.pth", "size limit")


@pytest.mark.parametrize(
    ("limit", "name"),
    [("MAX_PICKLE_OPCODES", "se_a.pt"), ("MAX_NODES", "se_a.pth"), ("MAX_GRAPH_NODES", "v1_two_side.pb.gz")],
)
def test_counts_are_limited(monkeypatch, limit, name):
    monkeypatch.setattr(limits, limit, 100)
    assert_refused(MODELS / name, "past the limit of 100")


def test_yaml_that_could_not_be_read_again_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_YAML_VALUES", 100)
    with pytest.raises(ValueError, match="past the limit of 100"):
        formats.write_model(tmp_path / "model.yaml", {"model": {"@variables": {"w": np.ones(100)}}})
    assert not list(tmp_path.iterdir())
