"""However a file is cut or corrupted, loading it ends soon, in little memory, with a model or a ValueError."""

import contextlib
import gzip
import os
import re
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlib import atomistic
from gradlib.atomistic import formats
from tests.atomistic.formats.model_files import MODELS, assert_refused, graph_bytes, members, write_archive
from tests.atomistic.trees import model_tree

SPARE_MEMORY = 2**29
CPU_SECONDS = 10


@contextlib.contextmanager
def within_caps():
    """Past the memory cap, an allocation raises MemoryError. The time only bounds stalling."""
    if sys.platform != "linux":
        pytest.skip("the memory cap needs Linux")
    import resource

    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    before, start = resource.getrlimit(resource.RLIMIT_DATA), sum(os.times()[:4])
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_MEMORY, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert sum(os.times()[:4]) - start < CPU_SECONDS


def damaged(data, random):
    data, at = bytearray(data), random.randrange(len(data))
    match random.choice(["cut", "bits", "bytes", "bytes", "run", "gap"]):
        case "cut":
            del data[at:]
        case "bits":
            for _ in range(random.randint(1, 30)):
                data[random.randrange(len(data))] ^= 1 << random.randrange(8)
        case "bytes":
            for _ in range(random.randint(1, 3)):
                data[random.randrange(len(data))] = random.randrange(256)
        case "run":
            length = len(data[at : at + random.randint(1, 64)])
            data[at : at + length] = random.choice([b"\0", b"\xff"]) * length
        case "gap":
            del data[at : at + random.randint(1, 64)]
    return bytes(data)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The bytes to damage, by kind. A damaged pickle is put back under a valid checksum."""
    folder = tmp_path_factory.mktemp("whole")
    for name in "model.dp", "model.yaml":
        formats.write_model(folder / name, model_tree(sel=[2, 3]))
    atomistic.load(folder / "model.yaml")  # JAX starts its threads outside the cap
    return {
        "dp": (folder / "model.dp").read_bytes(),
        "yaml": (folder / "model.yaml").read_bytes(),
        "gzip": gzip.compress((folder / "model.yaml").read_bytes(), mtime=0),
        "pb": graph_bytes("v3_exclude_one_side"),
        "pth": (MODELS / "se_atten_v2.pth").read_bytes(),
        "pt": (MODELS / "se_r.pt").read_bytes(),
        "pickle of se_atten_v2.pth": members("se_atten_v2.pth")["data.pkl"],
        "pickle of se_r.pt": members("se_r.pt")["data.pkl"],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "examples"),
    [
        ("dp", 10),
        ("yaml", 40),
        ("gzip", 20),
        ("pb", 60),
        ("pth", 30),
        ("pt", 30),
        ("pickle of se_atten_v2.pth", 40),
        ("pickle of se_r.pt", 30),
    ],
)
def test_damage_ends_in_a_model_or_a_refusal(whole, tmp_path, kind, examples):
    path, refusals = tmp_path / "damaged", []

    @settings(max_examples=examples)
    @given(st.randoms(use_true_random=True))
    def load(random):
        data = damaged(whole[kind], random)
        if kind.startswith("pickle"):
            write_archive(path, {**members(kind.split()[-1]), "data.pkl": data})
        else:
            path.write_bytes(data)
        with within_caps(), warnings.catch_warnings(action="ignore"):
            try:
                assert isinstance(atomistic.load(path), atomistic.Potential)
            except ValueError as error:
                assert str(path) in str(error)
                refusals.append(error)

    load()
    assert refusals


@pytest.mark.slow
def test_a_file_on_which_hdf5_never_returns_is_refused(whole, tmp_path):
    """The heap that holds the JSON text gets a first object of number 0 and size 0, which HDF5 steps over for ever."""
    data = bytearray(whole["dp"])
    heap = data.index(b"GCOL")
    data[heap + 16 : heap + 32] = bytes(16)
    (tmp_path / "model.dp").write_bytes(data)
    with within_caps():
        assert_refused(tmp_path / "model.dp", "damaged HDF5")


def test_one_changed_bit_in_a_weight_is_noticed(whole, tmp_path):
    weights = model_tree(sel=[2, 3])["model"]["fitting"]["nets"]["networks"][0]["layers"][0]["@variables"]["w"]
    data = bytearray(whole["dp"])
    data[data.index(weights.tobytes())] ^= 1
    (tmp_path / "model.dp").write_bytes(data)
    assert_refused(tmp_path / "model.dp", "damaged HDF5")
