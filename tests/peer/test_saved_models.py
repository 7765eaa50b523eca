"""What gradlib saves, opened by DeePMD-kit itself."""

import importlib
import json
import re
import warnings

import jax
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io import write

from gradlib import atomistic
from gradlib.atomistic import formats
from gradlib.atomistic.formats.short_range_table import read_short_range_table
from tests.atomistic.formats.model_files import MODELS, assert_tree_gives_reference, readable, references

pytest.importorskip("deepmd", reason="DeePMD-kit is not installed; these tests run in an environment of their own")
pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning"),
]

ATOMS = references("se_a")["roomy"][0]
CUTOFFS = {"rcut": 4.1, "rcut_smth": 0.7, "neuron": [3, 6]}
SE_A = {"type": "se_e2_a", "sel": [12, 18], "axis_neuron": 2, **CUTOFFS}
SE_E3 = {"type": "se_e3", "sel": [12, 18], **CUTOFFS}
ATTEN = {"sel": 28, "axis_neuron": 2, "attn_layer": 0, **CUTOFFS}
DESCRIPTORS = {
    "se_e2_r": {"type": "se_e2_r", "sel": [12, 18], "type_one_side": True, **CUTOFFS},
    "se_atten": {"type": "se_atten", "tebd_input_mode": "strip", **ATTEN},
    "se_atten_v2": {"type": "se_atten_v2", **ATTEN},
    "se_e3_tebd": {"type": "se_e3_tebd", "tebd_input_mode": "strip", "sel": 28, **CUTOFFS},
    "hybrid": {"type": "hybrid", "list": [SE_A, SE_E3]},
    "attention": {**ATTEN, "type": "se_atten", "attn_layer": 2, "attn": 3, "lmax": 2},
    "dpa4c": {"type": "dpa4c", "rcut": 4.1, "channels": 8, "lmax": 3, "radial_modes": 1, "precision": "float64"},
}
ONLY_OURS = "_exclude_|_se_r|compressed_|^v.*_atten_.*pb|expt_attention"


@pytest.fixture(autouse=True)
def less_padding(monkeypatch):
    """DeePMD-kit's backend for .dp files gives each atom of dpa4c 999,999 slots: over 12 GB for these 12 atoms."""
    monkeypatch.setattr("deepmd.dpmodel.descriptor.dpa4c.DescrptDPA4C.get_sel", lambda _: [200])


def save(model, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a TensorFlow graph converted")
        model.save(path)
    return path


def evaluate_in_deepmd(path, positions, types, cell, **parameters):
    """Atomic energies and forces. The backend for .dp and .yaml files has no forces."""
    from deepmd.infer import DeepPot

    results = DeepPot(str(path)).eval(positions.reshape(1, -1), cell.reshape(1, 9), types, atomic=True, **parameters)
    return results[3].ravel(), results[1][0]


def assert_same_energies(path, inputs, expected, tolerance=1e-11):
    np.testing.assert_allclose(evaluate_in_deepmd(path, **inputs)[0], expected, 0, tolerance)


def convert(source, target):
    from deepmd.main import main

    main(["convert-backend", str(source), str(target)])
    return target


def require_backend(name):
    try:
        return importlib.import_module(f"deepmd.{name}")
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"DeePMD-kit's backend {name} does not load here: {error}")


def assert_converts_to_torch(path, inputs, energies, forces, tolerance=1e-11):
    require_backend("pt")
    import torch

    with torch.jit.optimized_execution(False):
        theirs = evaluate_in_deepmd(convert(path, path.with_suffix(".pth")), **inputs)
    np.testing.assert_allclose(theirs[0], energies, 0, tolerance)
    np.testing.assert_allclose(theirs[1], forces, 0, tolerance)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    rng, images = np.random.default_rng(0), []
    for _ in range(3):
        positions = ATOMS["positions"] + rng.normal(0, 0.05, (12, 3))
        images.append(Atoms(np.array(["O", "H"])[ATOMS["types"]], positions, cell=ATOMS["cell"], pbc=True))
        images[-1].calc = SinglePointCalculator(images[-1], energy=rng.normal(-40), forces=rng.normal(size=(12, 3)))
    path = tmp_path_factory.mktemp("frames") / "frames.extxyz"
    write(path, images)
    return atomistic.read_frames(path, ["O", "H"])


def created(name, frames):
    config = {"type_map": ["O", "H"], "descriptor": DESCRIPTORS[name], "fitting_net": {"neuron": [5, 5]}}
    return atomistic.create(config, frames, key=jax.random.key(0))


def shaken(model):
    rng = np.random.default_rng(0)
    return model.with_parameters(jax.tree.map(lambda w: np.asarray(w) + rng.normal(0, 0.1, w.shape), model.parameters))


@pytest.mark.parametrize("name", readable("*.p[bt]*"))
def test_a_loaded_model_keeps_the_energies_of_its_file_or_deepmd_refuses_it(tmp_path, name):
    inputs, expected = references(name)["roomy"]
    tolerance = 1e-5 if "float32" in name else 1e-7 if "compressed" in name else 1e-8 if "gelu" in name else 1e-11
    path = save(atomistic.load(MODELS / name), tmp_path / "model.dp")
    if re.search(ONLY_OURS, name):
        with pytest.raises(RuntimeError, match="only gradlib opens"):
            evaluate_in_deepmd(path, **inputs)
    else:
        assert_same_energies(path, inputs, expected["atomic_energy"], tolerance)


@pytest.mark.parametrize("name", [name for name in readable("*.pth") if "compressed" not in name])
def test_a_model_that_has_forgotten_its_file_in_jit(tmp_path, name):
    inputs, expected = references(name)["roomy"]
    path = save(jax.jit(lambda model: model)(atomistic.load(MODELS / name)), tmp_path / "model.dp")
    assert_same_energies(path, inputs, expected["atomic_energy"], 1e-5 if "float32" in name else 1e-11)
    if name in ("se_a_options.pth", "attention.pth", "v30_hybrid.pth", "zbl.pth"):
        assert_converts_to_torch(path, inputs, expected["atomic_energy"], expected["forces"])


@pytest.mark.parametrize("name", ["se_a_options.pth", "se_atten_v2.pth", "hybrid.pth"])
def test_files_go_back_and_forth_as_dp_and_yaml(tmp_path, name):
    inputs, expected = references(name)["roomy"]
    ours = save(atomistic.load(MODELS / name), tmp_path / "ours.yaml")
    theirs = convert(ours, tmp_path / "theirs.dp")
    # DeePMD-kit cannot turn a .dp file that has min_nbor_dist into YAML, not even one of its own.
    theirs = convert(save(atomistic.load(theirs), tmp_path / "again.yaml"), tmp_path / "theirs.yaml")
    assert_same_energies(save(atomistic.load(theirs), tmp_path / "last.yaml"), inputs, expected["atomic_energy"])


@pytest.mark.parametrize(
    "name", ["se_a_options.pt", "se_r.pth", "se_e3_tebd.pth", "se_atten.pth", "v3_three_types.pb.gz"]
)
def test_a_loaded_model_converts_to_torch_and_back(tmp_path, name):
    inputs, expected = references(name)["roomy"]
    path = save(atomistic.load(MODELS / name), tmp_path / "model.dp")
    assert_converts_to_torch(path, inputs, expected["atomic_energy"], expected["forces"])
    back = save(atomistic.load(path.with_suffix(".pth")), tmp_path / "back.dp")
    assert_same_energies(back, inputs, expected["atomic_energy"])


@pytest.mark.parametrize("name", ["v1_atom_ener.pb.gz", "v3_three_types.pb.gz"])
def test_a_graph_converts_to_a_graph_again(tmp_path, name):
    require_backend("tf")
    inputs, expected = references(name)["roomy"]
    graph = convert(save(atomistic.load(MODELS / name), tmp_path / "model.dp"), tmp_path / "model.pb")
    energies, forces = evaluate_in_deepmd(graph, **inputs)
    np.testing.assert_allclose(energies, expected["atomic_energy"], 0, 1e-11)
    np.testing.assert_allclose(forces, expected["forces"], 0, 1e-11)


def test_a_model_with_new_weights_and_tables(tmp_path):
    model = shaken(atomistic.load(MODELS / "se_a.pth"))
    expected = model.evaluate(**ATOMS)
    assert np.abs(expected.atomic_energy - references("se_a")["roomy"][1]["atomic_energy"]).min() > 1e-3
    assert_same_energies(save(model, tmp_path / "dense.dp"), ATOMS, expected.atomic_energy)
    path = save(model.tabulated(), tmp_path / "tabulated.dp")
    assert_same_energies(path, ATOMS, expected.atomic_energy)
    assert_same_energies(convert(path, tmp_path / "converted.dp"), ATOMS, expected.atomic_energy)
    assert_converts_to_torch(path, ATOMS, expected.atomic_energy, expected.forces)


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_a_created_model(tmp_path, frames, name):
    model = shaken(created(name, frames))
    expected, path = model.evaluate(**ATOMS), save(model, tmp_path / "model.dp")
    assert_same_energies(path, ATOMS, expected.atomic_energy)
    if name in ("hybrid", "se_atten_v2"):
        assert_converts_to_torch(path, ATOMS, expected.atomic_energy, expected.forces)


def test_a_pair_table_that_stops_short_is_continued_like_deepmds(tmp_path):
    from deepmd.utils.pair_tab import PairTab

    r = np.linspace(0.2, 1.5, 14)
    np.savetxt(path := tmp_path / "table.txt", np.column_stack([r, 1 / r, 2 / r, 3 / r]))
    rows = read_short_range_table(str(path), 2, 4.05)[2]
    np.testing.assert_allclose(rows.ravel(), PairTab(str(path), 4.05).tab_data, atol=1e-10)


def follow(refusal):
    """Runs the command that a refusal advises."""
    from deepmd.main import main

    [command] = re.findall(r"`dp (.*?)`", str(refusal.value))
    main(command.replace("NAME", "first").split())


def test_the_advice_for_a_format_that_we_cannot_write_and_for_one_that_we_cannot_read(tmp_path, monkeypatch):
    require_backend("pt")
    monkeypatch.chdir(tmp_path)
    model = atomistic.load(MODELS / "se_r.pth")
    with pytest.raises(ValueError, match="convert-backend") as refusal:
        model.save("model.pth")
    save(model, "model.dp")
    follow(refusal)
    assert_tree_gives_reference(formats.read_model("model.pth"), "se_r", 1e-12)

    (tmp_path / "model.dp").unlink()
    with monkeypatch.context() as without_our_reader, pytest.raises(ValueError, match="convert-backend") as refusal:
        without_our_reader.setattr(formats.models, "_SIGNATURES", {})
        atomistic.load("model.pth")
    follow(refusal)
    assert_tree_gives_reference(formats.read_model("model.dp"), "se_r", 1e-12)


def test_the_advice_for_a_multi_task_checkpoint(tmp_path, monkeypatch):
    require_backend("pt")
    from deepmd.main import main

    from tests.data import make_models

    monkeypatch.chdir(tmp_path)
    make_models.write_training_data(model := make_models.case())
    job, heads = make_models.training_input(model), ("first", "second")
    data = {"training_data": job["training"].pop("training_data")}
    job["loss_dict"] = dict.fromkeys(heads, job.pop("loss"))
    job["training"]["data_dict"] = dict.fromkeys(heads, data)
    job["model"] = {"shared_dict": {"names": model["type_map"]}}
    job["model"]["model_dict"] = dict.fromkeys(heads, model | {"type_map": "names"})
    (tmp_path / "input.json").write_text(json.dumps(job))
    main(["--pt", "train", "input.json"])
    with pytest.raises(ValueError, match="first, second") as refusal:
        atomistic.load("model.ckpt.pt")
    follow(refusal)
    assert atomistic.load("frozen_model.pth").type_map == ("O", "H")
