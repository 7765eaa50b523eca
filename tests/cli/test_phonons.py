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


def bands(folder="out"):
    points = yaml.load(Path(folder, "band.yaml").read_text(encoding="utf-8"), yaml.CSafeLoader)["phonon"]
    return np.array([q["q-position"] for q in points]), np.array([[b["frequency"] for b in q["band"]] for q in points])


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
    assert len(stages) == 4
    monkeypatch.chdir("out")
    second, third = phonopy.load("phonopy.yaml"), phono3py.load("phono3py.yaml")
    want = expected(model, second, 2)
    for got in second.force_constants, third.fc2, phonopy.file_IO.parse_FORCE_CONSTANTS():
        np.testing.assert_allclose(got, want, atol=1e-12)
    assert np.abs(third.fc3).max() > 1e-4
    np.testing.assert_allclose(third.fc3, expected(model, third, 3), atol=1e-12)

    qpoints, exact = bands(".")
    second.run_qpoints(qpoints)
    error = np.abs(second.qpoints.frequencies - exact).max()
    assert error > 0.01 and f"phonopy's frequencies from it will be up to {error:.2g} THz off" in err
    assert np.loadtxt("total_dos.dat")[:, 1].max() > 0
    picture = matplotlib.image.imread("phonons.png")
    assert (picture[..., 2] - picture[..., 0] > 0.3).mean() > 0.005  # the blue of the curves


@pytest.mark.filterwarnings("ignore:numpy.dot received", "ignore:a TensorFlow graph")
@pytest.mark.slow
def test_the_spectra_are_those_of_a_wide_supercell_whatever_the_supercell(gradlib, model, crystal, monkeypatch):
    """The atoms differ in their parameters, and phonopy must keep them apart even where it imposes its symmetry."""
    unstable, model = atomistic.load(model), Path("stable.dp").resolve()
    weights = unstable.parameters
    weights["fitting"][-1]["w"] *= -1
    unstable.with_parameters(weights).save(model)
    assert gradlib("phonons", model, crystal, *OPTIONS, "--supercell", 1, 1, 1).status == 0
    (qpoints, exact), thermal = bands(), yaml.safe_load(Path("out/thermal_properties.yaml").read_text())
    states = np.loadtxt("out/total_dos.dat")
    status, _, err = gradlib("phonons", model, crystal, *OPTIONS[4:])
    assert status == 0 and "too small" not in err
    np.testing.assert_allclose(bands()[1], exact, atol=1e-9)
    monkeypatch.chdir("out")
    loaded = phonopy.load("phonopy.yaml")
    loaded.symmetrize_force_constants(use_symfc_projector=True)  # as its command does
    loaded.run_qpoints(qpoints)
    np.testing.assert_allclose(loaded.qpoints.frequencies, exact, atol=0.01)

    wide = phonopy.Phonopy(loaded.unitcell, [5, 5, 5], "P")
    structure = wide.supercell.positions, wide.supercell.symbols, wide.supercell.cell
    wide.force_constants = atomistic.load(model).force_constants(
        *structure, aparam=np.repeat([0, 2], 125), atoms=[0, 125]
    )
    wide.run_qpoints(qpoints)
    np.testing.assert_allclose(wide.qpoints.frequencies, exact, atol=1e-5)
    wide.run_mesh([3, 3, 3], is_gamma_center=True)
    wide.run_total_dos()
    np.testing.assert_allclose(states[:, 1], wide.total_dos.dos, atol=1e-4 * states[:, 1].max())
    wide.run_thermal_properties(temperatures=[300], exclude_gamma_acoustic=True)
    for name in "free_energy", "entropy", "heat_capacity":
        want = getattr(wide.thermal_properties, name)[0]
        assert want and thermal["thermal_properties"][30][name] == pytest.approx(want, abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*Point group symmetries of supercell")
def test_noise_and_left_handed_cells_change_nothing(gradlib, model):
    def run(atoms, *options):
        atoms.write("cell.extxyz")
        status, out, _ = gradlib("phonons", model, "cell.extxyz", "--aparam", 1, *OPTIONS, *options)
        assert status == 0
        return out

    atoms = bulk("O", "fcc", a=3.7, cubic=True)
    assert "were moved" not in run(atoms)
    want = bands()[1]
    atoms.rattle(1e-4, seed=1)
    atoms.set_cell(atoms.cell[[1, 0, 2]] + 1e-5 * np.tri(3))
    out = run(atoms)
    assert "Fm-3m (225)" in out and "were moved by up to 0.000" in out
    np.testing.assert_allclose(bands()[1], want, atol=1e-3 * np.abs(want).max())
    assert phonopy.load("out/phonopy.yaml", produce_fc=False).primitive_symmetry.dataset.number == 225
    assert "4 in the primitive cell" in run(atoms, "--symprec", 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("pbc", [(1, 1, 0), (1, 0, 1), (0, 0, 1)])
@pytest.mark.filterwarnings("ignore:Warning. Point group symmetries:UserWarning:phonopy")  # from the test's own `load`
def test_slabs_and_wires_with_open_axes_or_with_vacuum(gradlib, model, pbc):
    is_periodic, atoms = np.array(pbc, bool), bulk("O", "bcc", a=2.6, cubic=True)
    atoms.pbc, atoms.cell = pbc, atoms.cell * is_periodic[:, None]
    doubled = atoms.repeat(1 + np.eye(3, dtype=int)[is_periodic.argmax()])
    doubled.write("open.extxyz")
    doubled.cell += np.outer(~is_periodic, 0.3 * is_periodic) + 9 * np.diag(~is_periodic)  # tilted
    doubled.positions -= 0.5  # so that the boundary cuts it
    ase.Atoms(doubled.symbols, doubled.positions, cell=doubled.cell, pbc=True).write("POSCAR")
    for name in "open.extxyz", "POSCAR":
        status, out, _ = gradlib("phonons", model, name, "--aparam", 1, *OPTIONS[4:])
        assert status == 0 and ("a slab" if sum(pbc) == 2 else "a wire") in out and "2 in the primitive cell" in out
        (qpoints, found), loaded = bands(), phonopy.load("out/phonopy.yaml")
        assert not qpoints[:, ~is_periodic].any() and (np.diag(loaded.supercell_matrix)[~is_periodic] == 1).all()
        own = qpoints @ np.linalg.inv(loaded.primitive.cell).T @ atoms.cell.array.T
        values = np.linalg.eigvalsh(atomistic.load(model).dynamical_matrix(atoms, own, aparam=[1]))
        np.testing.assert_allclose(found, np.sign(values) * np.abs(values) ** 0.5 * 15.6333, atol=1e-3)
        loaded.run_qpoints(qpoints)
        np.testing.assert_allclose(loaded.qpoints.frequencies, found, atol=0.01)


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
    status, out, err = gradlib("phonons", "copper.dp", "copper.cif", "-o", "out")
    assert (status, err) == (0, "") and "1 in the primitive cell" in out and "0.00 to 8.1" in out
    assert np.trapezoid(*np.loadtxt("out/total_dos.dat").T[::-1]) == pytest.approx(3, rel=0.02)


def test_mistakes_are_refused_before_anything_is_written(refusal, model, crystal, monkeypatch):
    command = "phonons", model, crystal, *OPTIONS
    assert "frame 0: it must be a crystal" in refusal(*command, "--frame", 0, "--aparam", 1)
    assert "needs aparam" in refusal(*command, "--frame", 0)
    assert "must be a positive integer, but was '0'" in refusal(*command, "--supercell", 1, 0, 1)
    assert "the supercell has 128,000 atoms, but phonopy" in refusal(*command, "--supercell", 40, 40, 40)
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
