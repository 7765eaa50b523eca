"""`gradlib phonons`, with its files read back by phonopy and phono3py themselves."""

import importlib.util
from pathlib import Path

import ase.io
import matplotlib.image
import numpy as np
import phono3py
import phonopy
import pytest
import yaml
from ase.build import bulk, molecule

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.cli import console, phonons_files
from tests.atomistic.trees import model_tree

pytestmark = pytest.mark.usefixtures("quick_compilation")

OPTIONS = "--supercell", 3, 1, 1, "--mesh", 3, 3, 3, "-o", "out"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "small.dp"
    fitting = {"neuron": [3], "numb_aparam": 1}
    formats.write_model(path, model_tree("se_r", types=1, neuron=[2], sel=[32], fitting=fitting))
    return path


@pytest.fixture
def crystal(tmp_path):
    """Its two atoms would be one, but for their parameters."""
    atoms = bulk("O", "bcc", a=2.6, cubic=True)
    atoms.arrays["aparam"] = np.array([0.0, 2.0])
    ase.io.write(tmp_path / "crystal.extxyz", [molecule("O2"), atoms])
    return "crystal.extxyz"


def expected(model, loaded, order):
    supercell = loaded.supercell
    structure, aparam = (supercell.positions, supercell.symbols, supercell.cell), np.repeat([0, 2], 3)
    return atomistic.load(model).force_constants(*structure, aparam=aparam, atoms=[0, 3], order=order)


@pytest.mark.filterwarnings("ignore:.*Point group symmetries of supercell")
def test_phonopy_and_phono3py_read_the_files(gradlib, model, crystal, monkeypatch):
    stages, progress = [], console.progress
    monkeypatch.setattr(console, "progress", lambda stage: stages.append(stage) or progress(stage))
    status, out, err = gradlib("phonons", model, crystal, *OPTIONS, "--order", 3)
    assert status == 0 and "2 in the primitive cell, 6 in the supercell" in out and "a force is" not in err
    assert len(stages) == 3
    monkeypatch.chdir("out")
    second, third = phonopy.load("phonopy.yaml"), phono3py.load("phono3py.yaml")
    want = expected(model, second, 2)
    for got in second.force_constants, third.fc2, phonopy.file_IO.parse_FORCE_CONSTANTS():
        np.testing.assert_allclose(got, want, atol=1e-12)
    assert np.abs(third.fc3).max() > 1e-4
    np.testing.assert_allclose(third.fc3, expected(model, third, 3), atol=1e-12)

    point = yaml.safe_load(Path("band.yaml").read_text(encoding="utf-8"))["phonon"][30]
    second.run_qpoints([point["q-position"]])
    np.testing.assert_allclose([band["frequency"] for band in point["band"]], second.qpoints.frequencies[0], atol=1e-5)
    assert np.loadtxt("total_dos.dat")[:, 1].max() > 0
    picture = matplotlib.image.imread("phonons.png")
    assert (picture[..., 2] - picture[..., 0] > 0.3).mean() > 0.005  # the blue of the curves


def test_unrest_and_imaginary_modes_are_reported(gradlib, model):
    atoms = bulk("O", "bcc", a=2.4, cubic=True)
    atoms.positions[1, 0] += 0.6
    atoms.write("POSCAR")
    status, out, err = gradlib("phonons", model, "POSCAR", *OPTIONS, "--aparam", 1)
    assert status == 0 and "i to " in out and not Path("out/fc3.hdf5").exists()
    for words in "the structure is not relaxed: a force is", "the cell is not relaxed", "there are imaginary modes":
        assert f"gradlib: warning: POSCAR, frame 0: {words}" in err


@pytest.mark.slow
def test_copper_at_rest_has_its_frequencies_and_no_warning(gradlib):
    atomistic.demo_model().save("copper.dp")
    bulk("Cu", a=3.59, cubic=True).write("copper.cif")
    status, out, err = gradlib("phonons", "copper.dp", "copper.cif", "--supercell", 2, 2, 2, "-o", "out")
    assert (status, err) == (0, "") and "1 in the primitive cell" in out and "0.00 to 8.1" in out
    assert np.trapezoid(*np.loadtxt("out/total_dos.dat").T[::-1]) == pytest.approx(3, rel=0.02)


def test_mistakes_are_refused_before_anything_is_written(refusal, model, crystal, monkeypatch):
    command = "phonons", model, crystal, *OPTIONS
    assert "frame 0: it must be a crystal" in refusal(*command, "--frame", 0, "--aparam", 1)
    assert "needs aparam" in refusal(*command, "--frame", 0)
    assert "must be a positive integer, but was '0'" in refusal(*command, "--supercell", 1, 0, 1)
    assert "--output must name a folder" in refusal(*command, "-o", crystal)
    assert "the folder no does not exist" in refusal(*command, "-o", "no/such")
    with monkeypatch.context() as patch:
        patch.setattr("gradlib._core.memory.memory_bytes", lambda: 1e4)
        assert "GB to make; take a smaller --supercell" in refusal(*command, "--order", 3)
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        assert 'pip install "gradlib[phonons]"' in refusal(*command)
    assert not Path("out").exists()
    Path("out").mkdir()
    Path("out/fc3.hdf5").write_text("of another crystal")
    assert "its fc3.hdf5 would no longer belong" in refusal(*command)


def test_a_failure_while_writing_leaves_the_old_files(gradlib, model, crystal, monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    Path("out").mkdir()
    Path("out/phonopy.yaml").write_text("old")
    monkeypatch.setattr(phonons_files, "_picture", fail)
    assert gradlib("phonons", model, crystal, *OPTIONS).status == 1
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [("phonopy.yaml", "old")]
