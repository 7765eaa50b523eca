"""DeePMD-kit's own values for the models in ../shared.

Each model costs up to six compilations, so a few go through the library, as slow tests, and all go through the
oracle that the other tests compare the library with. GRADLIB_ALL_MODELS=1 sends all through the library, dense and
tabulated.
"""

import os
import warnings

import numpy as np
import pytest

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic._api.loading import from_tree, to_tree
from tests.atomistic import oracle

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("error")]

SE_A = """one_side two_side wide exclude exclude_one_side resnet_dt_gelu davg_zero_protection float32 fparam_aparam
    sel_overflow model_exclusions small compressed"""
THREE_BODY = ["se_e3", "se_e3_tebd", "hybrid_se_a_se_e3"]
SEEDED = [*(f"se_a_{name}" for name in SE_A.split()), "se_r", "se_atten_strip", "se_atten_v2", *THREE_BODY]
NAMES = [*SEEDED, "trained_water", "trained_mo", "trained_cu_float32"]
BEYOND_ORACLE = [f"attention_{name}" for name in ("v2", "concat", "not_smooth", "lmax4")]
BEYOND_ORACLE += ["zbl_two_types", "zbl_exclusions", "dpa4c_8", "dpa4c_16_gaussian", "dpa4c_128"]
CASES = [("trained_water", "tabulated"), ("trained_cu_float32", "tabulated")]
CASES += [(name, "dense") for name in BEYOND_ORACLE[1::3]]
if everything := os.environ.get("GRADLIB_ALL_MODELS"):
    CASES = [(name, form) for name in NAMES + BEYOND_ORACLE for form in ("dense", "tabulated")]


def read(shared, name):
    """The model's tree, and for each structure its arguments and DeePMD-kit's values."""
    folder = shared / "deepmd" / "models"
    stored, cases = dict(np.load(folder / f"{name}.npz")), []
    for structure in stored["structures"]:
        values = {key.split(".")[1]: value for key, value in stored.items() if key.startswith(f"{structure}.")}
        arguments = {"positions": values["coord"], "types": values["atype"]}
        arguments["cell"] = values["cell"] if values["periodic"] else None
        cases.append((arguments | {key: values[key] for key in ("fparam", "aparam") if key in values}, values))
    return formats.read_model(folder / f"{name}.{'yaml' if name == 'se_a_small' else 'dp'}"), cases


def assert_close(got, want, tolerance, scale=0.0):
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * max(np.abs(want).max(), scale))


@pytest.mark.parametrize("name", NAMES)
def test_every_model_loads_and_the_oracle_agrees_with_deepmd(shared, name):
    tree, cases = read(shared, name)
    written = to_tree(from_tree(tree, dtype="float64"))
    for arguments, values in cases:
        if len(arguments["types"]) < 10 or name == "se_a_sel_overflow":
            assert_close(oracle.atomic_energies(written, **arguments), values["atomic_energy"], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), CASES)
def test_energies_forces_virials_and_hessians(shared, name, form):
    warnings.filterwarnings("ignore", "more neighbours")  # as a mark, it would lose to that of the module
    tree, cases = read(shared, name)
    model = from_tree(tree, dtype="float64")
    force, virial, hessian = 1e-10, 1e-10, 1e-8
    if form == "tabulated":
        model = model.tabulated()
        force, virial, hessian = (2e-5, 2e-5, 5e-4) if name in THREE_BODY else (4e-7, 2e-6, 6e-6)
    for arguments, values in cases:
        result = model.evaluate(**arguments)
        assert_close(result.atomic_energy, values["atomic_energy"], force / 100)
        is_perfect_crystal = np.abs(values["force"]).max() < 1e-10
        assert_close(result.forces, values["force"], force, scale=float(is_perfect_crystal))
        assert_close(result.virial, values["virial"], virial)
        if "hessian" in values:
            assert_close(model.hessian(**arguments), values["hessian"], hessian)


@pytest.mark.skipif(not everything, reason="slow to compile; set GRADLIB_ALL_MODELS=1")
def test_the_trained_hybrid_matches_its_dense_form(shared):
    dense = atomistic.load(shared / "deepmd" / "models" / "trained_w_hybrid.dp")
    corners = np.indices((2, 2, 2)).reshape(3, -1).T
    positions = 3.172 * np.vstack([corners, corners + 0.5]) + np.random.default_rng(0).normal(0, 0.1, (16, 3))
    structure, fast = (positions, ["W"] * 16, 6.344 * np.eye(3)), dense.tabulated()
    assert_close(fast.evaluate(*structure).forces, dense.evaluate(*structure).forces, 2e-5)
    assert_close(fast.hessian(*structure), dense.hessian(*structure), 5e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("dpa3", "'dpa3'"), ("no_networks", "networks is null")],
)
def test_unsupported_files_are_refused_by_name(shared, name, cause):
    with pytest.raises(ValueError, match=f"refuse_{name}.dp: .*{cause}"):
        atomistic.load(shared / "deepmd" / "models" / f"refuse_{name}.dp")
