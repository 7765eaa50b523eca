"""The commands on models of dipoles and polarisabilities."""

import re

import ase.io
import numpy as np
import pytest

from gradlib import atomistic
from tests.atomistic.tensors import TENSORS, assert_close, loaded, reference

pytestmark = pytest.mark.usefixtures("quick_compilation")

DIPOLE, POLAR = TENSORS / "v3_tensor_dipole.pb.gz", TENSORS / "tensor_polar.pth"


def write_reference_system(tmp_path, model, **labels):
    """A DeePMD system of the structure that DeePMD-kit's values are for."""
    positions, types, cell = reference(model.name)[0].values()
    (tmp_path / "data/set.000").mkdir(parents=True)
    np.savetxt("data/type.raw", types, "%d")
    (tmp_path / "data/type_map.raw").write_text("O H")
    for name, array in {"coord": positions, "box": cell, **labels}.items():
        np.save(f"data/set.000/{name}", array.reshape(1, -1))


@pytest.mark.parametrize("model", [DIPOLE, pytest.param(POLAR, marks=pytest.mark.slow)], ids=["dipole", "polar"])
def test_evaluate_writes_values_that_serve_as_labels(gradlib, tmp_path, model):
    write_reference_system(tmp_path, model)
    (inputs, expected), kind = reference(model.name), loaded(model.name).kind
    status, out, _ = gradlib("evaluate", model, "data", "-o", "out.xyz", *["--jacobian", "j.npz"] * (model == DIPOLE))
    total = expected.sum(0) if model == DIPOLE else expected.sum(0)[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
    assert status == 0 and re.search(" +".join(f"{value:.6f}" for value in total), out)
    [frame] = atomistic.read_frames("out.xyz", ["O", "H"], kind=kind)
    assert_close(frame.atomic, expected, 1e-7)
    assert_close(frame.total, expected.sum(0), 1e-7)
    if model == DIPOLE:
        assert_close(np.load("j.npz")["jacobian_0"], loaded(model.name).jacobian(**inputs), 1e-12)
    assert f"own values: {kind}, " in gradlib("evaluate", model, "out.xyz", "-o", "again.xyz").out
    assert f"ref_atomic_{kind}" in ase.io.read("again.xyz").arrays


def test_errors_of_totals_and_of_the_selected_atoms(gradlib, tmp_path):
    inputs, expected = reference(DIPOLE.name)
    write_reference_system(
        tmp_path,
        DIPOLE,
        dipole=expected.sum(0) + np.array([3, 0, 0]),
        atomic_dipole=expected[inputs["types"] == 0] - 0.25,
    )
    status, out, _ = gradlib("test", DIPOLE, "data")
    assert status == 0 and "dipole of O, se_e2_a" in out and (tmp_path / "parity.png").exists()
    assert re.search(r"dipole RMSE +dipole MAE +atomic dipole RMSE", out)
    assert re.search(r"all +1 +1.7321e\+00 +1.0000e\+00 +2.5000e-01 +2.5000e-01", out)


@pytest.mark.slow
def test_tabulate(gradlib):
    assert gradlib("tabulate", DIPOLE, "-o", "fast.dp").status == 0
    model, (inputs, expected) = atomistic.load("fast.dp"), reference(DIPOLE.name)
    assert model.is_tabulated
    assert_close(model.evaluate(**inputs).atomic, expected, 1e-7)


@pytest.mark.parametrize(
    "words",
    [
        ["lammps", DIPOLE, "-o", "model.pkl"],
        ["phonons", DIPOLE, "data", "-o", "phonons"],
        ["deviation", "data", "--models", DIPOLE, POLAR, "-o", "model_devi.out"],
        ["evaluate", DIPOLE, "data", "--hessian", "h.npy"],
        ["test", DIPOLE, "data", "--hessians"],
    ],
    ids=lambda words: words[0],
)
def test_what_needs_an_energy_says_what_the_model_is(refusal, tmp_path, words):
    write_reference_system(tmp_path, DIPOLE)
    assert re.search("is a dipole model|gives the dipole", refusal(*words))


def test_an_energy_model_has_no_jacobian(refusal, models):
    assert "use --hessian" in refusal("evaluate", models["plain"], "data", "--jacobian", "j.npy")
