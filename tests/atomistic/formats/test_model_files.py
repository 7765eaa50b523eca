import gzip
import json
import re

import h5py
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gradlib.atomistic import formats
from tests.atomistic.formats.model_files import MODELS, assert_refused, assert_same_tree, graph_bytes
from tests.atomistic.trees import model_tree

TREE = model_tree(sel=[2, 3], env_protection=1e-05, types=2)

TEXT = st.text("aÅ水 0e.:#-\n'\"\\") | st.sampled_from(["No", "1e5", "null", "2025-01-01", "\t"])
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
ARRAYS = arrays.arrays(
    st.sampled_from(["float32", "float64", "int32", "bool"]), arrays.array_shapes(min_dims=0, max_side=3)
)
VARIABLES = st.dictionaries(st.sampled_from("wbi"), st.none() | ARRAYS | st.lists(ARRAYS, max_size=2), min_size=2)


@pytest.fixture(scope="module")
def yaml_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "model.yaml"
    formats.write_model(path, TREE)
    return yaml.safe_dump(yaml.safe_load(path.read_text()))  # in DeePMD-kit's style: a number a line


def test_any_tree_survives_a_round_trip(tmp_path):
    def check(name, nodes):
        formats.write_model(tmp_path / name, {"model": {"nodes": nodes}})
        assert_same_tree(formats.read_model(tmp_path / name), {"model": {"nodes": nodes}})

    drawn = []

    @given(st.fixed_dictionaries({"option": PLAIN, "@variables": VARIABLES}))
    def check_yaml(node):
        check("model.yaml", [node])
        drawn.append(node)

    check_yaml()
    check("model.dp", drawn)  # all in one file, as each read starts a process


def test_dp_files_have_the_layout_of_the_format(tmp_path):
    formats.write_model(tmp_path / "model.dp", TREE)
    with h5py.File(tmp_path / "model.dp") as file:
        name = json.loads(file.attrs["json"])["model"]["descriptor"]["@variables"]["dstd"]
        assert name.startswith("/variable_")
        np.testing.assert_array_equal(file[name], TREE["model"]["descriptor"]["@variables"]["dstd"])


@pytest.mark.parametrize(("name", "start"), [("a.dp.gz", b"\x89HDF"), ("A.YML.GZ", b"'@variables'")])
def test_the_format_is_written_by_name_and_read_by_content(tmp_path, name, start):
    formats.write_model(tmp_path / name, TREE)
    assert gzip.decompress((tmp_path / name).read_bytes()).startswith(start)
    assert_same_tree(formats.read_model((tmp_path / name).rename(tmp_path / "modèle d'eau.pb")), TREE)


def test_frozen_files_are_read_by_content(tmp_path):
    (tmp_path / "a.yaml").write_bytes(graph_bytes("v1_two_side"))
    (tmp_path / "b.dp").write_bytes(gzip.compress((MODELS / "se_r.pth").read_bytes()))
    assert_same_tree(formats.read_model(tmp_path / "a.yaml"), formats.read_model(MODELS / "v1_two_side.pb.gz"))
    assert_same_tree(formats.read_model(tmp_path / "b.dp"), formats.read_model(MODELS / "se_r.pth"))


VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n\n\n{text}\n\t\n  \n\n".encode(),
    "trailing tabs": lambda text: text.replace("\n", "\t\n").encode(),
    "tab after colon": lambda text: text.replace("rcut: ", "rcut:\t").encode(),
    "comments and markers": lambda text: f"# résumé\n---\n{text}...\n".encode(),
    "short exponent": lambda text: text.replace("1.0e-05", "1e-05").encode(),
    "unquoted date": lambda text: text.replace("'2025-01-01 00:00:00'", "2025-01-01 00:00:00").encode(),
    "bare scalar": lambda text: re.sub(r"(?s)min_nbor_dist:.*?value:", "min_nbor_dist:", text, count=1).encode(),
    "json": lambda text: json.dumps(yaml.safe_load(text)).encode(),
    "alias": lambda text: text.replace("rcut: 3.0", "rcut: &r 3.0", 1).replace("rcut: 3.0", "rcut: *r").encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_yaml_as_people_save_it(tmp_path, yaml_text, variant):
    data = VARIANTS[variant](yaml_text)
    assert data != yaml_text.encode()
    (tmp_path / "model.yaml").write_bytes(data)
    assert_same_tree(formats.read_model(tmp_path / "model.yaml"), TREE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\n  min_nbor_dist:", "\n\tmin_nbor_dist:", "line 2 is indented with a tab"),
        ("\n    rcut: 3.0", "\n    rcut: 3.0\n    rcut: 4.0", "'rcut' twice"),
        ("value: 0.7", "value: 0,7", "'0,7', which is no number"),
        ("value: 0.7", "value:", "None, which is no number"),
        ("value: 0.7", "value: [[1], [1, 2]]", "different lengths"),
        ("dtype: float64", "dtype: U999999999", "dtype"),
        ("backend: dpmodel", "backend: !!python/object/apply:os.getcwd []", "os.getcwd"),
        ("backend: dpmodel", "backend: !!binary aGk=", "bytes"),
    ],
)
def test_faults_in_yaml_are_named(tmp_path, yaml_text, old, new, cause):
    (tmp_path / "model.yaml").write_text(yaml_text.replace(old, new, 1))
    assert_refused(tmp_path / "model.yaml", cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"2\n\nO 0 0 0\nH 0 0 1\n", "no DeePMD model"),
        (b'{"model": {"descriptor": {}, "fitting_net": {}}}', "training input"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (bytes(range(256)), "none of HDF5"),
        (b"PK\x03\x04 and no more", "damaged zip"),
        (gzip.compress(b"model: {}")[:-4], "damaged gzip"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, content, cause):
    (tmp_path / "given").write_bytes(content)
    assert_refused(tmp_path / "given", cause)


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        formats.read_model(tmp_path / "absent.dp")
    (tmp_path / "model.savedmodel").mkdir()
    assert "dp convert-backend model.savedmodel model.dp" in assert_refused(tmp_path / "model.savedmodel", "folder")


@pytest.mark.parametrize("name", ["model.dp", "model.yaml"])
def test_a_failed_write_leaves_the_old_file(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=f"{name}.*ndarray outside"):
        formats.write_model(tmp_path / name, {**TREE, "stray": np.ones(2)})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_frozen_formats_are_not_written(tmp_path):
    with pytest.raises(ValueError, match=r"dp convert-backend model\.dp model\.pth"):
        formats.write_model(tmp_path / "water.pth", TREE)
    assert not list(tmp_path.iterdir())
