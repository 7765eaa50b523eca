import os
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic.formats.pytorch.archive import Archive, Tensor
from tests.atomistic.formats.model_files import (
    MODELS,
    assert_model_gives_reference,
    assert_refused,
    assert_same_tree,
    assert_tree_gives_reference,
    members,
    readable,
    within_oracle,
    write_archive,
)


def pickled_text(text):
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def edited(folder, name, old, new):
    """The archive with one string of its pickle replaced."""
    contents = members(name)
    assert pickled_text(old) in contents["data.pkl"]
    contents["data.pkl"] = contents["data.pkl"].replace(pickled_text(old), pickled_text(new))
    return write_archive(folder / name, contents)


def script_of(name):
    return Archive((MODELS / name).read_bytes()).root.attributes["model_def_script"]


@pytest.mark.parametrize("name", within_oracle("*.pth"))
def test_tree_gives_the_frozen_models_energies(name):
    # The compressed model's values come from DeePMD-kit's coarse tables.
    tolerance = {"se_a_float32.pth": 2e-6, "compressed.pth": 1e-7}.get(name, 1e-12)
    assert_tree_gives_reference(formats.read_model(MODELS / name), name, tolerance)
    assert atomistic.load(MODELS / name).type_map[:2] == ("O", "H")


@pytest.mark.parametrize("name", [name for name in readable("*.pt") if "expt" not in name])
def test_a_checkpoint_gives_the_tree_of_its_frozen_model(name):
    assert_same_tree(formats.read_model(MODELS / name), formats.read_model(MODELS / f"{name}h"))


def test_loaded_model_gives_the_frozen_models_forces(quick_compilation):
    assert_model_gives_reference(atomistic.load(MODELS / "se_a_options.pt"), "se_a_options", 1e-12)


@pytest.mark.parametrize("name", ["se_a_options.pth", "se_atten.pth", "hybrid.pth"])
def test_a_frozen_model_needs_no_training_input(tmp_path, name):
    assert_tree_gives_reference(formats.read_model(edited(tmp_path, name, script_of(name), "")), name, 1e-12)


def test_what_a_frozen_model_computes_with_comes_before_its_training_input(tmp_path):
    script = script_of("se_a.pth")
    stale = script.replace("4.1", "5.0").replace("gelu", "relu").replace("[12, 18]", '"auto"')
    assert all(word in stale for word in ("5.0", "relu", "auto"))
    path = edited(tmp_path, "se_a.pth", script, stale)
    assert_same_tree(formats.read_model(path), formats.read_model(MODELS / "se_a.pth"))


def test_the_code_folder_is_not_read(tmp_path):
    path = write_archive(tmp_path / "model.pth", {**members("se_r.pth"), "code/__torch__.py": b"\xff not Python"})
    assert_same_tree(formats.read_model(path), formats.read_model(MODELS / "se_r.pth"))


def test_another_descriptor_is_refused_by_name_with_no_advice_that_would_fail():
    assert "convert-backend" not in assert_refused(MODELS / "refuse_dpa2.pth", "'dpa2'")


def test_a_checkpoint_of_the_exportable_backend():
    assert_tree_gives_reference(formats.read_model(MODELS / "expt_hybrid.pt"), "expt_hybrid", 1e-12)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("se_atten.pth", "strip", "concat", "filter_layers_strip"),
        ("se_a.pt", "ener", "dos", "fitting type = 'dos'"),
        ("se_a.pt", "standard", "linear_ener", "model type = 'linear_ener'"),
        ("se_a.pt", "axis_neuron", "novel_option", "novel_option = 2"),
        ("se_a.pt", "data_stat_nbatch", "spin", "spin = 10"),
        ("se_a.pt", "descriptor", "model_dict", "multi-task"),
        ("se_a.pt", "_extra_state", "other", "no DeePMD checkpoint"),
        ("se_a.pth", "idt", "gain", "layers.0.gain"),
        ("se_a.pth", "stddev", "other", "lacks the tensor atomic_model.descriptor.sea.stddev"),
        ("se_a.pth", "model_def_script", "other", "no DeePMD model"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, name, old, new, cause):
    assert_refused(edited(tmp_path, name, old, new), cause)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_is_never_run(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = write_archive(tmp_path / "model.pt", {"data.pkl": pickle.dumps({"model": [MakesFolder()]}, protocol)})
    assert_refused(path, f"{os.mkdir.__module__}.mkdir")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (b"(ios\nmkdir\n.", "INST os mkdir"),
        (b"\x80\x02}N" + b"\x85" * 1000 + b"Ns.", "neither text nor an integer"),
        (b"\x80\x02Nr\xff\xff\xff\xff.", "no DeePMD checkpoint"),  # pickle.loads would make a memo of 2**33 slots
        (b"\x80\x02X\xff\xff\xff\x7f.", "remain"),
        (b"\x80\x02c__torch__\nM\n)\x81q\x00}" + pickled_text("model_def_script") + b"h\x00sb.", "nesting"),
    ],
)
def test_odd_pickles_are_refused(tmp_path, program, cause):
    assert_refused(write_archive(tmp_path / "model.pt", {"data.pkl": program}), cause)


def test_tensors_are_views_within_their_storage():
    archive = Archive((MODELS / "se_a.pth").read_bytes())
    whole = archive.root.attributes["atomic_model"].attributes["descriptor"].attributes["sea"].attributes["stddev"]
    flat = archive.array(whole).ravel()
    np.testing.assert_array_equal(archive.array(Tensor(whole.storage, 3, (2, 5), (1, 2))), flat[3:13].reshape(5, 2).T)
    for offset, shape, strides, cause in [
        (1, (flat.size,), (1,), "past the end"),
        (5, (9,), (-1,), "impossible"),
        (0, (2**20, 2**20), (0, 0), "size limit"),
    ]:
        with pytest.raises(ValueError, match=cause):
            archive.array(Tensor(whole.storage, offset, shape, strides))


def test_a_changed_weight_fails_the_archives_checksum(tmp_path):
    contents = members("se_a.pth")
    data = write_archive(tmp_path / "model.pth", contents).read_bytes()
    deviations = formats.read_model(MODELS / "se_a.pth")["model"]["descriptor"]["@variables"]["dstd"].tobytes()
    (tmp_path / "model.pth").write_bytes(data.replace(deviations, deviations[::-1]))
    assert_refused(tmp_path / "model.pth", "CRC")


@pytest.mark.slow
def test_reading_imports_only_what_the_format_needs():
    program = (
        "import sys; from gradlib.atomistic import formats; formats.read_model(sys.argv[1]);"
        "print(*{'torch', 'tensorflow', 'deepmd', 'h5py', 'yaml', 'google.protobuf'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, MODELS / "se_a.pth"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == ""
